"""Imports a traced call as its module's own ops, which then fuse with their neighbours."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from xdsl.ir import Attribute, SSAValue
from xdsl.rewriter import Rewriter

from idxc.autodiff.functions import body_of, results_of
from idxc.dialects.sizes import Dim, substitute
from idxc.dialects.types import DimsAttr, PlanType, SizeType, dtype_of, shape_of, tensor_type
from idxc.frontend.rules.registry import Call, OpClass, rule
from idxc.frontend.rules.terms import Term
from idxc.jit.torch_op import MODULES, in_order


def _renamed(kind: Attribute, bound: Mapping[str, Dim]) -> Attribute:
    if isinstance(kind, DimsAttr | PlanType | SizeType):
        return type(kind)(tuple(substitute(dim, bound) for dim in kind.data))
    return tensor_type([substitute(dim, bound) for dim in shape_of(kind)], dtype_of(kind))


@rule("idxc::call_module", OpClass.INDEXING)
def _inline(call: Call, handle: str, tensors: list[Term], sizes: list[Dim], _: Any) -> list[Term]:
    module = MODULES[handle]
    arguments = in_order(module, tensors, sizes)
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
