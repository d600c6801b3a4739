"""A case for each op that has a rule, and the inputs on which `accuracy.py` measures them."""

import math
from functools import partial

import torch
import torch.nn.functional as F
from accuracy import NOT_FINITE, Apart, Group, torch_backward

aten, prims, T = torch.ops.aten, torch.ops.prims, torch.tensor
F64, INF = torch.float64, math.inf


def named(names, module=torch):
    return {name: getattr(module, name) for name in names.split()}.items()


def of_one(names, module=torch):
    return {name: lambda x, f=f: f(x) for name, f in named(names, module)}


def of_two(names):
    return {name: lambda x, y, f=f: f(x, y) for name, f in named(names)}


def with_backward(cases):
    """Each key names an op, and then the backward op that torch has for it."""
    forward = {key.split()[0] + "".join(key.partition(",")[1:]): f for key, f in cases.items()}
    return forward | {key.split(" ", 1)[1]: torch_backward(f) for key, f in cases.items()}


# --- elementwise ops ---

POINTS = [0, 0.125, 0.5, 1, 2, 3, 4, 8, 9, 10, 27, 64, 100, 1000, 32768, math.pi / 2, math.pi]


def elements(values, dtype):
    """`values(count)` gives numbers. `p` and `q` are probabilities, and `m` is a mask."""
    x, y, z = (values(1156).to(dtype) for _ in range(3))
    p, q = (t.double().abs().nan_to_num(0.5).to(dtype) for t in (x, y))
    p, q = (torch.where(t > 1, 1 - 1 / t, t) for t in (p, q))
    return {"x": x, "y": y, "z": z, "p": p, "q": q, "m": torch.rand(len(x)) < 0.5}


def between(low, high):
    def values(least, count):
        powers = torch.empty(count, dtype=F64).uniform_(math.log(abs(low)), math.log(abs(high)))
        return powers.exp().clamp(min=least) * math.copysign(1, low)

    return lambda dtype: elements(partial(values, torch.finfo(dtype).tiny / 128), dtype)


def pairs_of(points):
    """Every pair of these and their negatives."""
    signed = T([*points, *(-p for p in points)], dtype=F64)
    pairs = torch.cartesian_prod(signed, signed)

    def draw(dtype):
        columns = iter([*pairs.T, pairs[:, 0].flip(0)])
        return elements(lambda count: next(columns).repeat(count)[:count], dtype)

    return draw


RANGES = [(1e-12, 1e-4), (1e-3, 0.3), (0.3, 1), (0.999, 1.001), (1, 3), (3, 10), (10, 85)]
RANGES += [(1e4, 1e4 + 3), (1e5, 1e15)]
SPANS = {f"{s * a:g} to {s * b:g}": between(s * a, s * b) for a, b in RANGES for s in (1, -1)}
SPANS["mixed signs"] = partial(elements, lambda count: torch.randn(count, dtype=F64) * 2)
SPANS["exact points"] = pairs_of(POINTS)
SPANS[NOT_FINITE] = pairs_of([0.5, 2, INF, math.nan])

