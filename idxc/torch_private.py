"""Every private name of torch's that idxc uses. Each has a test on the oldest and newest torch.

The names in `PATHS` are looked up on first use, since Dynamo and Inductor take seconds to import.
"""

from __future__ import annotations

import logging
import operator
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext, suppress
from contextvars import ContextVar
from functools import cache
from pkgutil import resolve_name
from types import BuiltinMethodType, CodeType, FunctionType
from typing import Any, NoReturn

import torch
from torch._ops import HigherOrderOperator, OpOverload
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
    "has_autocast": "torch._C:_is_any_autocast_enabled",
    "without_autocast": "torch._C:_DisableAutocast",
    "is_deterministic": "torch._C:_get_deterministic_algorithms",
    "python_dispatcher": "torch._dispatch.python:enable_python_dispatcher",
    # Autograd
    "below_autograd": "torch._C:_AutoDispatchBelowAutograd",
    "backward_pass_id": "torch._C:_current_graph_task_id",
    "will_execute": "torch._C:_will_engine_execute_node",
    "uses_all_gradients": "torch.autograd:Variable._execution_engine.is_checkpoint_valid",
    "is_forward_mode_allowed": "torch._C:_is_fwd_grad_enabled",
    "allow_forward_mode": "torch.autograd.forward_ad:_set_fwd_grad_enabled",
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
    "is_zero_tensor": "torch:Tensor._is_zerotensor",
    "is_view_tensor": "torch:Tensor._is_view",
    "is_flattenable": "torch.utils._python_dispatch:is_traceable_wrapper_subclass",
    "version_of": "torch:Tensor._version.__get__",
    "current_gpu": "torch._C:_cuda_getDevice",
    "raw_stream": "torch._C:_cuda_getCurrentRawStream",
    "is_capturing": "torch._C:_cuda_isCurrentStreamCapturing",
    # The profiler
    "is_profiling": "torch._C._autograd:_profiler_enabled",
    "ProfilerEvent": "torch._C._profiler:_RecordFunctionFast",
    # Recording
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
    "DynamoError": "torch._dynamo.exc:TorchDynamoException",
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


# Where the functions live that Dynamo's graphs call to work on autograd's graph, or on other ranks.
STATEFUL_MODULES = "torch._functorch", "torch._C._functorch", "torch.autograd", "torch.distributed"
# The method of a backward's `ctx` that drops its saved tensors, unless the graph is retained.
RELEASE_SAVED = "maybe_clear_saved_tensors"
_has_transforms = torch._C._are_functorch_transforms_active
_forward_ad = torch.autograd.forward_ad
_DYNAMIC_AXES = f"_dynamo_{'weak' if torch.__version__ < '2.13' else 'propagated'}_dynamic_indices"


def is_transformed() -> bool:
    """Whether `torch.func` or forward mode is at work."""
    return _has_transforms() or _forward_ad._current_level >= 0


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


def members_of(module: torch.nn.Module) -> tuple[dict[str, Any], ...]:
    """The very dicts of its parameters, buffers and children."""
    return module._parameters, module._buffers, module._modules


class ModuleProxy(torch.nn.Module):
    """Has another module's very members, and leaves it to that one to move, save and load them."""

    def __init__(self, model: torch.nn.Module) -> None:
        super().__init__()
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


@contextmanager
def symbolic_script_calls() -> Iterator[None]:
    """TorchScript would fix a symbolic size at its value, so such a call runs the Python source."""
    kind: Any = torch.jit.ScriptFunction

    def call(function: Any, *args: Any, **kwargs: Any) -> Any:
        source = getattr(function, "_torchdynamo_inline", None)
        if source and any(isinstance(v, torch.SymInt) for v in tree_leaves((args, kwargs))):
            return source(*args, **kwargs)
        return original(function, *args, **kwargs)

    original, kind.__call__ = kind.__call__, call
    try:
        yield
    finally:
        kind.__call__ = original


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


