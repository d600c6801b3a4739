"""Tensors that are made from numbers."""

from __future__ import annotations

from typing import Any

from idxc.dialects.dtypes import F64, I64
from idxc.frontend.rules.registry import Call, OpClass, rule
from idxc.frontend.rules.terms import Operand, Term

CREATION = OpClass.CREATION


@rule("zeros empty.memory_format empty_strided empty_permuted _efficientzerotensor", CREATION)
@rule(
    "zeros_like empty_like new_zeros new_empty new_empty_strided zero", CREATION, reads_first=False
)
def zeros(call: Call, *_: Any) -> Term:
    return call.full(0)


@rule("ones", CREATION)
@rule("ones_like new_ones", CREATION, reads_first=False)
def ones(call: Call, *_: Any) -> Term:
    return call.full(1)


@rule("full", CREATION)
@rule("full_like fill.Scalar fill.Tensor prims::fill", CREATION, reads_first=False)
def full(call: Call, _: Any, value: Operand, *__: Any) -> Term:
    return call.full(value)


@rule("new_full", CREATION, reads_first=False)
def new_full(call: Call, _: Term, shape: Any, value: Operand, *__: Any) -> Term:
    return call.full(value)


@rule("scalar_tensor", CREATION)
def scalar_tensor(call: Call, value: Operand, *_: Any) -> Term:
    return call.full(value)


@rule("arange.start_step", CREATION)
def arange(call: Call, start: Operand, end: Any, step: Operand, *_: Any) -> Term:
    is_whole = call.dtype.is_integer or not any(isinstance(n, float | Term) for n in (start, step))
    dtype = I64 if is_whole else F64
    values = call.iota(call.shape, 0).to(dtype) * call.full(step, (), dtype)
    if start != 0:
        return values + call.full(start, (), dtype)
    spacing = None if isinstance(step, float | Term) else step
    return Term(call.builder, values.core, values.axes, values.shape, spacing)


@rule("arange.start", CREATION)
def arange_from(call: Call, start: Operand, *_: Any) -> Term:
    return arange(call, start, None, 1)


@rule("arange", CREATION)
def arange_to(call: Call, *_: Any) -> Term:
    return arange(call, 0, None, 1)


@rule("prims::iota", CREATION)
def iota(call: Call, length: Any, start: Operand, step: Operand, *_: Any) -> Term:
    return arange(call, start, None, step)


@rule("eye eye.m", CREATION)
def eye(call: Call, *_: Any) -> Term:
    return call.iota(call.shape, 0).equals(call.iota(call.shape, 1))
