"""Hands the rest of a graph to Inductor, with each region as an opaque op.

Importing this module imports Inductor, which takes seconds: do so only for a graph that needs it.
"""

from __future__ import annotations

import hashlib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from inspect import signature
from typing import Any

import torch
from torch import Tensor
from torch._dispatch.python import enable_python_dispatcher
from torch._guards import detect_fake_mode
from torch._inductor import compile_fx, config, list_mode_options
from torch._inductor.cudagraph_utils import log_cudagraph_skip_and_bump_counter
from torch._inductor.decomposition import select_decomp_table
from torch._inductor.virtualized import V
from torch.fx import GraphModule
from torch.utils._pytree import tree_leaves

from idxc.backend.carve import REGION, Carved
from idxc.backend.decompose import decompose
from idxc.backend.eager import Boxed
from idxc.backend.gpu_plans import (
    forgetting,
    freshly_written_indices,
    indices_on_gpu,
    tracking_versions,
)
from idxc.backend.regions import Region, build_together
from idxc.backend.roles import value_of
from idxc.frontend.importer import OpClass, supported_ops

_LIBRARY = torch.library.Library("idxc_regions", "FRAGMENT")
# The traced results of the regions of the graph that is being compiled, by the name of their op.
_traced_results: dict[str, list[Tensor]] = {}


class Inductor:
    """Does for one Dynamo graph what `compile_fx` does on either side of AOTAutograd."""

    def __init__(self, traced: GraphModule, argument_count: int, mode: str | None) -> None:
        self.patches = list_mode_options(mode) if mode else {}
        self.argument_count = argument_count
        self.output_count = compile_fx.get_num_model_outputs(traced)
        with config.patch(self.patches):
            create: Any = compile_fx.create_compiler_config_extra
            # Torch 2.11 wants its configuration here, and later versions the graph.
            self.extra = create(config if "config" in signature(create).parameters else traced)

    def skip_cuda_graphs(self, reason: str) -> None:
        """A forward and its backward share a graph's memory, so both are captured or neither is."""
        self.patches = {**self.patches, "triton.cudagraphs": False}
        self.extra.cudagraphs.value = False
        log_cudagraph_skip_and_bump_counter(f"skipping cudagraphs because {reason}")

    def prepare(self, module: GraphModule, inputs: Any) -> GraphModule:
        """Decompose and rewrite the whole graph as Inductor would, short of hiding its indexing."""
        kept = {
            op
            for op, kind in supported_ops().items()
            if kind in (OpClass.INDEXING, OpClass.BATCHED_GEMM)
        }
        with self._context(inputs):
            table = {op: rule for op, rule in select_decomp_table().items() if op not in kept}
            decompose(module, table)
            _decompose_subgraphs(module)
            devices = compile_fx.get_inputs_devices(tree_leaves(inputs), module)
            return compile_fx._recursive_joint_graph_passes(
                module, skip_invoke_subgraph=True, input_device=next(iter(devices))
            )

    def compile_forward(self, carved: Carved, inputs: Sequence[Any], is_inference: bool) -> Boxed:
        indices = indices_on_gpu(carved)
        with self._context(inputs), _with_region_ops(carved) as module:
            run = compile_fx.compile_fx_forward(
                module,
                inputs,
                num_orig_model_outputs=self.output_count,
                num_example_inputs=self.argument_count,
                compiler_config_extra=self.extra,
                is_inference=is_inference,
            )
        return tracking_versions(run, indices)

    def compile_backward(self, carved: Carved, inputs: Sequence[Any]) -> Boxed:
        with self._context(inputs), _with_region_ops(carved) as module:
            return compile_fx.compile_fx_backward(module, inputs, compiler_config_extra=self.extra)

    @contextmanager
    def _context(self, inputs: Any) -> Iterator[None]:
        mode = detect_fake_mode(inputs)
        with config.patch(self.patches), V.set_fake_mode(mode), enable_python_dispatcher():
            yield


def _decompose_subgraphs(module: GraphModule) -> None:
    """The bodies of `cond` and its like are wholly Inductor's."""
    for body in module.modules():
        if body is not module and isinstance(body, GraphModule):
            decompose(body, select_decomp_table())


@contextmanager
def _with_region_ops(carved: Carved) -> Iterator[GraphModule]:
    calls = carved.calls
    build_together(calls.values())
    rewritten = freshly_written_indices(carved)
    for node, region in calls.items():
        node.target = _register(region, rewritten[node])
        del node.meta[REGION]
        if len(region.outputs) == 1:
            node.meta["val"] = node.meta["val"][0]
            for result in list(node.users):
                result.replace_all_uses_with(node)
                carved.graph.erase_node(result)
    module = GraphModule(carved.source, carved.graph)
    try:
        # What was kept whole for idxc, but has been left to the rest.
        decompose(module, select_decomp_table())
        _decompose_subgraphs(module)
        yield module
    finally:
        _traced_results.clear()


def _register(region: Region, rewritten: tuple[int, ...]) -> Any:
    """An op named after all that it does, so that Inductor's cache can never confuse two."""
    results = [value_of(output) for output in region.outputs]
    kinds = ["Tensor" if isinstance(value_of(n), Tensor) else "SymInt" for n in region.inputs]
    layouts = [(result.shape, result.stride(), result.device) for result in results]
    compiled, adapter = region.compiled, region.imported.adapter
    target = compiled.target.name, compiled.target.architecture.name, compiled.target.atomics
    identity = compiled.text, target, adapter, kinds, layouts, rewritten
    name = "region_" + hashlib.sha256(repr(identity).encode()).hexdigest()[:20]
    _traced_results[name] = results
    if not hasattr(torch.ops.idxc_regions, name):
        parameters = ", ".join(f"{kind} a{number}" for number, kind in enumerate(kinds))
        returns = ", ".join(["Tensor"] * len(results))
        _LIBRARY.define(f"{name}({parameters}) -> ({returns})", tags=[torch.Tag.flexible_layout])
        call, is_single = forgetting(region.load(), rewritten), len(results) == 1

        def fake(*arguments: Any) -> Any:
            made = tuple(
                torch.empty_strided(t.shape, t.stride(), dtype=t.dtype, device=t.device)
                for t in _traced_results[name]
            )
            return made[0] if is_single else made

        real = (lambda *arguments: call(*arguments)[0]) if is_single else call
        _LIBRARY.impl(name, real, "CompositeExplicitAutograd")
        torch.library.register_fake(f"idxc_regions::{name}", fake, lib=_LIBRARY)
    return getattr(torch.ops.idxc_regions, name).default
