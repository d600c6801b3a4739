"""Real models with random weights, for the model benchmark and the tests.

Graph layers come from torch-geometric and language models from transformers, unmodified.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from importlib import import_module
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor, nn

from idxc.errors import ToolchainError

PUBMED_NODES, PUBMED_EDGES = 19_717, 88_648
RELATIONS = 4


@dataclass(frozen=True)
class Example:
    model: nn.Module
    # Makes the arguments of a call. Their sizes grow with the step that it is given, from 0.
    inputs: Callable[[int], tuple[Any, ...]]


def _library(name: str) -> Any:
    try:
        return import_module(name)
    except ImportError:
        package = name.partition(".")[0].replace("_", "-")
        raise ToolchainError(f"this model needs {package}: pip install {package}") from None


def skewed_ids(rows: int, count: int, exponent: float) -> Tensor:
    weights = torch.arange(1, rows + 1, dtype=torch.float64) ** -exponent
    return torch.randperm(rows)[torch.multinomial(weights, count, replacement=True)]


def citation_like_edges(nodes: int, edges: int) -> Tensor:
    """Undirected, with a few hubs and many leaves."""
    ends = torch.stack([skewed_ids(nodes, edges // 2, 0.45), torch.randint(nodes, (edges // 2,))])
    return torch.cat([ends, ends.flip(0)], dim=1)


class GraphNetwork(nn.Module):
    def __init__(self, make_layer: Callable[[], nn.Module], depth: int) -> None:
        super().__init__()
        self.layers = nn.ModuleList(make_layer() for _ in range(depth))

    def forward(self, x: Tensor, *graph: Tensor) -> Tensor:
        for number, layer in enumerate(self.layers):
            x = layer(x.relu() if number else x, *graph)
        return x


def _mlp(*widths: int) -> nn.Module:
    layers = [m for a, b in pairwise(widths) for m in (nn.Linear(a, b), nn.ReLU())]
    return nn.Sequential(*layers[:-1])


# Each takes torch_geometric.nn, the feature width and the number of heads.
GRAPH_LAYERS: dict[str, Callable[[Any, int, int], nn.Module]] = {
    "gcn": lambda pyg, d, _: pyg.GCNConv(d, d),
    "sage": lambda pyg, d, _: pyg.SAGEConv(d, d),
    "gin": lambda pyg, d, _: pyg.GINConv(_mlp(d, d, d)),
    "gat": lambda pyg, d, heads: pyg.GATConv(d, d // heads, heads=heads),
    "transformer_conv": lambda pyg, d, heads: pyg.TransformerConv(d, d // heads, heads=heads),
    "edge_conv": lambda pyg, d, _: pyg.EdgeConv(_mlp(2 * d, d)),
    "rgcn": lambda pyg, d, _: pyg.RGCNConv(d, d, RELATIONS),
}


def _graph_size(full: bool, step: int) -> tuple[int, int]:
    nodes, edges = (PUBMED_NODES, PUBMED_EDGES) if full else (19, 74)
    return nodes + 4 * step, edges + 18 * step


def graph_network(layer: Callable[[Any, int, int], nn.Module], full: bool) -> Example:
    pyg = _library("torch_geometric.nn")
    width, heads, depth = (64, 8, 2) if full else (6, 2, 1)
    model = GraphNetwork(partial(layer, pyg, width, heads), depth)
    is_relational = hasattr(model.layers[0], "num_relations")

    def inputs(step: int) -> tuple[Tensor, ...]:
        nodes, edges = _graph_size(full, step)
        kinds = (torch.randint(RELATIONS, (edges,)),) if is_relational else ()
        return torch.randn(nodes, width), citation_like_edges(nodes, edges), *kinds

    return Example(model, inputs)


class _GivenEdges(nn.Module):
    """Stands in for SchNet's radius search, which needs a compiled extension."""

    edges: Tensor

    def forward(self, positions: Tensor, batch: Tensor) -> tuple[Tensor, Tensor]:
        source, target = self.edges
        return self.edges, (positions[source] - positions[target]).norm(dim=-1)


