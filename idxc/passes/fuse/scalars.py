"""Builds the body of a kernel: each scalar once, with coordinates kept as linear forms."""

from __future__ import annotations

from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

from xdsl.ir import Block, SSAValue

from idxc.dialects.base import IdxOp
from idxc.dialects.dtypes import BOOL, I64, DType
from idxc.dialects.elementwise import ELEMENTWISE, CastOp, CompareOp, ConstantOp, ExtentOp
from idxc.dialects.locations import NOWHERE
from idxc.dialects.sizes import Dim, Size, exact_quotient, is_never_negative, product, total
from idxc.dialects.types import dtype_of, scalar_type


@dataclass(frozen=True)
class Linear:
    """A sum of i64 scalars, each times a size, plus a size."""

    terms: tuple[tuple[SSAValue, Dim], ...] = ()
    offset: Dim = 0

    def scaled(self, factor: Dim, plus: Dim = 0) -> Linear:
        terms = tuple((scalar, k * factor) for scalar, k in self.terms if factor != 0)
        return Linear(terms, self.offset * factor + plus)


Coordinates = tuple[Linear, ...]


class SplitAxis(Exception):
    """Asks for the kernel to be built again with an axis in two, which saves a division."""

    def __init__(self, position: SSAValue, inner: Dim) -> None:
        self.position, self.inner = position, inner


class Scalars:
    def __init__(self) -> None:
        self.block = Block()
        self.location = NOWHERE  # of the op on tensors that is being written out
        self.bounds: dict[SSAValue, Dim] = {}  # of scalars known to lie in [0, bound)
        self.splittable: set[SSAValue] = set()
        self._made: dict[Hashable, SSAValue] = {}
        self._ranks: dict[SSAValue, int] = {}
        # For a remainder: its dividend, its divisor and the matching quotient.
        self._divisions: dict[SSAValue, tuple[Linear, Dim, SSAValue]] = {}

    def make(self, op: type[IdxOp], dtype: DType, **fields: Any) -> SSAValue:
        # By `repr`, 0.0 differs from -0.0 and NaN equals itself.
        named = (
            (k, repr(v) if k == "value" and op is ConstantOp else v) for k, v in fields.items()
        )
        key = (op, dtype, *(item for item in named if item[0] != "origin"))
        if key not in self._made:
            made = op.make(scalar_type(dtype), **fields)
            made.location = self.location
            self.block.add_op(made)
            self._made[key] = made.result
        return self._made[key]

    def constant(self, value: float | Size, dtype: DType = I64) -> SSAValue:
        if isinstance(value, Size):
            return self.cast(self.make(ExtentOp, I64, size=value), dtype)
        return self.make(ConstantOp, dtype, value=float(value) if dtype.is_float else int(value))

    def apply(self, function: str, *inputs: SSAValue) -> SSAValue:
        op = ELEMENTWISE[function]
        dtype = BOOL if issubclass(op, CompareOp) else dtype_of(inputs[-1])
        return self.make(op, dtype, inputs=inputs)

    def cast(self, value: SSAValue, dtype: DType) -> SSAValue:
        if dtype_of(value) == dtype:
            return value
        widening = value.owner
        if dtype.is_half and isinstance(widening, CastOp):
            source = widening.inputs[0]
            if (
                dtype_of(source) == dtype
                and widening.dtype.itemsize > 2
                and widening.dtype.is_float
            ):
                return source
        return self.make(CastOp, dtype, inputs=(value,))

    def rounded(self, value: SSAValue, dtype: DType) -> SSAValue:
        """`value` as a tensor of `dtype` would hold it, in the type that arithmetic uses."""
        return self.cast(self.cast(value, dtype), dtype.computed)

    def both(self, guard: SSAValue | None, condition: SSAValue) -> SSAValue:
        return condition if guard is None else self.apply("and", guard, condition)

    def bounded(self, scalar: SSAValue, bound: Dim) -> Linear:
        self.bounds[scalar] = bound
        return Linear(((scalar, 1),))

    def sum(self, forms: Iterable[Linear]) -> Linear:
        factors: dict[SSAValue, Dim] = {}
        offset: Dim = 0
        for form in forms:
            offset += form.offset
            for scalar, k in form.terms:
                factors[scalar] = factors.get(scalar, 0) + k
                self._ranks.setdefault(scalar, len(self._ranks))
        for scalar, k in factors.items():
            if scalar in self._divisions:
                dividend, divisor, quotient = self._divisions[scalar]
                if factors.get(quotient) == k * divisor:
                    rest = tuple(t for t in factors.items() if t[0] not in (scalar, quotient))
                    return self.sum([Linear(rest, offset), dividend.scaled(k)])
        terms = sorted((t for t in factors.items() if t[1] != 0), key=lambda t: self._ranks[t[0]])
        return Linear(tuple(terms), offset)

    def scalar(self, form: Linear) -> SSAValue:
        parts = [s if k == 1 else self.apply("mul", s, self.constant(k)) for s, k in form.terms]
        if form.offset != 0 or not parts:
            parts.append(self.constant(form.offset))
        result = parts[0]
        for part in parts[1:]:
            result = self.apply("add", result, part)
        return result

    def flatten(self, at: Sequence[Linear], shape: Sequence[Dim]) -> Linear:
        return self.sum(form.scaled(product(shape[axis + 1 :])) for axis, form in enumerate(at))

    def unflatten(self, flat: Linear, shape: Sequence[Dim]) -> Coordinates:
        at: list[Linear] = []
        for dim in reversed(shape[1:]):
            flat, inner = self.divide(flat, dim)
            at.insert(0, inner)
        return (flat, *at) if shape else ()

    def divide(self, form: Linear, divisor: Dim) -> tuple[Linear, Linear]:
        """The floored quotient and the remainder."""
        quotients = [(s, k, exact_quotient(k, divisor)) for s, k in form.terms]
        carry = exact_quotient(form.offset, divisor)
        if isinstance(form.offset, int) and isinstance(divisor, int) and divisor > 0:
            carry = form.offset // divisor
        whole = Linear(tuple((s, q) for s, _, q in quotients if q is not None), carry or 0)
        left_over = form.offset - (carry or 0) * divisor
        rest = Linear(tuple((s, k) for s, k, q in quotients if q is None), left_over)
        if self._is_below(rest, divisor):
            return whole, rest
        for scalar, k in rest.terms:
            inner = exact_quotient(divisor, k)
            if scalar in self.splittable and inner is not None and is_never_negative(inner):
                outer = exact_quotient(self.bounds[scalar], inner)
                if outer not in (None, 1) and inner != 1:
                    raise SplitAxis(scalar, inner)
        pair = self.scalar(rest), self.constant(divisor)
        quotient, remainder = self.apply("floordiv", *pair), self.apply("rem", *pair)
        self._divisions[remainder] = (rest, divisor, quotient)
        return self.sum([whole, Linear(((quotient, 1),))]), self.bounded(remainder, divisor)

    def _is_below(self, form: Linear, bound: Dim) -> bool:
        if not all(s in self.bounds and is_never_negative(k) for s, k in form.terms):
            return False
        largest = total(k * (self.bounds[s] - 1) for s, k in form.terms) + form.offset
        is_zero = form == Linear()
        return is_zero or (
            is_never_negative(form.offset) and is_never_negative(bound - largest - 1)
        )
