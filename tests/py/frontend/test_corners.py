"""Values, errors and gradients at the corners of arithmetic, against eager torch."""

import itertools

import pytest
import torch
import torch.nn.functional as F
from derivative_cases import interpreted  # noqa: F401

import idxc
from idxc.errors import IdxcError

INF, NAN = float("inf"), float("nan")
T = torch.tensor
on_interpreter = pytest.mark.usefixtures("interpreted")


def same(found, expected, **options):
    torch.testing.assert_close(found, expected, equal_nan=True, **options)


def same_bits(found, expected):
    same(found, expected, rtol=0, atol=0)
    same(found.nan_to_num().signbit(), expected.nan_to_num().signbit())


def grid(values, count, dtype=torch.float64):
    """Every combination of `count` of the values, as that many vectors."""
    return T(list(itertools.product(values, repeat=count)), dtype=dtype).t().contiguous().unbind()


def signed(*values):
    return [*values, *(-value for value in values), NAN]


def derivatives(function, inputs, order=1):
    """The result, the gradients of its sum, and up to `order` those of the gradients' sums."""
    leaves = [x.clone().requires_grad_(x.is_floating_point()) for x in inputs]
    floats = [x for x in leaves if x.requires_grad]
    found = level = [function(*leaves)]
    for _ in range(order):
        level = [
            gradient
            for y in level
            for gradient in (
                torch.autograd.grad(y.sum(), floats, create_graph=True, materialize_grads=True)
                if y.requires_grad
                else map(torch.zeros_like, floats)
            )
        ]
        found = found + level
    return [x.detach() for x in found]


def check(function, *inputs, order=1):
    same(derivatives(idxc.compile(function), inputs, order), derivatives(function, inputs, order))


