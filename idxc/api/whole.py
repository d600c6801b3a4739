"""Finds the one idx function that a torch function comes to, where it comes to only one."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from functools import lru_cache, partial
from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph, GraphModule, Node

from idxc.api.function import with_own_code
from idxc.autodiff.functions import restrict, results_of
from idxc.errors import IdxcError, UnsupportedError
from idxc.frontend.dynamo.backend import GraphRewriter, compile_stretch, fail
from idxc.frontend.dynamo.data_sizes import drop_assertions
from idxc.frontend.importer.graph import describe
from idxc.frontend.locations import source_line
from idxc.frontend.options import Options
from idxc.frontend.partition.regions import Region
from idxc.frontend.partition.roles import is_view, obstacle
from idxc.frontend.split import mask_positions
from idxc.frontend.split.hoist import Flow
from idxc.frontend.split.nodes import LEFT, name_of
from idxc.frontend.split.stretches import Between, SplitGraph, Stretch, split
from idxc.jit.compiled import CompiledModule
from idxc.runtime.autograd import IN_GRAPH, in_graph
from idxc.torch_private import tree_leaves, tree_map_only
from idxc.torch_private.dynamo import CompileApart, is_trying_any_size


class NotWholeError(Exception):
    """Torch would have to run a part of the function. It says which."""


@dataclass
class _Result:
    """What the graph gives in place of a tensor. Nothing is computed."""

    module: CompiledModule
    arguments: tuple[Any, ...]
    number: int


def _row_major(tensor: Tensor) -> Tensor:
    """A region keeps its results' memory order, and would permute a Jacobian as it does them."""
    return tensor.clone(memory_format=torch.contiguous_format)


_ROW_MAJOR = id(_row_major)
IN_GRAPH[_ROW_MAJOR] = _row_major


def _call(x: Tensor, fn: Callable[..., Any]) -> Any:
    return tree_map_only(Tensor, lambda result: in_graph(_ROW_MAJOR, result), fn(x))


def _describing(region: Region) -> Callable[..., Any]:
    count = len(region.imported.results)
    return lambda *arguments: [_Result(region.module, arguments, k) for k in range(count)]


def _leave_constants_to_torch(graph: Graph) -> None:
    """What does not depend on x runs first, as it is written: a mask's positions, say."""
    drop_assertions(graph)  # The region tests that its arguments' sizes agree.
    mask_positions.name_positions(graph)
    flow = Flow(graph, are_apart=True)
    varying = {node for node in graph.find_nodes(op="placeholder") if node.name == "l_x_"}
    constants = []
    for node in flow.needs:
        if flow.is_steady(node) and varying.isdisjoint(node.all_input_nodes):
            constants.append(node)
            node.meta.setdefault(LEFT, "it does not depend on x")
        else:
            varying.add(node)
    for node in dict.fromkeys([*constants, *flow.needs]):
        if node.op != "output":
            graph.output_node().prepend(node)


def _obstacle(parts: SplitGraph) -> str | None:
    """Why the graph is not torch's own nodes that do not depend on x, and then one region."""
    *before, last = parts.parts
    for part in parts.parts:
        if isinstance(part, Between) and (part is last or LEFT not in part.node.meta):
            return f"torch runs {name_of(part.node)} at {source_line(part.node)}: {part.reason}"
        for step in part.carved.steps if isinstance(part, Stretch) else ():
            if isinstance(step, Node) and not is_view(step):
                return f"idxc cannot take {describe(step)}: {obstacle(step) or 'torch runs it'}"
    if not isinstance(last, Stretch) or any(isinstance(part, Stretch) for part in before):
        return "a size in it depends on x"
    if any(node.args[:1] != (_ROW_MAJOR,) for node in last.outputs):
        return "it stores a tensor"
    is_whole = len(last.carved.steps) == len(last.carved.regions) == 1
    return None if is_whole else "torch runs a part of it"


def _backend(options: Options, graph: GraphModule, tries_harder: bool) -> Callable[..., Any]:
    if is_trying_any_size():
        raise CompileApart
    has_transform = any(name_of(node).endswith("crement_nesting") for node in graph.graph.nodes)
    parts = split(graph, options, is_transformed=not has_transform)
    if tries_harder and _obstacle(parts):
        _leave_constants_to_torch(graph.graph)
        parts = split(graph, options, is_transformed=not has_transform)
    if any(isinstance(part, Stretch) and part.carved.recording.writes for part in parts.parts):
        complaint = "jacobian: fn changes a tensor in place: let it work on a clone"
        return partial(fail, UnsupportedError, complaint)
    if reason := _obstacle(parts):
        return partial(fail, NotWholeError, reason)
    return GraphRewriter(partial(compile_stretch, options, call_of=_describing), None).build(parts)


@dataclass
class _Capturer:
    run: Callable[..., Any]
    failure: str | None = None


@lru_cache(maxsize=32)
def _capturer(kind: Hashable, options: Options, tries_harder: bool) -> _Capturer:
    """`fn` is an argument of what is traced, so a lambda that is made anew finds its old trace."""

    def backend(graph: GraphModule, inputs: Sequence[Any]) -> Callable[..., Any]:
        return _backend(options, graph, tries_harder)

    return _Capturer(torch.compile(with_own_code(_call), backend=backend, fullgraph=True))


def capture(fn: Callable[..., Any], x: Tensor, options: Options, tries_harder: bool) -> Any:
    """The module of `fn(x)`, its arguments from `x` on, and what nests results as `fn` does.

    If it `tries_harder`, torch may first run whatever does not depend on `x`.
    """
    kind: Any = getattr(fn, "__code__", fn if isinstance(fn, Hashable) else type(fn))
    capturer = _capturer(kind, options, tries_harder)
    if capturer.failure and not tries_harder:
        raise NotWholeError(capturer.failure)
    # Not the object that `fn` may also capture, and never permuted.
    stand_in = x.view(x.shape) if x.is_contiguous() else x.as_strided(x.shape, [0] * x.dim())
    try:
        returned = capturer.run(stand_in, fn)
    except IdxcError:
        raise
    except Exception as error:  # Dynamo's are of many types. Any other is the function's own.
        capturer.failure = str(error).strip().partition("\n")[0]
        if tries_harder and not isinstance(error, NotWholeError):
            fn(x)
        raise NotWholeError(capturer.failure) from None
    results = [leaf for leaf in tree_leaves(returned) if isinstance(leaf, _Result)]
    places = [k for k, a in enumerate(results[0].arguments if results else ()) if a is stand_in]
    if not places:
        raise NotWholeError("its result does not depend on x")
    whole, arguments, place = results[0].module, results[0].arguments, places[0]
    numbers = (*dict.fromkeys(result.number for result in results),)

    def with_x_first() -> Any:
        """And without the results that only test an index."""
        function = whole.function
        others = [argument for argument in function.args if argument.index != place]
        kept = [results_of(function)[k] for k in numbers]
        return restrict(function, [function.args[place], *others], kept)

    def nested(tensors: Sequence[Tensor]) -> Any:
        return tree_map_only(_Result, lambda r: tensors[numbers.index(r.number)], returned)

    how, module = ("first", place, numbers), whole
    if place or numbers != (*range(len(whole.interface.influences)),):
        module = whole.remember(how, partial(whole.derive, how, with_x_first))
    return module, (x, *arguments[:place], *arguments[place + 1 :]), nested
