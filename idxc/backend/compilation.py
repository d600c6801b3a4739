"""From Dynamo's graph to a callable: trace with AOTAutograd, partition, carve, and run."""

from __future__ import annotations

import copy
import sys
from collections.abc import Callable, Mapping, Sequence
from functools import cached_property, partial
from typing import TYPE_CHECKING, Any, NoReturn

from torch import Tensor
from torch._dynamo import disable
from torch._dynamo.utils import counters, flatten_graph_inputs
from torch._functorch import config as functorch_config
from torch._functorch.aot_autograd import aot_module_simplified
from torch._guards import TracingContext
from torch._subclasses.fake_tensor import unset_fake_temporarily
from torch.fx import GraphModule, Node

from idxc.backend import flat
from idxc.backend.carve import Carved, carve
from idxc.backend.eager import Boxed, boxed, run_eagerly
from idxc.backend.false_uses import remove_false_uses
from idxc.backend.in_place import leave_small_updates
from idxc.backend.layouts import gradient_layouts
from idxc.backend.options import Options
from idxc.backend.ownership import choose_ownership
from idxc.backend.partition import partition
from idxc.backend.regions import debug_level
from idxc.backend.roles import tensors_of
from idxc.errors import IdxcError, UnsupportedError
from idxc.frontend.importer import source_line

if TYPE_CHECKING:
    from idxc.backend.inductor import Inductor


def compile_graph(
    graph: GraphModule,
    example_inputs: Sequence[Any],
    options: Mapping[str, Any] | None = None,
    mode: str | None = None,
) -> Callable[..., Any]:
    """The entry point that Dynamo calls. `mode` is one of Inductor's, and applies to the rest."""
    if any(isinstance(value, list | tuple | dict) for value in example_inputs):
        again = partial(compile_graph, options=options, mode=mode)
        flattened: Callable[..., Any] = flatten_graph_inputs(graph, example_inputs, again)
        return flattened
    try:
        return Compilation(graph, Options.parse(options or {}), mode).run(example_inputs)
    except IdxcError as error:
        # Raised now, Dynamo would wrap it in an error of its own, or suppress it.
        return partial(_raise, type(error), str(error))


def _raise(kind: type[IdxcError], message: str, *arguments: object) -> NoReturn:
    raise kind(message)


def _is_for_gpu(carved: Carved) -> bool:
    return any(region.compiled.target.name != "cpu" for region in carved.calls.values()) or any(
        tensor.is_cuda for node in carved.source.graph.nodes for tensor in tensors_of(node)
    )


