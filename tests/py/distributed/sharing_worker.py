"""One of two ranks, whose tables share their exchanges."""

import copy
import gc
import weakref
from collections import Counter
from contextlib import contextmanager
from unittest.mock import patch

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint

import idxc
from idxc.distributed import shard_rows
from idxc.distributed.pending import Pending

aten, HEIGHT = torch.ops.aten, 11


class Counting(TorchDispatchMode):
    """Collectives, and the ops for which the host would wait if the tensors were on a GPU."""

    def __init__(self):
        super().__init__()
        self.counts = Counter()

    @classmethod
    def ignore_compile_internals(cls):
        return True

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        waits = {torch.Tag.dynamic_output_shape, torch.Tag.data_dependent_output} & set(op.tags)
        if op is aten.index.Tensor:
            waits = any(index is not None and index.dtype == torch.bool for index in args[1])
        if op.namespace == "c10d":
            self.counts["collectives"] += 1
        elif waits and "output_size" not in kwargs:
            self.counts["waits"] += 1
        return op(*args, **kwargs)


@contextmanager
def counted():
    def tolist(tensor, real=torch.Tensor.tolist):
        mode.counts["waits"] += 1
        return real(tensor)

    with Counting() as mode, patch.object(torch.Tensor, "tolist", tolist):
        yield mode.counts


def in_a_list(tables, inputs):
    return torch.cat([table(*given) for table, given in zip(tables, inputs, strict=True)], 1)


def reshaped(tables, inputs):
    pooled = [table(*given).unsqueeze(1) for table, given in zip(tables, inputs, strict=True)]
    assert pooled[0].shape[1] == 1
    return torch.cat(pooled, 2).flatten(1)


def one_by_one(tables, inputs):
    first = tables[0](*inputs[0])
    second = tables[1](*inputs[1])
    return torch.cat([first, second, tables[2](*inputs[2])], 1)


def summed(tables, inputs):
    total = 0
    for table, (ids, *others) in zip(tables, inputs, strict=True):
        total = total + table(ids[:].int(), *others).tanh()[:, :2]
    return total


class Model(nn.Module):
    """Its bags differ in height, width, mode, padding and gradient."""

    def __init__(self, count, pool):
        super().__init__()
        self.pool, self.rank = pool, RANK
        self.tables = nn.ModuleList(
            nn.EmbeddingBag(
                HEIGHT + n,
                2 + n % 2,
                mode=("sum", "mean", "sum", "max")[n % 4],
                padding_idx=3 if n % 4 == 1 else None,
                sparse=n % 4 < 2,
            )
            for n in range(count)
        )

    def forward(self, inputs):
        return self.pool(self.tables, inputs).sin().sum()


def models(count, pool=in_a_list, **options):
    torch.manual_seed(0)
    alone = Model(count, pool)
    sharded = copy.deepcopy(alone)
    for table in sharded.tables:
        shard_rows(table, MESH, **options)
    return sharded, alone


