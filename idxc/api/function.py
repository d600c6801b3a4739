"""`idxc.compile`: the front end of `torch.compile`, set to take all that it can."""

from __future__ import annotations

import itertools
import os
import warnings
from collections.abc import Callable, Sequence
from functools import partial, update_wrapper
from types import FunctionType, MethodType
from typing import TYPE_CHECKING, Any, Self

import torch
from torch import nn
from torch.compiler import is_dynamo_compiling
from torch.fx import GraphModule
from xdsl.dialects.builtin import ModuleOp

from idxc import torch_private as private
from idxc.dialects.builder import functions
from idxc.errors import ArgumentError
from idxc.frontend.locations import user_name
from idxc.jit.compiled import prepare
from idxc.jit.sparse_module import module_for
from idxc.runtime.autograd import outside_dynamo
from idxc.runtime.load import Functions
from idxc.source import read_module
from idxc.targets import find_target
from idxc.torch_private import dispatch_mode_count, is_traced

if TYPE_CHECKING:
    from idxc.api.pure import Trace
    from idxc.frontend.options import Options

# Each call tries the traces in turn. Past this many, a pure function forgets its oldest.
MAX_TRACES = 64
# What a trace returns where its guards fail, and where only Dynamo's way gives eager's answer.
MISS, UNFIT = object(), object()
_numbers = itertools.count()


def compile(
    function: Callable[..., Any] | ModuleOp | str | os.PathLike[str] | None = None,
    *,
    target: str | None = None,
    atomics: bool = True,
    pure: bool = False,
    fallback_random: bool = False,
) -> Any:
    """Compile a function, an `nn.Module`, a module, or the path of an `.mlir` file.

    The result is called on tensors, and is differentiable to any order in both modes. The target
    follows the tensors' device unless `target` names one. With `atomics=False`, or under
    `torch.use_deterministic_algorithms(True)`, a GPU gives the same bits on every run.

    With `pure=True` you vouch that the function depends only on its arguments, parameters and
    buffers. It is then recorded without Dynamo, and costs less to call.

    Dropout's masks are drawn inside kernels. With `fallback_random=True` torch draws them, so that
    a seed gives eager's own numbers.
    """
    if target is not None:
        find_target(target)
    if function is None:
        return partial(
            compile, target=target, atomics=atomics, pure=pure, fallback_random=fallback_random
        )
    if isinstance(function, str | os.PathLike | ModuleOp):
        module = function if isinstance(function, ModuleOp) else read_module(function)
        ready = [prepare(each.clone()) for each in functions(module)]
        return Functions([module_for(f, target=target, atomics=atomics) for f in ready])
    if not callable(function):
        raise ArgumentError(
            "idxc.compile takes a function, an nn.Module or the path of an .mlir file, "
            f"not a {type(function).__name__}"
        )
    make = PureFunction if pure else CompiledFunction
    compiled = make(function, target, atomics, fallback_random)
    if not isinstance(function, nn.Module):
        return compiled
    kinds = (proxy for kind, proxy in _TABLES.items() if isinstance(function, kind))
    return next(kinds, CompiledModel)(function, compiled)


def with_own_code(function: Any) -> Any:
    """Dynamo keeps its compilations, their count and what it knows of sizes with a code object."""
    name = f"{function.__name__}_{next(_numbers)}"
    code = function.__code__.replace(co_name=name)
    return FunctionType(code, function.__globals__, name, closure=function.__closure__)


