"""Joins compiled functions to autograd, forward mode and `torch.func`.

An ordinary call that needs a gradient runs a forward that saves what its backward needs. Any other
derivative (`create_graph`, a tangent, a batch) is a call of another `Differentiable`, which can
therefore be differentiated in its turn.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache
from operator import itemgetter
from typing import Any, TypeAlias

import torch
from torch import Tensor, is_grad_enabled
from torch._C import (
    _are_functorch_transforms_active,
    _get_deterministic_algorithms,
    _len_torch_dispatch_stack,
)
from torch._C._functorch import is_legacy_batchedtensor
from torch._functorch.utils import unwrap_dead_wrappers
from torch.autograd import Function, forward_ad
from torch.compiler import is_dynamo_compiling

from idxc.errors import ArgumentError, UnsupportedError

Run: TypeAlias = Callable[..., tuple[Any, ...]]
Positions: TypeAlias = tuple[int, ...]

# Asking the engine which gradients it will use takes tens of microseconds, which a backward on
# fewer elements than this cannot win back.
WORTH_ASKING = 1 << 15


@dataclass(frozen=True)
class Interface:
    """What autograd has to know of a function."""

    name: str
    is_tensor: tuple[bool, ...]  # for each argument
    influences: tuple[
        frozenset[int], ...
    ]  # for each result, the arguments that it has gradients for

    def outputs_of(self, inputs: Sequence[int]) -> Positions:
        return tuple(k for k, found in enumerate(self.influences) if not found.isdisjoint(inputs))

    def inputs_of(self, outputs: Sequence[int]) -> Positions:
        return tuple(sorted(frozenset[int]().union(*(self.influences[k] for k in outputs))))


@dataclass(frozen=True)
class Residuals:
    """What a recomputed gradient needs of the arguments: some of them, and sizes of others."""

    arguments: Positions = ()
    extents: tuple[tuple[int, int], ...] = ()  # an argument and an axis

    def sizes(self, arguments: Sequence[Any]) -> list[int]:
        return [arguments[position].shape[axis] for position, axis in self.extents]


@dataclass(frozen=True)
class Split:
    """A forward and its backward, as in `idxc.artifact.Gradient`.

    `backward(inputs, outputs)` takes cotangents for those results only, and gives gradients for
    those arguments only.
    """

    forward: Run
    is_tensor: tuple[bool, ...]  # for each result of `forward`
    saved: Positions
    backward: Callable[[Positions, Positions], Run]
    overwritten: Positions = ()  # results that are arguments, changed in place


class Differentiable(ABC):
    """A function of tensors and sizes, and the derivatives that it can supply."""

    def __init__(self, interface: Interface, device: torch.device | None = None) -> None:
        self.interface = interface
        self.inputs = interface.inputs_of(range(len(interface.influences)))
        self._device = device or torch.device("cpu")
        is_tensor = interface.is_tensor
        self._first_tensor = is_tensor.index(True) if device is None and any(is_tensor) else None
        self._runs: dict[tuple[Any, ...], Run] = {}

    @abstractmethod
    def primal(self, device: torch.device) -> Run: ...

    @abstractmethod
    def split(self, device: torch.device, inputs: Positions) -> Split: ...

    @abstractmethod
    def residuals(self, inputs: Positions) -> Residuals: ...

    @abstractmethod
    def pullback(self, residuals: Residuals, inputs: Positions, outputs: Positions) -> Run:
        """From the residuals and the cotangents of `outputs` to the gradients of `inputs`."""

    @abstractmethod
    def pushforward(self, inputs: Positions, outputs: Positions) -> Run:
        """From the arguments and the tangents of `inputs` to the tangents of `outputs`."""

    @abstractmethod
    def batched(self, mapped: Positions, innermost: bool) -> tuple[Run, tuple[bool, ...]]:
        """This function over a first or last axis of some arguments, and which results have it."""

    @abstractmethod
    def call_traced(self, arguments: Sequence[Any]) -> tuple[Any, ...]:
        """A call that a tracer can record, on tensors that may have no memory."""

    def __call__(self, *arguments: Any) -> Any:
        """One result bare, and several as a tuple."""
        results = self.call(*arguments)
        return results[0] if len(results) == 1 else results

    def call(self, *arguments: Any) -> tuple[Any, ...]:
        results: tuple[Any, ...]
        if is_dynamo_compiling():
            results = outside_dynamo(self.call, *arguments)
        elif _len_torch_dispatch_stack() and is_traced():
            self.check_arguments(arguments)
            results = self.call_traced(arguments)
        elif is_transformed():
            self.check_arguments(arguments)
            results = Transformed.apply(self, *arguments)
        else:
            results = self.run_for(arguments, is_grad_enabled())(*arguments)
        return results

    def needs_gradient(self, arguments: Sequence[Any]) -> bool:
        return is_grad_enabled() and any(arguments[i].requires_grad for i in self.inputs)

    def run_for(self, arguments: tuple[Any, ...], grad: bool) -> Run:
        """What to call on these arguments, outside any transform."""
        first = self._first_tensor
        try:
            device = self._device if first is None else arguments[first].device
            inputs = tuple([i for i in self.inputs if arguments[i].requires_grad]) if grad else ()
        except (AttributeError, IndexError):
            self.check_arguments(arguments)
            raise
        key = (device, _get_deterministic_algorithms(), inputs)
        run = self._runs.get(key)
        if run is None:
            self.check_arguments(arguments)
            run = self._runs[key] = _record(self, device, inputs) if inputs else self.primal(device)
        return run

    def check_arguments(self, arguments: Sequence[Any]) -> None:
        name, is_tensor = self.interface.name, self.interface.is_tensor
        if len(arguments) != len(is_tensor):
            raise ArgumentError(
                f"{name} takes {len(is_tensor)} arguments, but got {len(arguments)}"
            )
        for position, argument in enumerate(arguments):
            if is_tensor[position] and not isinstance(argument, Tensor):
                kind = type(argument).__name__
                raise ArgumentError(f"argument {position} of {name} must be a tensor, not {kind}")


def is_transformed() -> bool:
    """Whether `torch.func` or forward mode is at work."""
    return _are_functorch_transforms_active() or forward_ad._current_level >= 0


def is_traced() -> bool:
    keys = torch._C._TorchDispatchModeKey
    return any(torch._C._get_dispatch_mode(key) is not None for key in (keys.FAKE, keys.PROXY))


@torch._disable_dynamo
def outside_dynamo(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Under `torch.compile`, break the graph and call."""
    return function(*args, **kwargs)


