"""Sizes that come from data, in Dynamo's graph: what its trace took for granted about them.

Dynamo cannot guard on data. So the graph tests each such fact once it has the sizes, and if one is
false it undoes its effects, and has the frame start again with graph breaks.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import sympy
import torch
from torch import SymInt, Tensor
from torch.fx import Graph, Node
from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols

from idxc import torch_private as private
from idxc.frontend.execute.code import Code
from idxc.frontend.execute.steps import share_memory
from idxc.frontend.record.effects import is_plain, plain_tensors
from idxc.frontend.rules.symbols import SYMBOLIC, symbols_held
from idxc.frontend.split.hoist import inputs_at_risk
from idxc.frontend.split.mask_positions import Repeats
from idxc.frontend.split.nodes import LEFT, SIZE_DEPENDS, bound_by, example_of, name_of
from idxc.frontend.split.small_counts import doubted
from idxc.frontend.split.stretches import Between, SplitGraph
from idxc.torch_private.dynamo import BreakAtMasks, WrongGuessError, assume

_ASSERTIONS = ("_assert_scalar", "_check", "sym_constrain_range", "sym_constrain_range_for_size")


def _unknown_sizes(nodes: Iterable[Node]) -> set[Any]:
    examples = private.tree_leaves([example_of(node) for node in nodes])
    return set(free_unbacked_symbols([v for v in examples if isinstance(v, (Tensor, *SYMBOLIC))]))


def has_unknown_size(nodes: Iterable[Node]) -> bool:
    """Whether any of Dynamo's nodes has or takes a size that depends on data."""
    return bool(_unknown_sizes(n for node in nodes for n in (node, *node.all_input_nodes)))


def _shape_env() -> Any:
    return private.TracingContext.get().fake_mode.shape_env


def _needing_rows(node: Node) -> list[SymInt]:
    return [size for size in doubted(node) if free_unbacked_symbols(size)]


def assumes_sizes(graph: Graph) -> bool:
    """Whether Dynamo has taken for granted that a mask selects several rows, or as many as another.

    Eager would squeeze or broadcast a single row, and has its own errors for none.
    """
    has_facts = any(_shape_env().deferred_runtime_asserts.values())
    return has_facts or any(map(_needing_rows, graph.nodes))


def leave_what_needs_rows(graph: Graph) -> None:
    """Where the frame cannot start again, torch runs the ops that differ on one row or on none.

    After a `squeeze` even the ranks are in doubt, so it also runs all that follows from one.
    """
    doubtful: set[Node] = set()
    for node in graph.nodes:
        needs_rows = bool(_needing_rows(node))
        is_squeeze = needs_rows and name_of(node).startswith("squeeze")
        if is_squeeze or not doubtful.isdisjoint(node.all_input_nodes):
            doubtful.add(node)
        if needs_rows or node in doubtful:
            node.meta[LEFT] = "it depends on whether a mask selects several rows"


def drop_assertions(graph: Graph) -> None:
    for node in reversed(graph.nodes):
        is_number = isinstance(example_of(node), torch.SymBool) and not bound_by(node)
        is_assertion = name_of(node).partition(".")[0] in _ASSERTIONS
        if node.op == "call_function" and (is_assertion or is_number) and not node.users:
            graph.erase_node(node)


