"""torch.compile(backend="idxc"): regions, layouts, options and errors."""

import re
import runpy

import pytest
import torch
import torch.nn.functional as F
from backend_checks import (
    check,
    compiled,
    fresh_dynamo,  # noqa: F401
    indexing_ops,
    parameter,
    profiled,
    saved_shapes,
    smoothed,
    step,
)
from paths import EXAMPLES

import idxc
from idxc.errors import UnsupportedError
from idxc.frontend.partition import carve

NODES, EDGES, WIDTH = 7, 23, 4


def edges():
    return torch.randint(NODES, (EDGES,)), torch.randint(NODES, (EDGES,))


def propagate(x, weight, source, target):
    messages = x.index_select(0, source) * weight.view(-1, 1)
    return messages.new_zeros(x.shape).scatter_add(
        0, target.view(-1, 1).expand_as(messages), messages
    )


def attend(x, left, right, source, target):
    score = F.leaky_relu(left[source] + right[target], 0.2)
    where = target.view(-1, 1).expand_as(score)
    top = torch.zeros_like(left).scatter_reduce(
        0, where, score.detach(), "amax", include_self=False
    )
    weight = (score - top[target]).exp()
    weight = weight / (torch.zeros_like(left).index_add(0, target, weight)[target] + 1e-16)
    return torch.zeros_like(x).index_add(0, target, x[source] * weight.unsqueeze(-1))


def rows(x, i):
    return x[i]


def regions_of(fn, *args, **options):
    graphs = idxc.explain(fn, *args, options={"rest": "eager", **options}).graphs
    return [[set(region.source_ops) for region in graph.functions] for graph in graphs]


@pytest.mark.parametrize(
    ("fn", "shapes"),
    [
        (propagate, [(NODES, WIDTH), (EDGES,)]),
        (attend, [(NODES, 2, WIDTH), (NODES, 2), (NODES, 2)]),
    ],
)
def test_message_passing_is_all_ours_and_saves_no_message(fn, shapes):
    args = *(parameter(*shape) for shape in shapes), *edges()
    ours = compiled(fn)
    check(ours, fn, *args)
    assert indexing_ops(lambda: step(fn, *args))
    assert indexing_ops(lambda: step(ours, *args)) == []
    assert all(len(shape) == 1 or shape[0] != EDGES for shape in saved_shapes(ours, *args))


def test_a_gather_is_recomputed_for_a_dense_layer():
    def edge_layer(x, w, source, target):
        return torch.cat([x[target], x[source] - x[target]], dim=1) @ w

    args = parameter(NODES, WIDTH), parameter(2 * WIDTH, 3), *edges()
    ours = compiled(edge_layer)
    check(ours, edge_layer, *args)
    assert (EDGES, 2 * WIDTH) in saved_shapes(edge_layer, *args)
    assert all(len(shape) == 1 or EDGES not in shape for shape in saved_shapes(ours, *args))


def test_a_gather_is_repeated_on_each_side_of_an_op_that_torch_runs():
    def fn(x, w, source, target):
        messages = x[source]
        pooled = torch.zeros_like(x).index_add(0, target, messages).cummax(0).values @ w
        return (pooled[target] * messages).sum(-1)

    args = torch.randn(NODES, WIDTH), torch.randn(WIDTH, WIDTH), *edges()
    check(compiled(fn), fn, *args)
    regions = idxc.explain(fn, *args, options={"rest": "eager"}).functions
    assert len(regions) == 2
    assert not any(f"[{EDGES}, {WIDTH}]" in value.type for r in regions for value in r.arguments)


def test_independent_gathers_share_a_launch():
    tables = [parameter(NODES, width) for width in (2, 3, 5)]
    ids = [torch.randint(NODES, (count,)) for count in (4, 9, 6)]

    def fn(tables, ids):
        return [table.index_select(0, i) for table, i in zip(tables, ids, strict=True)]

    check(compiled(fn), fn, tables, ids)
    assert len(idxc.explain(fn, tables, ids).kernels) == 2


def test_beside_a_convolution_dense_layers_and_their_chains_stay_with_the_rest():
    def fn(table, w, ids):
        hidden = F.embedding(ids, smoothed(table))
        for _ in range(2):
            hidden = hidden + (F.layer_norm(hidden, (WIDTH,)) @ w).tanh()
        return hidden

    forward, _ = regions_of(fn, parameter(NODES, WIDTH), parameter(WIDTH, WIDTH), edges()[0])
    assert forward == [{"embedding"}]


