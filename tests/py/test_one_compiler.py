"""A module's text and a target decide all that the passes do, by every way in."""

from collections import Counter

import pytest
import torch
from backend_checks import fresh_dynamo  # noqa: F401
from harness import Runner
from paths import ROOT
from torch import nn

import idxc
from idxc.bench import ways_in
from idxc.cli import main
from idxc.dialects.builder import functions
from idxc.dialects.typical import coarse, typical_sizes
from idxc.frontend.partition import regions
from idxc.passes.instrumentation import instrumented
from idxc.pipeline import ORDER, PASSES, PREPARED, compile_module, default_passes, lower
from idxc.program.artifact import Launch
from idxc.program.folder import read_program
from idxc.source import parse_module, read_module
from idxc.standalone.interface import make_interface
from idxc.targets import find_target

CPU = find_target()
NODES, EDGES, WIDTH = 5000, 100_000, 16


def add(j, rows, like):
    return rows.new_zeros(len(like), rows.shape[1]).index_add(0, j, rows)


def before_gather(x, w, i, j):
    return add(j, (x[i] @ w).relu(), x)


def after_scatter(x, w, i, j):
    return add(j, (x[i] - x[j]).relu() @ w, x)


def in_pieces(x, w, i, j):
    return add(j, (torch.cat([x[i], x[j]], 1) @ torch.cat([w, w * w])).tanh(), x)


def arguments(nodes=NODES, edges=EDGES):
    x, w = (torch.randn(rows, WIDTH, requires_grad=True) for rows in (nodes, WIDTH))
    return x, w, *(torch.randint(max(nodes, 1), (edges,)) for _ in range(2))


def imported(function, *given):
    return str(idxc.import_fx(function, given or arguments()))


def launches(function):
    return Counter(step.kernel for step in function.steps if isinstance(step, Launch))


def rows_of_products(module):
    return {str(op.shape[0]) for op in module.walk() if op.name == "idx.bmm"}


@pytest.fixture
def made(monkeypatch):
    """The text of each region that is made."""
    monkeypatch.setattr(regions, "_remembered", remembered := {})
    return lambda: [str(module.function) for module in remembered.values()]


@pytest.mark.parametrize("function", [before_gather, after_scatter, in_pieces])
def test_every_way_in_gives_the_same_kernels(function):
    text = imported(function)
    program = compile_module(module := parse_module(text), CPU, grad=True)
    for traced in (function, idxc.compile(function, pure=True)):
        assert ways_in.traced_kernels(traced, arguments()) == ways_in.imported_kernels(program)
    library = make_interface(parse_module(text), "f", CPU, grad=False, jvp=False, weights={})
    assert launches(library.entries[0].function) == launches(program.functions[0])
    assert rows_of_products(lower(parse_module(text), CPU, stop_after=PREPARED)) == {"N0"}
    assert typical_sizes(next(functions(module))) == {"N0": 4096, "N1": 98304}


def test_a_call_with_dynamic_sizes_launches_the_imported_modules_kernels(monkeypatch):
    from idxc.jit import compiled

    programs, load = [], compiled.load_functions
    monkeypatch.setattr(compiled, "load_functions", lambda p: programs.append(p) or load(p))
    monkeypatch.setattr(regions, "_remembered", {})
    given = arguments(500, 10_000)
    for tensor in (given[0], *given[2:]):
        torch._dynamo.mark_dynamic(tensor, 0)
    with torch.no_grad():
        found = torch.compile(before_gather, backend="idxc")(*given)
        torch.testing.assert_close(found, before_gather(*given), atol=1e-4, rtol=1e-4)
    wanted = compile_module(parse_module(imported(before_gather, *given)), CPU)
    assert [launches(p.functions[0]) for p in programs] == [launches(wanted.functions[0])]


@pytest.mark.parametrize("function", [before_gather, in_pieces])
def test_the_regions_are_the_same_for_every_target(function, made):
    for target in ("cpu", "triton", "hip"):
        idxc.explain(function, *arguments(50, 400), options={"target": target})
    assert len(made()) == 3 and len(set(made())) == 1


@pytest.mark.parametrize("pure", [False, True])
@pytest.mark.parametrize(("nodes", "edges"), [(50, 400), (400, 50)])
def test_a_size_from_a_mask_inherits_the_masks_length(nodes, edges, pure, made):
    def function(x, w, i, j):
        return x[i[i != j]] @ w

    idxc.explain(idxc.compile(function, pure=pure), *arguments(nodes, edges))
    [module] = [parse_module(text) for text in made() if "idx.bmm" in text]
    [region] = functions(module)
    count = str(region.function_type.outputs.data[0].encoding.data[0])
    assert typical_sizes(region)[count] == coarse(edges)
    assert (rows_of_products(module) == {count}) == (edges < nodes)


