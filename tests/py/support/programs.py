"""A Hypothesis strategy for random well-typed programs, with inputs to run them on.

A program grows by one op at a time from recent values, and prefers indices that it has used
before, as real programs do: that is what makes passes share plans and fuse.
"""

import string
from dataclasses import dataclass

import torch
from cases_inputs import VIEWS, Parameter, draw_argument, with_special_values
from hypothesis import strategies as st
from xdsl.dialects.builtin import ModuleOp
from xdsl.dialects.func import FuncOp, ReturnOp
from xdsl.ir import Block, Region

from idxc.dialects.builder import Builder, erase_dead_ops
from idxc.dialects.dtypes import BF16, BOOL, F16, F32, F64, I8, I16, I32, I64, U8
from idxc.dialects.shapes import replaced, without
from idxc.dialects.sizes import Size, exact_quotient, product, substitute
from idxc.dialects.types import dtype_of, shape_of

N, M, E = map(Size.named, "NME")
SMALLEST, LARGEST = {"N": 1, "M": 1, "E": 0}, {"N": 7, "M": 5, "E": 19}
# Enough entries for chunks and for several threads.
CROWDED = {"N": 23, "M": 5, "E": 2500}
DIMS = (E, N, 4, M, 3, 1, 2, 16, E, N, 8, 1)
MAX_ELEMENTS, MAX_RANK = 20_000, 5
INDEX_TYPES = (I64, I32, I64, I16, I8, U8)


@dataclass(frozen=True, repr=False)
class Program:
    source: ModuleOp
    parameters: list
    sizes: dict
    seed: int
    view: str

    def __repr__(self):
        return f"// {self.sizes}, seed {self.seed}, {self.view}\n{self.source}"

    def module(self):
        return self.source.clone()

    def can_be_crowded(self):
        values = [result for op in self.source.walk() for result in op.results]
        shapes = [*map(shape_of, values), *(p.shape for p in self.parameters)]
        narrow = [p.bound for p in self.parameters if p.is_index and p.type_name in ("i8", "ui8")]
        return all(substitute(bound, CROWDED) < 100 for bound in narrow) and all(
            substitute(product(shape), CROWDED) <= 200_000 for shape in shapes
        )

    def arguments(self, sizes=None, special=False):
        generator = torch.Generator().manual_seed(self.seed)
        sizes, pattern = sizes or self.sizes, "hot" * (sizes is CROWDED)
        drawn = [draw_argument(p, sizes, pattern, generator) for p in self.parameters]
        prepare = with_special_values if special else VIEWS.get(self.view, lambda tensor: tensor)
        return [prepare(a) if torch.is_tensor(a) else a for a in drawn]


def _least(dim):
    return substitute(dim, SMALLEST)


def _fits(shape):
    return len(shape) <= MAX_RANK and substitute(product(shape), LARGEST) <= MAX_ELEMENTS


