"""Only this package uses torch's private names. Each has a test on the oldest and newest torch.

The names in `PATHS` are looked up on first use, since Dynamo and Inductor take seconds to import.
"""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache
from pkgutil import resolve_name
from typing import Any

import torch
from torch._ops import HigherOrderOperator, OpOverload, OpOverloadPacket
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import (
    tree_flatten,
    tree_leaves,
    tree_leaves_with_path,
    tree_map_only,
    tree_unflatten,
)

__all__ = [
    "FakeTensor",
    "FakeTensorMode",
    "HigherOrderOperator",
    "OpOverload",
    "OpOverloadPacket",
    "TorchDispatchMode",
    "tree_flatten",
    "tree_leaves",
    "tree_leaves_with_path",
    "tree_map_only",
    "tree_unflatten",
]

PATHS = {
    # What is at work on this thread
    "dispatch_mode_count": "torch._C:_len_torch_dispatch_stack",
    "top_dispatch_mode": "torch.utils._python_dispatch:_get_current_dispatch_mode",
    "without_top_mode": "torch.utils._python_dispatch:_pop_mode_temporarily",
    "without_modes": "torch.utils._python_dispatch:_disable_current_modes",
    "has_function_mode": "torch._C:_is_torch_function_mode_enabled",
    "without_overrides": "torch._C:DisableTorchFunction",
    "without_subclasses": "torch._C:DisableTorchFunctionSubclass",
    "has_autocast": "torch._C:_is_any_autocast_enabled",
    "without_autocast": "torch._C:_DisableAutocast",
    "is_deterministic": "torch._C:_get_deterministic_algorithms",
    "python_dispatcher": "torch._dispatch.python:enable_python_dispatcher",
    # Autograd
    "below_autograd": "torch._C:_AutoDispatchBelowAutograd",
    "backward_pass_id": "torch._C:_current_graph_task_id",
    "keeps_graph": "torch._C._autograd:_get_current_graph_task_keep_graph",
    "will_execute": "torch._C:_will_engine_execute_node",
    "uses_all_gradients": "torch.autograd:Variable._execution_engine.is_checkpoint_valid",
    "is_forward_mode_allowed": "torch._C:_is_fwd_grad_enabled",
    "allow_forward_mode": "torch.autograd.forward_ad:_set_fwd_grad_enabled",
    "hooks_of": "torch:Tensor._backward_hooks.__get__",
    "suspend_saved_hooks": "torch._C._autograd:_saved_tensors_hooks_set_tracing",
    # torch.func, and the older batching of `is_grads_batched`
    "without_transforms": "torch._functorch.pyfunctorch:temporarily_clear_interpreter_stack",
    "is_wrapper": "torch._C._functorch:is_functorch_wrapped_tensor",
    "unwrap_dead_wrappers": "torch._functorch.utils:unwrap_dead_wrappers",
    "has_hidden_axis": "torch._C._functorch:is_legacy_batchedtensor",
    "hide_axis": "torch:_add_batch_dim",
    "reveal_axis": "torch:_remove_batch_dim",
    # Memory and devices
    "empty_on_cpu": "torch._C._dynamo.guards:_empty_strided_cpu",
    "empty_on_gpu": "torch._C._dynamo.guards:_empty_strided_cuda",
    "reinterpret": "torch._C._dynamo.guards:_reinterpret_tensor",
    "copy_each": "torch:_foreach_copy_",
    "is_zero_tensor": "torch:Tensor._is_zerotensor",
    "is_view_tensor": "torch:Tensor._is_view",
    "is_flattenable": "torch.utils._python_dispatch:is_traceable_wrapper_subclass",
    "new_wrapper": "torch:Tensor._make_wrapper_subclass",
    "version_of": "torch:Tensor._version.__get__",
    "current_gpu": "torch._C:_cuda_getDevice",
    "raw_stream": "torch._C:_cuda_getCurrentRawStream",
    "is_capturing": "torch._C:_cuda_isCurrentStreamCapturing",
    "spin_gpu": "torch.cuda:_sleep",
    # The profiler
    "is_profiling": "torch._C._autograd:_profiler_enabled",
    "ProfilerEvent": "torch._C._profiler:_RecordFunctionFast",
    # Recording
    "read_path": "torch.utils._pytree:key_get",
    "ItemKey": "torch.utils._pytree:SequenceKey",
    "get_decompositions": "torch._decomp:get_decompositions",
    "ConstantSource": "torch._dynamo.source:ConstantSource",
    "PythonPrinter": "torch.utils._sympy.printers:PythonPrinter",
    "DataDependentOutput": "torch._subclasses.fake_tensor:DataDependentOutputException",
    "DynamicOutputShape": "torch._subclasses.fake_tensor:DynamicOutputShapeException",
    "UnsupportedOperator": "torch._subclasses.fake_tensor:UnsupportedOperatorException",
    # Dynamo and Inductor
    "log_for_trace": "torch._logging:trace_structured",
    "disable_dynamo": "torch:_disable_dynamo",
    "compile_lock": "torch._dynamo.convert_frame:compile_lock",
    "dynamo_config": "torch._dynamo:config",
    "graph_break_reasons": "torch._dynamo.utils:graph_break_reasons",
    "TracingContext": "torch._guards:TracingContext",
    "tracing": "torch._guards:tracing",
    "RestartAnalysis": "torch._dynamo.exc:RestartAnalysis",
    "autograd_config": "torch._functorch.config",
    "inductor_config": "torch._inductor.config",
    "mode_options": "torch._inductor:list_mode_options",
    "inductor_options": "torch._inductor:list_options",
    "InductorWrapper": "torch:_TorchCompileInductorWrapper",
    "compile_fx": "torch._inductor.compile_fx:compile_fx",
}