def _picker(positions: Sequence[int]) -> Callable[[tuple[Any, ...]], tuple[Any, ...]]:
    if len(positions) > 1:
        return itemgetter(*positions)
    return itemgetter(slice(positions[0], positions[0] + 1) if positions else slice(0))


def _placer(positions: Positions, count: int) -> Callable[[tuple[Any, ...]], tuple[Any, ...]]:
    """Spreads values, followed by one `None`, over `count` places."""
    return _picker([positions.index(k) if k in positions else len(positions) for k in range(count)])


def _refusing(function: Differentiable, device: torch.device, reason: str) -> Split:
    """Running forward is no fault, so the error waits until a gradient is asked for."""

    def backward(inputs: Positions, outputs: Positions) -> Run:
        raise UnsupportedError(reason)

    return Split(function.primal(device), (), (), backward)


def _record(function: Differentiable, device: torch.device, inputs: Positions) -> Run:
    """A call that autograd records. All that can be worked out ahead of it is."""
    try:
        split, residuals = function.split(device, inputs), function.residuals(inputs)
    except UnsupportedError as error:
        split, residuals = _refusing(function, device, str(error)), Residuals()
    interface, run_forward = function.interface, split.forward
    count, outputs = len(interface.influences), interface.outputs_of(inputs)
    is_tensor = interface.is_tensor + split.is_tensor
    kept = sorted({*split.saved, *residuals.arguments}, key=lambda k: (not is_tensor[k], k))
    pick_tensors = _picker([k for k in kept if is_tensor[k]])
    pick_others = _picker([k for k in kept if not is_tensor[k]])
    pick_saved = _picker([kept.index(k) for k in split.saved])
    pick_residuals = _picker([kept.index(k) for k in residuals.arguments])
    constants = [k for k in range(count) if k not in outputs]
    has_choice, has_sizes, overwritten = len(inputs) > 1, bool(residuals.extents), split.overwritten

    @cache
    def variant(wanted: Positions, present: Positions) -> tuple[Run, Callable[..., Any]]:
        wanted = tuple(i for i in interface.inputs_of(present) if i in wanted)
        run = split.backward(wanted, present) if wanted else lambda *arguments: ()
        return run, _placer(wanted, len(interface.is_tensor))

    class Compiled(Function):
        @staticmethod
        def forward(ctx: Any, *arguments: Any) -> tuple[Any, ...]:
            results = run_forward(*arguments)
            if overwritten:
                ctx.mark_dirty(*[results[k] for k in overwritten])
            values = arguments + results
            ctx.save_for_backward(*pick_tensors(values))
            ctx.others = pick_others(values), residuals.sizes(arguments) if has_sizes else ()
            ctx.set_materialize_grads(False)
            if constants:
                ctx.mark_non_differentiable(
                    *[results[k] for k in constants if isinstance(results[k], Tensor)]
                )
            return results[:count]

        @staticmethod
        def backward(ctx: Any, *cotangents: Tensor | None) -> tuple[Tensor | None, ...]:
            tensors, (others, sizes) = ctx.saved_tensors, ctx.others
            present, given, is_plain = outputs, [], not is_grad_enabled()
            for k in outputs:
                if (cotangent := cotangents[k]) is None or cotangent._is_zerotensor():
                    present = tuple(other for other in present if other != k)
                else:
                    given.append(cotangent)
                    is_plain = is_plain and not is_legacy_batchedtensor(cotangent)
            wanted = inputs
            if has_choice and sum(map(Tensor.numel, (*tensors, *given))) >= WORTH_ASKING:
                wanted = _used_by_engine(ctx, interface, inputs)
            if is_plain and not is_transformed():
                run, place = variant(wanted, present)
                gradients: tuple[Any, ...] = place(
                    (*run(*pick_saved(tensors + others), *given), None)
                )
                return gradients
            values = (*pick_residuals(tensors + others), *sizes, *given)
            return _pull(function, residuals, wanted, present, values)

    # `Function.apply` only looks for transforms, as `call` has done, and then comes here.
    apply: Run = super(Function, Compiled).apply
    return apply


