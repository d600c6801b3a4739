"""From a call's tensors to a compiled formula: checks, broadcasting, sizes and `out`.

`out` is only read here. `option` is the formula's one setting: `eps`, `unbiased`, or whether a
minimum or maximum also says where it is.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling
from xdsl.dialects.func import FuncOp
from xdsl.ir import Attribute, SSAValue

from idxc.dialects.builder import Builder, build_function
from idxc.dialects.dtypes import BOOL, I32
from idxc.dialects.shapes import replaced
from idxc.dialects.sizes import Dim, Size
from idxc.dialects.types import SizeType, dtype_of, tensor_type
from idxc.dialects.volatile import set_volatile
from idxc.errors import ArgumentError
from idxc.library.specialise import Specialisations, element_type, require_tensor
from idxc.runtime.autograd import is_traced, is_transformed, outside_dynamo
from idxc.scatter import grouping
from idxc.scatter.formulas import FORMULAS
from idxc.scatter.lengths import length_for
from idxc.scatter.utils import aligned_shape

# Compiling a width in gains nothing on a tensor with fewer elements, and costs a build.
_WORTH_SPECIALISING = 1 << 12
_FLOATS_ONLY = ("softmax", "log_softmax", "logsumexp")
_ENTRIES, _SEGMENTS = Size.named("entries"), Size.named("segments")


class _Signature(NamedTuple):
    name: str  # of the public function
    formula: str
    options: tuple[Any, ...]
    dtype: torch.dtype
    rank: int
    dim: int
    index_dtype: torch.dtype
    varying: tuple[int, ...]  # the axes of the entries that the index or the offsets have
    grouped_by: str  # "index", "offsets", or "offsets of all" that are known to cover every entry
    has_start: bool


def _build(call: _Signature, widths: tuple[int, ...] | None) -> FuncOp:
    """The arguments are `src`, the index or offsets, the result's length, and perhaps `out`."""
    dtype = element_type(f"{call.name}: src", call.dtype)
    if call.formula in _FLOATS_ONLY and not dtype.is_float:
        raise ArgumentError(f"{call.name}: src must be floating point, but has dtype {call.dtype}")
    index_name = "index" if call.grouped_by == "index" else "indptr"
    index_dtype = element_type(f"{call.name}: {index_name}", call.index_dtype, is_index=True)

    sizes: list[Dim] = [Size.named(f"axis{axis}") for axis in range(call.rank)]
    entries = (*sizes[: call.dim], _ENTRIES, *(widths or sizes[call.dim + 1 :]))
    table = replaced(entries, call.dim, _SEGMENTS)
    source, result = (table, entries) if call.formula == "gather" else (entries, table)
    indexed = entries if call.grouped_by == "index" else replaced(entries, call.dim, _SEGMENTS + 1)
    types: list[Attribute] = [
        tensor_type(source, dtype),
        tensor_type([indexed[axis] for axis in call.varying], index_dtype),
        SizeType((result[call.dim],)),
        *[tensor_type(result, dtype)] * call.has_start,
    ]

    def body(
        b: Builder, src: SSAValue, index: SSAValue, _: SSAValue, out: SSAValue | None = None
    ) -> list[SSAValue]:
        if call.grouped_by == "index":
            g = grouping.by_index(b, call.name, index, call.varying, entries, call.dim, _SEGMENTS)
        else:
            covers_all = call.grouped_by == "offsets of all"
            g = grouping.by_offsets(b, call.name, index, entries, call.dim, covers_all)
        if dtype == BOOL:  # which has no arithmetic
            src, out = b.cast(src, I32), None if out is None else b.cast(out, I32)
        results = FORMULAS[call.formula](g, src, out, *call.options)
        return [b.cast(r, dtype) if dtype_of(r) == I32 else r for r in results]

    function = build_function(call.name, types, body)
    # As in torch_scatter, only a product's gradient holds `src` and the result.
    return function if call.formula == "mul" else set_volatile(function, [0], [0])


_MODULES = Specialisations(_build)


def _run(
    call: _Signature, src: Tensor, index: Tensor, length: int, out: Tensor | None
) -> list[Tensor]:
    shape = tuple(src.shape)
    is_large = not is_traced() and max(src.numel(), index.numel()) >= _WORTH_SPECIALISING
    module = _MODULES.get(call, shape[call.dim + 1 :] if is_large else None)
    if out is None:
        return [*module.call(src, index, length)]
    wanted = (*shape[: call.dim], length, *shape[call.dim + 1 :])
    if (out.shape, out.dtype, out.device) != (wanted, src.dtype, src.device):
        raise ArgumentError(
            f"{call.name}: out must be {list(wanted)} of {src.dtype} on {src.device}, "
            f"but is {list(out.shape)} of {out.dtype} on {out.device}"
        )
    # A backward may read what `out` held, which is about to be overwritten.
    start = [out.clone() if may_need_gradient(src, out) else out] if call.has_start else []
    return [*module.call(src, index, length, *start)]


def may_need_gradient(src: Tensor, out: Tensor | None) -> bool:
    is_recorded = src.requires_grad or (out is not None and out.requires_grad)
    return (is_recorded and torch.is_grad_enabled()) or is_transformed() or is_traced()


