"""Lets a trace go on past a question that only the data can answer.

It takes the usual answer: a size from data is at least 2, two that are compared are equal, and a
slice lies within its tensor. Any other question about the inputs gets the answer that it has in the
call that is traced. Torch keeps each as a run-time assertion, which the backend has to test.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any, Protocol

import sympy
import torch
from torch.fx import Graph
from torch.fx.experimental.symbolic_shapes import GuardOnDataDependentSymNode, free_unbacked_symbols

from idxc import torch_private as private
from idxc.torch_private.dynamo import names
from idxc.torch_private.dynamo.patch import replacing

aten = torch.ops.aten
_USUAL_MINIMUM = 2
MAX_PEEKS = 64  # or a `while` on data could be unrolled for good


class Oracle(Protocol):
    """Knows the values that the traced call's inputs give, and that will seldom be others."""

    def knows(self, graph: Graph, fake: torch.Tensor) -> bool: ...

    def sizes(self, graph: Graph, symbols: Collection[Any]) -> dict[Any, int]: ...


oracles: list[Oracle] = []  # the backend adds its own


@dataclass
class Guessing:
    """What happened in one such trace."""

    reads_numbers: bool = False
    is_stuck: bool = False  # at a question with no usual answer, such as a number's magnitude
    is_in_backend: bool = False
    peeks: int = 0
    can_be_wrong: bool = False  # so that the frame must be able to start again

    def _graph(self) -> Graph | None:
        may_peek = oracles and not self.is_in_backend and self.peeks < MAX_PEEKS
        return names.Translator.current_tx().output.graph if may_peek else None

    def can_peek_at(self, fake: torch.Tensor) -> bool:
        return (graph := self._graph()) is not None and oracles[0].knows(graph, fake)

    def peek(self, env: Any, expr: Any) -> Any:
        if (graph := self._graph()) is None:
            return None
        self.peeks += 1
        sizes = {**env.backed_var_to_val, **oracles[0].sizes(graph, free_unbacked_symbols(expr))}
        value = expr.xreplace({symbol: sympy.sympify(size) for symbol, size in sizes.items()})
        return value if value.is_Integer or value in (sympy.true, sympy.false) else None


_current: ContextVar[Guessing | None] = ContextVar("guessing", default=None)
current_guessing = _current.get


@contextmanager
def guessing(state: Guessing) -> Iterator[None]:
    reads_floats = names.captures_numbers
    with (
        private.dynamo_config.patch(capture_scalar_outputs=True),
        replacing("evaluate", _with_guesses(state, names.evaluate)),
        replacing("run_fake", _reading_integers(state, names.run_fake, reads_floats)),
        replacing("step", _reading_conditions(state, names.step)),
    ):
        token = _current.set(state)
        try:
            yield
        finally:
            _current.reset(token)


def _with_guesses(state: Guessing, original: Callable[..., Any]) -> Callable[..., Any]:
    def evaluate(env: Any, expr: Any, *args: Any, **kwargs: Any) -> Any:
        try:
            return original(env, expr, *args, **kwargs)
        except GuardOnDataDependentSymNode:
            if _current.get() is not state:
                raise
            if (answer := _answer(state, env, expr)) is None:
                state.is_stuck |= not state.is_in_backend
                raise
        env.guard_or_defer_runtime_assert(_stating(expr, answer), "idxc's guess")
        return answer

    return evaluate


def _stating(expr: Any, answer: Any) -> Any:
    if answer.is_Integer:
        return sympy.Eq(expr, answer)
    return expr if answer else sympy.Not(expr)


def _answer(state: Guessing, env: Any, expr: Any) -> Any:
    is_question = isinstance(expr, sympy.logic.boolalg.Boolean) and not expr.is_Symbol
    # A number that has not been used as a size may well be a flag, or a count of steps.
    ranges = [env.var_to_range[symbol] for symbol in expr.free_symbols]
    is_of_sizes = is_question and all(r.lower >= -1 and r.upper > 1 for r in ranges)
    if is_of_sizes and (answer := _with_large_sizes(expr)) in (sympy.true, sympy.false):
        return answer
    if (answer := state.peek(env, expr)) is not None:
        return answer
    is_comparison = isinstance(expr, sympy.Eq | sympy.Ne)
    if is_of_sizes and is_comparison and all(side.free_symbols for side in expr.args):
        return sympy.sympify(isinstance(expr, sympy.Eq))
    return None


