"""Explains a torch function, by taking it through the front end without building anything."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch.fx import GraphModule, Node
from xdsl.dialects.builtin import ModuleOp

from idxc import torch_private as private
from idxc.api import pure
from idxc.api.explain_cost import Meter, computing
from idxc.api.function import CompiledFunction, CompiledModel, PureFunction
from idxc.dialects.locations import set_name
from idxc.frontend.dynamo.backend import (
    GraphRewriter,
    left_in,
    options_for,
    split_graph,
    stretches_in,
    uses_inductor,
)
from idxc.frontend.dynamo.watch import Watch
from idxc.frontend.locations import source_line
from idxc.frontend.options import Options
from idxc.frontend.partition.carve import Carved
from idxc.frontend.partition.regions import Region
from idxc.frontend.partition.roles import Role, role_of, value_of
from idxc.pipeline import PREPARED
from idxc.report.explanation import Explanation, FunctionReport, GraphReport, LeftOp
from idxc.report.lowered import Lowered
from idxc.runtime import progress
from idxc.torch_private.dynamo import forgetting


def explain_call(
    fn: Callable[..., Any],
    args: Sequence[Any],
    kwargs: Mapping[str, Any],
    options: Mapping[str, Any],
    fullgraph: bool,
) -> Explanation:
    parsed, fn = Options.parse(options), fn.forward if isinstance(fn, CompiledModel) else fn
    graphs: list[GraphReport] = []
    regions: dict[int, Sequence[Region]] = {}  # by a graph's position
    lowered: dict[Region, Lowered] = {}
    outside: list[LeftOp] = []
    graph_numbers, region_numbers = itertools.count(1), itertools.count(1)
    if isinstance(fn, CompiledFunction):
        parsed = fn.options
    meter = Meter(parsed.target)

    def describe(carved: Carved, number: int, rest: str) -> None:
        for region in carved.regions:
            lowered[region] = _lower(region)
            meter.works[region] = lowered[region].works
        others = _op_names([step for step in carved.steps if isinstance(step, Node)])
        graphs.append(GraphReport((), number, "forward", (), rest, others))
        regions[len(graphs) - 1] = carved.regions

    def backend(traced: GraphModule, inputs: Sequence[Any]) -> Callable[..., Any]:
        own = options_for(traced, parsed)
        parts, number, first = split_graph(traced, inputs, own), next(graph_numbers), len(graphs)
        for stretch, within in stretches_in(parts):
            rest = "Inductor" if uses_inductor(stretch, within, own) else "eager torch"
            if stretch.carved.steps:
                describe(stretch.carved, number, rest)
        if len(graphs) == first:
            graphs.append(GraphReport((), number, rest="eager torch"))
        graphs[first] = replace(graphs[first], left=tuple(left_in(parts)))
        return GraphRewriter(lambda stretch, within: meter.metered(stretch), outside.append).build(
            parts
        )

    def at_its_sizes() -> Iterator[GraphReport]:
        """Only the run has shown the sizes that come from data."""
        for position, graph in enumerate(graphs):
            described = [
                _describe(region, lowered[region], meter, f"region {next(region_numbers)}")
                for region in regions.get(position, ())
            ]
            yield replace(graph, functions=tuple(halves[0] for halves in described))
            if backward := tuple(half for halves in reversed(described) for half in halves[1:]):
                yield GraphReport(backward, graph.number, "backward", (), graph.rest)

    if isinstance(fn, PureFunction) and fn.is_recordable:
        trace = pure.trace(fn.definition[0], tuple(args), dict(kwargs), parsed, fn.traces)
        describe(trace.carved, 1, "eager torch")
        left = [LeftOp(str(n.target), why, source_line(n)) for n, why in trace.carved.left.items()]
        graphs[0] = replace(graphs[0], left=tuple(left))
        meter.add(trace.carved, {})
        return Explanation(tuple(at_its_sizes()), cost=meter.total(), share=meter.share)
    if isinstance(fn, CompiledFunction):
        fn = fn.definition[0]
    earlier = len(private.graph_break_reasons)
    compiled = torch.compile(
        private.original_of(fn), backend=backend, fullgraph=fullgraph, dynamic=False
    )
    with forgetting(backend), meter, Watch(outside.append):
        compiled(*args, **kwargs)
    breaks = dict.fromkeys(map(_describe_break, private.graph_break_reasons[earlier:]))
    del private.graph_break_reasons[earlier:]
    seen = tuple(dict.fromkeys(outside))
    return Explanation(tuple(at_its_sizes()), tuple(breaks), seen, meter.total(), share=meter.share)


@progress.stage("running passes")
def _lower(region: Region) -> Lowered:
    """The region, and its gradient if one is needed."""
    module, tensors = region.module, list(region.imported.tensors)
    target = module.target_for(region.device)
    arguments = [node.meta.get("name") or f"t{position}" for position, node in enumerate(tensors)]
    is_tracked = any(node.meta.get("is_tracked") for node in region.nodes)
    inputs = tuple(
        i for i in module.inputs if i < len(tensors) and value_of(tensors[i]).requires_grad
    )
    functions = [module.function.clone()]
    if inputs and is_tracked:
        functions = module.described(region.device, inputs)
    for argument, name in zip(functions[0].args, arguments, strict=False):
        set_name(argument, name)
    return Lowered(ModuleOp([*functions]), target, start_after=PREPARED)


def _describe(region: Region, lowered: Lowered, meter: Meter, name: str) -> list[FunctionReport]:
    functions = lowered.describe(meter.sizes.get(region, {}), has_names=True)
    forward, *backward = (replace(f, cost=meter.cost_of(f.work)) for f in functions if f.work)
    # The module does not show the copies that torch makes before a GEMM.
    copies = [
        n for n in region.nodes if role_of(n) is Role.COPY and n not in region.imported.results
    ]
    sizes = [value_of(node).numel() * value_of(node).itemsize for node in copies]
    unfused = forward.unfused_bytes + sum(size for size in sizes if isinstance(size, int))
    forward = replace(forward, name=name, source_ops=_op_names(region.nodes), unfused_bytes=unfused)
    return [forward, *(replace(half, name=f"gradient of {name}") for half in backward)]


def _op_names(nodes: Sequence[Node]) -> tuple[str, ...]:
    packets = (getattr(node.target, "overloadpacket", node.target) for node in computing(nodes))
    return tuple(packet.__name__ for packet in packets)  # type: ignore[union-attr]


def _describe_break(cause: Any) -> LeftOp:
    reason = cause.reason.strip().splitlines()[0]
    if "aten.nonzero" in cause.reason:
        reason = "the size of its result depends on data, as with a boolean mask"
    if not cause.user_stack:
        return LeftOp("an op", reason)
    frame = cause.user_stack[-1]
    return LeftOp(f"`{frame.line}`", reason, f"{Path(frame.filename).name}:{frame.lineno}")
