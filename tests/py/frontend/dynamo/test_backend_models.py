"""Unmodified models through torch.compile, against float64 eager."""

import pytest
import torch
from backend_checks import compiled, fresh_dynamo, indexing_ops  # noqa: F401

from idxc.bench import models
from idxc.bench.model_zoo import MODELS, RELATIONS, graph_network

QUICK = {"gcn", "gat", "edge_conv", "dlrm", "mixture_of_experts"}
OTHER_LAYERS = {
    "fast_rgcn": lambda pyg, d, _: pyg.FastRGCNConv(d, d, RELATIONS),
    "gatv2": lambda pyg, d, heads: pyg.GATv2Conv(d, d // heads, heads=heads),
    "sage_max": lambda pyg, d, _: pyg.SAGEConv(d, d, aggr="max"),
    "sage_std": lambda pyg, d, _: pyg.SAGEConv(d, d, aggr=["min", "std", "softmax"]),
    "res_gated": lambda pyg, d, _: pyg.ResGatedGraphConv(d, d),
    "agnn": lambda pyg, *_: pyg.AGNNConv(),
    "tag": lambda pyg, d, _: pyg.TAGConv(d, d, K=2),
    "cheb": lambda pyg, d, _: pyg.ChebConv(d, d, K=2),
    "film": lambda pyg, d, _: pyg.FiLMConv(d, d),
    "cg": lambda pyg, d, _: pyg.CGConv(d),
    "gen": lambda pyg, d, _: pyg.GENConv(d, d, norm="layer"),
}


def check_three_sizes(example, **options):
    ours = compiled(example.model, fullgraph=False, **{"strict": False, **options})
    for step in range(3):
        args = example.inputs(step)
        for tensor in args:
            tensor.requires_grad_(tensor.is_floating_point())
        assert models.relative_error(ours, example.model, args) < 1e-4
    return lambda: models.outputs_and_gradients(ours, example.model, args)


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=() if name in QUICK else pytest.mark.long) for name in MODELS]
)
def test_model(name):
    assert indexing_ops(check_three_sizes(MODELS[name](False))) == []


@pytest.mark.long
@pytest.mark.parametrize("name", MODELS)
def test_model_with_inductor(name):
    check_three_sizes(MODELS[name](False), rest="inductor")


@pytest.mark.long
@pytest.mark.parametrize("name", OTHER_LAYERS)
def test_other_layers(name):
    example = graph_network(OTHER_LAYERS[name], False)
    assert indexing_ops(check_three_sizes(example)) == []


@pytest.mark.parametrize("name", ["gcn", pytest.param("gat", marks=pytest.mark.long)])
def test_a_whole_graph_with_sizes_that_depend_on_data(name):
    example = MODELS[name](False)
    ours = compiled(example.model, strict=False)
    args = example.inputs(0)
    assert models.relative_error(ours, example.model, args) < 1e-4
    assert indexing_ops(lambda: models.outputs_and_gradients(ours, example.model, args)) == []


def test_two_runs_from_one_seed_end_in_the_same_bits():
    def train(threads):
        torch.set_num_threads(threads)
        torch.manual_seed(0)
        example = MODELS["gat"](False)
        model, (x, _) = example.model, example.inputs(0)
        ours = compiled(model, fullgraph=False, strict=False)
        optimiser = torch.optim.Adam(model.parameters(), lr=0.01)
        for _ in range(5):
            optimiser.zero_grad()
            ours(x, torch.randint(len(x), (2, 20_000))).square().mean().backward()
            optimiser.step()
        return list(model.parameters())

    threads = torch.get_num_threads()
    try:
        first, second = train(2), train(3)
    finally:
        torch.set_num_threads(threads)
    torch.testing.assert_close(first, second, atol=0, rtol=0)


def test_the_error_measure_sees_a_wrong_gradient():
    example = MODELS["sage"](False)

    def wrong(*args):
        output = example.model(*args)
        return 1.01 * output - 0.01 * output.detach()

    assert models.relative_error(wrong, example.model, example.inputs(0)) > models.TOLERANCE


@pytest.mark.long
def test_the_benchmark_measures_every_contender():
    result = models.measure("sage", seconds=0, full=False)
    assert result.milliseconds.keys() == result.peak_bytes.keys() == {"eager", "inductor", "idxc"}
    assert min(result.peak_bytes.values()) > 0