def __getattr__(name: str) -> Any:
    if name not in PATHS:
        raise AttributeError(name)
    return globals().setdefault(name, resolve_name(PATHS[name]))


# Where the functions live that only compute on tensors, idxc's own ops among them.
OPERATOR_MODULES = {"torch", "torch.functional", "torch._refs", "torch._ops.aten"}
OPERATOR_MODULES |= {"torch._ops.idxc", "torch._C._nn", "torch._C._linalg", "torch._C._special"}
# Where the functions live that Dynamo's graphs call to work on autograd's graph, or on other ranks.
STATEFUL_MODULES = "torch._functorch", "torch._C._functorch", "torch.autograd", "torch.distributed"
# The method of a backward's `ctx` that drops its saved tensors, unless the graph is retained.
RELEASE_SAVED = "maybe_clear_saved_tensors"
has_transforms = torch._C._are_functorch_transforms_active
_forward_ad = torch.autograd.forward_ad
_DYNAMIC_AXES = f"_dynamo_{'weak' if torch.__version__ < '2.13' else 'propagated'}_dynamic_indices"


def is_transformed() -> bool:
    """Whether `torch.func` or forward mode is at work."""
    return has_transforms() or _forward_ad._current_level >= 0


def is_traced() -> bool:
    """Whether tensors are fake, or ops are being written to a graph."""
    keys = torch._C._TorchDispatchModeKey
    return any(torch._C._get_dispatch_mode(key) is not None for key in (keys.FAKE, keys.PROXY))


def has_own_dispatch(tensor: torch.Tensor) -> bool:
    """Whether Python decides what ops do to the tensor, so that its memory means nothing."""
    return torch._C._dispatch_keys(tensor).has(torch._C.DispatchKey.Python)


@contextmanager
def restoring_transforms() -> Iterator[None]:
    """Ends the transforms that a graph began, should it fail part of the way through."""
    functorch = torch._C._functorch
    hooks: Any = torch._C._autograd
    depth, level = functorch.get_dynamic_layer_stack_depth(), _forward_ad._current_level
    allowed_hooks = hooks._saved_tensors_hooks_is_enabled()
    try:
        with _forward_ad._set_fwd_grad_enabled(True):
            yield
    finally:
        while functorch.get_dynamic_layer_stack_depth() > depth:
            kind = functorch.peek_interpreter_stack().key().name.lower().removesuffix("tionalize")
            getattr(functorch, f"_{kind}_decrement_nesting")()
        if _forward_ad._current_level > level:
            _forward_ad.exit_dual_level()
        if allowed_hooks:
            hooks._saved_tensors_hooks_enable()


def has_dual_level() -> bool:
    """Whether any tensor may have a tangent."""
    return bool(_forward_ad._current_level >= 0)


def has_sparse_backward(node: Any) -> bool:
    """Of one of autograd's nodes, such as an embedding's."""
    return bool(getattr(node, "_saved_sparse", False) or getattr(node, "_saved_sparse_grad", False))


def saved_by(node: Any) -> list[torch.Tensor]:
    """What a node of autograd's graph holds, as it lies: with no check of versions."""
    kind: Any = type(node)
    try:
        slots = tree_leaves([getattr(node, name) for name in _saved_slots(kind)])
    except RuntimeError:  # a backward pass has freed them
        return []
    return [slot.data for slot in slots if isinstance(slot.data, torch.Tensor)]


@cache
def _saved_slots(kind: type) -> list[str]:
    return [name for name in dir(kind) if name.startswith("_raw_saved_")]


def donate_nothing(node: Any) -> None:
    """Says so to a node that AOTAutograd made with `donated_buffer` off. It would otherwise read
    that setting again, and refuse `retain_graph` after any backward pass without it.
    """
    if (metadata := getattr(getattr(node, "_forward_cls", None), "metadata", None)) is not None:
        metadata.bw_donated_idxs = []


def is_shared(tensor: torch.Tensor) -> bool:
    """Whether another tensor has the same storage. Python's object for that storage counts once."""
    return torch._C._storage_Use_Count(tensor.untyped_storage()._cdata) > 2


def cuda_graph_trees() -> Any:
    """Inductor's module for CUDA graphs, or None if nothing has imported it."""
    return sys.modules.get("torch._inductor.cudagraph_trees")


def schema_of(op: OpOverload) -> Any:
    return op._schema


def is_composite(op: OpOverload) -> bool:
    return op._can_decompose()