class Compilation:
    """The callbacks that AOTAutograd makes for one of Dynamo's graphs, and what they share."""

    joint_backward: GraphModule  # as the partitioner left it
    backward: Carved
    facts: Any  # what AOTAutograd knows of the graph's inputs and outputs

    def __init__(self, traced: GraphModule, options: Options, mode: str | None = None) -> None:
        self.traced, self.options, self.mode = traced, options, mode
        self.flat: Callable[..., Any] | None = None
        self.argument_count = 0

    def run(self, example_inputs: Sequence[Any]) -> Callable[..., Any]:
        self.argument_count = len(example_inputs)
        # DDP's graph splitter reads this to learn that the backend uses AOTAutograd.
        counters["aot_autograd"]["total"] += 1
        # AOTAutograd's cache cannot tell one compiler from another, so it is never ours to use.
        with functorch_config.patch(
            enable_autograd_cache=False,
            enable_remote_autograd_cache=False,
            unlift_effect_tokens=True,
        ):
            wrapped = aot_module_simplified(
                self.traced,
                example_inputs,
                fw_compiler=self.compile_forward,
                bw_compiler=disable(self.compile_backward),
                inference_compiler=self.compile_inference,
                partition_fn=self.partition,
                keep_inference_input_mutations=True,
            )
        return self.flat or wrapped

    def partition(
        self, joint: GraphModule, inputs: Any, **settings: Any
    ) -> tuple[GraphModule, GraphModule]:
        joint = self._prepare(joint, inputs)
        # Torch's search for common subexpressions imports Inductor. Regions make their own.
        with functorch_config.patch(cse=functorch_config.cse and "inductor" in vars(self)):
            forward, self.joint_backward = partition(joint, inputs, **settings)
        return forward, self.joint_backward

    def compile_inference(self, gm: GraphModule, example_inputs: Sequence[Any]) -> Boxed:
        forward = self._carve("forward", self._prepare(gm, example_inputs), {})
        return self.build(forward, None, example_inputs)

    def compile_forward(self, gm: GraphModule, example_inputs: Sequence[Any]) -> Boxed:
        forward = self._carve("forward", gm, {})
        # Now, so that `strict` fails early. On a copy, as compiled autograd traces the original.
        with unset_fake_temporarily():
            source = copy.deepcopy(self.joint_backward)
        self.backward = self._carve("backward", source, gradient_layouts(gm, source))
        return self.build(forward, self.backward, example_inputs)

    def build(self, forward: Carved, backward: Carved | None, inputs: Sequence[Any]) -> Boxed:
        facts = self.facts = TracingContext.get().fw_metadata
        assert facts is not None
        uses = {self.uses_inductor(carved) for carved in (forward, backward) if carved is not None}
        if len(uses) > 1 and self._wants_cuda_graphs:
            self.inductor.skip_cuda_graphs("one of the forward and backward graphs runs eagerly")
        if self.uses_inductor(forward):
            return self.inductor.compile_forward(forward, inputs, is_inference=backward is None)
        run = run_eagerly(forward)
        graphs = [carved.source for carved in (forward, backward) if carved is not None]
        if flat.needs_no_wrappers(facts, graphs, self.argument_count):
            if backward is None:
                self.flat = flat.flat_inference(facts, run)
            elif not self.uses_inductor(backward):
                self.flat = flat.flat_training(facts, forward.source, backward, run)
        return run

    def compile_backward(self, module: GraphModule, inputs: Sequence[Any]) -> Boxed:
        if self.uses_inductor(self.backward):
            # Under DDP, several graphs share one context.
            TracingContext.get().fw_metadata = self.facts
            run = self.inductor.compile_backward(self.backward, inputs)
        else:
            run = run_eagerly(self.backward)
            # Only Inductor writes over saved tensors, which would forbid `retain_graph`.
            self.facts.bw_donated_idxs = []
        return boxed(disable(run))

    def uses_inductor(self, carved: Carved) -> bool:
        has_use = carved.leaves_work or (self._wants_cuda_graphs and _is_for_gpu(carved))
        return has_use and self._may_use_inductor(carved.source)

    @cached_property
    def _wants_cuda_graphs(self) -> bool:
        """Inductor captures them, so it is then given even a graph that has nothing to fuse."""
        if not self.mode and "torch._inductor.config" not in sys.modules:
            return False
        from torch._inductor import config, list_mode_options

        patches = list_mode_options(self.mode) if self.mode else {}
        return bool(patches.get("triton.cudagraphs", config.triton.cudagraphs))

    @cached_property
    def inductor(self) -> Inductor:
        from idxc.backend.inductor import Inductor

        return Inductor(self.traced, self.argument_count, self.mode)

    def _may_use_inductor(self, module: GraphModule) -> bool:
        return self.options.rest == "inductor" and not any(
            tensor.is_sparse for node in module.graph.nodes for tensor in tensors_of(node)
        )

    def _prepare(self, module: GraphModule, inputs: Any) -> GraphModule:
        graph = module.graph
        remove_false_uses(graph)
        graph.eliminate_dead_code()
        if not self.options.strict:
            leave_small_updates(graph)
        if self._may_use_inductor(module) and choose_ownership(graph).leaves_work(graph):
            module = self.inductor.prepare(module, inputs)
        module.recompile()
        return module

    def _carve(self, direction: str, module: GraphModule, layouts: dict[Node, Tensor]) -> Carved:
        carved = carve(module, self.options, layouts)
        if debug_level() > 1:
            code = carved.graph.python_code("self", verbose=True).src
            print(f"# ----- idxc: {direction} graph{code}", file=sys.stderr, flush=True)
        if self.options.strict and carved.left:
            self.reject(direction, carved)
        return carved

    def reject(self, direction: str, carved: Carved) -> None:
        lines = [
            f"  {node.target}{f' at {line}' if (line := source_line(node)) else ''}: {reason}"
            for node, reason in carved.left.items()
        ]
        heading = f"strict is set, and the {direction} graph leaves these ops to torch:"
        raise UnsupportedError("\n".join([heading, *lines]))
