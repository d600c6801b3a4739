"""Has Inductor compile a stretch and its first derivative, with each region as an opaque op.

A higher derivative runs the stretch again under autograd, which Inductor's graphs know nothing of.
"""

from __future__ import annotations

import sys
from collections.abc import Callable, Sequence
from functools import partial
from importlib import import_module
from operator import getitem
from typing import Any

import torch
from torch import Tensor
from torch.autograd import Function
from torch.fx import Graph, GraphModule, Node

from idxc import torch_private as private
from idxc.api.inline import evaluate, record_call
from idxc.api.module import CompiledModule, lower_tensors
from idxc.autodiff.functions import restrict, results_of
from idxc.autodiff.links import positions_of
from idxc.backend.carve import Carved
from idxc.backend.regions import Region
from idxc.backend.roles import storage_owner, tensors_of, value_of
from idxc.backend.steps import Names, call_of, write_steps
from idxc.dialects.types import SizeType, is_tensor
from idxc.frontend.code import Code
from idxc.runtime.autograd import Positions
from idxc.torch_private import has_hidden_axis, is_transformed

# No plans exist yet at this point. They are no tensors, so each half finds its own in the cache.
_UP_TO_PLANS = ("require-sizes", "simplify", "split-gradient")


def is_on_gpu(region: Region) -> bool:
    return region.module.target_for(region.device).name != "cpu"


def wants_cuda_graphs(carved: Carved, mode: str | None) -> bool:
    """Inductor captures them, so it is then given even a stretch that has nothing to fuse."""
    if not mode and private.PATHS["inductor_config"] not in sys.modules:
        return False
    patches = private.mode_options(mode) if mode else {}
    has_card = any(t.is_cuda for node in carved.recording.results for t in tensors_of(node))
    is_asked = patches.get("triton.cudagraphs", private.inductor_config.triton.cudagraphs)
    return bool(is_asked) and (has_card or any(map(is_on_gpu, carved.regions)))


def compile_steps(
    carved: Carved, numbers: Sequence[Any], static: set[Node], mode: str | None
) -> tuple[Callable[..., Any], list[Node]]:
    """A function from the nodes that it gives, and then `numbers`, to the recording's results."""
    inputs = [*carved.recording.inputs, *carved.draws]
    rewritten, tracked = _indices_on_gpu(carved, inputs)

    def write(call_of: Callable[[Region], Callable[..., Any]]) -> Callable[..., Any]:
        code = Code()
        parameters = [f"a{number}" for number in range(len(inputs) + len(numbers))]
        names: Names = dict(zip(inputs, parameters, strict=False))
        for value, name in zip([*map(value_of, inputs), *numbers], parameters, strict=True):
            code.offer(value, f"{name}.item()" if isinstance(value, torch.SymFloat) else name)
        write_steps(code, carved, names, call_of)
        code.lines.append(f"return {code.build(tuple(carved.recording.results), _named(names))}")
        return code.define(", ".join(parameters))

    eager = write(call_of)
    traced = write(lambda region: partial(_call_traced, region, rewritten[region]))
    graph, fake_mode = Graph(), private.TracingContext.get().fake_mode
    arguments = tuple(graph.placeholder(f"a{n}") for n in range(len(inputs) + len(numbers)))
    results = graph.call_function(traced, arguments)
    pieces = range(len(carved.recording.results))
    graph.output(tuple(graph.call_function(getitem, (results, k)) for k in pieces))
    module = GraphModule({}, graph)
    private.mark_static_inputs(module, [node in static for node in (*inputs, *map(id, numbers))])
    with fake_mode:
        fakes = [_example(value) for value in (*map(value_of, inputs), *numbers)]
    # A donated buffer would forbid `retain_graph`, and this cache knows nothing of regions.
    settings = ("donated_buffer", "enable_autograd_cache", "enable_remote_autograd_cache")
    with (
        private.tracing(private.TracingContext(fake_mode)),
        private.autograd_config.patch(dict.fromkeys(settings, False)),
    ):
        patches = private.mode_options(mode) if mode else None
        compiled = private.compile_fx(module, fakes, config_patches=patches)
    flags = [getattr(fake, "requires_grad", False) for fake in fakes]
    return _differentiable(compiled, eager, flags, tracked), inputs


def _named(names: Names) -> Callable[[Any], str | None]:
    return lambda item: names[item] if isinstance(item, Node) else None


def _example(value: Any) -> Any:
    if isinstance(value, torch.SymFloat):  # Inductor takes a float as Dynamo does
        holder: Any = torch.empty((), dtype=torch.float64, device="cpu")
        holder.item_memo = value
        return holder
    if not isinstance(value, Tensor):
        return value
    fake = torch.empty_strided(value.shape, value.stride(), dtype=value.dtype, device=value.device)
    return fake.requires_grad_(value.requires_grad)


def _indices_on_gpu(
    carved: Carved, inputs: list[Node]
) -> tuple[dict[Region, list[int]], list[int]]:
    """Inductor refills buffers, and makes views, behind the versions that a GPU's plan cache reads.

    So it is told of each computed index where that is first read, and of the inputs that are indices.
    """
    rewritten: dict[Region, list[int]] = {}
    seen: set[Node] = set()
    for region in carved.regions:
        operands = enumerate(region.imported.tensors if is_on_gpu(region) else ())
        bases = {k: storage_owner(n) for k, n in operands if not value_of(n).is_floating_point()}
        rewritten[region] = [k for k, n in bases.items() if n not in seen and n not in inputs]
        seen.update(bases.values())
    return rewritten, [position for position, node in enumerate(inputs) if node in seen]


