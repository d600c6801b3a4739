"""From Dynamo's graph to a callable: split it into stretches, and write the Python for each."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, replace
from functools import partial, wraps
from operator import getitem
from typing import Any, NoReturn, cast

import torch
from torch import Tensor
from torch.fx import Graph, GraphModule, Node

from idxc import torch_private as private
from idxc.errors import IdxcError, UnsupportedError
from idxc.frontend.dynamo import data_sizes
from idxc.frontend.dynamo.peek import Peek, sizes_from
from idxc.frontend.dynamo.rollback import rollback_of
from idxc.frontend.dynamo.watch import Watch, refuse, unwatched
from idxc.frontend.execute import inductor, steps
from idxc.frontend.execute.code import Code
from idxc.frontend.execute.modes import leaving_blocks
from idxc.frontend.execute.replay import keeping_earlier_writes
from idxc.frontend.importer.hints import note_sizes
from idxc.frontend.locations import source_line
from idxc.frontend.options import Options
from idxc.frontend.partition.roles import ANCHORS, producer_of, role_of, value_of
from idxc.frontend.record.effects import parts_of, plain_tensors
from idxc.frontend.rules.symbols import SYMBOLIC
from idxc.frontend.split import hoist, script_calls, small_counts, sparse_products
from idxc.frontend.split.checkpoints import checkpointed
from idxc.frontend.split.cuda_graphs import asks_for_cuda_graphs, wants_cuda_graphs
from idxc.frontend.split.nodes import (
    CHECKPOINT,
    SIZE_DEPENDS,
    bound_by,
    calling,
    example_of,
    is_tensor_op,
    name_of,
    run_node,
)
from idxc.frontend.split.stretches import Between, SplitGraph, Stretch, split
from idxc.jit.ahead import build_ahead
from idxc.report.explanation import LeftOp
from idxc.runtime import progress
from idxc.targets import find_target
from idxc.torch_private import dispatch_mode_count, is_traced
from idxc.torch_private import dynamo as patches

Run = Callable[..., Any]
MAX_SCRAP_OPS = 64
MIN_FUSED_OPS = 4  # torch runs fewer in less time than a region's call takes


def compile_graph(
    graph: GraphModule,
    example_inputs: Sequence[Any],
    options: Mapping[str, Any] | None = None,
    mode: str | None = None,
) -> Run:
    """The entry point that Dynamo calls. `mode` is one of Inductor's."""
    try:
        return compile_with(graph, example_inputs, Options.parse(options or {}, mode))
    except IdxcError as error:
        # Raised now, Dynamo would wrap it in an error of its own, or suppress it.
        return partial(fail, type(error), str(error))


def fail(kind: type[Exception], message: str, *arguments: object) -> NoReturn:
    raise kind(message)


def watch_strictly(compiled: Run) -> Run:
    @wraps(compiled)
    def watched(*args: Any, **kwargs: Any) -> Any:
        with nullcontext() if torch.compiler.is_dynamo_compiling() else Watch():
            return compiled(*args, **kwargs)

    return watched


patches.sparse_spellings.update(sparse_products.SPELLINGS)
patches.sparse_makers.update(sparse_products.MAKERS)
patches.script_spellings.append(script_calls.spelling)
patches.oracles.append(Peek())
patches.index_watchers.append(lambda backend: build_ahead() if backend is compile_graph else None)
installed = patches.install(watch_strictly)


def split_graph(graph: GraphModule, inputs: Sequence[Any], options: Options) -> SplitGraph:
    """A graph for any count is kept only if idxc takes as much of it as it would of the others."""
    if not patches.is_trying_any_size():
        parts = _split_with_masks(graph, inputs, options)
        if patches.is_trying_any_rows() and _is_better_fixed(parts, options):
            raise patches.CompileApart
        return parts
    small_counts.guard_small_counts(graph)
    parts = _split_with_masks(graph, inputs, options)
    if any(left_in(parts)) or any(map(small_counts.was_refused, parts.parts)):
        raise patches.CompileApart
    for stretch, within in stretches_in(parts):
        if uses_inductor(stretch, within, options):  # whose code takes a size to be at least 2
            small_counts.require_rows(small_counts.sizes_in([*stretch.inputs, *stretch.nodes]))
    return parts


