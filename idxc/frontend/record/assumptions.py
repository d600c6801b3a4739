"""Lets a recording go on past a question about data, with the answer that its example gives.

Each answer is a fact, which the module tests at every call.
"""

from __future__ import annotations

import sys
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import sympy
import torch
from torch import SymInt, Tensor
from torch.fx import Node
from torch.fx.experimental.symbolic_shapes import GuardOnDataDependentSymNode
from torch.fx.node import map_aggregate

from idxc import torch_private as private
from idxc.frontend.locations import at_line
from idxc.frontend.record.effects import apart_from_caller
from idxc.frontend.record.recorder import Recorder, aten, constant, keep_gradient
from idxc.frontend.record.standins import StandIns
from idxc.frontend.rules.symbols import SYMBOLIC, symbols_held
from idxc.torch_private import first_symbol

MAX_QUESTIONS = 256  # or a `while` on data could be unrolled for good


class Assumptions:
    def __init__(self, stand_ins: StandIns) -> None:
        self.stand_ins, self.env = stand_ins, stand_ins.shape_env
        self.recorder: Recorder = stand_ins.recorder
        self.facts: dict[sympy.Basic, str] = {}  # each with the line that asked
        # Numbers that were read from a tensor to make a size, each with the size that it equals.
        self.sizes: dict[sympy.Symbol, sympy.Expr] = {}
        self._values: dict[Node, Any] = {}
        self._numbers: dict[sympy.Symbol, Any] = {}

    @contextmanager
    def answering(self) -> Iterator[None]:
        original = private.evaluator_of(self.env)

        def evaluate(expr: Any, *args: Any, **kwargs: Any) -> Any:
            try:
                return original(expr, *args, **kwargs)
            except GuardOnDataDependentSymNode:
                if len(self.facts) >= MAX_QUESTIONS:
                    raise
            answer = self._value(expr)
            is_truth = answer in (sympy.true, sympy.false)
            self._note((expr if answer else ~expr) if is_truth else sympy.Eq(expr, answer))
            return answer

        self.recorder.on_result = self._settle_sizes
        with private.evaluating_with(self.env, evaluate):
            yield

    def _note(self, fact: sympy.Basic) -> None:
        stack = traceback.walk_stack(sys._getframe())
        frames = [(frame.f_code.co_filename, line) for frame, line in stack][::-1]
        start = max((k for k, (file, _) in enumerate(frames) if "/record/trace" in file), default=0)
        self.facts.setdefault(fact, at_line(frames[start:]))

    def _settle_sizes(self, result: Tensor) -> None:
        """A module has no sizes but its arguments', so a count from data must be one, or fixed."""
        shape: Any = result.shape
        sizes = (size.node.expr for size in shape if isinstance(size, SymInt))
        unknown = {
            s for size in sizes for s in size.free_symbols
        } - self.env.backed_var_to_val.keys()
        for node in self._items() if unknown else ():
            if (symbol := first_symbol(node.meta["val"])) in unknown:
                value, known = self._value(symbol), self.env.backed_var_to_val.items()
                equal = (s - gap for gap in (0, 1) for s, size in known if size - gap == value)
                self.sizes[symbol] = self.env.replace(next(equal, value))
                self._note(sympy.Eq(symbol, self.sizes[symbol], evaluate=False))
                private.rename_size(self.env, symbol, self.sizes[symbol])

    def _items(self) -> list[Node]:
        graph, target = self.recorder.graph, aten._local_scalar_dense.default
        nodes = graph.find_nodes(op="call_function", target=target)
        return [node for node in nodes if isinstance(node.meta["val"], SYMBOLIC)]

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