def _check_tensors(name: str, src: Tensor, index: Tensor, out: Tensor | None, kind: str) -> None:
    if not (isinstance(src, Tensor) and isinstance(index, Tensor)):
        require_tensor(f"{name}: src", src)
        require_tensor(f"{name}: {kind}", index)
    if index.dim() > src.dim():
        raise ArgumentError(f"{name}: {kind} has {index.dim()} axes, but src only {src.dim()}")
    if out is not None:
        require_tensor(f"{name}: out", out)
        if out.dim() != src.dim():
            raise ArgumentError(f"{name}: out has {out.dim()} axes, but src has {src.dim()}")


def _check_dim(name: str, dim: int, rank: int) -> int:
    if not -rank <= dim < rank:
        raise ArgumentError(f"{name}: dim {dim} is not an axis of src, which has {rank}")
    return dim % rank


def _options(formula: str, option: float, src: Tensor, out: Tensor | None) -> tuple[Any, ...]:
    if formula in ("min", "max"):
        # Giving the gradient to one entry alone costs a pass, so other calls go without.
        return bool(option), may_need_gradient(src, out)
    return (option,) if formula in ("std", "log_softmax", "logsumexp") else ()


def _without_repeats(
    label: str, index: Tensor, shape: Sequence[int], dim: int
) -> tuple[Tensor, tuple[int, ...]]:
    """The index less the axes that it is broadcast along to reach `shape`, and the axes kept."""
    if index.dim() == 1 and index.shape[0] == shape[dim]:
        return index, (dim,)
    aligned = aligned_shape([*index.shape], dim, len(shape))
    if any(own not in (1, wanted) for own, wanted in zip(aligned, shape, strict=True)):
        raise ArgumentError(
            f"{label} of shape {list(index.shape)} does not broadcast to {list(shape)}"
        )
    index = index.view(aligned)
    varying = tuple(
        axis
        for axis, (own, stride) in enumerate(zip(aligned, index.stride(), strict=True))
        if own == 0 or (own == shape[axis] and (axis == dim or (own > 1 and stride != 0)))
    )
    return index[tuple(slice(None) if a in varying else 0 for a in range(len(shape)))], varying


def by_index(
    name: str,
    formula: str,
    src: Tensor,
    index: Tensor,
    dim: int | None,
    out: Tensor | None,
    dim_size: int | None,
    option: float,
) -> list[Tensor]:
    """A `dim` of None is the index's last axis."""
    if is_dynamo_compiling():
        return [*outside_dynamo(by_index, name, formula, src, index, dim, out, dim_size, option)]
    _check_tensors(name, src, index, out, "index")
    shape = tuple(src.shape)
    dim = _check_dim(name, max(index.dim() - 1, 0) if dim is None else dim, len(shape))
    if formula == "gather":
        dim_size = index.shape[-1] if index.dim() else 1
        shape = (*shape[:dim], dim_size, *shape[dim + 1 :])
    elif out is not None:
        dim_size = out.shape[dim]
    index, varying = _without_repeats(f"{name}: index", index, shape, dim)
    if dim_size is None:
        dim_size = length_for(index, False)
    elif not isinstance(dim_size, torch.SymInt) and (dim_size := int(dim_size)) < 0:
        raise ArgumentError(f"{name}: dim_size must not be negative, but is {dim_size}")
    options, has_start = (
        _options(formula, option, src, out),
        out is not None and formula != "gather",
    )
    call = _Signature(
        name, formula, options, src.dtype, len(shape), dim, index.dtype, varying, "index", has_start
    )
    return _run(call, src, index, dim_size, out)


def by_offsets(
    name: str,
    formula: str,
    src: Tensor,
    indptr: Tensor,
    out: Tensor | None,
    length: int | None,
    option: float,
) -> list[Tensor]:
    """`length` is that of a gather's result, if it is known."""
    if is_dynamo_compiling():
        return [*outside_dynamo(by_offsets, name, formula, src, indptr, out, length, option)]
    _check_tensors(name, src, indptr, out, "indptr")
    if indptr.dim() == 0:
        raise ArgumentError(f"{name}: indptr is a scalar, and must have an axis")
    shape, dim = tuple(src.shape), indptr.dim() - 1
    if indptr.shape[dim] == 0:
        indptr = indptr.new_zeros((*indptr.shape[:dim], 1))
    segments = indptr.shape[dim] - 1
    varying: tuple[int, ...] = (dim,)
    if dim:
        whole = (*shape[:dim], segments + 1)
        shared, kept = _without_repeats(f"{name}: indptr", indptr, whole, dim)
        is_shared = kept == varying
        indptr, varying = (
            (shared, kept) if is_shared else (indptr.expand(whole), (*range(dim), dim))
        )

    if formula != "gather":
        length, count = segments, shape[dim]
    else:
        if shape[dim] != segments:
            raise ArgumentError(f"{name}: indptr has {segments} segments, but src has {shape[dim]}")
        if out is not None:
            length = out.shape[dim]
        length = count = length_for(indptr, True) if length is None else length
    # Only on the CPU can the ends be read without waiting for a device.
    is_readable = indptr.dim() == 1 and indptr.is_cpu and not (is_transformed() or is_traced())
    covers_all = is_readable and indptr[0].item() == 0 and indptr[-1].item() == count
    call = _Signature(
        name,
        formula,
        _options(formula, option, src, None),
        src.dtype,
        len(shape),
        dim,
        indptr.dtype,
        varying,
        "offsets of all" if covers_all else "offsets",
        out is not None and formula == "gather" and not covers_all,
    )
    return _run(call, src, indptr, length, out)
