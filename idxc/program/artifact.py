"""A compiled program as plain data: kernel sources, and the host steps that launch them.

This is all that passes from the compiler to the runtime. Tensors and plans are numbered within a
function. Sizes are `Dim`s over the names that the arguments and the steps bind, and over
`stride_of` names.
"""

from __future__ import annotations

from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, TypeAlias

from idxc.dialects.dtypes import DType
from idxc.dialects.sizes import Size


def stride_of(buffer: int, axis: int) -> Size:
    """The name of a stride that only the run knows: an argument's, or a `Reshape`'s."""
    return Size.named(f"_stride{buffer}_{axis}")


@dataclass(frozen=True)
class View:
    """Part of a buffer. The offset counts elements from the buffer's first, as the strides do."""

    buffer: int
    offset: int | Size
    shape: tuple[int | Size, ...]
    strides: tuple[int | Size, ...]


@dataclass(frozen=True)
class TensorSlot:
    buffer: int
    dtype: DType
    shape: tuple[int | Size, ...]


@dataclass(frozen=True)
class SizeSlot:
    size: int | Size


@dataclass(frozen=True)
class PlanSlot:
    plan: int
    entries: int | Size
    segments: int | Size


Slot: TypeAlias = TensorSlot | SizeSlot | PlanSlot


def dims_of(slot: Slot) -> tuple[int | Size, ...]:
    if isinstance(slot, TensorSlot):
        return slot.shape
    return (slot.size,) if isinstance(slot, SizeSlot) else (slot.entries, slot.segments)


def bound_sizes(given: Iterable[tuple[Slot, Sequence[int]]]) -> dict[str, int]:
    """Each name's value, from the first of these slots and their actual sizes that has it."""
    sizes: dict[str, int] = {}
    for slot, found in given:
        for dim, size in zip(dims_of(slot), found, strict=False):
            if isinstance(dim, Size) and dim.name:
                sizes.setdefault(dim.name, size)
    return sizes


@dataclass(frozen=True)
class Require:
    """Fail with `message` unless `margin` is at least zero."""

    margin: int | Size
    message: str


@dataclass(frozen=True)
class Allocate:
    """Make a contiguous buffer. It may be `spare`, which the next launch is done with in time."""

    tensor: TensorSlot
    spare: int | None = None


@dataclass(frozen=True)
class Reshape:
    """Merge axes whose strides only the run knows: a view if they allow it, and else a copy."""

    tensor: TensorSlot
    source: View


@dataclass(frozen=True)
class SegmentIds:
    tensor: TensorSlot
    offsets: View
    origin: str


@dataclass(frozen=True)
class Argsort:
    tensor: TensorSlot  # which the caller may see in another shape
    source: View
    kept: int | Size  # of each line's positions
    descending: bool
    unstable: bool


@dataclass(frozen=True)
class BindSize:
    """Read an int64 for the name `size`. If the name `is_known`, the two must be equal."""

    size: Size
    count: View
    is_known: bool
    origin: str


@dataclass(frozen=True)
class PlanRequest:
    plan: int
    index: View
    segments: int | Size
    wrap: bool
    cached: bool
    is_sorted: bool  # by construction, so no sort is needed
    origin: str
    # Tensors with a value for each entry, which the plan may hold in its own order.
    payload: tuple[View, ...] = field(default=(), metadata={"optional": True, "key": "cargo"})


@dataclass(frozen=True)
class MakePlans:
    requests: tuple[PlanRequest, ...]

    @property
    def views(self) -> tuple[View, ...]:
        """What its planner is given."""
        payload = (view for request in self.requests for view in request.payload)
        return (*(request.index for request in self.requests), *payload)