ELEMENTARY = of_one("""
    acos acosh asin asinh atan atanh cos cosh exp exp2 expm1 log log10 log1p log2 sin sinh sqrt
    tan tanh
""")
FUNCTIONS = Group(
    {
        **ELEMENTARY,
        **of_one("erf erfc sigmoid sinc rsqrt reciprocal logit deg2rad rad2deg"),
        **of_two("atan2 hypot pow xlogy logaddexp"),
        **{f"pow, {n:.3g}": lambda x, n=n: x**n for n in (2, 3, 7, -2, 0.5, 1 / 3, 1.5)},
        # At -inf eager's value is NaN, and yet its slope is 0.
        "pow, -0.5": lambda x: x.clamp(min=-6e4) ** -0.5,
        "logit, clamped": lambda x: x.logit(1e-3),
        **{f"pow, of {n}": lambda x, n=n: n**x for n in (2, 10)},
    },
    SPANS,
)
ARITHMETIC = Group(
    {
        **of_one("abs neg ceil floor trunc round frac sign sgn nan_to_num"),
        **of_two("add sub rsub mul div maximum minimum copysign fmod remainder"),
        "floor_divide": lambda x, y: torch.floor_divide(x.detach(), y.detach()),
        "heaviside": lambda x, y: torch.heaviside(x.detach(), y.detach()),
        "add, scaled": lambda x, y: torch.add(x, y, alpha=0.3),
        "div, by a number": lambda x: x / 3,
        "addcmul": lambda x, y, z: torch.addcmul(x, y, z, value=0.3),
        "addcdiv": lambda x, y, z: torch.addcdiv(x, y, z, value=0.3),
        "lerp": lambda x, y, p: torch.lerp(x, y, p),
        "lerp, by a number": lambda x, y: torch.lerp(x, y, 0.999),
        "prod, of a pair": lambda x, y: torch.stack([x, y], 1).prod(1),
        "clamp": lambda x, y, z: x.clamp(y, z),
        "clamp_min": lambda x: x.clamp_min(0.5),
        "clamp_max": lambda x: x.clamp_max(0.5),
        "linalg_cross": lambda x, y: torch.linalg.cross(x[1:].view(-1, 3), y[1:].view(-1, 3)),
        "native_dropout_backward": lambda x, m: aten.native_dropout_backward(x, m, 1 / 0.9),
        "_to_copy": lambda x: x.double().to(x.dtype),
        "convert_element_type": lambda x: prims.convert_element_type(x.detach(), F64),
    },
    SPANS,
)
ACTIVATIONS = Group(
    {
        **of_one("celu hardshrink softshrink", F),
        "threshold": lambda x: F.threshold(x, 0.5, 2),
        **with_backward(
            {
                **{
                    f"{name} {name}_backward": fn
                    for name, fn in of_one(
                        "elu gelu hardsigmoid hardswish hardtanh leaky_relu mish silu softplus", F
                    ).items()
                },
                "gelu gelu_backward, tanh": lambda x: F.gelu(x, approximate="tanh"),
                "relu threshold_backward": lambda x: x.relu(),
                "glu glu_backward": lambda x: F.glu(x),
                "log_sigmoid_forward log_sigmoid_backward": lambda x: F.logsigmoid(x),
                "_prelu_kernel _prelu_kernel_backward": lambda x, y: F.prelu(x[None], y),
                "mse_loss mse_loss_backward": lambda x, y: F.mse_loss(x, y, reduction="none"),
                "huber_loss huber_loss_backward": lambda x, y: F.huber_loss(x, y, "none"),
                "smooth_l1_loss smooth_l1_loss_backward": lambda x, y: F.smooth_l1_loss(
                    x, y, reduction="none", beta=0.3
                ),
                "binary_cross_entropy binary_cross_entropy_backward": (
                    lambda p, q: F.binary_cross_entropy(p, q, reduction="none")
                ),
            }
        ),
        **{f"{k}_backward": torch_backward(f) for k, f in of_one("sigmoid tanh logit").items()},
        "binary_cross_entropy_with_logits": lambda x, q: F.binary_cross_entropy_with_logits(
            x, q, reduction="none"
        ),
    },
    SPANS,
)


# --- sums ---


def filled(kind, shape, dim, dtype):
    """Terms that are alike make the errors of a sum add up, and an offset makes them cancel."""
    match kind:
        case "normal":
            values = torch.randn(shape)
        case "positive":
            values = torch.rand(shape)
        case "offset":
            values = torch.randn(shape) + (1000 if dtype.itemsize > 2 else 30)
        case "alike":
            values = (torch.rand(shape) + 0.1).narrow(dim, 0, 1).expand(shape).contiguous()
        case "exact whole numbers":
            values = torch.randint(-2, 3, shape)
    return values.to(dtype)


def regimes(draw):
    kinds = "normal", "positive", "offset", "alike", "exact whole numbers"
    return {kind: partial(draw, kind) for kind in kinds}


def lines(shape, dim, kind, dtype):
    """`w` and `b` lie along the lines, and `r` and `s` across them."""
    x, y = (filled(kind, shape, dim, dtype) for _ in range(2))
    w, b, r, s = ((torch.rand(shape[d]) + 0.5).to(dtype) for d in (dim, dim, 1 - dim, 1 - dim))
    label = torch.randint(shape[dim], (shape[1 - dim],))
    return {"x": x, "y": y, "w": w, "b": b, "r": r, "s": s, "label": label, "dim": dim}


