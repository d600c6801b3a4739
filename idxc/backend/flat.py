"""One autograd node around the two compiled graphs, in place of AOTAutograd's layers of wrappers.

On small inputs those cost more than the kernels. This serves only graphs that need none of them:
no mutation, aliasing, tensor subclass, effect or random state.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch._C._dynamo.eval_frame import set_code_exec_strategy
from torch._dynamo.types import FrameAction, FrameExecStrategy
from torch._functorch._aot_autograd.schemas import (
    MutationType,
    OutputType,
    PlainTensorMeta,
    ViewAndMutationMeta,
)
from torch.fx import GraphModule

from idxc.backend.carve import Carved
from idxc.backend.eager import Boxed, run_eagerly
from idxc.backend.roles import STRIDE_BOUND, aten, is_view, packet_of, value_of
from idxc.backend.strides import is_row_major

_FRESH = (OutputType.non_alias, OutputType.unsafe_view_alias)
_NEED_TRACED_STRIDES = {*STRIDE_BOUND, aten.view_as_complex, aten.view_as_real}
# Where torch notes which sizes of a result are dynamic, for the next graph to compile with.
_DYNAMIC_AXES = "_dynamo_propagated_dynamic_indices"


def needs_no_wrappers(
    facts: ViewAndMutationMeta, graphs: Sequence[GraphModule], argument_count: int
) -> bool:
    from torch._dynamo import compiled_autograd, config

    subclasses = (*facts.subclass_inp_meta, *facts.subclass_fw_graph_out_meta)
    nodes = [node for graph in graphs for node in graph.graph.nodes]
    return not (
        len(graphs[0].graph.find_nodes(op="placeholder")) != argument_count
        or any(i.mutation_type is not MutationType.NOT_MUTATED for i in facts.input_info)
        or any(output.output_type not in _FRESH for output in facts.output_info)
        or any(not isinstance(kind, PlainTensorMeta) for kind in subclasses)
        or facts.num_intermediate_bases
        or facts.tokens
        or facts.num_backward_tokens
        or facts.grad_enabled_mutation is not None
        or facts.is_rng_op_functionalized
        or facts.num_graphsafe_rng_states
        or facts.indices_of_inputs_that_requires_grad_with_mutations_in_bw
        or getattr(facts, "num_tensors_saved_with_no_vc_check", None)
        or getattr(facts, "num_opaque_objects_saved_for_bw", None)
        or getattr(facts, "act_input_indices", None)
        or any(packet_of(node) in _NEED_TRACED_STRIDES for node in nodes)
        or any(node.target is aten.view.dtype for node in nodes)
        or any(n.op == "placeholder" and not _is_plain(value_of(n)) for n in nodes)
        or torch._guards.TracingContext.get().fakify_first_call
        or torch._C._are_functorch_transforms_active()
        or config.compiled_autograd
        or compiled_autograd.compiled_autograd_enabled
    )


def _is_plain(value: object) -> bool:
    return isinstance(value, Tensor | int | float | torch.SymInt | torch.SymFloat)


def _marking_dynamic_axes(
    facts: ViewAndMutationMeta, call: Callable[..., Any]
) -> Callable[..., Any]:
    dynamic = [(n, o.dynamic_dims) for n, o in enumerate(facts.output_info) if o.dynamic_dims]
    if not dynamic:
        return call

    def marking(*arguments: Any) -> Any:
        results = call(*arguments)
        for number, axes in dynamic:
            setattr(results[number], _DYNAMIC_AXES, set(axes))
        return results

    return marking


def flat_inference(facts: ViewAndMutationMeta, run: Boxed) -> Callable[..., Any]:
    # An input that needs a gradient, in a graph whose results need none.
    hides_history = torch.is_grad_enabled() and any(i.requires_grad for i in facts.input_info)

    def call(*arguments: Any) -> Any:
        return run([*arguments])

    return _marking_dynamic_axes(facts, torch.no_grad()(call) if hides_history else call)


def flat_training(
    facts: ViewAndMutationMeta,
    forward: GraphModule,
    backward: Carved,
    run_forward: Boxed,
) -> Callable[..., Any]:
    returned = forward.graph.output_node().args[0]
    assert isinstance(returned, Sequence)
    count, end = facts.num_outputs, len(returned) - (facts.num_symints_saved_for_bw or 0)
    tensors = [n for n, o in enumerate(facts.output_info) if issubclass(o.raw_type, Tensor)]
    constant = [n for n in tensors if not facts.output_info[n].requires_grad]
    with_tangents = [n for n in tensors if _has_tangent(facts.output_info[n])]
    # Autograd forbids changing a view that a Function returns, and a saved one would hold a cycle.
    views = [n for n, node in enumerate(returned[:end]) if node is not None and _made_view(node)]
    run_backward: Boxed | None = None
    was_deterministic = facts.deterministic is not False

    def run_node(context: Any, *arguments: Any) -> Any:
        values = run_forward([*arguments])
        if views:
            values = [value.detach() if n in views else value for n, value in enumerate(values)]
        context.save_for_backward(*values[count:end])
        context.sizes = values[end:]
        if constant:
            context.mark_non_differentiable(*[values[number] for number in constant])
            context._materialize_non_diff_grads = False
        return tuple(values[:count])

    def run_gradients(context: Any, *tangents: Any) -> Any:
        nonlocal run_backward
        if len(with_tangents) < count:
            tangents = tuple(tangents[number] for number in with_tangents)
        # Regions take any strides, so a tangent is never made contiguous.
        arguments = [*context.sizes, *context.saved_tensors]
        for tangent in tangents:
            arguments.append(tangent.to_dense() if tangent.is_sparse else tangent)
        context.maybe_clear_saved_tensors()
        _check_backward(was_deterministic)
        if run_backward is None:
            run_backward = run_eagerly(backward)
        if torch.is_grad_enabled():
            anchor = torch.empty(0, requires_grad=True)
            return _Undifferentiable.apply(run_backward, anchor, *arguments)
        return tuple(run_backward(arguments))

    # Dynamo is active where `backward()` is called inside a compiled function.
    never_traced = FrameExecStrategy(FrameAction.SKIP, FrameAction.SKIP)
    set_code_exec_strategy(run_gradients.__code__, never_traced)
    methods = {"forward": staticmethod(run_node), "backward": staticmethod(run_gradients)}
    function: Any = type("IdxcFunction", (torch.autograd.Function,), methods)
    # Both skip Python in torch that looks for features which this Function does not have.
    function._backward_cls.apply = run_gradients
    apply = super(torch.autograd.Function, function).apply
    return _marking_dynamic_axes(facts, _detaching_unused(facts, backward.source, apply))


def _has_tangent(output: Any) -> bool:
    return bool(getattr(output, "requires_grad_for_backward", output.requires_grad))


def _made_view(node: Any) -> bool:
    if not isinstance(node, torch.fx.Node) or not isinstance(value_of(node), Tensor):
        return False
    # A region returns a permuted result as a view.
    return is_view(node) or (node.op != "placeholder" and not is_row_major(value_of(node)))


def _detaching_unused(
    facts: ViewAndMutationMeta, backward: GraphModule, apply: Callable[..., Any]
) -> Callable[..., Any]:
    """An input that gets no gradient must not have its history run with zeros."""
    gradients = backward.graph.output_node().args[0]
    assert isinstance(gradients, Sequence)
    pairs = enumerate(zip(facts.input_info, gradients, strict=True))
    unused = {n for n, (i, g) in pairs if g is None and i.requires_grad and not i.is_leaf}
    if not unused:
        return apply
    return lambda *values: apply(*[v.detach() if n in unused else v for n, v in enumerate(values)])


def _check_backward(was_deterministic: bool) -> None:
    if torch._C._functorch.peek_interpreter_stack() is not None:
        raise RuntimeError(
            "a compiled backward function cannot run within vmap, grad or vjp: "
            "put the transform inside torch.compile"
        )
    if not was_deterministic and torch._C._get_deterministic_algorithms():
        raise RuntimeError(
            "This compiled backward function is being run with "
            "torch.use_deterministic_algorithms(True), but its forward function ran without"
        )


class _Undifferentiable(torch.autograd.Function):
    """Gradients made under `create_graph=True`, which fail only if they are differentiated."""

    @staticmethod
    def forward(context: Any, run: Boxed, anchor: Tensor, *arguments: Any) -> Any:
        return tuple(run([*arguments]))

    @staticmethod
    def backward(context: Any, *tangents: Any) -> Any:
        raise RuntimeError(
            "torch.compile does not currently support double backward: "
            "idxc.compile differentiates to any order"
        )
