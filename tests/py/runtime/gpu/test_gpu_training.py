"""Whole programs on the GPU targets: indices that change, memory that runs out, and PyG's GCN.

`IDXC_TEST_GRAPH` may name an .npz file, as `python -m idxc.bench` takes, to train on.
"""

import copy
import os
from contextlib import nullcontext
from functools import partial
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from backend_checks import fresh_dynamo, indexing_ops, smoothed  # noqa: F401
from backend_triton import DEVICE, HAS_GPU, session
from emulator import emulate
from test_triton_runtime import graph, propagate

import idxc
from idxc.bench.zoo.indices import citation_graph, read_graph
from idxc.runtime.gpu import host_program
from idxc.runtime.gpu.plan_cache import PLANS


def pool(x, index):
    """A maximum uses a plan on either schedule."""
    spread = index[:, None].expand_as(x)
    largest = x.new_zeros(5, 4).scatter_reduce(0, spread, x, "amax", include_self=False)
    return largest + x.new_zeros(5, 4).index_add(0, index, x)


def pool_inputs():
    return torch.randn(40, 4, device=DEVICE), torch.randint(5, (40,), device=DEVICE)


def through_dlpack(index, new):
    torch.from_dlpack(index).copy_(new)


def through_the_storage(index, new):
    index.untyped_storage().copy_(new.untyped_storage())


def through_a_collective(index, new):
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    try:
        dist.scatter(index, [new])
    finally:
        dist.destroy_process_group()


WRITES = {
    "data": lambda index, new: index.data.copy_(new),
    "dlpack": through_dlpack,
    "storage": through_the_storage,
    "collective": through_a_collective,
}


@pytest.mark.parametrize("write", WRITES)
def test_a_changed_index_gives_the_bits_of_a_new_one(target, kept_plans, write):
    compiled, (x, index) = idxc.compile(pool, target=target, atomics=False), pool_inputs()
    for _ in range(5):  # a sort, two repairs, and then sorts again
        new = torch.randint_like(index, 5)
        WRITES[write](index, new)
        result = compiled(x, index)
        assert torch.equal(result, compiled(x, new))
        torch.testing.assert_close(result, pool(x, new))


def test_an_alias_with_a_version_of_its_own(target, kept_plans):
    compiled, (x, index) = idxc.compile(pool, target=target), pool_inputs()
    for _ in range(3):
        index.random_(5)
        torch.testing.assert_close(compiled(x, index.data), pool(x, index))


@pytest.mark.parametrize("way", ["idxc.compile", pytest.param("backend", marks=pytest.mark.ci)])
def test_a_program_that_changes_its_own_index(target, kept_plans, way):
    def add(x, index):
        return x.new_zeros(5, 4).index_add(0, index, smoothed(x).softmax(-1))

    def add_and_advance(x, index):
        result = add(x, index)
        index.copy_((index + 1) % 5)
        return result

    options = {"target": target, "atomics": False}
    by_backend = partial(torch.compile, backend="idxc", options=options)
    way_in = by_backend if way == "backend" else partial(idxc.compile, **options)
    advance, afterwards, (x, index) = way_in(add_and_advance), way_in(add), pool_inputs()
    theirs = index.clone()
    for _ in range(4):
        torch.testing.assert_close(advance(x, index), add_and_advance(x, theirs))
        # AOTAutograd raised the version before the graph ran, and not after its write.
        torch.testing.assert_close(afterwards(x, index), add(x, theirs))


def test_no_kernel_writes_over_what_it_reads(target, monkeypatch):
    """A GPU reads through a cache that does not see the kernel's own stores."""

    def normalise(x, total):
        x /= total[:, None]
        return x

    addresses, trace = [], host_program.trace_layout

    def record(frame, launch, steps, registers, *rest):
        views = (view for member in launch.members for view in member.views)
        addresses.append([registers[frame.buffers[view.buffer].register] for view in views])
        return trace(frame, launch, steps, registers, *rest)

    monkeypatch.setattr(host_program, "trace_layout", record)
    monkeypatch.setattr(host_program._FunctionTape, "foresee", lambda *arguments: [])
    x, total = torch.randn(9, 8, device=DEVICE), torch.rand(9, device=DEVICE) + 1
    wanted = normalise(x.clone(), total)
    assert idxc.compile(normalise, target=target)(x, total) is x
    torch.testing.assert_close(x, wanted)
    assert addresses
    assert all(len(set(own)) == len(own) for own in addresses)