SUMS = {
    "sum": lambda x, dim: x.sum(dim),
    "mean": lambda x, dim: x.mean(dim),
    "sum, of products": lambda x, y, dim: (x * y).sum(dim),
    "var": lambda x, dim: x.var(dim),
    "linalg_vector_norm": lambda x, dim: x.norm(dim=dim),
    "logsumexp": lambda x, dim: x.logsumexp(dim),
    "_softmax": lambda x, dim: x.softmax(dim),
    "cumsum": lambda x, dim: x.cumsum(dim),
}
LONG_ROWS = Group(SUMS, regimes(partial(lines, (24, 20_000), 1)))
LONG_COLUMNS = Group(SUMS, regimes(partial(lines, (20_000, 24), 0)))


def _rms_norm_backward(x, w, y):
    scale = x.detach().float().square().mean(1, keepdim=True).add(1e-5).rsqrt()
    found = aten._fused_rms_norm_backward(y, x, x.shape[1:], scale, w, [True, True])
    return [gradient.detach() for gradient in found]


def _rms_norm(x, w):
    return F.rms_norm(x, x.shape[1:], w, 1e-5)


def _attention(x, y):
    q, k = x.view(1, 4, -1, 40)[:, :, :64], y.view(1, 4, -1, 40)
    return aten._scaled_dot_product_flash_attention_for_cpu(q, k, k)[0]


def _batch_norm(op, *rest):
    """The lines are the channels, and they are trained on."""
    return lambda x, r, s: op(x[None], r, s, *rest, True, 0.1, 1e-5)[0]


def _running(r):
    return r.detach().clone(), r.detach().clone()


ROWS = Group(
    {
        **SUMS,
        "sum, of two axes": lambda x: x.view(-1, 250, 4).sum((1, 2)),
        "nansum": lambda x: x.nansum(1),
        "prod": lambda x: x[:, :8].prod(1),
        "cumprod": lambda x: x[:, :8].cumprod(1),
        "_cdist_forward": lambda x: torch.cdist(x[:20], x[28:]),
        "_cdist_backward": torch_backward(lambda x: torch.cdist(x[:20], x[28:])),
        "_euclidean_dist": lambda x: torch.cdist(x[:30, :3], x[30:, :3]),
        "std": lambda x: x.std(1),
        "var_mean": lambda x: torch.var_mean(x, 1),
        "std_mean": lambda x: torch.std_mean(x, 1),
        "linalg_vector_norm, 3": lambda x: x.norm(3, dim=1),
        "_safe_softmax": lambda x: aten._safe_softmax(x, 1),
        "_softmax_backward_data": torch_backward(lambda x: x.softmax(1)),
        **with_backward({"_log_softmax _log_softmax_backward_data": lambda x: x.log_softmax(1)}),
        **with_backward(
            {
                "nll_loss_forward nll_loss_backward": lambda x, label: F.nll_loss(x, label),
                "nll_loss2d_forward nll_loss2d_backward": lambda x, label: F.nll_loss(
                    x[..., None, None], label[:, None, None]
                ),
            }
        ),
    },
    regimes(partial(lines, (48, 1000), 1)),
)
NORMS = Group(
    {
        **with_backward(
            {
                "native_layer_norm native_layer_norm_backward": lambda x, w, b: F.layer_norm(
                    x, w.shape, w, b
                ),
                "native_group_norm native_group_norm_backward": lambda x, r, s: F.group_norm(
                    x[None], 24, r, s
                ),
                "native_batch_norm native_batch_norm_backward": _batch_norm(
                    aten.native_batch_norm, None, None
                ),
            }
        ),
        "_native_batch_norm_legit": _batch_norm(aten._native_batch_norm_legit),
        "_native_batch_norm_legit_functional": lambda x, r, s: [
            result.detach().to(x.dtype)
            for result in aten._native_batch_norm_legit_functional(
                x[None], r, s, *_running(r), True, 0.1, 1e-5
            )[-2:]
        ],
        "_native_batch_norm_legit_no_training": lambda x, r, s: (
            aten._native_batch_norm_legit_no_training(x[None], r, s, *_running(r), 0.1, 1e-5)[0]
        ),
        "_fused_rms_norm": Apart(
            lambda x, w: aten._fused_rms_norm(x, x.shape[1:], w, 1e-5)[0], _rms_norm
        ),
        "_fused_rms_norm_backward": Apart(
            _rms_norm_backward, lambda x, w, y: torch.autograd.grad(_rms_norm(x, w), (x, w), y)
        ),
        "_weight_norm_interface": lambda x, r: aten._weight_norm_interface(x, r[:, None])[0],
    },
    regimes(partial(lines, (48, 1000), 1)),
)


# --- products ---


