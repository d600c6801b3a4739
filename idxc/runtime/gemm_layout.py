"""A GEMM's strides as every target's kernels want them: by role, in as few axes as they allow."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import accumulate
from math import prod
from typing import NamedTuple

from idxc.dialects.dtypes import DTYPES
from idxc.errors import ArgumentError
from idxc.program.artifact import Kernel

A, B, C, BIAS = range(4)
REMEMBERED_LAYOUTS = 64  # by each launcher


class Axis(NamedTuple):
    size: int
    strides: tuple[int, ...]  # in A, B, C and any bias; 0 where a tensor lacks the axis


Role = tuple[Axis, ...]  # outermost first, and never empty


def unit_axis(tensors: int) -> Axis:
    return Axis(1, (0,) * tensors)


def extent(role: Role) -> int:
    return prod(axis.size for axis in role)


@dataclass(frozen=True)
class Layout:
    """`C[batch, m, n]` is the sum over k of `A[batch, m, k] * B[batch, k, n]`, plus any bias.

    With a plan, the outermost axis of the `paired` role is its entries. If that role is m, B has
    the `segments` axis; if it is k, C has.
    """

    batch: Role
    m: Role
    n: Role
    k: Role
    offsets: tuple[int, ...]
    paired: str  # "m", "k", or "" with no plan
    segments: Axis
    is_swapped: bool  # whether A is the op's right operand

    @property
    def roles(self) -> tuple[Role, Role, Role, Role]:
        return self.batch, self.m, self.n, self.k

    @property
    def has_bias(self) -> bool:
        return len(self.offsets) > BIAS

    @property
    def places(self) -> tuple[int, ...]:
        """Where A, B, C and any bias are among a launch's tensors."""
        return places_of(self.is_swapped, self.has_bias)

    @property
    def paired_number(self) -> int:
        """The paired role's place in `roles`, or one past the end."""
        return {"m": 1, "k": 3, "": 4}[self.paired]

    @property
    def is_empty(self) -> bool:
        """Whether C has no elements."""
        segments = self.segments.size if self.paired == "k" else 1
        return not segments * extent(self.batch) * extent(self.m) * extent(self.n)

    def transposed(self) -> Layout:
        """The same product, as C' = B' A'. The entries of a plan cannot leave m."""
        assert self.paired != "m"

        def swap(numbers: tuple[int, ...]) -> tuple[int, ...]:
            return numbers[B], numbers[A], *numbers[C:]

        batch, m, n, k = (tuple(Axis(a.size, swap(a.strides)) for a in role) for role in self.roles)
        offsets = swap(self.offsets)
        return replace(
            self, batch=batch, m=n, n=m, k=k, offsets=offsets, is_swapped=not self.is_swapped
        )


def places_of(is_swapped: bool, has_bias: bool) -> tuple[int, ...]:
    """A launch has any bias, then the left operand, the right operand and the result."""
    return (has_bias + is_swapped, has_bias + (not is_swapped), has_bias + 2, 0)[: 3 + has_bias]


class Signature:
    """The part of a GEMM that is known when it is compiled."""

    def __init__(self, kernel: Kernel) -> None:
        self.letters: Sequence[str] = kernel.details["letters"]
        self.has_bias = len(self.letters) > BIAS
        self.pairing: str = kernel.details["pairing"]
        self.dtype = DTYPES[kernel.details["dtype"]]
        self.alphabet = list(dict.fromkeys("".join(self.letters[-3:])))
        lengths = (1 + len(letters) for letters in self.letters)
        *self.offset_places, self.first_size = accumulate(lengths, initial=0)

    def _views(self, numbers: Iterator[int]) -> list[tuple[int, dict[str, int]]]:
        return [
            (next(numbers), {letter: next(numbers) for letter in letters})
            for letters in self.letters
        ]

    def free_size(self, numbers: Sequence[int]) -> int | None:
        """The place of a size on which no merge depends, as its axis is outermost in each tensor.

        It needs only the numbers before `first_size`.
        """
        tensors = [strides for _, strides in self._views(iter(numbers))[-3:]]
        for place, letter in enumerate(self.alphabet, self.first_size):
            holders = (own for own in tensors if letter in own)
            if all(
                own[letter] > max([0, *(own[k] for k in own if k != letter)]) for own in holders
            ):
                return place
        return None

    def layout(self, numbers: Sequence[int]) -> Layout:
        """From a launch's numbers: each tensor's offset and strides, then each letter's size."""
        pending = iter(numbers)
        views = self._views(pending)
        sizes = dict(zip(self.alphabet, pending, strict=True))
        is_swapped = bool(self.pairing) and self.pairing[1] in self.letters[-3]
        views = [views[place] for place in places_of(is_swapped, self.has_bias)]
        unit = unit_axis(len(views))
        offsets, strides = zip(*views, strict=True)
        _require_no_overlap([(strides[C][letter], sizes[letter]) for letter in strides[C]])
        axes = {
            letter: Axis(size, tuple(own.get(letter, 0) for own in strides))
            for letter, size in sizes.items()
        }

        def role(*tensors: int) -> Role:
            members = [
                letter
                for letter in axes
                if all((letter in strides[tensor]) == (tensor in tensors) for tensor in (A, B, C))
            ]
            entries = [axes[letter] for letter in members if letter in self.pairing]
            others = _merged(
                (axes[letter] for letter in members if letter not in self.pairing), tensors
            )
            return (*entries, *others) or (unit,)

        paired = "" if not self.pairing else "k" if self.pairing[1] in strides[C] else "m"
        segments = axes[self.pairing[1]] if paired else unit
        roles = role(C, A, B), role(A, C), role(C, B), role(A, B)
        return Layout(*roles, offsets, paired, segments, is_swapped)


def _merged(axes: Iterable[Axis], tensors: Sequence[int]) -> list[Axis]:
    """Order axes by their strides in the first tensor, with any of stride 1 last, and join those
    that one stride reaches in every tensor."""

    def depth(axis: Axis) -> tuple[bool, list[int]]:
        return 1 in axis.strides[:BIAS], [-axis.strides[tensor] for tensor in tensors]

    merged: list[Axis] = []
    for axis in sorted((axis for axis in axes if axis.size != 1), key=depth):
        if axis.size == 0:
            return [axis]
        if merged and merged[-1].strides == tuple(axis.size * stride for stride in axis.strides):
            axis = Axis(merged.pop().size * axis.size, axis.strides)
        merged.append(axis)
    return merged


def _require_no_overlap(axes: Sequence[tuple[int, int]]) -> None:
    """Each (stride, size) of a destination must step over all that the smaller strides reach."""
    if any(size == 0 for _, size in axes):
        return
    reach = 0
    for stride, size in sorted(axes):
        if size > 1 and stride <= reach:
            strides, shape = map(list, zip(*axes, strict=True))
            raise ArgumentError(
                f"the destination of a GEMM overlaps itself: it has the shape {shape} and the "
                f"strides {strides}; pass a tensor whose elements each have their own memory"
            )
        reach += stride * (size - 1)