class Guesses:
    """It takes the place of Dynamo's assertions in the graph."""

    def __init__(self, graph: Graph, repeats: Repeats) -> None:
        self.graph, self.env, self.repeats = graph, _shape_env(), repeats
        drop_assertions(graph)
        tensors = plain_tensors([example_of(node) for node in graph.nodes])
        in_sizes = free_unbacked_symbols([tensor.shape for tensor in tensors])
        self.numbers = {
            s for n in graph.nodes if not plain_tensors(example_of(n)) for s in bound_by(n)
        }
        for node in graph.nodes:
            if isinstance(number := example_of(node), SymInt) and number.node.expr in in_sizes:
                assume(number >= 0)  # so that it can be a name in the dialect's sizes
            for size in _needing_rows(node):
                assume(size > 1)
        self.traced = set(self.env.var_to_range)  # Recording may make others, and then drops them.
        changed, alike = inputs_at_risk(graph)
        self.are_inputs_apart = all(is_plain(fake) for fake in map(example_of, changed + alike))
        self.at_risk = (changed, alike) if alike and self.are_inputs_apart else None

    @property
    def can_be_wrong(self) -> bool:
        return bool(self.at_risk or self.facts())

    def unify(self) -> None:
        """Sizes that are taken to be equal get one name: that of the first to be read."""
        order = {s: k for k, node in enumerate(self.graph.nodes) for s in bound_by(node)}
        for fact in self.facts():
            fact = self.env.replace(fact)
            symbols = sorted(fact.free_symbols, key=lambda s: order.get(s, -1))
            if isinstance(fact, sympy.Eq) and len(symbols) == 2 and symbols[0] in order:
                first, later = symbols
                if sympy.expand(fact.lhs - fact.rhs) in (first - later, later - first):
                    private.rename_size(self.env, later, first)

    def facts(self) -> list[sympy.Basic]:
        env = self.env
        facts = [each.expr for group in env.deferred_runtime_asserts.values() for each in group]
        equal = ((a, b) for a, b in env.replacements.items() if free_unbacked_symbols(a))
        facts += [sympy.Eq(*pair) for pair in equal]
        for symbol in self.numbers:
            bounds = env.var_to_range[symbol]
            facts += [symbol >= bounds.lower] if abs(bounds.lower) < 1 << 62 else []
            facts += [symbol <= bounds.upper] if abs(bounds.upper) < 1 << 62 else []
        repeats = {symbol: sympy.sympify(equal) for symbol, equal in self.repeats.items()}
        facts = [fact.xreplace(repeats) for fact in facts if fact.free_symbols <= self.traced]
        return [fact for fact in dict.fromkeys(facts) if not self._is_certain(fact)]

    def _is_certain(self, fact: sympy.Basic) -> bool:
        sizes = fact.free_symbols - self.numbers
        return fact.xreplace({s: sympy.Dummy(nonnegative=True) for s in sizes}) is sympy.true

    def fail_on(self, values: dict[sympy.Symbol, int]) -> bool:
        """Whether the call that is traced already has other sizes than were guessed."""
        values = {**self.env.backed_var_to_val, **values}
        known = {symbol: sympy.sympify(value) for symbol, value in values.items()}
        return any(fact.xreplace(known) is sympy.false for fact in self.facts())

    def add_tests(self, parts: SplitGraph) -> int:
        """Puts each test where its last size is read. Gives how many parts lead up to the last."""
        facts, read, count = self.facts(), dict[sympy.Symbol, Node](), 0
        needed = {symbol for fact in facts for symbol in fact.free_symbols}

        def step(function: Callable[..., Any], *operands: Any) -> Between:
            with self.graph.inserting_before(self.graph.output_node()):
                return Between(
                    self.graph.call_function(function, operands), SIZE_DEPENDS, [], False
                )

        def after(node: Node) -> Iterator[Between]:
            for symbol, reader in _readers(node):
                if symbol in needed and symbol not in read:
                    yield (made := step(reader, node))
                    read[symbol] = made.node
            if ready := [fact for fact in facts if fact.free_symbols <= read.keys()]:
                facts[:] = [fact for fact in facts if not fact.free_symbols <= read.keys()]
                symbols = sorted({s for fact in ready for s in fact.free_symbols}, key=str)
                yield step(_test_of(ready, symbols), *map(read.__getitem__, symbols))

        rest, parts.parts = parts.parts, [made for node in parts.given for made in after(node)]
        if self.at_risk:
            changed, alike = self.at_risk
            parts.parts.append(step(_test_apart, len(changed), *changed, *alike))
        for part in rest:
            added = [*after(part.node)] if isinstance(part, Between) else []
            parts.parts += [part, *added]
            count = len(parts.parts) if added else count
        if facts:  # Such a size is read in the body of a higher-order op.
            raise BreakAtMasks(f"the graph cannot test that {facts[0]}")
        return count


def _readers(node: Node) -> Iterator[tuple[sympy.Symbol, Callable[[Any], Any]]]:
    """The sizes that a node is the first to have, each with what reads it from the node's value."""
    held = symbols_held(example_of(node)) if node.op == "placeholder" else {}
    for symbol, access in held.items():
        code = Code()
        code.lines.append(f"return value{access}")
        yield symbol, code.define("value")
    for symbol, path in bound_by(node).items():

        def read(value: Any, path: Any = path) -> Any:
            return private.read_path(value, path)

        yield symbol, read


def _test_apart(written: int, *inputs: Any) -> None:
    if share_memory(written, *inputs):
        raise WrongGuessError("an input that is written to shares memory with another")


def _test_of(facts: Sequence[sympy.Basic], symbols: Sequence[sympy.Symbol]) -> Callable[..., None]:
    code = Code()
    code.holders = {symbol: str(symbol) for symbol in symbols}
    for fact in facts:
        error = f"{code.hold(WrongGuessError)}({code.hold(f'it was traced for {fact}')})"
        code.lines.append(f"try: holds = {code.expression(fact)}")
        code.lines += ["except ZeroDivisionError: holds = False", f"if not holds: raise {error}"]
    return code.define(", ".join(map(str, symbols)))
