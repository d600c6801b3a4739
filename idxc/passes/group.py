"""Launch independent kernels together, and make independent plans together."""

from __future__ import annotations

from collections import defaultdict

from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import Block, Operation, SSAValue

from idxc.dialects.builder import functions
from idxc.dialects.gemm import BmmOp
from idxc.dialects.indexing import PlanOp, SegmentIdsOp
from idxc.dialects.kernels import FusedOp, GroupOp, YieldOp, inputs_of
from idxc.dialects.rewiring import Rewiring
from idxc.dialects.shapes import RequireOp
from idxc.passes.base import IdxPass
from idxc.targets import Target

MAX_MEMBERS = 64
# A kernel moves up past at most this many launches, since its results then live longer.
REACH = 2


class Group(IdxPass):
    name = "group"

    def run(self, module: ModuleOp, target: Target) -> None:
        for function in functions(module):
            _regroup(function.body.block)


def _regroup(block: Block) -> None:
    """Ops go into numbered rounds: first what costs no launch, then plans, then one launch."""
    *ops, end = block.ops
    launches: list[list[Operation]] = []
    before: dict[int, list[Operation]] = defaultdict(list)
    ready: dict[SSAValue, int] = {}  # the first round that can use a value
    for op in ops:
        earliest = max((ready.get(value, 0) for value in inputs_of(op)), default=0)
        if isinstance(op, FusedOp | GroupOp | BmmOp | SegmentIdsOp):
            rounds = range(max(earliest, len(launches) - REACH), len(launches))
            chosen = next((n for n in rounds if _can_join(op, launches[n])), len(launches))
            if chosen == len(launches):
                launches.append([])
            launches[chosen].append(op)
            earliest = chosen + 1
        else:
            before[earliest].append(op)
        ready.update(dict.fromkeys(op.results, earliest))
    for op in ops:
        op.detach()
    with Rewiring() as rewiring:
        for number, launch in enumerate([*launches, []]):
            ordered = sorted(before[number], key=lambda op: _ORDER.get(type(op), 1))
            ordered += launch if len(launch) < 2 else [_group(launch, rewiring)]
            block.insert_ops_before(ordered, end)


_ORDER: dict[type[Operation], int] = {RequireOp: 0, PlanOp: 2}


def _can_join(op: Operation, launch: list[Operation]) -> bool:
    return isinstance(op, FusedOp) and isinstance(launch[0], FusedOp) and len(launch) < MAX_MEMBERS


def _group(launch: list[Operation], rewiring: Rewiring) -> GroupOp:
    group = GroupOp.of([op for op in launch if isinstance(op, FusedOp)])
    end = group.body.last_op
    assert isinstance(end, YieldOp)
    for inner, outer in zip(end.values, group.results, strict=True):
        rewiring.replace(inner, outer, but_in=end)
    return group
