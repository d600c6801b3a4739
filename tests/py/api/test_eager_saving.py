"""Whatever eager lets a program change between a call and its backward pass, it may change here."""

import pytest
import torch
import torch.nn.functional as F
from backend_checks import fresh_dynamo, parameter, saved_shapes, smoothed  # noqa: F401
from torch import nn
from torch.utils.checkpoint import checkpoint

import idxc
import idxc.scatter

pytestmark = pytest.mark.ci
IDS, OTHERS = torch.tensor([0, 3, 3, 5, 1]), torch.tensor([2, 2, 4, 0, 6])
WAYS = {
    "backend": lambda fn: torch.compile(fn, backend="idxc"),
    "pure": lambda fn: idxc.compile(fn, pure=True),
}


def same_as_eager(program, way="backend"):
    """`program` takes what compiles a function, and returns what is to be compared."""
    outcomes = []
    for compile_ in (WAYS[way], lambda fn: fn):
        torch.manual_seed(0)
        outcomes.append(program(compile_))
    torch.testing.assert_close(*outcomes, atol=1e-4, rtol=1e-4)


def dense(gradient):
    return gradient.is_sparse, gradient.to_dense()


@pytest.mark.parametrize(
    ("way", "rows", "sparse"), [("backend", 7, False), ("pure", 900, False), ("pure", 900, True)]
)
def test_a_table_is_normalised_between_two_calls(way, rows, sparse):
    def program(compile_):
        table = nn.Embedding(rows, 4, sparse=sparse)
        score = compile_(lambda h, t: (table(h) - table(t)).norm(dim=1))
        a = score(IDS, OTHERS)
        table.weight.data.copy_(F.normalize(table.weight.data))
        (a - score(IDS, OTHERS.flip(0))).sum().backward()
        return dense(table.weight.grad)

    same_as_eager(program, way)


def through_numpy(tensor):
    tensor.detach().numpy()[...] *= -2


def through_a_view(tensor):
    tensor.detach().view(-1)[1::2].add_(1)


def by_an_optimiser(tensor):
    tensor.grad = torch.ones_like(tensor)
    torch.optim.SGD([tensor], lr=0.5).step()
    tensor.grad = None


def messages(x, bias, i, j):
    return (torch.zeros_like(x).index_add(0, j, x[i] * x[j]) + bias).sin()


@pytest.mark.parametrize("write", [through_numpy, through_a_view, by_an_optimiser])
def test_any_write_to_what_eager_does_not_hold(write):
    def program(compile_):
        x, bias = parameter(7, 4), parameter(4)
        loss = compile_(messages)(x, bias, IDS.repeat(4), OTHERS.repeat(4)).sum()
        write(x), write(bias)
        return torch.autograd.grad(loss, (x, bias))

    same_as_eager(program, "pure")


def test_a_memory_bank_is_written_and_never_copied():
    def similarity(query, bank, ids):
        return (query[:, None] * bank[ids]).sum(2).logsumexp(1)

    def program(compile_):
        query, bank, ids = parameter(5, 4), torch.randn(900, 4), torch.randint(900, (5, 3))
        fn = compile_(similarity)
        assert (900, 4) not in saved_shapes(fn, query, bank, ids)
        loss = fn(query, bank, ids).sum()
        bank[ids[:, 0]] = query.detach()
        return torch.autograd.grad(loss, query)

    same_as_eager(program)


def test_a_bag_keeps_its_sums_and_not_its_rows():
    def bags(table, ids):
        return F.embedding_bag(ids, table, mode="sum").sin()

    shapes = saved_shapes(WAYS["pure"](bags), parameter(900, 4), torch.randint(900, (5, 6)))
    assert [shape for shape in shapes if shape[-1] == 4] == [(5, 4)]


def test_an_index_that_eager_has_copied_is_changed():
    def program(compile_):
        x, edges = parameter(7, 4), torch.stack([IDS, OTHERS])
        loss = compile_(lambda x, e: (x[e[0] % 3] * x[e[1]]).sum())(x, edges)
        edges.data[0] += 1
        return torch.autograd.grad(loss, x)

    same_as_eager(program)


def test_what_eager_holds_is_not_copied():
    x, edges, seen = parameter(7, 4), torch.stack([IDS, OTHERS]), set()
    fn = WAYS["pure"](lambda x, e: torch.zeros_like(x).index_add(0, e[1], x.sin()[e[0]]).exp())
    note = lambda t: seen.add(t.untyped_storage().data_ptr())  # noqa: E731
    with torch.autograd.graph.saved_tensors_hooks(note, pytest.fail):
        result = fn(x, edges)
    assert seen == {t.untyped_storage().data_ptr() for t in (x, edges, result)}


def test_features_made_under_inference_mode():
    def program(compile_):
        with torch.inference_mode():
            features = torch.randn(7, 4)
        layer = nn.Linear(4, 3)
        compile_(lambda i: layer(features[i]))(IDS).square().sum().backward()
        return layer.weight.grad

    same_as_eager(program)