def _call_traced(region: Region, rewritten: list[int], *arguments: Any) -> tuple[Any, ...]:
    module = region.module
    if not module.needs_gradient(arguments):
        return record_call(module, arguments, rewritten)
    inputs = tuple(i for i in module.inputs if arguments[i].requires_grad)
    halves = module.remember(("halves", inputs), lambda: _halves(module, region.device, inputs))
    results: tuple[Any, ...] = _Halves.apply((module, inputs, rewritten, *halves), *arguments)
    return results


def _halves(
    module: CompiledModule, device: torch.device, inputs: Positions
) -> tuple[CompiledModule, CompiledModule, Positions]:
    forward, backward = lower_tensors(module.joint(inputs), module.target_for(device), _UP_TO_PLANS)
    tensors = restrict(forward, forward.args, [r for r in results_of(forward) if is_tensor(r)])
    first, second = (CompiledModule(half, **module.settings) for half in (tensors, backward))
    return first, second, positions_of(backward, "saved")


class _Halves(Function):
    """A region and its gradient as two ops, for AOTAutograd to trace."""

    @staticmethod
    def forward(ctx: Any, call: tuple[Any, ...], *arguments: Any) -> tuple[Any, ...]:
        module, ctx.inputs, rewritten, forward, ctx.backward, saved = call
        made = record_call(forward, arguments, rewritten)
        values, bound = (*arguments, *made), module.sizes_in(arguments)
        kinds = [argument.type for argument in ctx.backward.function.args]
        ctx.sizes = [evaluate(k.dim, bound) if isinstance(k, SizeType) else None for k in kinds]
        ctx.save_for_backward(
            *(values[k] for k, n in zip(saved, ctx.sizes, strict=False) if n is None)
        )
        ctx.outputs, ctx.count = module.interface.outputs_of(ctx.inputs), len(arguments)
        results = made[: len(module.interface.influences)]
        ctx.mark_non_differentiable(*(r for k, r in enumerate(results) if k not in ctx.outputs))
        return results

    @staticmethod
    def backward(ctx: Any, *cotangents: Tensor) -> tuple[Tensor | None, ...]:
        tensors = iter((*ctx.saved_tensors, *(cotangents[k] for k in ctx.outputs)))
        arguments = [next(tensors) if size is None else size for size in ctx.sizes]
        gradients = dict(zip(ctx.inputs, record_call(ctx.backward, arguments), strict=True))
        return None, *map(gradients.get, range(ctx.count))


def _differentiable(
    compiled: Callable[..., Any], eager: Callable[..., Any], flags: list[bool], tracked: list[int]
) -> Callable[..., Any]:
    def forward(ctx: Any, *arguments: Any) -> tuple[Any, ...]:
        with torch.enable_grad():
            made = compiled(*arguments)
        # The engine never reaches this node: `backward` calls it.
        ctx.node = next((result.grad_fn for result in made if result.requires_grad), None)
        results = tuple(result.detach() for result in made)
        ctx.mark_non_differentiable(
            *(r for r, m in zip(results, made, strict=True) if not m.requires_grad)
        )
        ctx.save_for_backward(*(a if isinstance(a, Tensor) else None for a in arguments))
        ctx.numbers = [None if isinstance(a, Tensor) else a for a in arguments]
        return results

    def backward(ctx: Any, *cotangents: Tensor) -> Any:
        cotangents = tuple(cotangent.to_dense() for cotangent in cotangents)
        is_higher = torch.is_grad_enabled()
        if not (is_higher or is_transformed() or any(map(has_hidden_axis, cotangents))):
            return ctx.node.apply(*cotangents)
        with torch.enable_grad(), private.without_autocast():
            # A view keeps each gradient to this stretch, where one input leads to another.
            pairs = zip(ctx.saved_tensors, ctx.numbers, flags, strict=True)
            arguments = [n if t is None else t.view_as(t) if flag else t for t, n, flag in pairs]
            live = [
                (r, g)
                for r, g in zip(eager(*arguments), cotangents, strict=True)
                if r.requires_grad
            ]
        results, seeds = zip(*live, strict=True)
        sources = [argument for argument, flag in zip(arguments, flags, strict=True) if flag]
        found = iter(
            torch.autograd.grad(results, sources, seeds, create_graph=is_higher, allow_unused=True)
        )
        return tuple(next(found) if flag else None for flag in flags)

    methods = {"forward": staticmethod(forward), "backward": staticmethod(backward)}
    apply = private.direct_apply(type("Inductor", (Function,), methods))
    is_recorded = torch.is_grad_enabled() and any(flags)

    def run(*arguments: Any) -> Any:
        wanted = [getattr(argument, "requires_grad", False) for argument in arguments]
        if is_transformed() or (
            torch.is_grad_enabled() and (wanted != flags or is_recorded != any(flags))
        ):
            return eager(*arguments)
        for position in tracked:
            import_module("idxc.runtime.gpu").track_version(arguments[position])
        return (
            apply(*arguments) if is_recorded and torch.is_grad_enabled() else compiled(*arguments)
        )

    return run
