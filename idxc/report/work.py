"""Counts what a call of a lowered function does, from its IR and the call's sizes."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from math import prod
from types import ModuleType
from typing import NamedTuple

from xdsl.dialects.builtin import ModuleOp
from xdsl.dialects.func import FuncOp

from idxc.dialects import schedule as sched
from idxc.dialects.builder import functions
from idxc.dialects.data_sizes import binds_in
from idxc.dialects.indexing import OCCUPIED
from idxc.dialects.kernels import FusedOp, GroupOp
from idxc.dialects.launches import LAUNCHED, FixedKernelOp, LaunchOp, kernels_in
from idxc.dialects.sizes import Dim, dense_strides, names_in, substitute
from idxc.dialects.typical import estimate
from idxc.passes.schedule.shared.kernel import Fused, describe_fused
from idxc.pipeline import compile_schedules
from idxc.program import artifact
from idxc.program.artifact import PlanSlot, TensorSlot, View
from idxc.report.cost import Cost, row_sort, streamed, summed
from idxc.report.traffic import Memory, points, traffic
from idxc.runtime.gemm_layout import Signature, extent
from idxc.targets import HOST, Target

Strides = Mapping[int, Sequence[int]]  # by an argument's position; the others are contiguous


class Index(NamedTuple):
    """What a plan is asked for."""

    buffer: int
    offset: int
    memory: Memory
    segments: int
    wrap: bool
    is_sorted: bool


class _Member(NamedTuple):
    fused: Fused
    least_split: int | None  # the fewest entries for which it has a fix-up to launch


@dataclass(frozen=True, eq=False)
class Work:
    function: artifact.Function
    launched: Sequence[tuple[artifact.Kernel, Sequence[_Member]]]  # for each launch step
    target: Target
    saved: Sequence[int] | None  # if it is a backward, as in `artifact.Gradient`
    data_sizes: Mapping[str, int]  # the typical ones, of its module
    derived_from: str | None  # the function that it is a half of the gradient of, or the JVP of

    def knows(self, sizes: Mapping[str, int]) -> bool:
        dims = (dim for slot in self.function.arguments for dim in artifact.dims_of(slot))
        known = {*sizes, *self.data_sizes}
        return all(name in known or name.startswith(OCCUPIED) for name in names_in(*dims))

    def cost(
        self, sizes: Mapping[str, int], strides: Strides, is_kept: Callable[[Index], bool]
    ) -> Cost:
        """`is_kept` says whether an earlier call has left a plan of this index in the cache."""
        return _Call(self, sizes, strides, is_kept).cost()


def works_of(module: ModuleOp, target: Target) -> list[Work]:
    """For each function of a fused module, which is left as it is."""
    program = compile_schedules(scheduled := module.clone(), target)
    kernels, files = kernels_in(scheduled), {kernel.name: kernel for kernel in program.kernels}
    saved = {gradient.backward: gradient.saved for gradient in program.gradients}

    sources = {name: g.function for g in program.gradients for name in (g.forward, g.backward)}
    sources |= {jvp.name: jvp.function for jvp in program.jvps}
    binds = (op for function in functions(module) for op in binds_in(function.body.block))
    data_sizes = {str(op.size): estimate(op.size, op) for op in binds}

    def work(fused: FuncOp, lowered: FuncOp, host: artifact.Function) -> Work:
        ops = [op for op in fused.body.block.ops if isinstance(op, LAUNCHED)]
        steps = [step for step in host.steps if isinstance(step, artifact.Launch)]
        own = (kernels[op.kernel] for op in lowered.body.block.ops if isinstance(op, LaunchOp))
        launched = []
        for op, step in zip(ops, steps, strict=True):
            splits = [_least_split(next(own)) for _ in step.members]
            members = op.members if isinstance(op, GroupOp) else [op]
            records = [describe_fused(m).kernel for m in members if isinstance(m, FusedOp)]
            launched.append((files[step.kernel], [*map(_Member, records, splits)]))
        return Work(
            host, launched, target, saved.get(host.name), data_sizes, sources.get(host.name)
        )

    return [*map(work, functions(module), functions(scheduled), program.functions)]


def _least_split(kernel: sched.KernelOp | FixedKernelOp) -> int | None:
    for stage in () if isinstance(kernel, FixedKernelOp) else kernel.stages:
        for op in sched.inside(stage, sched.SegmentsOp) if stage.kind == "fix_up" else ():
            return int(2 * op.chunk if op.merged else op.chunk + 1)
    return None


def steady_costs(
    works: Sequence[Work], sizes: Mapping[str, int], strides: Strides, recurring: Collection[int]
) -> list[Cost]:
    """Of a function or its derivatives, on a call after the first.

    The arguments at the positions `recurring` are the tensors that the call before had.
    """

    def cost(work: Work) -> Cost:
        slots = work.function.arguments
        sources = dict(enumerate(range(len(slots)) if work.saved is None else work.saved))
        if work is not works[0] and work.derived_from is None:  # a sparse gradient's sums
            sources = {}
        kept = {
            slot.buffer
            for position, slot in enumerate(slots)
            if isinstance(slot, TensorSlot) and sources.get(position) in recurring
        }
        own = {k: strides[source] for k, source in sources.items() if source in strides}
        # How many rows a sparse gradient has depends on data: at most one for each entry.
        occupied = {
            str(slot.segments): _whole(substitute(slot.entries, sizes))
            for slot in slots
            if isinstance(slot, PlanSlot) and str(slot.segments).startswith(OCCUPIED)
        }
        found = work.cost({**occupied, **sizes}, own, lambda index: index.buffer in kept)
        gpu = _gpu_steps(work.target)
        return found + gpu.occupied([*occupied.values()]) if occupied and gpu else found

    return [*map(cost, works)]


def _whole(dim: Dim) -> int:
    assert isinstance(dim, int), f"nothing gives the size {dim}"
    return dim


def _gpu_steps(target: Target) -> ModuleType | None:
    """Only a GPU's rules need torch."""
    if target.architecture is HOST:
        return None
    from idxc.report import gpu_steps

    return gpu_steps


