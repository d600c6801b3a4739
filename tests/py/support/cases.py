"""The one list of cases that the interpreter, every pass and every emitter must get right.

Each is a function in the IR beside the same function in torch, which is run in float64. A case
costs a build for each target, so sizes are dynamic and one build serves all its inputs.
"""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from cases_inputs import make_inputs, parse_signature
from xdsl.dialects.builtin import ModuleOp

from idxc.dialects.builder import build_function
from idxc.dialects.dtypes import BF16, BOOL, F16, F32, F64, I8, I32, I64, U8
from idxc.dialects.indexing import CheckIndexOp
from idxc.dialects.sizes import Size
from idxc.dialects.types import dtype_of, shape_of, with_dtype

N, M, B, E = map(Size.named, "NMBE")


@dataclass(frozen=True, eq=False, repr=False)
class Case:
    name: str
    signature: str  # see cases_inputs.py
    body: Callable
    reference: Callable
    grad: bool = True  # whether it has a gradient to test
    hot: bool = False  # whether to run it on long segments, and on no rows
    special: bool = False  # whether to run it on NaN and infinities
    sizes: tuple = ({},)

    def __repr__(self):
        return self.name

    @property
    def parameters(self):
        return parse_signature(self.signature)

    def module(self):
        """A fresh module, with the one function `main`."""
        types = [parameter.type for parameter in self.parameters]
        module = ModuleOp([build_function("main", types, self.body)])
        module.verify()
        return module

    def inputs(self):
        return make_inputs(self.name, self.parameters, self.sizes, self.hot, self.special)


CASES: list[Case] = []


def case(signature, reference, **options):
    def register(body):
        CASES.append(Case(body.__name__, signature, body, reference, **options))
        return body

    return register


def into_rows(b, kind, index, updates, rows=N):
    """Scatter along axis 0 into the reduction's identity."""
    dtype = dtype_of(updates)
    base = b.constant(dtype.identity(kind), [rows, *shape_of(updates)[1:]], dtype)
    return b.scatter(kind, base, [index], updates, 0)


def scaled(b, rows, weights):
    """`rows * weights[..., None]`"""
    shape = shape_of(rows)
    return b.apply("mul", rows, b.broadcast(weights, shape, [len(shape) - 1]))


def torch_scatter(reduce, base, index, updates):
    index = index.view(-1, *[1] * (updates.dim() - 1)).expand(updates.shape)
    return base.scatter_reduce(0, index, updates, reduce)


def torch_sum(index, updates, rows):
    return updates.new_zeros(rows, *updates.shape[1:]).index_add(0, index, updates)


def torch_max(index, updates, rows):
    base = updates.new_full((rows, *updates.shape[1:]), -torch.inf)
    return torch_scatter("amax", base, index, updates)


def torch_set(base, index, updates):
    """Torch's own overwrite gives a gradient to the duplicates that lose."""
    winners = torch.tensor(list(dict(map(reversed, enumerate(index.tolist()))).values())).long()
    return base.index_put([index[winners]], updates[winners])


# Gathers and scatters alone


@case("f32[N,1,32] i64[E]<±N", lambda x, i: [x[i]], hot=True)
def rows(b, x, i):
    return [b.gather(x, [i], 0, wrap=True)]


@case("bf16[N,8] i32[B,E]<N", lambda table, ids: [table[ids]], hot=True)
def embedding_bf16(b, table, ids):
    return [b.gather(table, [ids], 0)]


@case("f32[B,3,N] i16[E]<N", lambda x, i: [x[:, :, i]], hot=True)
def last_axis(b, x, i):
    return [b.gather(x, [i], 2)]


@case("f32[N,100] i32[E]<N f32[E,100]", lambda x, i, v: [x.index_add(0, i, v)], hot=True)
def add_width_100(b, x, i, v):
    return [b.scatter("add", x, [i], v, 0)]


@case("i16[E]<N f64[E] size[N]", lambda i, v, n: [torch_sum(i, v, n)], hot=True, special=True)
def add_width_1_f64(b, i, v, n):
    return [into_rows(b, "add", i, v)]


