"""Make a loop over types, with a matrix for each, one product on gathered matrices.

Such a loop writes `x[a:b] @ w[k]` to one window after another. Or it adds up, for each relation,
the product of a scatter with far fewer entries than rows. `index-gemm` then makes one GEMM of it.
Where each relation adds a layer on the nodes' own features, those layers' weights are added up.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Hashable, Sequence
from functools import partial, reduce
from itertools import accumulate, pairwise

from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import Block, Operation, SSAValue

from idxc.dialects.builder import Builder, erase_dead_ops, functions
from idxc.dialects.dtypes import I64
from idxc.dialects.elementwise import CastOp, ConstantOp, ElementwiseOp, StoredOp
from idxc.dialects.gemm import BmmOp
from idxc.dialects.indexing import GatherOp, ScatterAddOp
from idxc.dialects.shapes import (
    BroadcastOp,
    ConcatOp,
    PermuteOp,
    ReshapeOp,
    SliceOp,
    UpdateSliceOp,
    replaced,
    without,
)
from idxc.dialects.sizes import Dim, product, total
from idxc.dialects.types import dtype_of, shape_of
from idxc.dialects.typical import estimate
from idxc.passes.base import IdxPass
from idxc.passes.instrumentation import applied, missed
from idxc.passes.merge_products import is_inner_sum, is_sum, terms_of
from idxc.passes.move_products.factors import is_movable
from idxc.targets import Target

MIN_TYPES = 4
MIN_SHARED_ROWS = 32  # with fewer, adding the weights costs what a product does
MAX_DEPTH = 64
# What an entry costs once its product is made before the scatter, in rows of the product after it.
ENTRY_COST = 2

Values = Sequence[SSAValue]


class JoinTypes(IdxPass):
    name = "join-types"
    summary = "Make a loop over types, with a matrix for each, one indexed product"

    def run(self, module: ModuleOp, target: Target) -> None:
        for function in functions(module):
            block = function.body.block
            if sum(map(is_movable, block.ops)) < 2:
                continue
            erase_dead_ops(block)
            for op in list(block.ops):
                if isinstance(op, UpdateSliceOp):
                    _join_windows(op)
                elif isinstance(op, ConcatOp):
                    if (joined := _joined_pieces(op, op.pieces, op.axis)) is not None:
                        op.result.replace_all_uses_with(joined)
                elif is_sum(op.results) and not is_inner_sum(op.results[0]):
                    _join_terms(op)
            erase_dead_ops(block)


def _follows(earlier: Operation | Block, later: Operation | None) -> bool:
    if not (isinstance(earlier, UpdateSliceOp) and isinstance(later, UpdateSliceOp)):
        return False
    end = earlier.start + shape_of(earlier.update)[earlier.axis]
    is_adjacent = (later.axis, later.start, later.step, earlier.step) == (earlier.axis, end, 1, 1)
    return is_adjacent and later.base is earlier.result and earlier.result.has_one_use()


def _join_windows(last: UpdateSliceOp) -> None:
    """Writes to windows that lie end to end are one write of a concatenation."""
    if _follows(last, last.result.get_user_of_unique_use()):
        return
    chain = [last]
    while _follows(earlier := chain[0].base.owner, chain[0]):
        assert isinstance(earlier, UpdateSliceOp)
        chain.insert(0, earlier)
    if len(chain) > 1:
        build, pieces = Builder.before(last), [write.update for write in chain]
        for piece in pieces:  # A call must still fail if a window's length is negative.
            build.require(shape_of(piece)[last.axis], "a window ends before it starts")
        joined = _joined_pieces(last, pieces, last.axis) or build.concat(pieces, last.axis)
        last.result.replace_all_uses_with(
            build.update_slice(chain[0].base, joined, last.axis, chain[0].start)
        )


def _joined_pieces(place: Operation, pieces: Values, axis: int) -> SSAValue | None:
    """Their concatenation, if it has a product for each, and no rows have to be copied for that."""
    if len(pieces) < MIN_TYPES or axis != 0:
        return None
    joiner = _Joiner(Builder.before(place))
    joined = joiner.rows(pieces, axis)
    if not joiner.products or joiner.copies_rows:
        return None
    applied(joiner.products[0], f"the products of {len(pieces)} types are one indexed product")
    return joined


def _relation(term: SSAValue) -> tuple[BmmOp, list[ElementwiseOp], ScatterAddOp] | None:
    """`scatter_add(0, index, messages) @ w`, where the rows may be scaled in between."""
    op, scales = term.owner, list[ElementwiseOp]()
    if not (isinstance(op, BmmOp) and term.has_one_use() and _is_layer(op)) or op.dtype.is_half:
        return None
    rows = op.lhs
    while isinstance(scale := rows.owner, ElementwiseOp) and scale.function in ("mul", "div"):
        factor = scale.inputs[1].owner
        if not (isinstance(factor, BroadcastOp) and factor.axes == (1,) and rows.has_one_use()):
            return None
        # A row with no entries is then 0, which a factor that is not finite would have made NaN.
        if scale.function == "mul" or not _is_at_least_one(factor.source):
            return None
        scales.insert(0, scale)
        rows = scale.inputs[0]
    scatter = rows.owner
    if not (
        isinstance(scatter, ScatterAddOp) and rows.has_one_use() and _has_entries_along(scatter, 0)
    ):
        return None
    is_from_zero = isinstance(scatter.base.owner, ConstantOp) and scatter.base.owner.value == 0
    return (op, scales, scatter) if is_from_zero else None


def _is_at_least_one(count: SSAValue) -> bool:
    """Whether it is a count of entries, clamped as for a mean."""
    op = count.owner
    if isinstance(op, ConstantOp):
        return op.value >= 1
    if isinstance(op, ElementwiseOp) and op.function in ("with_slope", "stop_gradient", "cast"):
        return _is_at_least_one(op.inputs[0])
    if not isinstance(op, ElementwiseOp):
        return False
    if op.function == "select" and isinstance(test := op.inputs[0].owner, ElementwiseOp):
        is_clamp = test.function == "lt" and test.inputs[0] is op.inputs[2]
        bounds = is_clamp and all(map(_is_at_least_one, (test.inputs[1], op.inputs[1])))
        return bounds and _is_count(op.inputs[2])
    is_clamp = op.function == "maximum" and _is_at_least_one(op.inputs[1])
    return is_clamp and _is_count(op.inputs[0])


def _is_count(value: SSAValue) -> bool:
    op = value.owner
    if not isinstance(op, ScatterAddOp):
        return not dtype_of(value).is_float
    return all(isinstance(v.owner, ConstantOp) for v in (op.base, op.updates))


def _is_layer(op: BmmOp) -> bool:
    """Whether it is rows times a matrix."""
    lhs, rhs, result = op.letters
    is_plain = is_movable(op) and op.bias is None and len(lhs) == len(rhs) == len(result) == 2
    return is_plain and lhs[0] == result[0] and set(rhs) == {lhs[1], result[1]}


def _has_entries_along(op: GatherOp | ScatterAddOp, axis: int) -> bool:
    return op.axis == axis and [len(shape_of(index)) for index in op.indices] == [1]


def _join_terms(whole: Operation) -> None:
    build, written = Builder.before(whole), list(terms_of(whole.results[0]))
    terms = _with_summed_weights(build, _with_joined_relations(build, whole, written))
    if len(terms) < len(written):
        whole.results[0].replace_all_uses_with(reduce(partial(build.apply, "add"), terms))


def _with_summed_weights(build: Builder, terms: list[SSAValue]) -> list[SSAValue]:
    """`x @ a + x @ b` is `x @ (a + b)`. In a half type that sum would be rounded too coarsely."""
    siblings: dict[Hashable, list[BmmOp]] = defaultdict(list)
    for op in (term.owner for term in terms if term.has_one_use()):
        if isinstance(op, BmmOp) and _is_layer(op) and not op.dtype.is_half:
            siblings[op.lhs, op.layout].append(op)
    for first, *others in siblings.values():
        if others and estimate(first.shape[0], first) >= MIN_SHARED_ROWS:
            applied(first, f"{len(others) + 1} layers on one input are added, so their weights are")
            weights = _sum_behind_permutes(build, [op.rhs for op in (first, *others)])
            terms = [term for term in terms if term.owner not in (first, *others)]
            terms.append(build.bmm(first.lhs, weights, first.layout))
    return terms


def _sum_behind_permutes(build: Builder, matrices: Values) -> SSAValue:
    """So that each one's gradient keeps the layout of its parameter."""
    views = [value.owner for value in matrices if isinstance(value.owner, PermuteOp)]
    if len(views) < len(matrices):
        return reduce(partial(build.apply, "add"), matrices)
    return build.permute(_sum_behind_permutes(build, [op.source for op in views]), views[0].order)


