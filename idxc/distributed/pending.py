"""The result of a lookup whose rows have not been fetched yet. Whatever reads it fetches them."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import cached_property
from typing import Any, Self

import torch
from torch import Tensor
from torch.autograd import Function

from idxc import torch_private as private
from idxc.frontend.split.late import arrive

_PROPERTIES = "shape ndim dtype device layout is_cuda requires_grad is_leaf grad_fn"
_METHODS = "size dim numel stride __len__ is_floating_point is_contiguous"
_READS_NOTHING = {getattr(Tensor, name).__get__ for name in _PROPERTIES.split()}
_READS_NOTHING |= {getattr(Tensor, name) for name in _METHODS.split()}
# Of a contiguous tensor, each gives a contiguous view.
_RESHAPES = {
    getattr(owner, name)
    for owner in (Tensor, torch)
    for name in ("view", "reshape", "flatten", "unflatten", "squeeze", "unsqueeze")
    if hasattr(owner, name)
}


class Promise:
    """That some memory will be filled. `fetch` fills it, or else sets `error`."""

    def __init__(self, fetch: Callable[[], list[Promise]]) -> None:
        self.fetch: Callable[[], list[Promise]] | None = fetch
        self.error: Exception | None = None
        self._tensors: list[Pending] = []

    def wrap(self, unfilled: Tensor) -> Tensor:
        made: Pending = _Wrap.apply(unfilled, self)
        self._tensors.append(made)
        return made

    def wait(self, unwraps: bool = False) -> None:
        for promise in self.fetch() if self.fetch else ():
            promise.settle(unwraps)
        if self.error:
            raise self.error

    def settle(self, unwraps: bool = True) -> None:
        """Its tensors turn into plain ones. Any that torch holds cannot, and works as it is."""
        tensors, self._tensors = self._tensors, []
        with private.without_overrides(), private.without_modes():
            for tensor in () if self.error else tensors:
                plain, elements, _ = tensor.held
                tensor.data = elements  # Compiled code may go straight to its memory.
                if unwraps:
                    _swap(tensor, plain)


def _swap(pending: Tensor, plain: Tensor) -> None:
    with suppress(RuntimeError):
        torch.utils.swap_tensors(pending, plain)
        del vars(plain)["held"]
        vars(pending).update(vars(plain))  # what the caller has set


class Pending(Tensor):
    """Python's calls get the plain tensor in its place. What bypasses those, such as TorchScript or
    `Function.apply`, reaches that one through the dispatcher, and its gradient through `_Wrap`.

    A compiler takes it for a plain tensor, which it is as good as once Dynamo's guards have run.
    """

    held: tuple[Tensor, Tensor, Promise]  # the plain tensor, and the same with no history

    def __new__(cls, plain: Tensor, promise: Promise) -> Self:
        layout = {"strides": plain.stride(), "dtype": plain.dtype, "device": plain.device}
        made: Self = private.new_wrapper(cls, plain.shape, **layout)
        made.held = plain, plain.detach(), promise
        return made

    def arrived(self) -> Tensor:
        """The plain tensor, filled. That is now this very object, unless torch holds it."""
        plain, _, promise = self.held
        promise.wait(unwraps=private.TracingContext.try_get() is None)
        return plain if isinstance(self, Pending) else self

    def elements(self) -> Tensor:
        self.held[2].wait()
        return self.held[1]

    @classmethod
    def __torch_function__(
        cls, function: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        if torch.compiler.is_dynamo_compiling() or function in _READS_NOTHING:
            with private.without_subclasses():
                return function(*args, **(kwargs or {}))
        return _call(function, args, kwargs or {})

    @classmethod
    @private.disable_dynamo  # type: ignore[untyped-decorator]
    def __torch_dispatch__(
        cls, op: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        args, kwargs = private.tree_map_only(cls, cls.elements, (args, kwargs or {}))
        return op(*args, **kwargs)

    @cached_property
    def _empty(self) -> Tensor:
        return torch.empty(0, dtype=self.dtype, device=self.device)

    @property
    def receipt(self) -> Tensor:
        """Dynamo's guards read this, so no tensor may change its class here."""
        self.held[2].wait()
        return self._empty

    def __tensor_flatten__(self) -> tuple[list[str], None]:
        return ["receipt"], None

    @staticmethod
    def __tensor_unflatten__(parts: dict[str, Tensor], _: None, shape: Any, strides: Any) -> Tensor:
        return parts["receipt"].new_empty_strided(shape, strides)


@private.disable_dynamo  # type: ignore[untyped-decorator]
def _call(function: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    if function in _RESHAPES and args and isinstance(first := args[0], Pending):
        plain, _, promise = first.held
        if promise.fetch:
            view = function(plain, *args[1:], **kwargs)
            return first if view is plain else promise.wrap(view)
    pending = [leaf for leaf in private.tree_leaves((args, kwargs)) if isinstance(leaf, Pending)]
    if not pending:  # It is in a container that only torch's C++ looks into.
        with private.without_subclasses():
            return function(*args, **kwargs)
    for tensor in pending:
        arrive(tensor)  # first, since any that arrives may turn the others into plain tensors
    args, kwargs = private.tree_map_only(Pending, arrive, (args, kwargs))
    return function(*args, **kwargs)


class _Wrap(Function):
    @staticmethod
    def forward(ctx: Any, plain: Tensor, promise: Promise) -> Tensor:
        return Pending(plain, promise)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Any:
        return gradient, None
