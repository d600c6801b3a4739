"""`idxc.explain(...).cost`, against what the runtimes launch and against sums done by hand."""

import pytest
import torch
import torch.nn.functional as F
from backend_checks import fresh_dynamo, parameter  # noqa: F401
from emulator import emulate
from paths import EXAMPLES
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.flop_counter import FlopCounterMode
from triton_assembly import recording

import idxc
from idxc.bench.counts.aten import cost_of
from idxc.bench.counts.eager import counting_ops
from idxc.bench.counts.tally import TALLY
from idxc.report import gpu_steps
from idxc.report.cost import summed
from idxc.report.traffic import Memory
from idxc.report.work import _view_strides
from idxc.runtime.gpu.occupied import occupied

NODES, EDGES, WIDTH = 50, 1000, 8
TRITON = {"target": "triton"}


def propagate(x, source, target):
    return torch.zeros_like(x).index_add(0, target, x[source])


def graph(edges=EDGES, width=WIDTH):
    return parameter(NODES, width), *torch.randint(NODES, (2, edges))


def with_computed_indices(x, source, target):
    return propagate(x, (source + 1) % NODES, (target + 1) % NODES), propagate(x, target, source)


def bags(table, ids, offsets):
    return F.embedding_bag(ids, table, offsets, mode="sum")


def by_kind(x, weights, kind):
    return torch.bmm(x[:, None], weights[kind])


def merged_rows(x, ids):
    return x.flatten(0, 1)[ids].sin()


def many_tables(ids, *tables):
    return [table[ids] for table in tables]


PROGRAMS = {
    "long segments": lambda: (propagate, graph()),
    "kept plans": lambda: (propagate, graph(edges=6000)),
    "plans in runs": lambda: (with_computed_indices, graph(edges=6000)),
    "no fix-up": lambda: (propagate, graph(edges=7)),
    "no edges": lambda: (propagate, graph(edges=0)),
    "computed indices": lambda: (with_computed_indices, graph()),
    "bags": lambda: (bags, (*graph()[:2], torch.arange(0, EDGES, 10))),
    "three bags": lambda: (
        lambda table, ids, *offsets: [bags(table, ids, own) for own in offsets],
        (*graph(90)[:2], *(torch.arange(0, 90, step) for step in (2, 3, 5))),
    ),
    "blas": lambda: (
        lambda x, w, i: (x @ w)[i],
        (parameter(90, 64), parameter(64, 64), graph()[1]),
    ),
    "indexed gemm": lambda: (
        by_kind,
        (parameter(900, 16), parameter(3, 16, 16), graph(900)[1] % 3),
    ),
    "strided": lambda: (merged_rows, (parameter(10, 5, 4).transpose(0, 1), graph()[1])),
    "a large group": lambda: (many_tables, (graph(9)[1], *(graph(0)[0] for _ in range(48)))),
}


class AtenLaunches(TorchDispatchMode):
    """Those of the torch ops that idxc's runtime calls, such as sorts and BLAS's products."""

    count = 0

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        result = op(*args, **(kwargs or {}))
        self.count += cost_of(op, args, kwargs or {}, result).launches
        return result


@pytest.fixture(autouse=True)
def own_regions(monkeypatch):
    """A recorded kernel does nothing, so no other test may find it."""
    monkeypatch.setattr("idxc.frontend.partition.regions._remembered", {})


def launched(compiled, arguments, count):
    """By the third call and its backward pass."""
    trained = [argument for argument in arguments if argument.requires_grad]
    for _ in range(3):
        before, aten = count(), AtenLaunches()
        with aten:
            results = compiled(*arguments)
        results = [results] if isinstance(results, torch.Tensor) else results
        cotangents = [torch.ones_like(result) for result in results]
        with aten:
            torch.autograd.grad(results, trained, cotangents)
    return count() - before + aten.count


@pytest.mark.parametrize("atomics", [True, False], ids=["default", "sorted"])
@pytest.mark.parametrize("name", PROGRAMS)
def test_the_launches_are_those_of_tritons_runtime(name, atomics):
    function, arguments = PROGRAMS[name]()
    compiled, seen = idxc.compile(function, target="triton", atomics=atomics, pure=True), []
    cost = idxc.explain(compiled, *arguments).cost
    with recording(seen):
        assert cost.launches == launched(compiled, arguments, seen.__len__) > 0


@pytest.mark.ci
@pytest.mark.parametrize("name", PROGRAMS)
def test_the_launches_are_those_of_hips_runtime(name):
    function, arguments = PROGRAMS[name]()
    compiled = idxc.compile(function, target="hip", atomics=False, pure=True)
    cost = idxc.explain(compiled, *arguments).cost
    with emulate(64) as emulator:
        assert cost.launches == launched(compiled, arguments, lambda: emulator.launches) > 0


def test_eight_bags_share_every_launch():
    def eight(*arguments):
        return [bags(*arguments[k : k + 3]) for k in range(0, 24, 3)]

    arguments, seen = [], []
    for table, ids, _ in (graph() for _ in range(8)):
        arguments += [table.detach(), ids, torch.arange(0, EDGES, 10)]
    with recording(seen):
        idxc.compile(eight, target="triton", pure=True)(*arguments)
    names = [variant.function for variant, _, _ in seen]
    assert names == ["idxc_fused", "idxc_expand_offsets", "idxc_fused", "idxc_fix_up"]