def attention(x, i, j):
    index = j[:, None].expand(-1, x.shape[1])
    weights = x[i].sum(1, keepdim=True).exp()
    total = x.new_zeros(len(x), 1).index_add(0, j, weights) + 1
    return torch.zeros_like(x).scatter_add(0, index, x[i] * weights) / total


@pytest.mark.parametrize("is_inside", [False, True])
def test_a_result_is_changed_in_place(is_inside):
    def changed(x):
        out = attention(x, IDS, OTHERS)
        with torch.no_grad():
            scale = out.abs().max()
        out += x
        return F.relu(out, inplace=True) / scale

    def program(compile_):
        x = parameter(7, 4)
        out = compile_(changed)(x) if is_inside else compile_(attention)(x, IDS, OTHERS).add_(x)
        return torch.autograd.grad(out.sum(), x)

    same_as_eager(program)


def test_the_result_of_gatv2_is_changed_in_place():
    from torch_geometric.nn import GATv2Conv

    def program(compile_):
        x, layer = parameter(7, 4), GATv2Conv(4, 4, bias=False)
        out = compile_(layer)(x, torch.stack([IDS, OTHERS]))
        out += x
        return torch.autograd.grad(F.relu(out, inplace=True).sum(), (x, layer.att))

    same_as_eager(program)


def test_scatter_max_into_out():
    def program(compile_):
        x = parameter(5)
        fn = compile_(lambda x, i: idxc.scatter.scatter_max(x, i, out=x.new_zeros(2))[0])
        return torch.autograd.grad(fn(x, IDS % 2).sum(), x)

    same_as_eager(program)


def test_a_scatters_gradient_does_not_hold_its_source():
    def slope(x, i):
        energy = idxc.scatter.scatter_max(x, i, dim_size=2)[0].sin().sum()
        return torch.autograd.grad(energy, x, create_graph=True)[0]

    def program(compile_):
        found = compile_(slope)(x := parameter(5), IDS % 2)
        x.detach().add_(1)
        return torch.autograd.grad(found.sum(), x)

    same_as_eager(program, "pure")


@pytest.mark.parametrize("way", [None, "pure"])
def test_scatter_holds_neither_its_source_nor_its_result(way):
    x, groups, weights = parameter(5), IDS % 2, torch.randn(5)
    fn = lambda src, index: idxc.scatter.scatter_softmax(src, index, dim_size=2)  # noqa: E731
    wanted = torch.autograd.grad(fn(x, groups) @ weights, x)
    shares = (WAYS[way](fn) if way else fn)(source := x * 1, groups)
    source.zero_()
    torch.testing.assert_close(torch.autograd.grad(shares.mul_(weights).sum(), x), wanted)


def layered(table, w, bias):
    return ((table[IDS] * table[OTHERS]) @ w + bias).tanh()


def convolved(table, w, bias):
    return smoothed((table[IDS] @ w + bias).sin() * table[OTHERS])


def sparse_rows(table, w, bias):
    return (F.embedding(IDS, table, sparse=True) + bias).sin() @ w


@pytest.mark.parametrize(
    ("fn", "way"),
    [
        (layered, "pure"),
        (sparse_rows, "pure"),
        (convolved, "backend"),
    ],
)
def test_second_derivatives_start_from_the_old_values(fn, way):
    def program(compile_):
        table, w, bias = sources = parameter(900, 4), parameter(4, 4), parameter(4)
        shifted = bias * 2
        loss = compile_(fn)(table, w, shifted).square().sum()
        through_numpy(table)
        shifted.mul_(3)
        plain = torch.autograd.grad(loss, sources, retain_graph=True)
        first = torch.autograd.grad(loss, (w, bias), create_graph=True)
        second = torch.autograd.grad(loss + sum(g.square().sum() for g in first), sources)
        return [*map(dense, (*plain, *first, *second))]

    same_as_eager(program, way)


@pytest.mark.long
def test_a_large_table_is_not_copied_for_inductor():
    def fn(table):
        return smoothed(table[IDS].sin()).cos()

    def program(compile_):
        table, ours = parameter(1 << 19, 4), compile_(fn)
        assert table.shape not in saved_shapes(ours, table)
        loss = ours(table).sum()
        through_numpy(table)
        (first,) = torch.autograd.grad(loss, table, create_graph=True)
        return torch.autograd.grad(first.square().sum(), table)[0][:7]

    same_as_eager(program)


def test_a_table_is_changed_before_a_vjp_is_called():
    def program(compile_):
        table = torch.randn(900, 4)
        result, pull = torch.func.vjp(compile_(lambda t: t[IDS].sin()), table)
        table.mul_(2)
        return pull(torch.ones_like(result))

    same_as_eager(program, "pure")


def two_losses(a, b):
    return a[IDS].sin().sum(), (b * b)[OTHERS].cos().sum()


def two_convolved_losses(a, b):
    return smoothed(a)[IDS].sin().sum(), smoothed(b * b).cos().sum()