class _Grower:
    """Each `grow_` method makes a value from `x`, or gives None where it does not apply."""

    def __init__(self, draw, dtypes):
        self.draw, self.dtypes = draw, dtypes
        self.block = Block()
        self.b = Builder.at_end(self.block)
        self.parameters, self.values = [], []
        self.indices = []  # each with its bound, and whether it wraps

    def pick(self, choices):
        choices = list(choices)
        return choices[self.draw(st.integers(0, len(choices) - 1))]

    def chance(self, one_in):
        return self.pick(range(one_in)) == one_in - 1

    def some_axes(self, rank):
        return [axis for axis in range(rank) if self.chance(2)]

    def some_shape(self, *ranks):
        return tuple(self.pick(DIMS) for _ in range(self.pick(ranks)))

    def argument(self, shape, type_name, role="", bound=0):
        self.parameters.append(Parameter(type_name, tuple(shape), role, bound))
        return self.block.insert_arg(self.parameters[-1].type, len(self.block.args))

    def operand(self, shape, dtype, other_than=None):
        """A value of this type: an old one, or one broadcast, gathered, constant or passed in."""
        shape = tuple(shape)
        old = [v for v in self.values if dtype_of(v) == dtype and v is not other_than]
        way = self.pick(["old", "old", "gather", "broadcast", "argument", "constant", "old"])
        if way == "old" and (alike := [v for v in old if shape_of(v) == shape]):
            return self.pick(reversed(alike))
        if way in ("old", "gather"):
            for index, bound, wrap in reversed(self.indices):
                rank = len(shape_of(index))
                for axis in range(len(shape)):
                    table = replaced(shape, axis, bound, count=rank)
                    if rank and shape[axis : axis + rank] == shape_of(index) and _fits(table):
                        return self.b.gather(self.old_or_new(table, dtype), [index], axis, wrap)
        if way == "broadcast":
            axes = self.some_axes(len(shape))
            return self.b.broadcast(self.old_or_new(without(shape, axes), dtype), shape, axes)
        if way == "constant":
            return self.b.constant(self.pick([0, 1] if dtype == BOOL else [0, 1, 2]), shape, dtype)
        return self.argument(shape, dtype.name)

    def old_or_new(self, shape, dtype):
        alike = [v for v in self.values if (shape_of(v), dtype_of(v)) == (shape, dtype)]
        return self.pick(reversed(alike)) if alike else self.argument(shape, dtype.name)

    def index(self, shape, bound, wrap):
        b, way = self.b, self.pick(["old", "old", "new", "iota", "repeat", "through", "offsets"])
        old = [i for i, n, w in self.indices if (shape_of(i), n) == (shape, bound) and w <= wrap]
        if way == "old" and old:
            return self.pick(reversed(old))
        if way == "iota" and bound in shape:
            return b.iota(shape, shape.index(bound))
        if way == "repeat" and (axes := self.some_axes(len(shape))):
            return b.broadcast(self.index(without(shape, axes), bound, wrap), shape, axes)
        if way == "through":
            index = b.gather(self.index((M,), bound, wrap), [self.index(shape, M, False)], 0)
        elif way == "offsets" and len(shape) == 1:
            index = b.segment_ids(self.argument([bound + 1], "i64", "..", shape[0]), shape[0])
        else:
            dtype = self.pick(INDEX_TYPES) if substitute(bound, LARGEST) < 100 else I32
            index = self.argument(shape, dtype.name, "<±" if wrap and dtype != U8 else "<", bound)
        self.indices.append((index, bound, wrap))
        return index

    def grow_gather(self, x):
        shape = shape_of(x)
        if not shape:
            return None
        axis = self.pick(range(len(shape)))
        bounds = shape[axis : axis + 1 + self.chance(4)]
        known = [shape_of(index) for index, bound, _ in self.indices if bound == bounds[0]]
        entries = self.pick([*reversed(known), (E,), self.some_shape(1, 2, 0), bounds[::-1]])
        if min(map(_least, bounds)) < 1 or not _fits(shape + entries):
            return None
        wrap = self.chance(4)
        rows = shape[:axis] if axis < 3 and self.chance(3) else ()
        return self.b.gather(x, self.by_row(rows, entries, bounds, wrap), axis - len(rows), wrap)

    def by_row(self, rows, entries, bounds, wrap):
        """Indices that differ from row to row, as torch.gather's do."""
        counts = [self.b.iota(rows + entries, axis) for axis in range(len(rows))]
        return [*counts, *(self.index(rows + entries, bound, wrap) for bound in bounds)]

    def grow_scatter(self, x):
        shape, dtype = shape_of(x), dtype_of(x)
        axis = self.pick(range(max(len(shape), 1)))
        entries = shape[axis : axis + self.pick([1, 1, 1, 2, 1, 0])]
        known = [bound for index, bound, _ in self.indices if shape_of(index) == entries]
        bounds = [self.pick([*reversed(known), N, M, 4, 1]) for _ in range(1 + self.chance(5))]
        table = replaced(shape, axis, *bounds, count=len(entries))
        kinds = ["add", "add", "max", "add", "last", "min", "mul"]
        kind, wrap = "last" if dtype == BOOL else self.pick(kinds), self.chance(4)
        if not _fits(table) or (kind == "mul" and dtype.is_half):
            return None
        is_fresh = kind == "add" and not self.chance(3)
        base = self.b.constant(0, table, dtype) if is_fresh else self.operand(table, dtype)
        rows = shape[self.pick(range(axis)) : axis] if axis and self.chance(2) else ()
        indices = self.by_row(rows, entries, bounds, wrap)
        return self.b.scatter(kind, base, indices, self.tame(x, kind), axis - len(rows), wrap)

    def tame(self, x, kind):
        """Long products must neither overflow nor cancel."""
        return self.b.apply("tanh", x) if kind == "mul" and dtype_of(x).is_float else x

    def grow_binary(self, x):
        b, dtype = self.b, dtype_of(x)
        functions = ["mul", "add", "mul", "sub", "add", "maximum", "minimum"]
        if dtype == BOOL:
            functions = ["and", "or", "xor"]
        else:
            functions += ["div"] if dtype.is_float else ["floordiv", "rem", "and", "xor"]
        function, y = self.pick(functions), self.operand(shape_of(x), dtype, other_than=x)
        if function == "div":
            return b.apply("div", x, b.apply("add", b.apply("mul", y, y), 1))
        return b.apply(function, *self.pick([(x, y), (y, x), (x, y), (x, x)]))

    def grow_unary(self, x):
        b, dtype = self.b, dtype_of(x)
        if not dtype.is_float:
            return b.apply("not" if dtype == BOOL else self.pick(["neg", "abs", "not"]), x)
        function = self.pick(
            ["tanh", "neg", "exp", "abs", "sigmoid", "erf", "sqrt", "log1p", "sin", "stop_gradient"]
        )
        if function in ("sqrt", "log1p"):
            x = b.apply("add", b.apply("pow", x, 2), 1)
        return b.apply(function, b.apply("tanh", x) if function in ("exp", "sin") else x)

    def grow_select(self, x):
        """Rounding must not decide a condition, so it compares arguments or positions."""
        b, shape = self.b, shape_of(x)
        if shape and self.chance(3):
            condition = b.apply("lt", b.iota(shape, self.pick(range(len(shape)))), 2)
        else:
            axes = self.some_axes(len(shape))
            tested = self.argument(without(shape, axes), self.pick([F32, I32]).name)
            condition = b.apply(self.pick(["gt", "le", "ne"]), b.broadcast(tested, shape, axes), 0)
        self.values.append(condition)
        return b.apply("select", condition, x, self.operand(shape, dtype_of(x), other_than=x))

    def grow_cast(self, x):
        dtype = self.pick(self.dtypes)
        is_smooth = dtype.is_float if dtype_of(x).is_float else dtype_of(x) == BOOL
        return (
            self.b.cast(x, dtype)
            if is_smooth or not (dtype.is_float or dtype_of(x).is_float)
            else None
        )

    def grow_reduce(self, x):
        kind, dtype = self.pick(["add", "add", "max", "add", "min", "mul"]), dtype_of(x)
        if dtype == BOOL or not shape_of(x) or (kind == "mul" and dtype.is_half):
            return None
        axes = self.some_axes(len(shape_of(x))) or [len(shape_of(x)) - 1]
        total = self.b.reduce(kind, self.tame(x, kind), axes)
        return self.b.broadcast(total, shape_of(x), axes) if self.chance(4) else total

    def grow_permute(self, x):
        return self.b.permute(x, self.draw(st.permutations(range(len(shape_of(x))))))

    def grow_reshape(self, x):
        shape = shape_of(x)
        for _ in range(self.pick([1, 2])):
            axis, way = self.pick(range(len(shape) + 1)), self.pick(["merge", "split", "unit"])
            if way == "merge" and axis + 1 < len(shape):
                shape = replaced(shape, axis, shape[axis] * shape[axis + 1], count=2)
            elif way == "split" and axis < len(shape):
                factors = [f for f in (2, N, E, 3, 1) if exact_quotient(shape[axis], f) is not None]
                factor = self.pick(factors)
                shape = replaced(shape, axis, factor, exact_quotient(shape[axis], factor))
            else:
                shape = replaced(shape, axis, 1, count=0)
        return self.b.reshape(x, shape) if _fits(shape) else None

    def grow_broadcast(self, x):
        axis = self.pick(range(len(shape_of(x)) + 1))
        shape = replaced(shape_of(x), axis, self.pick(DIMS), count=0)
        return self.b.broadcast(x, shape, [axis]) if _fits(shape) else None

    def some_window(self, shape):
        axis = self.pick(range(len(shape)))
        extent, least = shape[axis], _least(shape[axis])
        start = self.pick(range(min(least, 4) + 1))
        windows = [(start, extent - start, 1), (0, extent // 2, 2), (1, extent // 2, 2)]
        windows += [(start, self.pick(range(min(least - start, 4), -1, -1)), 1)]
        return axis, *self.pick([*windows, (extent - start, start, 1)])

    def grow_slice(self, x):
        return self.b.slice(x, *self.some_window(shape_of(x))) if shape_of(x) else None

    def grow_update(self, x):
        if not shape_of(x):
            return None
        axis, start, length, step = self.some_window(shape_of(x))
        update = self.operand(replaced(shape_of(x), axis, length), dtype_of(x))
        return self.b.update_slice(x, update, axis, start, step)

    def grow_concat(self, x):
        shape = shape_of(x)
        if not shape or not _fits((3, *shape)):
            return None
        axis = self.pick(range(len(shape)))
        lengths = [self.pick([shape[axis], 1, 2]) for _ in range(self.pick([1, 2]))]
        pieces = [self.operand(replaced(shape, axis, n), dtype_of(x)) for n in lengths]
        pieces.insert(self.pick(range(len(pieces) + 1)), x)
        return self.b.concat(pieces, axis)

    def grow_bmm(self, x):
        sizes = dict(zip(string.ascii_lowercase, shape_of(x), strict=False))
        roles = {letter: self.pick(["row", "summed", "batch"]) for letter in sizes}
        lhs, columns = "".join(sizes), "yz"[: self.pick([1, 1, 0, 2])]
        sizes.update((letter, self.pick(DIMS)) for letter in columns)
        rhs, result = (
            self.draw(st.permutations([*(c for c in lhs if roles[c] != lacks), *columns]))
            for lacks in ("row", "summed")
        )
        if not dtype_of(x).is_float or not _fits(list(sizes.values())):
            return None
        y = self.operand([sizes[letter] for letter in rhs], dtype_of(x))
        return self.b.bmm(x, y, f"{lhs},{''.join(rhs)}->{''.join(result)}")

    def grow(self):
        common = ["gather", "binary", "scatter"] * 3 + ["reduce", "unary", "reshape", "permute"] * 2
        rare = ["broadcast", "slice", "update", "concat", "bmm", "select", "cast"]
        x = self.pick([*self.values[-1:] * len(self.values), *reversed(self.values)])
        value = getattr(self, f"grow_{self.pick(common + rare)}")(x)
        if value is not None and value not in self.values:
            self.values.append(value)

    def finish(self):
        results = [v for v in self.values if not v.first_use][-3:] or self.values[-1:]
        if self.chance(4):
            results.append(self.pick(self.values))
        bound = {dim for parameter in self.parameters for dim in parameter.shape}
        for size in (N, M, E):
            if size not in bound:
                self.argument([size], "size")
        self.block.add_op(ReturnOp(*results))
        erase_dead_ops(self.block)
        types = [a.type for a in self.block.args], [result.type for result in results]
        module = ModuleOp([FuncOp("main", types, Region(self.block))])
        module.verify()
        return module


# A program keeps to one of these, since the coarsest float in it sets the tolerance of them all.
TYPE_SETS = ((F32,), (F64,), (F32, F64), (F32,), (I32, I64, I8, U8, I16), (BF16, F32), (F16, F32))


@st.composite
def programs(draw, type_sets=TYPE_SETS, max_steps=20):
    grower = _Grower(draw, draw(st.sampled_from(type_sets)))
    first = grower.argument(grower.some_shape(2, 1, 3, 2), grower.pick(grower.dtypes).name)
    grower.values.append(first)
    for _ in range(draw(st.integers(3, max_steps))):
        grower.grow()
    sizes = {name: grower.pick(range(LARGEST[name], SMALLEST[name] - 1, -1)) for name in LARGEST}
    module, seed = grower.finish(), draw(st.integers(0, 2**16))
    return Program(module, grower.parameters, sizes, seed, grower.pick(["contiguous", *VIEWS]))
