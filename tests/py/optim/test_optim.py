"""`idxc.optim` follows torch's optimisers, and FBGEMM's rule."""

import copy
import inspect

import pytest
import torch
from backend_checks import profiled
from backend_triton import DEVICE
from torch import nn

import idxc
from idxc.bench.harness import peak_bytes

HEIGHT = 30
SETTINGS = [
    ("SGD", {"maximize": True}),
    ("SGD", {"momentum": 0.9, "dampening": 0.2}),
    ("SGD", {"momentum": 0.5, "nesterov": True}),
    ("Adagrad", {"lr_decay": 0.01, "initial_accumulator_value": 0.1, "maximize": True}),
    ("SparseAdam", {"betas": (0.8, 0.9)}),
]
NAMES = ["SGD", "Adagrad", "SparseAdam", "RowwiseAdagrad", "AdamW"]


def table(*shape, dtype=torch.float64, device="cpu"):
    generator = torch.Generator().manual_seed(len(shape))
    return nn.Parameter(torch.randn(shape, generator=generator).to(device, dtype))


def sparse(like, ids, values=None):
    ids = torch.as_tensor(ids, dtype=torch.int64).view(1, -1)
    values = torch.randn(ids.shape[1], *like.shape[1:]) if values is None else values
    return torch.sparse_coo_tensor(ids, values, like.shape, check_invariants=False).to(like)


def accumulate(tables, step):
    """Two backward passes, with duplicates. Some steps are coalesced, and some have no rows."""
    torch.manual_seed(step)
    for w in tables:
        for _ in range(2):
            gradient = sparse(w, torch.randint(HEIGHT, (0 if step % 17 == 5 else 12,)))
            torch.autograd.backward(w, gradient)
        w.grad = w.grad.coalesce() if step % 3 == 0 else w.grad


def train(optimiser, steps, dense=()):
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimiser, 0.99)
    tables = [p for group in optimiser.param_groups for p in group["params"]]
    for step in steps:
        optimiser.zero_grad()
        accumulate([w for w in tables if not any(w is other for other in dense)], step)
        sum((w.sin().sum() for w in dense), torch.zeros((), requires_grad=True)).backward()
        optimiser.step()
        scheduler.step()


@pytest.mark.parametrize(("name", "options"), SETTINGS)
def test_it_follows_torch_with_the_state_passed_both_ways(name, options):
    def run(libraries):
        dense = [] if name == "SparseAdam" else [table(5, 2)]
        tables, saved = [table(HEIGHT, 4), table(HEIGHT, 1), table(HEIGHT, 4)], None
        for part, library in enumerate(libraries):
            groups = [{"params": [tables[0], *dense]}, {"params": tables[1:], "lr": 0.02}]
            optimiser = getattr(library, name)(groups, lr=0.05, **options)
            if saved:
                optimiser.load_state_dict(saved)
            train(optimiser, range(25 * part, 25 * part + 25), dense)
            saved = copy.deepcopy(optimiser.state_dict())
        for state in saved["state"].values():
            state.update({k: v.to_dense() for k, v in state.items() if torch.is_tensor(v)})
        return tables, dense, saved["state"]

    wanted = run([torch.optim] * 4)
    for libraries in ([idxc.optim] * 4, [idxc.optim, torch.optim] * 2):
        torch.testing.assert_close(run(libraries), wanted, atol=1e-11, rtol=1e-11)
    ours, theirs = (getattr(library, name) for library in (idxc.optim, torch.optim))
    assert inspect.signature(ours) == inspect.signature(theirs)


@pytest.mark.parametrize("options", [{"weight_decay": 0.1}, {"amsgrad": True, "maximize": True}])
def test_adamw_is_torchs_on_the_rows_that_are_touched(options):
    (w, bias), (exact, exact_bias) = ((table(HEIGHT, 4), table(5)) for _ in "ab")
    ours = idxc.optim.AdamW([w, bias], 0.05, (0.8, 0.9), **options)
    theirs = torch.optim.AdamW([exact, exact_bias], 0.05, (0.8, 0.9), **options)
    for step in range(20):
        ours.zero_grad()
        accumulate([w], step)
        bias.grad = torch.randn_like(bias)
        exact.grad, exact_bias.grad = w.grad.to_dense(), bias.grad.clone()
        others = ~torch.isin(torch.arange(HEIGHT), w.grad.coalesce().indices())
        before = exact.detach().clone(), copy.deepcopy(theirs.state[exact])
        ours.step()
        theirs.step()
        exact.data[others] = before[0][others]
        for name in theirs.state[exact].keys() - {"step"}:
            theirs.state[exact][name][others] = before[1][name][others] if step else 0
    found, wanted = ((o.param_groups[0]["params"], o.state_dict()) for o in (ours, theirs))
    torch.testing.assert_close(found, wanted, atol=1e-11, rtol=1e-11)


