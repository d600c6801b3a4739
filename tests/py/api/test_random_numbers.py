"""Random tensors that kernels draw: eager's distribution, under torch's seed."""

import math
from functools import partial

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from backend_checks import compiled, fresh_dynamo, parameter, profiled, saved_shapes  # noqa: F401
from cpu_functions import threads
from derivative_cases import interpreted  # noqa: F401
from torch.autograd import grad
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint
from torch_geometric.utils import softmax

import idxc
from idxc.dialects.random_bits import BITS, random_bits
from idxc.errors import UnsupportedError
from idxc.frontend.partition import carve

pure = partial(idxc.compile, pure=True)
WAYS = {"backend": compiled, "guarded": idxc.compile, "pure": pure}
every_way = pytest.mark.parametrize("way", WAYS.values(), ids=WAYS)
on_interpreter = pytest.mark.usefixtures("interpreted")
IDS = torch.arange(600) % 7
equal = partial(assert_close, atol=0, rtol=0)


def dropped(x, i, p=0.5):
    return F.dropout(x[i], p)


def ones(dtype=torch.float32):
    return torch.ones(7, 40, dtype=dtype, requires_grad=True)


def seeded(call, seed=1):
    torch.manual_seed(seed)
    return call()


def assert_rate(events, p):
    """Within five standard deviations."""
    assert abs(events.double().mean() - p) <= 5 * math.sqrt(p * (1 - p) / events.numel())


def assert_independent(a, b):
    assert_rate((a != 0) == (b != 0), 0.5)


# --- the generator ---


def stream(key, start=0, step=1):
    return random_bits(np.int64(key), start + step * np.arange(1 << 16))


def assert_uniform(cells, count):
    """Chi-squared, which may be neither too large nor too small."""
    expected = len(cells) / count
    statistic = ((np.bincount(cells, minlength=count) - expected) ** 2).sum() / expected
    assert abs(statistic - (count - 1)) < 5 * math.sqrt(2 * (count - 1))


@pytest.mark.parametrize("key", [0, 1, -1, 1 << 32, 0x1234_5678_9ABC_DEF0])
def test_the_bits_are_uniform_and_independent_of_their_neighbours(key):
    bits = stream(key)
    assert bits.min() >= 0 and bits.max() < 1 << BITS
    others = [stream(key, 1 << power) for power in (16, 20, 31, 32, 33, 40)]
    others += [stream(key, lag) for lag in (1, 2, 8, 64, 1433)]
    others += [stream(key ^ 1 << bit, lag) for bit in (0, 1, 31, 32, 62) for lag in (0, 1)]
    others += [stream(key + 1, -1)]
    for shift in (0, 13, BITS - 5):
        assert_uniform(stream(key, step=256) >> shift & 31, 32)
        for other in others:
            assert_uniform((bits >> shift & 31) * 32 + (other >> shift & 31), 1024)


# --- the distribution ---

SPELLINGS = {
    "dropout": (lambda r: F.dropout(r, 0.3), 0.7),
    "in place": (lambda r: F.dropout(r, 0.3, inplace=True), 0.7),
    "native": (lambda r: torch.native_dropout(r, 0.3, True)[0], 0.7),
    "its mask": (lambda r: torch.native_dropout(r, 0.3, True)[1], 0.7),
    "features": (lambda r: F.dropout1d(r.view(600, 20, 2), 0.3)[..., 0], 0.7),
    "alpha": (lambda r: F.alpha_dropout(r, 0.3, True), 0.7),
    "bernoulli": (lambda r: torch.bernoulli(r.detach(), 0.01), 0.01),
    "bernoulli_": (lambda r: r.new_empty(600, 40, dtype=torch.int32).bernoulli_(0.9), 0.9),
    "transposed": (lambda r: F.dropout(r.t(), 0.3), 0.7),
    "rand": (lambda r: r * (torch.rand(r.shape) < 0.2), 0.2),
}


@on_interpreter
@pytest.mark.parametrize(("spelling", "p"), SPELLINGS.values(), ids=SPELLINGS)
def test_each_spelling_has_eagers_values_at_eagers_rate(spelling, p):
    def fn(x):
        return spelling(x[IDS])

    ours, x = pure(fn), ones()
    found, wanted = seeded(lambda: ours(x)), seeded(lambda: fn(x))
    assert_close(found.unique(), wanted.unique())
    assert (found.stride(), found.requires_grad) == (wanted.stride(), wanted.requires_grad)
    assert_rate(found == found.max(), p)
    assert not torch.equal(found == found.max(), wanted == wanted.max())  # so a kernel drew it


