"""Builds a `sched.kernel`. Every target's scheduler writes its loops and scalars through this."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from typing import Any

from xdsl.dialects.builtin import LocationAttr, i64
from xdsl.ir import Block, Region, SSAValue

from idxc.dialects import schedule as sched
from idxc.dialects.base import IdxOp
from idxc.dialects.dtypes import DType
from idxc.dialects.elementwise import ELEMENTWISE, ConstantOp
from idxc.dialects.locations import NOWHERE
from idxc.dialects.types import scalar_type
from idxc.passes.schedule.shared.kernel import Fused, Store


class Nest:
    """`values` has the nodes that are known in the current block, among them its fixed axes."""

    def __init__(self, fused: Fused) -> None:
        self.fused, self.nodes = fused, fused.nodes
        self.block = self._top = Block(
            arg_types=[sched.buffer_type(buffer.dtype, buffer.rank) for buffer in fused.buffers]
        )
        self.buffers = self.block.args
        for argument, buffer in zip(self.buffers, fused.buffers, strict=True):
            argument.name_hint = buffer.name
        self.values: dict[int, SSAValue] = {}
        self.arrays: dict[int, SSAValue] = {}  # nodes that are read back from where they were put

    def kernel(self, name: str, **choices: Any) -> sched.KernelOp:
        fused = self.fused
        return sched.KernelOp.around(
            self._top,
            sym_name=name,
            roles=fused.roles,
            widths=tuple(width or 0 for width in fused.widths),
            sizes=fused.size_count,
            writes=sum(buffer.is_written for buffer in fused.buffers),
            keyed=fused.key is not None,
            in_place=fused.is_in_place,
            **choices,
        )

    def add(
        self,
        op: type[IdxOp],
        dtype: DType | None = None,
        at: LocationAttr = NOWHERE,
        /,
        **fields: Any,
    ) -> IdxOp:
        made = op.make(None if dtype is None else scalar_type(dtype), **fields)
        made.location = at
        self.block.add_op(made)
        return made

    def add_array(self, op: type[IdxOp], dtype: DType, **fields: Any) -> SSAValue:
        made = op.make(sched.ArrayType(scalar_type(dtype)), **fields)
        self.block.add_op(made)
        return made.result

    @contextmanager
    def inside(self, block: Block, axes: Sequence[int] = ()) -> Iterator[None]:
        """What becomes known in the block is forgotten after it."""
        outer = self.block, self.values, self.arrays
        self.block, self.values, self.arrays = block, {**self.values}, {**self.arrays}
        for axis, position in zip(axes, block.args, strict=True):
            position.name_hint = self.fused.roles[axis][0]
            self.values[axis] = position
        yield
        self.block, self.values, self.arrays = outer

    @contextmanager
    def scope(self, op: type[sched.ScopeOp], **fields: Any) -> Iterator[Any]:
        axes = fields.get("axes", ())
        if "axes" in fields:
            fields["axes"] = tuple(axes)
        made = op.around(Block(arg_types=[i64] * len(axes)), **fields)
        self.block.add_op(made)
        with self.inside(made.body, axes):
            yield made

    def loop(self, *axes: int, **choices: Any) -> AbstractContextManager[Any]:
        return self.scope(sched.ForOp, axes=axes, **choices)

    def otherwise(self, test: sched.IfOp) -> AbstractContextManager[None]:
        test.add_region(Region(block := Block()))
        return self.inside(block)

    def access_choices(self, coordinates: tuple[int, ...]) -> dict[str, Any]:
        return {}

    def reduce_here(self, n: int) -> SSAValue:
        """A reduction that no accumulator has been made for."""
        raise NotImplementedError

    def compute(self, nodes: Iterable[int]) -> None:
        """Write those of the nodes, in this order, that are not yet known."""
        for n in nodes:
            if n not in self.values:
                self.values[n] = value = self._scalar(n)
                value.name_hint = self.nodes[n].name

    def _scalar(self, n: int) -> SSAValue:
        node = self.nodes[n]
        dtype, at = node.dtype, node.location
        if n in self.arrays:
            return self.add(sched.ReadOp, dtype, array=self.arrays[n]).result
        if node.op == "reduce":
            return self.reduce_here(n)
        inputs = [self.values[m] for m in node.inputs]
        match node.op:
            case "same":
                return inputs[0]
            case "constant":
                op = self.add(ConstantOp, dtype, value=node.value)
            case "size":
                op = self.add(sched.SizeOp, dtype, number=node.number)
            case "segment_size":
                op = self.add(sched.SegmentSizeOp, dtype, at)
            case "load":
                op = self.load(n, inputs, **self.access_choices(node.arguments))
            case "check":
                fields = dict(zip(("index", "bound", "guard"), inputs, strict=False))
                op = self.add(
                    sched.CheckOp, dtype, at, **fields, wrap=bool(node.text), origin=node.number
                )
            case _:
                op = self.add(ELEMENTWISE[node.op], dtype, at, inputs=inputs)
        return op.result

    def load(self, n: int, arguments: Sequence[SSAValue], **choices: Any) -> IdxOp:
        node = self.nodes[n]
        fields = {"source": self.buffers[node.number], "arguments": arguments, **choices}
        return self.add(sched.LoadOp, node.dtype, node.location, **fields)

    def store(self, store: Store, **choices: Any) -> None:
        self.add(
            sched.StoreOp,
            None,
            store.location,
            destination=self.buffers[store.buffer],
            at=[self.values[n] for n in store.coordinates],
            value=self.values[store.value],
            atomic=store.atomic,
            **self.access_choices(store.coordinates),
            **choices,
        )

    def accumulator(self, n: int, axes: Iterable[int], **choices: Any) -> SSAValue:
        node = self.nodes[n]
        fields = {"kind": node.text, "axes": tuple(sorted(axes)), **choices}
        array = self.add_array(sched.AccumulatorOp, node.dtype, **fields)
        array.name_hint = {"add": "sum", "mul": "product"}.get(node.text, "best")
        return array

    def _terms(self, terms: Sequence[int]) -> dict[str, SSAValue]:
        return dict(zip(("term", "times"), (self.values[m] for m in terms), strict=False))

    def accumulate(self, n: int, array: SSAValue) -> None:
        terms = self._terms(self.fused.terms_of(n))
        self.add(sched.AccumulateOp, None, self.nodes[n].location, array=array, **terms)

    def across(self, n: int, terms: Sequence[int]) -> SSAValue:
        """A reduction of features, among the threads that already hold them."""
        node = self.nodes[n]
        axes = tuple(range(node.number, len(self.fused.roles)))
        fields = {"kind": node.text, "axes": axes, **self._terms(terms)}
        return self.add(sched.AcrossOp, node.dtype, node.location, **fields).result

    def totals(self, op: type[sched.TotalsOp], arrays: Iterable[SSAValue], **fields: Any) -> None:
        if listed := list(arrays):
            self.add(op, arrays=listed, **fields)


class ChunkedReduction(ABC):
    """The sorted schedule, on every target.

    A thread adds up one chunk of one segment. Most segments are one chunk, and their thread goes on
    to the epilogue. The chunks of a longer one save partial results, for a fix-up stage to merge.
    """

    def __init__(self, nest: Nest, chunk: int, merged: bool = False) -> None:
        self.nest, self.chunk, self.merged = nest, chunk, merged

    @abstractmethod
    def start(self, is_fix_up: bool) -> dict[int, SSAValue]:
        """An accumulator for each reduction over the entries."""

    @abstractmethod
    def add_entries(self, totals: dict[int, SSAValue]) -> None:
        """The loop over a chunk, after which the accumulators can be read."""

    @abstractmethod
    def epilogue(self) -> None: ...

    def segments(self, **fields: Any) -> AbstractContextManager[Any]:
        axes = self.nest.fused.axes_of("segment")
        return self.nest.scope(
            sched.SegmentsOp, axes=axes, chunk=self.chunk, merged=self.merged, **fields
        )

    def write_chunks(self) -> None:
        nest = self.nest
        with nest.scope(sched.ChunksOp):
            totals = self.start(is_fix_up=False)
            self.add_entries(totals)
            with nest.scope(sched.IfOp, condition="whole" if totals else "first") as test:
                nest.arrays.update(totals)
                self.epilogue()
            if totals:
                with nest.otherwise(test):
                    nest.totals(sched.SaveOp, totals.values())

    def write_fix_up(self, **choices: Any) -> None:
        nest = self.nest
        with self.segments(long=True):
            totals = self.start(is_fix_up=True)
            nest.totals(sched.MergeOp, totals.values(), **choices)
            nest.arrays.update(totals)
            self.epilogue()
