"""The front end on fake CUDA tensors: a GPU gets the regions that the CPU gets, and they lower."""

from functools import partial

import fake_cuda
import pytest
import test_small_writes
import test_sparse_gradients
import torch
import torch.nn.functional as F
from backend_checks import check, compiled, fresh_dynamo, parameter, profiled, step  # noqa: F401
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint

import idxc
from idxc.bench.zoo import MODELS
from idxc.frontend.execute import steps
from idxc.frontend.split.nodes import SIZE_DEPENDS

aten = torch.ops.aten
NODES, EDGES, WIDTH = 7, 40, 8


def graph(dtype=torch.float32):
    ends = [torch.randint(NODES, (EDGES,)) for _ in "ij"]
    return parameter(NODES, WIDTH, dtype=dtype), parameter(WIDTH, WIDTH, dtype=dtype), *ends


def summed(x, j, messages):
    return messages.new_zeros(len(x), *messages.shape[1:]).index_add(0, j, messages)


def outline(fn, *args, **options):
    """The ops of each region, and what torch runs and how. It lowers each region both ways."""
    found = idxc.explain(fn, *args, options=options)
    forward = [part for part in found.graphs if part.direction == "forward"]
    return {
        "regions": [region.source_ops for part in forward for region in part.functions],
        "stretches": [(part.rest, part.rest_ops) for part in forward],
        "left": [op.reason for op in found.left if op.reason != SIZE_DEPENDS] + [*found.breaks],
        "kernels": len(found.kernels),
    }


def on_gpu(fn, *args, target="triton", **card):
    card = {"hip": "7.0" if target == "hip" else None, **card}
    with fake_cuda.card(**card), fake_cuda.faked(fn, *args) as fakes:
        found = outline(*fakes, target=target)
    assert found.pop("kernels") or not found["regions"]
    return found


def on_cpu(fn, *args):
    found = outline(fn, *args)
    del found["kernels"]
    return found


def attend(x, w, i, j):
    score = F.leaky_relu((x @ w)[i].sum(1) + x[j].sum(1))
    top = x.new_zeros(len(x)).scatter_reduce(0, j, score.detach(), "amax", include_self=False)
    weight = (score - top[j]).exp()
    return summed(x, j, x[i] * (weight / summed(x, j, weight)[j])[:, None])


def without_loops(x, w, i, j):
    keep = i != j
    return summed(x, j[keep], x[i[keep]]) @ w


def normalised(norm, x, w, i, j):
    return norm(x[i], w[0], w[1], *(x.new_ones(WIDTH) for _ in "mv"))


def batch_norm(rows, weight, bias, mean, variance):
    return F.batch_norm(rows, mean, variance, weight, bias, training=True)


def lstm_cell(x, w, i, j):
    weights, bias = w.repeat(4, 1), w[:4].flatten()
    return torch.lstm_cell(x[i], (x[j], x[i]), weights, weights, bias, bias)


PROGRAMS = {
    "layer": lambda x, w, i, j: F.linear(summed(x, j, (x @ w)[i]), w, w[0]).relu(),
    "edge layer": lambda x, w, i, j: F.silu(torch.cat([x[i], x[j]], 1) @ w.repeat(2, 1)),
    "attention": attend,
    "typed layer": lambda x, w, i, j: x[i, None] @ (x[:, :, None] * w)[j],
    "mask": without_loops,
    "layer norm": lambda x, w, i, j: F.layer_norm(x[i], (WIDTH,), w[0], w[1]),
    "group norm": lambda x, w, i, j: F.group_norm(x[i], 2, w[0], w[1]),
    "batch norm": partial(normalised, batch_norm),
    "losses": lambda x, w, i, j: F.cross_entropy(x[i] @ w, j) + F.logsigmoid(x[j]).mean(),
    "bags": lambda x, w, i, j: sum(
        F.embedding_bag(i, x, torch.arange(5, device=j.device), mode=mode)
        for mode in ("sum", "mean", "max")
    ),
    "checkpoint": lambda x, w, i, j: checkpoint(lambda x: x[i].sin() @ w, x, use_reentrant=False),
    "inner tangent": lambda x, w, i, j: torch.func.jvp(lambda x: (x[i] @ w).sin(), (x,), (x,)),
    "topk": lambda x, w, i, j: x[(x @ w).topk(2).indices % NODES],
    "convolution": lambda x, w, i, j: summed(x, j, F.conv1d(x[i, None], w[:1, None, :3]).tanh()),
}
CASES = {name: (fn, graph) for name, fn in PROGRAMS.items()}
for module in (test_sparse_gradients, test_small_writes):
    CASES |= {name: (fn, module.arguments) for name, fn in module.CASES.items()}
del CASES["weighted bags"]  # torch makes its constant on the CPU, so the GPU has one op more


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=() if name in PROGRAMS else pytest.mark.ci) for name in CASES]
)
def test_a_gpu_takes_the_cpus_regions(name):
    fn, arguments = CASES[name]
    wanted = on_cpu(fn, *arguments())
    assert wanted["regions"]
    assert not wanted["left"]
    assert on_gpu(fn, *arguments()) == on_gpu(fn, *arguments(), target="hip") == wanted


@pytest.mark.ci
@pytest.mark.parametrize("name", ["gcn", "gat", "edge_conv", "dlrm"])
def test_models(name):
    example = MODELS[name](False)
    given = example.model, *example.inputs(0)
    assert on_gpu(*given) == on_gpu(*given, target="hip") == on_cpu(*given)


def assert_is_one_region(found, *in_torch):
    assert len(found["regions"]) == 1
    assert found["stretches"] == [("eager torch", in_torch)]
    assert not found["left"]


