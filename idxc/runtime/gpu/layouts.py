"""Writes the tape of one launch step, for the layout of the call in hand."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

import torch

from idxc.dialects.dtypes import DType
from idxc.dialects.sizes import Shape
from idxc.program.artifact import Launch, View
from idxc.runtime.blas import BlasView
from idxc.runtime.gpu.errors import flag_address, index_sites, poll
from idxc.runtime.gpu.kernels import DeviceKernel
from idxc.runtime.gpu.launcher import Address, Call, Choice, Member, Product, Step, Steps
from idxc.runtime.gpu.plans import Plan
from idxc.runtime.gpu.tape import Op, Register, Tape, Trace, listed, operand, value_of

# A buffer up to this size waits for its next use, since a GPU fills it in less time than the host
# takes to allocate it.
KEPT_BYTES = 4 << 20
# The slots that come after the arguments.
SCRATCH, EVENT, *MATRICES = range(6)
OWN_SLOTS = 6


class Buffer(NamedTuple):
    slot: int
    register: int  # of its address
    dtype: DType
    shape: Shape
    strides: Shape


class PlanPlace(NamedTuple):
    slot: int
    registers: Sequence[int]  # of `Plan.words`


@dataclass
class Frame:
    """Where a call of one function keeps each thing."""

    device: torch.device
    first: int  # the slot after the arguments
    names: dict[str, int]  # each size's register
    buffers: dict[int, Buffer] = field(default_factory=dict)
    plans: dict[int, PlanPlace] = field(default_factory=dict)


class Layout(NamedTuple):
    tape: Tape
    kernels: list[DeviceKernel]
    blocks: int  # for the call that it was traced on
    choices: list[Choice]


def trace_layout(
    frame: Frame, launch: Launch, steps: Steps, registers: Sequence[int], choice: Choice = ()
) -> Layout:
    """Every guard comes before the first instruction that has an effect."""
    trace, device = Trace(registers), frame.device
    origins = [origin for member in launch.members for origin in member.origins]
    errors, site = index_sites(origins).on(device)
    places = [frame.plans[m.plan] for m in launch.members if m.plan is not None]
    narrow = [place for place in places if not trace.given(place.registers[-1])]
    scratch, tf32 = Address(trace.given(Register.SCRATCH)), partial(_allows_tf32, trace)
    call = Call(device, errors, scratch, len(narrow) < len(places), tf32, dict(choice))
    for member in launch.members:
        numbers = [trace.size(dim, frame.names) for dim in member.numbers]
        sizes = [frame.buffers[view.buffer].dtype.itemsize for view in member.views]
        buffers = [
            Address(
                trace.given(frame.buffers[view.buffer].register),
                trace.size(view.offset, frame.names) * size,
            )
            for view, size in zip(member.views, sizes, strict=True)
        ]
        arrays = () if member.plan is None else frame.plans[member.plan].registers[:-1]
        plan = [Address(trace.given(register)) for register in arrays]
        reaches = partial(_reaches, trace, frame, member.views, sizes)
        call.members.append(Member(numbers, buffers, sizes, plan, site, reaches))
        site += 2 * len(member.origins)

    work = list(steps(call))
    launches = [step for step in work if isinstance(step, Step)]
    grids = [step.kernel.grid(step.blocks) for step in launches]
    operands = [frame.buffers[view.buffer] for view in launch.members[0].views]
    products = [
        (step, [_is_whole(trace, frame, operands[view.tensor], view) for view in step.views])
        for step in work
        if isinstance(step, Product)
    ]
    needs_scratch = bool(call.scratch_bytes)

    for place in narrow if call.has_wide_plans else ():  # a launch has one type for all its plans
        trace.call(partial(_widen, place.slot), into=place.registers)
    if needs_scratch:
        _grow_scratch(trace, frame, call.scratch_bytes)
    for step, grid in zip(launches, grids, strict=True):
        words = step.kernel.passed(step.words)
        pairs = (word if isinstance(word, Address) else (word, 0) for word in words)
        head = (trace.hold(step.kernel), step.kernel.record, *map(operand, grid), len(words))
        trace.write(Op.LAUNCH, *head, *(operand(number) for pair in pairs for number in pair))
    for product, are_whole in products:
        _multiply(trace, frame, product, operands, are_whole)
    if needs_scratch:
        # torch's allocator will not hand this out again until the stream has passed here.
        with trace.only_if(trace.apply(Op.IS_LESS, KEPT_BYTES, call.scratch_bytes)):
            trace.write(Op.FREE, frame.first + SCRATCH)
            trace.assign(Register.SCRATCH_BYTES, 0)
    if origins:
        has_failed = trace.fresh()
        trace.write(Op.LOAD, has_failed.register, operand(flag_address(device, errors)))
        with trace.only_if(has_failed):
            trace.call(lambda values: poll(device))
    kernels, blocks = [step.kernel for step in launches], [step.blocks for step in launches]
    return Layout(trace.finish(), kernels, sum(map(value_of, blocks)), call.choices)


def _allows_tf32(trace: Trace) -> bool:
    """Asking costs a microsecond, so only the tapes that depend on it do."""

    def ask(values: object) -> tuple[bool]:
        return (torch.backends.cuda.matmul.fp32_precision == "tf32",)

    answer = trace.fresh(*ask(None))
    trace.call(ask, into=[answer.register])
    return bool(answer)


def _reaches(trace: Trace, frame: Frame, views: Sequence[View], sizes: Sequence[int]) -> list[int]:
    def reach(view: View) -> int:
        shape, strides = (
            [trace.size(d, frame.names) for d in ds] for ds in (view.shape, view.strides)
        )
        return sum(size * abs(stride) for size, stride in zip(shape, strides, strict=True))

    return [reach(view) * size for view, size in zip(views, sizes, strict=True)]


def _widen(slot: int, values: list[Any]) -> tuple[int, ...]:
    plan = values[slot]
    wide = values[slot] = Plan(plan.order.long(), plan.keys.long(), plan.offsets.long())
    return wide.words


def _grow_scratch(trace: Trace, frame: Frame, size: int) -> None:
    slot = frame.first + SCRATCH
    with trace.only_if(trace.apply(Op.IS_LESS, trace.given(Register.SCRATCH_BYTES), size)):
        trace.write(Op.FREE, slot)
        trace.write(Op.ALLOCATE, slot, trace.hold(torch.uint8), *listed([size]), *listed([1]))
        trace.write(Op.ADDRESS, Register.SCRATCH, slot)
        trace.assign(Register.SCRATCH_BYTES, size)


def _is_whole(trace: Trace, frame: Frame, buffer: Buffer, view: BlasView) -> bool:
    """Whether the buffer's own tensor can be passed. Sizes that merely happen to be equal do not
    count, since each such accident would be one more layout.
    """
    if len(buffer.shape) != len(view.shape):
        return False
    own = [trace.size(dim, frame.names) for dim in (*buffer.shape, *buffer.strides)]
    pairs = zip((0, *own), (view.offset, *view.shape, *view.strides), strict=True)
    return all(trace.is_same(a, b) for a, b in pairs) and bool(trace.given(Register.IS_PLAIN))


def _multiply(
    trace: Trace,
    frame: Frame,
    product: Product,
    operands: Sequence[Buffer],
    are_whole: Sequence[bool],
) -> None:
    slots, made = [], []
    for view, is_whole, spare in zip(product.views, are_whole, MATRICES, strict=False):
        slot = operands[view.tensor].slot
        if not is_whole:
            place = (operand(view.offset), *listed(view.shape), *listed(view.strides))
            trace.write(Op.VIEW, frame.first + spare, slot, *place)
            made.append(slot := frame.first + spare)
        slots.append(slot)
    trace.write(Op.PRODUCT, trace.hold(product.multiply), len(slots), *slots)
    for slot in made:
        trace.write(Op.FREE, slot)