@pytest.mark.parametrize(
    "fn", [two_losses, pytest.param(two_convolved_losses, marks=pytest.mark.long)]
)
def test_two_losses_from_unrelated_inputs(fn):
    def program(compile_):
        a, b, ours = parameter(7, 4), parameter(7, 4), compile_(fn)
        first, second = ours(a.exp(), b.exp())
        second.backward()
        assert a.grad is None
        first.backward()
        first, second = ours(a, b)
        second.backward()
        with torch.no_grad():
            b -= b.grad
        first.backward()
        with pytest.raises(RuntimeError, match="a second time"):
            first.backward()
        return a.grad, b.grad

    same_as_eager(program)


def branches(x, y):
    rows = x[IDS].sin()
    return rows * 2, (rows - 5).sqrt() * y[OTHERS]


def convolved_branches(x, y):
    return branches(smoothed(x), y)


@pytest.mark.parametrize(
    ("fn", "way"),
    [(branches, "pure"), (convolved_branches, "backend")],
)
def test_an_unused_result_takes_no_part(fn, way):
    def program(compile_):
        x, y = parameter(7, 4), parameter(7, 4)
        used, unused = compile_(fn)(x, inner := y * 2)
        for tensor in (unused, inner, y):
            tensor.register_hook(lambda gradient: pytest.fail("eager does not call this hook"))
        used.register_hook(lambda gradient: gradient * 3)
        used.sum().backward()
        assert y.grad is None
        return x.grad

    same_as_eager(program, way)


def heads(x, w, bias, y):
    hidden = (x[IDS] @ w + bias).tanh()
    return hidden.sum(1).exp(), hidden * y[OTHERS]


def test_separate_results_have_higher_derivatives():
    def program(compile_):
        sources = parameter(7, 80), parameter(80, 80), parameter(80), parameter(7, 80)
        x, w, bias, y = sources
        a, b = compile_(heads)(x * 0.1, w * 0.1, bias, y * 1)
        first = torch.autograd.grad(a.log().sum(), x, create_graph=True)[0]
        alone = torch.autograd.grad(
            first.square().sum(), sources, retain_graph=True, allow_unused=True
        )
        return first, alone, torch.autograd.grad(first.square().sum() + b.sum(), sources)

    same_as_eager(program, "pure")


def test_an_input_that_only_lends_its_values_is_no_part_of_the_graph():
    x, rows = parameter(7, 4), parameter(5, 4) * 2
    rows.register_hook(lambda gradient: pytest.fail("eager does not call this hook"))
    fn = WAYS["pure"](lambda x, rows: x.index_add(0, IDS, rows.detach()))
    fn(x, rows).sum().backward()
    assert x.grad.tolist() == [[1] * 4] * 7


@pytest.mark.parametrize(
    "layer", [lambda x, w: (x @ w).tanh(), lambda x, w: (x[IDS] * w[0]).sum(1, True).sigmoid()]
)
def test_a_second_derivative_passes_the_hook_of_a_result_that_the_first_reads(layer):
    def program(compile_):
        x, w = parameter(7, 4), parameter(4, 4)
        (rows := compile_(layer)(x, w)).register_hook(lambda gradient: gradient * 3)
        (first,) = torch.autograd.grad(rows.sum(), x, create_graph=True)
        return torch.autograd.grad(first.square().sum(), w)

    same_as_eager(program, "pure")


def test_a_result_after_others_keeps_its_hooks():
    def program(compile_):
        x = parameter(7, 4)
        _, rows = compile_(lambda x: (IDS[IDS % 2], (x[IDS] * x[OTHERS]).tanh()))(x)
        rows.register_hook(lambda gradient: gradient * 3)
        (first,) = torch.autograd.grad(rows.sum(), x, create_graph=True)
        second = torch.autograd.grad(first.square().sum(), x)
        rows.retain_grad()
        return second, rows.relu_()

    same_as_eager(program, "pure")


@pytest.mark.parametrize("way", WAYS)
def test_what_only_another_result_holds_may_change(way):
    def scenario(compile):
        x, w = torch.randn(4, 3, requires_grad=True), torch.randn(3, 3, requires_grad=True)
        i = torch.tensor([1, 0, 3, 3])
        _, used = compile(lambda x, w: ((x @ w)[i], (x + 1)[i].square()))(x, w)
        x.data.mul_(-2)
        return torch.autograd.grad(used.sum(), x)

    same_as_eager(scenario, way)


@pytest.mark.skipif(torch.__version__ < "2.13", reason="pure=True takes no checkpoint there")
def test_a_checkpoints_result_may_change_in_a_pure_function():
    def scenario(compile):
        x, i = torch.randn(4, 3, requires_grad=True), torch.tensor([1, 0, 3, 3])
        result = compile(lambda x: checkpoint(lambda x: x[i].tanh(), x, use_reentrant=False))(x)
        return torch.autograd.grad(result.relu_().sum(), x)

    same_as_eager(scenario, "pure")
