"""`idxc.compile`: traces a function when it must, and calls the compiled trace."""

from __future__ import annotations

import os
import threading
from collections.abc import Callable, Sequence
from functools import cached_property, partial, update_wrapper
from types import MethodType
from typing import TYPE_CHECKING, Any, Self

from torch import is_grad_enabled, nn
from torch._C import _len_torch_dispatch_stack
from torch.compiler import is_dynamo_compiling
from xdsl.dialects.builtin import ModuleOp

from idxc.api.in_place import InPlaceModule, can_be_overwritten
from idxc.api.module import CompiledModule
from idxc.dialects.builder import functions
from idxc.errors import ArgumentError, UnsupportedError
from idxc.runtime.autograd import Run, is_traced, is_transformed, outside_dynamo
from idxc.runtime.load import Functions
from idxc.source import read_module
from idxc.targets import find_target

if TYPE_CHECKING:
    from idxc.frontend.tracing import Trace

# Each call tries the traces in turn, so a function that keeps making new ones forgets the oldest.
MAX_TRACES = 64
# A width is compiled in until the function has been traced with this many sets of shapes.
SPECIALIZED_SHAPES = 2


def compile(
    function: Callable[..., Any] | ModuleOp | str | os.PathLike[str] | None = None,
    *,
    target: str | None = None,
    atomics: bool = True,
) -> Any:
    """Compile a function, an `nn.Module`, a module, or the path of an `.mlir` file.

    The result is called on tensors, and is differentiable to any order in both modes. The target
    follows the tensors' device unless `target` names one. With `atomics=False`, or under
    `torch.use_deterministic_algorithms(True)`, a GPU gives the same bits on every run.
    """
    if target is not None:
        find_target(target)
    if function is None:
        return lambda decorated: compile(decorated, target=target, atomics=atomics)
    if isinstance(function, str | os.PathLike | ModuleOp):
        module = function.clone() if isinstance(function, ModuleOp) else read_module(function)
        return Functions(
            [CompiledModule(f, target=target, atomics=atomics) for f in functions(module)]
        )
    if not callable(function):
        raise ArgumentError(
            "idxc.compile takes a function, an nn.Module or the path of an .mlir file, "
            f"not a {type(function).__name__}"
        )
    compiled = CompiledFunction(function, target, atomics)
    return CompiledModel(function, compiled) if isinstance(function, nn.Module) else compiled


class Specialization:
    """One trace of a function, and its compiled module."""

    def __init__(self, trace: Trace, target: str | None, atomics: bool) -> None:
        self.trace, function = trace, next(functions(trace.module))
        options: dict[str, Any] = {"device": trace.device, "underivable": trace.underivable}
        self.module = CompiledModule(function, target=target, atomics=atomics, **options)
        self.run_for = self.module.run_for
        if trace.mutated:
            first = len(self.module.interface.influences) - len(trace.mutated)
            self._in_place = InPlaceModule(function, target=target, atomics=atomics, **options)
            self._in_place.places = dict(enumerate(trace.mutated, first))
            self.run_for = self._mutating_run_for

    @cached_property
    def _needed_later(self) -> list[int]:
        """The arguments that the call overwrites, and whose old values a gradient may read."""
        module = self.module
        try:
            read = module.residuals(module.inputs).arguments if module.inputs else ()
        except UnsupportedError:  # then there will be no gradient
            read = ()
        return [position for position in self.trace.mutated if position in read]

    def _mutating_run_for(self, arguments: tuple[Any, ...], grad: bool) -> Run:
        is_recorded = grad and self.module.needs_gradient(arguments)
        if is_recorded and self._needed_later:
            return partial(self.call_on_copies, self._needed_later)
        for position in self.trace.mutated:
            if not can_be_overwritten(arguments[position], is_recorded):
                return self.module.run_for(arguments, grad)
        return self._in_place.run_for(arguments, grad)

    def call_on_copies(self, copied: Sequence[int], *arguments: Any) -> tuple[Any, ...]:
        return self.module.call(*[a.clone() if i in copied else a for i, a in enumerate(arguments)])


class CompiledFunction:
    """A Python function, and its traces so far."""

    keeps_sparse = True  # whether torch looks up `sparse=True` embeddings, outside the module

    def __init__(self, function: Callable[..., Any], target: str | None, atomics: bool) -> None:
        update_wrapper(self, function, updated=())
        self.definition = function, target, atomics
        self._specializations: tuple[
            Specialization, ...
        ] = ()  # the oldest, and so the most special, first
        self._tracing = threading.RLock()

    def __repr__(self) -> str:
        return f"idxc.compile({self.definition[0]!r})"

    def __get__(self, instance: object, owner: type | None = None) -> Any:
        return self if instance is None else MethodType(self, instance)

    def __reduce__(self) -> tuple[Any, ...]:
        return CompiledFunction, self.definition

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if is_dynamo_compiling():
            return outside_dynamo(self, *args, **kwargs)
        if _len_torch_dispatch_stack() and is_traced():
            return self.definition[0](*args, **kwargs)
        if not is_transformed():
            for known in self._specializations:
                trace = known.trace
                if (arguments := trace.bind(args, kwargs)) is not None:
                    run = known.run_for(arguments, is_grad_enabled())
                    return trace.finish(run(*arguments), arguments)
        known, arguments = self.specialize(args, kwargs)
        if is_transformed():
            results = known.call_on_copies(known.trace.mutated, *arguments)
        else:
            results = known.run_for(arguments, is_grad_enabled())(*arguments)
        return known.trace.finish(results, arguments)

    def specialize(
        self, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> tuple[Specialization, tuple[Any, ...]]:
        """The trace that fits this call, and the arguments of its module."""
        with self._tracing:
            for known in self._specializations:
                if (arguments := known.trace.bind(args, kwargs)) is not None:
                    return known, arguments
            from idxc.frontend.tracing import trace

            earlier = [known.trace for known in self._specializations]
            if len({tuple(t.shapes.items()) for t in earlier}) < SPECIALIZED_SHAPES:
                earlier = []
            function, target, atomics = self.definition
            traced = trace(function, args, kwargs, earlier=earlier, sparse=self.keeps_sparse)
            known = Specialization(traced, target, atomics)
            arguments = traced.bind(args, kwargs)
            if arguments is None:
                raise UnsupportedError(
                    f"{self!r} changes Python state that it also reads, such as a counter: "
                    "keep that state in a tensor, or change it outside the function"
                )
            self._specializations = (*self._specializations[1 - MAX_TRACES :], known)
            return known, arguments


class CompiledModel(nn.Module):
    """Stands in for a model, whose parameters, buffers and children it has by the same names."""

    def __init__(self, model: nn.Module, compiled: CompiledFunction) -> None:
        super().__init__()
        shared = ("_parameters", "_buffers", "_non_persistent_buffers_set", "_modules")
        vars(self).update({name: vars(model)[name] for name in shared}, _idxc_model=model)
        self.forward, self.training = compiled, model.training

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            return super().__getattr__(name)
        return getattr(self._idxc_model, name)

    def train(self, mode: bool = True) -> Self:
        self.training = vars(self)["_idxc_model"].train(mode).training
        return self
