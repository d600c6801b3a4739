"""Features that each work alone give eager's answer together too."""

from contextlib import nullcontext

import pytest
import torch
from backend_checks import fresh_dynamo  # noqa: F401
from derivative_cases import interpreted  # noqa: F401
from test_promises import IDS, WAYS, agrees, by_dynamo, every_way, nothing_falls_back, takes_over  # noqa: F401
from torch import nn
from torch import tensor as T
from torch.autograd import grad
from torch.utils.checkpoint import checkpoint
from torch_geometric.nn.models.tgn import IdentityMessage, LastAggregator, TGNMemory

pytestmark = [pytest.mark.ci, pytest.mark.usefixtures("interpreted")]


def backend(**keywords):
    return lambda fn: torch.compile(fn, backend="idxc", **keywords)


@every_way
@takes_over
def test_a_checkpoint_holds_a_batch_norm(way):
    def scenario(compile):
        net = nn.Sequential(nn.Linear(3, 3), nn.BatchNorm1d(3), nn.Tanh())
        calls = torch.zeros(())

        def block(x):
            rows = net(x[IDS])
            calls.add_(1)  # The backward pass stops short of this.
            return rows

        x = torch.randn(3, 3, requires_grad=True)
        y = compile(lambda x: checkpoint(block, x, use_reentrant=False) * 2)(x)
        return y, grad(y.sin().sum(), [x, *net.parameters()]), [*net.buffers(), calls]

    agrees(way, scenario)


@every_way
@takes_over
@pytest.mark.parametrize("is_tracked", [False, True])
@pytest.mark.filterwarnings("ignore:None of the inputs have requires_grad")
def test_a_reentrant_checkpoint_trains_only_if_an_argument_needs_a_gradient(way, is_tracked):
    def scenario(compile):
        table, unread = nn.Embedding(3, 2), torch.ones((), requires_grad=is_tracked)

        def block(i, _):
            return table(i).sin()

        y = compile(lambda i: checkpoint(block, i, unread, use_reentrant=True))(IDS)
        assert y.requires_grad == is_tracked
        return (y.sum().backward(), table.weight.grad)[1] if is_tracked else y

    agrees(way, scenario)


@by_dynamo
def test_a_checkpoints_argument_may_not_change(way):
    x = torch.randn(3, 2, requires_grad=True) * 2
    y = way(lambda x: checkpoint(lambda x: x[IDS].sin(), x, use_reentrant=False))(x)
    x += 1
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        y.sum().backward()


@every_way
@takes_over
def test_a_mask_of_one_row_broadcasts(way):
    def scenario(compile):
        x, centre = torch.randn(50, 3, requires_grad=True), compile(lambda x, mask: x - x[mask])
        found = [centre(x, mask) for mask in (torch.arange(50) == 7, torch.arange(50) >= 0)]
        return found, grad(found[0].sin().sum(), x)

    agrees(way, scenario)


@takes_over
def test_a_mask_of_one_row_broadcasts_after_a_table_is_written():
    def centred(x, table, mask):
        return x - nn.functional.embedding(torch.arange(4), table, max_norm=1.0)[mask]

    def scenario(compile):
        x, table = torch.randn(2, 4, 3).unbind()
        table = table.clone()
        return compile(centred)(x, table, torch.arange(4) == 2), table

    agrees(WAYS["pure"], scenario)


@by_dynamo
def test_a_gradient_is_taken_for_an_input_that_was_written(way):
    def scenario(compile):
        rows = torch.randn(4, 3, requires_grad=True) * 1
        return grad(compile(lambda rows: rows.relu_()[IDS].sin())(rows).sum(), rows)

    agrees(way, scenario)


@every_way
def test_a_batch_norm_of_columns_has_eagers_strides(way):
    norm, x = nn.BatchNorm1d(3), torch.randn(3, 9)
    assert way(lambda x: norm(x[:, IDS].t()))(x).stride() == norm(x[:, IDS].t()).stride()


class Lengths(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, i, j):
        ctx.save_for_backward(x, i, j)
        return (x[i] - x[j]).square().sum(1)

    @staticmethod
    def backward(ctx, g):
        x, i, j = ctx.saved_tensors
        pull = 2 * (x[i] - x[j]) * g[:, None]
        return torch.zeros_like(x).index_add(0, i, pull).index_add(0, j, -pull), None, None


@by_dynamo
def test_a_custom_function_gives_forces_at_each_size(way):
    def forces(x, i, j):
        return grad(Lengths.apply(x, i, j).sin().sum(), x, create_graph=True)[0]

    def scenario(compile):
        found, compiled = [], compile(forces)
        for size in (4, 6, 7):
            x = torch.randn(size, 3, dtype=torch.float64, requires_grad=True)
            found.append(compiled(x, *torch.randint(size, (2, 2 * size + 1))))
            found += grad(found[-1].square().sum(), x)
        return found

    agrees(way, scenario)


