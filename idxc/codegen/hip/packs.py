"""Prints a stage's scalars.

A value may be an array in registers: over `u`, a batch of entries, and over `v`, the elements of a
vector. Each statement covers its whole array, so a batch's loads are all issued before any is used.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from xdsl.ir import BlockArgument, SSAValue

from idxc.codegen import c_family
from idxc.codegen.c_family import C_TYPES
from idxc.codegen.hip.arguments import Arguments, PackedAccesses
from idxc.codegen.printer import KernelInfo, StagePrinter, checks_behind, constant_of
from idxc.codegen.text import Writer
from idxc.dialects import schedule as sched
from idxc.dialects.dtypes import DType
from idxc.dialects.elementwise import ConstantOp, ElementwiseOp
from idxc.dialects.schedule import axis_of, element_of
from idxc.targets import VECTOR_BYTES


@dataclass(frozen=True)
class Registers:
    name: str
    dims: str = ""  # "", "u", "v" or "uv"

    def __str__(self) -> str:
        return self.name + "".join(f"[{dim}]" for dim in self.dims)

    @property
    def whole(self) -> str:
        """The vector, not an element of it."""
        return f"{self.name}[u]" if "u" in self.dims else self.name

    @property
    def first(self) -> str:
        return f"{self.whole}[0]" if "v" in self.dims else self.whole


def dims_of(values: Iterable[Registers]) -> str:
    return "".join(sorted({dim for value in values for dim in value.dims}))


def all_of(conditions: Iterable[Registers]) -> str:
    return " && ".join(map(str, conditions)) or "true"


def _is_position(value: SSAValue) -> bool:
    """Whether it fits in 32 unsigned bits whenever the kernel's numbers do."""
    op = value.owner
    if isinstance(op, ElementwiseOp):
        return op.function in ("floordiv", "rem") and all(map(_is_position, op.operands))
    if isinstance(op, ConstantOp):
        return 0 <= op.value < 1 << 32
    is_counted = isinstance(op, sched.SizeOp | sched.CheckOp | sched.SegmentSizeOp)
    return is_counted or isinstance(value, BlockArgument)