class CompiledFunction:
    def __init__(
        self,
        function: Callable[..., Any],
        target: str | None,
        atomics: bool,
        fallback_random: bool = False,
    ) -> None:
        update_wrapper(self, function, updated=())
        self.definition = function, target, atomics, fallback_random
        self._guarded: Callable[..., Any] | None = None

    def __repr__(self) -> str:
        return f"idxc.compile({self.definition[0]!r})"

    def __get__(self, instance: object, owner: type | None = None) -> Any:
        return self if instance is None else MethodType(self, instance)

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), self.definition

    @property
    def options(self) -> Options:
        from idxc.frontend.options import Options

        _, target, atomics, fallback_random = self.definition
        return Options(
            rest="eager",
            target=target,
            atomics=atomics,
            fallback_random=fallback_random,
            takes_all=True,
        )

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if is_dynamo_compiling() or (dispatch_mode_count() and is_traced()):
            return self.definition[0](*args, **kwargs)
        if self._guarded is None:
            self._guarded = self._under_dynamo()
        return self._guarded(*args, **kwargs)

    def _under_dynamo(self) -> Callable[..., Any]:
        # This import patches Dynamo, so it has to come before any tracing.
        from idxc.frontend.dynamo.backend import compile_with

        function, options = self.definition[0], self.options

        def call(*args: Any, **kwargs: Any) -> Any:
            return function(*args, **kwargs)

        def backend(module: GraphModule, inputs: Sequence[Any]) -> Any:
            for node in module.graph.find_nodes(op="placeholder"):
                node.meta["name"] = user_name(node.name, function)
            return compile_with(module, inputs, options)

        return torch.compile(with_own_code(call), backend=backend)


class PureFunction(CompiledFunction):
    traces: tuple[Trace, ...] = ()  # the oldest, and so the most special, first
    is_recordable = True

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if is_dynamo_compiling():
            return outside_dynamo(self, *args, **kwargs)
        if dispatch_mode_count() and is_traced():
            return self.definition[0](*args, **kwargs)
        for trace in self.traces:
            if (result := trace.run(args, kwargs)) is not MISS:
                return super().__call__(*args, **kwargs) if result is UNFIT else result
        if not self.is_recordable:
            return super().__call__(*args, **kwargs)
        try:
            trace = self.record(args, kwargs)
        except Exception as error:
            reason = str(error).partition("\n")[0]
        else:
            if (result := trace.run(args, kwargs)) is not MISS:
                return super().__call__(*args, **kwargs) if result is UNFIT else result
            reason = "it changes what it is guarded on"
        result = super().__call__(*args, **kwargs)  # which raises, if the call itself is wrong
        self.is_recordable = False
        name = getattr(self, "__name__", type(self.definition[0]).__name__)
        warnings.warn(
            f"{name} cannot be recorded as pure, so Dynamo reads it: {reason}", stacklevel=2
        )
        return result

    def record(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Trace:
        from idxc.api.pure import trace

        made = trace(self.definition[0], args, kwargs, self.options, self.traces)
        self.traces = (*self.traces[1 - MAX_TRACES :], made)
        return made


class CompiledModel(private.ModuleProxy):
    """Stands in for a model, whose parameters, buffers and children it has by the same names."""

    def __init__(self, model: nn.Module, compiled: CompiledFunction) -> None:
        super().__init__(model)
        del vars(self)["training"]
        vars(self)["forward"] = compiled

    def __getattr__(self, name: str) -> Any:
        if "_idxc_model" not in vars(self) or name.startswith("__"):
            raise AttributeError(name)
        return getattr(vars(self)["_idxc_model"], name)

    def __setattr__(self, name: str, value: Any) -> None:
        if name in vars(self) or "_idxc_model" not in vars(self):
            super().__setattr__(name, value)
        else:
            setattr(self._idxc_model, name, value)

    def __delattr__(self, name: str) -> None:
        delattr(self._idxc_model, name)

    def train(self, mode: bool = True) -> Self:
        vars(self)["_idxc_model"].train(mode)
        return self


class _CompiledTable(CompiledModel):
    """DistributedDataParallel knows that a gradient will be sparse only by the module's class."""

    def reset_parameters(self) -> None:
        vars(self)["_idxc_model"].reset_parameters()


class CompiledEmbedding(_CompiledTable, nn.Embedding):
    pass


class CompiledEmbeddingBag(_CompiledTable, nn.EmbeddingBag):
    pass


_TABLES = {nn.Embedding: CompiledEmbedding, nn.EmbeddingBag: CompiledEmbeddingBag}
