"""Make several GEMMs one, where launches are costly.

Siblings `x @ a` and `x @ b` become slices of `x @ [a b]`, and `a @ u + b @ v` becomes
`[a b] @ [u; v]`. A kernel writes its piece of a concatenation in place, and any other piece is
copied, so products merge only where that moves no more memory than it saves.

In a gradient's function it leaves the backward part alone, since a cotangent may turn out to be
absent. So it runs again on the halves.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass

from xdsl.dialects.builtin import ModuleOp
from xdsl.dialects.func import FuncOp, ReturnOp
from xdsl.ir import Operation, OpResult, SSAValue
from xdsl.rewriter import InsertPoint, Rewriter

from idxc.autodiff.functions import body_of, live_ops, results_of
from idxc.autodiff.links import positions_of, primal_of
from idxc.dialects.builder import Builder, erase_dead_ops, functions
from idxc.dialects.data_sizes import stages_of
from idxc.dialects.elementwise import ElementwiseOp
from idxc.dialects.gemm import BmmOp
from idxc.dialects.kernels import inputs_of
from idxc.dialects.shapes import BroadcastOp, ViewOp, replaced, without
from idxc.dialects.sizes import Dim, product, total
from idxc.dialects.types import shape_of
from idxc.dialects.typical import estimate
from idxc.passes.base import IdxPass
from idxc.passes.instrumentation import applied, missed
from idxc.targets import Target

MAX_MERGED = 4  # all their operands and results are in memory at once
FREE_ELEMENTS = 1 << 15  # that take far less time to copy than a launch does
_COPIES_TOO_MUCH = "joining these products' operands would copy more than it saves"


class MergeProducts(IdxPass):
    name = "merge-products"
    summary = "Make one GEMM of several, where launches are costly"

    def run(self, module: ModuleOp, target: Target) -> None:
        for function in functions(module) if target.architecture.pays_for_launches else ():
            merger = _Merger()
            for op in reversed(_open_ops(function)):
                if is_sum(op.results) and not is_inner_sum(op.results[0]):
                    merger.merge_terms(op.results[0])
            erase_dead_ops(function.body.block)
            for siblings in _siblings(stages_of(_open_ops(function))[-1]):
                merger.merge_siblings(siblings)


def _open_ops(function: FuncOp) -> list[Operation]:
    if not primal_of(function, "vjp"):
        return body_of(function)
    results = results_of(function)
    return live_ops(function, results[: len(results) - len(positions_of(function, "inputs"))])


def _is_plain(op: object) -> bool:
    return isinstance(op, BmmOp) and op.plan is None and not op.unrolled


def is_sum(values: Sequence[SSAValue]) -> bool:
    return any(isinstance(v.owner, ElementwiseOp) and v.owner.function == "add" for v in values)


def is_inner_sum(value: SSAValue) -> bool:
    user = value.get_user_of_unique_use()
    return is_sum([value]) and user is not None and is_sum(user.results)


def _elements(value: SSAValue) -> int:
    return estimate(product(shape_of(value)), value)


@dataclass(frozen=True)
class _Member:
    """A GEMM, and the letter along which it would be joined to others."""

    op: BmmOp
    letter: str

    @property
    def axes(self) -> list[int]:
        """Where each of its three tensors has the letter, or -1."""
        return [letters.find(self.letter) for letters in self.op.letters]

    @property
    def form(self) -> Hashable:
        """Equal for those that differ only in their letters' names, and in that one's size."""
        names, sizes = list(dict.fromkeys(self.op.layout)), self.op.extents()
        others = tuple(size for letter, size in sizes.items() if letter != self.letter)
        return tuple(map(names.index, self.op.layout)), *self.axes, others, self.op.dtype


def _alike(members: Iterator[tuple[Hashable, _Member]]) -> Iterator[list[_Member]]:
    found: dict[Hashable, list[_Member]] = defaultdict(list)
    for key, member in members:
        found[key, member.form].append(member)
    for group in found.values():
        starts = range(0, len(group) - 1, MAX_MERGED)
        yield from (group[start : start + MAX_MERGED] for start in starts)


def _siblings(ops: Sequence[Operation]) -> Iterator[list[_Member]]:
    def members(op: BmmOp) -> Iterator[tuple[Hashable, _Member]]:
        *letters, result = op.letters
        for shared, own in zip((op.lhs, op.rhs), letters, strict=True):
            for letter in [letter for letter in result if letter not in own][:1]:
                yield (shared, _kind_of_bias(op, own, letter)), _Member(op, letter)

    gemms = (op for op in ops if isinstance(op, BmmOp) and _is_plain(op))
    return _alike(pair for op in gemms for pair in members(op))


def _kind_of_bias(op: BmmOp, shared: str, letter: str) -> Hashable:
    """Equal for siblings whose biases can be joined as they are, with no repeats written out."""
    if op.bias is None:
        return None
    if not isinstance(bias := op.bias.owner, BroadcastOp):
        return op
    repeats = {op.letters[2][axis] for axis in bias.axes}
    if letter in repeats:
        return bias.source, bias.axes
    return None if repeats == set(shared).intersection(op.letters[2]) else op


def _joined_bias(build: Builder, members: Sequence[_Member]) -> SSAValue | None:
    """A sibling with no bias gets zeros."""
    ops, axis = [member.op for member in members], members[0].axes[2]
    biases = [op.bias for op in ops if op.bias is not None]
    if not biases or axis < 0:
        return next(iter(biases), None)
    first = biases[0].owner
    assert isinstance(first, BroadcastOp)
    shape = replaced(first.shape, axis, total(op.shape[axis] for op in ops))
    if axis in first.axes:
        return build.broadcast(first.source, shape, first.axes)
    pieces = [
        op.bias.owner.source
        if op.bias is not None and isinstance(op.bias.owner, BroadcastOp)
        else build.constant(0, without(op.shape, first.axes), op.dtype)
        for op in ops
    ]
    joined = build.concat(pieces, axis - sum(repeat < axis for repeat in first.axes))
    return build.broadcast(joined, shape, first.axes)


class _Merger:
    def __init__(self) -> None:
        self.joined: dict[tuple[Sequence[SSAValue], int], SSAValue] = {}

    def merge_terms(self, total: SSAValue) -> None:
        terms = list(terms_of(total))
        gemms = (v.owner for v in terms if isinstance(v.owner, BmmOp) and v.has_one_use())
        candidates = (_Member(op, k) for op in gemms if _is_plain(op) for k in [*op.summed()][:1])
        assert isinstance(total, OpResult)
        build, count = Builder.before(total.op), len(terms)
        for alike in _alike((None, member) for member in candidates):
            # The sum of two biases would have to be rounded.
            spare = [member for member in alike if member.op.bias is not None][1:]
            if len(members := [member for member in alike if member not in spare]) < 2:
                continue
            # Each product less is a result that is neither written nor read.
            if self._copied(members) <= 2 * (len(members) - 1) * _elements(total) + FREE_ELEMENTS:
                applied(members[0].op, f"a sum of {len(members)} products is one product")
                merged = {member.op.result for member in members}
                terms = [*(v for v in terms if v not in merged), self._product(build, members)]
            else:
                missed(members[0].op, _COPIES_TOO_MUCH)
        if len(terms) < count:
            value, *rest = terms
            for term in rest:
                value = build.apply("add", value, term)
            total.replace_all_uses_with(value)

    def merge_siblings(self, members: list[_Member]) -> None:
        ops = [member.op for member in members]
        if any(op.parent is None for op in ops):
            return  # by its other operand, it has joined others
        shared = ops[0].operands[members[0].axes.index(-1)]
        if _elements(ops[0].result) > 2 * _elements(shared) + FREE_ELEMENTS:
            missed(ops[0], "a thin input is little to save, and wide results would be held longer")
            return
        # A function's results are whole buffers, so such a slice is copied.
        copied = self._copied(members) + 2 * sum(
            _elements(op.result) for op in ops if _is_returned(op.result)
        )
        if copied > (len(members) - 1) * _elements(shared) + FREE_ELEMENTS:
            missed(ops[0], _COPIES_TOO_MUCH)
            return
        if not _hoist(ops, filter(None, map(self.joined.get, self._pieces(members)))):
            missed(ops[0], "a sibling layer's operand waits for another product")
            return
        applied(ops[0], f"{len(ops)} layers on one input share a product")
        build, axis = Builder.before(ops[0]), members[0].axes[2]
        merged = self._product(build, members)
        start: Dim = 0
        windows = []
        for op in ops:
            windows.append(build.slice(merged, axis, start, op.shape[axis]))
            start += op.shape[axis]
        for op, window in zip(ops, windows, strict=True):
            Rewriter.replace_op(op, [], [window])

    def _pieces(self, members: Sequence[_Member]) -> Iterator[tuple[Sequence[SSAValue], int]]:
        for side, axis in enumerate(members[0].axes[:2]):
            yield tuple(member.op.operands[side] for member in members), axis

    def _copied(self, members: Sequence[_Member]) -> int:
        """The elements that are moved to concatenate the operands."""
        new = (key for key in self._pieces(members) if key[1] >= 0 and key not in self.joined)
        return sum(_elements(piece) * _trips(piece) for pieces, _ in new for piece in pieces)

    def _product(self, build: Builder, members: Sequence[_Member]) -> SSAValue:
        operands = []
        for pieces, axis in self._pieces(members):
            if axis < 0:
                operands.append(pieces[0])
                continue
            # Just after its last piece, it comes before whatever else would use it.
            joined = self.joined.get((pieces, axis))
            if joined is None:
                place = Builder(_after(pieces, members[0].op), build.location)
                joined = self.joined[pieces, axis] = place.concat(pieces, axis)
            operands.append(joined)
        bias = _joined_bias(build, members)
        return build.bmm(operands[0], operands[1], members[0].op.layout, bias=bias)


def terms_of(total: SSAValue) -> Iterator[SSAValue]:
    pending = [total]
    while pending:
        value = pending.pop()
        if isinstance(value, OpResult) and (value is total or is_inner_sum(value)):
            pending += reversed(value.op.operands)
        else:
            yield value


def _trips(piece: SSAValue) -> int:
    """An argument is read and written. What is written anyway can be written in its place."""
    source = piece
    while isinstance(source.owner, ViewOp):
        source = source.owner.source
    if not isinstance(source, OpResult) or _is_returned(source):
        return 2
    is_inlined = source.has_one_use() and not isinstance(source.op, BmmOp)
    return 0 if source is piece or is_inlined else 2


def _is_returned(value: SSAValue) -> bool:
    pending = [value]
    while pending:
        users = [use.operation for use in pending.pop().uses]
        if any(isinstance(user, ReturnOp) for user in users):
            return True
        pending += [user.result for user in users if isinstance(user, ViewOp)]
    return False


def _after(values: Sequence[SSAValue], op: Operation) -> InsertPoint:
    assert op.parent is not None
    owners = {value.owner for value in values}
    last = next((other for other in reversed(op.parent.ops) if other in owners), None)
    return InsertPoint.at_start(op.parent) if last is None else InsertPoint.after(last)


def _hoist(ops: Sequence[BmmOp], joined: Iterable[SSAValue]) -> bool:
    """Computes all their operands before the first of them, unless that takes another GEMM."""
    needed = {value.owner for value in (*joined, *(v for op in ops for v in op.operands))}
    moved, remaining = list[Operation](), set[Operation](ops)
    assert ops[0].parent is not None
    for op in reversed(ops[0].parent.ops):
        if op in needed:
            if _is_plain(op):
                return False
            moved.append(op)
            needed.update(value.owner for value in inputs_of(op))
        remaining.discard(op)
        if not remaining:
            if op is not ops[0]:
                return False  # an earlier merge has changed their order
            break
    for op in reversed(moved):
        op.detach()
        Rewriter.insert_op(op, InsertPoint.before(ops[0]))
    return True
