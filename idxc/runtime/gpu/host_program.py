"""A function's host steps as a tape, so that a call crosses from Python to C once.

The tape calls back for a layout that it has not met, and for plans, offsets, sorts, reshapes and
sizes from data.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from functools import partial
from typing import Any, Protocol

import torch
from torch import Tensor, is_grad_enabled

from idxc import torch_private as private
from idxc.dialects.sizes import Dim, dense_strides, names_in, product
from idxc.errors import ArgumentError, ArtifactError, IdxcError
from idxc.program import artifact
from idxc.program.artifact import Function, Kernel, PlanSlot, SizeSlot, TensorSlot, View
from idxc.runtime.arguments import Signature, read_size
from idxc.runtime.driver import Planner, Watch
from idxc.runtime.events import event as profiled
from idxc.runtime.gpu.devices import current_stream, is_capturing, require_reproducible
from idxc.runtime.gpu.errors import poll
from idxc.runtime.gpu.executor import executor
from idxc.runtime.gpu.kernels import build_together
from idxc.runtime.gpu.launcher import Choice, Steps
from idxc.runtime.gpu.layouts import (
    EVENT,
    KEPT_BYTES,
    OWN_SLOTS,
    Buffer,
    Frame,
    Layout,
    PlanPlace,
    trace_layout,
)
from idxc.runtime.gpu.offsets import Expansion, expand_offsets, expansions
from idxc.runtime.gpu.slots import Kernels
from idxc.runtime.gpu.tape import Op, Register, Tape, Trace, listed, operand
from idxc.runtime.gpu.tuning import Contest
from idxc.torch_private import empty_on_cpu, empty_on_gpu, has_function_mode, is_profiling

_LAYOUTS = 64  # that one step remembers
# Takes the values, and the numbers that describe a view.
_Viewer = Callable[[list[Any], Sequence[int]], Tensor]


class _Driver(Protocol):
    """What a host program asks of its driver."""

    program: artifact.Program
    slot_kernels: Kernels

    def steps(self, kernel: Kernel) -> Steps: ...

    def planner(self, requests: Sequence[artifact.PlanRequest]) -> Planner: ...

    def argsort(self, source: Tensor, kept: int, step: artifact.Argsort) -> Tensor: ...


class HostProgram:
    """`names` are those of the sizes and strides that each call passes."""

    def __init__(
        self, signature: Signature, names: Sequence[str], driver: _Driver, watch: Watch | None
    ) -> None:
        self.signature, self.names, self.driver, self.watch = signature, names, driver, watch
        self.kernels = {kernel.name: kernel for kernel in signature.kernels}
        self.steps = {name: driver.steps(kernel) for name, kernel in self.kernels.items()}
        self._adding = next((name for name, s in self.steps.items() if s.adds_floats), None)
        self._tapes: dict[torch.device, _FunctionTape] = {}

    def __call__(
        self,
        args: Sequence[Any],
        numbers: tuple[int, ...],
        device: torch.device,
        out: Sequence[Tensor | None] | None,
        scratch: dict[Any, Tensor] | None,
    ) -> tuple[Any, ...]:
        index = device.index
        if index is not None and index != private.current_gpu():
            with torch.cuda.device(device):
                return self(args, numbers, device, out, scratch)
        if (made := self._tapes.get(device)) is None:
            made = self._tapes.setdefault(device, _FunctionTape(self, device))
        if self._adding:
            require_reproducible(self._adding)
        values, is_own = [*args, *made.blanks], out is None and scratch is None
        # Inductor's allocator is quicker, and never fills a buffer as deterministic mode does.
        quick = made.quick if scratch is None and not has_function_mode() else None
        slow = None if quick else partial(made.allocate, scratch)
        for slot, tensor in zip(made.results, out, strict=True) if out else ():
            if tensor is not None:
                values[slot] = tensor
        has_events = self.watch is not None or is_profiling()
        state = current_stream(device), has_events, is_own and not is_grad_enabled(), 0, 0
        try:
            made.run(made.tape, values, state + numbers, quick, slow)
        except OverflowError:
            raise ArgumentError(f"{self.signature.function.name}: a size is too large") from None
        finally:
            if values[len(args) + EVENT] is not None:
                _end_event(len(args) + EVENT, values)
        poll(device)
        return tuple(map(values.__getitem__, made.results))


class _LaunchStep:
    """The layouts that one step has met."""

    def __init__(self, owner: _FunctionTape, launch: artifact.Launch) -> None:
        self.owner, self.launch, self.steps = owner, launch, owner.program.steps[launch.kernel]
        self.label = launch.label or owner.program.kernels[launch.kernel].kind
        self.tapes: list[Tape] = []
        self.number = len(owner.launches)
        owner.launches.append(self)

    def candidates(self, registers: Sequence[int]) -> tuple[dict[Choice, Layout], Contest | None]:
        """The one layout to use, or else those of a contest that is still to be held."""
        frame = self.owner.frame
        trace = partial(trace_layout, frame, self.launch, self.steps, registers)
        usual = trace(())
        if not (self.owner.program.driver.program.tunes and usual.choices and usual.kernels):
            return {(): usual}, None
        contest = Contest(usual, frame.device, self.label)
        if (winner := contest.winner()) is not None:
            return {winner: trace(winner) if winner else usual}, None
        return {(): usual} | {choice: trace(choice) for choice in usual.choices}, contest

    def keep(self, layout: Layout) -> None:
        if all(layout.tape[0] != code for code, _ in self.tapes):
            self.tapes[:] = [layout.tape, *self.tapes[: _LAYOUTS - 1]]

    def meet(self, values: list[Any], state: bytes) -> Tape:
        """Called by the executor, for a call that none of the tapes will take."""
        owner = self.owner
        registers = memoryview(state).cast("q")[: owner.registers].tolist()
        layouts, contest = self.candidates(registers)
        if contest and is_capturing(owner.frame.device):
            return contest.usual.tape  # which is not kept, so a later call holds the contest
        if not all(kernel.is_built for each in layouts.values() for kernel in each.kernels):
            later = owner.foresee(self.number + 1, registers)
            build_together(k for each in (*layouts.values(), *later) for k in each.kernels)
        winner = next(iter(layouts))
        if contest:
            # A launch writes only what its function has allocated, or been given as `out`.
            slots = {owner.allocated.get(view.buffer) for view in artifact.views_of(self.launch)}
            written = [values[slot] for slot in slots if slot is not None]
            winner = contest.hold(layouts, partial(owner.try_out, values, registers), written)
        self.keep(layouts[winner])
        return layouts[winner].tape


class _FunctionTape:
    """A host program on one device."""

    def __init__(self, program: HostProgram, device: torch.device) -> None:
        self.program, self.function, self.run = program, program.signature.function, executor().run
        self.quick = empty_on_cpu if device.type == "cpu" else empty_on_gpu
        names = {name: len(Register) + n for n, name in enumerate(program.names)}
        self.frame = Frame(device, len(self.function.arguments), names)
        self.launches: list[_LaunchStep] = []
        self._trace = Trace([0] * (len(Register) + len(names)))
        self._slots = self.frame.first + OWN_SLOTS
        self._temporaries: dict[int, int] = {}  # the buffer in each slot that `scratch=` serves
        self._reshaped: list[TensorSlot] = []
        self._stage_ends: list[int] = []  # the first launch after each size that is read
        self._returned = {_name_of(slot) for slot in self.function.results}
        self._bind_arguments()
        self._write_steps()
        self.results = [self._result(slot) for slot in self.function.results]
        self.blanks = [None] * (self._slots - self.frame.first)
        self.tape, self.registers = self._trace.finish(), self._trace.registers

    def allocate(
        self, scratch: dict[Any, Tensor] | None, shape: Any, slot: int, dtype: torch.dtype
    ) -> Tensor:
        device = self.frame.device
        if scratch is None or slot not in self._temporaries:
            return torch.empty(shape, dtype=dtype, device=device)
        return self.program.signature.scratch(
            scratch, self._temporaries[slot], shape, dtype, device
        )

    def try_out(self, values: list[Any], registers: list[int], layout: Layout) -> None:
        self.run(layout.tape, values.copy(), tuple(registers), None, partial(self.allocate, None))

    def foresee(self, first: int, registers: list[int]) -> list[Layout]:
        """The likely layouts of the later steps, so that their kernels can be built together.

        What is not yet made counts as aligned, dense and narrow. The guards make a bad guess safe.
        """
        registers, names = registers.copy(), self.frame.names
        for slot in self._reshaped:
            if not registers[self.frame.buffers[slot.buffer].register]:
                for axis, stride in enumerate(dense_strides(slot.shape)):
                    guess = Trace(registers).size(stride, names)
                    registers[names[str(artifact.stride_of(slot.buffer, axis))]] = int(guess)
        layouts: list[Layout] = []
        end = next((end for end in self._stage_ends if end >= first), None)
        for step in self.launches[first:end]:
            with suppress(IdxcError):  # the step raises it in its turn
                candidates, contest = step.candidates(registers)
                layouts += candidates.values()
                if not contest:
                    step.keep(layouts[-1])
        return layouts

    def _require_bound(self, *dims: Dim) -> None:
        for name in names_in(*dims):
            if name not in self.frame.names:
                raise ArtifactError(f"{self.function.name}: no argument gives the size {name}")

    def _size(self, dim: Dim) -> Any:
        self._require_bound(dim)
        return self._trace.size(dim, self.frame.names)

    def _new_slot(self) -> int:
        self._slots += 1
        return self._slots - 1

    def _add_buffer(self, tensor: TensorSlot, slot: int, is_dense: bool) -> Buffer:
        named = (artifact.stride_of(tensor.buffer, axis) for axis in range(len(tensor.shape)))
        strides = dense_strides(tensor.shape) if is_dense else tuple(named)
        buffer = Buffer(slot, self._trace.fresh().register, tensor.dtype, tensor.shape, strides)
        self.frame.buffers[tensor.buffer] = buffer
        return buffer

    def _add_plan(self, plan: int, slot: int) -> list[int]:
        registers = [self._trace.fresh().register for _ in range(4)]
        self.frame.plans[plan] = PlanPlace(slot, registers)
        return registers

    def _bind_arguments(self) -> None:
        views = (view for step in self.function.steps for view in artifact.views_of(step))
        used, plans, registers = {view.buffer for view in views}, [], []
        for position, slot in enumerate(self.function.arguments):
            if isinstance(slot, TensorSlot):
                buffer = self._add_buffer(slot, position, is_dense=False)
                if slot.buffer in used:
                    self._trace.write(Op.ADDRESS, buffer.register, position)
            elif isinstance(slot, PlanSlot):
                plans.append(position)
                registers += self._add_plan(slot.plan, position)
        if plans:
            self._trace.call(
                lambda values: _words_of(map(values.__getitem__, plans)), (), registers
            )

    def _result(self, slot: artifact.Slot) -> int:
        if isinstance(slot, SizeSlot):
            size = operand(self._size(slot.size))
            self._trace.write(Op.BOX, place := self._new_slot(), size)
            return place
        if isinstance(slot, TensorSlot):
            return self.frame.buffers[slot.buffer].slot
        return self.frame.plans[slot.plan].slot

    def _write_steps(self) -> None:
        steps = self.function.steps
        last_use = {name: n for n, step in enumerate(steps) for name in artifact.used_by(step)}
        self.allocated = {
            step.tensor.buffer: self._new_slot()
            for step in steps
            if isinstance(step, artifact.Allocate)
        }
        heirs = _heirs(self.function, last_use, self._returned)
        batches = expansions(self.function)
        for number, step in enumerate(steps):
            if number in batches:
                self._write_expansions(batches[number])
            self._write_step(step)
            for name in dict.fromkeys(artifact.used_by(step)):
                if last_use[name] == number and name not in self._returned:
                    self._release(*name, heirs)

    def _release(self, kind: str, number: int, heirs: Mapping[int, int]) -> None:
        trace = self._trace
        slot = (self.frame.buffers if kind == "tensor" else self.frame.plans)[number].slot
        if kind == "tensor" and number in heirs:
            buffer = self.frame.buffers[number]
            size = self._size(product(buffer.shape) * buffer.dtype.itemsize)
            with trace.only_if(trace.apply(Op.IS_LESS, size, KEPT_BYTES + 1)):
                trace.write(Op.MOVE, self.allocated[heirs[number]], slot)
        if slot >= self.frame.first:  # an error's message may need the arguments
            trace.write(Op.FREE, slot)

    def _viewer(self, view: View, numbers: list[Any]) -> _Viewer:
        """Adds to `numbers` those that the tape must pass."""
        buffer, first, rank = self.frame.buffers[view.buffer], len(numbers), len(view.shape)
        slot = buffer.slot
        if view == View(view.buffer, 0, buffer.shape, buffer.strides):
            return lambda values, given: values[slot]
        numbers += map(self._size, (*view.shape, *view.strides, view.offset))
        middle, last = first + rank, first + 2 * rank

        def viewed(values: list[Any], given: Sequence[int]) -> Tensor:
            tensor: Tensor = values[slot]
            start = tensor.storage_offset() + given[last]
            return tensor.as_strided(given[first:middle], given[middle:last], start)

        return viewed

    def _write_step(self, step: artifact.Step) -> None:
        trace = self._trace
        match step:
            case artifact.Require(margin, message):
                fail, count = self.program.signature.fail, self.frame.first
                with trace.only_if(trace.apply(Op.IS_LESS, self._size(margin), 0)):
                    trace.call(lambda values: fail(values[:count], message))
            case artifact.Allocate(tensor):
                buffer = self._add_buffer(tensor, self.allocated[tensor.buffer], is_dense=True)
                if _name_of(tensor) not in self._returned:
                    self._temporaries[buffer.slot] = tensor.buffer
                shape, strides = ([*map(self._size, dims)] for dims in buffer[3:])
                dtype = trace.hold(getattr(torch, tensor.dtype.torch_name))
                trace.write(Op.ALLOCATE, buffer.slot, dtype, *listed(shape), *listed(strides))
                trace.write(Op.ADDRESS, buffer.register, buffer.slot)
            case artifact.Reshape():
                self._write_reshape(step)
            case artifact.Argsort():
                self._write_argsort(step)
            case artifact.BindSize():
                self._write_bind_size(step)
            case artifact.MakePlans():
                self._write_plans(step)
            case artifact.Launch():
                self._write_launch(step)

    def _write_reshape(self, step: artifact.Reshape) -> None:
        numbers, rank = [*map(self._size, step.tensor.shape)], len(step.tensor.shape)
        source = self._viewer(step.source, numbers)
        buffer = self._add_buffer(step.tensor, self._new_slot(), is_dense=False)
        strides = {str(stride): self._trace.fresh().register for stride in buffer.strides}
        self.frame.names.update(strides)
        self._reshaped.append(step.tensor)

        def reshape(values: list[Any], *given: int) -> tuple[int, ...]:
            tensor = values[buffer.slot] = source(values, given).detach().reshape(given[:rank])
            return tensor.data_ptr(), *tensor.stride()

        self._trace.call(reshape, numbers, [buffer.register, *strides.values()])

    def _write_argsort(self, step: artifact.Argsort) -> None:
        numbers = [*map(self._size, (step.kept, *step.tensor.shape))]
        end, source = len(numbers), self._viewer(step.source, numbers)
        buffer = self._add_buffer(step.tensor, self._new_slot(), is_dense=True)

        def argsort(values: list[Any], *given: int) -> tuple[int]:
            order = self.program.driver.argsort(source(values, given), given[0], step)
            made = values[buffer.slot] = Signature.deliver(order, given[1:end], values[buffer.slot])
            return (made.data_ptr(),)

        self._trace.call(argsort, numbers, [buffer.register])

    def _write_bind_size(self, step: artifact.BindSize) -> None:
        numbers = [self._size(step.size) if step.is_known else -1]
        count, register = self._viewer(step.count, numbers), self._trace.fresh().register
        self.frame.names.setdefault(str(step.size), register)
        self._stage_ends.append(len(self.launches))

        def read(values: list[Any], *given: int) -> tuple[int]:
            return (read_size(count(values, given), given[0], step.origin),)

        self._trace.call(read, numbers, [register])

    def _write_expansions(self, batch: Sequence[Expansion]) -> None:
        n, origins = len(batch), [step.origin for step, _ in batch]
        numbers = [self._size(product(step.tensor.shape)) for step, _ in batch]
        numbers += [self._size(request.segments) if request else -1 for _, request in batch]
        viewers = [self._viewer(step.offsets, numbers) for step, _ in batch]
        places, registers = [], []
        for step, _ in batch:
            buffer = self._add_buffer(step.tensor, self._new_slot(), is_dense=True)
            places.append((buffer.slot, slice(len(numbers), len(numbers) + len(buffer.shape))))
            numbers += map(self._size, buffer.shape)
            registers.append(buffer.register)
        first = self._slots
        for _, request in batch:
            registers += self._add_plan(request.plan, self._new_slot()) if request else ()
        end, kernels = self._slots, self.program.driver.slot_kernels

        def expand(values: list[Any], *given: int) -> tuple[int, ...]:
            offsets = [viewer(values, given) for viewer in viewers]
            found, plans = expand_offsets(offsets, given[:n], given[n : 2 * n], origins, kernels)
            values[first:end] = plans
            for ids, (slot, shape) in zip(found, places, strict=True):
                if values[slot] is None and ids.shape == given[shape]:
                    values[slot] = ids
                else:
                    values[slot] = Signature.deliver(ids, given[shape], values[slot])
            return (*[values[slot].data_ptr() for slot, _ in places], *_words_of(plans))

        self._trace.call(expand, numbers, registers)

    def _write_plans(self, step: artifact.MakePlans) -> None:
        # Those of ids that come from offsets are made with the ids.
        requests = [request for request in step.requests if request.plan not in self.frame.plans]
        if not requests:
            return
        numbers = [self._size(request.segments) for request in requests]
        viewers = [self._viewer(request.index, numbers) for request in requests]
        slots = [self._new_slot() for _ in requests]
        pairs = zip(requests, slots, strict=True)
        registers = [r for request, slot in pairs for r in self._add_plan(request.plan, slot)]
        planner, first, end = self.program.driver.planner(requests), slots[0], slots[-1] + 1

        def make_plans(values: list[Any], *given: int) -> tuple[int, ...]:
            indices = tuple([viewer(values, given) for viewer in viewers])
            plans = values[first:end] = planner(indices, given[: end - first])
            return _words_of(plans)

        self._begin_event("plan", step)
        self._trace.call(make_plans, numbers, registers)
        self._end_event()

    def _write_launch(self, launch: artifact.Launch) -> None:
        step, trace = _LaunchStep(self, launch), self._trace
        self._require_bound(*(number for member in launch.members for number in member.numbers))
        self._begin_event(step.label, launch)
        trace.write(Op.STEP, trace.hold(step.tapes), trace.hold(step.meet))
        self._end_event()

    def _begin_event(self, label: str, step: artifact.Launch | artifact.MakePlans) -> None:
        shown = [self.frame.buffers[view.buffer].slot for view in artifact.views_of(step)]
        slot, watched = self.frame.first + EVENT, self.program.watch and self.program.watch(step)

        def begin(values: list[Any]) -> None:
            event = values[slot] = (
                watched() if watched else profiled(label, [values[n] for n in shown])
            )
            event.__enter__()

        with self._trace.only_if(self._trace.given(Register.IS_PROFILING)):
            self._trace.call(begin)

    def _end_event(self) -> None:
        with self._trace.only_if(self._trace.given(Register.IS_PROFILING)):
            self._trace.call(partial(_end_event, self.frame.first + EVENT))


def _end_event(slot: int, values: list[Any]) -> None:
    event, values[slot] = values[slot], None
    event.__exit__(None, None, None)


def _words_of(plans: Any) -> tuple[int, ...]:
    return tuple([word for plan in plans for word in plan.words])


def _name_of(slot: artifact.Slot) -> tuple[str, int] | None:
    if isinstance(slot, TensorSlot):
        return "tensor", slot.buffer
    return ("plan", slot.plan) if isinstance(slot, PlanSlot) else None


def _heirs(
    function: Function, last_use: Mapping[tuple[str, int], int], returned: set[Any]
) -> dict[int, int]:
    """For a buffer, a later one of its type and shape that can take it over.

    Integers are left out, since the plan cache knows an index by its storage. So is the source of
    a reshape, which may live on in a view.
    """
    viewed = {step.source.buffer for step in function.steps if isinstance(step, artifact.Reshape)}
    dying: dict[int, list[TensorSlot]] = {}
    dead: dict[object, list[int]] = {}
    heirs = {}
    for number, step in enumerate(function.steps):
        if isinstance(step, artifact.Allocate) and (new := step.tensor).dtype.is_float:
            name = ("tensor", new.buffer)
            if name in returned:  # the caller may have given it
                continue
            if waiting := dead.get((new.dtype, new.shape)):
                heirs[waiting.pop()] = new.buffer
            if name in last_use and new.buffer not in viewed:
                dying.setdefault(last_use[name], []).append(new)
        for old in dying.pop(number, ()):
            dead.setdefault((old.dtype, old.shape), []).append(old.buffer)
    return heirs