@on_interpreter
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32, torch.float64])
def test_each_float_type(dtype):
    x = ones(dtype)
    uniform, kept = pure(lambda x: (torch.rand_like(x[IDS]), dropped(x, IDS, 0.3)))(x)
    equal(kept.unique(), dropped(x, IDS, 0.3).unique())
    assert_rate(kept != 0, 0.7)
    assert uniform.dtype == dtype and uniform.min() >= 0 and uniform.max() < 1
    assert_uniform((uniform.double() * 64).long().flatten().numpy(), 64)
    assert_rate(uniform.double() * 2 / torch.finfo(dtype).eps % 2 == 1, 0.5)  # the last digit


@on_interpreter
def test_certainties_and_a_bad_probability():
    def fn(x):
        rows = x[IDS]
        found = [F.dropout(rows, p) for p in (0.0, 1.0)] + [F.dropout(rows, 0.5, training=False)]
        found += [torch.native_dropout(rows, p, True)[0] for p in (0.0, 1.0)]
        return torch.stack([*found, *(torch.bernoulli(rows, p) for p in (0.0, 1.0))])

    x = parameter(7, 4)
    equal(pure(fn)(x), fn(x))
    with pytest.raises(RuntimeError, match="expects p to be in"):
        idxc.compile(lambda x: x[IDS].bernoulli_(1.5))(x)


# --- seeds ---


@every_way
def test_a_seed_repeats_and_all_else_is_independent(way):
    ours, x = way(lambda x, i: (dropped(x, i), dropped(x, i))), ones()
    first, later = seeded(lambda: (ours(x, IDS), ours(x, IDS)))
    equal(seeded(lambda: ours(x, IDS)), first)
    with torch.random.fork_rng():
        equal(ours(x, IDS), later)
    equal(ours(x, IDS), later)
    assert_independent(*first)
    assert_independent(first[0], later[0])
    assert_independent(first[0], seeded(lambda: ours(x, IDS), 2)[0])  # as on the next rank
    assert_independent(first[0][1:], first[0][:-1])
    assert_independent(first[0][:, 1:], first[0][:, :-1])
    assert "aten::bernoulli_" not in {event.name for event in profiled(lambda: ours(x, IDS))}


def test_the_count_of_threads_changes_no_bit():
    ours, x, i = pure(dropped), ones(), torch.arange(50_000) % 7
    found = []
    for count in (1, 3):
        with threads(count):
            found.append(seeded(lambda: ours(x, i)))
    equal(*found)


@on_interpreter
@every_way
def test_fallback_random_gives_eagers_numbers(way):
    x = ones()
    ours = way(dropped, fallback_random=True)
    equal(seeded(lambda: ours(x, IDS)), seeded(lambda: dropped(x, IDS)))


@on_interpreter
def test_inductors_setting_does_too():
    from torch._inductor import config

    x = ones()
    with config.patch(fallback_random=True):
        equal(seeded(lambda: compiled(dropped)(x, IDS)), seeded(lambda: dropped(x, IDS)))


@on_interpreter
def test_torch_draws_from_another_generator_and_in_a_graph_with_no_indexing():
    generator, x = torch.Generator(), ones()

    def own(x):
        return x[IDS].bernoulli_(0.5, generator=generator)

    def dense(x):
        return F.dropout(x.sin(), 0.5)

    for fn, ours in (own, idxc.compile(own)), (dense, compiled(dense)):
        found = []
        for call in (fn, ours):
            generator.manual_seed(3)
            found.append(seeded(partial(call, x)))
        equal(*found)


@on_interpreter
def test_a_refused_region_has_the_same_numbers(monkeypatch):
    def fn(x):
        return dropped(x, IDS, 0.3), torch.rand_like(x), torch.rand_like(x.double())

    def refuse(*arguments, **keywords):
        raise UnsupportedError("it is refused")

    x = ones()
    wanted = seeded(lambda: pure(fn)(x))
    monkeypatch.setattr(carve, "make_region", refuse)
    with pytest.warns(UserWarning, match="it is refused"):
        equal(seeded(lambda: pure(fn)(x)), wanted)


