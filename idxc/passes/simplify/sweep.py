"""One walk down a function, which applies rules to each op and to the ops that they make."""

from __future__ import annotations

from collections.abc import Callable, Hashable
from typing import Any, TypeAlias

from xdsl.ir import Block, Operation, SSAValue
from xdsl.rewriter import InsertPoint

from idxc.dialects.base import IdxOp
from idxc.dialects.builder import Builder, erase_dead_ops
from idxc.dialects.data_sizes import BindSizeOp
from idxc.dialects.elementwise import ConstantOp
from idxc.dialects.rewiring import Rewiring
from idxc.dialects.shapes import RequireOp
from idxc.dialects.sizes import is_never_negative

# A rule gives a value to stand for the op's result, or None if it does not apply.
Rule: TypeAlias = "tuple[type[IdxOp], Callable[[Sweep, Any], SSAValue | None]]"

# How far a rule looks up a chain of ops, and how deeply rules may call each other.
REACH = 32
_COMMUTATIVE = {f"idx.{name}" for name in ("add", "mul", "and", "or", "xor", "eq", "ne")}


class RuleSet(dict[type[IdxOp], list[Callable[["Sweep", Any], SSAValue | None]]]):
    """For each kind of op, its rules in order."""

    def __init__(self, *rules: Rule) -> None:
        self.rules = rules

    def __missing__(self, kind: type[IdxOp]) -> list[Callable[[Sweep, Any], SSAValue | None]]:
        self[kind] = [rule for base, rule in self.rules if issubclass(kind, base)]
        return self[kind]


class Sweep(Builder):
    """The builder that rules are given: whatever it makes is itself simplified and shared."""

    def __init__(self, block: Block, rules: RuleSet, counts_uses: bool = True) -> None:
        super().__init__(InsertPoint.at_start(block))
        self.block, self.rules, self.counts_uses = block, rules, counts_uses
        self.known: dict[Hashable, SSAValue] = {}
        self.memo: dict[Operation, Any] = {}  # for rules that would otherwise reread a long op
        self.depth = 0

    def run(self) -> bool:
        """Returns whether anything changed."""
        erase_dead_ops(self.block)
        has_changed = False
        with Rewiring() as rewiring:
            for op in list(self.block.ops):
                rewiring.settle(op)
                # Kernels are left alone: xDSL's comparison of regions overlooks inner result types.
                if isinstance(op, IdxOp) and op.results and not op.regions:
                    self.point, self.location = InsertPoint.before(op), op.location
                    if (value := self._simplest(op)) is not op.result:
                        rewiring.replace_op(op, value)
                        has_changed = True
        self._erase_idle_requirements()
        erase_dead_ops(self.block)
        return has_changed

    def insert(self, op: IdxOp) -> SSAValue:
        super().insert(op)
        outer, self.point = self.point, InsertPoint.before(op)
        self.depth += 1
        value = self._simplest(op)
        self.depth -= 1
        self.point = outer
        if value is not op.result:
            self.block.erase_op(op)
        return value

    def is_only_use(self, value: SSAValue) -> bool:
        """Whether a rule may rebuild this operand without its work being done twice."""
        return self.counts_uses and value.has_one_use()

    def _simplest(self, op: IdxOp) -> SSAValue:
        key = _identity(op)
        if (value := self.known.get(key)) is None:
            rules = self.rules[type(op)] if self.depth < REACH else ()
            rewritten = (value for rule in rules if (value := rule(self, op)) is not None)
            value = self.known[key] = next(rewritten, op.result)
        return value

    def _erase_idle_requirements(self) -> None:
        tested = set[Hashable]()
        for op in list(self.block.ops):
            if isinstance(op, RequireOp):
                if op.margin in tested or is_never_negative(op.margin):
                    self.block.erase_op(op)
                else:
                    tested.add(op.margin)
            elif isinstance(op, BindSizeOp):
                if (op.size, op.count) in tested:
                    self.block.erase_op(op)
                else:
                    tested.add((op.size, op.count))


def _identity(op: IdxOp) -> Hashable:
    if isinstance(op, ConstantOp):  # by its text, since 0.0 == -0.0 and nan != nan
        return repr(float(op.value) if op.dtype.is_float else op.value), op.result.type
    operands = frozenset(op.operands) if op.name in _COMMUTATIVE else tuple(op.operands)
    properties = frozenset(item for item in op.properties.items() if item[0] != "origin")
    return op.name, operands, properties, op.result.type
