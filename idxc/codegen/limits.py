"""A printer knows some loop nests, and not all that verify. It refuses the others by name."""

from __future__ import annotations

import re
from collections.abc import Collection, Mapping
from typing import Any, ClassVar

from xdsl.ir import Block, Operation

from idxc.codegen.printer import KernelInfo
from idxc.dialects import schedule as sched
from idxc.dialects.locations import line_of
from idxc.errors import UnsupportedError

ANYWHERE = ".*"


class StageLimits:
    """Each op has a word, and its nest is the words of the loops around it, outermost first."""

    TARGET: ClassVar[str]

    def __init__(self, kernel: KernelInfo, stage: sched.StageOp) -> None:
        self.kernel, self.stage = kernel, stage
        self.ops: dict[str, list[Any]] = {}
        self.nests: dict[Operation, str] = {}
        self._gather(stage.body, "")

    def _gather(self, block: Block, nest: str) -> None:
        for op in block.ops:
            if op.name.startswith("sched."):
                word = self.word_of(op)
                self.ops.setdefault(word, []).append(op)
                self.nests[op] = nest
                inner = nest if word in ("if", "piece") else f"{nest} {word}".lstrip()
                for region in op.regions:
                    self._gather(region.block, inner)

    def word_of(self, op: Operation) -> str:
        """A target has its own words for its kinds of `sched.for`."""
        return op.name.removeprefix("sched.")

    def all_of(self, *words: str) -> list[Any]:
        return [op for word in words for op in self.ops.get(word, ())]

    def first_of(self, word: str) -> Any:
        return next(iter(self.all_of(word)), None)

    @classmethod
    def require(cls, op: Operation, holds: object, unless: str) -> None:
        if not holds:
            line = line_of(op.location)
            raise UnsupportedError(
                f"{line}{': ' * bool(line)}the {cls.TARGET} target cannot print {op.name} {unless}"
            )

    def require_places(
        self,
        places: Mapping[str, str],
        once: Collection[str] = (),
        unconditional: Collection[str] = (),
    ) -> None:
        """`places` has a pattern for the nests in which each word may stand."""
        places = {"size": ANYWHERE, "load": ANYWHERE, "check": ANYWHERE, "if": ANYWHERE, **places}
        for word, ops in self.ops.items():
            self.require(ops[0], word in places, "of this form in this kind of stage")
            self.require(ops[-1], word not in once or len(ops) == 1, "twice in one stage")
            for op in ops:
                parent = op.parent_op()
                is_guarded = word in unconditional and isinstance(
                    parent, sched.IfOp | sched.PieceOp
                )
                fits = re.fullmatch(places[word], self.nests[op]) and not is_guarded
                self.require(op, fits, f"inside this {parent.name}")

    def require_some(self, *words: str) -> None:
        for word in words:
            self.require(self.stage, word in self.ops, f"of this kind with no loop `{word}`")

    def require_last(self, op: Operation) -> None:
        self.require(op.next_op or op, op.next_op is None, f"after {op.name}")


def require_one_store_each(limits: type[StageLimits], stages: Collection[sched.StageOp]) -> None:
    """Nothing on a GPU orders two stores to one element, unless a `sched.if` picks one."""
    earlier: list[sched.StoreOp] = []
    for store in (op for stage in stages for op in sched.inside(stage, sched.StoreOp)):
        for other in (other for other in earlier if other.buffer is store.buffer):
            own, others = sched.branches_around(store), sched.branches_around(other)
            is_either = any(others.get(test, holds) != holds for test, holds in own.items())
            limits.require(store, is_either, "after another to the same buffer")
        earlier.append(store)