def _used_by_engine(ctx: Any, interface: Interface, inputs: Positions) -> Positions:
    """Those inputs whose gradients lead to what `autograd.grad` was asked for."""
    if torch.autograd._is_checkpoint_valid():  # a plain `backward()`, which uses them all
        return inputs
    nodes = ctx.next_functions

    def is_used(position: int) -> bool:
        try:
            return torch._C._will_engine_execute_node(nodes[sum(interface.is_tensor[:position])][0])
        except RuntimeError:  # how torch answers for a leaf that was asked for
            return True

    return tuple(filter(is_used, inputs))


def _pull(
    function: Differentiable,
    residuals: Residuals,
    wanted: Positions,
    present: Positions,
    values: Sequence[Any],
) -> tuple[Tensor | None, ...]:
    """A gradient, or None, for each argument, by a call that can itself be differentiated."""
    inputs = tuple(i for i in function.interface.inputs_of(present) if i in wanted)
    gradients = _call(function.pullback(residuals, inputs, present), values) if inputs else ()
    return _placer(inputs, len(function.interface.is_tensor))((*gradients, None))


def _stored(arguments: Sequence[Any]) -> list[Any]:
    """Autograd has zeros that own no memory, which a kernel could not read."""
    return [
        torch.zeros((), dtype=a.dtype, device=a.device).expand(a.shape)
        if isinstance(a, Tensor) and a._is_zerotensor()
        else a
        for a in arguments
    ]


