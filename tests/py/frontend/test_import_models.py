"""Whole models: `import_fx`, `idxc import`, and the round trip through a compiled folder."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from harness import call_interpreter
from importing import Interpreted, with_gradients
from torch import nn
from torch.fx.experimental.proxy_tensor import make_fx
from torch_geometric import nn as geometric

import idxc
from idxc.cli import import_model, main
from idxc.dialects.builder import functions
from idxc.source import parse_module

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


class TwoLayers(nn.Module):
    def __init__(self, first, second):
        super().__init__()
        self.first, self.second = first, second

    def forward(self, x, *graph):
        return self.second(F.elu(self.first(x, *graph)), *graph).log_softmax(-1)


class Dlrm(nn.Module):
    def __init__(self):
        super().__init__()
        self.bottom, self.top = nn.Linear(3, 4), nn.Linear(4 + 3, 1)
        self.bags = nn.ModuleList(nn.EmbeddingBag(9, 4, mode=mode) for mode in ("sum", "mean"))

    def forward(self, dense, ids, offsets, fixed):
        x = self.bottom(dense).relu()
        features = torch.stack([x, self.bags[0](ids, offsets), self.bags[1](fixed)], 1)
        rows = torch.tensor([i for i in range(3) for _ in range(i)])
        columns = torch.tensor([j for i in range(3) for j in range(i)])
        pairs = torch.bmm(features, features.transpose(1, 2))[:, rows, columns]
        return self.top(torch.cat([x, pairs], 1)).sigmoid()


def graph(nodes):
    """Its first edges are self-loops, which some layers mask out."""
    edges = torch.randint(nodes, (2, 3 * nodes + 1))
    edges[1, :2] = edges[0, :2] = torch.arange(2)
    return torch.randn(nodes, 4, dtype=torch.float64, requires_grad=True), edges


def weighted_graph(nodes):
    x, edges = graph(nodes)
    edges[1, 2:] = (edges[0, 2:] + 1) % nodes
    return x, edges, torch.rand(edges.shape[1], dtype=torch.float64, requires_grad=True)


def clicks(batch):
    offsets = torch.randint(2 * batch, (batch,)).sort().values
    offsets[0] = 0
    dense = torch.randn(batch, 3, dtype=torch.float64, requires_grad=True)
    return dense, torch.randint(9, (2 * batch + 1,)), offsets, torch.randint(9, (batch, 3))


def build(make):
    torch.manual_seed(0)
    return make().double().eval()


def expected_of(model, inputs):
    return with_gradients(model(*inputs), [*inputs, *model.parameters()])


@pytest.mark.parametrize(
    "make, inputs",
    [
        (lambda: TwoLayers(geometric.GCNConv(4, 6), geometric.GCNConv(6, 3)), graph),
        pytest.param(
            lambda: TwoLayers(geometric.GATConv(4, 3, heads=2), geometric.GATConv(6, 3)),
            graph,
            marks=pytest.mark.ci,
        ),
        (Dlrm, clicks),
    ],
    ids=["gcn", "gat", "dlrm"],
)
def test_round_trip(make, inputs, tmp_path):
    model, file = build(make), tmp_path / "model.mlir"
    file.write_text(str(idxc.import_fx(model, inputs(7))))
    assert main(["compile", str(file), "--grad", "-o", str(tmp_path / "out")]) == 0
    loaded = idxc.load(tmp_path / "out")
    for size in (7, 5, 40):
        given = inputs(size)
        arguments = [*given, *model.parameters(), *model.buffers()]
        actual = with_gradients(loaded(*arguments), arguments)
        torch.testing.assert_close(actual, expected_of(model, given))


def _transformer(name, **sizes):
    import transformers

    class Hidden(nn.Module):
        def __init__(self):
            super().__init__()
            kind = getattr(transformers, name)
            self.model = kind(kind.config_class(vocab_size=11, use_cache=False, **sizes))

        def forward(self, ids):
            return self.model(ids).last_hidden_state

    return Hidden()


def tokens(batch):
    return (torch.randint(11, (batch, 3)),)


BERT = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 8}


def long(*values, id):
    return pytest.param(*values, id=id, marks=pytest.mark.long)


@pytest.mark.parametrize(
    "make, inputs",
    [
        pytest.param(lambda: geometric.GCNConv(4, 3), weighted_graph, id="weighted_gcn"),
        pytest.param(lambda: geometric.SAGEConv(4, 3), graph, id="sage"),
        pytest.param(
            lambda: geometric.TransformerConv(4, 3, heads=2), graph, id="transformer_conv"
        ),
        pytest.param(
            lambda: nn.Sequential(nn.Embedding(11, 8), nn.TransformerEncoderLayer(8, 2, 8)),
            tokens,
            id="encoder",
        ),
        long(lambda: geometric.GINConv(nn.Linear(4, 3)), graph, id="gin"),
        long(lambda: geometric.GATv2Conv(4, 3, heads=2), graph, id="gat_v2"),
        long(lambda: geometric.EdgeConv(nn.Linear(8, 3), "mean"), graph, id="edge_conv"),
        long(lambda: _transformer("BertModel", **BERT), tokens, id="bert"),
        long(lambda: _transformer("GPT2Model", n_embd=8, n_layer=1, n_head=2), tokens, id="gpt2"),
        long(
            lambda: _transformer(
                "DebertaV2Model", relative_attention=True, pos_att_type=["c2p", "p2c"], **BERT
            ),
            tokens,
            id="deberta",
        ),
    ],
)
def test_other_models_trace_with_dynamic_rows(make, inputs):
    model = build(make)
    traced = Interpreted(model)
    for size in (6, 9):
        given = inputs(size)
        actual = with_gradients(traced(*given), [*given, *model.parameters()])
        torch.testing.assert_close(actual, expected_of(model, given))
    assert len(traced.traces) == 1


def run(module, *arguments):
    [function] = functions(parse_module(str(module)))
    return call_interpreter(function, *arguments)


class Lookup(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("shift", torch.rand(3))
        self.inner = nn.Linear(3, 3)
        self.table = nn.Parameter(torch.rand(6, 3))
        self.plain = torch.tensor([2, 0, 1])

    def forward(self, ids):
        return (
            self.inner(self.table[ids])[:, self.plain]
            + self.shift
            + self.table[: len(self.plain)].sum()
        )


IDS = torch.tensor([5, 0, -1, 2])


def exported(model):
    return torch.export.export(model, (IDS,), dynamic_shapes=[{0: torch.export.Dim.DYNAMIC}])


@pytest.mark.parametrize("convert", [lambda model: model, exported])
def test_the_arguments_are_inputs_then_parameters_then_buffers(convert):
    model = Lookup()
    module = idxc.import_fx(convert(model), (IDS,))
    assert "test_import_models.py:" in str(module)
    for ids in (IDS, IDS[:1], IDS[:0], IDS.repeat(3)):
        [result] = run(module, ids, *model.parameters(), *model.buffers())
        torch.testing.assert_close(result, model(ids))


@pytest.mark.parametrize(
    "capture", [lambda f, *a: torch.fx.symbolic_trace(f), lambda f, *a: make_fx(f)(*a)]
)
def test_graph_modules(capture):
    def fn(x, i):
        return x.index_select(0, i).relu().sum(1)

    x, i = torch.randn(5, 3), IDS[1::2]
    torch.testing.assert_close(run(idxc.import_fx(capture(fn, x, i), (x, i)), x, i), [fn(x, i)])


def test_a_module_tests_what_the_python_took_for_granted():
    def fn(x):
        return x + 1 if len(x) > 3 else x

    module = idxc.import_fx(fn, (torch.zeros(5),))
    assert run(module, torch.zeros(4))[0].tolist() == [1] * 4
    with pytest.raises(idxc.IdxcError, match="needs"):
        run(module, torch.zeros(3))


def test_written_buffers_are_further_results():
    norm, x = nn.BatchNorm1d(3), torch.randn(5, 3)
    results = run(idxc.import_fx(norm, x), x, *norm.parameters(), *norm.buffers())
    torch.testing.assert_close(results, [norm(x), *norm.buffers()])


def test_what_cannot_be_imported_is_named_with_its_line():
    def peaks(x):
        return x.cummax(0).values

    line = peaks.__code__.co_firstlineno + 1
    with pytest.raises(idxc.UnsupportedError, match=f"aten.cummax at test_import_models.py:{line}"):
        idxc.import_fx(peaks, (torch.zeros(3),))
    with pytest.raises(idxc.UnsupportedError, match=r"eval\(\)"):
        idxc.import_fx(nn.Dropout(), (torch.zeros(3),))


def test_the_command_writes_the_values_beside_the_module(tmp_path):
    model, output = Lookup(), tmp_path / "module.mlir"
    torch.export.save(exported(model), tmp_path / "model.pt2")
    import_model.run(str(tmp_path / "model.pt2"), output)
    values = np.load(tmp_path / "module.npz")
    arguments = [torch.from_numpy(values[f"arg{k}"]) for k in range(len(values))]
    torch.testing.assert_close(arguments, [IDS, *model.parameters(), *model.buffers()])
    torch.testing.assert_close(run(output.read_text(), *arguments), [model(IDS)])


@pytest.mark.parametrize(
    "name, text, complaint",
    [
        ("bad.pt2", "not an archive", "torch.export.save"),
        ("model.py", "", "model.py:factory"),
        ("model.py:make", "", "no function"),
        ("model.py:make", "def make(): return 3", "example inputs"),
        ("model.py:make", "def make(): return 1 / 0", "ZeroDivisionError"),
        ("model.py:make", "def make(:", "SyntaxError"),
    ],
)
def test_the_command_names_a_bad_source(name, text, complaint, tmp_path):
    (tmp_path / name.partition(":")[0]).write_text(text)
    with pytest.raises(idxc.IdxcError, match=complaint):
        import_model.run(str(tmp_path / name), None)
