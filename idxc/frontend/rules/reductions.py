"""Dense reductions, and the normalisations that are made of them."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from itertools import accumulate
from operator import mul
from typing import Any

import numpy as np
import torch

from idxc.dialects.dtypes import BOOL, F32, F64, DType
from idxc.dialects.sizes import product
from idxc.errors import UnsupportedError
from idxc.frontend.rules.registry import Call, OpClass, axis_of, check, rule
from idxc.frontend.rules.terms import Term, apply, concat, where, with_gradient_of, with_slopes
from idxc.frontend.rules.views import diagonal

REDUCTION = OpClass.REDUCTION
MAX_FACTORS = 8
INFINITY = float("inf")


def _axes(x: Term, dims: Any) -> list[int]:
    """Torch's `dim` argument. Anything that names no axis, an empty list too, means all."""
    if isinstance(dims, int):
        dims = [dims]
    if not isinstance(dims, list | tuple) or not dims:
        return list(range(x.rank))
    return sorted({axis_of(dim, x.rank) for dim in dims}) if x.rank else []


def _count(call: Call, x: Term, axes: Sequence[int]) -> Term:
    return call.full(product(x.shape[axis] for axis in axes), (), x.dtype)


def _mean(call: Call, x: Term, axes: Sequence[int]) -> Term:
    return x.reduce("add", axes, keep=True) / _count(call, x, axes)


def _reduce(kind: str, call: Call, x: Term, dims: Any = None, *_: Any) -> Term:
    x, axes = x.to(call.dtype), _axes(x, dims)
    is_empty = any(x.shape[axis] == 0 for axis in axes)
    check(kind in ("add", "mul") or not is_empty, "the axis to search has no elements")
    return (x.widened() if kind == "mul" else x).reduce(kind, axes).reshape(call.shape)


for _names, _kind in {
    "sum sum.dim_IntList": "add",
    "prod prod.dim_int": "mul",
    "amax max": "max",
    "amin min": "min",
}.items():
    rule(_names, REDUCTION)(partial(_reduce, _kind))


def _reduce_listed(kind: str, call: Call, x: Term, dims: Any = None, *_: Any) -> Term:
    """Here an empty list means no axis."""
    return x if dims == [] else _reduce(kind, call, x, dims)


for _names, _kind in {"sum": "add", "prod": "mul", "amax": "max", "amin": "min"}.items():
    rule(f"prims::{_names}", REDUCTION)(partial(_reduce_listed, _kind))


@rule("any any.dim any.dims", REDUCTION)
def any_(call: Call, x: Term, dims: Any = None, *_: Any) -> Term:
    return x.to(BOOL).reduce("max", [] if dims == [] else _axes(x, dims)).reshape(call.shape)


@rule("all all.dim all.dims", REDUCTION)
def all_(call: Call, x: Term, dims: Any = None, *_: Any) -> Term:
    return ~any_(call, ~x.to(BOOL), dims)


@rule("mean mean.dim", REDUCTION)
def mean(call: Call, x: Term, dims: Any = None, *_: Any) -> Term:
    return _mean(call, x.to(call.dtype.computed), _axes(x, dims)).reshape(call.shape)


def _summed_in(call: Call, x: Term) -> DType:
    """On a CPU, eager adds up a variance or a trace of f32 in f64. That takes twice as long, and
    a batch norm is as accurate as eager's without it.
    """
    is_wide = x.dtype == F32 and call.fakes[0].is_cpu and not call.in_batch_norm
    return F64 if is_wide else x.dtype.computed


@rule("trace", OpClass.OTHER)
def trace(call: Call, x: Term) -> Term:
    length = call.symbols.dim(torch.sym_min(*call.fakes[0].shape))
    terms = diagonal(replace(call, shapes=[(length,)]), x, 0, 0, 1)
    return terms.to(_summed_in(call, x) if x.dtype.is_float else call.dtype).reduce("add", [0])


