"""What idxc changes in Dynamo. Each change holds only for idxc's backends, unless it says so."""

from __future__ import annotations

import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext, suppress
from contextvars import ContextVar
from functools import cache
from types import CodeType, FunctionType
from typing import Any

import torch

from idxc.torch_private import has_transforms, is_transformed


def around_calls(backend: Any, wrap: Callable[[Callable[..., Any], dict[str, Any]], Any]) -> None:
    """From now on, `torch.compile` with this backend gives `wrap(function, keywords)`.

    Dynamo calls a backend only for graphs, and has no hook that holds for what runs between them.
    """
    from torch._dynamo.eval_frame import OptimizeContext

    def decorate(context: Any, function: Any) -> Any:
        compiled, given = original(context, function), context.callback
        while not hasattr(given, "compiler_fn") and hasattr(given, "_torchdynamo_orig_backend"):
            given = given._torchdynamo_orig_backend
        is_its = getattr(given, "compiler_fn", None) is backend and isinstance(
            compiled, FunctionType
        )
        return wrap(compiled, given.kwargs) if is_its else compiled

    original, OptimizeContext.__call__ = OptimizeContext.__call__, decorate  # type: ignore[assignment, method-assign]


def is_ours(backend: Any) -> bool:
    """Whether it is one of idxc's, in any of Dynamo's wrappers."""
    while backend is not None and not str(getattr(backend, "__module__", "")).startswith("idxc."):
        inner = getattr(backend, "_torchdynamo_orig_backend", None)
        backend = getattr(backend, "compiler_fn", None) if inner is None else inner
    return backend is not None


def is_tracing_for_us() -> bool:
    """Whether the frame that Dynamo is tracing will go to one of idxc's backends."""
    from torch._dynamo.symbolic_convert import InstructionTranslator

    return is_ours(InstructionTranslator.current_tx().output.compiler_fn)


def _as_dynamos_own(function: Any) -> Any:
    """To honour `disable(recursive=False)`, Dynamo looks past the frames that name this file."""
    name = f"{__file__} (for torch/_dynamo/convert_frame.py)"
    function.__code__ = function.__code__.replace(co_filename=name)
    return function


class BreakAtMasks(Exception):
    """A backend raises it to have the frame traced again, with Dynamo's own settings."""


_trying_masks = ContextVar("trying_masks", default=False)
is_second_try = ContextVar("is_second_try", default=False)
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
        if not is_ours(converter) or is_transformed():
            return original(converter, *args, **kwargs)
        try:
            with (
                _setting(_trying_masks, not config.capture_dynamic_output_shape_ops),
                config.patch(capture_dynamic_output_shape_ops=True, suppress_errors=False),
            ):
                return original(converter, *args, **kwargs)
        except Exception as error:  # One that idxc did not cause is raised again below.
            logging.getLogger("idxc").debug("tracing again, as Dynamo would: %s", error)
        with _setting(is_second_try, True):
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
        if is_ours(converter):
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
        if is_ours(context.callback) and lift not in context.enter_exit_hooks:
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


def keep_custom_functions() -> None:
    """From now on, under `torch.func` or forward mode, a custom function breaks idxc's
    graphs. Dynamo would inline its forward, and so lose its own derivatives. Before torch 2.13 it
    would also lose one gradient of a tensor that is given twice.
    """
    from torch._dynamo import exc, guards, source
    from torch._dynamo.variables import AutogradFunctionVariable

    def apply(function: Any, tx: Any, *arguments: Any) -> Any:
        if is_ours(tx.output.compiler_fn):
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
                    _faking_any_wrapper() if has_transforms() else nullcontext(),
                ):
                    return super().__call__(frame, *args, **kwargs)
            except failures as error:
                if on_failure is None:
                    raise
                if isinstance(error, exc.TorchRuntimeError) and not has_transforms():
                    return ConvertFrameReturn(apply_to_code=False)
                on_failure(frame.f_code, error)
                return ConvertFrameReturn()

    converter.__class__ = Lenient
    decorator: Callable[[Callable[..., Any]], Callable[..., Any]] = context
    return decorator
