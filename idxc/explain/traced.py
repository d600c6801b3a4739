"""Explains a torch function, by taking it through the backend without building anything."""

from __future__ import annotations

import itertools
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch._dynamo import config
from torch._dynamo.utils import graph_break_reasons
from torch.fx import GraphModule, Node
from xdsl.dialects.builtin import ModuleOp

from idxc.backend.carve import Carved
from idxc.backend.compilation import Compilation
from idxc.backend.eager import boxed
from idxc.backend.options import Options
from idxc.backend.regions import Region
from idxc.backend.roles import Role, is_view, producer_of, role_of, tensors_of, value_of
from idxc.explain.lowered import describe_module
from idxc.explain.report import Explanation, Function, Graph, LeftOp
from idxc.frontend.importer import source_line
from idxc.source import parse_module


def explain_call(
    fn: Callable[..., Any],
    args: Sequence[Any],
    kwargs: Mapping[str, Any],
    options: Mapping[str, Any],
    fullgraph: bool,
) -> Explanation:
    parsed = Options.parse(options)
    graphs: list[Graph] = []
    graph_numbers, region_numbers = itertools.count(1), itertools.count(1)

    def backend(traced: GraphModule, inputs: Sequence[Any]) -> Callable[..., Any]:
        survey = _Survey(traced, parsed)
        survey.run(inputs)
        number = next(graph_numbers)
        names = _input_names(traced, survey.found[0][1].source)
        for direction, carved, rest in survey.found:
            functions = tuple(
                _describe(region, f"region {next(region_numbers)}", names)
                for region in carved.calls.values()
            )
            left = tuple(LeftOp(str(n.target), r, source_line(n)) for n, r in carved.left.items())
            others = _op_names([n for n in carved.graph.nodes if n not in carved.calls])
            graphs.append(Graph(functions, number, direction, left, rest, others))
        return traced.forward

    earlier = len(graph_break_reasons)
    # Each explanation is a new backend to Dynamo, and must not find its allowance used up.
    original = getattr(fn, "_torchdynamo_orig_callable", getattr(fn, "_orig_mod", fn))
    with config.patch(recompile_limit=1 << 20, accumulated_recompile_limit=1 << 20):
        torch.compile(original, backend=backend, fullgraph=fullgraph, dynamic=False)(
            *args, **kwargs
        )
    breaks = dict.fromkeys(map(_describe_break, graph_break_reasons[earlier:]))
    return Explanation(tuple(graphs), tuple(breaks))


class _Survey(Compilation):
    """A compilation that stops once its graphs are carved."""

    def __init__(self, traced: GraphModule, options: Options) -> None:
        super().__init__(traced, options)
        self.found: list[tuple[str, Carved, str]] = []

    def build(self, forward: Carved, backward: Carved | None, inputs: Sequence[Any]) -> Any:
        for direction, carved in (("forward", forward), ("backward", backward)):
            if carved is not None:
                rest = "Inductor" if self.uses_inductor(carved) else "eager torch"
                self.found.append((direction, carved, rest))
        return self.compile_backward(forward.source, inputs)

    def reject(self, direction: str, carved: Carved) -> None:
        """The report lists what `strict` would refuse."""

    def compile_backward(self, module: GraphModule, inputs: Sequence[Any]) -> Any:
        return boxed(list)  # never called: Dynamo's own graph runs instead


def _input_names(traced: GraphModule, forward: GraphModule) -> dict[str, str]:
    """The user's names for the inputs that AOTAutograd has numbered."""
    theirs, ours = (module.graph.find_nodes(op="placeholder") for module in (traced, forward))
    if len(theirs) != len(ours):
        return {}
    noise = re.compile(r"^[lg]_|_(modules|parameters|buffers)(?=_)|_+$", re.IGNORECASE)
    return {new.name: noise.sub("", old.name) for old, new in zip(theirs, ours, strict=True)}


def _describe(region: Region, name: str, names: Mapping[str, str]) -> Function:
    module: ModuleOp = parse_module(region.compiled.text)
    arguments = [names.get(node.name, node.name) for node in region.inputs if tensors_of(node)]
    (function,) = describe_module(module, region.compiled.target, argument_names=arguments)
    # The module does not show the copies that torch makes before a GEMM.
    copies = [n for n in region.nodes if role_of(n) is Role.COPY and n not in region.outputs]
    sizes = [value_of(node).numel() * value_of(node).itemsize for node in copies]
    unfused = function.unfused_bytes + sum(size for size in sizes if isinstance(size, int))
    return replace(function, name=name, source_ops=_op_names(region.nodes), unfused_bytes=unfused)


def _op_names(nodes: Sequence[Node]) -> tuple[str, ...]:
    return tuple(
        getattr(node.target, "overloadpacket", node.target).__name__  # type: ignore[union-attr]
        for node in nodes
        if node.op == "call_function" and node is producer_of(node)
        if tensors_of(node) and not is_view(node)
    )


def _describe_break(cause: Any) -> LeftOp:
    reason = cause.reason.strip().splitlines()[0]
    if "aten.nonzero" in cause.reason:
        reason = "the size of its result depends on data, as with a boolean mask"
    if not cause.user_stack:
        return LeftOp("an op", reason)
    frame = cause.user_stack[-1]
    return LeftOp(f"`{frame.line}`", reason, f"{Path(frame.filename).name}:{frame.lineno}")
