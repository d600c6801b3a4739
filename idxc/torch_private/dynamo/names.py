"""The private names that the patches replace or use. Each is looked up on first use."""

from __future__ import annotations

from pkgutil import resolve_name
from typing import Any

_FRAMES = "torch._C._dynamo:eval_frame"

PATHS = {
    # Replaced
    "decorate": "torch._dynamo.eval_frame:OptimizeContext.__call__",
    "trace": "torch._dynamo.convert_frame:_compile",
    "refuse_transforms": (
        "torch._dynamo.symbolic_convert:InstructionTranslator._throw_if_in_functorch"
    ),
    "make_fake": "torch._subclasses.meta_utils:MetaConverter.__call__",
    "apply_function": "torch._dynamo.variables:AutogradFunctionVariable.call_apply",
    "call_checkpoint": (
        "torch._dynamo.variables.higher_order_ops:CheckpointHigherOrderVariable._call_function"
    ),
    "remove_node": "torch._dynamo.output_graph:OutputGraph.remove_node",
    "view_attributes": "torch._dynamo.variables.dicts:SideEffectsProxyDict.__init__",
    "wrap_value": "torch._dynamo.variables.builder:VariableBuilder._wrap",
    "call_builtin": "torch._dynamo.variables:BuiltinVariable.call_function",
    "call_torch": "torch._dynamo.variables:TorchInGraphFunctionVariable.call_function",
    "call": "torch._dynamo.symbolic_convert:InstructionTranslatorBase.call_function",
    "print_tensor": "torch._tensor_str:_str",
    "sizes_seen": "torch._dynamo.pgo:_CODE_STATE",
    "symbol_for": "torch.fx.experimental.symbolic_shapes:ShapeEnv.create_symbol",
    "make_symbol": "torch.fx.experimental.symbolic_shapes:make_symbol",
    "strides_of": "torch.fx.experimental.symbolic_shapes:ShapeEnv._compute_symbolic_stride",
    "evaluate": "torch.fx.experimental.symbolic_shapes:ShapeEnv.evaluate_expr",
    "run_fake": "torch._subclasses.fake_tensor:FakeTensorMode.dispatch",
    "step": "torch._dynamo.symbolic_convert:InstructionTranslatorBase.step",
    "note_sizes": "torch._dynamo.variables.builder:record_automatic_dynamic",
    "set_flag": "torch._dynamo.variables:TensorVariable.method_requires_grad_",
    "handlers": "torch._dynamo.variables:TorchInGraphFunctionVariable._get_handlers",
    # Settings
    "follows_sizes": "torch._dynamo:config.automatic_dynamic_shapes",
    "shape_config": "torch.fx.experimental:_config",
    "limit": "torch._dynamo:config.recompile_limit",
    "overall_limit": "torch._dynamo:config.accumulated_recompile_limit",
    "captures_masks": "torch._dynamo:config.capture_dynamic_output_shape_ops",
    "captures_numbers": "torch._dynamo:config.capture_scalar_outputs",
    "suppresses_errors": "torch._dynamo:config.suppress_errors",
    # Frames
    "Context": "torch._dynamo.eval_frame:_TorchDynamoContext",
    "Converter": "torch._dynamo.convert_frame:ConvertFrameAssert",
    "Translator": "torch._dynamo.symbolic_convert:InstructionTranslator",
    "Outcome": "torch._dynamo.types:ConvertFrameReturn",
    "GuardedCode": "torch._dynamo.types:GuardedCode",
    "Guards": "torch._dynamo.guards:GuardManagerWrapper",
    "DeletedGuards": "torch._dynamo.guards:DeletedGuardManagerWrapper",
    "Strategy": f"{_FRAMES}._FrameExecStrategy",
    "Action": f"{_FRAMES}._FrameAction",
    "set_strategy": f"{_FRAMES}.set_code_exec_strategy",
    "entries_of": f"{_FRAMES}._debug_get_cache_entry_list",
    "codes_seen": "torch._dynamo.convert_frame:input_codes",
    "original_codes": "torch._dynamo.utils:orig_code_map",
    "trace_counts": "torch._dynamo.convert_frame:FRAME_COMPILE_COUNTER",
    "backends_seen": "torch._dynamo.eval_frame:cached_backends",
    "SizesSeen": "torch._dynamo.pgo:FrameStateSizeEntry",
    "ANY_SIZE": "torch._dynamo.pgo:auto_dynamic",
    "SizesOfCode": "torch._dynamo.pgo:CodeState",
    "exceeds_limit": "torch._dynamo.cache_size:exceeds_recompile_limit",
    "keeping_dispatch_keys": "torch._C:_PreserveDispatchKeyGuard",
    # Sizes
    "Max": "torch.utils._sympy.functions:Max",
    "SIZE_SYMBOL": "torch.utils._sympy.symbol:SymT.SIZE",
    # Errors
    "Unsupported": "torch._dynamo.exc:Unsupported",
    "BackendFailed": "torch._dynamo.exc:BackendCompilerFailed",
    "LimitHit": "torch._dynamo.exc:FailOnRecompileLimitHit",
    "RecompileError": "torch._dynamo.exc:RecompileError",
    "unimplemented": "torch._dynamo.exc:unimplemented",
    # Variables, their sources and their guards
    "Variable": "torch._dynamo.variables.base:VariableTracker",
    "LazyVariable": "torch._dynamo.variables:LazyVariableTracker",
    "FunctionVariable": "torch._dynamo.variables:UserFunctionVariable",
    "SizeVariable": "torch._dynamo.variables.lists:SizeVariable",
    "TupleVariable": "torch._dynamo.variables.lists:TupleVariable",
    "VariableBuilder": "torch._dynamo.variables.builder:VariableBuilder",
    "wrap_proxy": "torch._dynamo.variables.builder:wrap_fx_proxy",
    "AttrSource": "torch._dynamo.source:AttrSource",
    "CallSource": "torch._dynamo.source:CallFunctionNoArgsSource",
    "ItemSource": "torch._dynamo.source:GetItemSource",
    "NumpySource": "torch._dynamo.source:NumpyTensorSource",
    "GlobalStateSource": "torch._dynamo.source:GlobalStateSource",
    "install_guard": "torch._dynamo.guards:install_guard",
    "guard_dual_level": "torch._dynamo.guards:GuardBuilder.DUAL_LEVEL",
    "guard_identity": "torch._dynamo.guards:GuardBuilder.ID_MATCH",
    "guard_type": "torch._dynamo.guards:GuardBuilder.TYPE_MATCH",
}


def __getattr__(name: str) -> Any:
    if name not in PATHS:
        raise AttributeError(name)
    return resolve_name(PATHS[name])


def place_of(name: str) -> tuple[Any, str]:
    """The module or class that has it, and what it is called there."""
    module, _, inner = PATHS[name].partition(":")
    owner, _, attribute = inner.rpartition(".")
    return resolve_name(f"{module}:{owner}"), attribute
