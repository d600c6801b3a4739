"""Imports parts of a recorded graph."""

from __future__ import annotations

import operator
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any
from weakref import WeakKeyDictionary

import sympy
import torch
from torch.fx import Graph, Node
from torch.fx.node import map_aggregate
from xdsl.dialects.func import FuncOp

from idxc.errors import IdxcError, UnsupportedError
from idxc.frontend.importer.graph import Importer, fake_value, schema_arguments
from idxc.frontend.importer.requirements import require_of_data
from idxc.frontend.importer.whole import WholeImporter
from idxc.frontend.record.functionalize import pure_twin
from idxc.frontend.record.recorder import constant, keep_gradient
from idxc.frontend.rules.registry import RULES, OpClass, overloads
from idxc.frontend.strides import memory_order, repeated_axes
from idxc.torch_private import OpOverload, schema_of

# Ops that have no rule, and whose class is known so that they are never left in silence.
_CLASSES: dict[Any, OpClass] = {
    **dict.fromkeys(
        overloads("masked_scatter_backward _sparse_addmm _sparse_mm_reduce_impl"),
        OpClass.INDEXING,
    ),
    **dict.fromkeys(overloads("bmm.dtype baddbmm.dtype"), OpClass.BATCHED_GEMM),
    constant: OpClass.CREATION,
    keep_gradient: OpClass.ELEMENTWISE,
}


def classify(op: Any) -> OpClass:
    """What an op does, whether or not it can be imported."""
    if isinstance(op, OpOverload) and schema_of(op).is_mutable:
        op = pure_twin(op) or op
    if op in RULES:
        return RULES[op].kind
    if isinstance(op, OpOverload) and "grouped_mm" in op.name():
        return OpClass.BATCHED_GEMM
    return _CLASSES.get(op, OpClass.OTHER)


_taken: WeakKeyDictionary[Graph, set[str]] = WeakKeyDictionary()


def why_not(node: Node) -> str | None:
    """Why the node cannot be imported, or None if it can."""
    if node.target is operator.getitem:
        return why_not(node.all_input_nodes[0])
    if node.target not in RULES and node.target not in (constant, keep_gradient):
        return "idxc has no rule for this op"
    # Equal layers ask the same questions.
    taken = _taken.setdefault(node.graph, set())
    if (question := _question(node)) in taken:
        return None
    importer = Importer()
    try:
        for given in node.all_input_nodes:
            importer.add_argument(given)
    except IdxcError as error:
        return str(error)
    importer.emit(node)
    if (reason := importer.reason(node)) is None and node.target is not constant:
        taken.add(question)
    return reason


def _question(node: Node) -> str:
    def described(value: Any) -> Any:
        if not isinstance(value, torch.Tensor) or value.layout is not torch.strided:
            return value
        return value.dtype, value.device, value.shape, value.stride()

    values = fake_value((node.args, node.kwargs, node))
    marks = node.meta.get("is_sparse_lookup"), node.meta.get("in_batch_norm")
    return repr((node.target, map_aggregate(values, described), marks))


@dataclass(frozen=True)
class Imported:
    """The function takes the tensors, then the numbers as tensors of rank 0, then the sizes."""

    function: FuncOp
    tensors: dict[Node, tuple[int, ...]]  # each with the order of its axes
    numbers: list[sympy.Expr]
    sizes: list[sympy.Expr]
    results: dict[Node, tuple[int, ...]]


def _order_of(node: Node) -> tuple[int, ...]:
    """The gradient gets this order, and a GEMM is slow to write one whose batch is innermost."""
    order = memory_order(node.meta["val"])
    for view in node.users if len(node.users) == 1 else ():
        is_operand = any(classify(user.target) is OpClass.BATCHED_GEMM for user in view.users)
        if is_operand and view.target is torch.ops.aten.permute.default and len(order) == 3:
            axes = tuple(axis % 3 for axis in schema_arguments(view)[1])
            return axes if axes[0] == order[-1] else order
    return order


def import_subgraph(
    nodes: Sequence[Node], inputs: Sequence[Node], outputs: Sequence[Node], is_whole: bool = False
) -> Imported:
    """`nodes` are in order. Tensors cross the function's edge with their axes in memory order.

    If they are a whole program, the function binds its own sizes from data.
    """
    importer = WholeImporter() if is_whole else Importer()
    importer.keeps_sparse = True
    tensors = {node: _order_of(node) for node in inputs}
    results = {node: memory_order(node.meta["val"]) for node in outputs}
    try:
        for node, order in tensors.items():
            fake = node.meta["val"]
            # Every element of a float tensor has a gradient of its own, whatever its strides.
            importer.add_argument(
                node, order, [] if fake.is_floating_point() else repeated_axes(fake)
            )
        for node in nodes:
            importer.emit(node)
        if is_whole:
            require_of_data(importer, outputs[0].graph)
        values = [importer.result(node).over(order) for node, order in results.items()]
    except IdxcError as error:
        raise UnsupportedError(str(error)) from None
    function, names = importer.finish("main", values)
    sizes = [importer.size_named(name) for name in names]
    return Imported(function, tensors, list(importer.symbols.numbers), sizes, results)
