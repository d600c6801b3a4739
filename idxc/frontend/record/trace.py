"""Records a function's Python with no help from Dynamo, for `pure=True` and `import_fx`."""

from __future__ import annotations

import functools
import inspect
import logging
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from inspect import getattr_static
from typing import Any, TypeVar

import torch
from torch import nn
from torch.fx.experimental.symbolic_shapes import GuardOnDataDependentSymNode

from idxc import torch_private as private
from idxc.errors import IdxcError, IndexRangeError, RejectedByTorchError, UnsupportedError
from idxc.frontend.locations import at_line, frames_of, is_user_file
from idxc.frontend.record.builtins import symbolic_len
from idxc.frontend.record.calls import Calls
from idxc.frontend.record.effects import apart_from_caller
from idxc.frontend.record.recorder import run_recorded
from idxc.frontend.record.scripts import running_scripts
from idxc.frontend.record.standins import Policy, StandIns, static_policy

Result = TypeVar("Result")

# It prints a traceback for each op that fails, before it raises the same error.
MAX_SMALL_SIZE = 4
_LOG = logging.getLogger("idxc")
_FAKE_TENSOR_LOG = logging.getLogger(private.FakeTensor.__module__)


def with_static_fallback(
    attempt: Callable[[Policy], Result], policy: Policy, report: Callable[[str], None] = _LOG.debug
) -> Result:
    """Some code, and some of torch's ops, work only on plain sizes. `report` is told why.

    Small sizes are fixed first: those of a 3 x 3 cell, say, count no rows.
    """
    has_small = False

    def noting_small(key: str, tensor: torch.Tensor, is_argument: bool) -> Sequence[int]:
        nonlocal has_small
        axes = policy(key, tensor, is_argument)
        has_small |= any(1 < tensor.shape[axis] <= MAX_SMALL_SIZE for axis in axes)
        return axes

    def fixing_small(key: str, tensor: torch.Tensor, is_argument: bool) -> Sequence[int]:
        return [a for a in policy(key, tensor, is_argument) if tensor.shape[a] > MAX_SMALL_SIZE]

    def as_compiled_or_not(chosen: Policy) -> Result:
        # While compiling, a library may leave it to its caller to make an input require a gradient.
        with suppress(RejectedByTorchError), private.compiling():
            return attempt(chosen)
        return attempt(chosen)

    # Recording changes flags that threads share, as Dynamo does, and puts them back.
    with private.compile_lock:
        try:
            return as_compiled_or_not(noting_small)
        except Exception as error:
            reason = str(error).strip().partition("\n")[0]
        with suppress(Exception):
            if has_small:
                return as_compiled_or_not(fixing_small)
        result = as_compiled_or_not(static_policy)
    report(f"every size is fixed at the example's, since with dynamic sizes: {reason}")
    return result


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
    with apart_from_caller(), unoptimised, symbolic_len(functions), _explained():
        _FAKE_TENSOR_LOG.addFilter(silence)
        try:
            with running_scripts(), Calls(stand_ins.recorder, stand_ins.fake_of):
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


def _where(error: BaseException) -> str:
    """With the library's own line, where the user's only calls that."""
    frames = frames_of(error)
    inner, outer = at_line([f for f in frames if not is_user_file(f[0])]), at_line(frames)
    last_own = max((k for k, frame in enumerate(frames) if is_user_file(frame[0])), default=0)
    is_deeper = inner != outer and at_line(frames[last_own + 1 :])
    return f"{inner}, called{outer}" if is_deeper else outer