@case(
    "f16[N,3] ui8[E]<N f16[E,3]",
    lambda x, i, v: [x.index_add(0, i, v)],
    hot=True,
    sizes=({}, {"N": 250, "E": 300}),
)
def add_width_3_f16(b, x, i, v):
    return [b.scatter("add", x, [i], v, 0)]


@case("f32[B,N,4] i8[E]<±N f32[B,E,4]", lambda x, i, v: [x.index_add(1, i % x.shape[1], v)])
def add_middle_axis(b, x, i, v):
    return [b.scatter("add", x, [i], v, 1, wrap=True)]


@case(
    "i64[E]<N i64[N,2] i64[E,2] i32[N] i32[E]",
    lambda i, x, u, y, v: [x.index_add(0, i, u), torch_scatter("amax", y, i, v)],
    grad=False,
    hot=True,
)
def wide_integers(b, i, x, u, y, v):
    return [b.scatter("add", x, [i], u, 0), b.scatter("max", y, [i], v, 0)]


@case(
    "i32[E]<N i8[N,3] i8[E,3] ui8[N,3] ui8[E,3] i16[N,3] i16[E,3] i1[N,3] i1[E,3]",
    lambda i, w, s, x, t, y, u, z, v: [
        w.index_add(0, i, s),
        torch_scatter("amin", x, i, t),
        torch_scatter("prod", y, i, u),
        torch_set(z, i, v),
    ],
    grad=False,
)
def narrow_integers(b, i, *pairs):
    kinds = zip(("add", "min", "mul", "last"), pairs[::2], pairs[1::2], strict=True)
    return [b.scatter(kind, base, [i], updates, 0) for kind, base, updates in kinds]


@case(
    "f32[N,4] i64[E]<N f32[E,4]",
    lambda x, i, v: [torch_scatter("amax", x, i, v), torch_scatter("amin", x, i, v)],
    hot=True,
    special=True,
)
def max_and_min(b, x, i, v):
    return [b.scatter("max", x, [i], v, 0), b.scatter("min", x, [i], v, 0)]


@case("f64[N,2] i64[E]<N f64[E,2]", lambda x, i, v: [torch_scatter("prod", x, i, v)])
def product(b, x, i, v):
    return [b.scatter("mul", x, [i], v, 0)]


@case("f32[N,4] i64[E]<N f32[E,4]", lambda x, i, v: [torch_set(x, i, v)], hot=True)
def overwrite(b, x, i, v):
    return [b.scatter("last", x, [i], v, 0)]


@case("f32[B,N,M,2] i64[E,3]<±N i32[E,3]<±M", lambda x, i, j: [x[:, i, j]])
def two_indices(b, x, i, j):
    return [b.gather(x, [i, j], 1, wrap=True)]


@case("f32[M,N] i64[M,E]<N", lambda x, i: [x.gather(1, i)])
def index_for_each_element(b, x, i):
    return [b.gather(x, [b.iota(shape_of(i), 0), i], 0)]


def torch_by_row(x, i, j, v):
    rows, flat = torch.arange(len(x))[:, None], i % x.shape[1] * 3 + j % 3
    counts = torch.zeros(x.shape[:2]).long().scatter_add(1, i % x.shape[1], torch.ones_like(flat))
    tops = x.flatten(1).scatter_reduce(1, flat, v, "amax").view(x.shape)
    return [x.index_put([rows, i, j], v, accumulate=True), tops * counts[..., None]]


@case("f32[M,N,3] i64[M,E]<±N i64[M,E]<±3 f32[M,E]", torch_by_row, hot=True)
def scatter_by_row(b, x, i, j, v):
    rows, zeros = b.iota([M, E], 0), b.constant(0, [M, N], F32)
    sums, tops = (b.scatter(kind, x, [rows, i, j], v, 0, wrap=True) for kind in ("add", "max"))
    counts = b.scatter("add", zeros, [rows, i], b.full_like(v, 1), 0, wrap=True)
    return [sums, scaled(b, tops, counts)]