@pytest.mark.parametrize("target", ["cpu", "triton", "hip"])
def test_every_target_takes_the_same_regions(target):
    def layers(x, w, bias, source, target):
        return (torch.zeros_like(x).index_add(0, target, (x @ w)[source]) + bias).relu() @ w

    def convolved(x, *rest):
        return layers(smoothed(x), *rest)

    args = torch.randn(NODES, WIDTH), torch.randn(WIDTH, WIDTH), torch.randn(WIDTH), *edges()
    fused = {"zeros_like", "index", "index_add", "add", "relu"}
    assert regions_of(layers, *args, target=target) == [[{*fused, "mm"}]]
    assert regions_of(convolved, *args, target=target) == [[fused]]


def test_a_long_chain_is_not_recomputed_without_end(monkeypatch):
    def fn(x, i):
        messages = x[i]
        for _ in range(12):
            messages = messages * 1.01
            x = x.index_add(0, i, messages).cummax(0).values
        return x

    monkeypatch.setattr("idxc.frontend.partition.ownership.MAX_RECOMPUTED_DEPTH", 3)
    args = torch.randn(NODES, WIDTH), edges()[0]
    regions = idxc.explain(fn, *args).functions
    assert len(regions) == 12
    assert max(region.source_ops.count("mul") for region in regions) <= 4
    check(compiled(fn), fn, *args)


@pytest.mark.parametrize(
    "fn",
    [
        lambda x, i: x.permute(2, 0, 1)[:, i],
        lambda x, i: x[i].transpose(0, 2) * 2,
        lambda x, i: x[i][1:, :, ::2],
        lambda x, i: x[i].unsqueeze(0).expand(2, -1, -1, -1),
    ],
)
def test_results_have_the_strides_of_eager(fn):
    args = parameter(NODES, 3, WIDTH), edges()[0]
    assert check(compiled(fn), fn, *args)[0].stride() == fn(*args).stride()


@pytest.mark.parametrize("needs_gradient", [False, True])
def test_results_alias_as_in_eager_and_can_be_written(needs_gradient):
    def fn(x, i):
        picked = x[i]
        return picked, picked[1], x[i].t(), x.t()

    x, i = torch.randn(NODES, WIDTH, requires_grad=needs_gradient), edges()[0]
    picked, row, other, transposed = compiled(fn)(x, i)
    picked.mul_(2)
    torch.testing.assert_close(row, 2 * x[i[1]])
    torch.testing.assert_close(other, x[i].t())
    assert transposed.data_ptr() == x.data_ptr()


def test_a_permuted_result_can_be_written_and_differentiated():
    def fn(x, i):
        return x[i].t()

    x, i = parameter(NODES, WIDTH), edges()[0]
    ours = compiled(fn)
    check(lambda x, i: ours(x, i).mul_(3), lambda x, i: 3 * fn(x, i), x, i)


def test_attention_copies_nothing_and_its_gradients_suit_their_inputs():
    def scores(q, k):
        return torch.einsum("bqhd,bkhd->bhqk", q, k)

    q, k = parameter(2, 5, 3, 4), parameter(2, 6, 3, 4)
    ours = compiled(scores)
    _, *gradients = check(ours, scores, q, k)
    assert all(gradient.is_contiguous() for gradient in gradients)
    cotangent = torch.randn(2, 3, 6, 5).transpose(2, 3)
    names = {event.name for event in profiled(lambda: ours(q, k).backward(cotangent))}
    assert not names & {"aten::clone", "aten::copy_", "aten::bmm"}


def test_a_gemm_writes_its_final_layout_whatever_runs_in_between():
    def fn(a, b, w):
        product = torch.bmm(a, b)
        dense = torch.bmm(b, a)[0] @ w
        return dense, product.transpose(0, 1).contiguous()

    args = torch.randn(2, 3, 4), torch.randn(2, 4, 3), torch.randn(4, 4)
    check(compiled(fn), fn, *args)
    explanation = idxc.explain(fn, *args)
    assert [kernel.name[:4] for kernel in explanation.kernels] == ["gemm", "gemm"]


def test_gathered_weights_are_never_made():
    def typed(x, w, kind):
        return torch.bmm(x.unsqueeze(1), w[kind]).squeeze(1)

    args = parameter(200, 8), parameter(3, 8, 8), torch.randint(3, (200,))
    ours = compiled(typed)
    check(ours, typed, *args)
    assert max(e.cpu_memory_usage for e in profiled(lambda: step(ours, *args))) < 200 * 8 * 8 * 4


def masked(x, mask, i):
    return x[mask].sum(0) + x[i]


def test_a_boolean_mask_is_a_gather():
    x, i = parameter(NODES, WIDTH), edges()[0]
    ours = compiled(masked)
    for mask in (torch.arange(NODES) % 2 == 0, torch.zeros(NODES, dtype=torch.bool)):
        check(ours, masked, x, mask, i)


