"""What every spelling of indexing comes down to, and its gathers and scatters."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from idxc.dialects.dtypes import BOOL, I64, U8
from idxc.dialects.shapes import replaced
from idxc.dialects.sizes import Dim, Shape
from idxc.frontend.rules.registry import check
from idxc.frontend.rules.terms import BOOL_REDUCTIONS, Term, apply, common_shape, where


@dataclass(frozen=True)
class Selection:
    """For each position in `frame`, one element of a table.

    Along each axis of the table, an index of the frame's shape gives the position, or else it is
    `carried` from an axis of the frame.
    """

    frame: Shape
    indices: Mapping[int, Term]
    carried: Mapping[int, int]
    origin: str
    wrap: bool = False
    ordered: bool = False

    def in_order(self) -> Selection:
        """For an op whose sums eager makes reproducibly on a GPU too, as it sorts."""
        return replace(self, ordered=True)

    @staticmethod
    def along(table: Shape, axis: int, index: Term, origin: str, wrap: bool = False) -> Selection:
        """`table[..., index, ...]`."""
        return Selection.advanced(table, [*[None] * axis, index], origin, wrap)

    @staticmethod
    def advanced(
        table: Shape, indices: Sequence[Term | None], origin: str, wrap: bool = False
    ) -> Selection:
        """NumPy's indexing by arrays, where None stands for a whole axis."""
        given = {axis: index for axis, index in enumerate(indices) if index is not None}
        check(given and max(given) < len(table), f"a tensor of rank {len(table)} lacks that axis")
        entries = common_shape(given.values())
        # Indices that are not adjacent put their axes first.
        place = min(given) if max(given) - min(given) + 1 == len(given) else 0
        others = [axis for axis in range(len(table)) if axis not in given]
        frame = replaced([table[axis] for axis in others], place, *entries, count=0)
        trailing = (1,) * (len(others) - place)
        spread = {a: i.reshape(i.shape + trailing).expand(frame) for a, i in given.items()}
        carried = {axis: k + len(entries) * (k >= place) for k, axis in enumerate(others)}
        return Selection(frame, spread, carried, origin, wrap)

    @staticmethod
    def per_element(axis: int, index: Term, origin: str) -> Selection:
        """As `torch.gather` reads its index. An axis that the index repeats along is carried."""
        indices = {a: Term.iota(index.builder, index.shape, a) for a in index.axes if a != axis}
        carried = {a: a for a in range(index.rank) if a != axis and a not in indices}
        return Selection(index.shape, {**indices, axis: index}, carried, origin)

    def _arrange(self, kept: Sequence[int], entries: Sequence[int]) -> tuple[list[int], list[int]]:
        """The axes of the table and of the frame, in the order that the dialect's ops take."""
        outer = [axis for axis in sorted(kept) if axis < min(self.indices)]
        inner = [axis for axis in sorted(kept) if axis not in outer]
        frame = [*map(self.carried.__getitem__, outer), *entries]
        return [*outer, *sorted(self.indices), *inner], [*frame, *(self.carried[a] for a in inner)]

    def _window(self, table: Term) -> Term:
        """The part of the table that the carried axes reach."""
        for axis, frame_axis in self.carried.items():
            table = table.slice(axis, 0, self.frame[frame_axis])
        return table

    def gather(self, table: Term) -> Term:
        builder, table = table.builder, self._window(table)
        if self._has_no_entries():
            return Term.full(builder, 0, self.frame, table.dtype)
        entries = sorted({axis for index in self.indices.values() for axis in index.axes})
        table_axes, frame_axes = self._arrange(
            [a for a in self.carried if a in table.axes], entries
        )
        value = builder.gather(
            table.over(table_axes),
            [self.indices[axis].over(entries) for axis in sorted(self.indices)],
            table_axes.index(min(self.indices)),
            self.wrap,
            self.origin,
            self.ordered,
        )
        return Term.placed(builder, value, frame_axes, self.frame)

    def scatter(self, kind: str, base: Term, updates: Term) -> Term:
        """`kind` is add, mul, max, min or last."""
        check(base.dtype == updates.dtype, f"cannot put {updates.dtype} values in {base.dtype}")
        if base.dtype == BOOL and kind != "last":
            return self.scatter(BOOL_REDUCTIONS[kind], base.to(U8), updates.to(U8)).to(BOOL)
        builder, window, updates = base.builder, self._window(base), updates.expand(self.frame)
        if self._has_no_entries():
            return base
        entries = [axis for axis in self.entry_axes if self.frame[axis] != 1]
        kept = [a for a, k in self.carried.items() if a in window.axes or k in updates.axes]
        table_axes, frame_axes = self._arrange(kept, entries)
        value = builder.scatter(
            kind,
            window.over(table_axes),
            [self.indices[axis].over(entries) for axis in sorted(self.indices)],
            updates.over(frame_axes),
            table_axes.index(min(self.indices)),
            self.wrap,
            self.origin,
            self.ordered,
        )
        return _put_back(base, Term.placed(builder, value, table_axes, window.shape))

    @property
    def entry_axes(self) -> list[int]:
        return [axis for axis in range(len(self.frame)) if axis not in self.carried.values()]

    def _has_no_entries(self) -> bool:
        return any(self.frame[axis] == 0 for axis in self.entry_axes)

    def counts(self, table: Shape) -> Term:
        """How often each element is selected. It is computed by rows where it can be."""
        builder = next(iter(self.indices.values())).builder
        zeros, ones = Term.full(builder, 0, table, I64), Term.full(builder, 1, self.frame, I64)
        return self.scatter("add", zeros, ones)

    def reduce(self, name: str, base: Term, updates: Term, include_self: bool) -> Term:
        """Torch's reductions: sum, prod, mean, amax and amin."""
        kinds = {"sum": "add", "mean": "add", "prod": "mul", "amax": "max", "amin": "min"}
        kind = {**kinds, "max": "max", "min": "min"}.get(name)
        check(kind, f"the reduction must be one of {', '.join(kinds)}, but is {name!r}")
        check(base.dtype == updates.dtype, f"cannot put {updates.dtype} values in {base.dtype}")
        assert kind
        if name in ("mean", "prod"):
            base, updates = base.widened(), updates.widened()
        identity = base.dtype.identity(kind)
        result = self.scatter(kind, base if include_self else excluded_base(base, kind), updates)
        if name == "mean":
            counts = self.counts(base.shape)
            divisor = counts + 1 if include_self else apply("maximum", counts, 1)
            result = apply(
                "div" if base.dtype.is_float else "floordiv", result, divisor.to(base.dtype)
            )
        if include_self or base.constant == identity:
            return result
        return where(self.counts(base.shape) > 0, result, base)


def excluded_base(like: Term, kind: str) -> Term:
    """A base that changes no result of the reduction, and is never one of its ties."""
    base = like.filled(like.dtype.identity(kind))
    return apply("no_tie", base) if like.dtype.is_float and kind in ("max", "min") else base


def _put_back(base: Term, window: Term) -> Term:
    """`base`, with `window` in its first corner."""
    for axis in range(base.rank):
        length: Dim = window.shape[axis]
        if length != base.shape[axis]:
            return base.updated(_put_back(base.slice(axis, 0, length), window), axis, 0)
    return window