def check_where_finite(functions, inputs, order=2):
    """Values must agree everywhere, and derivatives wherever eager's are finite."""
    names, count = list(functions), len(inputs)
    copies = [x.expand(len(names), -1) for x in inputs]

    def stacked(*xs):
        return torch.stack([functions[n](*(x[k] for x in xs)) for k, n in enumerate(names)])

    found = derivatives(idxc.compile(stacked), copies, order)
    expected = derivatives(stacked, copies, order)
    for number, (got, wanted) in enumerate(zip(found, expected, strict=True)):
        counts = wanted.isfinite() & ~expected[0].isnan() | (number == 0)
        if number > count:  # only where the gradient that was differentiated is a number
            counts &= expected[(number - 1) // count].isfinite()
        for k, name in enumerate(names):
            same(got[k][counts[k]], wanted[k][counts[k]], msg=lambda m, n=name: f"{n}: {m}")


def named(module, names):
    return {name: getattr(module, name) for name in names.split()}


# --- special values ---

POINTS = signed(0.0, 1e-3, 0.1, 0.5, 1.0, 2.5, 3.0, 6.0, 20.0, 50.0, 1e4, 1e17, INF)
PAIRS = signed(0.0, 0.1, 0.5, 1.0, 2.0, 800.0, 1e6, INF)
UNARY = {
    "trigonometry": named(torch, "sin cos tan asin acos atan sinc sinh cosh asinh acosh atanh"),
    "exponentials": named(torch, "exp exp2 expm1 log log2 log1p logit sigmoid tanh erf erfc"),
    "powers": {
        **named(torch, "abs sqrt rsqrt reciprocal frac round nan_to_num"),
        **{f"pow {k}": lambda x, k=k: x**k for k in (0, 2, 5, -1, -2, 0.5, 1.5)},
    },
    "activations": named(
        F, "relu elu selu celu gelu silu mish softplus logsigmoid hardswish hardtanh softshrink"
    ),
}
BINARY = {
    "functions": named(torch, "atan2 hypot copysign xlogy logaddexp maximum fmod remainder"),
    "layers": {
        "huber": lambda a, b: F.huber_loss(a, b, reduction="none"),
        "smooth_l1": lambda a, b: F.smooth_l1_loss(a, b, reduction="none", beta=0.5),
        "logits": lambda a, b: F.binary_cross_entropy_with_logits(a, b, reduction="none"),
        "prelu": lambda a, b: F.prelu(a[None], b)[0],
        "clamp": lambda a, b: a.clamp(b, b.abs()),
    },
    "reductions": {
        name: lambda a, b, f=f: f(torch.stack([a, b], 1))
        for name, f in {
            "logsumexp": lambda x: x.logsumexp(1),
            "std_mean": lambda x: torch.std_mean(x, 1)[0],
            "max": lambda x: x.max(1).values,
            "glu": lambda x: F.glu(x)[:, 0],
            **{f"norm {p}": lambda x, p=p: x.norm(p, dim=1) for p in (1, 2, -1, INF)},
        }.items()
    },
}


@on_interpreter
@pytest.mark.parametrize("group", UNARY)
def test_functions_of_one_special_value(group):
    check_where_finite(UNARY[group], grid(POINTS, 1))


@on_interpreter
@pytest.mark.parametrize("group", BINARY)
def test_functions_of_two_special_values(group):
    check_where_finite(BINARY[group], grid(PAIRS, 2))


@on_interpreter
def test_cross_entropy_at_certainty():
    def loss(x, target):
        return F.binary_cross_entropy(x, target, reduction="none")

    check_where_finite({"loss": loss}, grid([0.0, 1e-13, 0.3, 1.0], 2))


@on_interpreter
@pytest.mark.parametrize("reduction", ["none", "mean", "sum"])
def test_losses_reduce_masked_rows(reduction):
    def losses(x, y, w, m):
        a, b = (x, y) if reduction == "none" else (x[m], y[m])
        return (
            F.huber_loss(a, b, reduction=reduction, delta=0.2)
            + F.smooth_l1_loss(a, b, reduction=reduction, beta=0.0)
            + F.binary_cross_entropy(a, b, w.detach(), reduction=reduction)
        ) + w.sum()

    x, y = torch.rand(2, 3, 2, dtype=torch.float64, generator=torch.Generator().manual_seed(0))
    check(losses, x, y, T([2.0, 3.0]).double(), T([True, False, True]))


@on_interpreter
def test_hardsigmoid_is_flat_at_its_corners():
    check(lambda x: F.hardsigmoid(x), T([-3.0, 0.0, 3.0]))


@on_interpreter
def test_a_gradient_taken_inside_is_differentiated_at_the_corners():
    def force(x):
        energy = F.elu(x) + F.selu(x * 2, inplace=True) + F.logsigmoid(x)
        return torch.autograd.grad(energy.sum(), x, create_graph=True)[0]

    check(force, T([-800.0, -1.0, 0.0, 1.0, 800.0]).double())


@on_interpreter
def test_a_nan_has_no_gradient_through_a_clamp():
    check(lambda x, low: x.clamp(low).sum() + x.clamp(0, 1).sum(), T([NAN, 1, 0]), T([0, NAN, 0]))


@on_interpreter
def test_sinc_bends_at_zero():
    found = derivatives(idxc.compile(lambda x: x.sinc()), [T([0.0, 1e-9]).double()], order=2)
    same(torch.stack(found), T([[1.0] * 2, [0.0] * 2, [-(torch.pi**2) / 3] * 2]).double())


def test_the_rarer_functions_in_kernels():
    functions = {
        **named(torch, "hypot copysign"),
        **{n: lambda a, b, f=f: f(a) for n, f in named(torch, "erfc asinh acosh sinc").items()},
    }
    check_where_finite(functions, grid(signed(0.0, 0.1, 1.0, 2.5, 1e30, INF), 2, torch.float32), 0)


# --- signed zeros and division ---


def test_zeros_keep_their_signs():
    def zeros(x):
        found = [x.ceil() + 0, 0 + x, x - 0, x + -0.0, 0 - x, x * 0, x.round(), x.frac(), x.sinh()]
        return torch.stack([*found, x.atan(), x.asin(), x.expm1(), x.signbit().float()])

    x = T([-0.5, -0.0, 0.0])
    same(idxc.compile(zeros)(x), zeros(x))
    same(idxc.compile(zeros)(x).signbit(), zeros(x).signbit())


def divisions(a, b):
    rounded = [torch.div(a, b, rounding_mode=mode) for mode in ("floor", "trunc")]
    return torch.stack([a // b, a % b, a.fmod(b), *rounded])


@pytest.mark.parametrize("dtype", [torch.float64, torch.float32, torch.float16, torch.bfloat16])
def test_float_division_is_exact(dtype):
    def both(a, b):
        return torch.cat([divisions(a, b), divisions(a, 0.1), (7 % b)[None]])

    a, b = grid(signed(0.0, 0.003, 0.1, 0.7, 1.0, 3.0, 999.0, 6e4, 1e17, INF), 2, dtype)
    same_bits(idxc.compile(both)(a, b), both(a, b))


@pytest.mark.parametrize("dtype", [torch.int64, torch.uint8])
def test_integer_division_by_zero_raises(dtype):
    a, b, i = T([7, 8, 9], dtype=dtype), T([2, 0, 4], dtype=dtype), T([0, 2])
    compiled = idxc.compile(lambda a, b, i: divisions(a[i], b[i]))
    same(compiled(a, b, i), divisions(a[i], b[i]))
    complaint = r"ZeroDivisionError in aten\.\w+ at test_corners.py:\d+"
    with pytest.raises(RuntimeError, match=complaint) as caught:
        compiled(a, b, T([0, 1]))
    assert isinstance(caught.value, IdxcError)


@on_interpreter
@pytest.mark.parametrize("divide", [torch.floor_divide, torch.remainder, torch.fmod])
@pytest.mark.parametrize("zero", [0, T(0), T([1, 0])], ids=["number", "scalar", "vector"])
def test_every_zero_divisor_raises(divide, zero):
    with pytest.raises(RuntimeError, match="ZeroDivisionError"):
        idxc.compile(lambda a, b: divide(a, b))(T([3, 4]), zero)


def test_a_divisor_that_cannot_be_zero_is_not_tested():
    module = idxc.import_fx(lambda a: a // 3 + a % a.shape[0], (T([3, 4, 5]),))
    assert "check_divisor" not in str(module)


@on_interpreter
def test_a_bad_index_is_a_runtime_error_too():
    with pytest.raises(RuntimeError, match="index 5 is out of range"):
        idxc.compile(lambda x, i: x.gather(0, i))(torch.ones(3), T([0, 5]))


@on_interpreter
def test_a_half_product_is_scaled_before_it_is_rounded():
    def scaled(bias, q):
        m, options = q[0], {"beta": 0, "alpha": 0.125}
        return [
            torch.baddbmm(bias, q, q.mT, **options),
            torch.addbmm(bias, q, q.mT, **options),
            torch.addmm(bias, m, m.mT, **options),
            torch.addmv(bias, m, m[0], **options),
            torch.addmm(bias, m, m.mT, beta=-57344),
        ]

    for result in idxc.compile(scaled)(torch.ones(2).half(), torch.full((1, 2, 64), 32).half()):
        same(result, torch.full_like(result, 8192))


# --- bags ---

IDS, OFFSETS = T([0, 1, 2, 3, 3]), T([0, 1, 3])


@on_interpreter
def test_a_sum_bag_ends_at_the_last_offset():
    def bags(table, weights, ids, offsets):
        options = {"per_sample_weights": weights, "include_last_offset": True}
        return F.embedding_bag(ids, table, offsets, mode="sum", **options)

    table, weights = T([[1.0], [2.0], [3.0], [NAN]]), T([2.0, 3.0, 4.0, 5.0, 6.0])
    found = derivatives(idxc.compile(bags), [table, weights, IDS, OFFSETS])
    # Eager's gradient reads uninitialised memory for the entries beyond the last offset.
    expected = derivatives(bags, [table, weights[:3], IDS[:3], OFFSETS])
    same(found[:2], expected[:2])
    same(found[2][:3], expected[2])


@on_interpreter
@pytest.mark.parametrize(("mode", "padding"), [("sum", None), ("sum", 1), ("mean", 1), ("max", 1)])
def test_other_bags_run_to_the_end(mode, padding):
    def bags(table, ids, offsets):
        options = {"mode": mode, "padding_idx": padding, "include_last_offset": True}
        return F.embedding_bag(ids, table, offsets, **options)

    check(bags, torch.arange(8.0).double().view(4, 2), IDS, OFFSETS)


@pytest.mark.parametrize("padding", [None, 0])
def test_the_first_winner_of_a_max_bag_has_the_gradient(padding):
    def bags(table, ids, offsets):
        return F.embedding_bag(ids, table, offsets, mode="max", padding_idx=padding)

    table = T([[1.0, NAN, -INF], [1.0, 2.0, -INF], [1.0, NAN, -INF], [0.0, 2.0, -INF]])
    check(bags, table, T([0, 1, 2, 3, 3, 2, 1]), T([0, 4, 4]))


# --- masks ---


@on_interpreter
@pytest.mark.parametrize(
    "function",
    [
        lambda w, n: w / n[n > 0],
        lambda w, n: w * (12 // n[n > 0] + 7 % n[n > 0]),
        lambda w, n: torch.addcdiv(w, w, n[n > 0].double()),
        lambda w, n: torch.atan2(w - 1, (n[n > 0] - 1) * (n[n > 0] > 1)),
        lambda w, n: torch.xlogy(w, n[n > 0]),
        lambda w, n: w / n[n > 0][:, None].expand(-1, 2),
        lambda w, n: (w - 1).expand(n[n > 9].shape[0]).log(),
        lambda w, n: F.layer_norm(torch.outer(n, n).double()[n > 0], [3], w.expand(3), eps=0),
    ],
)
def test_masked_rows_reach_no_gradient(function):
    check(lambda w, n: function(w, n).sum(), T(1.0).double(), T([2, 0, 4]), order=2)


# --- ties ---


@on_interpreter
def test_dense_ties_have_eagers_gradients():
    def extremes(x):
        rows = [x.max(1).values, x.min(1).values, x.amax(1), x.amin(1), *x.aminmax(dim=1)]
        rows += [x.norm(INF, dim=1), x.maximum(x.flip(1))[:, 0], x.clamp(1, 2)[:, 0]]
        return sum(row * 3**k for k, row in enumerate(rows)) + x.max() + x.min()

    check(extremes, T([[1.0, 2.0, 2.0, 1.0], [-2.0, 2.0, -2.0, 0.0]]).double())


@pytest.mark.parametrize("name", ["amax", "amin"])
def test_an_excluded_base_is_never_a_tie(name):
    def reduced(base, src, i):
        kept = base.index_reduce(0, i, src, name)
        return kept + 10 * base.scatter_reduce(0, i, src, name, include_self=False)

    sign = 1 if name == "amax" else -1
    base, src = T([1.0, -INF, 5.0]) * sign, T([1.0, 1.0, -INF, -INF]) * sign
    _, by_base, by_src = derivatives(idxc.compile(reduced), [base, src, T([0, 0, 1, 1])])
    same(by_base, T([1 / 3, 1 / 3, 11]))
    same(by_src, torch.full((4,), 5 + 1 / 3))


@on_interpreter
@pytest.mark.parametrize("initial", [None, 1.0, 2.0])
def test_a_segments_initial_value_is_never_a_tie(initial):
    def peaks(x, lengths):
        return torch.segment_reduce(x, "max", lengths=lengths, initial=initial)

    check(peaks, T([1.0, 1.0, -INF]), T([2, 0, 1]))


@pytest.mark.parametrize(("x", "target"), [(0.5, -1.0), (1.5, 1.0), (NAN, 0.0)])
def test_cross_entropy_refuses_what_is_no_probability(x, target):
    def loss(x, target, keep):
        return F.binary_cross_entropy(x[keep], target[keep])

    given, compiled = (T([0.3, x, 0.9]), T([1.0, target, 0.0])), idxc.compile(loss, pure=True)
    keep = T([True, False, True])
    same(compiled(*given, keep), loss(*given, keep))
    with pytest.raises(RuntimeError, match=r"binary_cross_entropy.* must be in \[0, 1\]$"):
        compiled(*given, ~keep)


@on_interpreter
@pytest.mark.parametrize("mode", ["sum", "mean", "max"])
def test_ids_with_no_offsets_make_no_bags(mode):
    def bags(table, ids, offsets):
        return F.embedding_bag(ids, table, offsets, mode=mode)

    table = torch.ones(5, 3, requires_grad=True)
    found = idxc.compile(bags)(table, T([1, 4, 2]), T([], dtype=torch.int64))
    assert found.shape == (0, 3)
    assert not torch.autograd.grad(found.sum(), table)[0].any()


def test_equal_values_have_no_variance():
    def spread(x):
        return F.layer_norm(x, (768,), eps=1e-12), x.var(1)

    x = T([30.1, 0.1, -7e5, 1e-3, 123.456])[:, None].repeat(1, 768)
    assert not any(result.any() for result in idxc.compile(spread)(x))
