"""Typical sizes, from the call that torch traced. They are only read, so nothing is guarded."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any
from weakref import WeakKeyDictionary

import sympy
import torch
from torch import Tensor
from torch.fx import Graph, Node

from idxc.dialects.typical import coarse
from idxc.frontend.rules.symbols import Symbols

# For each ShapeEnv, the sizes that depend on data, each as it was, or the most that it could be.
_inherited: WeakKeyDictionary[Any, dict[sympy.Symbol, sympy.Integer]] = WeakKeyDictionary()


def hints_for(symbols: Symbols, nodes: Iterable[Node]) -> dict[str, int]:
    """For those names whose value is known. `nodes` are the ones that were imported."""
    if (env := symbols.shape_env) is None:
        return {}
    if any(_hint(expr, env) is None for expr in symbols.names):
        for graph in dict.fromkeys(node.graph for node in nodes):
            note_masks(graph)
    hints = {name: _hint(expr, env) for expr, name in symbols.names.items()}
    return {name: coarse(max(hint, 0)) for name, hint in hints.items() if hint is not None}


def note_sizes(shape_env: Any, sizes: dict[sympy.Symbol, int]) -> None:
    """Those that the traced call's own data gives."""
    _inherited.setdefault(shape_env, {}).update({s: sympy.Integer(n) for s, n in sizes.items()})


def example_sizes(shape_env: Any) -> dict[sympy.Symbol, sympy.Integer]:
    return {**shape_env.backed_var_to_val, **_inherited.get(shape_env, {})}


def note_masks(graph: Graph) -> None:
    """Has each size that a mask gives, or `unique` and its kin, inherit that operand's length."""
    for node in graph.nodes:
        sizes: list[Any] = [size for tensor in _tensors(node) for size in tensor.shape]
        for size in (size.node for size in sizes if isinstance(size, torch.SymInt)):
            if size.hint is not None or not size.expr.is_Symbol:
                continue
            operands = [tensor for operand in node.all_input_nodes for tensor in _tensors(operand)]
            masks = [tensor for tensor in operands if tensor.dtype == torch.bool] or operands
            if masks and _is_selection(node) and _hint(size.expr, size.shape_env) is None:
                length = sympy.Mul(*(_expression(n) for n in masks[0].shape))
                if (hint := _hint(length, size.shape_env)) is not None:
                    _inherited.setdefault(size.shape_env, {})[size.expr] = sympy.Integer(hint)


def _is_selection(node: Node) -> bool:
    """Whether it keeps some of an operand's elements, unlike `new_zeros(n)` or `bincount`."""
    name = getattr(node.target, "__name__", str(node.target)).strip("_").partition(".")[0]
    kinds = "getitem", "index", "masked_select", "nonzero", "argwhere", "where"
    return name in kinds or name.startswith("unique")


def _tensors(node: Node) -> list[Tensor]:
    """Of a node of Dynamo's graph, or of a recorded one."""
    value = node.meta.get("val", node.meta.get("example_value"))
    values = value if isinstance(value, list | tuple) else [value]
    return [each for each in values if isinstance(each, Tensor) and not each.is_nested]


def _expression(size: int | torch.SymInt) -> sympy.Expr:
    return size.node.expr if isinstance(size, torch.SymInt) else sympy.Integer(size)


def _hint(expr: sympy.Expr, env: Any) -> int | None:
    value = expr.xreplace(env.backed_var_to_val).xreplace(_inherited.get(env, {}))
    return int(value) if value.is_Integer else None