@pytest.mark.parametrize("function", [before_gather, after_scatter, in_pieces])
def test_typical_sizes_are_only_advice(function):
    module = lower(parse_module(imported(function)), CPU, grad=True, stop_after="split-gradient")
    run = Runner.interpreting(module)
    for nodes, edges in ((0, 0), (3, 0), (1, 1), (1, 9), (30, 2)):
        given, seed = arguments(nodes, edges), torch.randn(nodes, WIDTH)
        wanted = function(*given)
        wanted = [wanted, *torch.autograd.grad(wanted, given[:2], seed)]
        found = run([tensor.detach() for tensor in given], [seed])
        torch.testing.assert_close(list(found), wanted, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize(("edges", "rows"), [(EDGES, "N0"), (10, "N1")])
def test_size_replaces_what_the_module_says(edges, rows, tmp_path):
    (path := tmp_path / "f.mlir").write_text(imported(before_gather, *arguments(400, 50)))
    sizes = "--size", f"N0={NODES}", "--size", f"N1={edges}"
    assert main(["compile", str(path), *sizes, "-o", str(tmp_path / "f")]) == 0
    stored = parse_module(read_program(tmp_path / "f").module)
    assert typical_sizes(next(functions(stored))) == {"N0": NODES, "N1": edges}
    assert rows_of_products(lower(stored, CPU, stop_after=PREPARED)) == {rows}


def test_rounding_is_coarse_and_close():
    assert sorted({*map(coarse, range(25))}) == [0, 1, 2, 3, 4, 6, 8, 12, 16, 24]
    assert all(0.8 * n <= coarse(n) <= 1.2 * n for n in range(5000))


def read_back(printed):
    for text in printed:
        assert str(parse_module(text)) == text


@pytest.mark.parametrize(
    "name", ["cpu", *(pytest.param(gpu, marks=pytest.mark.ci) for gpu in ("triton", "hip"))]
)
def test_the_text_after_any_pass_reads_back_and_lowers_to_the_same(name):
    target, texts = find_target(name), {}
    with instrumented(lambda name, module: texts.setdefault(str(module), name)):
        whole = lower(read_module(ROOT / "examples/gcn.mlir"), target, grad=True, jvp=True)
    read_back(texts)
    for text, last in list(texts.items())[::3]:
        rest = lower(parse_module(text), target, grad=True, jvp=True, start_after=last)
        assert str(rest) == str(whole), last


@pytest.mark.ci
def test_the_text_of_a_sparse_training_step_reads_back(made):
    table, texts = nn.Embedding(50, 4, padding_idx=3, sparse=True), {}
    optimiser = idxc.optim.Adagrad(table.parameters())
    with instrumented(lambda name, module: texts.setdefault(str(module), name)):
        idxc.compile(lambda ids: table(ids).prod(1))(torch.tensor([3, 7, 7])).sum().backward()
        optimiser.step()
    assert {"lookups-to-gathers", "drop-cofactors"} <= {*texts.values()}
    read_back(texts)


def test_a_sparse_lookup_in_a_module_has_eagers_gradient():
    text = """
    func.func @main(%w: tensor<9x2xf32>, %i: tensor<4xi32>) -> tensor<4x2xf32> {
      %rows = idx.sparse_lookup %w[%i] padding 3 : tensor<4x2xf32>
      func.return %rows : tensor<4x2xf32>
    }"""
    w, i = torch.randn(9, 2, requires_grad=True), torch.tensor([3, 7, 0, 7], dtype=torch.int32)
    rows, seed = nn.functional.embedding(i, w, padding_idx=3), torch.randn(4, 2)
    [wanted] = torch.autograd.grad(rows, w, seed)
    [sparse] = torch.autograd.grad(idxc.compile(parse_module(text))(w, i), w, seed)
    assert sparse.coalesce().indices().tolist() == [[0, 7]]
    torch.testing.assert_close(sparse.to_dense(), wanted)
    torch.testing.assert_close(Runner.interpreting(parse_module(text))([w.detach(), i])[0], rows)
    dense = Runner.interpreting(lower(parse_module(text), CPU, grad=True))
    torch.testing.assert_close(list(dense([w.detach(), i], [seed])), [rows, wanted])


def test_every_pass_is_in_the_order_and_has_a_lit_file():
    assert {*ORDER, "name-sizes"} == PASSES.keys() and default_passes(True, True) == ORDER
    lit = {path.stem.replace("_", "-") for path in (ROOT / "tests/lit").glob("*.mlir")}
    assert PASSES.keys() <= lit
    with pytest.raises(idxc.UnsupportedError, match="unknown pass 'fuze'"):
        lower(read_module(ROOT / "examples/gcn.mlir"), CPU, stop_after="fuze")


def test_an_imported_module_lets_its_caller_change_what_eager_does():
    def score(x, w, i, j):
        return (x[i] - x[j]).norm(dim=1)

    given = arguments(30, 7)
    [wanted] = torch.autograd.grad(score(*given).sum(), given[0])
    scores = idxc.compile(parse_module(imported(score, *given)))(*given)
    given[0].data.normal_()
    torch.testing.assert_close(torch.autograd.grad(scores.sum(), given[0])[0], wanted)
