"""The ops that are imported through torch's own decompositions."""

from __future__ import annotations

from idxc.frontend.rules.registry import RULES, OpClass, Rule, overloads

_DECOMPOSED = {
    OpClass.VIEW: """
        alias_copy diagonal_copy expand_copy permute_copy split_with_sizes_copy squeeze_copy.dim
        t_copy transpose_copy.int unbind_copy.int unsqueeze_copy view_copy
    """,
    OpClass.ELEMENTWISE: """
        hardtanh_backward hardsigmoid_backward hardswish_backward
        hardshrink softshrink mish_backward glu glu_backward
        _prelu_kernel_backward native_dropout_backward lerp.Scalar lerp.Tensor logit logit_backward
        logaddexp nan_to_num isposinf isneginf heaviside deg2rad rad2deg linalg_cross
    """,
    OpClass.REDUCTION: """
        native_layer_norm_backward aminmax nansum count_nonzero count_nonzero.dim_IntList
        _fused_rms_norm _fused_rms_norm_backward
    """,
    OpClass.CREATION: "linspace tril_indices triu_indices",
    OpClass.OTHER: """
        native_batch_norm native_batch_norm_backward _native_batch_norm_legit
        _native_batch_norm_legit.no_stats _native_batch_norm_legit_functional
        _native_batch_norm_legit_no_training native_group_norm_backward _weight_norm_interface
        nll_loss_forward nll_loss_backward nll_loss2d_forward nll_loss2d_backward mse_loss
        mse_loss_backward smooth_l1_loss_backward huber_loss_backward
        binary_cross_entropy_backward binary_cross_entropy_with_logits
        _scaled_dot_product_flash_attention_for_cpu roll diag_embed trace addr
    """,
}

for _kind, _names in _DECOMPOSED.items():
    RULES.update(dict.fromkeys(overloads(_names), Rule(_kind, None)))
