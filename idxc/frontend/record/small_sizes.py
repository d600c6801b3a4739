"""Finds the sizes below 2 at which a trace does not hold.

Torch traces as if every size were at least 2, and leaves no guard for what follows from that, such
as `len(x) != 0` or the shape of `x.squeeze()`. So each comparison that the model makes, and each of
its calls of torch, is tried again at sizes 0 and 1, the calls on tensors that have no data.
"""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from itertools import combinations, islice, product
from typing import Any, NamedTuple

import sympy
import torch
from torch import SymBool, SymFloat, SymInt, Tensor
from torch.fx import Graph, Node
from torch.fx.experimental.symbolic_shapes import ShapeEnv, free_symbols, statically_known_true
from torch.overrides import TorchFunctionMode

from idxc import torch_private as private
from idxc.frontend.locations import is_framework_file
from idxc.frontend.record.effects import apart_from_caller
from idxc.frontend.rules.registry import RULES, OpClass
from idxc.frontend.rules.symbols import SYMBOLIC
from idxc.torch_private import tree_flatten, tree_leaves, tree_map_only, tree_unflatten

Sizes = Mapping[sympy.Symbol, int]
# Sizes are tried in every combination up to this many, and beyond that singly and all together.
MAX_COMBINED = 3
# What a symbolic number may answer from its range alone.
_QUESTIONS = "__eq__", "__ne__", "__lt__", "__le__", "__gt__", "__ge__", "__bool__"
# These may give back an operand, and record no op, only because of its range.
_MAY_FOLD = {"__getitem__", "sym_max", "sym_min"}
# On no rows these leave their running statistics alone, and their decomposition does not.
_NORMS = {"batch_norm", "instance_norm"}