@pytest.mark.parametrize("order", [2, 1, "inf"])
@pytest.mark.parametrize("limit", [0.5, 1e6])
def test_clipping_is_torchs_on_the_same_gradients_made_dense(order, limit):
    ours = [table(HEIGHT, 4) for _ in range(7)]
    accumulate(ours[:1], 1)  # with duplicates
    accumulate(ours[1:2], 3)  # coalesced
    accumulate(ours[2:3], 5)  # with no rows
    ours[3].grad = torch.randn_like(ours[3])
    ids = torch.tensor([4, 2, 4])  # two gradients that share their values; the last has none
    rows = sum(nn.functional.embedding(ids, w, sparse=True) for w in ours[4:6])
    rows.backward(torch.randn_like(rows))
    theirs = copy.deepcopy(ours)
    for w, twin in zip(ours[:-1], theirs, strict=False):
        twin.grad = w.grad.to_dense().clone()
    norm = idxc.optim.clip_grad_norm_(iter(ours), limit, order)
    torch.testing.assert_close(norm, nn.utils.clip_grad_norm_(theirs, limit, order))
    torch.testing.assert_close(
        [w.grad.to_dense() for w in ours[:-1]], [w.grad for w in theirs[:-1]]
    )
    assert [w.grad.is_sparse for w in ours[:-1]] == [True] * 3 + [False] + [True] * 2


def test_clipping_a_half_table_and_one_that_has_overflowed():
    w = table(HEIGHT, 4, dtype=torch.float16)
    w.grad = sparse(w, [1, 1], torch.full((2, 4), 40000.0))
    assert idxc.optim.clip_grad_norm_(w, 2.0) == 160000
    torch.testing.assert_close(w.grad.float().to_dense()[1], torch.ones(4), atol=1e-3, rtol=0)
    w.grad = sparse(w, [1], torch.full((1, 4), torch.inf))
    with pytest.raises(RuntimeError, match="non-finite"):
        idxc.optim.clip_grad_norm_(w, 2.0, error_if_nonfinite=True)


@pytest.mark.parametrize("decay", [0, 0.1])
def test_rowwise_adagrad_follows_its_rule(decay):
    w, bias = table(HEIGHT, 2, 3), table(4)
    optimiser = idxc.optim.RowwiseAdagrad([w, bias], 0.1, 1e-3, decay)
    wanted, sums = [p.detach().clone() for p in (w, bias)], [w.new_zeros(len(p)) for p in (w, bias)]
    for step in range(100):
        optimiser.zero_grad()
        accumulate([w], step)
        bias.grad = torch.randn_like(bias)
        touched = w.grad.coalesce().indices()[0], range(4)
        for p, exact, total, rows in zip((w, bias), wanted, sums, touched, strict=True):
            for row in rows:
                g = p.grad.to_dense()[row] + decay * exact[row]
                total[row] += g.square().mean()
                exact[row] -= 0.1 * g / (total[row].sqrt() + 1e-3)
        optimiser.step()
    found = [w.detach(), bias.detach()], [optimiser.state[p]["sum"] for p in (w, bias)]
    torch.testing.assert_close(found, (wanted, sums), atol=1e-11, rtol=1e-11)


def test_rowwise_adagrad_follows_fbgemm():
    tbe = pytest.importorskip("fbgemm_gpu.split_table_batched_embeddings_ops_training")
    shape = (HEIGHT, 8, tbe.EmbeddingLocation.HOST, tbe.ComputeDevice.CPU)
    rule = {"optimizer": tbe.OptimType.EXACT_ROWWISE_ADAGRAD, "stochastic_rounding": False}
    theirs = tbe.SplitTableBatchedEmbeddingBagsCodegen([shape], learning_rate=0.1, eps=1e-4, **rule)
    ours = nn.EmbeddingBag(HEIGHT, 8, mode="sum", sparse=True, include_last_offset=True)
    theirs.split_embedding_weights()[0].copy_(ours.weight.detach())
    optimiser, offsets = (
        idxc.optim.RowwiseAdagrad(ours.parameters(), 0.1, 1e-4),
        torch.arange(5) * 3,
    )
    for _ in range(100):
        ids, cotangent = torch.randint(HEIGHT, (12,)), torch.randn(4, 8)
        for bags in (ours, theirs):
            bags(ids, offsets).backward(cotangent)
        optimiser.step()
        optimiser.zero_grad()
    torch.testing.assert_close(ours.weight.detach(), theirs.split_embedding_weights()[0])


