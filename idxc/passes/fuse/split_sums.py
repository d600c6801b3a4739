"""Leave the second half of a long sum for later, where launches are costly.

A sum down the columns of a matrix, such as a bias's gradient, needs a fix-up launch to combine its
chunks. If no kernel waits for it, its kernel stores the chunks' sums, and another adds those up.
`group` then gives all such kernels one launch.
"""

from __future__ import annotations

from collections.abc import Sequence

from xdsl.dialects.builtin import ModuleOp, i64
from xdsl.dialects.func import ReturnOp
from xdsl.ir import Attribute, SSAValue
from xdsl.rewriter import InsertPoint, Rewriter

from idxc.autodiff.functions import body_of
from idxc.dialects.builder import erase_dead_ops, functions
from idxc.dialects.dtypes import I64
from idxc.dialects.kernels import Axis, FusedOp, LoadOp, ReduceOp, StoreOp, is_static_width
from idxc.dialects.rewiring import Rewiring
from idxc.dialects.shapes import ViewOp
from idxc.dialects.sizes import product
from idxc.dialects.types import tensor_type
from idxc.dialects.typical import estimate
from idxc.passes.base import IdxPass
from idxc.passes.fuse.scalars import Scalars
from idxc.passes.instrumentation import applied
from idxc.targets import UNSPLIT_ENTRIES, Target

MIN_WIDTH = 32  # in a narrower row, threads share the entries
# A chunk is as short as this, unless there would be more chunks than it takes to fill a GPU.
SHORTEST_CHUNK, ENOUGH_CHUNKS = 16, 1024


class SplitSums(IdxPass):
    name = "split-sums"
    summary = "Finish long sums in one shared launch, where launches are costly"

    def run(self, module: ModuleOp, target: Target) -> None:
        for function in functions(module) if target.architecture.pays_for_launches else ():
            kernels = [op for op in body_of(function) if isinstance(op, FusedOp) and _can_wait(op)]
            with Rewiring() as rewiring:
                for op in kernels if len(kernels) > 1 else ():
                    applied(_sums(op)[0], "the sum is finished later, in a launch that is shared")
                    _split(op, rewiring)


def _stores(op: FusedOp, per_entry: bool) -> list[StoreOp]:
    variation = op.variation()
    stores = (inner for inner in op.body.ops if isinstance(inner, StoreOp))
    return [s for s in stores if per_entry == any(0 in variation[v] for v in s.operands)]


def _sums(op: FusedOp) -> list[ReduceOp]:
    entry = op.positions("entry")
    return [inner for inner in op.body.ops if isinstance(inner, ReduceOp) and inner.axes == entry]


def _can_wait(op: FusedOp) -> bool:
    if op.operands or op.roles[:2] != ("entry", "feature") or not _sums(op):
        return False
    entries, *features = op.extents
    if not is_static_width(features) or estimate(product(features), op) < MIN_WIDTH:
        return False
    is_long = estimate(entries, op) > 2 * UNSPLIT_ENTRIES
    totals = [op.results[store.number] for store in _stores(op, per_entry=False)]
    is_plain = all(total.kind != "last" for total in _sums(op))
    return is_long and is_plain and bool(totals) and all(map(_is_only_returned, totals))


def _is_only_returned(value: SSAValue) -> bool:
    return all(
        _is_only_returned(user.result) if isinstance(user, ViewOp) else isinstance(user, ReturnOp)
        for user in (use.operation for use in value.uses)
    )


def _split(op: FusedOp, rewiring: Rewiring) -> None:
    entries, *features = op.axes
    chunk = SHORTEST_CHUNK
    while chunk < UNSPLIT_ENTRIES and estimate(entries.extent, op) >= 2 * chunk * ENOUGH_CHUNKS:
        chunk *= 2
    chunks = (entries.extent + chunk - 1) // chunk
    first = _Half(op, [Axis("outer", chunks), Axis("entry", chunk), *features])
    partials = first.sum_chunks(chunk, rewiring)
    _Half(op, [Axis("entry", chunks), *features]).add_up(partials, rewiring)
    op.detach()
    op.drop_all_references()


