"""Traces a whole torch function to a module, with what it takes to call that module."""

from __future__ import annotations

import logging
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from functools import cached_property
from typing import Any, TypeVar

import torch
from torch._functorch.pyfunctorch import temporarily_clear_interpreter_stack
from torch._subclasses.fake_tensor import (
    DataDependentOutputException,
    DynamicOutputShapeException,
    UnsupportedOperatorException,
)
from torch.fx import Node
from torch.fx.experimental.symbolic_shapes import GuardOnDataDependentSymNode
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils._python_dispatch import _disable_current_modes
from torch.utils._pytree import tree_map_only
from xdsl.dialects.builtin import ModuleOp

from idxc.errors import ArgumentError, IdxcError, IndexRangeError, UnsupportedError
from idxc.frontend.binding import Binder, expression, rebuild_source
from idxc.frontend.captures import Captures
from idxc.frontend.locations import at_line, frames_of, is_user_file
from idxc.frontend.program import ProgramEmitter
from idxc.frontend.recorder import DRAWS, run_recorded
from idxc.frontend.signature import define, inverse, memory_order, permuted_source
from idxc.frontend.sparse import Lookups, find_lookups
from idxc.frontend.standins import Policy, StandIn, StandIns, row_policy, static_policy
from idxc.frontend.symbols import SYMBOLIC, python_source

Result = TypeVar("Result")

# Larger constants are arguments, which cost nothing in a kernel.
_MAX_INLINE_RUNS = 4
_tracing: ContextVar[bool] = ContextVar("idxc_tracing", default=False)
# It prints a traceback for each op that fails, before it raises the same error.
_FAKE_TENSOR_LOG = logging.getLogger("torch._subclasses.fake_tensor")


class RejectedByTorchError(ArgumentError, RuntimeError):
    """An op refused its operands, as it would have in eager."""


@dataclass(frozen=True)
class Trace:
    """A call is `finish(main(*arguments), arguments)`, where `arguments = bind(args, kwargs)`.

    `bind` gives None where the trace does not hold. `finish` writes to the `mutated` arguments.
    """

    module: ModuleOp
    bind: Callable[[tuple[Any, ...], dict[str, Any]], tuple[Any, ...] | None]
    finish: Callable[[Sequence[Any], tuple[Any, ...]], Any]
    device: torch.device
    underivable: str | None  # why a derivative of the module is not the function's
    mutated: tuple[int, ...]
    shapes: Mapping[str, tuple[int, ...]]  # of the tensors that it was traced with


def is_tracing() -> bool:
    """Whether the caller is being traced, and so should run plain torch code."""
    return _tracing.get()


def trace(
    fn: Callable[..., Any],
    args: Sequence[Any],
    kwargs: Mapping[str, Any] | None = None,
    *,
    earlier: Sequence[Trace] = (),
    dynamic: bool = False,
    sparse: bool = False,
) -> Trace:
    """Row counts are symbolic, and so is any size that differs from one in `earlier`.

    With `dynamic`, every size of every argument is. With `sparse`, `bind` looks up the rows of
    embeddings whose gradient is to be sparse, and the module takes those.
    """
    call = tuple(args), dict(kwargs or {})
    policy = row_policy([t.shapes for t in earlier], dynamic)
    return with_static_fallback(lambda chosen: _trace(fn, *call, chosen, sparse), policy)


def with_static_fallback(attempt: Callable[[Policy], Result], policy: Policy) -> Result:
    """Some code, and some of torch's ops, work only on plain sizes."""
    try:
        return attempt(policy)
    except Exception:
        pass
    return attempt(static_policy)


