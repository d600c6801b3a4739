"""Runs TorchScript's graphs from Python, since its own interpreter has no symbolic sizes."""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

import torch
from torch import Tensor

from idxc.torch_private import tree_leaves

Values = dict[int, Any]


def _size(tensor: Tensor, axis: int | None = None) -> Any:
    return list(tensor.shape) if axis is None else tensor.shape[axis]


def _raise(message: str, *_: Any) -> None:
    raise RuntimeError(message)


# What these do, whatever their operands.
_ALWAYS: dict[str, Callable[..., Any]] = {
    "prim::ListConstruct": lambda *items: [*items],
    "prim::TupleConstruct": lambda *items: items,
    "prim::TupleIndex": operator.getitem,
    "prim::ListUnpack": tuple,
    "prim::TupleUnpack": tuple,
    "prim::unchecked_cast": lambda value: value,
    "prim::Uninitialized": lambda: None,
    "prim::RaiseException": _raise,
    "prim::device": operator.attrgetter("device"),
    "aten::size": _size,
    "aten::numel": torch.numel,
    "aten::len": lambda sized: sized.shape[0] if isinstance(sized, Tensor) else len(sized),
    "aten::__is__": operator.is_,
    "aten::__isnot__": operator.is_not,
    "aten::format": lambda text, *values: text.format(*values),
}
# And these, if their first operand is no tensor.
_ON_PLAIN: dict[str, Callable[..., Any]] = {
    **{
        f"aten::{name}": getattr(operator, name)
        for name in ("add", "sub", "mul", "neg", "floordiv", "eq", "ne", "lt", "le", "gt", "ge")
    },
    "aten::div": operator.truediv,
    "aten::remainder": operator.mod,
    "aten::__not__": operator.not_,
    "aten::__getitem__": operator.getitem,
    "aten::list": list,
    "aten::slice": lambda items, *window: items[slice(*window)],
    "aten::append": lambda items, item: operator.iadd(items, [item]),
    "aten::add_": operator.iadd,
    "aten::_set_item": lambda items, key, item: operator.setitem(items, key, item) or items,
}
_STRUCTURE = {"prim::Constant", "prim::GetAttr", "prim::If", "prim::Loop"}


def _is_plain(node: Any) -> bool:
    return node.kind() in _ON_PLAIN and node.inputsAt(0).type().kind() != "TensorType"


def can_run(block: Any) -> bool:
    """Torch's own op would change only a copy of a list."""

    def is_known(node: Any) -> bool:
        if node.kind() in _ALWAYS or node.kind() in _STRUCTURE or _is_plain(node):
            return all(map(can_run, node.blocks()))
        if node.schema() == "(no schema)" or "..." in node.schema():
            return False
        arguments = torch.parse_schema(node.schema()).arguments
        return not any(a.is_write and a.type.kind() != "TensorType" for a in arguments)

    return all(map(is_known, block.nodes()))


def _run(block: Any, arguments: Any, values: Values) -> list[Any]:
    values.update(zip((value.unique() for value in block.inputs()), arguments, strict=True))
    for node in block.nodes():
        made = _evaluate(node, [values[value.unique()] for value in node.inputs()], values)
        is_many = node.outputsSize() != 1 or node.kind().endswith(("If", "Loop", "Unpack"))
        names = [value.unique() for value in node.outputs()]
        values.update(zip(names, (made or ()) if is_many else [made], strict=True))
    return [values[value.unique()] for value in block.outputs()]


def _evaluate(node: Any, operands: list[Any], values: Values) -> Any:
    match kind := node.kind():
        case "prim::Constant":
            return node.output().toIValue()
        case "prim::GetAttr":
            return operands[0].getattr(node.s("name"))
        case "prim::If":
            return _run([*node.blocks()][not operands[0]], (), values)
        case "prim::Loop":
            most, goes_on, *carried = operands
            turn = 0
            while goes_on and turn < most:
                goes_on, *carried = _run(next(node.blocks()), [turn, *carried], values)
                turn += 1
            return carried
    if kind in _ALWAYS or _is_plain(node):
        return (_ALWAYS.get(kind) or _ON_PLAIN[kind])(*operands)
    op, count, names = _op_of(node.schema())
    return op(*operands[:count], **dict(zip(names, operands[count:], strict=True)))


@cache
def _op_of(text: str) -> tuple[Any, int, list[str]]:
    """With the count of its positional arguments, and the names of the others."""
    schema = torch.parse_schema(text)
    space, _, name = schema.name.partition("::")
    op = getattr(getattr(getattr(torch.ops, space), name), schema.overload_name or "default")
    names = [argument.name for argument in schema.arguments if argument.kwarg_only]
    return op, len(schema.arguments) - len(names), names


def run_graph(graph: Any, schema: Any, given: list[Any], named: dict[str, Any]) -> Any:
    rest = [named.get(each.name, each.default_value) for each in schema.arguments[len(given) :]]
    return _run(graph, [*given, *rest], {})[0]


def _has_symbol(value: Any) -> bool:
    sizes = value.shape if isinstance(value, Tensor) else [value]
    return any(isinstance(size, torch.SymInt) for size in sizes)


def _calling(original: Callable[..., Any]) -> Callable[..., Any]:
    def call(script: Any, *args: Any, **kwargs: Any) -> Any:
        is_symbolic = any(map(_has_symbol, tree_leaves((args, kwargs))))
        if not (is_symbolic and can_run(graph := script.inlined_graph)):
            return original(script, *args, **kwargs)
        given = [script.owner, *args] if isinstance(script, torch.ScriptMethod) else [*args]
        return run_graph(graph, script.schema, given, kwargs)

    return call


@contextmanager
def running_scripts() -> Iterator[None]:
    kinds: list[Any] = [torch.jit.ScriptFunction, torch.ScriptMethod]
    originals = {kind: kind.__call__ for kind in kinds}
    try:
        for kind, original in originals.items():
            kind.__call__ = _calling(original)
        yield
    finally:
        for kind, original in originals.items():
            kind.__call__ = original
