"""Nothing falls to eager torch silently, and where Dynamo fails, torch gives the answer."""

import copy
import gc
import itertools
import pickle
import warnings
from contextlib import contextmanager

import pytest
import torch
import torch.distributed as dist
from backend_checks import fresh_dynamo  # noqa: F401
from derivative_cases import interpreted  # noqa: F401
from torch import nn
from torch._dynamo.utils import counters
from torch.autograd import forward_ad
from torch.func import jacfwd, vmap
from torch.nn.parallel import DistributedDataParallel
from torch.testing import assert_close
from torch_geometric import EdgeIndex
from torch_geometric.nn import GraphUNet, SAGEConv

import idxc

pytestmark = pytest.mark.ci


def backend(fn, **options):
    return torch.compile(fn, backend="idxc", options={"rest": "eager", **options})


by_dynamo = pytest.mark.parametrize("way", [backend, idxc.compile], ids=["backend", "compile"])
IDS = torch.tensor([2, 0, 2, 1])


@pytest.fixture(autouse=True)
def without_kernels(request):
    if "ddp" not in request.node.name:  # The interpreter makes no sparse gradient.
        request.getfixturevalue("interpreted")


@contextmanager
def warned(words):
    """Gives a list, which ends up with the warnings that have these words."""
    found = []
    with warnings.catch_warnings(record=True) as every:
        warnings.simplefilter("always")
        yield found
    found += [str(warning.message) for warning in every if words in str(warning.message)]


def traces():
    return counters["frames"]["total"]


def gather(x, i):
    return x[i], torch.compiler.is_dynamo_compiling()


# --- Dynamo's compilations are not used up ---


@pytest.mark.parametrize("name", ["idxc", "eager"])
def test_explain_uses_up_no_compilation(name):
    x = torch.randn(3, 2)
    for _ in range(9):
        assert len(idxc.explain(gather, x, IDS).kernels) == 1
    assert torch.compile(gather, backend=name)(x, IDS)[1]


def test_explain_leaves_no_mark_and_no_size():
    def looping(x, breaks):
        for _ in range(2):
            x = x[IDS]
            if breaks:
                print(end="")
        return x, torch.compiler.is_dynamo_compiling()

    def noting(graph, inputs):
        seen.append(any(isinstance(value, torch.SymInt) for value in inputs))
        return graph.forward

    seen = []
    idxc.explain(looping, torch.ones(5), False)
    idxc.explain(looping, torch.ones(5), True)  # on which Dynamo gives up
    assert torch.compile(looping, backend=noting)(torch.ones(7), False)[1] and seen == [False]


def test_explain_keeps_the_models_own_compilations():
    ours, x = backend(gather), torch.randn(3, 2)
    ours(x, IDS)
    idxc.explain(ours, x, IDS)
    before = traces()
    assert ours(x, IDS)[1] and traces() == before


def relations(x, edges, weights):
    out = x
    for (source, target), weight in zip(edges, weights, strict=True):
        out = out.index_add(0, target, x[source] * weight)
    return out, torch.compiler.is_dynamo_compiling()


def test_rare_relations_stay_compiled():
    ours, x = backend(relations), torch.randn(6, 2, requires_grad=True)
    before = traces()
    for step, counts in enumerate(itertools.product((3, 1, 0), repeat=3)):
        edges = [tuple(torch.randint(6, (count,)) for _ in "st") for count in counts]
        weights = [torch.randn(1 if step % 5 == 4 else count, 1) for count in counts]  # broadcast
        (found, is_compiled), (wanted, _) = ours(x, edges, weights), relations(x, edges, weights)
        assert is_compiled
        slopes = [torch.autograd.grad(out.square().sum(), x) for out in (found, wanted)]
        assert_close((found, slopes[0]), (wanted, slopes[1]))
    assert traces() - before <= 12


@by_dynamo
def test_counts_of_0_and_1_do_not_count_and_the_limit_is_not_silent(way):
    def named(x, name):
        return x + len(name), torch.compiler.is_dynamo_compiling()

    ours = way(named)
    with torch._dynamo.config.patch(recompile_limit=2), warned("used up") as found:
        assert all(ours(torch.ones(count), "a")[1] for count in (0, 1, 2))
        assert ours(torch.ones(2), "bb")[1]
        for name in ("ccc", "dddd", "eeeee"):
            assert ours(torch.ones(2), name)[0].tolist() == [1 + len(name)] * 2
    assert len(found) == 1


def test_a_frame_that_another_backend_has_used_up():
    other, x = torch.compile(gather, backend="eager", dynamic=False), torch.ones(3)
    backend(gather)
    with torch._dynamo.config.patch(recompile_limit=1):
        assert other(x, IDS)[1] and not other(x, IDS[:2])[1]
        assert backend(gather)(x, IDS)[1]
        assert not other(x, IDS[:2])[1]


def test_a_call_under_a_transform_leaves_the_function_compiled():
    def total(x):
        return x[IDS].sum() + torch.compiler.is_dynamo_compiling()

    ours, x = backend(total), torch.ones(3)
    slope, value = torch.func.grad_and_value(ours)(x)
    assert slope.tolist() == [1, 1, 2] and value == ours(x) == 5


# --- Dynamo itself fails ---


def runs_with_one_warning(way, model, *args, warm_calls=1):
    ours, wanted = way(model), model(*copy.deepcopy(args))
    with warned("Dynamo fails") as found:
        for _ in range(warm_calls):
            assert_close(ours(*args), wanted)
        before = traces()
        assert_close(ours(*args), wanted)
    assert traces() == before
    return found


