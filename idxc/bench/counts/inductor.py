"""Counts the kernels that Inductor's own lowering and Triton scheduler make for an H100."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import nullcontext
from math import prod
from typing import Any

from idxc import torch_private as private
from idxc.bench.counts.eager import FALLBACKS, Counter
from idxc.bench.counts.tally import TALLY, Seen
from idxc.report.cost import Cost, indirect, streamed, summed
from idxc.torch_private.scheduling import Access, Kernel, schedule_only


def install() -> None:
    schedule_only(_counted)


def _counted(graph: Callable[..., Any], kernels: Sequence[Kernel]) -> Callable[..., Any]:
    """The graph runs op by op, for its values. Its fallbacks are counted as they run."""
    costs = [(f"inductor {kernel.op or 'triton'}", _cost_of(kernel)) for kernel in kernels]

    def run(*arguments: Any) -> Any:
        for label, cost in costs:
            TALLY.add(label, cost)
        is_unseen = TALLY.costs is not None and not private.dispatch_mode_count()
        with TALLY.seeing(Seen.FALLBACKS), Counter() if is_unseen else nullcontext():
            return graph(*arguments)

    return run


def _cost_of(kernel: Kernel) -> Cost:
    if kernel.op is None:
        return Cost(launches=1) + summed(map(_traffic, kernel.accesses))
    is_free = any(word in kernel.op for word in ("idxc", "view", "reshape", "assert"))
    if is_free or not FALLBACKS.isdisjoint(kernel.op.split(".")):
        return Cost()
    moved = sum(access.elements * access.itemsize for access in kernel.accesses)
    return streamed(moved, 1 + ("scatter_reduce" in kernel.op))


def _traffic(access: Access) -> Cost:
    if not access.is_indirect:
        return streamed(min(access.elements, sum(map(prod, access.loops))) * access.itemsize)

    def points(loop: Sequence[int]) -> int:
        """A gather that is a piece of a concatenation reads only its own rows' width."""
        is_rows = len(loop) == 2 and not access.is_write
        return min(prod(loop), loop[0] * access.row) if is_rows else prod(loop)

    touched = sum(map(points, access.loops)) * access.itemsize
    return indirect(access.elements * access.itemsize, touched, access.is_write)