def trained(name, dtype, device="cpu", target=None, steps=3, height=HEIGHT):
    torch.manual_seed(0)
    tables = [table(height, width, dtype=dtype, device=device) for width in (24, 24, 2)]
    optimiser = getattr(idxc.optim, name)(tables, lr=0.05)
    optimiser.target = target
    train(optimiser, range(steps))
    return [w.detach().cpu() for w in tables]


@pytest.mark.ci
@pytest.mark.parametrize(
    ("name", "dtype"),
    [("SparseAdam", torch.float32), ("RowwiseAdagrad", torch.float32), ("SGD", torch.bfloat16)],
)
def test_on_a_gpu_target(name, dtype, target):
    exact = {"atol": 0, "rtol": 0} if dtype == torch.bfloat16 else {}  # so it rounds alike
    torch.testing.assert_close(trained(name, dtype, DEVICE, target), trained(name, dtype), **exact)


@pytest.mark.parametrize(
    ("name", "dtype"), [("RowwiseAdagrad", torch.float32), ("SparseAdam", torch.bfloat16)]
)
def test_the_bits_are_the_same_on_any_count_of_threads(name, dtype):
    def run(threads):
        torch.set_num_threads(threads)
        torch.manual_seed(0)
        w = table(20_000, 24, dtype=dtype)
        optimiser = getattr(idxc.optim, name)([w])
        w.grad = sparse(w, (torch.rand(70_000) ** 6 * len(w)).long())
        optimiser.step()
        return w

    before = torch.get_num_threads()
    try:
        assert torch.equal(first := run(1), run(2)) and torch.equal(first, run(3))
    finally:
        torch.set_num_threads(before)


@pytest.mark.parametrize("is_sparse", [True, False])
@pytest.mark.parametrize(("dtype", "gap"), [(torch.bfloat16, 2**-7), (torch.float16, 2**-10)])
def test_a_half_table_keeps_small_updates_on_average(dtype, gap, is_sparse):
    """Rows start at 1, where the gap changes, at -1.5, and at 0 among the subnormals."""
    starts = torch.tensor([1, 1, -1.5, 0]).repeat_interleave(50)[:, None]
    least = torch.finfo(dtype).smallest_normal * gap
    moves = torch.tensor([gap, -gap, gap, least]).repeat_interleave(50)[:, None].expand(-1, 24)
    w = nn.Parameter(starts.expand(-1, 24).to(dtype))
    optimiser = idxc.optim.SGD([w], lr=1 / 32)
    for _ in range(64):
        w.grad = sparse(w, range(200), -moves) if is_sparse else -moves.to(dtype)
        optimiser.step()
    moved = (w.detach().double() - starts) / moves
    torch.testing.assert_close(
        moved.view(4, -1).mean(1).float(), torch.full((4,), 2.0), atol=0.2, rtol=0
    )
    assert moved.std(0).min() > 0.5 and moved.std(1).min() > 0.3  # each element has its own draws


@pytest.mark.parametrize("name", NAMES)
def test_a_half_tables_seed_and_f32_state_survive_loading(name):
    w, options = table(HEIGHT, 24, dtype=torch.bfloat16), {"momentum": 0.5} if name == "SGD" else {}
    first = getattr(idxc.optim, name)([w], **options)
    train(first, range(3))
    torch.manual_seed(99)
    second = getattr(idxc.optim, name)([twin := copy.deepcopy(w)], **options)
    second.load_state_dict(copy.deepcopy(first.state_dict()))
    held = [value for value in second.state[twin].values() if torch.is_tensor(value)]
    assert held and all(value.dtype == torch.float32 for value in held)
    for optimiser in (first, second):
        train(optimiser, range(3, 6))
    assert torch.equal(w, twin)


