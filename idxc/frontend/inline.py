"""A compiled module as a torch op, for when its caller is being traced.

The importer replaces the op by the module's own ops, which then fuse with those around them.
"""

from __future__ import annotations

import hashlib
from collections.abc import Mapping, Sequence
from importlib import import_module
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor
from xdsl.ir import Attribute, SSAValue
from xdsl.rewriter import Rewriter

from idxc import torch_private as private
from idxc.autodiff.functions import body_of, results_of
from idxc.dialects.sizes import Dim, render, substitute
from idxc.dialects.types import DimsAttr, PlanType, SizeType, dtype_of, shape_of, tensor_type
from idxc.errors import ArgumentError, UnsupportedError
from idxc.frontend.rules.registry import Call, OpClass, rule
from idxc.frontend.rules.terms import Term
from idxc.runtime.autograd import Transformed

if TYPE_CHECKING:
    from idxc.frontend.compiled import CompiledModule

_MODULES: dict[str, CompiledModule] = {}  # by handle: a graph may outlive any other reference
_LIBRARY = torch.library.Library("idxc", "FRAGMENT")
# `rewritten` lists the indices that are in buffers which Inductor has just filled again.
_LIBRARY.define(
    "call_module(str handle, Tensor[] tensors, SymInt[] sizes, int[] rewritten) -> Tensor[]",
    tags=[torch.Tag.flexible_layout],
)


def call_traced(module: CompiledModule, arguments: Sequence[Any]) -> tuple[Any, ...]:
    name = module.interface.name
    if not module.can_be_traced:
        raise UnsupportedError(f"{name} has kernels that are already fused, or returns no tensor")
    if private.is_transformed():
        raise UnsupportedError(f"{name} is under torch.func or forward mode in a traced function")
    if module.needs_gradient(arguments):
        # Not by `Function.apply`, in which the tracer sees a backward that it cannot follow.
        results: tuple[Any, ...] = super(torch.autograd.Function, _Traced).apply(module, *arguments)
        return results
    return record_call(module, arguments)


def record_call(
    module: CompiledModule, arguments: Sequence[Any], rewritten: Sequence[int] = ()
) -> tuple[Any, ...]:
    """The handle says all that the op does, so that no cache of Inductor's can confuse two."""
    identity = f"{module.function}{module.settings}".encode
    handle = module.remember("handle", lambda: hashlib.sha256(identity()).hexdigest()[:20])
    _MODULES.setdefault(handle, module)
    tensors = [a for a in arguments if isinstance(a, Tensor)]
    sizes = [a for a in arguments if not isinstance(a, Tensor)]
    with private.below_autograd():
        return tuple(torch.ops.idxc.call_module(handle, tensors, sizes, list(rewritten)))


class _Traced(Transformed):
    @staticmethod
    def forward(function: Any, *arguments: Any) -> tuple[Any, ...]:
        with torch.enable_grad():  # or the tracer would stop gradients here
            return record_call(function, arguments)


def evaluate(dim: Dim, bound: Mapping[str, Any]) -> Any:
    """By Python's arithmetic, since the sizes may be torch's symbols."""
    return eval(render(dim, lambda name: f"bound[{name!r}]"), {"bound": bound})


def _in_order(module: CompiledModule, tensors: Sequence[Any], sizes: Sequence[Any]) -> list[Any]:
    sources = iter(sizes), iter(tensors)
    return [next(sources[kind]) for kind in module.interface.is_tensor]


def _run(
    handle: str, tensors: list[Tensor], sizes: list[int], rewritten: list[int]
) -> list[Tensor]:
    arguments = _in_order(_MODULES[handle], tensors, sizes)
    for position in rewritten:
        import_module("idxc.runtime.gpu").forget_plans(arguments[position])
    return list(_MODULES[handle].run_for(tuple(arguments), grad=False)(*arguments))


def _fake(handle: str, tensors: list[Tensor], sizes: list[int], _: list[int]) -> list[Tensor]:
    module = _MODULES[handle]
    arguments = _in_order(module, tensors, sizes)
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


def _renamed(kind: Attribute, bound: Mapping[str, Dim]) -> Attribute:
    if isinstance(kind, DimsAttr | PlanType | SizeType):
        return type(kind)(tuple(substitute(dim, bound) for dim in kind.data))
    return tensor_type([substitute(dim, bound) for dim in shape_of(kind)], dtype_of(kind))


@rule("idxc::call_module", OpClass.INDEXING)
def _inline(call: Call, handle: str, tensors: list[Term], sizes: list[Dim], _: Any) -> list[Term]:
    module = _MODULES[handle]
    arguments = _in_order(module, tensors, sizes)
    bound = module.sizes_in(arguments)
    copies: dict[SSAValue, SSAValue] = {
        declared: given.dense() if isinstance(given, Term) else call.builder.size(given)
        for declared, given in zip(module.function.args, arguments, strict=True)
    }
    for op in body_of(module.function):
        properties = {
            name: _renamed(value, bound) if isinstance(value, DimsAttr) else value
            for name, value in op.properties.items()
        }
        copy = op.create(
            operands=[copies[operand] for operand in op.operands],
            result_types=[_renamed(kind, bound) for kind in op.result_types],
            properties=properties,
        )
        Rewriter.insert_op(copy, call.builder.point)
        copies.update(zip(op.results, copy.results, strict=True))
    return [Term.of(call.builder, copies[result]) for result in results_of(module.function)]
