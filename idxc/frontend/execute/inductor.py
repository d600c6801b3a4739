"""Has Inductor compile a stretch and its first derivative, with each region as an opaque op."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.autograd import Function
from torch.fx import GraphModule, Node

from idxc import torch_private as private
from idxc.autodiff.functions import restrict, results_of
from idxc.autodiff.links import positions_of
from idxc.dialects.types import SizeType, is_tensor
from idxc.frontend.execute.code import Code
from idxc.frontend.execute.inductor_autograd import differentiable, uses_of
from idxc.frontend.execute.steps import CallOf, Names, call_of, write_steps
from idxc.frontend.partition.carve import Carved
from idxc.frontend.partition.regions import Region
from idxc.frontend.partition.roles import storage_owner, value_of
from idxc.frontend.record.effects import apart_from_caller
from idxc.frontend.rules.symbols import SYMBOLIC
from idxc.frontend.split.nodes import calling
from idxc.frontend.split.stretches import Stretch
from idxc.jit.compiled import CompiledModule, lower_tensors
from idxc.jit.torch_op import evaluate, record_call
from idxc.pipeline import PLANNING_PASSES
from idxc.runtime import progress
from idxc.runtime.autograd import Positions

Patches = Mapping[str, Any]  # to Inductor's settings


def is_on_gpu(region: Region) -> bool:
    return region.module.target_for(region.device).architecture.is_gpu


def write_call(
    code: Code, stretch: Stretch, names: Names, owners: dict[Node, Node], patches: Patches
) -> None:
    """As `write_eager_steps`. `owners` has Dynamo's node for each of the recording's inputs."""
    carved, recording = stretch.carved, stretch.recording
    inputs = [*recording.inputs, *carved.draws]
    given = [v for v in private.tree_leaves(stretch.arguments) if isinstance(v, SYMBOLIC)]
    numbers = {value.node.expr: value for value in given if value.node.expr.is_Symbol}
    values = [*map(value_of, inputs), *numbers.values()]
    rewritten, tracked = _indices_on_gpu(carved, inputs)

    def write(call_of: CallOf) -> Callable[..., Any]:
        body, parameters = Code(), [f"a{number}" for number in range(len(values))]
        for value, name in zip(values, parameters, strict=True):
            body.offer(value, f"{name}.item()" if isinstance(value, torch.SymFloat) else name)
        write_steps(body, carved, made := dict(zip(inputs, parameters, strict=False)), call_of)
        body.lines.append(f"return {''.join(f'{made[node]}, ' for node in recording.results)}")
        return body.define(", ".join(parameters))

    traced = write(lambda region: partial(_call_traced, region, rewritten[region]))
    gives_gradient: list[bool] = []

    def observed(*arguments: Any) -> Any:
        results = traced(*arguments)
        gives_gradient[:] = [result.requires_grad for result in results]
        return results

    changed = {write.target for write in recording.writes}
    changed |= {node for node, owner in owners.items() if owner in stretch.changed_later}
    uses = uses_of(recording, inputs, changed)
    module = calling(observed, len(values), len(recording.results))
    static = [node in owners and private.is_static_input(owners[node]) for node in inputs]
    static = [flag and k not in uses.copied for k, flag in enumerate(static)]
    private.mark_static_inputs(module, static + [False] * len(numbers))
    grad_mode = partial(torch.set_grad_enabled, stretch.is_grad_enabled)
    with apart_from_caller(), private.without_autocast(), grad_mode():
        compiled, flags = _compile(module, values, patches, uses.copied)
        run = differentiable(compiled, write(call_of), flags, gives_gradient, uses, tracked)

    arguments = [names[n] + ".clone()" * (recording.is_tracked and n in changed) for n in inputs]
    as_tensor = "torch.tensor({}, dtype=torch.float64, device='cpu')"
    arguments += [("{}" if n.is_integer else as_tensor).format(code.expression(n)) for n in numbers]
    results = code.assign(f"{code.hold(run)}({', '.join(arguments)})")
    names.update({node: code.assign(f"{results}[{k}]") for k, node in enumerate(recording.results)})


@progress.stage("Inductor")
def _compile(
    module: GraphModule, values: list[Any], patches: Patches, copied: Positions
) -> tuple[Any, list[bool]]:
    """Also gives, for each argument, whether it was taken to require a gradient."""
    with (fake_mode := private.TracingContext.get().fake_mode):
        fakes = [*map(_example, values)]
        for k in copied:
            fakes[k] = torch.empty_like(fakes[k], requires_grad=fakes[k].requires_grad)
    # A donated buffer would forbid `retain_graph`, and this cache knows nothing of regions.
    off = "donated_buffer", "enable_autograd_cache", "enable_remote_autograd_cache"
    context, settings = private.TracingContext(fake_mode), dict.fromkeys(off, False)
    with private.tracing(context), private.autograd_config.patch(settings):
        compiled = private.compile_fx(module, fakes, config_patches={**patches})
    return compiled, [getattr(fake, "requires_grad", False) for fake in fakes]


def _example(value: Any) -> Any:
    if isinstance(value, torch.SymFloat):  # Inductor takes a float as Dynamo does
        holder: Any = torch.empty((), dtype=torch.float64, device="cpu")
        holder.item_memo = value
        return holder
    if not isinstance(value, Tensor):
        return value
    fake = torch.empty_strided(value.shape, value.stride(), dtype=value.dtype, device=value.device)
    return fake.requires_grad_(value.requires_grad)


def _indices_on_gpu(carved: Carved, inputs: list[Node]) -> tuple[dict[Region, Any], list[int]]:
    """Inductor refills buffers, and makes views, behind the versions that a GPU's plan cache reads.

    So that is told of each computed index where it is first read, and of the inputs that are some.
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
    # A plan is no tensor, so each half makes its own later, and finds it in the cache.
    joint, target = module.joint(inputs), module.target_for(device)
    forward, backward = lower_tensors(joint, target, skip=PLANNING_PASSES)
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
        ctx.save_for_backward(*(values[k] for n, k in enumerate(saved) if ctx.sizes[n] is None))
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
