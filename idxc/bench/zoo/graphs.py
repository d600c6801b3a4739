"""Graph networks, nearly all from torch-geometric."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from idxc.bench.zoo.example import FRESH_BATCHES, Example, Maker, library, mlp
from idxc.bench.zoo.indices import zipf

PUBMED, CORA = (19_717, 88_648), (2708, 10_556)  # nodes and edges
RELATIONS, EDGE_FEATURES = 8, 8
# Takes torch_geometric.nn, the feature width and the number of heads.
Layer = Callable[[Any, int, int], nn.Module]


def citation_like_edges(nodes: int, edges: int) -> Tensor:
    """Undirected, with a few hubs and many leaves."""
    ends = torch.stack([zipf(nodes, edges // 2, 0.45), torch.randint(nodes, (edges // 2,))])
    return torch.cat([ends, ends.flip(0)], dim=1)


class GraphNetwork(nn.Module):
    def __init__(self, make_layer: Callable[[], nn.Module], depth: int) -> None:
        super().__init__()
        self.layers = nn.ModuleList(make_layer() for _ in range(depth))

    def forward(self, x: Tensor, *graph: Tensor) -> Tensor:
        for number, layer in enumerate(self.layers):
            x = layer(x.relu() if number else x, *graph)
        return x


class MeshBlock(nn.Module):
    """The processor block of learned simulators: an MLP on each edge, then one on each node."""

    def __init__(self, width: int) -> None:
        super().__init__()
        smooth = partial(mlp, activation=nn.SiLU)
        self.on_edges = nn.Sequential(smooth(3 * width, width, width), nn.LayerNorm(width))
        self.on_nodes = nn.Sequential(smooth(2 * width, width, width), nn.LayerNorm(width))

    def forward(self, x: Tensor, edges: Tensor, features: Tensor) -> Any:
        source, target = edges
        messages = features + self.on_edges(torch.cat([x[source], x[target], features], 1))
        received = torch.zeros_like(x).index_add(0, target, messages)
        return x + self.on_nodes(torch.cat([x, received], 1))


def _graph_size(full: bool, step: int, size: tuple[int, int] = PUBMED) -> tuple[int, int]:
    nodes, edges = size if full else (19, 74)
    return nodes + 4 * step, edges + 18 * step


def graph_network(
    layer: Layer,
    full: bool,
    on_edges: Callable[[int, int], Tensor] | None = None,
    size: tuple[int, int] = PUBMED,
    is_csr: bool = False,
) -> Example:
    """`on_edges` makes the layer's third argument, from the count of edges and the width."""
    pyg = library("torch_geometric")
    width, heads, depth = (64, 8, 2) if full else (6, 2, 1)

    def inputs(step: int) -> tuple[Tensor, ...]:
        nodes, count = _graph_size(full, step, size)
        edges = citation_like_edges(nodes, count)
        graph = pyg.utils.to_torch_csr_tensor(edges, size=nodes) if is_csr else edges
        return torch.randn(nodes, width), graph, *([on_edges(count, width)] if on_edges else [])

    return Example(GraphNetwork(partial(layer, pyg.nn, width, heads), depth), inputs)


def relations(count: int, width: int) -> Tensor:
    return torch.randint(RELATIONS, (count,))


def _features(count: int, width: int) -> Tensor:
    return torch.randn(count, EDGE_FEATURES)


class Classifier(nn.Module):
    """Pools with no size given, as PyG's examples do."""

    def __init__(self, width: int, depth: int) -> None:
        super().__init__()
        pyg = library("torch_geometric.nn")
        self.atoms, self.head = nn.Embedding(28, width), mlp(width, width, 1)
        self.body = GraphNetwork(lambda: pyg.GCNConv(width, width), depth)
        self.pool = pyg.global_mean_pool

    def forward(self, atoms: Tensor, bonds: Tensor, molecule: Tensor) -> Any:
        return self.head(self.pool(self.body(self.atoms(atoms), bonds), molecule))