def first_symbol(number: Any) -> Any:
    """A symbolic number's expression as it was made, before torch learnt what it equals."""
    return number.node._expr


def rename_size(shape_env: Any, symbol: Any, equal: Any) -> None:
    """Torch does that by itself only where `equal` does not depend on data."""
    shape_env._set_replacement(symbol, equal, "idxc")


def evaluator_of(shape_env: Any) -> Any:
    """What decides a question about sizes, or raises if it is about data."""
    return shape_env._evaluate_expr


@contextmanager
def evaluating_with(shape_env: Any, evaluate: Any) -> Iterator[None]:
    shape_env._evaluate_expr = evaluate
    try:
        yield
    finally:
        del shape_env._evaluate_expr


@contextmanager
def compiling() -> Iterator[None]:
    """Makes `torch.compiler.is_compiling()` true, under which libraries skip their checks."""
    was_compiling, torch.compiler._is_compiling_flag = torch.compiler._is_compiling_flag, True
    try:
        yield
    finally:
        torch.compiler._is_compiling_flag = was_compiling


def live_graph(script: Any) -> Any:
    """A TorchScript method's graph, with its calls inlined and no branch that is never taken."""
    graph = script.inlined_graph
    torch._C._jit_pass_constant_propagation_immutable_types(graph)  # type: ignore[attr-defined]
    return graph


def has_hooks(module: torch.nn.Module) -> bool:
    forward = module._forward_hooks or module._forward_pre_hooks
    return bool(forward or module._backward_hooks or module._backward_pre_hooks)


def members_of(module: torch.nn.Module) -> tuple[dict[str, Any], ...]:
    """The very dicts of its parameters, buffers and children."""
    return module._parameters, module._buffers, module._modules


class ModuleProxy(torch.nn.Module):
    """Has another module's very members, and leaves it to that one to move, save and load them."""

    def __init__(self, model: torch.nn.Module) -> None:
        torch.nn.Module.__init__(self)  # and not that of a class that it only passes for
        names = "_parameters _buffers _non_persistent_buffers_set _modules _state_dict_hooks"
        names += " _state_dict_pre_hooks _load_state_dict_pre_hooks _load_state_dict_post_hooks"
        vars(self).update({name: vars(model)[name] for name in names.split()}, _idxc_model=model)

    def _apply(self, *args: Any, **kwargs: Any) -> Any:
        vars(self)["_idxc_model"]._apply(*args, **kwargs)
        return self

    def state_dict(self, *args: Any, **kwargs: Any) -> Any:
        return vars(self)["_idxc_model"].state_dict(*args, **kwargs)

    def _load_from_state_dict(self, *args: Any, **kwargs: Any) -> None:
        vars(self)["_idxc_model"]._load_from_state_dict(*args, **kwargs)


def original_of(compiled: Any) -> Any:
    """What was given to `torch.compile`, or else the argument."""
    return getattr(compiled, "_orig_mod", getattr(compiled, "_torchdynamo_orig_callable", compiled))


def hide_from_dynamo(*functions: Callable[..., Any]) -> None:
    """Dynamo is active where a compiled function calls `backward()` or breaks its graph. It then
    traces neither these functions nor what they call.
    """
    frames = torch._C._dynamo.eval_frame
    skip = frames._FrameExecStrategy(frames._FrameAction.SKIP, frames._FrameAction.SKIP)
    for function in functions:
        frames.set_code_exec_strategy(function.__code__, skip)


def direct_apply(function: Any) -> Callable[..., Any]:
    """`function.apply`, less the Python in torch that serves `torch.func` and `setup_context`."""
    hide_from_dynamo(function.backward)
    function._backward_cls.apply = function.backward
    apply: Callable[..., Any] = super(torch.autograd.Function, function).apply
    return apply


def is_static_input(placeholder: torch.fx.Node) -> bool:
    """Whether Dynamo expects the tensor to stay at one address, as a parameter does."""
    return bool(placeholder.meta.get("tensor_dict", {}).get("_dynamo_static_input_type"))


def mark_static_inputs(module: torch.fx.GraphModule, static: list[bool]) -> None:
    """A CUDA graph reads these inputs where they lie, and copies the others on each replay."""
    module.meta["dynamo_compile_id"] = None
    vars(module)["_param_name_to_source"] = {}
    for node, flag in zip(module.graph.find_nodes(op="placeholder"), static, strict=True):
        vars(node)["_dynamo_source"] = None
        node.meta["tensor_dict"] = {"_dynamo_static_input_type": flag and "guarded"}


def mark_dynamic_axes(tensor: torch.Tensor, axes: set[int]) -> None:
    """The next graph that takes this tensor is then compiled for any size along them."""
    vars(tensor)[_DYNAMIC_AXES] = set(axes)


def own_parameters(module: torch.nn.Module) -> dict[str, Any]:
    """The module's own table of them, which one that is still being made may lack."""
    parameters: dict[str, Any] = vars(module).get("_parameters", {})
    return parameters


def coo_arrays(matrix: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """Its indices and values as they lie, coalesced or not."""
    return matrix._indices(), matrix._values()
