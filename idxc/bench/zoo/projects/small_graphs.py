"""Minibatches of molecules, proteins and point clouds."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from idxc.bench.zoo.example import Example, Maker, mlp
from idxc.bench.zoo.projects.job import classify, clicks, job, pyg

ATOM_FIELDS, BOND_FIELDS = (119, 5, 12, 12, 10, 6, 6, 2, 2), (5, 6, 2)


def trees(count: int, low: int, high: int, extra: float = 0.1) -> tuple[Tensor, Tensor]:
    """Undirected, with `extra` more edges for each node. It also gives each node's graph."""
    sizes = torch.randint(low, high + 1, (count,))
    batch = torch.arange(count).repeat_interleave(sizes)
    node, first = torch.arange(len(batch)), (sizes.cumsum(0) - sizes)[batch]
    child = torch.cat([node, torch.randint(len(node), (int(extra * len(node)),))])
    parent = torch.maximum(child - torch.randint(1, 6, child.shape), first[child])
    return pyg().utils.to_undirected(torch.stack([child, parent])[:, child != parent]), batch


def categories(count: int, fields: tuple[int, ...]) -> Tensor:
    return torch.stack([(torch.rand(count) ** 3 * size).long() for size in fields], 1)


class FieldSum(nn.Module):
    """One small table for each column, summed: how OGB encodes atoms and bonds."""

    def __init__(self, fields: tuple[int, ...], width: int) -> None:
        super().__init__()
        self.tables = nn.ModuleList(nn.Embedding(size, width) for size in fields)

    def forward(self, ids: Tensor) -> Any:
        return sum(table(ids[:, k]) for k, table in enumerate(self.tables))


def normed_mlp(width: int) -> nn.Module:
    wide = nn.Linear(width, 2 * width), nn.BatchNorm1d(2 * width), nn.ReLU()
    return nn.Sequential(*wide, nn.Linear(2 * width, width), nn.BatchNorm1d(width))


class VirtualNodeGin(nn.Module):
    def __init__(self, width: int, layers: int) -> None:
        super().__init__()
        g = pyg().nn
        self.atoms, self.start = FieldSum(ATOM_FIELDS, width), nn.Embedding(1, width)
        self.bonds = nn.ModuleList(FieldSum(BOND_FIELDS, width) for _ in range(layers))
        self.convs = nn.ModuleList(
            g.GINEConv(normed_mlp(width), train_eps=True) for _ in range(layers)
        )
        self.hubs = nn.ModuleList(normed_mlp(width) for _ in range(layers - 1))
        self.drop, self.head = nn.Dropout(0.5), nn.Linear(width, 1)
        self.add, self.mean = g.global_add_pool, g.global_mean_pool

    def forward(self, atoms: Tensor, edges: Tensor, bonds: Tensor, batch: Tensor) -> Any:
        graphs = int(batch[-1].item()) + 1
        x, hub = self.atoms(atoms), self.start(batch.new_zeros(graphs))
        for k, (encode, conv) in enumerate(zip(self.bonds, self.convs, strict=True)):
            given = x + hub[batch]
            x = conv(given, edges, encode(bonds))
            if k < len(self.hubs):
                x, hub = x.relu(), self.drop(self.hubs[k](self.add(given, batch) + hub).relu())
            x = self.drop(x)
        return self.head(self.mean(x, batch))[:, 0]


def gin_virtual(full: bool) -> Example:
    """ogbg-molhiv's baseline. As there, the count of graphs is read back from `batch`."""

    def molecules() -> tuple[Tensor, ...]:
        edges, batch = trees(32, 10, 41)
        bonds = categories(edges.size(1), BOND_FIELDS)
        return categories(len(batch), ATOM_FIELDS), edges, bonds, batch

    model = VirtualNodeGin(*((300, 5) if full else (8, 2)))
    return job(model, molecules, loss=clicks, tolerance=5e-3)


class Zinc(nn.Module):
    def __init__(
        self, width: int, edge_width: int, make: Callable[[], nn.Module], layers: int, attends: bool
    ) -> None:
        super().__init__()
        self.atom, self.bond = nn.Embedding(28, width), nn.Embedding(4, edge_width)
        self.convs = nn.ModuleList(make() for _ in range(layers))
        self.norms = None if attends else nn.ModuleList(nn.BatchNorm1d(width) for _ in self.convs)
        self.head, self.pool = mlp(width, 32, 1), pyg().nn.global_add_pool

    def forward(self, atoms: Tensor, edges: Tensor, bonds: Tensor, batch: Tensor) -> Any:
        x, e = self.atom(atoms), self.bond(bonds)
        for k, conv in enumerate(self.convs):
            if self.norms is None:
                x = conv(x, edges, batch, edge_attr=e)
            else:
                x = self.norms[k](conv(x, edges, e)).relu()
        return self.head(self.pool(x, batch))


