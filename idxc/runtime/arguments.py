"""The rare paths of a host function: saying what is wrong with a call, `out=` and `scratch=`."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NoReturn

import torch
from torch import Tensor

from idxc.dialects.sizes import format_shape, names_in, substitute
from idxc.errors import ArgumentError, bad_size
from idxc.program.artifact import (
    Function,
    Kernel,
    PlanSlot,
    SizeSlot,
    Slot,
    TensorSlot,
    bound_sizes,
    dims_of,
)
from idxc.runtime.driver import Driver
from idxc.torch_private import has_own_dispatch, is_zero_tensor, without_overrides

PLAIN = frozenset({Tensor, torch.nn.Parameter})
# These hold their elements in one plain tensor, which serves without a copy.
_WRAPPERS = {"torch_geometric.edge_index.EdgeIndex", "torch_geometric.index.Index"}


def _found(value: Any, slot: Slot) -> tuple[int, ...]:
    if isinstance(slot, TensorSlot):
        return tuple(value.shape)
    return (value,) if isinstance(slot, SizeSlot) else (value.entries, value.segments)


def _kind_complaint(value: Any, slot: Slot) -> str | None:
    got = type(value).__name__
    if isinstance(slot, SizeSlot):
        is_size = type(value) is int and value >= 0
        return None if is_size else f"must be an int of at least 0, but is {value!r:.60}"
    if isinstance(slot, PlanSlot):
        return None if hasattr(value, "segments") else f"must be a plan, but is a {got}"
    if not isinstance(value, Tensor):
        return f"must be a tensor, but is a {got}"
    if value.layout is not torch.strided or value.is_nested:
        return "must be a dense tensor"
    if value.dtype is not getattr(torch, slot.dtype.torch_name):
        return f"must have dtype torch.{slot.dtype.torch_name}, but has {value.dtype}"
    return None


def _span(tensor: Tensor) -> range:
    """The addresses from a tensor's first byte to its last."""
    if tensor.numel() == 0:
        return range(0)
    reach = 1 + sum((n - 1) * s for n, s in zip(tensor.shape, tensor.stride(), strict=True))
    return range(tensor.data_ptr(), tensor.data_ptr() + reach * tensor.element_size())


def _in_memory(tensor: Tensor) -> Tensor:
    """Torch has zeros that own no memory, views whose sign is only a flag, and subclasses."""
    if (kind := type(tensor)) not in PLAIN:
        if f"{kind.__module__}.{kind.__name__}" in _WRAPPERS:
            return tensor.as_tensor()  # type: ignore[attr-defined, no-any-return]
        if not has_own_dispatch(tensor):
            with without_overrides():
                return tensor.as_subclass(Tensor)
        with torch.no_grad():  # only the subclass knows what its elements are
            copy = torch.empty(tensor.shape, dtype=tensor.dtype, device=tensor.device).copy_(tensor)
        if type(copy) is not Tensor:
            raise RuntimeError("it is copied only into its own kind")
        return copy
    if is_zero_tensor(tensor):
        return torch.zeros((), dtype=tensor.dtype, device=tensor.device).expand(tensor.shape)
    return tensor.detach().resolve_neg() if tensor.is_neg() else tensor


def overlap(first: Tensor, second: Tensor) -> bool:
    a, b = _span(first), _span(second)
    return max(a.start, b.start) < min(a.stop, b.stop)


def read_size(count: Tensor, known: int, origin: str) -> int:
    """`known` is the value that the size must have, or -1."""
    size = int(count)
    if size < 0 or known not in (-1, size):
        raise bad_size(origin, size, known)
    return size


class Unchecked(list[Tensor | None]):
    """Destinations that the caller vouches for. One may be an argument."""


def _note_write(tensor: Tensor) -> None:
    """Kernels write behind torch's back, and the version tells autograd and a GPU's plan cache."""
    if not tensor.is_inference():
        torch.autograd.graph.increment_version(tensor)


