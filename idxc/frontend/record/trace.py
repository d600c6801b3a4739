"""Records a function's Python with no help from Dynamo, for `pure=True` and `import_fx`."""

from __future__ import annotations

import functools
import inspect
import logging
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from inspect import getattr_static
from typing import Any, TypeVar

import torch
from torch import nn
from torch.fx.experimental.symbolic_shapes import GuardOnDataDependentSymNode

from idxc import torch_private as private
from idxc.errors import IdxcError, IndexRangeError, RejectedByTorchError, UnsupportedError
from idxc.frontend.locations import at_line, frames_of, is_user_file
from idxc.frontend.record.calls import Calls
from idxc.frontend.record.effects import apart_from_caller
from idxc.frontend.record.recorder import run_recorded
from idxc.frontend.record.standins import Policy, StandIns, static_policy

Result = TypeVar("Result")

# It prints a traceback for each op that fails, before it raises the same error.
_FAKE_TENSOR_LOG = logging.getLogger(private.FakeTensor.__module__)


def with_static_fallback(attempt: Callable[[Policy], Result], policy: Policy) -> Result:
    """Some code, and some of torch's ops, work only on plain sizes."""
    # Recording changes flags that threads share, as Dynamo does, and puts them back.
    with private.compile_lock:
        try:
            return attempt(policy)
        except Exception:
            return attempt(static_policy)


def modules_behind(fn: Any) -> list[nn.Module]:
    """The models that a callable is, is a method of, or names."""
    fn = inspect.unwrap(
        fn, stop=lambda inner: isinstance(inner, nn.Module) or inspect.ismethod(inner)
    )
    if isinstance(fn, functools.partial):
        bound = [*fn.args, *fn.keywords.values()]
        return [*modules_behind(fn.func), *(v for v in bound if isinstance(v, nn.Module))]
    found = [fn, getattr(fn, "__self__", None)]
    if inspect.isfunction(fn):
        named = inspect.getclosurevars(fn)
        found += [*named.nonlocals.values(), *named.globals.values()]
    return [value for value in found if isinstance(value, nn.Module)]


def record(
    stand_ins: StandIns, call: Callable[[], Result], fn: Any, modules: Iterable[nn.Module]
) -> tuple[Result, list[str]]:
    """Runs `call`, which calls `fn`. Also names the attributes that it set, which are put back."""
    members = [(m, d) for m in modules for d in (vars(m), *private.members_of(m))]
    before, changed = [dict(held.items()) for _, held in members], []
    functions = [
        inspect.unwrap(fn),
        *(getattr_static(type(module), "forward") for module, _ in members),
    ]

    def silence(entry: logging.LogRecord) -> bool:
        return entry.exc_info is None

    # TorchScript's optimiser would ask for every size as a plain number.
    unoptimised = torch.jit.optimized_execution(False)
    with apart_from_caller(), unoptimised, _symbolic_len(functions), _explained():
        _FAKE_TENSOR_LOG.addFilter(silence)
        try:
            with private.symbolic_script_calls(), Calls(stand_ins.recorder, stand_ins.fake_of):
                result = run_recorded(stand_ins.recorder, stand_ins.fake_mode, call)
        finally:
            _FAKE_TENSOR_LOG.removeFilter(silence)
            for (module, held), old in zip(members, before, strict=True):
                for name, new in list(held.items()):
                    former = old.get(name)
                    if new is not former:
                        held.update({name: former}) if name in old else held.pop(name)
                        # `self.count += 1` stores the tensor that was there.
                        if new is not stand_ins.fakes.get(id(former), [former])[0]:
                            changed.append(f"{type(module).__name__}.{name}")
    return result, changed


@contextmanager
def _explained() -> Iterator[None]:
    """Gives each of torch's errors a plain reason, and the user's line."""
    try:
        yield
    except (GuardOnDataDependentSymNode, private.DataDependentOutput) as error:
        reason = "control flow or a size depends on the data in a tensor"
        raise UnsupportedError(f"{reason}{_where(error)}") from None
    except (private.DynamicOutputShape, private.UnsupportedOperator) as error:
        raise UnsupportedError(f"cannot import {error.func}{_where(error)}") from None
    except IdxcError as error:
        raise type(error)(f"{error}{_where(error)}") from None
    except (RuntimeError, AssertionError, IndexError, ValueError) as error:
        if is_user_file(frames_of(error)[-1][0]):
            raise
        kind = IndexRangeError if isinstance(error, IndexError) else RejectedByTorchError
        raise kind(f"{error}{_where(error)}") from error


def _len(sized: Any) -> Any:
    return sized.shape[0] if isinstance(sized, torch.Tensor) and sized.dim() else len(sized)


@contextmanager
def _symbolic_len(functions: Iterable[Any]) -> Iterator[None]:
    """Python's `len` makes a plain int, which would fix the size. The user's code gets another."""
    own = [f for f in functions if hasattr(f, "__code__") and is_user_file(f.__code__.co_filename)]
    shadowed = {id(f.__globals__): f.__globals__ for f in own if "len" not in f.__globals__}
    for scope in shadowed.values():
        scope["len"] = _len
    try:
        yield
    finally:
        for scope in shadowed.values():
            del scope["len"]


def _where(error: BaseException) -> str:
    return at_line(frames_of(error))
