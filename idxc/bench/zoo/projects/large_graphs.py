"""Sampled neighbourhoods of large graphs, graphs with types, and whole citation graphs."""

from __future__ import annotations

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from idxc.bench.zoo.example import Example, Maker
from idxc.bench.zoo.graphs import CORA, citation_like_edges
from idxc.bench.zoo.projects.job import between, classify, job, pyg, skewed

KINDS = {"paper": 2500, "author": 2000, "field": 600, "institution": 60}
RELATIONS = {
    ("paper", "cites", "paper"): 4000,
    ("author", "writes", "paper"): 3000,
    ("paper", "written_by", "author"): 2500,
    ("paper", "about", "field"): 2000,
    ("field", "covers", "paper"): 3000,
    ("author", "at", "institution"): 400,
    ("institution", "employs", "author"): 500,
}
METADATA = list(KINDS), list(RELATIONS)


def sampled(seeds: int, fanouts: tuple[int, ...], nodes: int = 200_000) -> tuple[Any, ...]:
    """Features, edges, and each hop's new nodes and edges, in NeighborLoader's order."""
    local = torch.full((nodes,), -1)
    local[torch.randperm(nodes)[:seeds]] = torch.arange(seeds)
    counts, edges = [seeds], []
    for fanout in fanouts:
        known = sum(counts)
        frontier = torch.arange(known - counts[-1], known)
        degrees = torch.randint(1, 3 * fanout, frontier.shape).clamp(max=fanout)
        target = frontier.repeat_interleave(degrees)
        source = skewed(nodes, len(target))
        new = source[local[source] < 0].unique()
        local[new] = known + torch.arange(len(new))
        counts.append(len(new))
        edges.append(torch.stack([local[source], target]))
    features = torch.randn(sum(counts), 100)
    return features, torch.cat(edges, 1), counts, [hop.size(1) for hop in edges]


class Seeds(nn.Module):
    def __init__(self, body: nn.Module) -> None:
        super().__init__()
        self.body = body

    def forward(self, x: Tensor, edges: Tensor, nodes: list[int], counts: list[int]) -> Any:
        out = self.body(x, edges, num_sampled_nodes_per_hop=nodes, num_sampled_edges_per_hop=counts)
        return out[: nodes[0]]


def sage_sampled(full: bool) -> Example:
    """ogbn-products' baseline: three layers of 256, trimmed to the hops that each one needs."""
    body = pyg().nn.GraphSAGE(100, 256 if full else 16, 3, 47, dropout=0.5)
    return job(Seeds(body), lambda: sampled(64 if full else 4, (10, 5, 5)), loss=classify)


def typed_batch() -> tuple[Any, ...]:
    """ogbn-mag's schema. Each count of nodes or edges changes by itself."""
    sizes = {kind: between(n * 4 // 5, n * 6 // 5) for kind, n in KINDS.items()}
    edges = {}
    for (source, name, target), usual in RELATIONS.items():
        count = between(usual * 4 // 5, usual * 6 // 5)
        targets = torch.randint(sizes[target] // 3, (count,)).sort().values
        edges[source, name, target] = torch.stack([torch.randint(sizes[source], (count,)), targets])
    return {kind: torch.randn(n, 128) for kind, n in sizes.items()}, edges


def hetero_sage(full: bool) -> Example:
    """A homogeneous model, made heterogeneous by `to_hetero`."""
    g, width = pyg().nn, 64 if full else 8
    model = g.to_hetero(g.GraphSAGE(128, width, 2, width), METADATA)
    return job(model, typed_batch, loss=lambda outputs: classify(outputs["paper"][:128]))


class Hgt(nn.Module):
    def __init__(self, width: int, layers: int) -> None:
        super().__init__()
        self.inputs = nn.ModuleDict({kind: nn.Linear(128, width) for kind in KINDS})
        self.convs = nn.ModuleList(
            pyg().nn.HGTConv(width, width, METADATA, heads=2) for _ in range(layers)
        )
        self.head = nn.Linear(width, 349)

    def forward(self, xs: dict[str, Tensor], edges: dict[Any, Tensor]) -> Any:
        xs = {kind: self.inputs[kind](x).relu() for kind, x in xs.items()}
        for conv in self.convs:
            xs = {kind: x.relu() for kind, x in conv(xs, edges).items()}
        return self.head(xs["paper"][:128])


def hgt(full: bool) -> Example:
    return job(Hgt(*((64, 2) if full else (8, 1))), typed_batch, loss=classify)


class TutorialGat(nn.Module):
    """The network of the GAT paper, as PyG's example spells it."""

    def __init__(self, words: int) -> None:
        super().__init__()
        self.first = pyg().nn.GATConv(words, 8, 8, dropout=0.6)
        self.second = pyg().nn.GATConv(64, 7, dropout=0.6)

    def forward(self, x: Tensor, edges: Tensor) -> Any:
        x = F.elu(self.first(F.dropout(x, 0.6, self.training), edges))
        return self.second(F.dropout(x, 0.6, self.training), edges)


def cora_gat(full: bool) -> Example:
    nodes, edges, words = (*CORA, 1433) if full else (30, 100, 200)
    graph = (torch.rand(nodes, words) < 0.013).float(), citation_like_edges(nodes, edges)
    return job(TutorialGat(words), lambda: graph, loss=classify, batches=1)


class Entities(nn.Module):
    def __init__(self, nodes: int, relations: int) -> None:
        super().__init__()
        self.x = nn.Parameter(torch.randn(nodes, 32))
        self.first = pyg().nn.RGCNConv(32, 32, relations, num_bases=30)
        self.second = pyg().nn.RGCNConv(32, 4, relations, num_bases=30)

    def forward(self, edges: Tensor, kinds: Tensor) -> Any:
        return self.second(self.first(self.x, edges, kinds).relu(), edges, kinds)


def rgcn_90(full: bool) -> Example:
    """Entity classification with as many relations as AIFB has."""
    nodes, edges, relations = (4000, 30_000, 90) if full else (100, 120, 6)
    graph = torch.randint(nodes, (2, edges)), skewed(relations, edges)
    return job(Entities(nodes, relations), lambda: graph, loss=classify, batches=1)


MODELS: dict[str, Maker] = {
    make.__name__: make for make in (sage_sampled, hetero_sage, hgt, cora_gat, rgcn_90)
}