def batch(count, rank, step):
    """The last rank has no bags in every third step."""
    generator = torch.Generator().manual_seed(10 * step + rank)
    bags = 0 if rank and step % 3 == 2 else 3 + rank
    inputs = []
    for n in range(count):
        ids = torch.randint(HEIGHT + n, [2 * bags], generator=generator)
        weights = [torch.rand(len(ids), generator=generator).requires_grad_()] * (n % 4 == 2)
        inputs.append((ids, torch.arange(bags) * 3 // 2, *weights))
    return inputs


def whole(gradient):
    if not gradient.is_sparse:
        return gradient.full_tensor()
    dist.all_reduce(dense := gradient.to_dense())
    return dense


def check_step(sharded, alone, step, run=None):
    """Gives what the sharded model's step took."""
    count = len(alone.tables)
    with counted() as counts:
        loss = (sharded if run is None else run)(own := batch(count, RANK, step))
        loss.backward()
    for rank in range(RANKS):
        alone.rank = rank
        wanted = alone(inputs := batch(count, rank, step))
        wanted.backward()
        if rank == RANK:
            torch.testing.assert_close(loss, wanted)
            for found, given in zip(own, inputs, strict=True):
                torch.testing.assert_close(found[-1].grad, given[-1].grad)
    for found, wanted in zip(sharded.parameters(), alone.parameters(), strict=True):
        assert (found.grad is None) == (wanted.grad is None)
        if wanted.grad is not None:
            assert found.grad.is_sparse == wanted.grad.is_sparse
            torch.testing.assert_close(whole(found.grad), wanted.grad.to_dense() / RANKS)
        found.grad = wanted.grad = None
    return counts["collectives"], counts["waits"]


def counts_do_not_follow_the_tables():
    for count, pool in ((1, in_a_list), (9, in_a_list), (3, reshaped)):
        pair = models(count, pool)
        counts = [check_step(*pair, step) for step in range(4)]
        assert counts == [(3 * count + 1, count + 1), *[(4, 2)] * 3], (count, counts)
    pair = models(3, share_exchanges=False)
    assert [check_step(*pair, step) for step in range(2)] == [(12, 6)] * 2


def compiled_models_share_too():
    for count, pool in ((5, in_a_list), (3, one_by_one), (3, summed)):
        torch.compiler.reset()
        sharded, alone = models(count, pool)
        compiled = torch.compile(sharded, backend="idxc", fullgraph=True, options={"strict": True})
        counts = [check_step(sharded, alone, step, compiled) for step in range(3)]
        assert counts[1:] == [(4, 2)] * 2, (pool, counts)
    for pool in (in_a_list, one_by_one):  # whose graphs break at each lookup
        torch.compiler.reset()
        sharded, alone = models(3, pool)
        compiled = torch.compile(sharded, backend="aot_eager")
        counts = [check_step(sharded, alone, step, compiled) for step in (0, 1, 3)]
        assert pool is one_by_one or counts[1:] == [(4, 2)] * 2, counts


def inference_shares_and_keeps_no_table():
    sharded, alone = models(4)
    for mode in (torch.no_grad, torch.inference_mode):
        for step in range(3):
            with mode(), counted() as counts:
                found = sharded(batch(4, RANK, step))
            torch.testing.assert_close(found, alone(batch(4, RANK, step)))
        assert counts == {"collectives": 3, "waits": 1}
    weight = weakref.ref(sharded.tables[0].weight)
    del sharded
    gc.collect()
    assert weight() is None


class Doubling(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: x * 2)
    backward = staticmethod(lambda ctx, gradient: gradient * 2)


def scripted(x: torch.Tensor):
    return x.cos()


def reading_memory(graph, _):
    """A backend whose code takes its input's address, as Inductor's does."""

    def run(*inputs):
        with torch._C.DisableTorchFunction():
            assert inputs[-1].data_ptr()
        return graph(*inputs)

    return run


def results_can_be_read_at_once_by_anything():
    """Each of these meets a pending result, and most of them bypass `__torch_function__`."""
    readers = [
        lambda x: x.add_(1),
        lambda x: x * sum(map(sum, x.tolist())),
        Doubling.apply,
        torch.jit.script(scripted),
        torch.vmap(torch.cos),
        lambda x: checkpoint(torch.cos, x, use_reentrant=False),
        lambda x: idxc.group_index_select([x], [torch.arange(len(x))])[0],
        idxc.compile(lambda x: x.cos()),
        torch.compile(lambda x: x.cos(), backend="idxc", fullgraph=True),
        torch.compile(lambda x: x.tan(), backend="aot_eager", fullgraph=True),
        torch.compile(lambda x: x.sinh(), backend=reading_memory, fullgraph=True),
    ]
    for read in readers:
        kinds = []

        def pool(tables, inputs, read=read, kinds=kinds):
            kinds.append(type(first := tables[0](*inputs[0])))
            return torch.cat([read(first), tables[1](*inputs[1])], 1)

        pair = models(2, pool)
        for step in (0, 1, 3):
            check_step(*pair, step)
        with torch.no_grad():
            torch.testing.assert_close(*(model(batch(2, RANK, 0)) for model in pair))
        assert kinds.count(Pending) == 3


def lookups_can_be_checkpointed():
    def pool(tables, inputs):
        return checkpoint(lambda: in_a_list(tables, inputs).cos(), use_reentrant=False)

    pair = models(3, pool)
    for run in (None, torch.compile(pair[0], backend="idxc")):
        for step in (0, 1):
            check_step(*pair, step, run)


def ranks_may_use_different_results():
    """Only the first reads one early and uses the second, and none uses the third."""

    class Uneven(Model):
        def forward(self, inputs):
            pooled, rank = [], self.rank
            for table, (ids, *others) in zip(self.tables, inputs, strict=True):
                pooled.append(table(given := ids.clone(), *others))
                if table.weight.shape[0] == HEIGHT + 1 and rank == 0:
                    repr(pooled[0])
                if self is pair[0]:  # whose lookups have their own copies
                    given.zero_()
            return pooled[0].sin().sum() + pooled[3].sum() + (0 if rank else pooled[1].sum())

    pair = models(4)
    for model in pair:
        model.__class__ = Uneven
    assert [check_step(*pair, step)[0] for step in (0, 1, 3)] == [13, 7, 7]
    # A rank that reads nothing, as with an empty batch, has still done its part.
    with torch.no_grad():
        pooled = [t(*given) for t, given in zip(pair[0].tables, batch(4, RANK, 0), strict=True)]
    assert RANK or pooled[0].any()
    dist.barrier()


def every_rank_raises_and_goes_on():
    sharded, alone = models(4)
    check_step(sharded, alone, 0)
    faults = [
        (lambda ids, at: (ids.fill_(99), at), IndexError, "on rank 1: index 99 .* size 12", None),
        (lambda ids, at: (ids, at.flip(0)), ValueError, "input on rank 1", "offsets must"),
        (lambda ids, at: (ids, at * 9), ValueError, "input on rank 1", "at most 8"),
        (lambda ids, at: (ids.float(), at), ValueError, "input on rank 1", "int32 or int64"),
    ]
    for spoil, kind, message, own in faults:
        inputs = batch(4, RANK, 0)
        inputs[1] = spoil(*inputs[1]) if RANK == 1 else inputs[1]
        with pytest.raises(kind, match=own if own and RANK == 1 else message):
            sharded(inputs)
        assert check_step(sharded, alone, 1) == (4, 2)
    stale = sharded.tables[0](*batch(1, RANK, 0)[0])
    sharded.load_state_dict(sharded.state_dict())
    with pytest.raises(idxc.UnsupportedError, match="changed between a lookup and the first use"):
        stale.sum()


def a_graph_can_be_kept_and_gives_the_same_bits():
    sharded, _ = models(3)
    found = []
    for _ in range(2):  # apart, and then shared
        loss = sharded(inputs := batch(3, RANK, 0))
        torch.autograd.grad(loss, inputs[2][2], retain_graph=True)
        loss.backward()
        found.append([loss, *(whole(weight.grad) for weight in sharded.parameters())])
        sharded.zero_grad()
    assert all(map(torch.equal, *found))


def an_overflow_on_one_rank_stops_the_step_on_all():
    torch.manual_seed(0)
    table = shard_rows(nn.Embedding(HEIGHT, 2, padding_idx=2, sparse=True).float(), MESH)
    optimiser, scaler = idxc.optim.SGD(table.parameters(), 0.5), torch.amp.GradScaler("cpu", 4.0)
    for bad, is_skipped, scale in ((0, True, 2), (2, False, 2), (9, True, 1), (None, False, 1)):
        before, ids = table.weight.full_tensor(), torch.arange(HEIGHT)
        factors = torch.where(ids == bad, torch.inf, 1) if bad is not None and not RANK else 1
        scaler.scale((table(ids).sum(1) * factors).sum()).backward()
        scaler.step(optimiser)
        scaler.update()
        optimiser.zero_grad()
        moved = 0 if is_skipped else 0.5 * (ids != 2)[:, None]
        assert scaler.get_scale() == scale
        assert torch.equal(table.weight.full_tensor(), (before - moved).float())
    # With no scaler, only the row that overflowed is lost.
    (table(ids).sum(1) * torch.where(ids == 0, torch.inf, 1)).sum().backward()
    optimiser.step()
    assert torch.equal(table.weight.full_tensor().isfinite().all(1), ids != 0)


def dtypes_and_kinds_mix():
    torch.manual_seed(0)
    alone = nn.ModuleList(
        [
            nn.Embedding(HEIGHT, 3, padding_idx=1, sparse=True, dtype=torch.bfloat16),
            nn.Embedding(1, 1).requires_grad_(False),
            nn.EmbeddingBag(HEIGHT, 5, max_norm=1.0, include_last_offset=True, dtype=torch.float32),
        ]
    )
    sharded = [shard_rows(table, MESH) for table in copy.deepcopy(alone)]
    ids = torch.tensor([1, 9, 4], dtype=torch.int32)
    inputs = [(ids[None],), (ids[0] * 0,), (ids, ids.new_tensor([0, 1, 3]))]
    for _ in range(2):
        results = []
        for tables in (alone, sharded):
            with counted() as counts:
                results.append([t(*given) for t, given in zip(tables, inputs, strict=True)])
                sum(result.square().sum() for result in results[-1]).backward()
        torch.testing.assert_close(*results)
        assert [result.requires_grad for result in results[1]] == [True, False, True]
    assert counts["collectives"] == 4 and sharded[1].weight.grad is None
    for n in (0, 2):
        torch.testing.assert_close(whole(sharded[n].weight.grad), alone[n].weight.grad.to_dense())


def ties_are_kept_or_refused():
    torch.manual_seed(0)
    alone = nn.ModuleList([nn.Embedding(HEIGHT, 2, sparse=True), nn.EmbeddingBag(HEIGHT, 2)])
    alone[1].weight, alone[1].sparse = alone[0].weight, True
    sharded, ids = copy.deepcopy(alone), torch.tensor([[1, 9], [9, 4]])
    shard_rows(sharded[0], MESH)
    assert sharded[1].weight is sharded[0].weight is shard_rows(sharded[1], MESH).weight
    for words, bags in (sharded, sharded, alone, alone):
        rows, means = words(ids), bags(ids)
        (rows * means).sum().backward()
    torch.testing.assert_close(whole(sharded[0].weight.grad), alone[0].weight.grad.to_dense())

    table, head = nn.Embedding(HEIGHT, 2), nn.Linear(2, HEIGHT)
    optimiser = torch.optim.SGD(table.parameters())
    with pytest.raises(ValueError, match=r"optimiser \(SGD\) already holds"):
        shard_rows(table, MESH)
    del optimiser
    head.weight = table.weight
    with pytest.raises(idxc.UnsupportedError, match=r"tied to Linear\.weight"):
        shard_rows(table, MESH)
    assert type(table) is nn.Embedding and head.weight is table.weight


def half_tables_have_momentum():
    torch.manual_seed(0)
    alone = nn.Embedding(HEIGHT, 4, sparse=True, dtype=torch.bfloat16)
    tables, start = (alone, shard_rows(copy.deepcopy(alone), MESH)), alone.weight.detach().clone()
    for table in tables:
        optimiser = idxc.optim.SGD(table.parameters(), 0.01, momentum=0.5)
        for ids in ([1, 9], [9, 2, 2], []):
            table(torch.tensor(ids, dtype=torch.int64)).sum().backward()
            optimiser.step()
            optimiser.zero_grad()
    assert torch.equal(tables[1].weight.full_tensor(), alone.weight)
    assert not torch.equal(alone.weight, start)


CHECKS = [
    counts_do_not_follow_the_tables,
    compiled_models_share_too,
    inference_shares_and_keeps_no_table,
    results_can_be_read_at_once_by_anything,
    lookups_can_be_checkpointed,
    ranks_may_use_different_results,
    every_rank_raises_and_goes_on,
    a_graph_can_be_kept_and_gives_the_same_bits,
    an_overflow_on_one_rank_stops_the_step_on_all,
    dtypes_and_kinds_mix,
    ties_are_kept_or_refused,
    half_tables_have_momentum,
]

if __name__ == "__main__":
    torch.set_default_dtype(torch.float64)
    dist.init_process_group("gloo")
    RANK, RANKS = dist.get_rank(), dist.get_world_size()
    MESH = init_device_mesh("cpu", (RANKS,))
    for check in CHECKS:
        check()
    dist.destroy_process_group()
