"""Tells idxc's backends from others, within the wrappers that Dynamo puts around them."""

from __future__ import annotations

from typing import Any


def backend_in(wrapper: Any) -> Any:
    """What Dynamo keeps compilations under. Each `torch.compile` makes its own, though equal."""
    while hasattr(wrapper, "_torchdynamo_orig_backend"):
        wrapper = wrapper._torchdynamo_orig_backend
    return wrapper


def function_of(wrapper: Any) -> Any:
    """What was given to `torch.compile` as its backend."""
    return getattr(backend := backend_in(wrapper), "compiler_fn", backend)


def without_ddp(backend: Any) -> Any:
    """DistributedDataParallel stands before a backend, to hand it a graph in pieces."""
    return getattr(getattr(backend, "__self__", None), "backend_compile_fn", backend)


def is_ours(wrapper: Any) -> bool:
    return str(getattr(function_of(wrapper), "__module__", "")).startswith("idxc.")


def is_strict(wrapper: Any) -> bool:
    options = getattr(backend_in(wrapper), "kwargs", {}).get("options", {})
    return options.get("strict") is True


def is_tracing_for_us() -> bool:
    """Whether the frame that Dynamo is tracing will go, whole, to one of idxc's backends."""
    from torch._dynamo.symbolic_convert import InstructionTranslator

    return is_ours(InstructionTranslator.current_tx().output.compiler_fn)