class SmallSizes(TorchFunctionMode):
    """Notes what a model does with sizes while `graph` records it."""

    def __init__(self, graph: Graph, shape_env: ShapeEnv) -> None:
        super().__init__()
        self.graph, self.shape_env = graph, shape_env
        # For each thing done: the values whose sizes it met, and whether it holds at given sizes.
        self.trials: dict[Any, tuple[Any, Callable[[Sizes], bool]]] = {}

    @contextmanager
    def watching(self) -> Iterator[None]:
        asked = product((SymInt, SymFloat), _QUESTIONS)
        originals = {(kind, name): getattr(kind, name) for kind, name in asked}
        try:
            for (kind, name), original in originals.items():
                setattr(kind, name, self._noting(name, original))
            with self:
                yield
        finally:
            for (kind, name), original in originals.items():
                setattr(kind, name, original)

    def _noting(self, name: str, original: Callable[..., Any]) -> Callable[..., Any]:
        def ask(*operands: Any) -> Any:
            answer, asker = original(*operands), sys._getframe(1).f_code.co_filename
            if operands[0].node.shape_env is self.shape_env and not is_framework_file(asker):
                self._note_answer(name, operands, answer)
            return answer

        return ask

    def _note_answer(self, name: str, operands: tuple[Any, ...], answer: Any) -> None:
        if answer is NotImplemented:
            return
        is_true = statically_known_true(answer)

        def holds(sizes: Sizes) -> bool:
            return getattr(float, name)(*(float(_at(sizes, n)) for n in operands)) is is_true

        # For any other answer torch leaves a guard, if the model acts on it.
        if is_true or statically_known_true(torch.sym_not(answer)):
            self.trials[name, str(operands)] = operands, holds

    def __torch_function__(
        self, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        before, call = len(self.graph.nodes), (args, kwargs or {})
        with private.without_overrides():
            # A slice may hold sizes, and a tensor may be about to change its shape.
            leaves, spec = tree_flatten(tree_map_only(slice, _Slice.of, call))
            given = tree_map_only(Tensor, _Blank, leaves)
        result = func(*args, **call[1])
        added = [*islice(reversed(self.graph.nodes), len(self.graph.nodes) - before)]
        name = getattr(func, "__name__", "")
        is_pointwise = all(torch.Tag.pointwise in getattr(n.target, "tags", ()) for n in added)
        if is_pointwise and name not in _MAY_FOLD:
            return result
        with private.without_overrides():
            shapes = _shapes(result)
            needs_rows = name in _NORMS and _updates(*call)
        checks_itself = any(map(_is_indexing, added))

        def holds(sizes: Sizes) -> bool:
            operands = tree_unflatten([_at(sizes, leaf) for leaf in given], spec)
            args, kwargs = tree_map_only(_Slice, lambda ends: slice(*ends), operands, _is_slice)
            try:
                found = _shapes(func(*args, **kwargs))
            except Exception:
                return checks_itself
            has_rows = not needs_rows or args[0].numel() > 0
            return has_rows and all(map(partial(_agree, sizes), found, shapes))

        values = [leaf.shape if isinstance(leaf, _Blank) else leaf for leaf in given]
        self.trials[func, str(spec), str(given)] = values, holds
        return result

    def excluded(self) -> list[Sizes]:
        """The least sets of sizes that are enough for the trace not to hold."""
        found: list[Sizes] = []
        with apart_from_caller(), torch.no_grad(), torch.random.fork_rng(devices=()):
            for values, holds in self.trials.values():
                numbers = [value for value in tree_leaves(values) if isinstance(value, SYMBOLIC)]
                self._try(sorted(free_symbols(numbers), key=str), holds, found)
        return found

    def _try(self, symbols: list[Any], holds: Callable[[Sizes], bool], found: list[Sizes]) -> None:
        env: Any = self.shape_env
        hints = {s: env.create_symintnode(s, hint=None).node.hint for s in symbols}
        least = {s: 2 if hints[s] is None else int(env.var_to_range[s].lower) for s in symbols}
        guards = [guard.expr.xreplace(env.replacements) for guard in env.guards] if symbols else []

        def is_allowed(sizes: Sizes) -> bool:
            return not any(guard.xreplace(sizes) == sympy.false for guard in guards)

        free = [s for s in symbols if hints[s] is not None and least[s] == 2]
        # What fails at ordinary sizes too, as a mask does, is beyond tensors that have no data.
        starts = (least, {s: hints[s] or 2 for s in symbols}) if free else ()
        ordinary = next((sizes for sizes in starts if is_allowed(sizes) and holds(sizes)), None)
        for small in _small_sizes(free) if ordinary else ():
            sizes = {**(ordinary or {}), **small}
            is_known = any(known.items() <= small.items() for known in found)
            if not is_known and is_allowed(sizes) and not holds(sizes):
                found.append(small)


class _Blank:
    """What is known of a tensor, apart from its data and its strides."""

    def __init__(self, tensor: Tensor) -> None:
        self.shape, self.dtype = [*tensor.shape], tensor.dtype

    def __repr__(self) -> str:
        return f"{self.dtype}{self.shape}"


class _Slice(NamedTuple):
    start: Any
    stop: Any
    step: Any

    @staticmethod
    def of(given: slice) -> _Slice:
        return _Slice(given.start, given.stop, given.step)


def _is_slice(value: Any) -> bool:
    return isinstance(value, _Slice)


def _at(sizes: Sizes, value: Any) -> Any:
    if isinstance(value, _Blank):
        return torch.empty([_at(sizes, n) for n in value.shape], dtype=value.dtype, device="meta")
    if isinstance(value, SYMBOLIC):
        kind = int if isinstance(value, SymInt) else bool if isinstance(value, SymBool) else float
        return kind(value.node.expr.xreplace({s: sympy.Integer(n) for s, n in sizes.items()}))
    return torch.device("meta") if isinstance(value, torch.device) else value


def _shapes(result: Any) -> list[list[Any]]:
    """A result that is a size counts as a shape."""
    leaves = [leaf for leaf in tree_leaves(result) if isinstance(leaf, Tensor | SymInt | int)]
    return [[*leaf.shape] if isinstance(leaf, Tensor) else [leaf] for leaf in leaves]


def _agree(sizes: Sizes, found: list[int], traced: list[Any]) -> bool:
    return free_symbols(traced) <= sizes.keys() and found == [_at(sizes, n) for n in traced]


def _updates(args: Any, kwargs: Mapping[str, Any]) -> bool:
    """Whether a norm uses its input's own statistics."""
    return any(value is True for value in (*args[:6], *kwargs.values()))


def _is_indexing(node: Node) -> bool:
    """A module tests each index itself, and needs rows only if there is one."""
    return node.target in RULES and RULES[node.target].kind is OpClass.INDEXING


def _small_sizes(symbols: list[Any]) -> Iterable[Sizes]:
    """Fewer symbols come first."""
    for count in range(1, len(symbols) + 1) if len(symbols) <= MAX_COMBINED else [1]:
        for some, values in product(combinations(symbols, count), product((0, 1), repeat=count)):
            yield dict(zip(some, values, strict=True))
    if len(symbols) > MAX_COMBINED:
        yield from (dict.fromkeys(symbols, value) for value in (0, 1))
