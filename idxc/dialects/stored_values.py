"""A kernel's constraint C8: what it stores depends neither on chunks nor on which stage runs.

A GPU chooses the length of a chunk at each launch, and the CPU chooses a stage. So the verifier
runs each stage symbolically, for an empty, a short and a long segment, and compares the formulas
that it stores. Equal formulas get equal numbers.
"""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

from xdsl.ir import Block, Operation, SSAValue

from idxc.dialects import schedule as sched
from idxc.dialects.dtypes import I64, DType
from idxc.dialects.elementwise import ConstantOp
from idxc.dialects.schedule import accumulator_of, element_of, require_of, scopes_between


class _Chunk(NamedTuple):
    """What each `sched.if` finds."""

    any: bool = True
    filled: bool = True
    first: bool = True
    whole: bool = True

    @property
    def empty(self) -> bool:
        return not self.filled


class _Place(NamedTuple):
    buffer: SSAValue
    coordinates: tuple[int, ...]
    pieces: frozenset[tuple[int, int, int]]
    is_per_entry: bool


class _Term(NamedTuple):
    formula: int
    is_per_entry: bool


_Stored = dict[_Place, int]
_SHORT = _Chunk()
_EMPTY = (_Chunk(filled=False), _Chunk(any=False, filled=False))


def verify_stored_values(kernel: sched.KernelOp) -> None:
    if len(kernel.stages) == 1 and not any(sched.inside(kernel, sched.ChunksOp)):
        return
    numbers: dict[Hashable, int] = {}
    mains = [stage for stage in kernel.stages if stage.kind == "main"]
    for stage in mains:
        _verify_chunks(stage, numbers)
    for when in dict.fromkeys(stage.when for stage in mains if stage.when != "always"):
        general, shortcut = ([s for s in mains if s.when == each] for each in ("always", when))
        for chunk in (_SHORT, *_EMPTY):
            wanted, found = (_Run(numbers, chunk, stages).stored for stages in (general, shortcut))
            complaint = f"`when {when}` must store what the stages without `when` store"
            require_of(shortcut[0], _are_alike(wanted, found), 8, complaint)


def _are_alike(general: _Stored, shortcut: _Stored) -> bool:
    """Each piece of a row has a simpler formula than the whole, so there only buffers count."""
    is_cut = len({place.pieces for place in general if place.pieces}) > 1
    if is_cut and not any(place.pieces for place in shortcut):
        return {place.buffer for place in general} == {place.buffer for place in shortcut}
    return general == shortcut


def _verify_chunks(main: sched.StageOp, numbers: dict[Hashable, int]) -> None:
    short, _, _ = (_Run(numbers, chunk, [main]) for chunk in (_SHORT, *_EMPTY))
    first, later = (_Run(numbers, _Chunk(first=f, whole=False), [main]) for f in (True, False))
    is_steady = first.saved == later.saved
    for place in first.stored.keys() | later.stored.keys():
        if place.is_per_entry or place in later.stored:
            is_steady &= first.stored.get(place) == later.stored.get(place)
    require_of(main, is_steady, 8, "a segment's later chunks must do as its first does")
    if isinstance(fix_up := main.next_op, sched.StageOp) and fix_up.kind == "fix_up":
        first.run_block(fix_up.body)
        require_of(fix_up, first.has_merged, 8, "a fix_up must merge what was saved")
    require_of(main, first.has_merged or not first.save, 8, "no fix_up merges what it saves")
    complaint = "must store the same for a segment of several chunks as for a segment of one"
    require_of(main, first.stored == short.stored, 8, complaint)


def _sharing(op: sched.TotalsOp) -> Hashable:
    """What a save and its merge must agree on."""
    loops: list[Hashable] = []
    for scope in sched.scopes_around(op):
        if isinstance(scope, sched.ParallelOp):
            loops.append((scope.axes, scope.tile, scope.along))
        elif isinstance(scope, sched.SegmentsOp):
            loops.append((scope.chunk, scope.merged))
    made = map(accumulator_of, op.arrays)
    return tuple(loops), tuple((each.kind, each.axes, each.array.type) for each in made)


