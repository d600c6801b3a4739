"""Lets a kernel write a mutated input's new value straight over the old one."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from torch import Tensor, is_grad_enabled
from torch.autograd.graph import increment_version
from xdsl.dialects.func import FuncOp
from xdsl.ir import Operation, SSAValue

from idxc.autodiff.functions import results_of
from idxc.dialects.indexing import PlanOp
from idxc.dialects.launches import LaunchOp
from idxc.jit.compiled import CompiledModule
from idxc.passes.plan_buffers import is_last_read, launch_order
from idxc.runtime.arguments import Unchecked
from idxc.runtime.autograd import Positions, Run
from idxc.targets import Target
from idxc.torch_private import is_transformed, is_view_tensor


def _can_be_overwritten(tensor: Tensor, is_recorded: bool) -> bool:
    """Whatever autograd has special rules for is left to `copy_`, which knows them."""
    if tensor.requires_grad and is_grad_enabled() and (tensor.is_leaf or not is_recorded):
        return False
    return tensor.is_contiguous() and not (is_view_tensor(tensor) or tensor.is_inference())


class InPlaceModule(CompiledModule):
    """Where it is safe, each result in `places` is that argument itself, overwritten."""

    def __init__(self, fresh: CompiledModule, places: Mapping[int, int]) -> None:
        super().__init__(fresh.source, **fresh.settings, paths=fresh.interface.influences)
        self.fresh, self.places = fresh, places
        self.key = self.key, *sorted(places.items())

    def call(self, *arguments: Any) -> tuple[Any, ...]:
        grad = is_grad_enabled()
        is_recorded = grad and self.needs_gradient(arguments)
        for position in self.places.values():
            if is_transformed() or not _can_be_overwritten(arguments[position], is_recorded):
                return self.fresh.call(*arguments)
        return self.run_for(arguments, grad)(*arguments)

    def places_in(
        self, forward: FuncOp, target: Target, inputs: Positions = (), saved: Positions = ()
    ) -> dict[int, int]:
        count, outputs = len(forward.args), self.interface.outputs_of(inputs)
        return {
            k: i
            for k, i in self.places.items()
            if target.architecture.overwrites_inputs
            # Autograd must see the write, and must not keep what a later write would spoil.
            and (not inputs or k in outputs)
            and count + k not in saved
            and _can_share(results_of(forward)[k], forward.args[i])
        }

    def overwriting(self, run: Run, places: dict[int, int], count: int, is_recorded: bool) -> Run:
        positions, written = [*map(places.get, range(count))], tuple(places.values())

        def run_in_place(*arguments: Any) -> tuple[Any, ...]:
            out = Unchecked([None if i is None else arguments[i] for i in positions])
            found = run(*arguments, out=out)
            if not is_recorded:  # or else `mark_dirty` does it
                increment_version([arguments[i] for i in written])
            return found

        return run_in_place if places else run


def _can_share(result: SSAValue, argument: SSAValue) -> bool:
    launch = result.owner
    # A bad index must leave the input as it was, so no check may come in or after the kernel.
    if not isinstance(launch, LaunchOp) or len(launch.results) > 1 or launch.origins:
        return False
    assert launch.parent is not None
    order = launch_order(launch.parent)
    if any(_may_fail(op) and op is not launch and order[op] >= order[launch] for op in order):
        return False
    return is_last_read(argument, launch, 0, order)


def _may_fail(op: Operation) -> bool:
    return isinstance(op, PlanOp) or (isinstance(op, LaunchOp) and bool(op.origins or op.plan))