def factors(kind, dtype):
    x, y = filled(kind, (24, 20_000), 1, dtype), filled(kind, (20_000, 24), 0, dtype)
    return {"x": x, "y": y, "c": filled(kind, (24, 24), 0, dtype)}


def _halves(x, y):
    return x.view(24, 2, -1).transpose(0, 1), y.view(2, -1, 24)


def _lstm_gates(x, c):
    return x[:, :96], x[:, 96:192], c


def _no_biases(x, width):
    return x.new_zeros(2, width).unbind()


def _lstm(x, c):
    given, hidden, cell = _lstm_gates(x, c)
    i, f, g, o = (given + hidden).chunk(4, 1)
    new = f.sigmoid() * cell + i.sigmoid() * g.tanh()
    return o.sigmoid() * new.tanh(), new


def _gru(x, c):
    given, hidden = x[:, :72].chunk(3, 1), x[:, 72:144].chunk(3, 1)
    reset, update = ((given[k] + hidden[k]).sigmoid() for k in (0, 1))
    new = (given[2] + reset * hidden[2]).tanh()
    return new + update * (c - new)


PRODUCTS = Group(
    {
        "mm": lambda x, y: x @ y,
        "addmm": lambda c, x, y: torch.addmm(c, x, y),
        "addmm, of a linear layer": lambda c, x, y: F.linear(x[:, :512], y[:512].t(), c[0]),
        "bmm": lambda x, y: torch.bmm(*_halves(x, y)),
        "baddbmm": lambda c, x, y: torch.baddbmm(c, *_halves(x, y), alpha=0.5),
        "addbmm": lambda c, x, y: torch.addbmm(c, *_halves(x, y)),
        "mv": lambda x, y: x.mv(y[:, 0]),
        "addmv": lambda c, x, y: torch.addmv(c[0], x, y[:, 0]),
        "dot": lambda x, y: x[0].dot(y[:, 0]),
        "vdot": lambda x, y: x[0].vdot(y[:, 0]),
        "addr": lambda c: torch.addr(c, c[0], c[1]),
        "trace": lambda c: c.trace(),
        "_scaled_dot_product_flash_attention_for_cpu": lambda x, y: _attention(x[0] / 4, y[:1000]),
        "_thnn_fused_lstm_cell": Apart(
            lambda x, c: aten._thnn_fused_lstm_cell(*_lstm_gates(x, c), *_no_biases(x, 96))[:2],
            _lstm,
        ),
        "_thnn_fused_gru_cell": Apart(
            lambda x, c: aten._thnn_fused_gru_cell(x[:, :72], x[:, 72:144], c)[0], _gru
        ),
    },
    regimes(factors),
)
# Torch traces this op only in bf16.
GROUPED = Group(
    {
        "_grouped_mm": Apart(
            lambda x, y: aten._grouped_mm(x, y, T([8000, 20_000], dtype=torch.int32)),
            lambda x, y: torch.stack([x[:, :8000] @ y[:8000], x[:, 8000:] @ y[8000:]]),
        )
    },
    regimes(factors),
)


# --- long segments ---


def entries(kind, dtype):
    """Row `i[e]` of the table `t` goes with row e of `v`, and `starts` cuts those into runs."""
    t, v = filled(kind, (6, 8), 0, dtype), filled(kind, (12_000, 8), 0, dtype)
    w, starts = filled("positive", (12_000,), 0, dtype), T([0, 3, 300, 2000, 2001, 7000, 12_000])
    return {"t": t, "v": v, "w": w, "i": torch.randint(6, (12_000,)), "starts": starts}


def _each(i):
    return i[:, None].expand(-1, 8)


def _bag_parts(t, i, starts):
    return aten._embedding_bag(t.detach(), i, starts[:-1], False, 1)[1:]