def _is_better_fixed(parts: SplitGraph, options: Options) -> bool:
    """Inductor and GPUs gain from fixed sizes, and idxc takes a few ops only at those."""
    if options.target and find_target(options.target).architecture.is_gpu:
        return True
    has_inductor = any(uses_inductor(*pair, options) for pair in stretches_in(parts))
    return has_inductor or any(left_in(parts))


def _split_with_masks(module: GraphModule, inputs: Sequence[Any], options: Options) -> SplitGraph:
    """Where sizes from data do harm in the graph, it has Dynamo trace again and break at them."""
    graph, state = module.graph, patches.current_guessing()
    # A count that Dynamo has taken to equal another size is no longer unknown, but is still bound.
    # It may be in the body of a checkpoint.
    every = (n for m in module.modules() if isinstance(m, GraphModule) for n in m.graph.nodes)
    if not (data_sizes.has_unknown_size(graph.nodes) or any(map(bound_by, every))):
        return split(module, options, private.is_transformed())
    repeats: dict[Any, Any] = {}
    guesses = data_sizes.Guesses(graph, repeats) if state else None
    if not guesses:
        if patches.is_trying_masks() and data_sizes.assumes_sizes(graph):
            raise patches.BreakAtMasks
        data_sizes.leave_what_needs_rows(graph)
    given = dict(zip(graph.find_nodes(op="placeholder"), inputs, strict=False))
    first = hoist.read_sizes_first(graph, repeats, bool(guesses and guesses.are_inputs_apart))
    sizes = sizes_from(first, given)
    note_sizes(private.TracingContext.get().fake_mode.shape_env, sizes)
    if state and guesses:
        state.can_be_wrong = guesses.can_be_wrong
        if guesses.fail_on(sizes):
            raise patches.BreakAtMasks
        guesses.unify()
    parts = split(module, options, private.is_transformed())
    for part in parts.parts if patches.is_trying_masks() else ():
        if isinstance(part, Between):
            is_lost = not (part.reason == SIZE_DEPENDS or name_of(part.node).startswith("_assert"))
            nodes = [part.node] if is_lost else []
        else:
            is_lost = bool(part.carved.left) or uses_inductor(part, parts, options)
            nodes = part.nodes if is_lost else []
        if data_sizes.has_unknown_size(nodes):
            raise patches.BreakAtMasks(f"torch or Inductor would get such a size, at {nodes[0]}")
    if state and guesses and guesses.can_be_wrong:
        state.can_be_wrong = True
        parts.rollback = rollback_of(parts, guesses.add_tests(parts))
    return parts


def options_for(graph: GraphModule, options: Options) -> Options:
    """A scrap, which is a small piece of a call that has graph breaks, is not worth Inductor."""
    count = sum(node.op.startswith("call") and is_tensor_op(node) for node in graph.graph.nodes)
    count += MIN_FUSED_OPS * any(n.target is script_calls.call_script for n in graph.graph.nodes)
    if count > MAX_SCRAP_OPS or options.rest != "inductor" or not patches.is_fragment(graph):
        return options
    if options.inductor.keys() - {"fallback_random"} or asks_for_cuda_graphs(options):
        return options
    if count < MIN_FUSED_OPS or options.takes_all:
        return replace(options, rest="eager")
    return replace(options, rest="eager", takes_all=True, leaves_tuned=True)


@progress.stage("reading a graph")
def compile_with(graph: GraphModule, inputs: Sequence[Any], options: Options) -> Run:
    options = options_for(graph, options)
    parts = split_graph(graph, inputs, options)
    if options.strict and (left := list(left_in(parts))):
        refuse(*left)
    builder = GraphRewriter(partial(compile_stretch, options), refuse if options.strict else None)
    return builder.build(parts)


def stretches_in(parts: SplitGraph) -> Iterator[tuple[Stretch, SplitGraph]]:
    for part in parts.parts:
        if isinstance(part, Stretch):
            yield part, parts
        elif part.is_compiled:
            for body in part.bodies:
                yield from stretches_in(body)