def element_stiffness(u, tets, s):
    return vmap(jacfwd(lambda corners, s: corners.square().sum(0) * s))(u[tets], s)


def elements():
    return torch.randn(6, 3), torch.randint(6, (5, 4)), torch.rand(5)


@by_dynamo
def test_a_jacobian_with_an_argument_that_is_not_differentiated(way):
    assert len(runs_with_one_warning(way, element_stiffness, *elements())) <= 1


def test_a_sorted_edge_index():
    edges = EdgeIndex(torch.randint(6, (2, 9)), sparse_size=(6, 6)).sort_by("col")[0]
    found = runs_with_one_warning(backend, SAGEConv(2, 2), torch.randn(6, 2), edges, warm_calls=2)
    assert len(found) <= 1


@pytest.mark.long
def test_a_graph_u_net():
    x, edges = torch.randn(20, 4), torch.randint(20, (2, 60))
    assert len(runs_with_one_warning(backend, GraphUNet(4, 4, 4, 1), x, edges)) <= 1


@torch.library.custom_op("fallbacks::untraceable", mutates_args=())
def untraceable(x: torch.Tensor) -> torch.Tensor:
    return x + 1


@untraceable.register_fake
def _(x):
    assert x.dim() == 1, "only vectors can be traced"
    return torch.empty_like(x)


def failing_on_matrices(x):
    return untraceable(x)[IDS] + torch.compiler.is_dynamo_compiling()


@by_dynamo
def test_only_calls_like_the_one_that_failed_are_left_to_torch(way):
    (message,) = runs_with_one_warning(way, failing_on_matrices, torch.ones(3, 2))
    assert "failing_on_matrices, so torch runs it" in message
    ours = way(failing_on_matrices)
    with warned("Dynamo fails"):
        assert [ours(torch.ones(3, *rest)).max() for rest in ([], [2], [], [2])] == [3, 2, 3, 2]


def test_fullgraph_strict_and_other_backends_still_raise():
    x, error = torch.ones(3, 2), "only vectors can be traced"
    with pytest.warns(UserWarning, match="Dynamo fails"):
        torch.compile(failing_on_matrices, backend="idxc")(x)
    with pytest.raises(RuntimeError, match=error):
        torch.compile(failing_on_matrices, backend="idxc", fullgraph=True)(x)
    with pytest.raises(RuntimeError, match=error):
        backend(failing_on_matrices, strict=True)(x)
    with pytest.raises(RuntimeError, match=error):
        torch.compile(failing_on_matrices, backend="eager")(x)


@by_dynamo
def test_the_users_own_error_is_eagers_and_costs_no_later_call(way):
    def product(x, w):
        return x[IDS] @ w, torch.compiler.is_dynamo_compiling()

    ours, x = way(product), torch.ones(3, 2)
    with warned("Dynamo fails") as found:
        for _ in range(2):
            with pytest.raises(RuntimeError, match=r"^mat1 and mat2 shapes"):
                ours(x, torch.ones(5, 2))
        assert ours(x, torch.ones(2, 2))[1]
    assert not found


@by_dynamo
def test_a_bug_of_idxcs_is_raised(way, monkeypatch):
    monkeypatch.setattr("idxc.frontend.dynamo.backend.split", lambda *_: 1 / 0)
    with pytest.raises(RuntimeError, match="ZeroDivisionError"):
        way(gather)(torch.ones(3), IDS)


@by_dynamo
def test_dual_numbers_through_a_training_batch_norm(way):
    def step(x, tangent):
        with forward_ad.dual_level():
            return tuple(forward_ad.unpack_dual(model(forward_ad.make_dual(x, tangent))))

    model = nn.Sequential(nn.Linear(3, 3), nn.BatchNorm1d(3), nn.Linear(3, 1))
    x, tangent = torch.randn(2, 4, 3)
    with warned("Dynamo fails"):
        found = way(step)(x, tangent)
    gc.collect()
    assert (torch.ones(1, requires_grad=True) * 2).requires_grad
    assert_close(found, step(x, tangent))


# --- An error leaves no mode switched ---


@pytest.mark.parametrize(
    "block",
    [torch.no_grad, torch.inference_mode, lambda: torch.autocast("cpu"), forward_ad.dual_level],
    ids=["no_grad", "inference_mode", "autocast", "dual_level"],
)
def test_an_error_inside_a_with_block(block):
    def scaled(x, i):
        with block():
            rows = x.index_select(0, i) * 2
        with block():
            return rows + 1

    with pytest.raises(IndexError):
        idxc.compile(scaled)(torch.ones(2), IDS)
    assert torch.is_grad_enabled() and not torch.is_inference_mode_enabled()
    assert not torch.is_autocast_enabled("cpu")
    with forward_ad.dual_level():  # which may not be nested
        pass


# --- A compiled table is still a table ---


@pytest.mark.parametrize("kind", [nn.Embedding, nn.EmbeddingBag])
def test_a_bare_sparse_table_under_ddp(kind, tmp_path, monkeypatch):
    table, ids = kind(5, 2, sparse=True), IDS.view(2, 2)
    twin, ours = copy.deepcopy(table), pickle.loads(pickle.dumps(idxc.compile(table)))
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    dist.init_process_group("gloo", f"file://{tmp_path}/store", rank=0, world_size=1)
    try:
        DistributedDataParallel(ours)(ids).square().sum().backward()
    finally:
        dist.destroy_process_group()
    twin(ids).square().sum().backward()
    assert ours.weight.grad.is_sparse
    assert_close(ours.weight.grad.to_dense(), twin.weight.grad.to_dense())
