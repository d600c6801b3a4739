"""Launch independent kernels together, and make independent plans together."""

from __future__ import annotations

from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import Operation

from idxc.dialects.builder import functions
from idxc.dialects.data_sizes import stages_of
from idxc.dialects.kernels import FusedOp, GroupOp, YieldOp
from idxc.dialects.rewiring import Rewiring
from idxc.passes.base import IdxPass
from idxc.passes.group.critical_path import along_critical_path
from idxc.passes.group.neighbours import with_neighbours
from idxc.targets import Target

MAX_MEMBERS = 64


class Group(IdxPass):
    name = "group"
    summary = "Put independent kernels in one launch"

    def run(self, module: ModuleOp, target: Target) -> None:
        arrange = along_critical_path if target.architecture.pays_for_launches else with_neighbours
        for function in functions(module):
            block = function.body.block
            *ops, end = block.ops
            steps = []
            for *stage, last in stages_of(block.ops):
                steps += [*arrange(stage, last, MAX_MEMBERS), *[[last]] * (last is not end)]
            for op in ops:
                op.detach()
            with Rewiring() as rewiring:
                for step in steps:
                    block.insert_op_before(_group(step, rewiring) if step[1:] else step[0], end)


def _group(launch: list[Operation], rewiring: Rewiring) -> GroupOp:
    group = GroupOp.of([op for op in launch if isinstance(op, FusedOp)])
    end = group.body.last_op
    assert isinstance(end, YieldOp)
    for inner, outer in zip(end.values, group.results, strict=True):
        rewiring.replace(inner, outer, but_in=end)
    return group
