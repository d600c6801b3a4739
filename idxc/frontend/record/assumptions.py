"""Lets a recording go on past a question about data, with the answer that its example gives.

Each answer is a fact, which the module tests at every call.
"""

from __future__ import annotations

import sys
import traceback
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from itertools import islice
from typing import Any

import sympy
import torch
from torch import Tensor
from torch.fx import Node
from torch.fx.experimental.symbolic_shapes import GuardOnDataDependentSymNode, free_unbacked_symbols
from torch.fx.node import map_aggregate

from idxc import torch_private as private
from idxc.frontend.locations import at_line, is_framework_file
from idxc.frontend.record.builtins import Scope
from idxc.frontend.record.effects import apart_from_caller
from idxc.frontend.record.recorder import Recorder, constant, keep_gradient
from idxc.frontend.record.standins import StandIns
from idxc.frontend.rules.symbols import SYMBOLIC, symbols_held

MAX_QUESTIONS = 256  # or a `while` on data could be unrolled for good
MAX_BRANCHES = 16  # where there is another way to run the function


class Assumptions:
    def __init__(self, stand_ins: StandIns, gives_numbers: bool = True) -> None:
        self.gives_numbers = gives_numbers  # and not only the truth of conditions
        self.most = MAX_QUESTIONS if gives_numbers else MAX_BRANCHES
        self.stand_ins, self.env = stand_ins, stand_ins.shape_env
        self.recorder: Recorder = stand_ins.recorder
        self.facts: dict[sympy.Basic, str] = {}  # each with the line that asked
        self.counting: list[Scope] = []  # the modules that made a plain integer of data
        self._values: dict[Node, Any] = {}
        self._numbers: dict[sympy.Symbol, Any] = {}

    @contextmanager
    def answering(self) -> Iterator[None]:
        original = private.evaluator_of(self.env)

        def evaluate(expr: Any, *args: Any, **kwargs: Any) -> Any:
            try:
                return original(expr, *args, **kwargs)
            except GuardOnDataDependentSymNode:
                is_refused = not (self.gives_numbers or expr.kind == sympy.true.kind)
                if is_refused or len(self.facts) >= self.most:
                    raise
            answer = self._value(expr)
            is_truth = answer in (sympy.true, sympy.false)
            self._note((expr if answer else ~expr) if is_truth else sympy.Eq(expr, answer))
            if not is_truth:
                stack = (frame for frame, _ in traceback.walk_stack(sys._getframe()))
                callers = (f for f in stack if not is_framework_file(f.f_code.co_filename))
                self.counting += [frame.f_globals for frame in islice(callers, 1)]
            return answer

        with private.evaluating_with(self.env, evaluate):
            yield

    def _note(self, fact: sympy.Basic) -> None:
        stack = traceback.walk_stack(sys._getframe())
        frames = [(frame.f_code.co_filename, line) for frame, line in stack][::-1]
        start = max((k for k, (file, _) in enumerate(frames) if "/record/trace" in file), default=0)
        self.facts.setdefault(fact, at_line(frames[start:]))

    def values_of(self, sizes: Iterable[sympy.Expr]) -> dict[sympy.Symbol, int]:
        """In the example, of the numbers from data that these sizes are made of."""
        symbols = {symbol for size in sizes for symbol in free_unbacked_symbols(size)}
        found = {}
        for symbol in symbols:
            with suppress(Exception):  # They are only advice.
                found[symbol] = int(self._value(symbol))
        return found

    def _value(self, expr: Any) -> Any:
        """In the example."""
        for symbol in expr.free_symbols - self.env.backed_var_to_val.keys() - self._numbers.keys():
            nodes = self.recorder.graph.nodes
            binder = next(
                n for n in nodes if symbol in symbols_held(n.meta["val"]) or _is(n, symbol)
            )
            self._run(binder)
            value, fake = self._values[binder], binder.meta["val"]
            if isinstance(fake, Tensor):
                shape: Any = fake.shape
                axis = next(k for k, n in enumerate(shape) if symbol in symbols_held(n))
                with private.without_overrides():  # or the recording would take it for an input
                    value = value.shape[axis]
            self._numbers[symbol] = sympy.sympify(value if type(value) is float else int(value))
        return expr.xreplace({**self.env.backed_var_to_val, **self._numbers})

    def _run(self, last: Node) -> None:
        """Computes the node on the example's tensors, after all that it needs."""
        needed, pending = set[Node](), [last]
        while pending:
            if (node := pending.pop()) not in needed and node not in self._values:
                needed.add(node)
                pending += node.all_input_nodes
        given = {stand_in.node: stand_in.real for stand_in in self.stand_ins.all}
        with apart_from_caller(), private.without_overrides(), torch.no_grad():
            for node in filter(needed.__contains__, self.recorder.graph.nodes):
                args, kwargs = map_aggregate((node.args, node.kwargs), self._operand)
                if node in given or node.target is constant:
                    self._values[node] = given[node] if node in given else node.meta["real"]
                elif node.target is keep_gradient:
                    self._values[node] = args[0]
                else:
                    self._values[node] = node.target(*args, **kwargs)

    def _operand(self, operand: Any) -> Any:
        if isinstance(operand, SYMBOLIC):
            return operand.node.pytype(self._value(operand.node.expr))
        return self._values[operand] if isinstance(operand, Node) else operand


def _is(node: Node, symbol: sympy.Symbol) -> bool:
    """Torch reads a bool as a test of an integer."""
    number = node.meta["val"]
    return isinstance(number, torch.SymBool) and symbol in number.node.expr.free_symbols