@contextmanager
def recording(stand_ins: StandIns) -> Iterator[Callable[[Callable[[], Any]], Any]]:
    """Gives a function that runs its argument on the stand-ins, apart from the caller's modes."""

    def run(function: Callable[[], Any]) -> Any:
        with stand_ins:
            return run_recorded(stand_ins.recorder, stand_ins.fake_mode, function)

    rebound: list[Any] = []

    def note(old: Any, new: Any) -> None:
        stand_in = stand_ins.by_id.get(id(old))
        if stand_in and new is not old and new is not stand_in.value.fake:
            rebound.append(stand_in.key)

    def silence(record: logging.LogRecord) -> bool:
        return record.exc_info is None

    _FAKE_TENSOR_LOG.addFilter(silence)
    restore, token = stand_ins.captures.snapshot(), _tracing.set(True)
    try:
        with (
            _disable_current_modes(),
            temporarily_clear_interpreter_stack(),
            torch.inference_mode(False),
            torch.enable_grad(),
            _symbolic_len(stand_ins.captures.globals),
            sdpa_kernel(SDPBackend.MATH),
            torch.autograd.set_multithreading_enabled(False),
            torch.autograd.forward_ad._set_fwd_grad_enabled(True),
        ):
            yield run
    except (GuardOnDataDependentSymNode, DataDependentOutputException) as error:
        raise UnsupportedError(
            f"control flow or a size depends on the data in a tensor{_where(error)}: pass the"
            " number as an argument, use torch.where, or use torch.compile(backend='idxc')"
        ) from None
    except (DynamicOutputShapeException, UnsupportedOperatorException) as error:
        raise UnsupportedError(f"cannot import {error.func}{_where(error)}") from None
    except IdxcError as error:
        raise type(error)(f"{error}{_where(error)}") from None
    except (RuntimeError, AssertionError, IndexError, ValueError) as error:
        if is_user_file(frames_of(error)[-1][0]):
            raise
        kind = IndexRangeError if isinstance(error, IndexError) else RejectedByTorchError
        raise kind(f"{error}{_where(error)}") from error
    finally:
        _FAKE_TENSOR_LOG.removeFilter(silence)
        _tracing.reset(token)
        restore(note)
    if rebound:
        raise UnsupportedError(
            f"the function reads the tensor {rebound[0]} and binds another in its place, which"
            " later calls would not see: update it in place, with copy_()"
        )


def _len(sized: Any) -> Any:
    return sized.shape[0] if isinstance(sized, torch.Tensor) and sized.dim() else len(sized)


@contextmanager
def _symbolic_len(scopes: Sequence[dict[str, Any]]) -> Iterator[None]:
    """Python's `len` makes a plain int, which would fix the size. The user's code gets another."""
    shadowed = {id(scope): scope for scope in scopes if "len" not in scope}.values()
    for scope in shadowed:
        scope["len"] = _len
    try:
        yield
    finally:
        for scope in shadowed:
            scope.pop("len", None)


def _where(error: BaseException) -> str:
    return at_line(frames_of(error))


def _trace(
    fn: Any, args: tuple[Any, ...], kwargs: dict[str, Any], policy: Policy, sparse: bool
) -> Trace:
    stand_ins = StandIns(Captures(fn, args, kwargs), policy, _MAX_INLINE_RUNS, as_given=False)
    recorder, outputs = stand_ins.recorder, _Outputs(stand_ins)
    with recording(stand_ins) as run:
        fake_args, fake_kwargs = tree_map_only(torch.Tensor, stand_ins.fake_of, (args, kwargs))
        returned = run(lambda: outputs.source_of(fn(*fake_args, **fake_kwargs)))
    inputs = stand_ins.all
    written = [s for s in inputs if s.value.is_written]
    orders = {s: _order_of(s) for s in inputs}
    draws = [node for node in recorder.graph.nodes if node.target in DRAWS]
    lookups = (
        find_lookups(recorder.graph, {s.node: s.real for s in inputs}) if sparse else Lookups()
    )

    emitter = ProgramEmitter()
    for stand_in, order in orders.items():
        emitter.add_argument(stand_in.node, order, stand_in.repeated)
    for node in (*draws, *lookups.rows):
        emitter.add_argument(node)
    emitter.emit_graph(recorder.graph)
    results = [emitter.result(node).over(order) for node, order in outputs.results]
    for stand_in in written:
        final = emitter.result(stand_in.value.node)
        results.append((final if stand_in.value.has_history else final.detached()).dense())
    function, sizes = emitter.finish("main", results)

    # The search is made again, since the trace itself may have changed Python values.
    device = _device(stand_ins, [node for node, _ in outputs.results])
    binder = Binder(Captures(fn, args, kwargs), stand_ins, device)
    extras = [*map(binder.draw, draws), *binder.look_up(lookups)]
    extras += [expression(emitter.size_named(name)) for name in sizes]
    custom = recorder.custom_function
    return Trace(
        module=ModuleOp([function]),
        bind=binder.function(orders, extras),
        finish=outputs.finisher(returned, written),
        device=device,
        underivable=custom and f"{custom} has a backward of its own",
        mutated=tuple(number for number, s in enumerate(inputs) if s.value.is_written),
        shapes={stand_in.key: tuple(stand_in.real.shape) for stand_in in inputs},
    )