def zinc_batch() -> tuple[Tensor, ...]:
    edges, batch = trees(32, 9, 37)
    return torch.randint(28, batch.shape), edges, torch.randint(4, edges[0].shape), batch


def gps(full: bool) -> Example:
    """A graph transformer on ZINC: each layer pads the batch, attends, and unpads it."""

    def layer() -> Any:
        local = pyg().nn.GINEConv(mlp(64, 64, 64))
        return pyg().nn.GPSConv(64, local, heads=4, attn_kwargs={"dropout": 0.5})

    return job(Zinc(64, 64, layer, 6 if full else 1, True), zinc_batch)


def pna(full: bool) -> Example:
    """Four aggregators, three scalers and five towers, on ZINC."""
    degrees = zinc_batch()[1][1].bincount().bincount()
    kinds = ["mean", "min", "max", "std"], ["identity", "amplification", "attenuation"]
    layer = partial(pyg().nn.PNAConv, 75, 75, *kinds, degrees, edge_dim=50, towers=5)
    return job(Zinc(75, 50, layer, 4 if full else 1, False), zinc_batch)


class Coarsening(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        g = pyg().nn
        self.convs = nn.ModuleList(g.GraphConv(n, width) for n in (3, width, width))
        self.pools = nn.ModuleList(g.TopKPooling(width, ratio=0.8) for _ in self.convs)
        self.head = nn.Sequential(
            nn.Linear(2 * width, width), nn.ReLU(), nn.Dropout(0.5), nn.Linear(width, 2)
        )
        self.top, self.mean = g.global_max_pool, g.global_mean_pool

    def forward(self, x: Tensor, edges: Tensor, batch: Tensor) -> Any:
        summary: Any = 0
        for conv, pool in zip(self.convs, self.pools, strict=True):
            x, edges, _, batch, *_ = pool(conv(x, edges).relu(), edges, None, batch)
            summary = summary + torch.cat([self.top(x, batch), self.mean(x, batch)], 1)
        return self.head(summary)


def topk_pool(full: bool) -> Example:
    """Hierarchical pooling on PROTEINS: every size after the first layer depends on data."""

    def proteins() -> tuple[Tensor, ...]:
        edges, batch = trees(60 if full else 4, 10, 70, 1.5)
        return torch.randn(len(batch), 3), edges, batch

    return job(Coarsening(128 if full else 16), proteins, loss=classify)


class Dgcnn(nn.Module):
    """Each layer finds its own neighbours in feature space. Its edge layers have batch norms."""

    def __init__(self, k: int) -> None:
        super().__init__()
        g = pyg().nn
        self.k, self.wide = k, nn.Linear(192, 512)
        self.convs = nn.ModuleList(
            g.EdgeConv(g.MLP(widths, plain_last=False)) for widths in ([6, 64, 64], [128, 128])
        )
        self.head = g.MLP([512, 256, 40], dropout=0.5, norm=None)

    def forward(self, points: Tensor) -> Any:
        clouds, size, _ = points.shape
        x, found = points.flatten(0, 1), []
        target = torch.arange(clouds * size).repeat_interleave(self.k)
        for conv in self.convs:
            with torch.no_grad():
                rows = x.view(clouds, size, -1)
                near = torch.cdist(rows, rows).topk(self.k, largest=False).indices
                source = (near + size * torch.arange(clouds)[:, None, None]).flatten()
            found.append(x := conv(x, torch.stack([source, target])))
        return self.head(self.wide(torch.cat(found, 1)).view(clouds, size, -1).amax(1))


def dgcnn(full: bool) -> Example:
    points, neighbours = (256, 20) if full else (16, 4)
    return job(Dgcnn(neighbours), lambda: (torch.randn(4, points, 3),), loss=classify)


MODELS: dict[str, Maker] = {
    make.__name__: make for make in (gin_virtual, gps, pna, topk_pool, dgcnn)
}