def _with_joined_relations(
    build: Builder, whole: Operation, terms: list[SSAValue]
) -> list[SSAValue]:
    alike: dict[Hashable, list[SSAValue]] = defaultdict(list)
    for term in terms:
        if found := _relation(term):
            layer, scales, scatter = found
            alike[layer.layout, layer.rhs.type, len(scales), scatter.wrap].append(term)
    for group in (group for group in alike.values() if len(group) >= MIN_TYPES):
        layers, scales_of, scatters = zip(*filter(None, map(_relation, group)), strict=True)
        indices, rows = [scatter.indices[0] for scatter in scatters], scatters[0].shape[0]
        entries = total(shape_of(index)[0] for index in indices)
        if ENTRY_COST * estimate(entries, whole) > estimate(len(group) * rows, whole):
            missed(layers[0], "its relations have too many entries to be multiplied one by one")
            continue
        applied(layers[0], f"the products of {len(group)} relations are one indexed product")
        joiner = _Joiner(build)
        messages = joiner.rows([scatter.updates for scatter in scatters], 0)
        for divisions in zip(*scales_of, strict=True):
            counts = [op.inputs[1].owner.operands[0] for op in divisions]
            each = joiner.gathered(counts, indices, scatters[0])
            messages = build.apply("div", messages, build.broadcast(each, shape_of(messages), [1]))
        products = joiner.product(layers, messages, [shape_of(index)[0] for index in indices])
        zeros, index = build.full_like(group[0], 0), joiner.rows(indices, 0)
        terms = [term for term in terms if term not in group]
        terms.append(build.scatter("add", zeros, [index], products, 0, *scatters[0].manner))
    return terms


