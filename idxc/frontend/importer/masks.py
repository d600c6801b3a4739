"""Boolean masks in a whole program, whose sizes cannot depend on data.

`x[mask]` keeps every row, and the mask is remembered with the size that torch gave the result.
Rows that are masked out are left out where they would count: in scatters and reductions. That is
how a graph layer can drop its self-loops, or a loss can skip its padding.
"""

from __future__ import annotations

import operator
from collections.abc import Sequence
from functools import partial
from typing import Any

import sympy
import torch
from torch.fx import Node
from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols

from idxc.dialects.dtypes import BOOL, I64
from idxc.dialects.shapes import replaced
from idxc.dialects.sizes import product
from idxc.errors import IndexRangeError, UnsupportedError
from idxc.frontend.importer.graph import Importer, fake_value, is_tensor_node, schema_arguments
from idxc.frontend.record.functionalize import name_of
from idxc.frontend.rules.checks import zero_unless
from idxc.frontend.rules.registry import RULES, Call, OpClass, overloads
from idxc.frontend.rules.terms import Term, apply, common_shape, concat, where
from idxc.runtime.dtypes import dtype_for
from idxc.torch_private import OpOverload, schema_of, tree_leaves

aten = torch.ops.aten
_ADDS = set(overloads("index_add scatter_add"))
_SCATTERS = set(
    overloads("""
        index_reduce index_copy index_fill.int_Scalar index_fill.int_Tensor scatter_reduce.two
        scatter.src scatter.value scatter.reduce scatter.value_reduce
    """)
)
_PRODUCTS = set(overloads("mm addmm bmm baddbmm mv addmv"))
_REDUCTIONS = {
    op: kind
    for names, kind in {
        "sum sum.dim_IntList mean mean.dim linalg_vector_norm": "add",
        "prod prod.dim_int": "mul",
        "amax max any any.dim any.dims logsumexp _softmax _log_softmax": "max",
        "amin min all all.dim all.dims": "min",
    }.items()
    for op in overloads(names)
}
_BY_POSITION = set(
    overloads("""
        arange arange.start arange.start_step prims::iota eye eye.m linspace tril triu
        constant_pad_nd repeat
    """)
)
# For each loss, the position of its `reduction`.
_LOSSES = dict(
    zip(overloads("huber_loss smooth_l1_loss binary_cross_entropy"), (2, 2, 3), strict=True)
)
_BROADCASTING = set(overloads("native_layer_norm"))
# Elementwise ops whose operands do not broadcast to the result.
_PLACING = set(overloads("select_scatter slice_scatter select_backward slice_backward copy"))
_DIVISIONS = set(
    overloads("""
        div.Tensor_mode floor_divide remainder.Tensor remainder.Scalar_Tensor fmod.Tensor
        prims::div prims::remainder prims::fmod
    """)
)


def _refuse(what: str) -> UnsupportedError:
    return UnsupportedError(f"{what} an axis whose size depends on a boolean mask")