@dataclass(frozen=True)
class Member:
    """The arguments of one fused op, GEMM or scan.

    Its numbers are each view's offset and strides, in order, and then `sizes`.
    """

    views: tuple[View, ...]
    sizes: tuple[int | Size, ...]
    plan: int | None
    origins: tuple[str, ...]  # what an error calls each of the kernel's index checks

    @property
    def numbers(self) -> tuple[int | Size, ...]:
        return (*(n for view in self.views for n in (view.offset, *view.strides)), *self.sizes)


@dataclass(frozen=True)
class Launch:
    kernel: str
    members: tuple[Member, ...]
    label: str = field(default="", metadata={"optional": True})  # its name in a profile


Step: TypeAlias = (
    Require | Allocate | Reshape | SegmentIds | Argsort | BindSize | MakePlans | Launch
)


def views_of(step: Step) -> tuple[View, ...]:
    """What a step reads, and what a launch writes."""
    match step:
        case Launch(members=members):
            return tuple(view for member in members for view in member.views)
        case MakePlans():
            return step.views
        case Reshape(source=view) | SegmentIds(offsets=view) | Argsort(source=view):
            return (view,)
        case BindSize(count=view):
            return (view,)
    return ()


def used_by(step: Step) -> list[tuple[str, int]]:
    """Each "tensor" and "plan" that a step reads or writes, with its number."""
    members = step.members if isinstance(step, Launch) else ()
    plans = [("plan", member.plan) for member in members if member.plan is not None]
    return [*(("tensor", view.buffer) for view in views_of(step)), *plans]


def entry_among(names: Collection[str]) -> str:
    """The function that runs when none is named."""
    return "main" if "main" in names else next(iter(names))


@dataclass(frozen=True)
class Function:
    """Tensor results are whole, fresh, contiguous buffers."""

    name: str
    arguments: tuple[Slot, ...]
    steps: tuple[Step, ...]
    results: tuple[Slot, ...]

    @property
    def data_sizes(self) -> list[str]:
        """The names that its steps are the first to bind."""
        return [str(s.size) for s in self.steps if isinstance(s, BindSize) and not s.is_known]


INCLUDE = '#include "idxc.h"'


@dataclass(frozen=True)
class Kernel:
    """One source file. `details` is JSON that passes from a printer to its own driver."""

    name: str
    kind: str  # "fused", "gemm" or "scan"
    suffix: str
    source: str
    details: dict[str, Any] = field(default_factory=dict)
    # What `INCLUDE` in the source stands for.
    header: str = field(default="", metadata={"optional": True})
    # The source without one program's names and lines, so that others find it in the kernel cache.
    anonymous: str = field(default="", compare=False, metadata={"stored": False})

    @cached_property
    def code(self) -> str:
        """What is built."""
        text = self.anonymous or self.source
        return text.replace(INCLUDE, self.header, 1) if self.header else text


@dataclass(frozen=True)
class Gradient:
    """Names the two functions that give `function` its reverse mode.

    `forward` takes its arguments, and gives its results and then more. `backward` takes the values
    at the positions `saved` among all those arguments and results, and then a cotangent for each
    result in `outputs`. It gives a gradient for each argument in `inputs`.
    """

    function: str
    forward: str
    backward: str
    saved: tuple[int, ...]
    inputs: tuple[int, ...]
    outputs: tuple[int, ...]


@dataclass(frozen=True)
class Jvp:
    """Names the function that gives `function` its forward mode.

    It takes the arguments and then a tangent for each one in `inputs`. It gives the results and
    then a tangent for each one in `outputs`.
    """

    function: str
    name: str
    inputs: tuple[int, ...]
    outputs: tuple[int, ...]


@dataclass(frozen=True)
class Program:
    target: str
    architecture: str
    atomics: bool
    functions: tuple[Function, ...]
    kernels: tuple[Kernel, ...]
    gradients: tuple[Gradient, ...] = ()
    jvps: tuple[Jvp, ...] = ()
    # The module that it was compiled from, by which a later release can compile it again.
    module: str = field(default="", metadata={"optional": True})
    tunes: bool = field(default=False, metadata={"stored": False})  # as its `Target` says