class _Joiner:
    """Concatenates values that are computed alike, by doing that once on their joined operands."""

    def __init__(self, build: Builder) -> None:
        self.build = build
        self.products: list[BmmOp] = []
        self.copies_rows = False
        self.made: dict[Hashable, SSAValue] = {}

    def rows(self, values: Values, axis: int, depth: int = 0) -> SSAValue:
        if (key := (*values, axis)) not in self.made:
            found = self._alike(values, axis, depth + 1) if depth < MAX_DEPTH else None
            self.copies_rows |= found is None and dtype_of(values[0]).is_float
            self.made[key] = found or self.build.concat(values, axis)
        return self.made[key]

    def kinds(self, lengths: Sequence[Dim]) -> SSAValue:
        """For each joined row, the number of the value that it came from."""
        if (key := tuple(lengths)) not in self.made:
            starts = accumulate(lengths, initial=0)
            offsets = self.build.concat([self.build.constant(n, [1], I64) for n in starts], 0)
            self.made[key] = self.build.segment_ids(offsets, total(lengths))
        return self.made[key]

    def stack(self, values: Values) -> SSAValue:
        """Along a new first axis. For the rows of one tensor, that is no copy."""
        build, ops = self.build, [value.owner for value in values]
        if _are_alike(ops) and isinstance(first := ops[0], PermuteOp | CastOp):
            inner = self.stack([op.operands[0] for op in ops if isinstance(op, Operation)])
            if isinstance(first, CastOp):
                return build.cast(inner, first.dtype)
            return build.permute(inner, [0, *(axis + 1 for axis in first.order)])
        shape = shape_of(values[0])
        views = [op.source for op in ops if isinstance(op, ReshapeOp)]
        are_rows = len(views) == len(ops) and all(shape_of(v) == (1, *shape) for v in views)
        if are_rows and (whole := _end_to_end(views, 0)):
            return build.slice(*whole)
        return build.concat([build.reshape(value, (1, *shape)) for value in values], 0)

    def product(self, layers: Sequence[BmmOp], rows: SSAValue, lengths: Sequence[Dim]) -> SSAValue:
        lhs, rhs, result = layers[0].letters
        matrices = self._for_each_row([layer.rhs for layer in layers], lengths)
        self.products.append(layers[0])
        return self.build.bmm(rows, matrices, f"{lhs},{lhs[0]}{rhs}->{result}")

    def gathered(self, tables: Values, indices: Values, like: GatherOp | ScatterAddOp) -> SSAValue:
        """From tables of one shape. Each index is still checked against its own."""
        at = [self.kinds([shape_of(index)[0] for index in indices]), self.rows(indices, 0)]
        return self.build.gather(self._stacked_tables(tables), at, 0, *like.manner)

    def _stacked_tables(self, tables: Values, depth: int = 0) -> SSAValue:
        build, ops = self.build, [table.owner for table in tables]
        first, shape = ops[0], (len(tables), *shape_of(tables[0]))
        if (key := (*tables, "stack")) in self.made or depth == MAX_DEPTH or not _are_alike(ops):
            return self.made.get(key) or self.stack(tables)
        columns = [*zip(*(op.operands for op in ops if isinstance(op, Operation)), strict=True)]
        if isinstance(first, ConstantOp):
            made = build.constant(first.value, shape, first.dtype)
        elif isinstance(first, ElementwiseOp):
            made = _again(build, first, [self._stacked_tables(c, depth + 1) for c in columns])
        elif isinstance(first, ScatterAddOp) and _has_entries_along(first, 0):
            scatters = [op for op in ops if isinstance(op, ScatterAddOp)]
            indices = [op.indices[0] for op in scatters]
            at = [self.kinds([shape_of(index)[0] for index in indices]), self.rows(indices, 0)]
            base = self._stacked_tables([op.base for op in scatters], depth + 1)
            updates = self.rows([op.updates for op in scatters], 0)
            made = build.scatter("add", base, at, updates, 0, *first.manner)
        else:
            made = self.stack(tables)
        self.made[key] = made
        return made

    def _for_each_row(self, values: Values, lengths: Sequence[Dim]) -> SSAValue:
        return self.build.gather(self.stack(values), [self.kinds(lengths)], 0, ordered=True)

    def _alike(self, values: Values, axis: int, depth: int) -> SSAValue | None:
        build, owners = self.build, [value.owner for value in values]
        lengths = [shape_of(value)[axis] for value in values]
        shape = replaced(shape_of(values[0]), axis, total(lengths))
        if whole := _end_to_end(values, axis):
            return build.slice(*whole)
        if not _are_alike(owners):
            return None
        ops = [op for op in owners if isinstance(op, Operation)]
        first, columns = ops[0], [*zip(*(op.operands for op in ops), strict=True)]
        is_shared = [len(set(column)) == 1 for column in columns]
        if isinstance(first, ConstantOp):
            return build.constant(first.value, shape, first.dtype)
        if isinstance(first, ElementwiseOp) and not isinstance(first, StoredOp):
            return _again(build, first, [self.rows(column, axis, depth) for column in columns])
        if isinstance(first, BmmOp) and axis == 0 and _is_layer(first):
            layers = [op for op in ops if isinstance(op, BmmOp)]
            if len({op.rhs.type for op in layers}) > 1 or not all(v.has_one_use() for v in values):
                return None
            rows = self.rows(columns[0], 0, depth)
            if is_shared[1]:
                return build.bmm(rows, first.rhs, first.layout)
            return self.product(layers, rows, lengths)
        if isinstance(first, GatherOp) and is_shared[0] and _has_entries_along(first, axis):
            indices = [self.rows(column, 0, depth) for column in columns[1:]]
            return build.gather(first.source, indices, axis, *first.manner)
        if isinstance(first, BroadcastOp):
            if axis not in first.axes:
                inner = self.rows(columns[0], axis - sum(a < axis for a in first.axes), depth)
                return build.broadcast(inner, shape, first.axes)
            if axis == 0:
                source = self._for_each_row(columns[0], lengths)
                return build.broadcast(source, shape, first.axes[1:])
        if isinstance(first, SliceOp) and first.axis != axis and _fit_together(columns[0], axis):
            window = first.start, first.shape[first.axis], first.step
            return build.slice(self.rows(columns[0], axis, depth), first.axis, *window)
        if isinstance(first, ReshapeOp):
            for same in _same_axes(first, axis)[:1]:
                fits = all(isinstance(op, ReshapeOp) and same in _same_axes(op, axis) for op in ops)
                if fits and _fit_together(columns[0], same):
                    return build.reshape(self.rows(columns[0], same, depth), shape)
        return None