SEGMENTS = Group(
    {
        "index_add": lambda t, i, v: t.index_add(0, i, v),
        "scatter_add": lambda t, i, v: t.scatter_add(0, _each(i), v),
        "scatter_reduce": lambda t, i, v: t.scatter_reduce(0, _each(i), v, "mean"),
        "index_reduce": lambda t, i, v: t.index_reduce(0, i, v, "mean"),
        "index_put": lambda t, i, v: t.index_put([i], v, True),
        "put": lambda t, i, w: t.put(i, w, True),
        "index": lambda t, i: t[i],
        "index_select": lambda t, i: t.index_select(0, i),
        "gather": lambda t, i: t.gather(0, _each(i)),
        "take": lambda t, i: t.take(i),
        "embedding_renorm": lambda t, i: aten.embedding_renorm(t.detach(), i, 1.0, 2.0),
        **with_backward(
            {
                "embedding embedding_dense_backward": lambda t, i: F.embedding(i, t),
                "segment_reduce _segment_reduce_backward": lambda v, starts: torch.segment_reduce(
                    v, "mean", offsets=starts
                ),
                "_embedding_bag _embedding_bag_backward "
                "_embedding_bag_per_sample_weights_backward": (
                    lambda t, i, starts, w: F.embedding_bag(
                        i, t, starts[:-1], mode="sum", per_sample_weights=w
                    )
                ),
            }
        ),
        "_embedding_bag_forward_only": lambda t, i, starts: F.embedding_bag(
            i, t.detach(), starts[:-1]
        ),
        "_embedding_bag_dense_backward": lambda t, i, starts: aten._embedding_bag_dense_backward(
            t.detach(), i, *_bag_parts(t, i, starts), 6, False, 1, None
        ),
    },
    regimes(entries),
)


# --- ops that round nothing ---


def small(dtype):
    x, y = torch.randn(2, 4, 6).to(dtype)
    k, n = torch.randint(-9, 9, (2, 4, 6))
    return {"x": x, "y": y, "k": k, "n": n, "m": k > 0, "i": T([2, 0, 3])}


def given(calls, has_gradient=True):
    """Each op, with what it takes after one tensor."""

    def case(op, rest):
        return lambda x: op(x if has_gradient else x.detach(), *rest)

    return {
        key: case(getattr(aten if hasattr(aten, key) else prims, key), rest)
        for key, rest in calls.items()
    }


def _and_copies(calls):
    return calls | {f"{name}_copy": rest for name, rest in calls.items()}


_VIEWS = {"alias": (), "diagonal": (), "expand": ([2, 4, 6],), "permute": ([1, 0],), "t": ()}
_VIEWS |= {"split_with_sizes": ([1, 3],), "squeeze": (0,), "transpose": (0, 1), "unbind": ()}
_VIEWS |= {"unsqueeze": (1,), "view": ([3, 8],)}
_OTHERS = {"clone": (), "detach": (), "select": (0, 1), "slice": (1, 1, 5, 2), "split": (2,)}
_OTHERS |= {"unsafe_split": (2,), "unsafe_split_with_sizes": ([1, 3],), "_unsafe_view": ([24],)}
_OTHERS |= {"_reshape_alias": ([24], [1]), "flip": ([0],), "roll": ([1], [1]), "repeat": ([2, 1],)}
_OTHERS |= {"constant_pad_nd": ([1, 2], 0.5), "tril": (), "triu": (1,), "diag_embed": ()}
_OTHERS |= {"amax": ([1],), "amin": ([0],), "max": (1,), "min": (1,), "topk": (2,), "fill": (0.3,)}
_CONSTANT = {"argmax": (1,), "argmin": (0,), "aminmax": (), "all": (1,), "any": (0,), "zero": ()}
_CONSTANT |= {op: () for op, _ in named("count_nonzero isnan isinf isposinf isneginf signbit")}
_CONSTANT |= {"zeros_like": (), "ones_like": (), "full_like": (0.3,), "new_full": ([3], 0.3)}
_CONSTANT |= {"new_zeros": ([3],), "new_ones": ([3],), "lift_fresh_copy": (), "view_of": ()}
_CONSTANT |= {"rev": ([1],), "split_dim": (1, 2), "collapse_view": (0, 1)}
_CONSTANT |= {"broadcast_in_dim": ([4, 2, 6], [0, 2])}
_MADE = {"zeros": ([3],), "ones": ([3],), "full": ([3], 0.3), "scalar_tensor": (0.3,), "eye": (3,)}
_MADE |= {"tril_indices": (3, 4), "triu_indices": (3, 4), "_efficientzerotensor": ([3],)}
_EMPTY = {"empty": ([3],), "empty_strided": ([3], [1]), "empty_permuted": ([2, 3], [1, 0])}
_EMPTY_LIKE = {"empty_like": (), "new_empty": ([3],), "new_empty_strided": ([3], [1])}

