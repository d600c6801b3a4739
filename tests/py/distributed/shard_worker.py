"""One rank. Its arguments are a folder, and whether to `save` a checkpoint there or `load` it."""

import copy
import sys

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as checkpoint
from torch import nn
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Shard
from torch.nn.parallel import DistributedDataParallel

import idxc
from idxc.bench.harness import peak_bytes
from idxc.distributed import shard_rows

HEIGHT = 23
OPTIMISERS = {
    "words": ("SparseAdam", {}),
    "bags": ("Adagrad", {}),
    "means": ("RowwiseAdagrad", {}),
    "tiny": ("SGD", {"momentum": 0.5}),
    "dense": ("SGD", {}),
}


class Scaled(nn.Embedding):
    def forward(self, ids):
        return 2 * super().forward(ids)


class Network(nn.Module):
    def __init__(self):
        super().__init__()
        self.words = nn.Embedding(HEIGHT, 4, padding_idx=20, sparse=True)
        self.bags = nn.EmbeddingBag(HEIGHT, 4, mode="sum", max_norm=2.0, sparse=True)
        self.means = nn.EmbeddingBag(HEIGHT, 4, padding_idx=1, sparse=True)
        self.tiny = nn.Embedding(2, 4, sparse=True)  # of which a third rank has nothing
        self.dense = Scaled(HEIGHT, 4)
        self.head = nn.Linear(4, 1)

    def forward(self, ids, weights):
        x = self.bags(ids.flatten(), 3 * torch.arange(len(ids)), weights.flatten()) + self.means(
            ids
        )
        x = x + (self.words(ids) * self.tiny(ids % 2) + self.dense(ids)).sum(1)
        return self.head(x.tanh()).square().sum()


def batch(rank, step):
    """Of unequal sizes, and empty for one rank in each step."""
    generator = torch.Generator().manual_seed(10 * step + rank)
    shape = 3 * ((rank + step) % dist.get_world_size()), 3
    return torch.randint(HEIGHT, shape, generator=generator), torch.rand(shape, generator=generator)


def make(mesh=None):
    torch.manual_seed(0)
    model = Network()
    with torch.no_grad():
        model.words.weight[20] = 0.5
    for name in OPTIMISERS if mesh else ():
        assert shard_rows(getattr(model, name), mesh).weight.placements == (Shard(0),)
    optimisers = [torch.optim.SGD(model.head.parameters(), 0.01, momentum=0.1)]
    for name, (kind, options) in OPTIMISERS.items():
        library = idxc.optim if mesh or kind == "RowwiseAdagrad" else torch.optim
        optimisers.append(getattr(library, kind)([getattr(model, name).weight], 0.02, **options))
    if mesh:
        model.head = DistributedDataParallel(model.head)
    return model, optimisers


def train(sharded, alone, steps):
    size = dist.get_world_size()
    for step in steps:
        joined = map(torch.cat, zip(*(batch(rank, step) for rank in range(size)), strict=True))
        sharded[0](*batch(dist.get_rank(), step)).backward()
        (alone[0](*joined) / size).backward()
        for optimiser in (*sharded[1], *alone[1]) if step % 3 else ():  # so some accumulate
            optimiser.step()
            optimiser.zero_grad()
    for found, wanted in zip(sharded[0].parameters(), alone[0].parameters(), strict=True):
        torch.testing.assert_close(getattr(found, "full_tensor", found.detach)(), wanted.detach())


def check_bad_input(model):
    is_last, ids = dist.get_rank() == dist.get_world_size() - 1, torch.arange(HEIGHT)
    before = copy.deepcopy(model.bags.weight.to_local().detach())
    for bad in (-1, HEIGHT):
        with pytest.raises(IndexError, match=f"on rank .: index {bad} is out of range"):
            model.bags(torch.tensor([[3, bad]]) if is_last else ids[None])
    with pytest.raises(ValueError, match="offsets must" if is_last else "input on rank . is wrong"):
        model.bags(ids, torch.tensor([0, 99 if is_last else 2]))
    assert torch.equal(model.bags.weight.to_local(), before)


