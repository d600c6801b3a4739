"""The ops that are imported through torch's own decompositions."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

from idxc.frontend.rules.registry import RULES, OpClass, Rule, overloads
from idxc.torch_private import OpOverload, tree_map_only

_DECOMPOSED = {
    OpClass.VIEW: """
        diagonal_copy expand_copy permute_copy split_with_sizes_copy squeeze_copy.dim
        t_copy transpose_copy.int unbind_copy.int unsqueeze_copy view_copy
    """,
    OpClass.ELEMENTWISE: """
        hardtanh_backward hardsigmoid_backward hardswish_backward
        hardshrink softshrink mish_backward glu glu_backward
        _prelu_kernel_backward native_dropout_backward logit_backward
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
        mse_loss_backward huber_loss_backward
        binary_cross_entropy_backward binary_cross_entropy_with_logits
        _scaled_dot_product_flash_attention_for_cpu roll diag_embed addr
    """,
}

# Torch's decompositions of these round each step of a half type.
_ROUNDING = frozenset(overloads("binary_cross_entropy_with_logits _weight_norm_interface"))

for _kind, _names in _DECOMPOSED.items():
    RULES.update(dict.fromkeys(overloads(_names), Rule(_kind, None)))


def rounding_once(op: OpOverload, function: Callable[..., Any], like: Any) -> Callable[..., Any]:
    """The op's decomposition, computed in at least f32. Its results have the types of `like`."""

    def widened(x: torch.Tensor) -> torch.Tensor:
        return x.float() if x.is_floating_point() and x.itemsize < 4 else x

    def run(*args: Any, **kwargs: Any) -> Any:
        args, kwargs = tree_map_only(torch.Tensor, widened, (args, kwargs))
        results = function(*args, **kwargs)
        if isinstance(results, torch.Tensor):
            return results.to(like.dtype)
        return [result.to(each.dtype) for result, each in zip(results, like, strict=True)]

    return run if op in _ROUNDING else function