def _order_of(stand_in: StandIn) -> Sequence[int]:
    return sorted(stand_in.order) if stand_in.value.is_written else stand_in.order


def _device(stand_ins: StandIns, outputs: Sequence[Node]) -> torch.device:
    inputs = [s for s in stand_ins.all if id(s.real) not in stand_ins.recorder.constants]
    devices = {s.real.device for s in inputs} | {node.meta["val"].device for node in outputs}
    if len(devices) > 1:
        raise ArgumentError(f"the tensors are on several devices: {sorted(map(str, devices))}")
    return devices.pop() if devices else torch.device("cpu")


class _Outputs:
    """Collects the function's results, and writes `finish(results, arguments)`."""

    def __init__(self, stand_ins: StandIns) -> None:
        self.stand_ins = stand_ins
        self.results: list[tuple[Node, Sequence[int]]] = []
        self.scope: dict[str, Any] = {}
        self._sources: dict[int, str] = {}

    def _hold(self, value: Any) -> str:
        self.scope[name := f"held{len(self.scope)}"] = value
        return name

    def source_of(self, result: Any) -> str:
        return rebuild_source(result, self._leaf, self._hold)

    @cached_property
    def _written(self) -> dict[int, int]:
        """The position of each argument that the function wrote to, by its fake's identity."""
        values = enumerate(stand_in.value for stand_in in self.stand_ins.all)
        return {id(value.fake): number for number, value in values if value.is_written}

    def _leaf(self, leaf: Any) -> str:
        if isinstance(leaf, SYMBOLIC):
            return self._number(leaf)
        fake = self.stand_ins.fake_of(leaf)
        if id(fake) in self._written:
            return f"arguments[{self._written[id(fake)]}]"
        if id(fake) not in self._sources:
            order = memory_order(fake)
            self._sources[id(fake)] = permuted_source(
                f"results[{len(self.results)}]", inverse(order)
            )
            self.results.append((self.stand_ins.recorder.node_of(fake), order))
        return self._sources[id(fake)]

    def _number(self, number: Any) -> str:
        places = {
            size.node._expr: f"arguments[{position}].shape[{list(_order_of(stand_in)).index(axis)}]"
            for position, stand_in in enumerate(self.stand_ins.all)
            for axis, size in enumerate(stand_in.sizes)
            if isinstance(size, torch.SymInt)
        }
        if number.node.expr.free_symbols <= places.keys():
            return f"({python_source(number.node.expr, places.__getitem__)})"
        kinds = {torch.SymInt: torch.int64, torch.SymFloat: torch.float64}
        if type(number) not in kinds:
            bool(number)  # Raises the error for a truth that depends on data.
        device = self.stand_ins.all[0].real.device
        return (
            self._leaf(torch.scalar_tensor(number, dtype=kinds[type(number)], device=device))
            + ".item()"
        )

    def finisher(self, returned: str, written: Sequence[StandIn]) -> Callable[..., Any]:
        lines = ["def finish(results, arguments):"]
        for number, stand_in in enumerate(written, len(self.results)):
            target = f"arguments[{self._written[id(stand_in.value.fake)]}]"
            unseen = "" if stand_in.value.has_history else ".detach()"
            # A kernel that wrote in place returns the argument itself.
            lines.append(f"    if results[{number}] is not {target}:")
            copy = f"{target}{unseen}.copy_(results[{number}]{unseen})"
            is_constant = not unseen and not stand_in.value.fake.requires_grad
            lines.append(f"        {'with torch.no_grad(): ' * is_constant}{copy}")
        return define("\n".join([*lines, f"    return {returned}"]), "finish", self.scope)