def around_calls(backend: Any, wrap: Callable[[Callable[..., Any], dict[str, Any]], Any]) -> None:
    """From now on, `torch.compile` with this backend gives `wrap(function, keywords)`.

    Dynamo calls a backend only for graphs, and has no hook that holds for what runs between them.
    """
    from torch._dynamo.eval_frame import OptimizeContext

    def decorate(context: Any, function: Any) -> Any:
        compiled, given = original(context, function), context.callback
        while not hasattr(given, "compiler_fn") and hasattr(given, "_torchdynamo_orig_backend"):
            given = given._torchdynamo_orig_backend
        is_ours = getattr(given, "compiler_fn", None) is backend and isinstance(
            compiled, FunctionType
        )
        return wrap(compiled, given.kwargs) if is_ours else compiled

    original, OptimizeContext.__call__ = OptimizeContext.__call__, decorate  # type: ignore[assignment, method-assign]


def _is_ours(backend: Any) -> bool:
    """Whether it is one of idxc's, in any of Dynamo's wrappers."""
    while backend is not None and not getattr(backend, "__module__", "").startswith("idxc."):
        inner = getattr(backend, "_torchdynamo_orig_backend", None)
        backend = getattr(backend, "compiler_fn", None) if inner is None else inner
    return backend is not None


def _as_dynamos_own(function: Any) -> Any:
    """To honour `disable(recursive=False)`, Dynamo looks past the frames that name this file."""
    name = f"{__file__} (for torch/_dynamo/convert_frame.py)"
    function.__code__ = function.__code__.replace(co_filename=name)
    return function


class BreakAtMasks(Exception):
    """A backend raises it to have the frame traced again, with Dynamo's own settings."""


_trying_masks = ContextVar("trying_masks", default=False)
_is_second_try = ContextVar("is_second_try", default=False)
is_trying_masks = _trying_masks.get


@contextmanager
def _setting(variable: ContextVar[bool], value: bool) -> Iterator[None]:
    token = variable.set(value)
    try:
        yield
    finally:
        variable.reset(token)


@cache
def try_masks_in_graphs() -> None:
    """From now on, idxc's backends first get each frame with its boolean masks in the graph."""
    from torch._dynamo import config
    from torch._dynamo.convert_frame import ConvertFrame

    @_as_dynamos_own
    def convert(converter: Any, *args: Any, **kwargs: Any) -> Any:
        if not _is_ours(converter) or is_transformed():
            return original(converter, *args, **kwargs)
        try:
            with (
                _setting(_trying_masks, not config.capture_dynamic_output_shape_ops),
                config.patch(capture_dynamic_output_shape_ops=True, suppress_errors=False),
            ):
                return original(converter, *args, **kwargs)
        except Exception as error:  # One that idxc did not cause is raised again below.
            logging.getLogger("idxc").debug("tracing again, as Dynamo would: %s", error)
        with _setting(_is_second_try, True):
            return original(converter, *args, **kwargs)

    original, ConvertFrame.__call__ = ConvertFrame.__call__, convert  # type: ignore[method-assign]


@cache
def ignore_others_skips() -> None:
    """From now on, a frame that another backend gives up on is still compiled by idxc.

    Dynamo marks the code object, which all backends share. A call of idxc's lifts those marks, and
    the other backend's next call puts them back without tracing again.
    """
    from torch._dynamo.convert_frame import ConvertFrame, input_codes
    from torch._dynamo.eval_frame import OptimizeContext
    from torch._dynamo.utils import ExactWeakKeyDictionary

    frames = torch._C._dynamo.eval_frame
    actions = frames._FrameAction
    no_mark = frames._FrameExecStrategy(actions.DEFAULT, actions.DEFAULT)
    skips, marked = ExactWeakKeyDictionary(), dict[int, CodeType]()

    @_as_dynamos_own
    def convert(converter: Any, frame: Any, *args: Any, **kwargs: Any) -> Any:
        if lift.__code__ not in input_codes:  # Dynamo has been reset, which empties that.
            input_codes.add(lift.__code__)
            skips.clear()
        if _is_ours(converter):
            return original(converter, frame, *args, **kwargs)
        code = frame.f_code
        result = skips[code] if code in skips else original(converter, frame, *args, **kwargs)
        if result.apply_to_code and result.frame_exec_strategy.cur_action == actions.SKIP:
            skips[code] = result
            marked[id(code)] = code
        return result

    def lift() -> Callable[[], object]:
        while marked:
            with suppress(KeyError):  # Another thread took the last.
                frames.set_code_exec_strategy(marked.popitem()[1], no_mark)
        return tuple  # There is nothing to undo.

    def decorate(context: Any, function: Any) -> Any:
        if _is_ours(context.callback) and lift not in context.enter_exit_hooks:
            context.enter_exit_hooks.append(lift)
        return undecorated(context, function)

    original, ConvertFrame.__call__ = ConvertFrame.__call__, convert  # type: ignore[method-assign]
    undecorated, OptimizeContext.__call__ = OptimizeContext.__call__, decorate  # type: ignore[assignment, method-assign]


