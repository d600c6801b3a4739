"""The rest of a graph under Inductor. Each of its compilations is slow, so there are few."""

import subprocess
import sys

import pytest
import torch
import torch.nn.functional as F
from backend_checks import (
    check,
    compiled,
    fresh_dynamo,  # noqa: F401
    parameter,
    profiled,
    smoothed,
    step,
)
from torch._dynamo.utils import counters
from torch.autograd import forward_ad
from torch.utils.checkpoint import checkpoint

import idxc


def mixed(x, w, source, target):
    hidden = F.layer_norm(smoothed(x) @ w, x.shape[1:])
    return torch.zeros_like(x).index_add(0, target, hidden[source]).t()


def arguments(nodes=7, edges=23):
    return parameter(nodes, 4), parameter(4, 4), *(torch.randint(nodes, (edges,)) for _ in "st")


def with_inductor(fn, **settings):
    return compiled(fn, rest="inductor", **settings)


def op_names(call):
    return {event.name for event in profiled(call)}


def has_regions(call):
    return any(name == "idxc::call_module" for name in op_names(call))


def test_regions_run_inside_inductors_graph_at_any_size():
    ours = with_inductor(mixed, dynamic=True)
    check(ours, mixed, *arguments())
    with torch.compiler.set_stance("fail_on_recompile"):
        args = arguments(12, 50)
        assert check(ours, mixed, *args)[0].stride() == mixed(*args).stride()
        names = op_names(lambda: step(ours, *args))
        assert has_regions(lambda: ours(*args))
        assert not names & {"aten::native_layer_norm", "aten::index_put_", "aten::index_add"}
        with pytest.raises(idxc.IndexRangeError, match="index 12 is out of range"):
            ours(*args[:3], torch.full((50,), 12))


def test_higher_derivatives_run_the_stretch_again_with_the_same_random_numbers():
    def fn(x, w, source, target):
        return mixed(F.dropout(x, 0.3), w * x.mean(), source, target)

    def derivatives(f):
        torch.manual_seed(1)
        scaled = w * x[0]  # one input that leads to another
        y = f(x, scaled, *ends)
        seeds = torch.randn(2, *y.shape)
        batched = torch.autograd.grad(y, x, seeds, is_grads_batched=True, retain_graph=True)
        first = torch.autograd.grad(y.sin().sum(), (x, w), create_graph=True)
        second = torch.autograd.grad(
            sum(g.square().sum() for g in first), (x, w), retain_graph=True
        )
        again = torch.autograd.grad(y.sum(), (x, w))
        with forward_ad.dual_level():
            tangent = forward_ad.unpack_dual(f(forward_ad.make_dual(x, x.cos()), w, *ends)).tangent
        return y, batched, first, second, again, tangent

    (x, w, *ends), ours = arguments(), with_inductor(fn, fallback_random=True)
    torch.testing.assert_close(derivatives(ours), derivatives(fn), atol=2e-3, rtol=2e-3)
    assert has_regions(lambda: ours(x, w, *ends))


@pytest.mark.ci
def test_numbers_that_change_stay_with_inductor():
    def fn(x, i, rate, k):
        return (smoothed(x) * rate).softmax(-1)[i] * rate + k

    x, _, i, _ = arguments()
    ours = with_inductor(fn)
    for k in range(12):
        check(ours, fn, x, i, k / 3 - 1.1, 3 - k)
    assert has_regions(lambda: ours(x, i, 9.5, -20))


def test_inductor_is_not_imported_for_indexing_and_matrix_products():
    script = """if True:
        import sys, torch
        fn = lambda x, w, i: torch.zeros_like(x).index_add(0, i, (x @ w)[i])
        x, i = torch.ones(3, 4, requires_grad=True), torch.tensor([0, 0, 2])
        torch.compile(fn, backend="idxc")(x, torch.eye(4), i).sum().backward()
        assert x.grad[:, 0].tolist() == [2, 0, 1]
        assert "torch._inductor.compile_fx" not in sys.modules
        assert "torch._inductor.lowering" not in sys.modules
    """
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-2000:]


def gathered_norms(x, i):
    return smoothed(x).softmax(-1)[i]


@pytest.mark.parametrize(
    "order", [("inductor", "idxc"), pytest.param(("idxc", "inductor"), marks=pytest.mark.long)]
)
def test_caches_are_kept_apart(order, tmp_path):
    # A width that no other test, and no earlier run, can have left in Inductor's cache.
    x, i = torch.randn(7, 5 + order.index("idxc")), torch.randint(7, (23,))
    with torch.compiler.config.patch(cache_key_tag=str(tmp_path)):
        for is_warm in (False, True):
            for backend in order:
                torch._dynamo.reset()
                counters.clear()
                fn = torch.compile(gathered_norms, backend=backend)
                torch.testing.assert_close(fn(x, i), gathered_norms(x, i))
                assert counters["inductor"]["fxgraph_cache_hit"] == is_warm
                assert has_regions(lambda fn=fn: fn(x, i)) == (backend == "idxc")


def test_a_loss_is_left_whole_to_inductor():
    def loss(table, w, ids):
        return F.cross_entropy(smoothed(table)[ids] @ w, ids)

    explanation = idxc.explain(loss, parameter(7, 4), parameter(4, 7), torch.randint(7, (23,)))
    taken = {op for region in explanation.functions for op in region.source_ops}
    assert taken == {"index"}
    assert explanation.left == []


def under_cond(x, w, source, target):
    return torch.cond(
        x.sum() > 0, lambda h: F.gelu(h), lambda h: h.sin(), (smoothed(x)[source] @ w,)
    )


def checkpointed(*args):
    return checkpoint(mixed, *args, use_reentrant=False)


def masked(x, w, source, target):
    keep = source != target
    return mixed(x, w, source[keep], target[keep])


def tangent_feeds_a_view(x, w, source, target):
    return (smoothed(x)[source] @ w).softmax(-1).view(-1)


@pytest.mark.long
@pytest.mark.parametrize("fn", [under_cond, checkpointed, masked, tangent_feeds_a_view])
def test_features(fn):
    ours = with_inductor(fn, strict=False)
    for sizes in ((7, 23), (9, 40), (12, 30)):
        check(ours, fn, *arguments(*sizes))


@pytest.mark.long
def test_dropout_uses_one_mask_in_both_passes():
    def fn(x, i):
        return F.dropout(x[i], 0.5)

    x, i = torch.ones(7, 4, requires_grad=True), torch.randint(7, (200,))
    result = with_inductor(fn)(x, i)
    result.sum().backward()
    assert result.unique().tolist() == [0, 2]
    torch.testing.assert_close(x.grad, torch.zeros(7, 4).index_add(0, i, result.detach()))


@pytest.mark.long
def test_autocast_and_an_update_in_place():
    def fn(memory, x, w, i):
        hidden = F.gelu(smoothed(x) @ w)
        memory.index_add_(0, i, hidden.detach().float()[i])
        return hidden[i]

    x, w, i, _ = arguments()
    memories = torch.zeros(2, 7, 4).unbind()
    with torch.autocast("cpu", dtype=torch.bfloat16):
        found = step(with_inductor(fn), memories[0].clone(), x, w, i)
        wanted = step(fn, memories[1].clone(), x, w, i)
    torch.testing.assert_close(found, wanted, atol=0.3, rtol=0.05)


@pytest.mark.long
def test_ddp_splits_the_graph(tmp_path):
    from test_backend_training import run_two_processes

    run_two_processes(tmp_path, "inductor")