class Molecules(nn.Module):
    def __init__(self, width: int, depth: int) -> None:
        super().__init__()
        self.neighbours = _GivenEdges()
        self.network = _library("torch_geometric.nn").SchNet(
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

    return Example(Molecules(*((64, 2) if full else (6, 1))), inputs)


class Recommender(nn.Module):
    """A DLRM: bags of embeddings and dense features, and the dot products of every pair."""

    def __init__(self, tables: int, rows: int, width: int) -> None:
        super().__init__()
        self.bags = nn.ModuleList(nn.EmbeddingBag(rows, width, mode="sum") for _ in range(tables))
        self.bottom = _mlp(13, 2 * width, width)
        self.top = _mlp(width + tables * (tables + 1) // 2, 4 * width, 1)
        self.pairs = nn.Buffer(torch.tril_indices(tables + 1, tables + 1, -1))

    def forward(self, dense: Tensor, ids: Tensor, offsets: Tensor) -> Any:
        x = self.bottom(dense)
        bags = [bag(ids[number], offsets[number]) for number, bag in enumerate(self.bags)]
        features = torch.stack([x, *bags], dim=1)
        products = torch.bmm(features, features.transpose(1, 2))
        return self.top(torch.cat([x, products[:, self.pairs[0], self.pairs[1]]], dim=1))


def dlrm(full: bool) -> Example:
    tables, rows, width, samples, bag = (8, 20_000, 64, 2048, 16) if full else (2, 23, 4, 7, 3)

    def inputs(step: int) -> tuple[Tensor, ...]:
        batch = samples + 2 * step
        count = bag * batch + step
        ids = torch.stack([skewed_ids(rows, count, 1.0) for _ in range(tables)])
        offsets = torch.randint(count, (tables, batch)).sort().values
        offsets[:, 0] = 0
        return torch.randn(batch, 13), ids, offsets

    return Example(Recommender(tables, rows, width), inputs)


class LastHiddenState(nn.Module):
    def __init__(self, network: nn.Module) -> None:
        super().__init__()
        self.network = network

    def forward(self, ids: Tensor) -> Any:
        decoded = {"decoder_input_ids": ids} if hasattr(self.network, "decoder") else {}
        return self.network(input_ids=ids, **decoded).last_hidden_state


def language_model(family: str, full: bool, **settings: Any) -> Example:
    """Without dropout, so that results can be compared, and with attention as batched GEMMs."""
    transformers = _library("transformers")
    words, width, heads, depth, batch, length = (
        (8192, 256, 4, 2, 8, 128) if full else (29, 8, 2, 1, 3, 5)
    )
    if family == "T5":
        sizes = {"d_model": width, "d_kv": width // heads, "d_ff": 4 * width}
        sizes |= {"num_layers": depth, "num_heads": heads}
    elif family == "GPT2":
        sizes = {"n_embd": width, "n_layer": depth, "n_head": heads, "n_positions": 2 * length + 8}
    else:
        sizes = {"hidden_size": width, "intermediate_size": 4 * width}
        sizes |= {"num_hidden_layers": depth, "num_attention_heads": heads}
        sizes |= {"max_position_embeddings": 2 * length + 8}
    config = getattr(transformers, f"{family}Config")(
        vocab_size=words, use_cache=False, bos_token_id=1, eos_token_id=2, **sizes, **settings
    )
    for name, value in config.to_dict().items():
        if "drop" in name and isinstance(value, float):
            setattr(config, name, 0.0)
    network = transformers.AutoModel.from_config(config, attn_implementation="eager")

    def inputs(step: int) -> tuple[Tensor, ...]:
        shape = batch + step, length + 2 * step
        return (skewed_ids(words, shape[0] * shape[1], 1.0).view(shape),)

    return Example(LastHiddenState(network), inputs)


class MixtureOfExperts(nn.Module):
    """Each token goes to its two best experts, by indexing their stacked weights."""

    def __init__(self, experts: int, width: int) -> None:
        super().__init__()
        self.router = nn.Linear(width, experts)
        self.up = nn.Parameter(torch.randn(experts, width, 2 * width) / width**0.5)
        self.down = nn.Parameter(torch.randn(experts, 2 * width, width) / width**0.5)

    def forward(self, x: Tensor) -> Tensor:
        gates, chosen = self.router(x).softmax(-1).topk(2)
        expert, token = chosen.flatten(), torch.arange(2 * len(x), device=x.device) // 2
        hidden = nn.functional.gelu(torch.bmm(x[token].unsqueeze(1), self.up[expert]))
        mixed = torch.bmm(hidden, self.down[expert]).squeeze(1) * gates.reshape(-1, 1)
        return torch.zeros_like(x).index_add(0, token, mixed)


def mixture_of_experts(full: bool) -> Example:
    experts, width, tokens = (8, 64, 2048) if full else (3, 4, 11)
    model = MixtureOfExperts(experts, width)
    return Example(model, lambda step: (torch.randn(tokens + 3 * step, width),))


# Each takes whether to build the benchmark's size, or else a tiny one.
MODELS: dict[str, Callable[[bool], Example]] = {
    **{name: partial(graph_network, layer) for name, layer in GRAPH_LAYERS.items()},
    "schnet": schnet,
    "dlrm": dlrm,
    "bert": partial(language_model, "Bert"),
    "gpt2": partial(language_model, "GPT2"),
    "t5": partial(language_model, "T5"),
    "deberta_v2": partial(
        language_model,
        "DebertaV2",
        relative_attention=True,
        pos_att_type=["c2p", "p2c"],
        position_buckets=8,
    ),
    "mixture_of_experts": mixture_of_experts,
}