def left_in(parts: SplitGraph, reason: str | None = None) -> Iterator[LeftOp]:
    """What is known to be left to torch before anything runs. With `reason`, everything is."""
    for part in parts.parts:
        if isinstance(part, Between):
            inner = reason or (None if part.is_compiled else part.reason)
            for body in part.bodies:
                yield from left_in(body, inner)
            continue
        nodes = part.carved.recording.graph.nodes
        anchors = [n for n in nodes if reason and role_of(n) in ANCHORS and n is producer_of(n)]
        for node, why in (dict.fromkeys(anchors, reason or "") or part.carved.left).items():
            yield LeftOp(str(node.target), why, source_line(node))


@dataclass
class GraphRewriter:
    """Makes Dynamo's graph again, with a call in place of each stretch that `compile` gives one."""

    compile: Callable[[Stretch, SplitGraph], Run | None]
    report: Callable[..., None] | None  # gets the indexing that torch runs between stretches

    def build(self, parts: SplitGraph) -> Run:
        graph, copies = Graph(), dict[Node, Node]()
        for node in parts.given:
            copies[node] = graph.node_copy(node, copies.__getitem__)
        for node in parts.given:
            # Torch 2.14 passes a number from `random` in another type than it has traced.
            if node.name.startswith("random_value") and isinstance(example_of(node), Tensor):
                copies[node] = graph.call_method("to", (copies[node], example_of(node).dtype))
        for part in parts.parts:
            if isinstance(part, Between):
                copies[part.node] = self._between(graph, part, copies)
            elif run := self.compile(part, parts):
                call = graph.call_function(run, tuple(copies[node] for node in part.inputs))
                for number, node in enumerate(part.outputs):
                    copies[node] = graph.call_function(getitem, (call, number))
            else:
                for node in part.nodes:
                    copies[node] = graph.node_copy(node, copies.__getitem__)
        graph.node_copy(parts.module.graph.output_node(), copies.__getitem__)
        forward = leaving_blocks(GraphModule(parts.module, graph).forward, graph)
        forward = parts.rollback(forward) if parts.rollback else forward
        return unwatched(forward) if self.report else forward

    def _between(self, graph: Graph, part: Between, copies: dict[Node, Node]) -> Node:
        node, report = part.node, self.report
        made = graph.node_copy(node, copies.__getitem__)
        if part.is_compiled:
            bodies = [_hidden_from_dynamo(self.build(body)) for body in part.bodies]
            if name_of(node) == CHECKPOINT:
                call = checkpointed(node, *bodies)
            else:
                counts = [len(b.module.graph.find_nodes(op="placeholder")) for b in part.bodies]
                call = partial(cast(Run, node.target), *map(calling, bodies, counts))
            made.target = lambda *args, **kwargs: call(*args, **kwargs)  # FX wants a name
            made.args = made.args[len(bodies) :]
        elif name_of(node) == "register_hook" and part.bodies:
            made.target = _register_hook
        elif report and not part.bodies and node.op in ("call_function", "call_method"):
            line = source_line(node)

            def watched(*args: Any, **kwargs: Any) -> Any:
                with Watch(report, part.reason, line):
                    return run_node(node, args, kwargs)

            # A mode that is entered under the watch would be left with it.
            if any(isinstance(example_of(n), Tensor) for n in node.all_input_nodes):
                made.op, made.target = "call_function", watched
        return made


def _hidden_from_dynamo(body: Run) -> Run:
    """Autograd runs a body under Dynamo, where a compiled function asks for a gradient."""
    hidden: Run = private.disable_dynamo(lambda *arguments: body(*arguments))
    return hidden


def _register_hook(tensor: Tensor, body: Run, *captured: Any) -> Tensor:
    """A region has several results, and autograd gives None to the hook of one that is unused."""
    tensor.register_hook(lambda gradient: None if gradient is None else body(gradient, *captured))
    return tensor