class _Half:
    """A copy of a kernel's body, on other axes before its features."""

    def __init__(self, op: FusedOp, axes: Sequence[Axis]) -> None:
        self.op, self.axes, self.scalars = op, axes, Scalars()
        self.at = [self.scalars.block.insert_arg(i64, n) for n in range(len(axes))]
        features = op.positions("feature")
        self.copies: dict[SSAValue, SSAValue] = dict(
            zip(features, self.at[-len(features) :], strict=True)
        )
        variation = op.variation()
        # For each sum, the features that it varies along.
        self.sums = {s: [f for f in features if f.index in variation[s.result]] for s in _sums(op)}

    def sum_chunks(self, chunk: int, rewiring: Rewiring) -> list[SSAValue]:
        """The last chunk repeats the last entry, whose stores are harmless and whose terms are
        left out.
        """
        op, scalars, (number, within) = self.op, self.scalars, self.at[:2]
        place = scalars.apply("add", scalars.apply("mul", number, scalars.constant(chunk)), within)
        last = scalars.constant(op.extents[0] - 1, I64)
        is_inside = scalars.apply("le", place, last)
        self.copies[op.body.args[0]] = scalars.apply("minimum", place, last)
        stores, types = list[StoreOp](), list[Attribute]()
        for inner in op.body.ops:
            if isinstance(inner, ReduceOp) and inner in self.sums:
                nothing = scalars.constant(inner.dtype.identity(inner.kind), inner.dtype)
                term = scalars.apply("select", is_inside, self.copies[inner.value], nothing)
                total = self._reduce(inner, term, within)
                fields = {"value": total, "coordinates": self._place(inner), "number": len(types)}
                stores.append(StoreOp.make(None, **fields))
                shape = [self.axes[0].extent, *(op.extents[f.index] for f in self.sums[inner])]
                types.append(tensor_type(shape, inner.dtype))
            elif not isinstance(inner, StoreOp):
                scalars.block.add_op(inner.clone(self.copies))
        scalars.block.add_ops(stores)
        return self._finish(types, _stores(op, per_entry=True), rewiring)

    def add_up(self, partials: Sequence[SSAValue], rewiring: Rewiring) -> None:
        op, scalars = self.op, self.scalars
        self.copies[op.body.args[0]] = self.at[0]  # for what nothing will use
        tensors = dict(zip(self.sums, partials, strict=True))
        for inner in op.body.ops:
            if isinstance(inner, ReduceOp) and inner in self.sums:
                fields = {"tensor": tensors[inner], "arguments": self._place(inner)}
                self._reduce(inner, scalars.make(LoadOp, inner.dtype, **fields), self.at[0])
            elif not isinstance(inner, StoreOp):
                scalars.block.add_op(inner.clone(self.copies))
        self._finish([], _stores(op, per_entry=False), rewiring)

    def _place(self, total: ReduceOp) -> tuple[SSAValue, ...]:
        return self.at[0], *(self.copies[feature] for feature in self.sums[total])

    def _reduce(self, total: ReduceOp, term: SSAValue, axis: SSAValue) -> SSAValue:
        self.scalars.location = total.location
        made = self.scalars.make(ReduceOp, total.dtype, kind=total.kind, value=term, axes=(axis,))
        self.copies[total.result] = made
        return made

    def _finish(
        self, types: Sequence[Attribute], stores: Sequence[StoreOp], rewiring: Rewiring
    ) -> list[SSAValue]:
        """Takes over these stores of the kernel's. Returns the results that come before theirs."""
        op, block = self.op, self.scalars.block
        for number, store in enumerate(stores, len(types)):
            value, *at = (self.copies[operand] for operand in store.operands)
            block.add_op(copy := StoreOp.make(None, value=value, coordinates=at, number=number))
            copy.location = store.location
        erase_dead_ops(block)
        old = [op.results[store.number] for store in stores]
        kernel = FusedOp.around(block, self.axes, [*types, *(value.type for value in old)])
        Rewriter.insert_op(kernel, InsertPoint.before(op))
        for value, new in zip(old, kernel.results[len(types) :], strict=True):
            rewiring.replace(value, new)
        return list(kernel.results[: len(types)])
