"""A compiled module as a torch op, for when its caller is being traced."""

from __future__ import annotations

import hashlib
import json
from collections.abc import Mapping, Sequence
from contextvars import ContextVar
from importlib import import_module
from typing import Any

import torch
from torch import Tensor
from xdsl.ir import SSAValue

from idxc import torch_private as private
from idxc.autodiff.functions import results_of
from idxc.dialects.builder import functions
from idxc.dialects.sizes import Dim, render
from idxc.dialects.types import dtype_of, shape_of
from idxc.dialects.volatile import volatile_of
from idxc.errors import ArgumentError, UnsupportedError
from idxc.jit.compiled import CompiledModule
from idxc.runtime.autograd import Transformed
from idxc.source import parse_module


class _Modules(dict[str, CompiledModule]):
    """By handle. A graph may outlive any other reference, and even the process."""

    def __missing__(self, handle: str) -> CompiledModule:
        text, target, atomics, device, *tunes = json.loads(handle)
        (function,) = functions(parse_module(text))
        device = device and torch.device(device)
        module = CompiledModule(
            function, target=target, atomics=atomics, device=device, tunes=any(tunes)
        )
        return self.setdefault(handle, module)


MODULES = _Modules()
_LIBRARY = torch.library.Library("idxc", "FRAGMENT")
# `rewritten` lists the indices that are in buffers which Inductor has just filled again.
_LIBRARY.define(
    "call_module(str handle, Tensor[] tensors, SymInt[] sizes, int[] rewritten) -> Tensor[]",
    tags=[torch.Tag.flexible_layout],
)


def call_traced(module: CompiledModule, arguments: Sequence[Any]) -> tuple[Any, ...]:
    name = module.interface.name
    if not module.can_be_traced:
        reason = "has kernels that are already fused, or returns a size, or one from data"
        raise UnsupportedError(f"{name} {reason}")
    if private.is_transformed():
        raise UnsupportedError(f"{name} is under torch.func or forward mode in a traced function")
    if module.needs_gradient(arguments):
        # Not by `Function.apply`, in which the tracer sees a backward that it cannot follow.
        results: tuple[Any, ...] = super(torch.autograd.Function, _Traced).apply(module, *arguments)
        return results
    return record_call(module, arguments, may_be_saved=True)


def record_call(
    module: CompiledModule,
    arguments: Sequence[Any],
    rewritten: Sequence[int] = (),
    may_be_saved: bool = False,
) -> tuple[Any, ...]:
    """The handle says all that the op does, so that no cache of Inductor's can confuse two.

    In a graph that may be saved it holds the module itself. Elsewhere a hash is quicker to pass.
    """

    def make_handle() -> str:
        target, atomics, device, tunes = module.settings.values()
        whole = json.dumps([str(module.function), target, atomics, device and str(device), tunes])
        return whole if may_be_saved else hashlib.sha256(whole.encode()).hexdigest()[:20]

    handle = module.remember(("handle", may_be_saved), make_handle)
    MODULES.setdefault(handle, module)
    tensors = [a for a in arguments if isinstance(a, Tensor)]
    sizes = [a for a in arguments if not isinstance(a, Tensor)]
    with private.below_autograd():
        return tuple(torch.ops.idxc.call_module(handle, tensors, sizes, list(rewritten)))


# In a traced backward pass, the arguments of which a real one would have copies.
_copied = ContextVar[Sequence[Any]]("copied", default=())


class _Traced(Transformed):
    @staticmethod
    def forward(function: Any, *arguments: Any) -> tuple[Any, ...]:
        with torch.enable_grad():  # or the tracer would stop gradients here
            return record_call(function, arguments, may_be_saved=True)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: tuple[Any, ...]) -> None:
        """`held` tells a recording what a call that is not traced would hold."""
        Transformed.setup_context(ctx, inputs, output)
        volatile, (_, *arguments) = volatile_of(ctx.function.function).arguments, inputs
        ctx.held, ctx.copied = [], []
        for k in ctx.residuals.kept:
            if k < len(arguments):
                is_copied = k in volatile or any(arguments[k] is t for t in _copied.get())
                (ctx.copied if is_copied else ctx.held).append(arguments[k])

    @staticmethod
    def backward(ctx: Any, *cotangents: Tensor | None) -> tuple[Tensor | None, ...]:
        token = _copied.set(ctx.copied)
        try:
            return Transformed.backward(ctx, *cotangents)
        finally:
            _copied.reset(token)


def evaluate(dim: Dim, bound: Mapping[str, Any]) -> Any:
    """By Python's arithmetic, since the sizes may be torch's symbols."""
    return eval(render(dim, lambda name: f"bound[{name!r}]"), {"bound": bound})


def in_order(module: CompiledModule, tensors: Sequence[Any], sizes: Sequence[Any]) -> list[Any]:
    sources = iter(sizes), iter(tensors)
    return [next(sources[kind]) for kind in module.interface.is_tensor]


def _run(
    handle: str, tensors: list[Tensor], sizes: list[int], rewritten: list[int]
) -> list[Tensor]:
    arguments = in_order(MODULES[handle], tensors, sizes)
    for position in rewritten:
        import_module("idxc.runtime.gpu").forget_plans(arguments[position])
    return list(MODULES[handle].run_for(tuple(arguments), grad=False)(*arguments))


def _fake(handle: str, tensors: list[Tensor], sizes: list[int], _: list[int]) -> list[Tensor]:
    module = MODULES[handle]
    arguments = in_order(module, tensors, sizes)
    bound = module.sizes_in(arguments)

    def described(value: SSAValue) -> tuple[list[Any], torch.dtype]:
        shape = [evaluate(dim, bound) for dim in shape_of(value)]
        return shape, getattr(torch, dtype_of(value).torch_name)

    for declared, given in zip(module.function.args, arguments, strict=True):
        if isinstance(given, Tensor) and ([*given.shape], given.dtype) != described(declared):
            raise ArgumentError(
                f"{module.interface.name}: argument {declared.index} must be {declared.type}, "
                f"but is {[*given.shape]} of {given.dtype}"
            )
    device = tensors[0].device if tensors else module.settings["device"]
    results = map(described, results_of(module.function))
    return [torch.empty(shape, dtype=dtype, device=device) for shape, dtype in results]


_LIBRARY.impl("call_module", _run, "CompositeExplicitAutograd")
torch.library.register_fake("idxc::call_module", _fake, lib=_LIBRARY)