@pytest.mark.parametrize(
    "rest",
    ["eager", pytest.param("inductor", marks=pytest.mark.long)],
)
def test_a_temporal_network_updates_its_memory(rest):
    def scenario(compile):
        memory = TGNMemory(9, 2, 4, 3, IdentityMessage(2, 4, 3), LastAggregator())

        @compile
        def model(source, target, time, message):
            state, _ = memory(torch.cat([source, target]))
            memory.update_state(source, target, time, message)
            return state.sin().sum()

        found = []
        for step in range(2):
            ends = torch.randperm(9)[: 4 + 2 * (step % 2)].view(2, -1)
            time = torch.arange(ends.shape[1]) + 5 * step
            loss = model(*ends, time, torch.randn(len(time), 2))
            found += [loss, *grad(loss, [*memory.parameters()], materialize_grads=True)]
            memory.detach()
        return found, memory.memory, memory.last_update

    agrees(backend(options={"rest": rest}), scenario)


def test_a_value_repeated_for_no_rows_has_no_gradient():
    def weighted(x, mask, s):
        rows = x[IDS][mask]
        return (rows * s.expand(rows.shape).sqrt()).sum()

    def scenario(compile):
        x, s = torch.randn(3, 2, requires_grad=True), T([0.0, 4.0], requires_grad=True)
        compiled = compile(weighted)
        return [grad(compiled(x, k < IDS, s), (x, s)) for k in (2, 1, 0)]

    agrees(backend(fullgraph=True), scenario)


@every_way
def test_a_write_before_a_bad_index_stays(way):
    def count(x, i, steps, after):
        steps += 1
        rows = x[i] * steps
        after += 1
        return rows

    def scenario(compile):
        counters, compiled = [torch.zeros(()), torch.zeros(())], compile(count)
        rows = compiled(torch.randn(3, 2), IDS, *counters)
        with pytest.raises(IndexError):
            compiled(torch.randn(3, 2), IDS + 1, *counters)
        return rows, counters

    agrees(way, scenario)


@every_way
def test_a_detached_alias_that_gains_a_history_shares_its_memory(way):
    def both(x, w):
        rows = x[IDS] * 2
        alias = rows.detach()
        alias += w
        return rows, alias

    def scenario(compile):
        x, w = torch.randn(3, 2, requires_grad=True), torch.randn(2, requires_grad=True)
        rows, alias = compile(both)(x, w)
        gradients = grad((rows.sin() + alias.cos()).sum(), (x, w))
        alias.detach().mul_(3)
        return rows, alias, gradients

    agrees(way, scenario)


@pytest.mark.parametrize("count", [0, 1])
def test_a_whole_graph_squeezes_one_row_and_has_no_maximum_of_none(count):
    whole = backend(fullgraph=True, options={"rest": "eager"})
    x, mask = torch.randn(3, 2), torch.arange(4) < count
    for way in (whole, WAYS["pure"]):
        agrees(way, lambda compile: compile(lambda x: x[IDS][mask].squeeze().sum(0))(x))
        with pytest.raises((IndexError, RuntimeError)) if count == 0 else nullcontext():
            assert way(lambda x: x[IDS][mask].max())(x) == x[2].max()


@pytest.mark.long
def test_beside_inductor_writes_errors_and_aliases_are_eagers():
    def layer(x, i, steps):
        steps += 1
        x.index_select(0, i)
        rows = torch.conv1d(x[IDS][:, None], x.new_ones(1, 1, 1))[:, 0].sin().cos()
        alias = rows.detach()
        alias += x[0]
        return rows, alias

    def scenario(compile):
        x, steps, compiled = torch.randn(3, 4, requires_grad=True), torch.zeros(()), compile(layer)
        rows, alias = compiled(x, IDS.clone(), steps)
        assert rows.data_ptr() == alias.data_ptr()
        with pytest.raises(IndexError):
            compiled(x, IDS + 1, steps)
        return rows, grad((rows.sin() + alias).sum(), x), steps

    agrees(backend(), scenario)


@pytest.mark.filterwarnings("ignore:idxc")
def test_a_reentrant_checkpoint_that_reads_only_a_shape_requires_a_gradient():
    def fn(a, x):
        return checkpoint(lambda a, x: a[T([1, 0])] * x.size(0), a, x, use_reentrant=True)

    given = torch.ones(2, 3), torch.ones(4, requires_grad=True)
    assert fn(*given).requires_grad and backend()(fn)(*given).requires_grad


@every_way
def test_a_hook_on_a_view_sees_the_gradient_of_a_view_of_it(way):
    def scenario(compile):
        def fn(x, i):
            view = x.view_as(x)
            return view, view.t(), x[i]

        seen, results = [], compile(fn)(torch.ones(2, 3, requires_grad=True), T([1, 1]))
        results[0].register_hook(seen.append)
        sum(result.sum() for result in results).backward()
        return seen

    agrees(way, scenario)
