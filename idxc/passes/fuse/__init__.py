"""Turn everything but plans and GEMMs into kernels, with as little in memory between them as pays.

What remains is `idx.fused`, `idx.bmm`, `idx.plan`, `idx.segment_ids`, scans, sorts, and ops that
cost no kernel: views, those on sizes, and `idx.concat` of pieces that are written in place.
"""

from __future__ import annotations

from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import SSAValue

from idxc.dialects.builder import erase_dead_ops, functions, returned
from idxc.dialects.rewiring import Rewiring
from idxc.passes.base import IdxPass
from idxc.passes.drop_cofactors import drop_cofactors
from idxc.passes.fuse.clusters import Cluster, form_clusters
from idxc.passes.fuse.lowering import lower
from idxc.passes.fuse.materialise import choose_what_to_store
from idxc.passes.fuse.prepare import prepare
from idxc.passes.lookups_to_gathers import lookups_to_gathers
from idxc.targets import Target


class Fuse(IdxPass):
    name = "fuse"
    summary = "Turn all but plans and GEMMs into fused kernels"

    def run(self, module: ModuleOp, target: Target) -> None:
        for function in functions(module):
            block = function.body.block
            # No kernel can hold these ops, and the passes that remove them may have been skipped.
            lookups_to_gathers(function)
            drop_cofactors(block)
            erase_dead_ops(block)
            storage = choose_what_to_store(block, prepare(block, target), target)
            end = returned(function)
            replacements: list[tuple[SSAValue, SSAValue]] = []
            for step in form_clusters(block, storage, target.architecture):
                if isinstance(step, Cluster):
                    block.insert_op_before(kernel := lower(step, storage), end)
                    replacements += zip(step.stored, kernel.results, strict=True)
                elif step is not end:
                    step.detach()
                    block.insert_op_before(step, end)
            with Rewiring() as rewiring:
                for old, new in replacements:
                    rewiring.replace(old, new)
            erase_dead_ops(block)
