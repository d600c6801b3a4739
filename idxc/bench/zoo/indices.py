"""Indices and graphs to measure on: generated, or read from a user's file."""

from __future__ import annotations

from pathlib import Path

import torch
from torch import Tensor

from idxc.errors import ArgumentError
from idxc.program.arrays import load_arrays

Graph = tuple[Tensor, Tensor, int]  # sources, destinations and the node count


def zipf(rows: int, count: int, exponent: float = 1.0) -> Tensor:
    weights = torch.arange(1, rows + 1, dtype=torch.float64) ** -exponent
    return torch.randperm(rows)[torch.multinomial(weights, count, replacement=True)]


def power_law_graph(nodes: int, edges: int) -> Graph:
    return zipf(nodes, edges, 0.6), zipf(nodes, edges, 0.8), nodes


def citation_graph(nodes: int = 19_717, edges: int = 88_648) -> Graph:
    """Undirected, with a few hubs, and sorted by source. By default it has the size of Pubmed."""
    citing, cited = torch.arange(edges // 2) % nodes, zipf(nodes, edges // 2, 0.5)
    src, order = torch.cat([citing, cited]).sort(stable=True)
    return src, torch.cat([cited, citing])[order], nodes


def read_graph(path: Path) -> Graph:
    """An .npz with `edge_index` (2 x edges) and, if some nodes have no edge, `num_nodes`."""
    arrays = load_arrays(path)
    edges = arrays.get("edge_index")
    if edges is None or edges.dim() != 2 or len(edges) != 2 or edges.is_floating_point():
        raise ArgumentError(f"{path}: needs an integer array edge_index of shape 2 x edges")
    if edges.numel() == 0:
        raise ArgumentError(f"{path}: the graph has no edges")
    nodes = int(arrays.get("num_nodes", edges.max() + 1))
    if edges.min() < 0 or edges.max() >= nodes:
        raise ArgumentError(f"{path}: edge_index must lie between 0 and {nodes - 1}")
    src, dst = edges.long().contiguous()
    return src, dst, nodes
