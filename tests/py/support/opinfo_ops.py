"""Torch's own test data for the ops that idxc imports, from the installed wheel."""

import random

import torch
from torch.testing._internal.common_methods_invocations import op_db


def _names(text):
    return text.replace("F.", "nn.functional.").split()


INDEXING = _names("""
    __getitem__ index_select gather take_along_dim take put index_add index_copy index_fill
    index_put index_reduce scatter scatter_add scatter_reduce _segment_reduce flip F.embedding
    F.embedding_bag _unsafe_masked_index _unsafe_masked_index_put_accumulate repeat_interleave bmm
    baddbmm matmul einsum
""")

DENSE = _names("""
    abs acos add addbmm addcdiv addcmul addmm addmv addr all amax amin aminmax any arange argmax
    argmin asin atan atan2 atanh bitwise_and bitwise_not bitwise_or bitwise_xor cat ceil chunk clamp
    clamp_max clamp_min clone constant_pad_nd contiguous cos cosh count_nonzero cumsum deg2rad
    diag_embed diagonal diagonal_scatter div dot eq erf exp exp2 expand expm1 eye fill flatten floor
    floor_divide fmod full full_like ge gt heaviside isfinite isinf isnan isneginf isposinf le lerp
    linalg.cross linalg.vector_norm log log10 log1p log2 log_softmax logaddexp logical_and
    logical_not logical_or logical_xor logit logsumexp lt masked_fill max maximum mean min minimum
    mm mul mv nan_to_num nansum narrow ne neg new_full new_ones new_zeros ones ones_like outer
    permute pow prod rad2deg reciprocal remainder repeat reshape roll round rsqrt rsub scalar_tensor
    select select_scatter sigmoid sign sin sinh slice slice_scatter softmax split split_with_sizes
    sqrt squeeze stack std std_mean sub sum t tan tanh topk trace transpose tril tril_indices triu
    triu_indices trunc unbind unsqueeze var var_mean view where xlogy zero_ zeros zeros_like
    F.batch_norm F.binary_cross_entropy F.binary_cross_entropy_with_logits F.celu
    F.cosine_similarity F.cross_entropy F.elu F.gelu F.glu F.group_norm F.hardshrink F.hardsigmoid
    F.hardswish F.hardtanh F.huber_loss F.l1_loss F.layer_norm F.leaky_relu F.linear F.logsigmoid
    F.mish F.mse_loss F.nll_loss F.normalize F.prelu F.relu F.rms_norm
    F.scaled_dot_product_attention F.selu F.silu F.smooth_l1_loss F.softplus F.softshrink
    F.threshold acosh asinh copysign erfc frac hypot signbit sinc sort argsort masked_scatter
""")


def infos(names):
    found = [info for info in op_db if info.name in names]
    assert {info.name for info in found} == set(names)
    for info in found:
        if info.name == "index_select":  # Importing torch-geometric replaces torch.index_select.
            info.op = torch._C._VariableFunctions.index_select
    others = ("decimals", "complex", "without_cudnn")
    return [info for info in found if not info.variant_test_name.startswith(others)]


def label(info):
    return info.full_name.removeprefix("nn.functional.")


def samples(info, dtype):
    """Each as `(args, kwargs)`."""
    if not info.supports_dtype(dtype, "cpu"):
        return []
    torch.manual_seed(0)
    random.seed(0)
    has_gradient = info.supports_autograd and dtype in info.supported_backward_dtypes("cpu")
    found = info.sample_inputs("cpu", dtype, requires_grad=has_gradient)
    # Dropout is compared elsewhere: these samples seed the generator inside the traced function.
    found = [sample for sample in found if not sample.kwargs.get("dropout_p")]
    return [((sample.input, *sample.args), sample.kwargs) for sample in found]


def error_inputs(info):
    errors = info.error_inputs("cpu") if info.error_inputs_func else []
    return [((e.sample_input.input, *e.sample_input.args), e.sample_input.kwargs) for e in errors]
