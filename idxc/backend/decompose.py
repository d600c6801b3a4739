"""Expands ops by a table of decompositions, in a graph that is already traced.

AOTAutograd would do this as it traces, but only the trace shows whether Inductor is needed at all.
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor
from torch._dispatch.python import enable_python_dispatcher
from torch._guards import detect_fake_mode
from torch._ops import OpOverload
from torch.fx import GraphModule, Node, map_arg
from torch.fx.experimental.proxy_tensor import make_fx
from torch.fx.proxy import _COPY_META_FIELDS

from idxc.backend.roles import DECOMPOSED, aten, tensors_of, value_of

_INHERITED = (*_COPY_META_FIELDS, "stack_trace", "seq_nr")


def decompose(module: GraphModule, table: Mapping[Any, Callable[..., Any]]) -> None:
    mode = detect_fake_mode([t for node in module.graph.nodes for t in tensors_of(node)])
    assert mode is not None
    with mode, enable_python_dispatcher(), torch.no_grad(), torch._C._DisableAutocast():
        _Decomposer(module, table).run()
    module.graph.eliminate_dead_code()
    module.recompile()


class _Decomposer:
    def __init__(self, module: GraphModule, table: Mapping[Any, Callable[..., Any]]) -> None:
        self.module, self.graph, self.table = module, module.graph, table
        self.expansions: dict[str, GraphModule | None] = {}
        # Nodes whose fake values are new, and so may have other strides and aliases.
        self.changed: set[Node] = set()

    def run(self) -> None:
        for node in list(self.graph.nodes):
            if node._erased or node.op != "call_function" or node.meta.get("unbacked_bindings"):
                continue
            if self.changed.intersection(node.all_input_nodes):
                self._refresh(node)
            if node.target in self.table and (expansion := self._expansion(node)) is not None:
                self._inline(node, expansion)

    def _refresh(self, node: Node) -> None:
        is_op = isinstance(node.target, OpOverload) and node.target.namespace in ("aten", "prims")
        if not (is_op or node.target is operator.getitem) or not tensors_of(node):
            return
        try:
            self._evaluate(node)
        except (RuntimeError, ValueError):
            if node.target not in (aten.view.default, aten._unsafe_view.default):
                raise
            with self.graph.inserting_before(node):
                dense: dict[str, Any] = {"memory_format": torch.contiguous_format}
                copy = self.graph.call_function(aten.clone.default, node.args[:1], dense)
            copy.meta = _inherited(node)
            self._evaluate(copy)
            node.update_arg(0, copy)
            self._evaluate(node)

    def _evaluate(self, node: Node) -> None:
        assert callable(node.target)
        args, kwargs = map_arg((node.args, node.kwargs), value_of)
        node.meta["val"] = node.target(*args, **kwargs)
        node.meta.pop("tensor_meta", None)
        self.changed.add(node)

    def _expansion(self, node: Node) -> GraphModule | None:
        """The op's decomposition, as a function of its input nodes. None if it stays as it is."""
        operands = node.all_input_nodes
        described = {
            operand: (number, _describe(value_of(operand)))
            for number, operand in enumerate(operands)
        }
        key = repr((node.target, map_arg((node.args, node.kwargs), described.__getitem__)))
        if key not in self.expansions:

            def call(*values: Any) -> Any:
                assert callable(node.target)
                given = dict(zip(operands, values, strict=True))
                args, kwargs = map_arg((node.args, node.kwargs), given.__getitem__)
                return node.target(*args, **kwargs)

            # The tracer tells values apart by identity.
            values = [v.detach() if isinstance(v, Tensor) else v for v in map(value_of, operands)]
            traced = make_fx(call, decomposition_table=self.table)(*values)
            calls = [n for n in traced.graph.nodes if n.op == "call_function"]
            targets = [n.target for n in calls if n.target is not operator.getitem]
            self.expansions[key] = None if targets == [node.target] else traced
        return self.expansions[key]

    def _inline(self, node: Node, expansion: GraphModule) -> None:
        placeholders = expansion.graph.find_nodes(op="placeholder")
        copies = dict(zip(placeholders, node.all_input_nodes, strict=True))
        with self.graph.inserting_before(node):
            for inner in expansion.graph.nodes:
                if inner.op == "get_attr":
                    name = f"_{node.name}{inner.target}"
                    self.module.register_buffer(name, getattr(expansion, inner.target))
                    copies[inner] = self.graph.get_attr(name)
                    copies[inner].meta = dict(inner.meta)
                elif inner.op == "call_function":
                    copies[inner] = made = self.graph.node_copy(inner, copies.__getitem__)
                    made.meta = _inherited(node) | {DECOMPOSED: True}
                    self._evaluate(made)
        results: Any = map_arg(expansion.graph.output_node().args[0], copies.__getitem__)
        if isinstance(results, Node):
            self._replace(node, results)
        else:
            for item in list(node.users):
                self._replace(item, results[item.args[1]])
            self.graph.erase_node(node)

    def _replace(self, old: Node, new: Node | None) -> None:
        if new is not None:
            self.changed.add(new)
        for user in list(old.users):
            user.args, user.kwargs = map_arg(
                (user.args, user.kwargs), lambda operand: new if operand is old else operand
            )
        self.graph.erase_node(old)


def _inherited(node: Node) -> dict[str, Any]:
    return {key: node.meta[key] for key in _INHERITED if key in node.meta}


def _describe(value: Any) -> str:
    if not isinstance(value, Tensor):
        return repr(value)
    return repr((value.dtype, value.device, value.shape, value.stride(), value.storage_offset()))