class PackPrinter(StagePrinter):
    def __init__(self, kernel: KernelInfo, stage: sched.StageOp, accesses: PackedAccesses) -> None:
        super().__init__(kernel, stage, Writer())
        self.arguments = Arguments(kernel, accesses)
        self.vector = stage.vector
        self.vector_axis = None if stage.along < 0 else stage.along
        self.values: dict[SSAValue, Registers] = {}
        self.positions: dict[int, Registers] = {}
        # Whether the thread's point along some axes exists. It masks all that varies along them.
        self.lives: list[tuple[frozenset[int], Registers]] = []
        # For each axis that threads are spread over, whether this one is its first. Only that one
        # runs a store which lacks the axis.
        self.firsts: dict[int, Registers] = {}

    def each(self, dims: str, statement: str) -> None:
        self.out.line("".join(f"IDX_EACH({dim}, {dim.upper()}) " for dim in dims) + statement)

    def declare(self, name: str, kind: str, dims: str) -> Registers:
        element = f"Pack<{kind}, V>" if "v" in dims else kind
        self.out.line(f"{element} {name}{'[U]' if 'u' in dims else ''};")
        return Registers(name, dims)

    def let(self, name: str, kind: str, dims: str, text: str, mutable: bool = False) -> Registers:
        if not dims:
            self.out.line(f"{'' if mutable else 'const '}{kind} {name} = {text};")
            return Registers(name)
        value = self.declare(name, kind, dims)
        self.each(dims, f"{value} = {text};")
        return value

    def define(self, value: SSAValue, dims: str, text: str) -> None:
        self.values[value] = self.let(self.names[value], C_TYPES[element_of(value)], dims, text)

    def fix(self, axis: int, digit: str) -> None:
        """Along the vector axis, `digit` counts vectors."""
        name = self.kernel.position(axis)
        if axis != self.vector_axis:
            at = self.let(name, "i64", "", digit)
        else:
            self.out.line(f"const i64 {name}_vector = {digit};")
            at = self.let(name, "i64", "v", f"{name}_vector * V + v")
            if self.kernel.widths[axis] is None:
                self.limit([axis], f"in_{name}", "v", f"{at} < {self.arguments.extent(axis)}")
        self.positions[axis], self.firsts[axis] = at, Registers(f"{at.first} == 0")

    def limit(self, axes: Iterable[int], name: str, dims: str, condition: str) -> Registers:
        live = self.let(name, "bool", dims, condition)
        self.lives.append((frozenset(axes), live))
        return live

    def dims_along(self, axes: Iterable[int]) -> str:
        return dims_of(self.positions[axis] for axis in axes)

    def lives_along(self, axes: Iterable[int]) -> list[Registers]:
        return [live for limited, live in self.lives if not limited.isdisjoint(axes)]

    def print_size(self, op: sched.SizeOp) -> None:
        self.values[op.result] = Registers(self.arguments.size(op.number))

    def print_segment_size(self, op: sched.SegmentSizeOp) -> None:
        self.define(op.result, "", f"idx_segment_size({self.arguments.plan()}, segment)")

    def print_constant(self, op: ConstantOp) -> None:
        self.define(op.result, "", c_family.literal(op.value, op.dtype))

    def print_elementwise(self, op: ElementwiseOp) -> None:
        inputs = [self.values[value] for value in op.operands]
        if _is_position(op.result):
            text = f"idx_position_{op.function}({inputs[0]}, {inputs[1]})"
        else:
            text = c_family.expression(op, list(map(str, inputs)), "hip")
        self.define(op.result, dims_of(inputs), text)

    def _masks(self, axes: Iterable[int], inputs: Iterable[SSAValue]) -> list[Registers]:
        checks = (self.values[check] for check in checks_behind(inputs))
        return [
            *self.lives_along(axes),
            *(Registers(f"{check.name}_ok", check.dims) for check in checks),
        ]

    def _masks_of(self, op: sched.CheckOp | sched.LoadOp) -> list[Registers]:
        guards = [] if op.guard is None else [self.values[op.guard]]
        return [*self._masks(self.kernel.variation[op.result], op.operands), *guards]

    def print_check(self, op: sched.CheckOp) -> None:
        dims = self.dims_along(self.kernel.variation[op.result])
        checked = self.declare(self.names[op.result], "i64", dims)
        site = f"{self.arguments.derived('site')} + {2 * op.origin}"
        given = f"{self.values[op.index]}, {self.values[op.bound]}, {str(op.wrap).lower()}"
        text = f"idx_check({checked}, {given}, {all_of(self._masks_of(op))}, header, {site})"
        if op.guard is not None:
            text += f" || !{self.values[op.guard]}"
        self.let(f"{checked.name}_ok", "bool", dims, text)
        self.values[op.result] = checked

    def _moving(self, op: sched.AccessOp) -> dict[int, Registers]:
        """The coordinates that are not always zero, by their dimensions."""

        def is_zero(value: SSAValue) -> bool:
            axis = axis_of(value)
            return constant_of(value) == 0 or (axis is not None and self.kernel.widths[axis] == 1)

        return {d: self.values[at] for d, at in enumerate(op.coordinates) if not is_zero(at)}

    def _address(self, op: sched.AccessOp) -> str:
        terms = [
            f"{at} * {self.arguments.stride(op.buffer, d)}" for d, at in self._moving(op).items()
        ]
        return " + ".join([self.arguments.buffer(op.buffer), *terms])

    def _vector_access(
        self, name: str, op: sched.AccessOp, masks: Sequence[Registers], dims: str
    ) -> tuple[str, str] | None:
        """If an access walks memory along the vector: its address, and the arguments after that."""
        walked, buffer, at = op.walks, op.buffer, op.coordinates
        if walked < 0 or self.vector_axis is None:
            return None
        step, others = (
            self.arguments.stride(buffer, walked),
            [d for d in self._moving(op) if d != walked],
        )
        alignment = min(self.vector, VECTOR_BYTES // element_of(buffer).itemsize)
        if "v" in dims_of(masks) or self._divisor(at[walked]) % alignment:
            wanted = self.let(f"{name}_wanted", "bool", dims, all_of(masks))
            how, scale = f"{step}, {wanted.whole}", step
        else:
            is_packed = self.arguments.is_packed(buffer, alignment, walked, others)
            how, scale = f"{step}, {is_packed}, {all_of(masks)}", f"({is_packed} ? 1 : {step})"
        scales = {d: self.arguments.stride(buffer, d) for d in others} | {walked: scale}
        terms = [f"{self.values[at[d]].first} * {scales[d]}" for d in scales]
        return " + ".join([self.arguments.buffer(buffer), *terms]), how

    def _divisor(self, value: SSAValue) -> int:
        """A number that divides a coordinate at the first element of every vector."""
        match op := value.owner:
            case ConstantOp():
                return abs(int(op.value))
            case ElementwiseOp(function="add" | "sub"):
                return math.gcd(*map(self._divisor, op.operands))
            case ElementwiseOp(function="mul"):
                return math.prod(map(self._divisor, op.operands))
        return self.vector if axis_of(value) == self.vector_axis else 1

    def print_load(self, op: sched.LoadOp) -> None:
        name, masks = self.names[op.result], self._masks_of(op)
        dims = self.dims_along(self.kernel.variation[op.result])
        if access := self._vector_access(name, op, masks, dims):
            value = self.values[op.result] = self.declare(name, C_TYPES[op.dtype], dims)
            self.each(dims[:-1], f"{value.whole} = idx_load<V>({access[0]}, {access[1]});")
            return
        address = self._address(op)
        self.define(
            op.result,
            dims,
            f"idx_read_if({all_of(masks)}, {address})" if masks else f"idx_read({address})",
        )

    def print_store(self, op: sched.StoreOp) -> None:
        name, axes = f"{self.names[op.buffer]}_stored", self.kernel.axes_of_store(op)
        value, dims = self.values[op.value], self.dims_along(axes)
        firsts = dict.fromkeys(at for axis, at in self.firsts.items() if axis not in axes)
        masks = [*firsts, *self._masks(axes, op.coordinates)]
        if access := self._vector_access(name, op, masks, dims):
            if "v" not in value.dims:
                value = self.let(name, C_TYPES[element_of(op.buffer)], value.dims + "v", str(value))
            function = "idx_accumulate" if op.atomic else "idx_store"
            self.each(dims[:-1], f"{function}({access[0]}, {value.whole}, {access[1]});")
            return
        function, condition = (
            "idx_add" if op.atomic else "idx_write",
            f"if ({all_of(masks)}) " if masks else "",
        )
        self.each(dims, f"{condition}{function}({self._address(op)}, {value});")

    def start(self, name: str, kind: str, dtype: DType, dims: str) -> Registers:
        return self.let(name, C_TYPES[dtype], dims, c_family.identity(kind, dtype), mutable=True)

    def accumulate(
        self, total: Registers, kind: str, terms: Sequence[SSAValue], over: Sequence[int]
    ) -> None:
        """Combine into `total` every point that the thread holds of the axes `over`."""
        first, *second = (self.values[term] for term in terms)
        text = c_family.combine(kind, element_of(terms[0]), str(total), str(first))
        if second:
            text = f"idx_fma({first}, {second[0]}, {total})"
        condition = f"if ({all_of(lives)}) " if (lives := self.lives_along(over)) else ""
        self.each(
            dims_of([total, *(self.positions[axis] for axis in over)]),
            f"{condition}{total} = {text};",
        )

    def fold(self, total: Registers, kind: str, dtype: DType, lanes: object | None) -> None:
        """Combine `total` across so many lanes, or across the whole block."""
        name, both = C_TYPES[dtype], c_family.combine(kind, dtype, "a", "b")
        how = f"[]({name} a, {name} b) -> {name} {{ return {both}; }}"
        call = f"idx_fold({total}, {lanes}, {how})" if lanes else f"idx_fold_block({total}, {how})"
        self.each(total.dims, f"{total} = {call};")

    def print_read(self, op: sched.ReadOp) -> None:
        self.values[op.result] = self.values[op.array]