class Signature:
    def __init__(self, function: Function, driver: Driver, kernels: Sequence[Kernel]) -> None:
        self.function, self.driver, self.kernels = function, driver, kernels
        self.device: torch.device | None = None  # the last that the driver accepted
        self._prepared: set[torch.device] = set()

    def accept(self, device: torch.device) -> None:
        if device not in self._prepared:
            self.driver.check_device(device)
            self.driver.prepare(self.kernels, device)
            self._prepared.add(device)
        self.device = device

    def default(self) -> torch.device:
        """Where a function with no tensor argument runs."""
        if self.device is None:
            try:
                self.accept(torch.device("cpu"))
            except ArgumentError:
                self.accept(torch.empty(0, device="cuda").device)
        assert self.device is not None
        return self.device

    def _error(self, complaint: str) -> ArgumentError:
        return ArgumentError(f"{self.function.name}: {complaint}")

    def _sizes(self, args: Sequence[Any]) -> dict[str, int]:
        pairs = zip(args, self.function.arguments, strict=True)
        return bound_sizes((slot, _found(value, slot)) for value, slot in pairs)

    def _check_shape(self, what: str, value: Any, slot: Slot, sizes: dict[str, int]) -> None:
        declared, found = dims_of(slot), _found(value, slot)
        if tuple(substitute(dim, sizes) for dim in declared) != found:
            known = ", ".join(f"{n} = {sizes[n]}" for n in names_in(*declared) if n in sizes)
            wanted = format_shape(declared) + (f" with {known}" if known else "")
            raise self._error(f"{what} must have shape {wanted}, but has {format_shape(found)}")

    def check(self, args: Sequence[Any]) -> list[Any]:
        """The arguments, with lazy negations and zeros written out; or else their fault."""
        settled = list(args)
        for number, value in enumerate(args):
            try:
                is_dense = isinstance(value, Tensor) and value.layout is torch.strided
                settled[number] = _in_memory(value) if is_dense else value
            except (RuntimeError, TypeError, AssertionError) as error:
                complaint = f"is a {type(value).__name__}, which gives no plain tensor"
                raise self._error(f"argument {number} {complaint}") from error
        if all(new is old for new, old in zip(settled, args, strict=True)):
            self.reject(args)
        return settled

    def reject(self, args: Sequence[Any]) -> NoReturn:
        slots = self.function.arguments
        if len(args) != len(slots):
            raise self._error(f"takes {len(slots)} arguments, but got {len(args)}")
        for number, (value, slot) in enumerate(zip(args, slots, strict=True)):
            if complaint := _kind_complaint(value, slot):
                raise self._error(f"argument {number} {complaint}")
        sizes = self._sizes(args)
        for number, (value, slot) in enumerate(zip(args, slots, strict=True)):
            self._check_shape(f"argument {number}", value, slot, sizes)
        placed = [(n, value.device) for n, value in enumerate(args) if isinstance(value, Tensor)]
        for number, device in placed:
            if device != placed[0][1]:
                raise self._error(
                    f"argument {placed[0][0]} is on {placed[0][1]} but argument {number} is on "
                    f"{device}: move them to one device with .to()"
                )
        raise self._error("a size is divided by a size that is zero")

    def fail(self, args: Sequence[Any], message: str) -> NoReturn:
        sizes = ", ".join(f"{name} = {value}" for name, value in self._sizes(args).items())
        raise self._error(f"{message} (with {sizes})" if sizes else message)

    def check_out(
        self, args: Sequence[Any], out: Sequence[Tensor | None], device: torch.device
    ) -> None:
        if type(out) is Unchecked:
            return
        results, sizes = self.function.results, self._sizes(args)
        if len(out) != len(results):
            raise self._error(f"out must hold {len(results)} destinations, but has {len(out)}")
        taken = [value for value in args if isinstance(value, Tensor)]
        for number, (tensor, slot) in enumerate(zip(out, results, strict=True)):
            if tensor is None:
                continue
            if complaint := _kind_complaint(tensor, slot):
                raise self._error(f"out {number} {complaint}")
            self._check_shape(f"out {number}", tensor, slot, sizes)
            is_plain = not (tensor.is_neg() or has_own_dispatch(tensor))
            if not (is_plain and tensor.is_contiguous()) or tensor.device != device:
                raise self._error(f"out {number} must be contiguous, plain and on {device}")
            if any(overlap(tensor, other) for other in taken):
                raise self._error(f"out {number} overlaps an argument or another destination")
            taken.append(tensor)
            _note_write(tensor)

    def scratch(
        self,
        kept: dict[Any, Tensor],
        buffer: int,
        shape: tuple[int, ...],
        dtype: torch.dtype,
        device: torch.device,
    ) -> Tensor:
        tensor = kept.get((self, buffer))
        if tensor is None or tensor.shape != shape or tensor.device != device:
            tensor = kept[self, buffer] = torch.empty(shape, dtype=dtype, device=device)
        elif not dtype.is_floating_point:
            _note_write(tensor)
        return tensor

    @staticmethod
    def deliver(made: Tensor, shape: tuple[int, ...], out: Tensor | None) -> Tensor:
        """A result that the driver allocated, in its shape and its destination."""
        return made.view(shape) if out is None else out.copy_(made.view(shape))
