"""What a C kernel's `details` mean for whoever launches it."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any

from idxc.dialects.sizes import Dim, dense_strides, substitute
from idxc.program.artifact import (
    Function,
    Kernel,
    Launch,
    MakePlans,
    PlanRequest,
    PlanSlot,
    Reshape,
    TensorSlot,
    stride_of,
)

_ANY_STRIDE = -1


def optional_sorts(function: Function, kernels: dict[str, Kernel]) -> list[PlanRequest]:
    """The requests whose plans go only to kernels that can do without the sort."""
    needed = {slot.plan for slot in function.results if isinstance(slot, PlanSlot)}
    requests: list[PlanRequest] = []
    for step in function.steps:
        if isinstance(step, MakePlans):
            requests += step.requests
        elif isinstance(step, Launch):
            unsorted = kernels[step.kernel].details.get("unsorted", ())
            users = (m.plan for n, m in enumerate(step.members) if n not in unsorted)
            needed.update(plan for plan in users if plan is not None)
    return [request for request in requests if request.plan not in needed]


def layout_defines(assumptions: Sequence[dict[str, Any]], numbers: Sequence[Dim]) -> list[str]:
    """The macros that make a kernel fit these strides. A stride of 0 is compiled in, like 1."""
    values: dict[str, int] = {}
    for assumption in assumptions:
        macro, stride = assumption["macro"], numbers[assumption["stride"]]
        if "inner" in assumption:
            holds = stride == assumption["times"] * numbers[assumption["inner"]]
            values[macro] = min(values.get(macro, 1), int(holds))
        else:
            is_constant = stride in (0, 1) and values.get(macro, stride) == stride
            values[macro] = int(stride == 1) if is_constant else _ANY_STRIDE
    return [f"{macro}={value}" for macro, value in values.items() if value != 1]


def expected_defines(
    function: Function, kernels: dict[str, Kernel]
) -> Iterator[tuple[Launch, tuple[str, ...]]]:
    """For each launch, those macros where the arguments are contiguous."""
    reshaped = [step.tensor for step in function.steps if isinstance(step, Reshape)]
    dense = {
        str(stride_of(slot.buffer, axis)): stride
        for slot in (*function.arguments, *reshaped)
        if isinstance(slot, TensorSlot)
        for axis, stride in enumerate(dense_strides(slot.shape))
    }
    for step in (step for step in function.steps if isinstance(step, Launch)):
        assumptions = kernels[step.kernel].details.get("assumptions", ())
        numbers = [number for member in step.members for number in member.numbers]
        for place in {
            each[key] for each in assumptions for key in ("stride", "inner") if key in each
        }:
            numbers[place] = substitute(numbers[place], dense)
        yield step, tuple(layout_defines(assumptions, numbers))