def _again(build: Builder, op: ElementwiseOp, inputs: Values) -> SSAValue:
    is_cast = isinstance(op, CastOp)
    return build.cast(inputs[0], op.dtype) if is_cast else build.apply(op.function, *inputs)


def _are_alike(ops: Sequence[Operation | Block]) -> bool:
    """Whether they are one op, but for their operands' values and lengths."""

    def form(op: Operation | Block) -> Hashable:
        if not isinstance(op, Operation):
            return object()
        types = tuple((dtype_of(v), len(shape_of(v))) for v in (*op.operands, *op.results))
        return op.name, types, str({k: v for k, v in op.properties.items() if k != "origin"})

    is_planned = any(isinstance(op, BmmOp) and op.plan is not None for op in ops)
    return not is_planned and len(set(map(form, ops))) == 1


def _fit_together(values: Values, axis: int) -> bool:
    return len({without(shape_of(value), [axis]) for value in values}) == 1


def _same_axes(op: ReshapeOp, axis: int) -> list[int]:
    """Those of the source that are this axis of the result."""
    source, outer = shape_of(op.source), product(op.shape[:axis])
    return [a for a, n in enumerate(source) if n == op.shape[axis] and product(source[:a]) == outer]


def _end_to_end(values: Values, axis: int) -> tuple[SSAValue, int, Dim, Dim] | None:
    """The arguments of the one slice that these slices make up."""
    slices = [v.owner for v in values if isinstance(v.owner, SliceOp)]
    if not slices or len(slices) < len(values):
        return None
    if {(op.source, op.axis, op.step) for op in slices} != {(slices[0].source, axis, 1)}:
        return None
    if any(a.start + a.shape[axis] != b.start for a, b in pairwise(slices)):
        return None
    return slices[0].source, axis, slices[0].start, total(op.shape[axis] for op in slices)