class _Run:
    def __init__(
        self, numbers: dict[Hashable, int], chunk: _Chunk, stages: Sequence[sched.StageOp]
    ) -> None:
        self.numbers, self.chunk = numbers, chunk
        self.entry = frozenset(stages[0].kernel.axes_of("entry"))
        self.values: dict[SSAValue, Any] = {}  # a number; an accumulator's terms; a table's load
        self.stored: _Stored = {}
        self.save: sched.SaveOp | None = None
        self.saved: list[list[_Term]] = []
        self.has_merged = False
        for stage in stages:
            self.run_block(stage.body)

    def number(self, *formula: Hashable) -> int:
        return self.numbers.setdefault(formula, len(self.numbers))

    def constant(self, value: float, dtype: DType) -> int:
        return self.number(dtype, repr(float(value) if dtype.is_float else int(value)))

    def run_block(self, block: Block) -> None:
        for op in block.ops:
            if isinstance(op, sched.ScopeOp):
                self._scope(op)
            elif op.results:
                self.values.update(dict.fromkeys(op.results, self._value(op)))
            else:
                self._effect(op)

    def _scope(self, op: sched.ScopeOp) -> None:
        self.values.update((at, self.number(axis)) for axis, at in op.positions.items())
        if isinstance(op, sched.IfOp) and not getattr(self.chunk, op.condition):
            if op.otherwise:
                self.run_block(op.otherwise.block)
        elif self.chunk.filled or self.entry.isdisjoint(op.fixes):
            self.run_block(op.body)
        if isinstance(op, sched.TableOp):
            self.values[op.table] = op

    def _total(self, op: Operation, array: SSAValue) -> int:
        if not isinstance(made := array.owner, sched.AccumulatorOp):
            return int(self.values[array])
        terms, dtype = self.values[array], element_of(array)
        is_in_chunk = any(isinstance(s, sched.ChunksOp) for s in sched.scopes_around(made))
        is_partial = is_in_chunk and any(term.is_per_entry for term in terms)
        require_of(op, self.chunk.whole or not is_partial, 8, "reads one chunk's partial result")
        if not terms:
            return self.constant(dtype.identity(made.kind), dtype)
        return self.number(made.kind, *terms)

    def _value(self, op: Operation) -> Any:
        inputs = [self.values.get(operand, operand) for operand in op.operands]
        match op:
            case ConstantOp():
                return self.constant(op.value, op.dtype)
            case sched.AccumulatorOp():
                return []
            case sched.ReadOp() | sched.TransposeOp():
                return self._total(op, op.array)
            case sched.LoadOp():
                return self.number(op.name, *inputs)
            case sched.LookupOp():
                table, key = inputs
                at = [self.values[coordinate] for coordinate in table.first.coordinates]
                start = at[table.dimension]
                at[table.dimension] = key if start == self.constant(0, I64) else (start, key)
                return self.number(sched.LoadOp.name, table.first.buffer, *at)
        return self.number(op.name, *op.result_types, frozenset(op.properties.items()), *inputs)

    def _effect(self, op: Operation) -> None:
        match op:
            case sched.WriteOp():
                self.values[op.array] = self.values[op.value]
            case sched.AccumulateOp():
                self._accumulate(op)
            case sched.StoreOp():
                at = tuple(self.values[coordinate] for coordinate in op.at)
                is_per_entry = not self.entry.isdisjoint(sched.fixed_axes(op))
                place = _Place(op.buffer, at, _pieces(sched.scopes_around(op)), is_per_entry)
                earlier = self.stored.get(place, ()) if op.atomic else None
                self.stored[place] = self.number("store", earlier, self.values[op.value])
            case sched.SaveOp():
                require_of(op, not self.chunk.whole, 8, "a segment of one chunk has no fix-up")
                require_of(op, self.save is None, 8, "a chunk is saved once")
                self.save, self.saved = op, [[*self.values[array]] for array in op.arrays]
            case sched.MergeOp():
                fits = self.save is not None and _sharing(self.save) == _sharing(op)
                require_of(op, fits, 8, "needs a sched.save of like accumulators, in like loops")
                is_sum = all(term.is_per_entry for terms in self.saved for term in terms)
                require_of(op, is_sum, 8, "would count a term once for each chunk")
                for array, terms in zip(op.arrays, self.saved, strict=True):
                    self.values[array] += terms
                self.has_merged = True

    def _accumulate(self, op: sched.AccumulateOp) -> None:
        made = accumulator_of(op.array)
        between = scopes_between(made, op)
        over = [axis for scope in between for axis in scope.fixes if axis not in made.axes]
        keys = (self.values[s.segment] for s in between if isinstance(s, sched.InSegmentOp))
        factors = (self.values[factor] for factor in op.operands[1:])
        is_final = any(isinstance(scope, sched.ForOp) and scope.final for scope in between)
        formula = self.number(tuple(factors), tuple(over), tuple(keys), _pieces(between), is_final)
        self.values[op.array].append(_Term(formula, not self.entry.isdisjoint(over)))


def _pieces(scopes: Sequence[sched.ScopeOp]) -> frozenset[tuple[int, int, int]]:
    return frozenset((s.along, s.start, s.stop) for s in scopes if isinstance(s, sched.PieceOp))