class _Call:
    def __init__(
        self,
        work: Work,
        sizes: Mapping[str, int],
        strides: Strides,
        is_kept: Callable[[Index], bool],
    ) -> None:
        self.work, self.sizes, self.is_kept = work, {**work.data_sizes, **sizes}, is_kept
        self.gpu = _gpu_steps(work.target)
        self.expansions = self.gpu.expansions(work.function) if self.gpu else {}
        self.made: set[int] = set()  # the plans that came with their ids
        self.buffers: dict[int, Memory] = {}
        self.homes: dict[int, tuple[int, int]] = {}  # a reshaped view's buffer and offset
        for position, slot in enumerate(work.function.arguments):
            if isinstance(slot, TensorSlot):
                self._add(slot, strides.get(position))

    def cost(self) -> Cost:
        cost, launched = Cost(), iter(self.work.launched)
        for number, step in enumerate(self.work.function.steps):
            match step:
                case artifact.Allocate(slot):
                    self._add(slot)
                case artifact.Reshape():
                    cost += self._reshape(step)
                case artifact.SegmentIds():
                    cost += self._segment_ids(step, number)
                case artifact.Argsort():
                    cost += self._argsort(step)
                case artifact.BindSize():
                    cost += Cost(waits=int(bool(self.gpu)))
                case artifact.MakePlans(requests):
                    cost += self._plans(requests)
                case artifact.Launch(members=members):
                    kernel, records = next(launched)
                    if kernel.kind == "gemm":
                        cost += self._gemm(Signature(kernel), *members)
                    elif kernel.kind == "scan":
                        cost += self._scan(kernel, *members)
                    else:
                        cost += self._fused(kernel, records, members)
        return cost

    def _numbers(self, dims: Sequence[Dim]) -> tuple[int, ...]:
        return tuple(_whole(substitute(dim, self.sizes)) for dim in dims)

    def _add(self, slot: TensorSlot, strides: Sequence[int] | None = None) -> Memory:
        strides = self._numbers(dense_strides(slot.shape) if strides is None else strides)
        for axis, stride in enumerate(strides):
            self.sizes[str(artifact.stride_of(slot.buffer, axis))] = stride
        self.buffers[slot.buffer] = Memory(self._numbers(slot.shape), strides, slot.dtype.itemsize)
        return self.buffers[slot.buffer]

    def _viewed(self, view: View) -> Memory:
        itemsize = self.buffers[view.buffer].itemsize
        return Memory(self._numbers(view.shape), self._numbers(view.strides), itemsize)

    def _home(self, view: View) -> tuple[int, int]:
        buffer, offset = self.homes.get(view.buffer, (view.buffer, 0))
        return buffer, offset + self._numbers([view.offset])[0]

    def _reshape(self, step: artifact.Reshape) -> Cost:
        source = self._viewed(step.source)
        strides = _view_strides(source, self._numbers(step.tensor.shape))
        made = self._add(step.tensor, strides)
        if strides is None:
            return streamed(source.nbytes + made.nbytes, 1)
        self.homes[step.tensor.buffer] = self._home(step.source)
        return Cost()

    def _segment_ids(self, step: artifact.SegmentIds, number: int) -> Cost:
        offsets, ids = self._viewed(step.offsets), self._add(step.tensor)
        if not self.gpu:
            return streamed(offsets.nbytes + ids.nbytes, 1)
        batch = []
        for own, request in self.expansions.get(number, ()):
            segments = self._numbers([request.segments])[0] if request else None
            batch.append((self._viewed(own.offsets), self._add(own.tensor).numel, segments))
            self.made.update([request.plan] if request else [])
        cost: Cost = self.gpu.segment_ids(batch)
        return cost

    def _argsort(self, step: artifact.Argsort) -> Cost:
        source, order = self._viewed(step.source), self._add(step.tensor)
        if not self.gpu:
            return streamed(source.nbytes + order.nbytes, 1)
        cost = row_sort(prod(source.shape[:-1]), source.shape[-1], source.itemsize)
        is_cut = order.numel < source.numel and not step.unstable
        return cost + streamed(2 * order.nbytes, 1) if is_cut else cost

    def _plans(self, requests: Sequence[artifact.PlanRequest]) -> Cost:
        indices, kept, cost = list[Index](), set[Index](), Cost()
        for request in (request for request in requests if request.plan not in self.made):
            memory, [segments] = self._viewed(request.index), self._numbers([request.segments])
            place = self._home(request.index)
            indices.append(
                index := Index(*place, memory, segments, request.wrap, request.is_sorted)
            )
            if request.cached and not request.is_sorted and memory.numel and self.is_kept(index):
                kept.add(index)
            if self.gpu and _view_strides(memory, (memory.numel,)) is None:
                cost += streamed(memory.nbytes + memory.numel * memory.itemsize, 1)
        if self.gpu:
            return summed([cost, self.gpu.plans(indices, kept)])
        return streamed(sum(index.memory.nbytes for index in indices), 1)

    def _fused(
        self, kernel: artifact.Kernel, records: Sequence[_Member], given: Sequence[artifact.Member]
    ) -> Cost:
        busy: dict[int, Cost] = {}
        split = set()
        for number, ((fused, least_split), member) in enumerate(zip(records, given, strict=True)):
            extents = self._numbers(member.sizes[: len(fused.roles)])
            if any(points(fused, extents, store.axes) for store in fused.stores):
                buffers = [self.buffers[view.buffer] for view in member.views]
                busy[number] = traffic(fused, extents, buffers)
                entries = prod(extents[axis] for axis in fused.axes_of("entry"))
                if least_split is not None and entries >= least_split:
                    split.add(number)
        # A CPU's threads go on to the fix-up within the same call.
        target = self.work.target
        launches = self.gpu.fused_launches(kernel, busy, split, target) if self.gpu else bool(busy)
        return summed(busy.values()) + Cost(launches=int(launches))

    def _scan(self, kernel: artifact.Kernel, member: artifact.Member) -> Cost:
        source, result = map(self._viewed, member.views)
        if not result.numel:
            return Cost()
        launches = self.gpu.scan_launches(kernel, result.shape) if self.gpu else 1
        return streamed(launches * source.nbytes + result.nbytes, launches)

    def _gemm(self, signature: Signature, member: artifact.Member) -> Cost:
        layout, itemsize = signature.layout(self._numbers(member.numbers)), signature.dtype.itemsize
        if layout.is_empty:
            return Cost()
        batch, m, n, k = map(extent, layout.roles)
        right, result = (layout.segments.size if layout.paired == role else 1 for role in "mk")
        elements = batch * (m * k + k * n * right + m * n * result)
        launches = self.gpu.gemm_launches(layout, itemsize, self.work.target) if self.gpu else 1
        bias = self._viewed(member.views[0]).nbytes if layout.has_bias else 0
        return streamed(elements * itemsize + bias, launches, 2 * batch * m * n * k)


def _view_strides(source: Memory, shape: Sequence[int]) -> Sequence[int] | None:
    """The strides with which `source` has this shape, or None if that takes a copy."""
    if not source.numel:
        return [*map(_whole, dense_strides(tuple(shape)))]
    runs: list[tuple[int, int]] = []  # of axes that one stride walks: innermost last, with a size
    for size, stride in zip(source.shape, source.strides, strict=True):
        if size > 1:
            is_joined = runs and runs[-1][1] == size * stride
            runs.append((runs.pop()[0] * size if is_joined else size, stride))
    strides, left, step = list[int](), 1, 1
    for size in reversed(shape):
        if left == 1 and size > 1:
            left, step = runs.pop()
        if left % size:
            return None
        strides.insert(0, step)
        left, step = left // size, step * size
    return strides
