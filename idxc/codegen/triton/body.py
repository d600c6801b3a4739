"""Writes a fused op's scalars as operations on masked blocks."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

from idxc.codegen.gpu_schedule import checks_behind
from idxc.codegen.kernel import Fused, Node, Store
from idxc.codegen.text import Writer
from idxc.codegen.triton import scalars
from idxc.dialects.dtypes import BOOL, I8, I64

Dimensions = frozenset[int]
_BLOCK = -1  # among a value's dimensions, it says only that the value is not a scalar


@dataclass(frozen=True)
class Value:
    """A scalar, or a block of full rank that has length 1 in all but `dimensions`."""

    text: str
    dimensions: Dimensions = frozenset()


def spanned(values: Iterable[Value]) -> Dimensions:
    return Dimensions().union(*(value.dimensions for value in values))


def both(masks: Iterable[Value]) -> Value:
    distinct = list(dict.fromkeys(masks))
    return Value(" & ".join(mask.text for mask in distinct), spanned(distinct))


def buffer_name(fused: Fused, buffer: int) -> str:
    return f"{'out' if fused.buffers[buffer].is_written else 'in'}{buffer}"


@dataclass
class Body:
    """One function's text. Whoever writes its loops says what the axes are, and where they end."""

    fused: Fused
    out: Writer
    shape: list[str]  # of the whole block
    dimension_of: dict[int, int]  # for each feature axis that spans one
    values: dict[int, Value] = field(default_factory=dict)
    masks: dict[int, Value] = field(default_factory=dict)  # of the axes that can overrun
    active: Value | None = None  # the rows that the current phase is for
    is_inside: dict[int, Value] = field(default_factory=dict)  # for each check
    unreported: list[str] = field(default_factory=list)

    def let(self, name: str, text: str, dimensions: Iterable[int] = ()) -> Value:
        self.out.line(f"{name} = {text}")
        return Value(name, frozenset(dimensions))

    def shape_of(self, dimensions: Dimensions) -> str:
        lengths = (length if n in dimensions else "1" for n, length in enumerate(self.shape))
        return f"block({', '.join(lengths)})"

    def arange(self, dimension: int) -> str:
        length, rank = self.shape[dimension], len(self.shape)
        return f"along({length}, {dimension}, {rank})" if rank > 1 else f"tl.arange(0, {length})"

    def spread(self, value: Value, dimensions: Dimensions) -> str:
        if dimensions <= value.dimensions:
            return value.text
        return f"tl.broadcast_to({value.text}, {self.shape_of(dimensions | value.dimensions)})"

    def mask(
        self,
        axes: frozenset[int],
        inputs: Sequence[int],
        guard: int | None = None,
        stored: Value | None = None,
    ) -> Value:
        """Where an access may run: inside its axes, and behind no failed check."""
        roles = {self.fused.roles[axis] for axis in axes}
        implied = self.fused.axes_of("segment") if "entry" in roles else ()
        masks = [self.masks[a] for a in sorted(axes) if a in self.masks and a not in implied]
        masks += [self.is_inside[check] for check in checks_behind(self.fused, inputs)]
        masks += [] if guard is None else [self.values[guard]]
        used = [*masks, *(self.values[n] for n in inputs), *([stored] if stored else [])]
        if self.active and self.active.dimensions & spanned(used):
            masks.insert(0, self.active)
        return both(masks)

    def compute(self, nodes: Iterable[int]) -> None:
        for n in nodes:
            if self.fused.nodes[n].op != "axis":
                self.values[n] = self._compute(n, self.fused.nodes[n])

    def _compute(self, n: int, node: Node) -> Value:
        name, inputs = f"v{n}", [self.values[argument] for argument in node.arguments]
        texts = [value.text for value in inputs]
        match node.op:
            case "size":
                return Value(f"n{node.number}")
            case "segment_size":
                return self.let(name, "size.to(tl.int64)", self.values[self._segment].dimensions)
            case "constant":
                return self.let(name, scalars.constant(node.value, node.dtype))
            case "load":
                return self._load(name, node)
            case "check":
                return self._check(n, node)
            case "reduce":
                return self._reduce_features(name, node)
            case "cast":
                text = scalars.cast(texts[0], self.fused.nodes[node.arguments[0]].dtype, node.dtype)
            case "floordiv" | "rem" if self._is_natural(n):
                text = f"{texts[0]} {'%' if node.op == 'rem' else '//'} {texts[1]}"
            case _:
                text = scalars.apply(node.op, texts, self.fused.nodes[node.arguments[-1]].dtype)
        return self.let(name, text, spanned(inputs))

    @property
    def _segment(self) -> int:
        return self.fused.roles.index("segment")

    def _is_natural(self, root: int) -> bool:
        """Whether it is made of positions alone, so that no sign or zero divisor can arise."""

        def is_safe(node: Node) -> bool:
            if node.op in ("floordiv", "rem"):
                divisor = self.fused.nodes[node.arguments[1]]
                return divisor.op == "constant" and divisor.value > 0
            if node.op == "constant":
                return 0 <= node.value < 1 << 20
            return node.op in ("axis", "add", "mul")

        needed = self.fused.dependencies([root])
        return len(needed) < 16 and all(is_safe(self.fused.nodes[n]) for n in needed)

    def _address(self, buffer: int, coordinates: Sequence[int]) -> Value:
        name, at = buffer_name(self.fused, buffer), [self.values[n] for n in coordinates]
        terms = [f"{position.text} * {name}_stride{n}" for n, position in enumerate(at)]
        return Value(" + ".join([name, *terms]), spanned(at))

    def _load(self, name: str, node: Node) -> Value:
        address = self._address(node.number, node.arguments)
        mask = self.mask(node.axes, node.arguments, node.guard)
        masking = f", mask={mask.text}, other=0" if mask.text else ""
        text = f"tl.load({self.spread(address, mask.dimensions)}{masking})"
        return self.let(name, text + " != 0" * (node.dtype == BOOL), spanned([address, mask]))

    def _check(self, n: int, node: Node) -> Value:
        index, bound = (self.values[argument] for argument in node.arguments)
        text = scalars.cast(index.text, self.fused.nodes[node.arguments[0]].dtype, I64)
        live = self.mask(node.axes, node.arguments, node.guard)
        dimensions = index.dimensions
        if node.guard is not None:
            guard = self.values[node.guard]
            text, dimensions = f"tl.where({guard.text}, {text}, 0)", spanned([index, guard])
        self.out.line(f"v{n}, v{n}_ok = check_index({text}, {bound.text}, {bool(node.text)})")
        self.is_inside[n] = Value(f"v{n}_ok", dimensions)
        is_bad = f"{live.text} & " * bool(live.text) + f"(v{n}_ok == 0)"
        site = f"site + {2 * node.number}"
        self.unreported.append(f"report(errors, {site}, {text}, {bound.text}, {is_bad})")
        return Value(f"v{n}", dimensions)

    def report(self) -> None:
        """Comes after a phase's work, since no load can move above a store."""
        self.out.line(*self.unreported)
        self.unreported.clear()

    def _reduce_features(self, name: str, node: Node) -> Value:
        value, wide = self.values[node.arguments[0]], scalars.accumulator_type(node.dtype)
        axes = range(node.number, len(self.fused.roles))
        reduced = frozenset(self.dimension_of[a] for a in axes if a in self.dimension_of)
        text = scalars.cast(self.spread(value, reduced), node.dtype, wide)
        if inside := both(self.masks[axis] for axis in axes if axis in self.masks).text:
            identity = scalars.literal(node.dtype.identity(node.text))
            text = f"tl.where({inside}, {text}, {identity})"
        for dimension in sorted(reduced, reverse=True):
            text = scalars.fold(node.text, text, dimension, wide)
        # Folding keeps the rank, so even a value that spans nothing is now a block.
        kept = value.dimensions - reduced | {_BLOCK} if reduced else value.dimensions
        return self.let(name, scalars.cast(text, wide, node.dtype), kept)

    def store(self, store: Store) -> None:
        """A store that skips an axis is repeated along it, with the same value each time."""
        address, value = self._address(store.buffer, store.coordinates), self.values[store.value]
        mask = self.mask(store.axes, store.coordinates, stored=value)
        dimensions = spanned([value, mask])
        if store.atomic:
            dimensions |= frozenset(range(len(self.shape)))
        text = value.text
        if self.fused.buffers[store.buffer].dtype == BOOL:
            text = scalars.cast(text, BOOL, I8)
        operands = f"{self.spread(address, dimensions)}, {text}" + f", mask={mask.text}" * bool(
            mask.text
        )
        if store.atomic:
            self.out.line(f'tl.atomic_add({operands}, sem="relaxed")')
        else:
            self.out.line(f"tl.store({operands})")