def drawn_on_meta(mesh):
    torch.manual_seed(dist.get_rank())
    table = nn.Embedding(100_000, 4, padding_idx=70_000, sparse=True, device="meta")
    assert peak_bytes(lambda: shard_rows(table, mesh)) < 0.7 * 100_000 * 4 * 8
    whole = table.weight.full_tensor().detach()
    assert len(whole.unique(dim=0)) == len(whole) and not whole[70_000].any()
    assert abs(whole.std() - 1) < 0.01
    compiled = torch.compile(lambda ids: table(ids).sin(), backend="idxc")
    torch.testing.assert_close(compiled(ids := torch.randint(100_000, (2, 3))), whole[ids].sin())
    return whole


def check_half_table(mesh):
    """Rounding goes by the place in the whole table, and its state is f32 from the start."""
    torch.manual_seed(0)
    whole = nn.Embedding(HEIGHT, 4, sparse=True, dtype=torch.bfloat16)
    tables, ids = (whole, shard_rows(copy.deepcopy(whole), mesh)), torch.arange(HEIGHT)
    for table in tables:
        optimiser = idxc.optim.Adagrad(table.parameters(), lr=1e-3)
        state = get_state_dict(table, optimiser)[1]["state"]["weight"]
        assert state["sum"].dtype == torch.float32 and "seed" in state
        table(ids).sum().backward()
        optimiser.step()
    assert torch.equal(tables[1].weight.full_tensor(), whole.weight)


def check_clipping_and_adamw(mesh):
    """One optimiser and one norm, for sparse tables, a dense one and a replicated layer."""
    (sharded, _), (alone, _), size = make(mesh), make(), dist.get_world_size()
    optimisers = [idxc.optim.AdamW(model.parameters(), 0.02) for model in (sharded, alone)]
    for step in range(2):
        joined = map(torch.cat, zip(*(batch(rank, step) for rank in range(size)), strict=True))
        sharded(*batch(dist.get_rank(), step)).backward()
        (alone(*joined) / size).backward()
        wanted = torch.cat([p.grad.to_dense().flatten() for p in alone.parameters()]).norm()
        for model, optimiser in zip((sharded, alone), optimisers, strict=True):
            torch.testing.assert_close(idxc.optim.clip_grad_norm_(model.parameters(), 0.1), wanted)
            optimiser.step()
            optimiser.zero_grad()
    train((sharded, []), (alone, []), [])


def main(folder, action):
    torch.set_default_dtype(torch.float64)
    dist.init_process_group("gloo")
    mesh = init_device_mesh("cpu", (dist.get_world_size(),))
    sharded, alone, drawn = make(mesh), make(), drawn_on_meta(mesh)

    def state():
        return dict(zip(("model", "optimisers"), get_state_dict(*sharded), strict=True))

    check_half_table(mesh)
    check_clipping_and_adamw(mesh)
    if action == "save":
        check_bad_input(sharded[0])
        train(sharded, alone, range(6))
        checkpoint.save(state(), checkpoint_id=f"{folder}/sharded")
        if dist.get_rank() == 0:
            torch.save((drawn, [x.state_dict() for x in (alone[0], *alone[1])]), f"{folder}/alone")
    else:
        checkpoint.load(loaded := state(), checkpoint_id=f"{folder}/sharded")
        set_state_dict(
            *sharded, model_state_dict=loaded["model"], optim_state_dict=loaded["optimisers"]
        )
        drawn_before, states = torch.load(f"{folder}/alone")
        assert torch.equal(drawn, drawn_before)
        for each, saved in zip((alone[0], *alone[1]), states, strict=True):
            each.load_state_dict(saved)
        train(sharded, alone, range(6, 12))
    dist.destroy_process_group()


if __name__ == "__main__":
    main(*sys.argv[1:])
