"""Finds the one idx function that a torch function comes to, where it comes to only one."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from functools import lru_cache, partial
from typing import Any

import torch
from torch import Tensor
from torch.fx import GraphModule

from idxc import torch_private as private
from idxc.api.function import with_own_code
from idxc.autodiff.functions import restrict, results_of
from idxc.errors import IdxcError, UnsupportedError
from idxc.frontend.dynamo.backend import GraphRewriter, compile_stretch, fail
from idxc.frontend.options import Options
from idxc.frontend.partition.regions import Region
from idxc.frontend.split.stretches import Stretch, split
from idxc.jit.compiled import CompiledModule
from idxc.runtime.autograd import IN_GRAPH, in_graph
from idxc.torch_private import tree_leaves, tree_map_only
from idxc.torch_private.dynamo import CompileApart, is_trying_any_size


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


def _backend(options: Options, graph: GraphModule, inputs: Sequence[Any]) -> Callable[..., Any]:
    if is_trying_any_size():
        raise CompileApart
    parts = split(graph, options, is_transformed=True)
    stretches = [part for part in parts.parts if isinstance(part, Stretch)]
    if any(stretch.carved.recording.writes for stretch in stretches):
        complaint = "jacobian: fn changes a tensor in place: let it work on a clone"
        return partial(fail, UnsupportedError, complaint)
    if len(parts.parts) == len(stretches) == 1:
        carved, outputs = stretches[0].carved, stretches[0].outputs
        # Any other output would be stored by a side effect.
        has_only_results = all(node.args[:1] == (_ROW_MAJOR,) for node in outputs)
        if has_only_results and len(carved.steps) == len(carved.regions) == 1:
            compile = partial(compile_stretch, options, call_of=_describing)
            return GraphRewriter(compile, None).build(parts)
    return partial(fail, private.DynamoError, "torch runs a part of it")


@lru_cache(maxsize=32)
def _capturer(kind: Hashable, options: Options) -> list[Callable[..., Any]]:
    """`fn` is an argument of what is traced, so a lambda that is made anew finds its old trace."""

    def backend(graph: GraphModule, inputs: Sequence[Any]) -> Callable[..., Any]:
        return _backend(options, graph, inputs)

    return [torch.compile(with_own_code(_call), backend=backend, fullgraph=True)]


def capture(fn: Callable[..., Any], x: Tensor, options: Options) -> Any:
    """The module of `fn(x)`, its arguments from `x` on, and what nests results as `fn` does."""
    kind: Any = getattr(fn, "__code__", fn if isinstance(fn, Hashable) else type(fn))
    capturers = _capturer(kind, options)
    # Not the object that `fn` may also capture, and never permuted.
    stand_in = x.view(x.shape) if x.is_contiguous() else x.as_strided(x.shape, [0] * x.dim())
    try:
        returned = capturers[0](stand_in, fn) if capturers else None
    except IdxcError:
        raise
    except Exception:  # Dynamo's are of many types. Any other is raised again by the slower way.
        capturers.clear()
        return None
    results = [leaf for leaf in tree_leaves(returned) if isinstance(leaf, _Result)]
    places = [k for k, a in enumerate(results[0].arguments if results else ()) if a is stand_in]
    if not places:
        return None
    module, arguments, place = results[0].module, results[0].arguments, places[0]

    def with_x_first(function: Any) -> Any:
        others = [argument for argument in function.args if argument.index != place]
        return restrict(function, [function.args[place], *others], results_of(function))

    if place:
        module = module.remember(("first", place), partial(module.derive, with_x_first))
    arguments = (x, *arguments[:place], *arguments[place + 1 :])
    return module, arguments, lambda rs: tree_map_only(_Result, lambda r: rs[r.number], returned)