def _with_large_sizes(expr: Any) -> Any:
    spare = {s: sympy.Dummy(integer=True, nonnegative=True) for s in expr.free_symbols}
    return expr.xreplace({s: more + _USUAL_MINIMUM for s, more in spare.items()})


def _reading_integers(
    state: Guessing, original: Callable[..., Any], reads_floats: bool
) -> Callable[..., Any]:
    """The graph still breaks where a float is read, or a bool whose branch could not be guessed."""

    def run_fake(mode: Any, op: Any, types: Any, args: Any = (), *others: Any, **named: Any) -> Any:
        if _current.get() is state and op is aten.slice.Tensor:
            _assume_window(*args)
        result = original(mode, op, types, args, *others, **named)
        is_number = op in (aten._local_scalar_dense.default, aten.item.default)
        if is_number and _current.get() is state and _is_from_data(result):
            is_known = isinstance(result, torch.SymBool) and state.can_peek_at(args[0])
            if not (isinstance(result, torch.SymInt) or is_known or reads_floats):
                raise private.DataDependentOutput(op)
            state.reads_numbers = True
        return result

    return run_fake


def _reading_conditions(state: Guessing, original: Callable[..., Any]) -> Callable[..., Any]:
    """`if tensor:` becomes `if tensor.item():`, where that can be guessed."""

    def step(tx: Any) -> Any:
        place = tx.instruction_pointer
        name = "" if place is None else tx.instructions[place].opname
        is_test = name.startswith("POP_JUMP") and name.endswith(("TRUE", "FALSE"))
        if (
            (is_test or name == "UNARY_NOT")
            and _current.get() is state
            and tx.stack[-1].is_tensor()
        ):
            fake = tx.stack[-1].as_proxy().node.meta["example_value"]
            is_scalar = all(isinstance(size, int) and size == 1 for size in fake.shape)
            if is_scalar and state.can_peek_at(fake):
                truth = tx.stack[-1].call_method(tx, "bool", [], {})
                tx.stack[-1] = truth.call_method(tx, "item", [], {})
        return original(tx)

    return step


def _is_from_data(number: Any) -> bool:
    is_symbolic = isinstance(number, torch.SymInt | torch.SymFloat | torch.SymBool)
    return is_symbolic and bool(free_unbacked_symbols(number))


def _assume_window(x: Any, dim: int = 0, start: Any = None, end: Any = None, *_: Any) -> None:
    """Its length is then a plain difference, where torch would make it another unknown."""
    if not -x.dim() <= dim < x.dim() or not any(map(_is_from_data, (start, end, x.shape[dim]))):
        return
    size, places = x.shape[dim], []
    for bound, default in ((start, 0), (end, size)):
        if bound is None or (isinstance(bound, int) and bound >= torch.iinfo(torch.int64).max):
            places.append(default)
        elif _is_from_data(bound):
            is_backward = _with_large_sizes(bound.node.expr).is_negative
            assume(bound < 0 if is_backward else bound >= 0)
            places.append(bound + size if is_backward else bound)
        elif _is_from_data(size) and not (isinstance(bound, int) and abs(bound) <= _USUAL_MINIMUM):
            return  # Such a bound is often beyond the end.
        else:
            places.append(bound + size if bound < 0 else bound)
    first, last = places
    for fact in (first >= 0, last >= 0, first <= size, last <= size, first <= last):
        assume(fact)


def assume(fact: Any) -> None:
    """Unless it is known, or is known to be false."""
    if _is_from_data(fact):
        fact.node.shape_env.guard_or_defer_runtime_assert(fact.node.expr, "idxc's guess")


def probe() -> bool:
    env = torch.fx.experimental.symbolic_shapes.ShapeEnv()
    parameters = names.run_fake.__code__.co_varnames[1:4]
    has_facts = env.deferred_runtime_asserts == {} and callable(env.guard_or_defer_runtime_assert)
    has_steps = {"instruction_pointer", "instructions"} <= set(names.step.__code__.co_names)
    return has_facts and has_steps and parameters == ("func", "types", "args")