@cache
def keep_attribute_writes() -> None:
    """From now on, Dynamo keeps a write to an attribute that follows `register_hook`.

    A traced hook replaces its table of side effects, but an object's `__dict__` holds the old one.
    """
    from torch._dynamo.variables import dicts

    if proxy := getattr(dicts, "SideEffectsProxyDict", None):  # torch 2.11 has none
        proxy.side_effects = property(
            lambda self: self.output_graph().side_effects,
            lambda self, table: setattr(self, "output_graph", table.output_graph_weakref),
        )


def coo_arrays(matrix: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """Its indices and values as they lie, coalesced or not."""
    return matrix._indices(), matrix._values()


# For a function, or a method's name: what is traced instead when it is given a sparse tensor. That
# returns None to break the graph.
sparse_spellings: dict[Any, Callable[..., Any]] = {}
# What a traced function may read of a sparse tensor.
_SPARSE_FIELDS = "layout dtype device ndim requires_grad is_cpu is_cuda is_sparse is_sparse_csr"
_SPARSE_FACTS = "dim dense_dim sparse_dim is_coalesced is_floating_point _nnz"
_SPARSE_ARRAYS = "values _values indices _indices crow_indices col_indices ccol_indices row_indices"
_BLIND_BUILTINS = (isinstance, type, getattr, operator.is_, operator.is_not)
# Dynamo's methods for bookkeeping. Any other stands for an operation, and breaks the graph.
_BOOKKEEPING = """
    __init__ __new__ __init_subclass__ __repr__ clone visit build debug_repr make_guard realize
    unwrap is_realized is_mutable is_immutable is_strict_mode is_tensor is_symnode_like is_proxy
    is_python_constant is_constant_match is_constant_none as_python_constant maybe_fx_node
    python_type_name python_qualified_name set_name_hint set_source_location reconstruct
    get_handler_type_for_dispatch lookup_tp_getset_member _lookup_tp_table _add_call_once_guard
"""


@cache
def read_sparse_tensors() -> None:
    """From now on, idxc's graphs may read a sparse tensor's sizes and arrays, and pass it around.

    Any use of it that is not in `sparse_spellings` breaks the graph.
    """
    from torch._dynamo import exc, guards, source, variables
    from torch._dynamo.variables.base import VariableTracker
    from torch._dynamo.variables.builder import VariableBuilder

    def leave(*_: Any, **__: Any) -> NoReturn:
        reason = "idxc takes a sparse tensor only in a product with a dense one"
        exc.unimplemented(gb_type=reason, context="", explanation=reason, hints=[])

    def trace(tx: Any, function: Any, args: Any, kwargs: Any) -> Any:
        result = variables.UserFunctionVariable(function).call_function(tx, [*args], kwargs)
        return leave() if result.is_constant_none() else result

    def read(tx: Any, value: Any, origin: Any) -> Any:
        return VariableBuilder(tx, origin)(value)

    def call_method(sparse: Any, tx: Any, name: str, args: Any, kwargs: Any) -> Any:
        if name in sparse_spellings:
            return trace(tx, sparse_spellings[name], [sparse, *args], kwargs)
        is_array = name in _SPARSE_ARRAYS.split()
        if args or kwargs or not (is_array or name in _SPARSE_FACTS.split()):
            leave()
        if is_array and attribute(sparse, tx, "requires_grad").as_python_constant():
            leave()
        value, origin = sparse.held, sparse.source
        try:
            for step in (name, "detach")[: 1 + is_array]:  # Dynamo cannot fake a view of it.
                value = getattr(value, step)()
                origin = source.CallFunctionNoArgsSource(source.AttrSource(origin, step))
        except RuntimeError:  # Its layout has no such array.
            leave()
        # Guards allow that only a tensor from this source is a new object each time it is read.
        return read(tx, value, source.NumpyTensorSource(origin) if is_array else origin)

    def attribute(sparse: Any, tx: Any, name: str) -> Any:
        origin = source.AttrSource(sparse.source, name)
        if name in _SPARSE_FIELDS.split():
            return read(tx, getattr(sparse.held, name), origin)
        if name == "shape":  # size by size, so that each may become symbolic
            rank = range(attribute(sparse, tx, "ndim").as_python_constant())
            sizes = [read(tx, sparse.held.shape[k], source.GetItemSource(origin, k)) for k in rank]
            return variables.lists.SizeVariable(sizes)
        if not callable(getattr(torch.Tensor, name, None)):
            leave()
        return method(lambda tx, *given: call_method(sparse, tx, name, *given), source=origin)

    def initialise(variable: Any, held: Any, **others: Any) -> None:
        VariableTracker.__init__(variable, **others)
        variable.held = held

    def kind(name: str, **members: Any) -> Any:
        known = (n for n, v in vars(VariableTracker).items() if isinstance(v, FunctionType))
        refused = {n: leave for n in known if n not in _BOOKKEEPING.split()}
        members |= {"__init__": initialise}
        members |= {"_nonvar_fields": {"held", *VariableTracker._nonvar_fields}}
        return type(name, (VariableTracker,), refused | members)

    method = kind(
        "SparseMethod",
        python_type=lambda _: BuiltinMethodType,
        call_function=lambda self, *given: self.held(*given),
    )
    sparse_tensor = kind(
        "SparseTensor",
        python_type=lambda self: type(self.held),
        call_method=call_method,
        var_getattr=attribute,
        tp_getattro_impl=attribute,  # its name from torch 2.14
    )

    def is_wanted(tx: Any, value: Any) -> bool:
        is_sparse = type(value) is torch.Tensor and "sparse" in str(value.layout)
        is_usual = is_sparse and not (_is_second_try.get() or is_transformed())
        return is_usual and _is_ours(tx.output.compiler_fn)

    def stands_for_sparse(tx: Any, variable: Any) -> bool:
        """It does not realise a lazy variable, which would add guards."""
        if type(variable := variable.unwrap()) is variables.LazyVariableTracker:
            return is_wanted(tx, variable.peek_value())
        return type(variable) is sparse_tensor

    def wrap_tensor(builder: Any, value: Any) -> Any:
        if not is_wanted(builder.tx, value):
            return wrap_dense(builder, value)
        guards.install_guard(builder.source.make_guard(guards.GuardBuilder.TYPE_MATCH))
        sparse = sparse_tensor(value, source=builder.source)
        attribute(sparse, builder.tx, "layout")  # for its guard
        return sparse

    def redirect(kind: Any, field: str) -> None:
        def call_function(called: Any, tx: Any, args: Any, kwargs: Any) -> Any:
            function = getattr(called, field)
            given = (*args, *kwargs.values())
            if not any(stands_for_sparse(tx, v) for v in given) or function in _BLIND_BUILTINS:
                return original(called, tx, args, kwargs)
            if function not in sparse_spellings or not args or not stands_for_sparse(tx, args[0]):
                leave()
            return trace(tx, sparse_spellings[function], args, kwargs)

        original, kind.call_function = kind.call_function, call_function

    wrap_dense, VariableBuilder.wrap_tensor = VariableBuilder.wrap_tensor, wrap_tensor  # type: ignore[assignment, method-assign]
    redirect(variables.BuiltinVariable, "fn")
    redirect(variables.TorchInGraphFunctionVariable, "value")


def keep_custom_functions() -> None:
    """From now on, under `torch.func` or forward mode, a custom function breaks idxc's
    graphs. Dynamo would inline its forward, and so lose its own derivatives. Before torch 2.13 it
    would also lose one gradient of a tensor that is given twice.
    """
    from torch._dynamo import exc, guards, source
    from torch._dynamo.variables import AutogradFunctionVariable

    def apply(function: Any, tx: Any, *arguments: Any) -> Any:
        if _is_ours(tx.output.compiler_fn):
            level = source.GlobalStateSource().make_guard(guards.GuardBuilder.DUAL_LEVEL)
            guards.install_guard(level)
            tensors = [id(value) for value in arguments[0] if value.is_tensor()]
            repeats = torch.__version__ < "2.13" and len(set(tensors)) < len(tensors)
            if is_transformed() or repeats:
                reason = "a torch.autograd.Function has derivatives of its own"
                exc.unimplemented(gb_type=reason, context="", explanation=reason, hints=[])
        return original(function, tx, *arguments)

    original, AutogradFunctionVariable.call_apply = AutogradFunctionVariable.call_apply, apply  # type: ignore[assignment, method-assign]


@contextmanager
def _faking_any_wrapper() -> Iterator[None]:
    """Torch cannot fake a transform's tensor that is a view or has a history: it gets a blank."""
    from torch._subclasses.meta_utils import MetaConverter

    def convert(converter: Any, real: Any, *args: Any, **kwargs: Any) -> Any:
        if not (
            isinstance(real, torch.Tensor) and torch._C._functorch.is_functorch_wrapped_tensor(real)
        ):
            return original(converter, real, *args, **kwargs)
        kind: dict[str, Any] = {"dtype": real.dtype, "device": real.device}
        blanks.append(torch.empty_strided(real.shape, real.stride(), **kind))
        fake = original(converter, blanks[-1], *args, **kwargs)
        if real.requires_grad and (real.is_leaf or 0 in real.stride()):
            fake.requires_grad = True
        elif real.requires_grad:
            history = fake.new_empty(())
            history.requires_grad = True
            with torch.enable_grad():
                fake.copy_(history)
        return fake

    blanks: list[torch.Tensor] = []
    original, MetaConverter.__call__ = MetaConverter.__call__, convert  # type: ignore[assignment, method-assign]
    try:
        yield
    finally:
        MetaConverter.__call__ = original  # type: ignore[method-assign]


def lenient_dynamo(
    backend: Callable[..., Any],
    limit: int,
    on_failure: Callable[[CodeType, Exception], None] | None,
) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    """A decorator like `torch.compile`, which changes no setting of torch's between compilations.

    It also traces under `torch.func`, and compiles a frame up to `limit` times. A frame with an op
    that fails runs eagerly, to raise eager's error. So does one on which Dynamo itself fails.
    Without `on_failure` those are errors, and so is a graph break.
    """
    from torch._dynamo import config, exc, lookup_backend, optimize
    from torch._dynamo.types import ConvertFrameReturn

    # Dynamo lets only its eager backend see the tensors of a transform.
    vars(backend)["compiler_fn"] = lookup_backend("eager")
    context: Any = optimize(backend, nopython=on_failure is None)
    if not hasattr(context, "callback"):  # TORCHDYNAMO_DISABLE is set
        return lambda function: function
    converter = context.callback._torchdynamo_orig_backend

    failures = exc.TorchRuntimeError, exc.InternalTorchDynamoError, exc.UncapturedHigherOrderOpError

    class Lenient(type(converter)):  # type: ignore[misc]
        @_as_dynamos_own
        def __call__(self, frame: Any, *args: Any, **kwargs: Any) -> Any:
            try:
                with (
                    config.patch(recompile_limit=max(limit, config.recompile_limit)),
                    _faking_any_wrapper() if _has_transforms() else nullcontext(),
                ):
                    return super().__call__(frame, *args, **kwargs)
            except failures as error:
                if on_failure is None:
                    raise
                if isinstance(error, exc.TorchRuntimeError) and not _has_transforms():
                    return ConvertFrameReturn(apply_to_code=False)
                on_failure(frame.f_code, error)
                return ConvertFrameReturn()

    converter.__class__ = Lenient
    decorator: Callable[[Callable[..., Any]], Callable[..., Any]] = context
    return decorator