def test_strict_names_the_op_its_line_and_the_reason():
    args = parameter(NODES, WIDTH), torch.ones(NODES, dtype=torch.bool), torch.zeros(1).long()
    with pytest.raises(idxc.UnsupportedError, match=r"aten.index.* at test_backend.py:\d+: .*mask"):
        compiled(lambda x, mask, i: x[mask, i])(*args)


def test_indexing_under_a_condition_is_reported():
    def fn(x, i):
        return torch.cond(x.sum() > 0, lambda x: x[i], lambda x: -x[i], (x,))

    args = torch.randn(NODES, WIDTH), edges()[0]
    check(compiled(fn, strict=False), fn, *args)
    with pytest.raises(idxc.UnsupportedError, match="higher-order op"):
        compiled(fn)(*args)


def test_a_region_that_does_not_compile_goes_to_torch_with_a_warning(monkeypatch):
    def refuse(*arguments):
        raise UnsupportedError("no kernel for this")

    monkeypatch.setattr(carve, "make_region", refuse)
    args = parameter(NODES, WIDTH), torch.rand(EDGES), *edges()
    with pytest.warns(UserWarning, match="no kernel for this"):
        check(compiled(propagate, strict=False), propagate, *args)
    with pytest.warns(UserWarning), pytest.raises(UnsupportedError, match="no kernel for this"):
        compiled(propagate)(*args)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"rest": "jit"}, "unknown rest 'jit': choose from inductor, eager"),
        ({"stict": True}, "unknown option 'stict': did you mean 'strict'"),
        ({"target": "tpu"}, "unknown target 'tpu'"),
        ({"atomics": "no"}, "must be True or False"),
    ],
)
def test_bad_options(options, message):
    with pytest.raises(idxc.ArgumentError, match=message):
        compiled(rows, **options)(torch.randn(3, 2), torch.tensor([0]))


def test_a_bad_index_is_named_and_the_next_call_works():
    x, i = parameter(NODES, WIDTH), edges()[0]
    ours = compiled(rows)
    with pytest.raises(idxc.IndexRangeError, match=r"test_backend.py:\d+.*index 70 .* size 7"):
        ours(x, torch.full_like(i, 70))
    check(ours, rows, x, i - NODES)


def test_debug_prints_each_region_before_and_after(monkeypatch, capfd):
    monkeypatch.setenv("IDXC_DEBUG", "1")
    monkeypatch.setattr("idxc.frontend.partition.regions._remembered", {})
    compiled(rows)(torch.randn(NODES, WIDTH), edges()[0])
    before, after = capfd.readouterr().err.split("lowered for cpu")
    assert "idx.gather" in before
    assert "idx.fused" in after


def test_the_example_learns_the_same_with_idxc(capsys, monkeypatch):
    script = EXAMPLES / "train_graph_network.py"
    monkeypatch.setattr("sys.argv", [script.name, "--nodes", "400", "--epochs", "10"])
    runpy.run_path(str(script), run_name="__main__")
    printed = capsys.readouterr().out
    eager, ours = map(float, re.findall(r"10/10  loss ([\d.]+)", printed))
    assert ours == pytest.approx(eager, abs=0.01)
    assert ours < 1.5
    assert re.search(r"eager [\d.]+ ms, idxc [\d.]+ ms", printed)


@pytest.mark.parametrize("rest", ["eager", pytest.param("inductor", marks=pytest.mark.long)])
def test_a_gpu_target_follows_determinism_and_sees_a_changed_index(rest, monkeypatch):
    monkeypatch.setenv("TRITON_INTERPRET", "1")

    def fn(x, ends):
        return torch.zeros_like(x).index_add(0, ends[1], smoothed(x).softmax(-1)[ends[0]])

    x, ends = parameter(NODES, WIDTH), torch.stack(edges())
    options = {"target": "triton", "rest": rest}
    assert "atomic adds" in str(idxc.explain(fn, x, ends, options=options))
    torch.use_deterministic_algorithms(True)
    try:
        assert "atomic adds" not in str(idxc.explain(fn, x, ends, options=options))
    finally:
        torch.use_deterministic_algorithms(False)
    ours = compiled(fn, atomics=False, **options)
    for _ in range(2):
        check(ours, fn, x, ends)
        ends.copy_(ends.flip(0))


def test_special_methods_that_are_called_by_name():
    def fn(x, i):
        return x.__getitem__(i).__mul__(i.__ne__(1).__or__(i.__eq__(0))[:, None])

    check(compiled(fn), fn, parameter(3, 2), torch.tensor([0, 1, 2, 2]))


def test_another_backend_may_have_no_module():
    def backend(graph, inputs):
        return graph.forward

    def masked(x):
        return x[x > 0].sum()

    backend.__module__, x = None, torch.tensor([1.0, -2.0, 3.0])
    assert compiled(masked, strict=False)(x) == torch.compile(masked, backend=backend)(x) == 4