def _variance(
    call: Call, x: Term, axes: Sequence[int], correction: Any, dtype: DType
) -> tuple[Term, Term]:
    """The variance and the mean. Their values are summed in `dtype`, and their derivatives not."""
    centre, count = _mean(call, x, axes), _count(call, x, axes)
    freedom = count
    if correction != 0:
        freedom = apply("maximum", freedom - (1 if correction is None else correction), 0)
    deviation, wide = x - centre, x.to(dtype) - centre.to(dtype)
    squares = (wide * wide).reduce("add", axes, keep=True)
    # The mean was rounded. The deviations' own mean says by how much, in the same pass as their
    # squares, and has no derivative. Without it equal values would not all be at the centre.
    error = _mean(call, wide, axes).detached()
    error = where(error.is_nan(), 0, error)
    excess = apply("minimum", error * error * count.to(dtype), squares.detached())
    variance = (squares - where(excess < math.inf, excess, 0)) / freedom.to(dtype)
    if dtype == x.dtype:  # Far from the centre a deviation is itself rounded, by more than that.
        return variance, centre + where(variance <= centre * centre, error, 0)
    carrier = (deviation * deviation).reduce("add", axes, keep=True) / freedom
    return with_gradient_of(variance.to(x.dtype), carrier), centre + error.to(x.dtype)


@rule("var_mean.correction", REDUCTION)
def var_mean(call: Call, x: Term, dims: Any, correction: Any, *_: Any) -> list[Term]:
    both = _variance(call, x.widened(), _axes(x, dims), correction, _summed_in(call, x))
    return [result.reshape(call.shape) for result in both]


@rule("var.correction prims::var", REDUCTION)
def var(call: Call, *arguments: Any) -> Term:
    return var_mean(call, *arguments)[0]


def _root(x: Term, order: float = 2) -> Term:
    """A root whose derivative at 0 is 0, as torch has it for norms."""
    is_zero = x.equals(0)
    safe = where(is_zero, 1, x)
    return where(is_zero, 0, apply("sqrt", safe) if order == 2 else apply("pow", safe, 1 / order))


def _length(squares: Term) -> Term:
    """Here torch masks only the slope, so at 0 a second derivative is NaN and not a plausible 0."""
    root = apply("sqrt", squares)
    return with_slopes(root, (squares, where(root.equals(0), 0, 0.5 / root)))


@rule("std.correction", REDUCTION)
def std(call: Call, *arguments: Any) -> Term:
    return _root(var(call, *arguments))


@rule("std_mean.correction", REDUCTION)
def std_mean(call: Call, *arguments: Any) -> list[Term]:
    variance, centre = var_mean(call, *arguments)
    return [_root(variance), centre]


@rule("linalg_vector_norm", REDUCTION)
def vector_norm(call: Call, x: Term, order: float, dims: Any, *_: Any) -> Term:
    x, axes = x.to(call.dtype.computed), _axes(x, dims)
    size = apply("abs", x)
    if abs(order) == INFINITY:
        result = size.reduce("max" if order > 0 else "min", axes)
    elif order in (0, 1):
        result = (size if order else x.differs(0).to(x.dtype)).reduce("add", axes)
    elif order < 0:
        total = apply("pow", where(x.equals(0), 1, size), order).reduce("add", axes)
        result = where(size.reduce("min", axes).equals(0), 0, apply("pow", total, 1 / order))
    elif order == 2:
        result = _length((x * x).reduce("add", axes))
    else:
        result = _root(_root(size, 1 / order).reduce("add", axes), order)
    return result.reshape(call.shape)


def _extreme(call: Call, kind: str, x: Term, axis: int) -> list[Term]:
    """The extreme along an axis, which stays, and its first position. NaN wins."""
    check(x.shape[axis] != 0, "the axis to search has no elements")
    top = x.reduce(kind, [axis], keep=True)
    wins = x.equals(top) | (x.is_nan() & top.is_nan()) if x.dtype.is_float else x.equals(top)
    positions = where(wins, call.iota(x.shape, axis), x.shape[axis] - 1)
    return [top, positions.reduce("min", [axis], keep=True)]


def _search(kind: str, call: Call, x: Term, dim: int | None, *_: Any) -> list[Term]:
    x = x.flatten() if dim is None or not x.rank else x
    axis = axis_of(dim or 0, x.rank)
    top, position = _extreme(call, kind, x, axis)
    if x.dtype.is_float:  # Of equal values, only the one at that position has a gradient.
        chosen = where(call.iota(x.shape, axis).equals(position), x, 0)
        top = with_gradient_of(top, chosen.reduce("add", [axis], keep=True))
    return [top.reshape(call.shape), position.reshape(call.shape)]


for _kind in ("max", "min"):
    rule(f"{_kind}.dim", REDUCTION)(partial(_search, _kind))
    rule(f"arg{_kind}", REDUCTION)(partial(lambda *a: _search(*a)[1], _kind))


