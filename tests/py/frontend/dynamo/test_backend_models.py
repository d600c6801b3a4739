"""Unmodified models through torch.compile, against float64 eager."""

import json
import sys

import pytest
import torch
from backend_checks import compiled, fresh_dynamo, indexing_ops  # noqa: F401
from torch import nn

import idxc
from idxc.bench import models
from idxc.bench.zoo import FAMILIES, projects
from idxc.bench.zoo import MODELS as ZOO
from idxc.bench.zoo.example import Example
from idxc.bench.zoo.graphs import RELATIONS, graph_network, relations


class MixtureOfExperts(nn.Module):
    """Each token goes to its two best experts, by indexing their stacked weights."""

    def __init__(self, experts, width):
        super().__init__()
        self.router = nn.Linear(width, experts)
        self.up = nn.Parameter(torch.randn(experts, width, 2 * width) / width**0.5)
        self.down = nn.Parameter(torch.randn(experts, 2 * width, width) / width**0.5)

    def forward(self, x):
        gates, chosen = self.router(x).softmax(-1).topk(2)
        expert, token = chosen.flatten(), torch.arange(2 * len(x), device=x.device) // 2
        hidden = nn.functional.gelu(torch.bmm(x[token].unsqueeze(1), self.up[expert]))
        mixed = torch.bmm(hidden, self.down[expert]).squeeze(1) * gates.reshape(-1, 1)
        return torch.zeros_like(x).index_add(0, token, mixed)


def mixture_of_experts(full):
    experts, width, tokens = 3, 4, 11
    model = MixtureOfExperts(experts, width)
    return Example(model, lambda step: (torch.randn(tokens + 3 * step, width),))


# The force fields' libraries are large, and need two versions of e3nn.
MODELS = {name: make for name, make in ZOO.items() if name not in FAMILIES["forces"]}
MODELS["mixture_of_experts"] = mixture_of_experts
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
            tensor.requires_grad_(tensor.is_floating_point() and tensor.layout is torch.strided)
        assert models.relative_error(ours, example, args) < 1e-4
    return lambda: models.outputs_and_gradients(ours, example.model, args)


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=() if name in QUICK else pytest.mark.long) for name in MODELS]
)
@pytest.mark.ci
def test_model(name):
    assert indexing_ops(check_three_sizes(MODELS[name](False))) == []


@pytest.mark.long
@pytest.mark.parametrize("name", MODELS)
def test_model_with_inductor(name):
    check_three_sizes(MODELS[name](False), rest="inductor")


@pytest.mark.long
@pytest.mark.parametrize("name", OTHER_LAYERS)
def test_other_layers(name):
    example = graph_network(OTHER_LAYERS[name], False, relations if "rgcn" in name else None)
    assert indexing_ops(check_three_sizes(example)) == []


@pytest.mark.parametrize(
    "name",
    [
        pytest.param(name, marks=pytest.mark.ci if name == "topk_pool" else pytest.mark.long)
        for name in projects.MODELS
    ],
)
def test_a_project_is_one_graph(name):
    example = projects.MODELS[name](False)
    ours = torch.compile(example.model, backend="idxc", options={"fallback_random": True})
    for step in range(3):
        assert models.relative_error(ours, example, example.inputs(step)) < example.tolerance
    assert not idxc.explain(example.model, *example.inputs(0)).breaks


@pytest.mark.parametrize("name", ["gcn", pytest.param("gat", marks=pytest.mark.long)])
def test_a_whole_graph_with_sizes_that_depend_on_data(name):
    example = MODELS[name](False)
    ours = compiled(example.model, strict=False)
    args = example.inputs(0)
    assert models.relative_error(ours, example, args) < 1e-4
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

    assert models.relative_error(wrong, example, example.inputs(0)) > 1e-3


@pytest.mark.long
def test_the_benchmark_measures_every_contender():
    result = models.measure("sage", seconds=0, full=False)
    assert result.milliseconds.keys() == result.peak_bytes.keys() == {"eager", "inductor", "idxc"}
    assert min(result.peak_bytes.values()) > 0


def test_the_benchmark_skips_a_missing_library_unless_its_model_is_named(monkeypatch, capsys):
    monkeypatch.setitem(sys.modules, "torch_geometric", None)
    monkeypatch.setitem(models.FAMILIES, "graphs", {"gcn": ZOO["gcn"]})
    assert models.main(["graphs"]) == 0
    assert "skipped: this model needs torch-geometric" in capsys.readouterr().out
    assert models.main(["gcn"]) == 1


def test_the_benchmark_writes_its_figures_and_its_plot(monkeypatch, tmp_path, capsys):
    result = models.Result(0, {"eager": 6, "idxc": 2, "inductor": 5}, {"eager": 4, "idxc": 1}, 1)
    monkeypatch.setattr(models, "measure", lambda *_, **__: result)
    monkeypatch.setattr(models, "keep_freed_memory", lambda: None)
    table, plot = tmp_path / "new/steps.json", tmp_path / "steps.svg"
    assert models.main(["experts", "--json", str(table), "--plot", str(plot)]) == 0
    assert "experts: geometric mean 2.50x" in capsys.readouterr().out
    assert json.loads(table.read_text()).keys() == FAMILIES["experts"].keys()
    assert all(f">{text}<" in plot.read_text() for text in ("mixtral", "2.50x", "0.25x"))