def test_bytes_count_each_tensor_once_and_an_atomic_add_twice():
    x, source, target = graph()
    table, index, rows = 4 * NODES * WIDTH, 8 * EDGES, 4 * EDGES * WIDTH
    gather = idxc.explain(lambda x, i: x[i], x.detach(), source, options=TRITON).cost
    assert (gather.launches, gather.bytes) == (1, table + index + rows)
    scatter = idxc.explain(propagate, x.detach(), source, target, options=TRITON).cost
    assert (scatter.launches, scatter.bytes) == (2, table + (table + 2 * index + 2 * table))
    few = idxc.explain(lambda x, i: x[i], x.detach(), source[:3].clone(), options=TRITON).cost
    assert few.bytes == 3 * (8 + 2 * 4 * WIDTH)


@pytest.mark.parametrize("target", ["cpu", "triton", "hip"])
def test_flops_are_those_that_torch_counts(target):
    def scores(q, k):
        return torch.einsum("bqhd,bkhd->bhqk", q, k)

    q, k = parameter(3, 40, 2, 48), parameter(3, 56, 2, 48)
    with FlopCounterMode(display=False) as torchs:
        scores(q, k).sum().backward()
    cost = idxc.explain(idxc.compile(scores, target=target), q, k).cost
    assert cost.flops == torchs.get_total_flops() > 0
    assert {type(count) for count in (cost.launches, cost.bytes, cost.flops, cost.waits)} == {int}


def test_a_graph_counts_as_often_as_it_runs():
    def layer(x, source, target):
        x = propagate(x, source, target)
        torch._dynamo.graph_break()
        return x

    def layers(x, source, target):
        for _ in range(3):
            x = layer(x, source, target)
        return x

    once, thrice = (idxc.explain(f, *graph(), options=TRITON) for f in (propagate, layers))
    assert len(thrice.functions) < 3 * len(once.functions)
    assert thrice.cost == once.cost + once.cost + once.cost


@pytest.mark.parametrize(("target", "waits"), [("cpu", 0), ("triton", 1)])
def test_a_size_that_is_read_from_data_is_a_wait(target, waits):
    def pool(x, ids):
        return torch.zeros(int(ids.max()) + 1, WIDTH).index_add(0, ids, x)

    def masked(x, ids):
        return x[ids[ids > 3]]

    x, ids = parameter(EDGES, WIDTH), graph()[1]
    for function in (pool, masked):
        assert idxc.explain(function, x, ids, options={"target": target}).cost.waits == waits
    assert idxc.explain(propagate, *graph(), options={"target": target}).cost.waits == 0


@pytest.mark.parametrize("counts", [(EDGES,), (9,) * 8, (5000, 0, 5000), (110_000, 3)])
def test_listing_a_sparse_gradients_rows_takes_the_launches_and_the_wait_that_are_counted(counts):
    indices = [torch.randint(NODES, [count]) for count in counts]
    with emulate(64) as emulator, TALLY.counting() as costs, counting_ops():
        before = emulator.launches
        occupied(indices, [NODES] * len(counts), "a test", "hip")
    found, cost = summed(costs.values()), gpu_steps.occupied(counts)
    assert (cost.launches, cost.waits) == (found.launches + emulator.launches - before, found.waits)
    assert cost.launches <= 13


def test_a_sparse_gradient_waits_once():
    table, ids = torch.nn.Embedding(NODES, WIDTH, sparse=True), graph()[1]
    assert idxc.explain(table, ids, options=TRITON).cost.waits == 1


def test_a_module_takes_its_sizes_from_arguments():
    path, (x, source, target) = EXAMPLES / "gcn.mlir", graph(width=64)
    assert idxc.explain(path).cost is None
    explanation = idxc.explain(path, x, source, target, torch.ones(EDGES), options=TRITON)
    assert explanation.cost.bytes == 4 * x.nbytes + (8 + 8 + 4) * EDGES
    assert "\ncost: 2 launches, 71.2 kB moved, 0 FLOPs in GEMMs, 0 waits\n" in str(explanation)
    with pytest.raises(idxc.ArgumentError, match=r"argument 2 of gcn must have the sizes \[E\]"):
        idxc.explain(path, x, source, target[1:], torch.ones(EDGES))
    with pytest.raises(idxc.ArgumentError, match="takes 4 arguments, but got 1"):
        idxc.explain(path, x)


def test_a_reshape_copies_where_torchs_does():
    whole = torch.zeros(2, 3, 4, 1)
    views = whole, whole.permute(1, 0, 2, 3), whole[:, :, ::2], whole[:, :2], whole[:1, :, :1]
    for view in (*views, views[-1].expand(2, 3, 4, 1)):
        a, b, c, _ = view.shape
        for shape in ((a * b, c), (a, b * c), (a * b * c,), (c, 1, a * b), (b, a, c)):
            made = view.reshape(shape)
            strides = _view_strides(Memory(tuple(view.shape), view.stride(), 4), shape)
            assert (strides is not None) == (made._base is whole)
            for size, ours, theirs in zip(shape, strides or (), made.stride(), strict=False):
                assert size == 1 or ours == theirs
