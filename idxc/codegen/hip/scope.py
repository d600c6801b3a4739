"""Writes the scalars of a fused body, each when it is first needed.

A value may be an array in registers: over `u`, a batch of entries, and over `v`, the elements of a
vector. Each statement covers its whole array, so a batch's loads are all issued before any is used.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from contextlib import ExitStack
from copy import copy
from dataclasses import dataclass

from idxc.codegen.c_family import C_TYPES, combine, expression, literal
from idxc.codegen.gpu_schedule import VECTOR_BYTES, checks_behind, fused_product
from idxc.codegen.hip.arguments import Arguments
from idxc.codegen.hip.schedule import Part
from idxc.codegen.kernel import Fused, Store
from idxc.codegen.text import Writer


@dataclass(frozen=True)
class Value:
    name: str
    dims: str = ""  # "", "u", "v" or "uv"

    def __str__(self) -> str:
        return self.name + "".join(f"[{dim}]" for dim in self.dims)

    @property
    def whole(self) -> str:
        """The vector, not an element of it."""
        return self.name + "[u]" * ("u" in self.dims)

    @property
    def first(self) -> str:
        return self.whole + "[0]" * ("v" in self.dims)


def dims_of(values: Iterable[Value]) -> str:
    return "".join(sorted({dim for value in values for dim in value.dims}))


def all_of(conditions: Iterable[Value]) -> str:
    return " && ".join(map(str, conditions)) or "true"


class Scope:
    """A C++ block, with the nodes that are known in it."""

    def __init__(self, fused: Fused, part: Part, arguments: Arguments, out: Writer) -> None:
        self.fused, self.part, self.arguments, self.out = fused, part, arguments, out
        self.vector_axis = part.vector_axis if part.vector > 1 else None
        self.values: dict[int, Value] = {}
        # Whether the thread's point along some axes exists. It masks all that varies along them.
        self.lives: list[tuple[frozenset[int], Value]] = []
        # For each axis that threads are spread over, whether this one is its first. Only that one
        # runs a store which lacks the axis.
        self.firsts: dict[int, Value] = {}

    def inner(self) -> Scope:
        scope = copy(self)
        scope.values, scope.lives, scope.firsts = {**self.values}, [*self.lives], {**self.firsts}
        return scope

    def each(self, dims: str, statement: str) -> None:
        self.out.line("".join(f"IDX_EACH({dim}, {dim.upper()}) " for dim in dims) + statement)

    def declare(self, name: str, kind: str, dims: str) -> Value:
        element = f"Pack<{kind}, V>" if "v" in dims else kind
        self.out.line(f"{element} {name}{'[U]' * ('u' in dims)};")
        return Value(name, dims)

    def define(self, name: str, kind: str, dims: str, text: str, mutable: bool = False) -> Value:
        if not dims:
            self.out.line(f"{'' if mutable else 'const '}{kind} {name} = {text};")
            return Value(name)
        value = self.declare(name, kind, dims)
        self.each(dims, f"{value} = {text};")
        return value

    def axis_name(self, axis: int) -> str:
        return f"{self.fused.roles[axis]}{axis}"

    def bind_axis(self, axis: int, digit: str) -> None:
        """Along the vector axis, `digit` counts vectors."""
        name = self.axis_name(axis)
        if axis != self.vector_axis:
            at = self.define(name, "i64", "", digit)
        else:
            self.out.line(f"const i64 {name}_vector = {digit};")
            at = self.define(name, "i64", "v", f"{name}_vector * V + v")
            if self.fused.widths[axis] is None:
                self.limit([axis], f"in_{name}", "v", f"{at} < {self.arguments.extent(axis)}")
        self.values[axis], self.firsts[axis] = at, Value(f"{at.first} == 0")

    def limit(self, axes: Iterable[int], name: str, dims: str, condition: str) -> Value:
        live = self.define(name, "bool", dims, condition)
        self.lives.append((frozenset(axes), live))
        return live

    def dims_along(self, axes: Iterable[int]) -> str:
        return dims_of(self.values[axis] for axis in axes)

    def lives_along(self, axes: Iterable[int]) -> list[Value]:
        return [live for limited, live in self.lives if not limited.isdisjoint(axes)]

    def compute(self, roots: Iterable[int], except_along: Iterable[int] = ()) -> None:
        """With `except_along`, only what can be hoisted out of a loop over those axes."""
        excluded, nodes = frozenset(except_along), self.fused.nodes
        # A thread stalls at the first use of a load, so all that can be issued go before that.
        waits: dict[int, int] = {}
        for n in self.fused.dependencies(roots):
            inputs = () if nodes[n].op == "reduce" else nodes[n].inputs
            before = (waits[m] + (nodes[m].op == "load") for m in inputs)
            waits[n] = max(before, default=0)
        for n in sorted(waits, key=waits.__getitem__):
            if n not in self.values and excluded.isdisjoint(nodes[n].axes):
                self.values[n] = self._node(n)

    def _node(self, n: int) -> Value:
        node = self.fused.nodes[n]
        name, kind = f"x{n}", C_TYPES[node.dtype]
        match node.op:
            case "size":
                return Value(self.arguments.size(node.number))
            case "segment_size":
                segment = self.values[self.fused.axes_of("segment")[0]]
                text = f"idx_segment_size({self.arguments.plan()}, {segment})"
                return self.define(name, kind, "", text)
            case "load":
                return self._load(n)
            case "check":
                return self._check(n)
            case "reduce":
                return self._reduce_alone(n)
        inputs = [self.values[argument] for argument in node.arguments]
        if node.op in ("floordiv", "rem") and self._is_position(n):
            text = "idx_position_{}({}, {})".format(node.op, *inputs)
            return self.define(name, kind, dims_of(inputs), text)
        dtypes = [self.fused.nodes[argument].dtype for argument in node.arguments]
        text = expression(node, list(map(str, inputs)), dtypes)
        return self.define(name, kind, dims_of(inputs), text)

    def _is_position(self, n: int) -> bool:
        """Whether a node fits in 32 unsigned bits whenever the kernel's numbers do."""
        node = self.fused.nodes[n]
        if node.op in ("floordiv", "rem"):
            return all(map(self._is_position, node.arguments))
        if node.op == "constant":
            return 0 <= node.value < 1 << 32
        return node.op in ("axis", "size", "check", "segment_size")

    def _masks(self, axes: Iterable[int], inputs: Iterable[int]) -> list[Value]:
        passed = [Value(f"ok{n}", self.values[n].dims) for n in checks_behind(self.fused, inputs)]
        return [*self.lives_along(axes), *passed]

    def _node_masks(self, n: int) -> list[Value]:
        node = self.fused.nodes[n]
        guards = [] if node.guard is None else [self.values[node.guard]]
        return [*self._masks(node.axes, node.inputs), *guards]

    def _check(self, n: int) -> Value:
        node = self.fused.nodes[n]
        index, bound = (self.values[argument] for argument in node.arguments)
        checked = self.declare(f"x{n}", "i64", self.dims_along(node.axes))
        site = f"{self.arguments.derived('site')} + {2 * node.number}"
        wrap, wanted = str(node.text == "wrap").lower(), all_of(self._node_masks(n))
        text = f"idx_check({checked}, {index}, {bound}, {wrap}, {wanted}, header, {site})"
        if node.guard is not None:
            text += f" || !{self.values[node.guard]}"
        self.define(f"ok{n}", "bool", checked.dims, text)
        return checked

    def _address(self, buffer: int, coordinates: Sequence[int]) -> str:
        terms = [
            f"{self.values[n]} * {self.arguments.stride(buffer, dimension)}"
            for dimension, n in enumerate(coordinates)
            if not self._is_zero(n)
        ]
        return " + ".join([self.arguments.buffer(buffer), *terms])

    def _is_zero(self, n: int) -> bool:
        node = self.fused.nodes[n]
        is_single = node.op == "axis" and self.fused.widths[n] == 1
        return is_single or (node.op == "constant" and node.value == 0)

    def _vector_access(
        self,
        name: str,
        buffer: int,
        coordinates: tuple[int, ...],
        masks: Sequence[Value],
        dims: str,
    ) -> tuple[str, str] | None:
        """If an access walks memory along the vector: its address, and the arguments after that."""
        if self.vector_axis is None:
            return None
        walked = self.fused.unit_dimension(coordinates, self.vector_axis)
        if walked is None:
            return None
        step = self.arguments.stride(buffer, walked)
        others = [d for d, n in enumerate(coordinates) if d != walked and not self._is_zero(n)]
        alignment = min(self.part.vector, VECTOR_BYTES // self.fused.buffers[buffer].dtype.itemsize)
        if "v" in dims_of(masks) or self._divisor(coordinates[walked]) % alignment:
            wanted = self.define(f"{name}_wanted", "bool", dims, all_of(masks))
            how, scale = f"{step}, {wanted.whole}", step
        else:
            is_packed = self.arguments.is_packed(buffer, alignment, walked, others)
            how, scale = f"{step}, {is_packed}, {all_of(masks)}", f"({is_packed} ? 1 : {step})"
        scales = {d: self.arguments.stride(buffer, d) for d in others} | {walked: scale}
        terms = [f"{self.values[coordinates[d]].first} * {scales[d]}" for d in scales]
        return " + ".join([self.arguments.buffer(buffer), *terms]), how

    def _divisor(self, n: int) -> int:
        """A number that divides a coordinate at the first element of every vector."""
        node = self.fused.nodes[n]
        match node.op:
            case "axis" if n == self.vector_axis:
                return self.part.vector
            case "constant":
                return abs(int(node.value))
            case "add" | "sub":
                return math.gcd(*map(self._divisor, node.arguments))
            case "mul":
                return math.prod(map(self._divisor, node.arguments))
        return 1

    def _load(self, n: int) -> Value:
        node = self.fused.nodes[n]
        name, kind, dims = f"x{n}", C_TYPES[node.dtype], self.dims_along(node.axes)
        masks = self._node_masks(n)
        if access := self._vector_access(name, node.number, node.arguments, masks, dims):
            value = self.declare(name, kind, dims)
            self.each(dims[:-1], "{} = idx_load<V>({}, {});".format(value.whole, *access))
            return value
        address = self._address(node.number, node.arguments)
        text = f"idx_read_if({all_of(masks)}, {address})" if masks else f"idx_read({address})"
        return self.define(name, kind, dims, text)

    def store(self, store: Store) -> None:
        self.compute([*store.coordinates, store.value])
        name, kind = f"stored{store.buffer}", C_TYPES[self.fused.buffers[store.buffer].dtype]
        value, dims = self.values[store.value], self.dims_along(store.axes)
        firsts = dict.fromkeys(at for axis, at in self.firsts.items() if axis not in store.axes)
        masks = [*firsts, *self._masks(store.axes, store.coordinates)]
        if access := self._vector_access(name, store.buffer, store.coordinates, masks, dims):
            if "v" not in value.dims:
                value = self.define(name, kind, value.dims + "v", str(value))
            function = "idx_accumulate" if store.atomic else "idx_store"
            self.each(dims[:-1], f"{function}({access[0]}, {value.whole}, {access[1]});")
            return
        function = "idx_add" if store.atomic else "idx_write"
        condition = f"if ({all_of(masks)}) " if masks else ""
        address = self._address(store.buffer, store.coordinates)
        self.each(dims, f"{condition}{function}({address}, {value});")

    def operands_of(self, reduction: int) -> tuple[int, ...]:
        return fused_product(self.fused, reduction) or self.fused.nodes[reduction].arguments

    def start(self, reduction: int, dims: str, name: str = "") -> Value:
        """An accumulator, at the reduction's identity."""
        node = self.fused.nodes[reduction]
        identity = literal(node.dtype.identity(node.text), node.dtype)
        return self.define(name or f"x{reduction}", C_TYPES[node.dtype], dims, identity, True)

    def combined(self, reduction: int, earlier: object, later: object) -> str:
        node = self.fused.nodes[reduction]
        return combine(node.text, node.dtype, str(earlier), str(later))

    def accumulate(self, reduction: int, total: Value, over: Sequence[int]) -> None:
        """Combine into `total` every point that the thread holds of the axes `over`."""
        self.compute(operands := self.operands_of(reduction))
        inputs = [self.values[n] for n in operands]
        if len(inputs) == 2:
            text = f"idx_fma({inputs[0]}, {inputs[1]}, {total})"
        else:
            text = self.combined(reduction, total, inputs[0])
        lives = self.lives_along(over)
        condition = f"if ({all_of(lives)}) " if lives else ""
        dims = dims_of([total, *(self.values[axis] for axis in over)])
        self.each(dims, f"{condition}{total} = {text};")

    def fold(self, reduction: int, total: Value, function: str, *arguments: str) -> None:
        """Combine `total` across lanes, by `idx_fold` or `idx_fold_block`."""
        kind = C_TYPES[self.fused.nodes[reduction].dtype]
        how = f"[]({kind} a, {kind} b) -> {kind} {{ return {self.combined(reduction, 'a', 'b')}; }}"
        self.each(total.dims, f"{total} = {function}({', '.join([str(total), *arguments, how])});")

    def _reduce_alone(self, n: int) -> Value:
        """A reduction in a loop of the thread's own, for those that the schedule has no use for."""
        fused, node = self.fused, self.fused.nodes[n]
        is_planned = fused.has_plan and fused.is_over_entries(n)
        over = range(node.number, node.number + 1 if fused.is_over_entries(n) else len(fused.roles))
        total = self.start(n, self.dims_along(node.axes))
        scope = self.inner()
        scope.vector_axis = None if self.vector_axis in over else self.vector_axis
        scope.values = {
            m: v for m, v in self.values.items() if fused.nodes[m].axes.isdisjoint(over)
        }
        scope.lives = [(axes.difference(over), live) for axes, live in self.lives]
        with ExitStack() as loops:
            for axis in over:
                step, first, end = f"step{axis}", "0", self.arguments.extent(axis)
                at = step
                if is_planned:
                    plan, segment = self.arguments.plan(), self.values[axis - 1]
                    first, end = (
                        f"idx_plan_at({plan}.offsets, {segment}{k})" for k in ("", " + 1")
                    )
                    at = f"idx_plan_at({plan}.order, {step})"
                header = f"for (i64 {step} = {first}; {step} < {end}; ++{step})"
                loops.enter_context(self.out.braces(header))
                scope.bind_axis(axis, at)
            scope.accumulate(n, total, over)
        return total
