"""idxc.explain, for torch functions and for modules."""

import re
import shutil
import subprocess
import sys
from dataclasses import astuple
from html.parser import HTMLParser

import pytest
import torch
from backend_checks import compiled, fresh_dynamo, parameter  # noqa: F401
from paths import EXAMPLES

import idxc
from idxc.api.explain import explain_module
from idxc.report.explanation import (
    Explanation,
    FunctionReport,
    GraphReport,
    KernelReport,
    LeftOp,
    LoopReport,
    ValueReport,
)
from idxc.source import read_module
from idxc.targets import find_target

NODES, EDGES, WIDTH = 50, 1000, 8


def propagate(x, weight, source, target):
    return torch.zeros_like(x).index_add(0, target, x[source] * weight[:, None])


def arguments():
    ends = (torch.randint(NODES, (EDGES,)) for _ in "st")
    return parameter(NODES, WIDTH), torch.rand(EDGES), *ends


def test_kernels_schedules_plans_and_bytes():
    explanation = idxc.explain(propagate, *arguments())
    forward, backward = explanation.functions
    for function, index in ((forward, "target"), (backward, "source")):
        ((loop,),) = (kernel.loops for kernel in function.kernels)
        assert sorted(loop.fused) == ["gather", "mul", "scatter add"]
        assert loop.schedule.startswith(f"sorted by plan {loop.plan}")
        assert [(plan.index, plan.entries, plan.segments) for plan in function.plans] == [
            (index, EDGES, NODES)
        ]
        # The gathered rows, and their products.
        assert function.bytes_not_materialised == 2 * EDGES * WIDTH * 4
    assert str(explanation).endswith("128.0 kB not materialised; 0 indexing ops left to torch")


def test_a_plan_that_both_passes_use():
    def fn(x, i):
        return torch.zeros_like(x).index_add(0, i, x[i])

    x, i = torch.ones(50, 16, requires_grad=True), arguments()[2]
    assert "1000 entries in 50 segments, passed in from the forward pass" in str(
        idxc.explain(fn, x, i)
    )


def test_remarks_say_at_the_users_line_why_a_layer_moved_or_stayed():
    def layer(x, w, i, j):
        messages = (x[i] @ w).relu()
        return torch.zeros_like(x).index_add(0, j, messages)

    def remarks(edges):
        given = torch.ones(NODES, 32), torch.ones(32, 32), *torch.randint(NODES, (2, edges))
        return [str(r) for r in idxc.explain(layer, *given).remarks if "move" in r.pass_name]

    start = f"test_explain.py:{layer.__code__.co_firstlineno + 1}: remark: move-products"
    moved = f"{start} applied: it moves before its gather, to about 50 rows in place of 1,000"
    assert remarks(1000) == remarks(1000) == [moved]
    [stayed] = remarks(40)
    assert stayed.startswith(f"{start} missed: about 50 rows in place of 40 would not save")


def test_a_masks_count_is_a_number_and_the_headline_has_torchs_share():
    def fn(x, i):
        kept = i[i < 10]
        return x[kept].exp().sum(0), x.cummax(0).values

    x, i = torch.ones(NODES, WIDTH), torch.arange(NODES).repeat(2)
    explanation = idxc.explain(fn, x, i, options={"rest": "eager"})
    assert "i64[20, 1]" in str(explanation) and not re.search(r"\bN\d", str(explanation))
    assert explanation.bytes_not_materialised == 2 * 20 * WIDTH * 4 + 20 * 8
    ours, torchs = (2 * 20 + 1) * WIDTH * 4 + 100 + 20 * 8, 20 * 8 + NODES * WIDTH * 12
    assert explanation.summary.startswith(
        f"idxc runs 5 of 7 ops, which write {100 * ours // (ours + torchs)}% of eager's bytes"
    )


def masked(x, i):
    return x.cummax(0).values[i][i > 3, i[:1] * 0]


def test_an_op_left_in_the_graph_has_its_line_and_reason():
    x, _, i, _ = arguments()
    explanation = idxc.explain(
        masked, x, i, fullgraph=True, options={"strict": True, "rest": "eager"}
    )
    assert [op.op for op in explanation.left] == ["aten.index.Tensor"]
    assert re.search(r"left to torch: .* at test_explain.py:\d+: .*mask", str(explanation))
    assert "the rest, run by eager torch: cummax" in str(explanation)


def test_an_op_left_at_a_graph_break_has_its_line_and_reason():
    x, _, i, _ = arguments()

    def squeezed(x, i):
        return x[i[i > 0]].squeeze()

    i = (torch.arange(len(i)) == 0).long()  # One row is not what the trace would guess.
    (place,) = idxc.explain(squeezed, x, i, options={"rest": "eager"}).breaks
    assert re.fullmatch(r"`return .*` at test_explain.py:\d+: .*boolean mask", str(place))