def torch_one_by_row(x, i, v):
    at = torch.arange(len(x)), i
    return [x[at], x.index_put(at, v)]


@case("f32[M,N,3] i32[M]<±N f32[M,3]", torch_one_by_row)
def one_entry_by_row(b, x, i, v):
    at = [b.iota([M], 0), i]
    return [b.gather(x, at, 0, wrap=True), b.scatter("last", x, at, v, 0, wrap=True)]


@case("f32[N,100] i64[]<±N f32[100]", lambda x, i, v: [x[i], x.index_put([i], v)])
def one_row(b, x, i, v):
    return [b.gather(x, [i], 0, wrap=True), b.scatter("last", x, [i], v, 0, wrap=True)]


# Gather, compute and scatter together


def torch_gcn(x, source, target, w):
    return [torch_sum(target, x[source] * w[:, None], len(x))]


@case("f32[N,64] i64[E]<N i64[E]<N f32[E]", torch_gcn, hot=True)
def gcn(b, x, source, target, w):
    return [into_rows(b, "add", target, scaled(b, b.gather(x, [source], 0), w))]


@case("f32[N,D] i32[E]<N i32[E]<N f32[E]", torch_gcn, sizes=[{"D": d} for d in (5, 0, 1, 64, 131)])
def gcn_dynamic_width(b, *arguments):
    return gcn(b, *arguments)


def torch_gat(x, left, right, source, target):
    score = torch.nn.functional.leaky_relu(left[source] + right[target], 0.25)
    weight = (score - torch_max(target, score.detach(), len(x))[target]).exp()
    weight = weight / torch_sum(target, weight, len(x))[target]
    return [torch_sum(target, x[source] * weight[..., None], len(x))]


@case("f32[N,2,8] f32[N,2] f32[N,2] i64[E]<N i64[E]<N", torch_gat, hot=True)
def gat(b, x, left, right, source, target):
    raw = b.apply("add", b.gather(left, [source], 0), b.gather(right, [target], 0))
    score = b.apply("select", b.apply("gt", raw, 0), raw, b.apply("mul", raw, 0.25))
    peak = into_rows(b, "max", target, b.apply("stop_gradient", score))
    weight = b.apply("exp", b.apply("sub", score, b.gather(peak, [target], 0)))
    weight = b.apply("div", weight, b.gather(into_rows(b, "add", target, weight), [target], 0))
    return [into_rows(b, "add", target, scaled(b, b.gather(x, [source], 0), weight))]


@case("f32[N,16] i64[E]<N i64[E]<N", lambda x, s, t: [torch_max(t, x[s], len(x))], hot=True)
def neighbour_max(b, x, source, target):
    return [into_rows(b, "max", target, b.gather(x, [source], 0))]


@case("f32[N,24] f32[M,24] i64[E]<N i64[E]<M", lambda x, y, i, j: [(x[i] * y[j]).sum(1)])
def edge_dot(b, x, y, i, j):
    return [b.reduce("add", b.apply("mul", b.gather(x, [i], 0), b.gather(y, [j], 0)), [1])]


def torch_bag_mean(table, ids, offsets):
    lengths = offsets.diff()
    total = torch_sum(torch.repeat_interleave(lengths), table[ids], len(lengths))
    return [total / lengths.clamp(min=1)[:, None]]


@case("f32[N,12] i64[E]<N i64[M+1]..E size[M]", lambda *a: torch_bag_mean(*a[:3]), hot=True)
def bag_mean(b, table, ids, offsets, bags):
    bag = b.segment_ids(offsets, E)
    total = into_rows(b, "add", bag, b.gather(table, [ids], 0), M)
    count = b.apply("maximum", into_rows(b, "add", bag, b.constant(1, [E], F32), M), 1)
    return [b.apply("div", total, b.broadcast(count, [M, 12], [1]))]


@case(
    "f32[N,16] f32[M,3] f16[B,40] i64[E]<N i32[E2]<M ui8[E3]<B",
    lambda x, y, z, i, j, k: [x[i], y[j], z[k]],
    hot=True,
)
def unequal_tables(b, *arguments):
    return [b.gather(x, [i], 0) for x, i in zip(arguments[:3], arguments[3:], strict=True)]