@pytest.mark.parametrize(
    "fn",
    [
        lambda x, w, i, j: F.rms_norm(x[i], (WIDTH,), w[0]),
        lambda x, w, i, j: aten._fused_rms_norm(x[i], [WIDTH], w[0], 1e-5)[0],
        partial(normalised, lambda *given: torch.cudnn_batch_norm(*given, True, 0.1, 1e-5)[0]),
        partial(normalised, lambda *given: torch.miopen_batch_norm(*given, True, 0.1, 1e-5)[0]),
        lstm_cell,
    ],
    ids=["rms norm", "fused rms norm", "cudnn", "miopen", "lstm cell"],
)
def test_ops_that_only_a_gpu_has(fn):
    assert_is_one_region(on_gpu(fn, *graph()))


def test_large_layers_go_to_the_blas(monkeypatch):
    """With a bias, and on a batch of sequences. These tensors are real, so that the step runs."""

    def layer(x, w, bias, i):
        return F.linear(x[i], w, bias)

    monkeypatch.setenv("TRITON_INTERPRET", "1")
    given = parameter(600, 128), parameter(96, 128), parameter(96), torch.randint(600, (2, 256))
    ours = compiled(layer, target="triton")
    check(ours, layer, *given)
    assert [event.name for event in profiled(lambda: step(ours, *given))].count("aten::mm") == 3


@pytest.mark.parametrize("target", ["triton", "hip"])
def test_dropouts_mask_is_drawn_in_a_kernel_or_else_first(target):
    def fn(x, w, i, j):
        return summed(x, j, F.dropout(x[i] @ w, 0.3))

    found = on_gpu(fn, *graph(), target=target)
    assert_is_one_region(found)
    assert any("bernoulli" in op for op in found["regions"][0])
    with torch._inductor.config.patch(fallback_random=True):
        found = on_gpu(fn, *graph(), target=target)
    assert_is_one_region(found)
    assert not any("bernoulli" in op for op in found["regions"][0])


@pytest.mark.parametrize("name", ["layer", "edge layer", "attention", "layer norm", "losses"])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_autocast(name, dtype):
    with fake_cuda.autocast(dtype):
        found = on_gpu(PROGRAMS[name], *graph())
    assert_is_one_region(found)
    assert ("_to_copy" in found["regions"][0]) == (name != "layer norm")


ATTENTIONS = {
    "efficient": lambda q, p: aten._scaled_dot_product_efficient_attention(q, q, q, None, True, p),
    "flash": lambda q, p: aten._scaled_dot_product_flash_attention(q, q, q, p),
    "cudnn": lambda q, p: aten._scaled_dot_product_cudnn_attention(q, q, q, None, True, p),
}


@pytest.mark.parametrize("rate", [0.0, 0.1])
@pytest.mark.parametrize("name", ATTENTIONS)
def test_fused_attention_is_a_step_between_regions(name, rate):
    def layers(x, w, i, j):
        hidden = x[i]
        for _ in range(2):
            mixed = ATTENTIONS[name]((hidden @ w)[None, None], rate)[0][0, 0]
            hidden = hidden + F.dropout(mixed @ w, rate)
        return hidden

    found = on_gpu(layers, *graph(torch.bfloat16))
    [(rest, ops)] = found["stretches"]
    assert rest == "eager torch"
    assert sum(name in op for op in ops) == 2
    assert len(found["regions"]) == 3


@pytest.mark.parametrize(
    ("scaled", "in_torch"),
    [
        (lambda rows, s: rows * s, ()),
        (lambda rows, s: rows * torch.tensor(2.0).sqrt(), ()),
        (lambda rows, s: rows * s.to(rows.device), ()),
        (lambda rows, s: torch.where(rows > s, rows, s), ()),
        (lambda rows, s: rows / (s * s).exp(), ("mul", "exp")),
        (lambda rows, s: rows * torch.var_mean(s.expand(3))[1], ("var_mean",)),
    ],
)
def test_a_cpus_scalar_does_not_split_a_region(scaled, in_torch):
    found = on_gpu(lambda x, w, i, j, s: summed(x, j, scaled(x[i], s)), *graph(), parameter())
    assert_is_one_region(found, *in_torch)


def test_a_cpus_scalar_reaches_the_gpu_without_a_copy():
    class Names(TorchDispatchMode):
        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            seen.append(op.overloadpacket.__name__)
            return op(*args, **(kwargs or {}))

    seen, scalar = [], parameter()
    with fake_cuda.card(), fake_cuda.faked(scalar) as (fake,), Names():
        assert steps._filled_with(fake, torch.device("cuda")).is_cuda
    assert {"_to_copy", "copy_"}.isdisjoint(seen)
    filled = steps._filled_with(scalar, torch.device("cpu"))
    assert filled == scalar
    assert torch.autograd.grad(3 * filled, scalar) == (3,)


@pytest.mark.parametrize(
    ("card", "is_tuned"),
    [*(({"major": n}, n in (9, 10)) for n in (8, 9, 10, 12)), ({"hip": "7.0"}, False)],
    ids=str,
)
def test_a_grouped_product_stays_only_where_torch_has_a_kernel(card, is_tuned):
    rows, weights = (parameter(*shape, dtype=torch.bfloat16) for shape in ((16, 8), (3, 8, 8)))
    ends = torch.tensor([3, 3, 16], dtype=torch.int32)
    found = on_gpu(lambda *given: torch._grouped_mm(*given), rows, weights, ends, **card)
    assert found["regions"] == ([] if is_tuned else [("_grouped_mm",)])
    assert len(found["left"]) == is_tuned