def test_it_can_be_repeated_and_builds_nothing(tmp_path, monkeypatch):
    monkeypatch.setenv("IDXC_CACHE_DIR", str(tmp_path))
    x, i = torch.randn(9, 13), torch.randint(9, (5,))
    ours = compiled(lambda x, i: x[i])
    with torch._dynamo.config.patch(recompile_limit=1):
        assert len({str(idxc.explain(ours, x, i)) for _ in range(3)}) == 1
        assert len(idxc.explain(ours, x, i).kernels) == 1
    assert not list(tmp_path.rglob("*.so"))


def test_a_module_on_each_schedule():
    module = read_module(EXAMPLES / "gcn.mlir")
    before = str(module)
    atomic = explain_module(module, find_target("triton"), grad=True)
    ordered = explain_module(module, find_target("triton", atomics=False), grad=True)
    assert str(module) == before
    assert "atomic adds" in str(atomic)
    assert "atomic adds" not in str(ordered)
    assert "sorted by plan" in str(ordered)
    assert str(idxc.explain(EXAMPLES / "gcn.mlir")) == str(explain_module(module, find_target()))


@pytest.mark.parametrize("path", sorted(EXAMPLES.glob("*.mlir")), ids=lambda path: path.stem)
def test_every_edge_of_a_drawing_joins_two_nodes(path):
    explanation = explain_module(read_module(path), find_target(), grad=True)
    text = explanation.dot()
    nodes = set(re.findall(r'^ +("[^"]*") \[', text, re.MULTILINE))
    ends = {end for edge in re.findall(r'("[^"]*") -> ("[^"]*")', text) for end in edge}
    assert ends
    assert ends <= nodes
    assert all(kernel.name in text for kernel in explanation.kernels)
    if shutil.which("dot"):
        subprocess.run(["dot", "-Tsvg"], input=text, text=True, check=True, capture_output=True)


def test_a_module_is_explained_without_torch():
    script = "import sys, idxc; print(idxc.explain(sys.argv[1])); assert 'torch' not in sys.modules"
    command = [sys.executable, "-c", script, EXAMPLES / "gcn.mlir"]
    assert "kernel 1" in subprocess.run(command, capture_output=True, text=True, check=True).stdout


def page_of(text):
    """Its tags, and its text."""
    parser, tags, words = HTMLParser(), [], []
    parser.handle_starttag = lambda tag, attributes: tags.append(tag)
    parser.handle_data = words.append
    parser.feed(text)
    return tags, " ".join(words)


def test_it_draws_itself_in_a_notebook():
    def pick(table, ids):
        rows = table[ids].sin()
        return rows, table[table[:, 0] > 0, ids[:1]]

    explanation = idxc.explain(pick, torch.ones(9, 4, requires_grad=True), torch.tensor([1, 3]))
    tags, text = page_of(explanation._repr_html_())
    line = pick.__code__.co_firstlineno + 1
    assert tags.count("svg") == len(explanation.functions) > 1
    assert {"script", "link", "img", "a"}.isdisjoint(tags)
    for words in (
        "gather, sin",
        "f32[9, 4]",
        f"test_explain.py:{line}",
        *astuple(explanation.left[0]),
    ):
        assert words in text
    assert explanation._repr_html_() in explanation.html()


def test_without_pygraphviz_a_notebook_gets_text_and_a_page_says_what_to_install(monkeypatch):
    monkeypatch.setitem(sys.modules, "pygraphviz", None)
    explanation = idxc.explain(EXAMPLES / "gcn.mlir")
    tags, text = page_of(explanation._repr_html_())
    assert "svg" not in tags and explanation.summary in text and "idxc[draw]" in text
    with pytest.raises(idxc.UnsupportedError, match=r"idxc\[draw\]"):
        explanation.html()


def test_names_from_the_program_are_only_text():
    name = "<script>'é\"\\&lt;-->"
    value = ValueReport(name, name)
    loop = LoopReport(name, (name,), (name,), (value,), None, (f"{name}:3",))
    function = FunctionReport(
        name, name, (value,), (name,), (), (KernelReport(name, (loop,)),), 0, 0
    )
    left = (LeftOp(name, name, name),)
    tags, text = page_of(
        Explanation((GraphReport((function,), 1, "forward", left, name, (name,)),)).html()
    )
    assert "script" not in tags and text.count(name) == text.count("<script>") >= 12


def test_it_says_where_the_time_went(monkeypatch):
    monkeypatch.setattr("idxc.runtime.progress.monotonic", (ticks := iter(range(10**6))).__next__)
    seconds = idxc.explain(lambda x, i: x[i].sin(), torch.ones(5), torch.tensor([1, 2])).seconds
    assert {"tracing, and the eager call", "running passes"} <= seconds.keys()
    assert sum(seconds.values()) == next(ticks) - 1