@pytest.mark.parametrize("bad", [-1, HEIGHT])
@pytest.mark.parametrize("name", NAMES)
def test_a_bad_id_changes_no_weight_or_state(name, bad):
    tables = [table(HEIGHT, 4), table(HEIGHT, 4), *[table(3)] * (name != "SparseAdam")]
    optimiser = getattr(idxc.optim, name)(tables)
    train(optimiser, range(1), tables[2:])
    tables[1].grad = sparse(tables[1], sorted([2, bad]))
    before = copy.deepcopy(([w.detach() for w in tables], optimiser.state_dict()["state"]))
    with pytest.raises(IndexError, match=f"{name}.step: index {bad} is out of range"):
        optimiser.step()
    torch.testing.assert_close((tables, optimiser.state_dict()["state"]), before, atol=0, rtol=0)


@pytest.mark.parametrize("option", [{"weight_decay": 0.1}, {"fused": True}])
@pytest.mark.parametrize("name", ["SGD", "Adagrad"])
def test_an_option_that_torch_refuses_is_refused_by_name(name, option):
    for library, words in ((torch.optim, None), (idxc.optim, next(iter(option)))):
        w = table(HEIGHT, 4)
        w.grad = sparse(w, [1])
        with pytest.raises(RuntimeError, match=words):
            getattr(library, name)([w], **option).step()


def test_sparse_adam_refuses_a_dense_gradient():
    w = table(3, dtype=torch.float16)
    w.grad = torch.ones_like(w)
    with pytest.raises(RuntimeError, match="does not support dense gradients"):
        idxc.optim.SparseAdam([w]).step()


def test_a_gradient_that_is_sparse_in_both_axes():
    def run(library):
        w = table(HEIGHT, 4)
        optimiser = library.SparseAdam([w])
        for step in range(3):
            index = torch.tensor([[1, 2, 1, step], [1, 0, 5, 0]])
            w.gather(0, index, sparse_grad=True).sin().sum().backward()
            optimiser.step()
        return w

    torch.testing.assert_close(run(idxc.optim), run(torch.optim))


def test_hooks_and_the_closure_run_once():
    torch.optim.SGD([table(1)])  # which wraps torch's own step
    w, bias, calls = table(HEIGHT, 4), table(3), []
    optimiser = idxc.optim.SGD([w, bias])
    optimiser.register_step_post_hook(lambda *_: calls.append("hook"))

    def closure():
        calls.append("closure")
        (
            loss := nn.functional.embedding(torch.tensor([1]), w, sparse=True).sum() + bias.sum()
        ).backward()
        return loss

    assert optimiser.step(closure).requires_grad and calls == ["closure", "hook"]


@pytest.mark.parametrize("options", [{}, {"momentum": 0.5, "weight_decay": 0.1}])
def test_a_parameter_that_is_itself_sparse_is_left_to_torch(options):
    found = []
    for library in (torch.optim, idxc.optim):
        w = nn.Parameter(torch.eye(3).to_sparse())
        optimiser = library.SGD([w], 0.1, **options)
        for _ in range(2):
            torch.sparse.sum(w * w).backward()
            optimiser.step()
            optimiser.zero_grad()
        found.append(w.detach().to_dense())
    assert torch.equal(*found) and not torch.equal(found[0], torch.eye(3))
    with pytest.raises(ValueError, match="itself sparse"):
        idxc.optim.RowwiseAdagrad([w])


@pytest.mark.parametrize("name", NAMES)
def test_the_state_follows_a_table_that_is_converted(name):
    converted, always = table(HEIGHT, 4, dtype=torch.float32), table(HEIGHT, 4)
    optimisers = [getattr(idxc.optim, name)([w], 0.1) for w in (converted, always)]
    for _ in range(2):
        for w, optimiser in zip((converted, always), optimisers, strict=True):
            w.grad = sparse(w, [1, 2], torch.arange(8).view(2, 4))
            optimiser.step()
            optimiser.zero_grad()
        converted.data = converted.data.double()  # as `Module.double` does
    torch.testing.assert_close(converted, always, rtol=1e-6, atol=1e-6)


def test_a_step_is_one_pass_over_the_touched_rows_of_all_tables():
    tables = [table(200_000, 4) for _ in range(4)]
    optimiser = idxc.optim.SparseAdam(tables)
    for w in tables:
        w.grad = sparse(w, range(0, 5000, 10))
    optimiser.step()
    assert peak_bytes(optimiser.step) < 4000
    names = [event.name for event in profiled(optimiser.step) if event.name.startswith("idxc::")]
    assert "idxc::sort" not in names and sum("scatter" in name for name in names) == 1


def test_a_step_makes_a_graph_that_saved_the_table_stale():
    w = table(HEIGHT, 4)
    loss, w.grad = w.sin().sum(), sparse(w, [1])
    idxc.optim.SGD([w]).step()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()