class MaskImporter(Importer):
    def __init__(self, stands_alone: bool = False) -> None:
        super().__init__()
        self.stands_alone = stands_alone
        # For each size that a mask gave: which rows are real, and what that was made from.
        self.masks: dict[sympy.Expr, tuple[Term, Any]] = {}
        self._repeats: dict[sympy.Expr, sympy.Expr] = {}  # from masks that were computed twice
        self._filled: set[Term] = set()  # those known to have ones in their masked rows

    def _size(self, size: Any) -> sympy.Expr:
        return size.node.expr.xreplace(self._repeats)

    def masked_axes(self, fake: Any) -> dict[int, sympy.Expr]:
        if not isinstance(fake, torch.Tensor):
            return {}
        shape: Sequence[Any] = fake.shape
        sizes = {a: self._size(n) for a, n in enumerate(shape) if isinstance(n, torch.SymInt)}
        return {a: n for a, n in sizes.items() if n.free_symbols & self.symbols.aliases.keys()}

    def _fill(self, term: Term, fake: Any, value: float) -> Term:
        """The term, with `value` in every row that is masked out."""
        for axis, size in self.masked_axes(fake).items():
            if size not in self.masks:
                raise _refuse("it rearranges")
            valid = self.masks[size][0]
            term = where(valid.reshape(valid.shape + (1,) * (term.rank - axis - 1)), term, value)
        return term

    def _remember(self, size: Any, valid: Term, source: Any) -> None:
        known = self.masks.setdefault(self._size(size), (valid, source))
        if not _same(known[1], source):
            raise UnsupportedError("it needs two different boolean masks to select equally many")

    def evaluate(self, node: Node, origin: str) -> Any:
        fake = node.meta["val"]
        if node.target is operator.getitem:
            return super().evaluate(node, origin)
        result: Any = self._select(node)
        if result is None:
            tensors = [n.meta["val"] for n in node.all_input_nodes if is_tensor_node(n)]
            outputs = list(fake) if isinstance(fake, list | tuple) else [fake]
            if not any(map(self.masked_axes, tensors + outputs)):
                return super().evaluate(node, origin)
            result = self._consume(node, tensors, outputs, origin)

        def settled(term: Any, value: Any) -> Any:
            # Ones keep the masked rows, and so every parameter's gradient, finite.
            is_float = isinstance(term, Term) and term.dtype.is_float and term.constant is None
            filled = term and self._fill(term, value, 1)
            if not is_float or kind is OpClass.VIEW:
                return term
            self._filled.add(filled)
            return filled

        kind = RULES[node.target].kind if node.target in RULES else None
        is_many = isinstance(fake, list | tuple)
        return list(map(settled, result, fake)) if is_many else settled(result, fake)

    def _select(self, node: Node) -> Term | None:
        """The result of an op that applies a mask, and None for any other op."""
        fake, axis = node.meta["val"], 0
        if node.target is aten.nonzero.default:
            mask = node.args[0]
        elif node.target is aten.masked_select.default:
            mask = node.args[1]
        elif node.target is aten.index.Tensor and _only_mask(node.args[1]):
            axis, mask = _only_mask(node.args[1])
        else:
            return None
        assert isinstance(mask, Node)
        table: Term = self.read(node.args[0])
        chosen: Term = self.read(mask)
        chosen = self._fill(chosen.to(BOOL), mask.meta["val"], 0)
        if node.target is aten.masked_select.default:
            shape = common_shape([table, chosen])
            table, chosen = table.expand(shape), chosen.expand(shape)
        valid, size = chosen.flatten(), fake.shape[axis]
        if isinstance(size, int):  # The mask is empty.
            return Term.full(self.builder, 0, self.symbols.shape(fake), dtype_for(fake.dtype))
        if size.node.expr not in free_unbacked_symbols(size):
            raise UnsupportedError("it needs a boolean mask to select a certain number")
        for known, (_, source) in self.masks.items():
            if size.node.expr not in self.masks and _same(source, (mask, chosen.shape)):
                self._repeats[size.node.expr] = known
        self._remember(size, valid, (mask, chosen.shape))
        self.symbols.aliases[size.node.expr] = valid.shape[0]
        self.symbols.items[size.node.expr] = valid.to(I64).reduce("add", [0])
        if node.target is not aten.nonzero.default:
            return table.reshape(replaced(table.shape, axis, *valid.shape, count=chosen.rank))
        positions = [Term.iota(self.builder, chosen.shape, a) for a in range(chosen.rank)]
        return concat([position.flatten().unsqueeze(1) for position in positions], 1)

    def _consume(self, node: Node, inputs: list[Any], outputs: list[Any], origin: str) -> Any:
        op = node.target
        if not isinstance(op, OpOverload) or op not in RULES:
            return super().evaluate(node, origin)
        rule, given = RULES[op], schema_arguments(node)
        if rule.emit is None:  # Each op of the decomposition comes here in turn.
            return super().evaluate(node, origin)
        fakes = fake_value(given)
        arguments = self.arguments(node)
        named = dict(zip((a.name for a in schema_of(op).arguments), fakes, strict=True))
        emit = rule.emit
        if op in (aten.cat.default, torch.ops.prims.cat.default):
            self._join(fakes[0], fakes[1], arguments[0], outputs[0])
        elif rule.kind is OpClass.INDEXING:
            emit = self._index(node, arguments, fakes)
        elif op in _PRODUCTS:
            for position in (0, 1) if len(arguments) == 2 else (1, 2):
                arguments[position] = self._fill(arguments[position], fakes[position], 0)
        elif op in _LOSSES:
            emit = self._loss(op, arguments, fakes[0], named["reduction"])
        elif op in _REDUCTIONS and self._works_along_mask(named, fakes[0], every=True):
            emit = self._reduce(op, arguments, fakes)
        elif name_of(op) == "squeeze" and (axes := self._masked_among(fakes)):
            # Eager drops the axis if it has one row. Beside torch, that call can be left to it.
            if not self.stands_alone:
                raise _refuse("it squeezes")
            self._check_rowwise(op, named, inputs, outputs)
            emit = partial(self._refusing, emit, axes, 1)
        else:
            self._check_rowwise(op, named, inputs if rule.reads_first else inputs[1:], outputs)
            if op in _BROADCASTING or (rule.kind is OpClass.ELEMENTWISE and op not in _PLACING):
                arguments = [self._guarded(a, op, outputs[0]) for a in arguments]
        return self.apply(emit, arguments, fakes, node.meta["val"], origin)

    def _guarded(self, operand: Any, op: Any, result: Any) -> Any:
        """The operand with ones in the result's masked rows, and no gradient from them."""
        if not isinstance(operand, Term) or operand.constant is not None or operand in self._filled:
            return operand
        is_exposed = operand.dtype.is_float or op in _DIVISIONS
        if not is_exposed or result.dtype == torch.bool:
            return operand
        return self._fill(operand.expand(self.symbols.shape(result)), result, 1)

    def _join(self, fakes: Sequence[Any], dim: int, pieces: Sequence[Term], joined: Any) -> None:
        axis = dim % joined.dim()
        if axis in self.masked_axes(joined):
            pairs = [(f, p) for f, p in zip(fakes, pieces, strict=True) if p.shape != (0,)]
            sizes = [self.masked_axes(f).get(axis, p.shape[axis]) for f, p in pairs]
            parts = [
                self.masks[size][0]
                if isinstance(size, sympy.Expr)
                else Term.full(self.builder, 1, [size], BOOL)
                for size in sizes
            ]
            self._remember(joined.shape[axis], concat(parts, 0), sizes)

    def _works_along_mask(self, named: dict[str, Any], fake: Any, every: bool) -> bool:
        """Whether the op's `dim` names a masked axis. With `every`, naming none means all."""
        dims = named.get("dim", named.get("dims"))
        if "normalized_shape" in named:
            dims = range(-len(named["normalized_shape"]), 0)
        dims = [dims] if isinstance(dims, int) else dims or (range(fake.dim()) if every else [])
        return any(dim % max(fake.dim(), 1) in self.masked_axes(fake) for dim in dims)

    def _reduce(self, op: Any, arguments: list[Any], fakes: Sequence[Any]) -> Any:
        x, emit = arguments[0], RULES[op].emit
        assert emit
        if op is aten.linalg_vector_norm.default and arguments[1] < 0:
            raise _refuse("it takes a negative norm along")
        kind = _REDUCTIONS[op]
        x = x.to(BOOL) if name_of(op) in ("any", "all") else x
        arguments[0] = self._fill(x, fakes[0], x.dtype.identity(kind))
        if name_of(op) in ("amax", "amin", "max", "min"):
            return partial(self._refusing, emit, self._masked_among(fakes), 0)
        if name_of(op) != "mean":
            return emit

        def mean(call: Call, filled: Term, *rest: Any) -> Term:
            ones = self._fill(filled.filled(1, call.dtype.computed), fakes[0], 0)
            return emit(call, filled, *rest) / emit(call, ones, *rest)  # type: ignore[operator]

        return mean

    def _refusing(self, emit: Any, axes: Any, count: int, call: Call, x: Term, *rest: Any) -> Term:
        """The op, with an error where a mask selects just `count` along one of these axes."""
        result: Term = emit(call, x, *rest)
        selected = "only one element" if count else "no element"
        origin = f"{IndexRangeError.VALUE_PREFIX}{call.origin}: its mask selects {selected}"
        for axis in axes:
            found = self.masks[self.masked_axes(call.fakes[0])[axis]][0].to(I64).reduce("add", [0])
            result = where(zero_unless(found.equals(count), origin) < 1, result, 0)
        return result

    def _masked_among(self, fakes: Sequence[Any]) -> list[int]:
        """Of the axes that an op's second argument names. Naming none means all."""
        dims = tree_leaves(fakes[1:2]) or range(fakes[0].dim())
        return sorted({dim % fakes[0].dim() for dim in dims} & self.masked_axes(fakes[0]).keys())

    def _loss(self, op: Any, arguments: list[Any], fake: Any, reduction: int) -> Any:
        emit: Any = RULES[op].emit
        arguments[:] = [self._guarded(argument, op, fake) for argument in arguments]
        arguments[_LOSSES[op]] = 0  # no reduction

        def loss(call: Call, *given: Any) -> Term:
            losses = emit(call, *given)
            pair = (self._fill(x, fake, 0) for x in (losses, losses.filled(1)))
            total, count = (x.reduce("add", range(x.rank)) for x in pair)
            return (losses, total / count, total)[reduction]

        return loss

    def _check_rowwise(
        self, op: Any, named: dict[str, Any], inputs: list[Any], outputs: list[Any]
    ) -> None:
        """Refuses an op unless each row of its results comes from that row of its operands."""
        kind, name = RULES[op].kind, name_of(op)
        before = {size for fake in inputs for size in self.masked_axes(fake).values()}
        after = [set(self.masked_axes(fake).values()) for fake in outputs]
        may_add = (
            kind in (OpClass.CREATION, OpClass.ELEMENTWISE)
            or "expand" in name
            or "broadcast" in name
        )
        keeps = all(before == sizes or (may_add and before < sizes) for sizes in after)
        if not keeps or op in _BY_POSITION:
            raise _refuse("it depends on the positions along")
        is_view = name in ("unsqueeze", "squeeze", "stack", "permute", "slice", "slice_scatter")
        if inputs and not is_view and self._works_along_mask(named, inputs[0], every=False):
            raise _refuse("it works along")
        if name in ("view", "_unsafe_view", "reshape", "_reshape_alias"):
            leading = [
                {
                    size: product(self.symbols.shape(fake)[:a])
                    for a, size in self.masked_axes(fake).items()
                }
                for fake in (inputs[0], outputs[0])
            ]
            if leading[0] != leading[1]:
                raise _refuse("it rearranges")

    def _index(self, node: Node, arguments: list[Any], fakes: list[Any]) -> Any:
        """Gives the rule to use, having made the indices of masked rows harmless."""
        op: Any = node.target
        emit = RULES[op].emit
        assert emit
        is_listed = op in (aten.index.Tensor, aten.index_put.default)
        if op is aten.index_put.default and _only_mask(node.args[1]):
            return self._put(node, fakes)
        if is_listed:
            axes = [axis for axis, index in enumerate(fakes[1]) if index is not None]
            pairs = zip(arguments[1], fakes[1], strict=True)
            arguments[1] = [index and self._fill(index, fake, 0) for index, fake in pairs]
            index_fake = fakes[1][axes[0]]
        elif op is aten.embedding.default and not fakes[3]:
            axes, arguments[1] = [0], self._fill(arguments[1], fakes[1], 0)
        elif op in _ADDS | _SCATTERS or op in (aten.index_select.default, aten.gather.default):
            axes, index_fake = [fakes[1] % fakes[0].dim()], fakes[2]
            arguments[2] = self._fill(arguments[2], index_fake, 0)
            if not name_of(op).startswith("index_"):
                self._check_aligned(axes[0], *fakes[:4])
        else:
            raise _refuse("it works along")
        if set(axes) & self.masked_axes(fakes[0]).keys():
            raise _refuse("it indexes")
        if op in _ADDS or (op is aten.index_put.default and fakes[3]):
            position = 2 if is_listed else 3
            indices = fakes[1] if is_listed else [index_fake]
            sizes = {size for index in indices for size in self.masked_axes(index).values()}
            if sizes <= set(self.masked_axes(fakes[position]).values()):
                arguments[position] = self._fill(arguments[position], fakes[position], 0)
                return emit
        if op in _ADDS | _SCATTERS or op is aten.index_put.default:
            if len(axes) > 1:
                raise _refuse("it writes through several indices along")
            return self._with_spare_row(emit, axes[0], index_fake, is_listed, "fill" in name_of(op))
        return emit

    def _check_aligned(self, axis: int, table: Any, _: int, index: Any, source: Any) -> None:
        """An index of elements meets its table and its source by position."""
        masked = self.masked_axes(index)
        others = {a: size for a, size in masked.items() if a != axis}
        fits_source = not torch.is_tensor(source) or self.masked_axes(source) == masked
        if self.masked_axes(table) != others or not fits_source:
            raise _refuse("it depends on the positions along")

    def _with_spare_row(self, emit: Any, axis: int, fake: Any, listed: bool, wraps: bool) -> Any:
        def scatter(call: Call, base: Term, *rest: Any) -> Term:
            height, others = base.shape[axis], list(rest)
            index = others[0][axis] if listed else others[1]
            checked = self.builder.check_index(index.core, height, listed or wraps, call.origin)
            index = Term(self.builder, checked, index.axes, index.shape)
            index = apply("add", self._fill(index - height, fake, 0), height)
            others[0 if listed else 1] = [*[None] * axis, index] if listed else index
            spare = call.full(0, replaced(base.shape, axis, 1), base.dtype)
            result: Term = emit(call, concat([base, spare], axis), *others)
            return result.slice(axis, 0, height)

        return scatter

    def _put(self, node: Node, fakes: list[Any]) -> Any:
        """`x[mask] = values`, where the values came from the same mask."""
        axis, mask = _only_mask(node.args[1])
        position = axis + mask.meta["val"].dim() - fakes[0].dim() + fakes[2].dim() - 1
        size = self.masked_axes(fakes[2]).get(position)
        if size is None:
            return RULES[aten.index_put.default].emit
        if not _same(self.masks[size][1], (mask, self.read(mask).shape)):
            raise UnsupportedError("its values were selected by another boolean mask")

        def put(call: Call, x: Term, indices: Any, values: Term, accumulate: bool) -> Term:
            chosen = indices[axis].to(BOOL)
            values = values.reshape(replaced(values.shape, position, *chosen.shape))
            chosen = chosen.reshape(chosen.shape + (1,) * (x.rank - axis - chosen.rank))
            return where(chosen, x + values if accumulate else values, x)

        return put


def _only_mask(indices: Any) -> Any:
    """The axis and the node of an index that is a mask, and the only one."""
    given = [(axis, index) for axis, index in enumerate(indices) if index is not None]
    is_mask = len(given) == 1 and given[0][1].meta["val"].dtype in (torch.bool, torch.uint8)
    return given[0] if is_mask else None


def _same(a: Any, b: Any, depth: int = 12) -> bool:
    """Whether two arguments are one computation, as when `x[y > 0]` is written twice."""
    if a is b:
        return True
    if isinstance(a, Node) and isinstance(b, Node):
        is_pure = isinstance(a.target, OpOverload) and a.target in RULES
        first, second = ((n.args, list(n.kwargs.items())) for n in (a, b))
        return is_pure and depth > 0 and a.target is b.target and _same(first, second, depth - 1)
    if isinstance(a, list | tuple) and isinstance(b, list | tuple):
        return len(a) == len(b) and all(_same(x, y, depth) for x, y in zip(a, b, strict=True))
    return type(a) is type(b) and str(a) == str(b)