def uses_inductor(stretch: Stretch, parts: SplitGraph, options: Options) -> bool:
    carved = stretch.carved
    has_use = carved.leaves_work or wants_cuda_graphs(carved.recording.results, options)
    is_allowed = options.rest == "inductor" and not (parts.has_transform or stretch.is_eager)
    return is_allowed and has_use and bool(carved.recording.results)


def as_written(stretch: Stretch) -> Run:
    graph = Graph()
    copies = {node: graph.placeholder(node.name) for node in stretch.inputs}
    for node in stretch.nodes:
        copies[node] = graph.node_copy(node, copies.__getitem__)
    graph.output(tuple(copies[node] for node in stretch.outputs))
    return GraphModule({}, graph).forward


def compile_stretch(
    options: Options, stretch: Stretch, parts: SplitGraph, call_of: Any = steps.call_of
) -> Run | None:
    carved, recording = stretch.carved, stretch.recording
    has_inductor = uses_inductor(stretch, parts, options)
    if not (carved.regions or has_inductor):
        return None
    code, original = Code(), as_written(stretch)
    parameters = ", ".join(f"a{number}" for number in range(len(stretch.inputs)))
    inputs = {node: code.hold(tensor) for node, tensor in stretch.constants.items()}
    owners = _name_inputs(code, stretch, inputs)

    def fall_back(reason: object, *arguments: Any) -> Any:
        line = source_line(stretch.nodes[0])
        if options.strict:
            refuse(LeftOp("the ops that start", str(reason), line))
        warnings.warn(f"idxc leaves the ops that start at {line} to torch: {reason}", stacklevel=2)
        return original(*arguments)

    # DDP runs what it has compiled on fakes.
    is_fake = f"{code.hold(dispatch_mode_count)}() and {code.hold(is_traced)}()"
    code.lines.append(f"if {is_fake}: return {code.hold(original)}({parameters})")
    if shares := steps.aliasing_test(code, carved, inputs):
        reason = code.hold("they write to a tensor that shares memory with another")
        code.lines.append(f"if {shares}: return {code.hold(fall_back)}({reason}, {parameters})")
    names = steps.write_draws(code, carved, inputs)
    with (
        code.block("try:"),
        steps.without_autocast(code, stretch.has_autocast),
        keeping_earlier_writes(code, recording, names),
    ):
        if has_inductor:
            inductor.write_call(code, stretch, names, owners, options.inductor)
        else:
            later = [node for node, owner in owners.items() if owner in stretch.changed_later]
            steps.write_eager_steps(code, carved, names, later, call_of)
    with code.block(f"except {code.hold(UnsupportedError)} as error:"):
        retry = f"return {code.hold(fall_back)}(error, {parameters})"
        code.lines.append("raise" if carved.changed_by_steps else retry)  # or it might write twice
    known = steps.write_effects(code, carved, inputs, names)
    outputs = code.build(tuple(stretch.returned), known)
    for fake in plain_tensors(stretch.returned):
        axes = {axis for axis, size in enumerate(fake.shape) if isinstance(size, SYMBOLIC)}
        if axes and recording.outputs[id(fake)].base not in inputs:
            code.lines.append(code.call(private.mark_dynamic_axes, (fake, axes), {}, known))
    code.lines.append(f"return {outputs}")
    return code.define(parameters)


def _name_inputs(code: Code, stretch: Stretch, names: steps.Names) -> dict[Node, Node]:
    """Spells the recording's inputs, and gives the node of Dynamo's that each is part of."""
    nodes = {id(value_of(node)): node for node in stretch.carved.recording.inputs}
    owners = {}

    def visit(value: Any, source: str, owner: Node) -> None:
        code.offer(value, source)
        if isinstance(value, list | tuple):
            for number, item in enumerate(value):
                visit(item, f"{source}[{number}]", owner)
        elif isinstance(value, Tensor) and id(value) in nodes:
            names[nodes[id(value)]], owners[nodes[id(value)]] = source, owner
        elif isinstance(value, Tensor):
            for name, part in (parts_of(value) or {}).items():
                visit(part, f"getattr({source}, {code.hold(name)})", owner)

    for number, (owner, value) in enumerate(zip(stretch.inputs, stretch.arguments, strict=True)):
        visit(value, f"a{number}", owner)
    return owners