@rule("cumsum", OpClass.OTHER)
def cumsum(call: Call, x: Term, dim: int, _: Any) -> Term:
    check(call.dtype != BOOL, "a running sum is not defined on booleans")
    x = x.to(call.dtype)
    return x.cumsum(axis_of(dim, x.rank)) if x.rank else x


@rule("cumprod", OpClass.OTHER)
def cumprod(call: Call, x: Term, dim: int, _: Any) -> Term:
    """Spelt out, for the gradient of a product of a few factors."""
    x, axis = x.to(call.dtype.computed), axis_of(dim, x.rank)
    if not x.rank or x.shape[axis] == 0:
        return x
    if not isinstance(length := x.shape[axis], int) or length > MAX_FACTORS:
        raise UnsupportedError(f"its axis is not fixed, or is longer than {MAX_FACTORS}")
    return concat([*accumulate((x.slice(axis, k, 1) for k in range(length)), mul)], axis)


def _softmax_parts(
    call: Call, x: Term, axes: Sequence[int], safe: bool = False
) -> tuple[Term, Term, Term]:
    """The maximum, the exponentials below it, and their sum. `safe` makes all -inf give zeros."""
    top = x.detached().reduce("max", axes, keep=True)
    is_masked = top.equals(-INFINITY)
    if safe:
        top = where(is_masked, 0, top)
    weights = apply("exp", x - top)
    total = weights.reduce("add", axes, keep=True)
    return top, weights, where(is_masked, 1, total) if safe else total


def _softmax(safe: bool, call: Call, x: Term, dim: int, _: Any) -> Term:
    _, weights, total = _softmax_parts(call, x.to(call.dtype).widened(), _axes(x, dim), safe)
    return weights / total


rule("_softmax", REDUCTION)(partial(_softmax, False))
rule("_safe_softmax", REDUCTION)(partial(_softmax, True))


@rule("_log_softmax", REDUCTION)
def log_softmax(call: Call, x: Term, dim: int, _: Any) -> Term:
    top, _, total = _softmax_parts(call, x.widened(), _axes(x, dim))
    return x.widened() - top - apply("log", total)


@rule("logsumexp", REDUCTION)
def logsumexp(call: Call, x: Term, dims: Any, _: Any) -> Term:
    x, axes = x.to(call.dtype.computed), _axes(x, dims)
    top = x.detached().reduce("max", axes, keep=True)
    largest = float(np.finfo(x.dtype.torch_name).max)
    top = apply("maximum", apply("minimum", top, largest), -largest)
    total = apply("exp", x - top).reduce("add", axes, keep=True)
    return (apply("log", total) + top).reshape(call.shape)


@rule("_softmax_backward_data", REDUCTION)
def softmax_backward(call: Call, grad: Term, output: Term, dim: int, _: Any) -> Term:
    grad, output = grad.widened(), output.widened()
    return output * (grad - (grad * output).reduce("add", _axes(grad, dim), keep=True))


@rule("_log_softmax_backward_data", REDUCTION)
def log_softmax_backward(call: Call, grad: Term, output: Term, dim: int, _: Any) -> Term:
    total = grad.widened().reduce("add", _axes(grad, dim), keep=True)
    return grad.widened() - apply("exp", output.widened()) * total


@rule("native_layer_norm", REDUCTION)
def layer_norm(
    call: Call, x: Term, shape: Sequence[Any], weight: Term | None, bias: Term | None, eps: float
) -> list[Term]:
    x = x.widened()
    variance, centre = _variance(call, x, range(x.rank - len(shape), x.rank), 0, x.dtype)
    scale = 1 / apply("sqrt", variance + eps)
    result = (x - centre) * scale
    result = result if weight is None else result * weight.to(x.dtype)
    return [result if bias is None else result + bias.to(x.dtype), centre, scale]


@rule("native_group_norm", OpClass.OTHER)
def group_norm(
    call: Call, x: Term, weight: Term | None, bias: Term | None, *rest: Any
) -> list[Term]:
    batch, channels, area, groups, eps = rest
    # A group's channels stay an axis apart, or a kernel would divide to find each element.
    grouped = x.reshape([batch, groups, channels // groups, area])
    result, *statistics = layer_norm(call, grouped, grouped.shape[2:], None, None, eps)
    column = [groups, channels // groups, 1]
    result = result if weight is None else result * weight.to(result.dtype).reshape(column)
    result = result if bias is None else result + bias.to(result.dtype).reshape(column)
    return [result.reshape(x.shape), *(each.reshape([batch, groups]) for each in statistics)]
