"""Give each launch the buffers that it writes.

A piece of a concatenation is written in its place there. On the CPU a result takes over the buffer
of a tensor that it is the last to read, which saves memory and a trip to it.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping

from xdsl.dialects.builtin import ModuleOp
from xdsl.dialects.func import FuncOp
from xdsl.ir import Block, Operation, SSAValue

from idxc.dialects.builder import Builder, functions
from idxc.dialects.indexing import PlanOp
from idxc.dialects.launches import AllocOp, FilledOp, LaunchOp, returned_shapes
from idxc.dialects.rewiring import Rewiring
from idxc.dialects.shapes import ConcatOp, SliceOp
from idxc.dialects.sizes import Dim
from idxc.dialects.types import shape_of
from idxc.errors import UnsupportedError
from idxc.passes.base import IdxPass
from idxc.targets import Target


class PlanBuffers(IdxPass):
    name = "plan-buffers"
    summary = "Give each launch its memory"
    once_scheduled = "runs"

    def run(self, module: ModuleOp, target: Target) -> None:
        for function in functions(module):
            _Planner(function, reuses=target.architecture.overwrites_inputs).plan()


def launch_order(block: Block) -> dict[Operation, int]:
    """A number for each op, which ops that share a launch have in common."""
    order, number = {}, 0
    for op in block.ops:
        number += not (isinstance(op, LaunchOp) and op.joins)
        order[op] = number
    return order


def is_last_read(
    tensor: SSAValue, launch: LaunchOp, result: int, order: Mapping[Operation, int]
) -> bool:
    """Whether the launch may write that result over the tensor."""

    def is_harmless(user: Operation) -> bool:
        if user is launch:
            return launch.may_overwrite(result, tensor)
        # A plan copies its payload at once, but may read its index later.
        is_read = isinstance(user, LaunchOp) or (
            isinstance(user, PlanOp) and user.index is not tensor
        )
        return is_read and order[user] < order[launch]

    return not launch.adds and all(is_harmless(use.operation) for use in tensor.uses)


class _Planner:
    def __init__(self, function: FuncOp, reuses: bool) -> None:
        self.block, self.reuses = function.body.block, reuses
        self.order = launch_order(self.block)
        self.places: dict[SSAValue, SSAValue] = {}
        self.returned = returned_shapes(function)

    def plan(self) -> None:
        launches = [op for op in self.block.ops if isinstance(op, LaunchOp)]
        concats = [op for op in self.block.ops if isinstance(op, ConcatOp)]
        planned: dict[LaunchOp, list[SSAValue]] = {}
        for launch in launches:
            if not launch.joins:
                self.builder = Builder.before(launch)
            if launch.adds:
                _check_starts(launch)
            elif not launch.into:
                planned[launch] = [self._place(result) for result in launch.results]
        for launch, places in planned.items():
            launch.write_into(places)
        with Rewiring() as rewiring:
            for concat in concats:
                if concat.result in self.places and all(
                    map(self.places.__contains__, concat.pieces)
                ):
                    rewiring.settle(concat)
                    fields = {"whole": self.places[concat.result], "pieces": concat.pieces}
                    filled = Builder.before(concat).insert(
                        FilledOp.make(concat.result.type, **fields)
                    )
                    rewiring.replace_op(concat, filled)

    def _place(self, value: SSAValue) -> SSAValue:
        """Where `value` is written: its window of a concatenation, or else a buffer of its own."""
        if value in self.places:
            return self.places[value]
        user = value.get_user_of_unique_use()
        concats = [use.operation for use in value.uses if isinstance(use.operation, ConcatOp)]
        if isinstance(user, LaunchOp) and user.adds and value in user.into:
            self.places[value] = self._place(user.results[user.into.index(value)])
        elif len(concats) == 1 and (user or value not in self.returned):
            [concat] = concats
            whole = self._place(concat.result)
            start: Dim = 0
            for piece in concat.pieces:
                window = SliceOp.make(piece.type, source=whole, axis=concat.axis, start=start)
                self.places[piece] = self.builder.insert(window)
                start += shape_of(piece)[concat.axis]
        else:
            alloc = AllocOp.make(value.type, reusing=next(self._spares(value), None))
            self.places[value] = self.builder.insert(alloc)
        return self.places[value]

    def _spares(self, value: SSAValue) -> Iterator[SSAValue]:
        launch, shape = value.owner, shape_of(value)
        if (
            self.reuses
            and isinstance(launch, LaunchOp)
            and self.returned.get(value, shape) == shape
        ):
            for tensor in launch.reads:
                is_own = tensor in self.places and isinstance(self.places[tensor].owner, AllocOp)
                fits = is_own and tensor.type == value.type
                if fits and is_last_read(tensor, launch, launch.results.index(value), self.order):
                    yield tensor


def _check_starts(launch: LaunchOp) -> None:
    """Atomics add in place, so each result lives in the buffer that it starts from."""
    if not all(start.has_one_use() and isinstance(start.owner, LaunchOp) for start in launch.into):
        raise UnsupportedError("`into` must be the result of a kernel, and have no other use")