def _call(run: Run, arguments: Sequence[Any]) -> tuple[Any, ...]:
    """Call on what autograd hands over, which under `is_grads_batched` has a hidden axis."""
    arguments = _stored(unwrap_dead_wrappers(tuple(arguments)))
    hidden = [isinstance(a, Tensor) and is_legacy_batchedtensor(a) for a in arguments]
    if not any(hidden):
        return run(*arguments)
    # Revealing a level that a tensor lacks gives an axis of the size asked for: here 0.
    probe = arguments[hidden.index(True)]
    level = next(n for n in range(1, 64) if torch._remove_batch_dim(probe, n, 0, 0).shape[0])
    size = torch._remove_batch_dim(probe, level, 0, 0).shape[0]
    pairs = zip(arguments, hidden, strict=True)
    plain = [torch._remove_batch_dim(a, level, size, 0) if has else a for a, has in pairs]
    results = torch.vmap(run, tuple(0 if has else None for has in hidden))(*plain)
    return tuple(torch._add_batch_dim(result, 0, level) for result in results)


class Transformed(Function):
    """A call under `torch.func` or forward mode. Its first argument is the `Differentiable`."""

    @staticmethod
    def forward(function: Differentiable, *arguments: Any) -> tuple[Any, ...]:
        return function.run_for(arguments, grad=False)(*_stored(arguments))

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: tuple[Any, ...]) -> None:
        ctx.function, *arguments = inputs
        tensors = [a if isinstance(a, Tensor) else None for a in arguments]
        ctx.others = [None if isinstance(a, Tensor) else a for a in arguments]
        if any(ctx.needs_input_grad):
            ctx.save_for_backward(*tensors)
        ctx.save_for_forward(*tensors)
        ctx.set_materialize_grads(False)
        pairs = zip(output, ctx.function.interface.influences, strict=True)
        ctx.mark_non_differentiable(
            *[r for r, found in pairs if isinstance(r, Tensor) and not found]
        )

    @staticmethod
    def arguments(ctx: Any) -> list[Any]:
        return [o if t is None else t for t, o in zip(ctx.saved_tensors, ctx.others, strict=True)]

    @staticmethod
    def backward(ctx: Any, *cotangents: Tensor | None) -> tuple[Tensor | None, ...]:
        function, arguments = ctx.function, Transformed.arguments(ctx)
        inputs = tuple(i for i in function.inputs if ctx.needs_input_grad[i + 1])
        inputs = _used_by_engine(ctx, function.interface, inputs) if len(inputs) > 1 else inputs
        present = tuple(
            k for k in function.interface.outputs_of(inputs) if cotangents[k] is not None
        )
        residuals = function.residuals(inputs) if present else Residuals()
        values = [
            *(arguments[i] for i in residuals.arguments),
            *residuals.sizes(arguments),
            *(cotangents[k] for k in present),
        ]
        return (None, *_pull(function, residuals, inputs, present, values))

    @staticmethod
    def jvp(ctx: Any, _: None, *tangents: Tensor | None) -> tuple[Tensor | None, ...]:
        function = ctx.function
        inputs = tuple(i for i in function.inputs if tangents[i] is not None)
        outputs = function.interface.outputs_of(function.inputs)
        values = [*Transformed.arguments(ctx), *(tangents[i] for i in inputs)]
        pushed = _call(function.pushforward(inputs, outputs), values) if outputs else ()
        return _placer(outputs, len(function.interface.influences))((*pushed, None))

    @staticmethod
    def vmap(
        info: Any, in_dims: tuple[int | None, ...], function: Differentiable, *arguments: Any
    ) -> tuple[tuple[Any, ...], tuple[int | None, ...]]:
        axes = {position: axis for position, axis in enumerate(in_dims[1:]) if axis is not None}
        # The new axis goes where the largest argument has it in memory.
        largest = max(axes, key=lambda position: arguments[position].numel())
        innermost = arguments[largest].dim() > 1 and arguments[largest].stride(axes[largest]) == 1
        run, has_axis = function.batched(tuple(axes), innermost)
        place = -1 if innermost else 0
        results = run(
            *(a.movedim(axes[i], place) if i in axes else a for i, a in enumerate(arguments))
        )
        pairs = zip(results, has_axis, strict=True)
        return results, tuple(place % result.dim() if has else None for result, has in pairs)