def molecules(full: bool) -> Example:
    """Minibatches of trees of 9 to 37 atoms, so that every size changes on each step."""

    def inputs(step: int) -> tuple[Tensor, ...]:
        sizes = torch.randint(9, 38, ((128 if full else 2) + step,))
        molecule = torch.repeat_interleave(sizes)
        atom, first = torch.arange(len(molecule)), (sizes.cumsum(0) - sizes)[molecule]
        parent = torch.maximum(atom - torch.randint_like(atom, 1, 4), first)
        bonds = torch.stack([atom, parent])[:, atom != first]
        return torch.randint_like(atom, 28), torch.cat([bonds, bonds.flip(0)], 1), molecule

    return Example(Classifier(*((64, 3) if full else (6, 1))), inputs, FRESH_BATCHES)


class _GivenEdges(nn.Module):
    """Stands in for SchNet's radius search, which needs a compiled extension."""

    edges: Tensor

    def forward(self, positions: Tensor, batch: Tensor) -> tuple[Tensor, Tensor]:
        source, target = self.edges
        return self.edges, (positions[source] - positions[target]).norm(dim=-1)


class Energies(nn.Module):
    def __init__(self, width: int, depth: int) -> None:
        super().__init__()
        self.neighbours = _GivenEdges()
        self.network = library("torch_geometric.nn").SchNet(
            width, width, depth, num_gaussians=width // 2, interaction_graph=self.neighbours
        )

    def forward(self, atoms: Tensor, positions: Tensor, edges: Tensor, batch: Tensor) -> Any:
        self.neighbours.edges = edges
        return self.network(atoms, positions, batch)


def schnet(full: bool) -> Example:
    def inputs(step: int) -> tuple[Tensor, ...]:
        nodes, edges = _graph_size(full, step)
        source = torch.randint(nodes, (edges,))
        target = (source + torch.randint(1, 8, (edges,))) % nodes
        batch = torch.arange(nodes) // (20 if full else 5)
        return (
            torch.randint(1, 10, (nodes,)),
            torch.randn(nodes, 3),
            torch.stack([source, target]),
            batch,
        )

    return Example(Energies(*((64, 2) if full else (6, 1))), inputs)


def _of(layer: Layer, **options: Any) -> Maker:
    return partial(graph_network, layer, **options)


MODELS: dict[str, Maker] = {
    "gcn": _of(lambda pyg, d, _: pyg.GCNConv(d, d)),
    "sage": _of(lambda pyg, d, _: pyg.SAGEConv(d, d)),
    "sage_csr": _of(lambda pyg, d, _: pyg.SAGEConv(d, d), is_csr=True),
    "gin": _of(lambda pyg, d, _: pyg.GINConv(mlp(d, d, d))),
    "gat": _of(lambda pyg, d, heads: pyg.GATConv(d, d // heads, heads)),
    "gatv2_edges": _of(
        lambda pyg, d, heads: pyg.GATv2Conv(d, d // heads, heads, edge_dim=EDGE_FEATURES),
        on_edges=_features,
    ),
    "transformer_conv": _of(lambda pyg, d, heads: pyg.TransformerConv(d, d // heads, heads)),
    "edge_conv": _of(lambda pyg, d, _: pyg.EdgeConv(mlp(2 * d, d, d))),
    "cg_conv": _of(lambda pyg, d, _: pyg.CGConv(d, EDGE_FEATURES), on_edges=_features),
    "nn_conv": _of(
        lambda pyg, d, _: pyg.NNConv(d, d, mlp(EDGE_FEATURES, d, d * d)),
        on_edges=_features,
        size=CORA,
    ),
    "mesh": _of(lambda _, d, heads: MeshBlock(d), on_edges=torch.randn),
    "rgcn": _of(lambda pyg, d, _: pyg.RGCNConv(d, d, RELATIONS), on_edges=relations),
    "molecules": molecules,
    "schnet": schnet,
}
