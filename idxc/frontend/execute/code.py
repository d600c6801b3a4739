"""Straight-line Python that is being written. Values never become text: they are held by name."""

from __future__ import annotations

import math
import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import sympy
import torch

from idxc.errors import UnsupportedError
from idxc.frontend.rules.symbols import SYMBOLIC, python_source, symbols_held
from idxc.jit.compiled import debug_level
from idxc.torch_private import tree_flatten, tree_unflatten

Known = Callable[[Any], str | None]


class Code:
    def __init__(self) -> None:
        self.lines: list[str] = []
        self.scope: dict[str, Any] = {"math": math, "torch": torch}
        self.holders: dict[sympy.Symbol, str] = {}  # how to read each symbol
        self._reads: dict[sympy.Symbol, str] = {}  # those that the function reads as it starts
        self._count = 0
        self.assumed: list[sympy.Basic] = []  # each is tested as soon as its symbols are known

    def hold(self, value: Any) -> str:
        self.scope[name := f"held{len(self.scope)}"] = value
        return name

    def assign(self, source: str) -> str:
        self._count += 1
        self.lines.append(f"v{self._count} = {source}")
        return f"v{self._count}"

    @contextmanager
    def block(self, header: str) -> Iterator[None]:
        self.lines.append(header)
        start = len(self.lines)
        yield
        self.lines[start:] = [f"    {line}" for line in self.lines[start:] or ["pass"]]

    def offer(self, value: Any, source: str) -> None:
        """An argument, from which symbols can be read if they are needed."""
        self.holders = {s: source + a for s, a in symbols_held(value).items()} | self.holders

    def bind(self, value: Any, source: str, lines: list[str] | None = None) -> None:
        """Reads now whatever symbols are new in a value that has just been computed."""
        held = symbols_held(value)
        if isinstance(value, torch.SymBool):  # Torch reads a bool as a test of an integer.
            expr = value.node.expr
            held |= {s: "" for s in expr.free_symbols if expr == sympy.Eq(s, 1)}
        for symbol, access in held.items():
            if symbol not in self.holders:
                (lines or self.lines).append(f"{symbol} = {source}{access}")
                self.holders[symbol] = str(symbol)
        for fact in [fact for fact in self.assumed if fact.free_symbols <= self.holders.keys()]:
            self.assumed.remove(fact)
            error = f"{self.hold(UnsupportedError)}({self.hold(f'it was recorded for {fact}')})"
            self.lines.append(f"if not {self.expression(fact)}: raise {error}")

    def expression(self, expr: sympy.Basic) -> str:
        def spell(symbol: sympy.Symbol) -> str:
            if symbol not in self.holders:
                raise UnsupportedError(f"nothing at hand gives the size {symbol}")
            if self.holders[symbol] != str(symbol):
                self._reads[symbol] = self.holders[symbol]
            return str(symbol)

        return f"({python_source(expr, spell)})"

    def build(self, item: Any, known: Known) -> str:
        """Python that makes `item` again. `known` spells tensors and nodes, and may spell more."""
        if (source := known(item)) is not None:
            return source
        if isinstance(item, SYMBOLIC):
            return self.expression(item.node.expr)
        if item is None or type(item) in (int, bool):
            return repr(item)
        if type(item) in (tuple, torch.Size) or isinstance(item, list):
            items = "".join(f"{self.build(part, known)}, " for part in item)
            if isinstance(item, list):
                return f"[{items}]"
            return f"({items})" if type(item) is tuple else f"torch.Size([{items}])"
        if type(item) is dict:
            pairs = (f"{self.hold(key)}: {self.build(v, known)}, " for key, v in item.items())
            return "{" + "".join(pairs) + "}"
        leaves, spec = tree_flatten(item)
        if spec.is_leaf():
            return self.hold(item)
        return f"{self.hold(tree_unflatten)}({self.build(leaves, known)}, {self.hold(spec)})"

    def call(self, target: Any, args: Any, kwargs: Mapping[str, Any], known: Known) -> str:
        arguments = [self.build(argument, known) for argument in args]
        arguments += [f"{name}={self.build(value, known)}" for name, value in kwargs.items()]
        return f"{self.hold(target)}({', '.join(arguments)})"

    def define(self, parameters: str) -> Callable[..., Any]:
        reads = [f"{symbol} = {source}" for symbol, source in self._reads.items()]
        source = "\n    ".join([f"def run({parameters}):", *reads, *self.lines])
        if debug_level() > 1:
            held = {k: getattr(v, "__name__", v) for k, v in self.scope.items() if callable(v)}
            print(f"# ----- idxc: with {held}\n{source}", file=sys.stderr, flush=True)
        self.scope["__name__"] = __name__
        exec(compile(source, "<idxc program>", "exec"), self.scope)
        function: Callable[..., Any] = self.scope["run"]
        return function