# --- derivatives ---


def attention(x, scores, source, target, drop):
    shares = drop(softmax(scores[source] + scores[target], target, num_nodes=len(x)))
    return torch.zeros_like(x).index_add(0, target, x[source] * shares[..., None])


def with_second_derivatives(y, *sources):
    first = grad(y.sin().sum(), sources, create_graph=True)
    return y, first, grad(sum(g.square().sum() for g in first), sources)


@pytest.mark.parametrize("way", [pure, pytest.param(compiled, marks=pytest.mark.ci)])
@on_interpreter
def test_every_derivative_sees_the_forwards_mask(way):
    x, scores = parameter(7, 2, 3, dtype=torch.float64), parameter(7, 2, dtype=torch.float64)
    ends, drop = torch.randint(7, (2, 90)), partial(F.dropout, p=0.4)
    mask = seeded(lambda: pure(drop)(torch.ones(90, 2, dtype=torch.float64)))
    found = seeded(lambda: way(partial(attention, drop=drop))(x, scores, *ends))
    wanted = attention(x, scores, *ends, mask.mul)
    assert_close(*(with_second_derivatives(y, x, scores) for y in (found, wanted)))


def test_attention_with_dropout_defers_its_softmax():
    fn = partial(attention, drop=partial(F.dropout, p=0.4))
    found = idxc.explain(pure(fn), parameter(7, 2, 3), parameter(7, 2), *torch.randint(7, (2, 90)))
    assert "divides each segment's sum" in str(found)


def test_no_mask_is_saved():
    ours, x = pure(dropped), ones()
    assert max(map(math.prod, saved_shapes(ours, x, IDS))) <= len(IDS)
    y = ours(x, IDS)
    equal(grad(y.sum(), x)[0], torch.zeros(7, 40).index_add(0, IDS, y.detach()))


@on_interpreter
@pytest.mark.parametrize("is_reentrant", [False, True])
@pytest.mark.parametrize("is_inside", [False, True])
def test_a_checkpoint_draws_the_same_mask_again(is_reentrant, is_inside):
    def squared(x, i):
        return dropped(x, i).square()

    wrap, x = partial(checkpoint, use_reentrant=is_reentrant), ones()
    ours = compiled(lambda x, i: wrap(squared, x, i)) if is_inside else partial(wrap, pure(squared))
    (y := ours(x, IDS)).sum().backward()
    assert_rate(y != 0, 0.5)
    equal(x.grad, torch.zeros(7, 40).index_add(0, IDS, 2 * y.detach()))


@on_interpreter
@pytest.mark.parametrize("is_inside", [False, True])
def test_vmaps_randomness(is_inside):
    def mapped(randomness):
        fn = partial(dropped, i=IDS)
        vmap = partial(torch.vmap, randomness=randomness)
        return (pure(vmap(fn)) if is_inside else vmap(pure(fn)))(torch.ones(2, 7, 40))

    equal(*mapped("same"))
    assert_independent(*mapped("different"))
    with pytest.raises(RuntimeError, match="randomness"):
        mapped("error")


@on_interpreter
@every_way
def test_dropout_on_the_rows_that_a_mask_selects(way):
    def fn(x, i):
        kept = i[i != 3]
        return torch.zeros_like(x).index_add(0, kept, dropped(x, kept))

    x = ones()
    y = (compiled(fn, strict=False) if way is compiled else way(fn))(x, IDS)
    equal(grad(y.sum(), x)[0], y)
    assert len(y[0].unique()) > 5 and not y[3].any()
    assert abs(y.sum() / (40 * (IDS != 3).sum()) - 1) < 0.04


@pytest.mark.ci
def test_a_key_passes_through_inductor():
    def fn(x, i):
        return dropped(x, i) * torch.lgamma(x[i] + 2)

    x, ours = ones(), compiled(fn, rest="inductor")
    assert idxc.explain(fn, x, IDS).graphs[0].rest == "Inductor"
    found = seeded(lambda: ours(x, IDS))
    wanted = seeded(lambda: compiled(fn)(x, IDS))
    assert_close(grad(found.sum(), x, retain_graph=True), grad(wanted.sum(), x, retain_graph=True))
    assert_close(
        with_second_derivatives(found, x), with_second_derivatives(wanted, x), atol=1e-2, rtol=1e-4
    )