def torch_slices(x, v, i):
    joined = torch.cat([x[i][:, 1:8:3], v, x[i][:, :2]], 1)
    updated = x.clone()
    updated[1::2, 2:6] = x[: len(x) // 2, :4] * 2
    return [joined, updated, torch.cat([x, x[i]])[3:]]


@case("f32[N,8] f32[E,2] i64[E]<N", torch_slices, sizes=({}, {"N": 4}))
def slices_and_concat(b, x, v, i):
    picked = b.gather(x, [i], 0)
    joined = b.concat([b.slice(picked, 1, 1, 3, 3), v, b.slice(picked, 1, 0, 2)], 1)
    doubled = b.apply("mul", b.slice(b.slice(x, 0, 0, N // 2), 1, 0, 4), 2)
    odd_rows = b.update_slice(b.slice(x, 0, 1, N // 2, 2), doubled, 1, 2)
    stacked = b.slice(b.concat([x, picked], 0), 0, 3, N + E - 3)
    return [joined, b.update_slice(x, odd_rows, 0, 1, 2), stacked]


# Dense ops


@case(
    "f32[N,M,6]",
    lambda x: [x.sum(0), x.sum(1), x.sum(2), x.sum((0, 2)), x.sum()],
    sizes=({}, {"N": 0}, {"N": 3, "M": 700}),
)
def dense_sums(b, x):
    return [b.reduce("add", x, axes) for axes in ([0], [1], [2], [0, 2], [0, 1, 2])]


@case("f64[N,M,3]", lambda x: [x.amax(0), x.amin((1, 2)), x.prod(2)], special=True)
def dense_extremes(b, x):
    return [b.reduce("max", x, [0]), b.reduce("min", x, [1, 2]), b.reduce("mul", x, [2])]


@case("f32[N,D]", lambda x: [x.softmax(1)], sizes=({}, {"D": 300}))
def softmax(b, x):
    def spread(kind, value):
        return b.broadcast(b.reduce(kind, value, [1]), shape_of(x), [1])

    weight = b.apply("exp", b.apply("sub", x, spread("max", b.apply("stop_gradient", x))))
    return [b.apply("div", weight, spread("add", weight))]


@case(
    "f32[B,N,6] f32[3,1]",
    lambda x, y: [x.permute(1, 0, 2).reshape(-1, 3, 2) * y, x.flatten(), y.expand(len(x), 3, 4)],
)
def views(b, x, y):
    merged = b.reshape(b.permute(x, [1, 0, 2]), [N * B, 3, 2])
    product = b.apply("mul", merged, b.broadcast_to(y, [N * B, 3, 2]))
    return [product, b.reshape(x, [B * N * 6]), b.broadcast_to(y, [B, 3, 4])]


# Each function of one float, as torch computes it. Kernels and derivatives are tested on all.
OF_ANY = [
    "neg",
    "abs",
    "floor",
    "exp",
    "exp2",
    "expm1",
    "tanh",
    "sigmoid",
    "sin",
    "cos",
    "tan",
    "sinh",
    "cosh",
    "erf",
    "erfc",
    "asinh",
]
UNARY = {name: getattr(torch, name) for name in OF_ANY}
OF_POSITIVE = {
    "sqrt": torch.sqrt,
    "log": torch.log,
    "log2": torch.log2,
    "log10": torch.log10,
    "log1p": torch.log1p,
}
BINARY = ["add", "sub", "mul", "maximum", "minimum"]
COMPARISONS = ["eq", "ne", "lt", "le", "gt", "ge"]


def torch_float_functions(x, y):
    unary = [f(x) for f in UNARY.values()] + [f(y) for f in OF_POSITIVE.values()]
    return [
        *unary,
        *(getattr(x, name)(y) for name in BINARY),
        x / y,
        y**x,
        x.fmod(y),
        y.copysign(x),
        x.hypot(y),
        x.atan2(y),
        x * y + y,
        (y + 2).acosh(),
    ]


@case("f32[N,5] f32[N,5]+", torch_float_functions, special=True)
def float_functions(b, x, y):
    unary = [b.apply(name, x) for name in UNARY] + [b.apply(name, y) for name in OF_POSITIVE]
    binary = [b.apply(name, x, y) for name in [*BINARY, "div"]]
    rarer = [b.apply("fmod", x, y), b.apply("copysign", y, x), b.apply("hypot", x, y)]
    rarer += [b.apply("atan2", x, y), b.apply("fma", x, y, y)]
    return [*unary, *binary, b.apply("pow", y, x), *rarer, b.apply("acosh", b.apply("add", y, 2))]


def torch_integer_functions(x, y, p):
    y = y % 7 - 3
    safe = torch.where(y == 0, 1, y)
    plain = [getattr(x, name)(y) for name in BINARY + COMPARISONS]
    bits = [x & y, x | y, x ^ y, ~x, -x, x.abs(), ~p, p ^ (x < y), torch.where(p, x, y)]
    return [*plain, *bits, x // safe * (y != 0), x % safe]


@case("i32[E] i32[E] i1[E]", torch_integer_functions, grad=False)
def integer_functions(b, x, y, p):
    y = b.apply("sub", b.apply("rem", y, 7), 3)
    binary = [b.apply(name, x, y) for name in [*BINARY, *COMPARISONS, "and", "or", "xor"]]
    unary = [b.apply(name, x) for name in ("not", "neg", "abs")]
    logic = [b.apply("not", p), b.apply("xor", p, b.apply("lt", x, y)), b.apply("select", p, x, y)]
    return [*binary, *unary, *logic, b.apply("floordiv", x, y), b.apply("rem", x, y)]


def torch_random_bits(k):
    """In Python's integers, with keys and positions that fill both of their words."""

    def mixed(word):
        word = (word ^ word >> 16) * 0x7FEB352D % 2**32
        word = (word ^ word >> 15) * 0x846CA68B % 2**32
        return word ^ word >> 16

    def bits(key, position):
        second = (key >> 32) + key * 0x9E3779B1
        return mixed(((mixed((position + key) % 2**32) ^ position >> 32) + second) % 2**32) >> 1

    keys = (k * 0x2545F4914F6CDD1D).tolist()
    found = [[bits(key, n * step) for n, key in enumerate(keys)] for step in (1, 3 * 2**30 + 1)]
    return [torch.tensor(row, dtype=torch.int64) for row in found]


@case("i64[E]", torch_random_bits, grad=False)
def random_bits(b, k):
    key, position = b.apply("mul", k, 0x2545F4914F6CDD1D), b.iota(shape_of(k), 0)
    return [
        b.apply("random", key, at) for at in (position, b.apply("mul", position, 3 * 2**30 + 1))
    ]


CASTS = (F16, BF16, F64, I8, I64, BOOL)


def torch_casts(x, k, h):
    cast = [(x * 16).to(getattr(torch, dtype.torch_name)) for dtype in CASTS]
    return [*cast, k.float(), k.to(torch.uint8), (h * h).bfloat16().double() + h]


@case("f32[E] i16[E] bf16[E]", torch_casts, grad=False)
def casts(b, x, k, h):
    cast = [b.cast(b.apply("mul", x, 16), dtype) for dtype in CASTS]
    return [*cast, b.cast(k, F32), b.cast(k, U8), b.apply("add", b.apply("mul", h, h), h)]


def torch_positions(i, j):
    rows = len(i)
    checked = torch.where(j > 0, j.long(), 0)
    return [i % 3 + torch.arange(rows)[:, None], checked, torch.full([2], 2.0 * rows), rows + 1]


@case("i8[N,2]<±3 i32[N]", torch_positions, grad=False)
def positions_and_checks(b, i, j):
    b.require(N - 1, "needs a row")
    shifted = b.apply("add", b.check_index(i, 3, wrap=True), b.cast(b.iota([N, 2], 0, I32), I64))
    guarded = CheckIndexOp.make(with_dtype(j, I64), index=j, bound=201, guard=b.apply("gt", j, 0))
    return [shifted, b.insert(guarded), b.constant(2 * N, [2], F32), b.size(N + 1)]


# Matrix products


@case(
    "f32[N,B,D] f32[B,M,D]",
    lambda x, y: [(x.transpose(0, 1) @ y.transpose(1, 2)).permute(2, 0, 1)],
    sizes=({}, {"D": 0}, {"N": 1, "M": 1}, {"N": 35, "M": 67, "D": 33}),
)
def permuted_bmm(b, x, y):
    product = b.bmm(b.permute(x, [1, 0, 2]), b.permute(y, [0, 2, 1]), "bmk,bkn->bmn")
    return [b.permute(product, [2, 0, 1])]


@case("bf16[B,3,N,8] bf16[3,8,M]", lambda x, y: [x @ y])
def two_batch_axes_bf16(b, x, y):
    return [b.bmm(x, y, "bhmk,hkn->bhmn")]


@case(
    "f32[B,E,D]",
    lambda x: [x.cumsum(1).sin(), x.flip(2).cumsum(2).flip(2)],
    sizes=({}, {"D": 0}, {"E": 1}, {"D": 19, "B": 3}),
)
def running_sums(b, x):
    return [b.apply("sin", b.cumsum(x, 1)), b.cumsum(x, 2, True)]


@case(
    "f32[B,E,D]",
    lambda x: [
        x.argsort(stable=True) + 1,
        x.argsort(stable=True, descending=True)[..., : x.size(2) // 4],
    ],
    grad=False,
    special=True,
    sizes=({}, {"D": 0}, {"E": 1}, {"D": 230, "B": 3}),
)
def sorts(b, x):
    length = shape_of(x)[-1]
    return [b.apply("add", b.argsort(x, length), 1), b.argsort(x, length // 4, descending=True)]


@case(
    "f32[E,8] i1[E]",
    lambda x, mask: [x[mask].sin().sum(0), torch.cat([x[mask], x]).cos()],
    sizes=({}, {"E": 0}, {"E": 1}),
)
def masked_rows(b, x, mask):
    count, chosen = Size.named("K"), b.cast(mask, I64)
    offsets = b.cumsum(b.concat([b.constant(0, [1], I64), chosen], 0), 0)
    b.bind_size(b.reshape(b.slice(offsets, 0, E, 1), []), count)
    rows = b.gather(x, [b.segment_ids(offsets, count)], 0)
    return [b.reduce("add", b.apply("sin", rows), [0]), b.apply("cos", b.concat([rows, x], 0))]


@case("bf16[N,24] bf16[M,24] bf16[M]", lambda x, w, bias: [x @ w.t() + bias])
def layer_with_bias_bf16(b, x, w, bias):
    return [b.bmm(x, w, "mk,nk->mn", bias=b.broadcast(bias, [N, M], [0]))]


@case(
    "f32[E,3] f32[16,3] i64[E]<N size[N]",
    lambda e, w, i, n: [torch_sum(i, (e @ w.t()).tanh(), n)],
)
def thin_layer(b, e, w, i, n):
    return [into_rows(b, "add", i, b.apply("tanh", b.bmm(e, w, "ek,nk->en")))]


@case("f32[E,6] f32[N,6,4] i64[E]<N", lambda x, w, i: [(x[:, None] @ w[i])[:, 0]], hot=True)
def weights_by_kind(b, x, w, kind):
    return [b.bmm(x, b.gather(w, [kind], 0), "ek,ekn->en")]


@case(
    "f64[E,3] f64[E,2] f64[N,3] i32[E]<N",
    lambda x, y, z, i: [torch_sum(i, x[:, :, None] * y[:, None], len(z)), z.index_add(0, i, x)],
    grad=False,
)
def explicit_plan(b, x, y, z, i):
    plan = b.plan(i, N)
    return [b.bmm(x, y, "ek,en->skn", plan, "es"), b.segment_reduce("add", z, plan, x, 0)]