MOVERS = Group(
    {
        **given(_and_copies(_VIEWS) | _OTHERS),
        **given(_CONSTANT, False),
        **{k: lambda k=k, a=a: getattr(aten, k)(*a).clone() for k, a in _MADE.items()},
        **{k: lambda k=k, a=a: getattr(aten, k)(*a).fill_(2) for k, a in _EMPTY.items()},
        **{k: lambda x, f=f: f(x).fill_(2) for k, f in given(_EMPTY_LIKE, False).items()},
        **of_two("eq ne lt le gt ge logical_and logical_or logical_xor"),
        **{op: lambda k, n, f=f: f(k, n) for op, f in named("bitwise_and bitwise_or bitwise_xor")},
        "bitwise_not": lambda k: ~k,
        "logical_not": lambda k: k.logical_not(),
        "isfinite": lambda x: prims.isfinite(x.detach()),
        "reshape": lambda x: prims.reshape(x.detach(), [3, 8]),
        "iota": lambda k: prims.iota(
            5, start=2, step=3, dtype=k.dtype, device=k.device, requires_grad=False
        ),
        "lift_fresh": lambda x: aten.lift_fresh(x.detach()),
        "bucketize": lambda k, x: torch.bucketize(k, x.new_tensor([-3, 0, 0.5, 4])),
        "histc": lambda k, x: torch.histc(k.double(), 5, -3, 4),
        "searchsorted": lambda k: torch.searchsorted(torch.arange(-5, 6), k),
        "sort": lambda x: x.sort(stable=True),
        "nonzero": lambda m: m.nonzero(),
        "masked_select": lambda x, m: x.masked_select(m),
        "masked_scatter": lambda x, m, y: x.masked_scatter(m, y),
        "bincount": lambda i: i.bincount(),
        "_unique": lambda k: aten._unique(k)[0],
        "_unique2": lambda k: k.unique(return_counts=True),
        "unique_dim": lambda k: k.unique(dim=0),
        "unique_consecutive": lambda k: k.unique_consecutive(),
        "cat": lambda x, y: torch.cat([x, y], 1),
        "stack": lambda x, y: torch.stack([x, y], 1),
        "copy": lambda x, y: x.clone().copy_(y),
        "where": lambda m, x, y: torch.where(m, x, y),
        "masked_fill": lambda x, m: x.masked_fill(m, 0.3),
        "select_scatter": lambda x, y: x.select_scatter(y[0], 0, 2),
        "slice_scatter": lambda x, y: x.slice_scatter(y[:2], 0, 1, 3),
        "diagonal_scatter": lambda x, y: x.diagonal_scatter(y[:, 0]),
        "select_backward": torch_backward(lambda x: x[1]),
        "slice_backward": torch_backward(lambda x: x[1:3]),
        "diagonal_backward": torch_backward(lambda x: x.diagonal()),
        "index_copy": lambda x, i, y: x.index_copy(0, i, y[:3]),
        "index_fill": lambda x, i: x.index_fill(0, i, 0.3),
        "scatter": lambda x, i, y: x.scatter(0, i[None], y[:1, :3]),
        "repeat_interleave": lambda x, i: x[:3].repeat_interleave(i, 0, output_size=5),
        "_unsafe_index": lambda x, i: aten._unsafe_index(x, [i]),
        "_unsafe_index_put": lambda x, i, y: aten._unsafe_index_put(x, [i], y[:3]),
        "_index_put_impl": lambda x, i, y: aten._index_put_impl(x.detach(), [i], y[:3].detach()),
        "_unsafe_masked_index": lambda x, m, i: aten._unsafe_masked_index(x, m[:3], [i], 0.5),
        "_unsafe_masked_index_put_accumulate": lambda x, m, i, y: (
            aten._unsafe_masked_index_put_accumulate(x * 0, m[:3], [i], y[:3])
        ),
    },
    {"any values": small},
    is_exact=True,
)
RANGES_OF_NUMBERS = Group(
    {
        "arange": lambda x: torch.arange(1000.1, 2000, 0.1, dtype=x.dtype),
        "linspace": lambda x: torch.linspace(-3, 1000.7, 5001, dtype=x.dtype),
        "linspace, of whole numbers": lambda x: torch.linspace(-8, 8, 17, dtype=x.dtype),
    },
    {"exact ends": small},
)

GROUPS = {
    "functions": FUNCTIONS,
    "arithmetic": ARITHMETIC,
    "activations": ACTIVATIONS,
    "long rows": LONG_ROWS,
    "long columns": LONG_COLUMNS,
    "rows": ROWS,
    "norms": NORMS,
    "products": PRODUCTS,
    "grouped": GROUPED,
    "segments": SEGMENTS,
    "movers": MOVERS,
    "ranges": RANGES_OF_NUMBERS,
}