@pytest.mark.filterwarnings("ignore:idxc is sorting")
def test_running_out_of_memory_drops_plans_and_tries_again(target, torch_sorts, monkeypatch):
    def sort(*arguments, **options):
        if PLANS.nbytes > room:
            raise torch.OutOfMemoryError("out of memory")
        return real_sort(*arguments, **options)

    PLANS.clear()
    compiled, first, second = idxc.compile(pool, target=target), pool_inputs(), pool_inputs()
    compiled(*first)
    real_sort, room = torch.sort, 0
    assert PLANS.nbytes > room
    monkeypatch.setattr(torch, "sort", sort)
    torch.testing.assert_close(compiled(*second), pool(*second))
    room = -1
    with pytest.raises(torch.OutOfMemoryError):
        compiled(*first)


def normalised(x, source, target, weight):
    return F.layer_norm(propagate(smoothed(x), source, target, weight), x.shape[1:]) * x


def dense(x, *unused):
    return x @ x.T


@pytest.fixture
def asked(monkeypatch):
    """For each forward graph that Inductor compiles, whether it is to capture that."""
    from torch._inductor import compile_fx

    def record(*arguments, cudagraphs, **options):
        found.append("backward" if options.get("is_backward") else cudagraphs.value)
        return inner(*arguments, cudagraphs=cudagraphs, **options)

    found, inner = [], compile_fx._compile_fx_inner
    monkeypatch.setattr(compile_fx, "_compile_fx_inner", record)
    return found


@pytest.mark.ci
def test_a_sparse_lookup_stays_outside_the_capture(asked):
    table = torch.nn.Embedding(9, 4, sparse=True).to(DEVICE)
    ids = torch.tensor([1, 1, 5], device=DEVICE)
    layer = torch.nn.Linear(4, 4).to(DEVICE)
    options = {"target": "triton", **torch._inductor.list_mode_options("reduce-overhead")}
    compiled = torch.compile(lambda i: layer(table(i)), backend="idxc", options=options)
    with session():
        compiled(ids)[:, 0].sum().backward()
    assert table.weight.grad.is_sparse
    assert asked == [True, "backward"]


@pytest.mark.ci
@pytest.mark.parametrize(("function", "name"), [(propagate, "triton"), (normalised, "hip")])
@pytest.mark.parametrize("mode", ["reduce-overhead", "max-autotune-no-cudagraphs"])
def test_inductor_is_asked_for_cuda_graphs(function, name, mode, asked):
    """Even where the whole graph is idxc's. Whether they are captured, only a GPU shows."""
    options = {"target": name, **torch._inductor.list_mode_options(mode)}
    x, *rest = graph()
    with session(), nullcontext() if HAS_GPU else emulate():
        result = torch.compile(function, backend="idxc", options=options)(x, *rest)
        found = result, *torch.autograd.grad(result.sum(), x)
    wanted = function(x, *rest)
    wanted = wanted, *torch.autograd.grad(wanted.sum(), x)
    torch.testing.assert_close(found, wanted, rtol=1e-3, atol=1e-3)
    assert (asked == [True, "backward"]) == (mode == "reduce-overhead")


class Gcn(torch.nn.Module):
    def __init__(self, features, hidden, classes):
        from torch_geometric.nn import GCNConv

        super().__init__()
        self.first, self.second = GCNConv(features, hidden), GCNConv(hidden, classes)

    def forward(self, x, edges):
        return self.second(self.first(x, edges).relu(), edges)


@pytest.mark.parametrize(
    "options",
    [
        pytest.param({"rest": "eager"}, id="atomic"),
        pytest.param({"rest": "eager", "atomics": False}, id="sorted", marks=pytest.mark.ci),
        pytest.param({}, id="atomic-inductor", marks=pytest.mark.ci),
    ],
)
def test_training_steps_of_pygs_gcn(target, options):
    pytest.importorskip("torch_geometric")
    torch.manual_seed(0)
    path = os.environ.get("IDXC_TEST_GRAPH")
    *ends, nodes = read_graph(Path(path)) if path else citation_graph(60, 300)
    edges, labels = torch.stack(ends).to(DEVICE), torch.randint(3, (nodes,), device=DEVICE)
    x, model = torch.randn(nodes, 500, device=DEVICE), Gcn(500, 16, 3).to(DEVICE)
    wide = copy.deepcopy(model).double()
    compiled = torch.compile(model, backend="idxc", options={"target": target, **options})

    def train(run, module, x):
        optimiser, seen = torch.optim.SGD(module.parameters(), lr=0.5), []
        for _ in range(2):
            optimiser.zero_grad()
            logits = run(x, edges)
            F.cross_entropy(logits, labels).backward()
            optimiser.step()
            seen += [logits, *(p.grad for p in module.parameters())]
        return [value.detach().double() for value in (*seen, *module.parameters())]

    found = train(compiled, model, x)
    torch.testing.assert_close(found, train(wide, wide, x.double()), rtol=1e-4, atol=1e-5)
    assert not indexing_ops(lambda: compiled(x, edges).sum().backward())
