"""Workloads at other widths, axes, dtypes and skews, and with other message functions."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from idxc.bench.workloads import Workload, param, unread
from idxc.bench.zoo.indices import Graph, zipf


def rows(width: int, count: int) -> Workload:
    table, ids = param(count // 4, width), zipf(count // 4, count, 0.8)
    return Workload(
        lambda x, i: x[i],
        (table, ids),
        fresh_indices=True,
        specialists={"index_select": lambda x, i: x.index_select(0, i)},
        kind="rows",
        unread_bytes=unread(table, ids),
    )


def middle_axis() -> Workload:
    return Workload(
        lambda x, i: x[:, i],
        (param(16, 4096, 24), zipf(4096, 8192, 0.8)),
        specialists={"index_select": lambda x, i: x.index_select(1, i)},
    )


def last_axis() -> Workload:
    return Workload(
        lambda x, i: x[:, i],
        (param(512, 2000), zipf(2000, 5000, 0.8)),
        specialists={"gather": lambda x, i: x.gather(1, i.expand(len(x), -1))},
    )


def per_element() -> Workload:
    index = torch.randint(512, (2048, 512))
    return Workload(lambda x, i: x.gather(1, i), (param(2048, 512), index), fresh_indices=True)


def weighted_sum(graph: Callable[[], Graph], width: int, hot: float = 0.0) -> Workload:
    """`hot` is the share of the edges that end at one node."""
    src, dst, nodes = graph()
    dst = torch.where(torch.rand(len(dst)) < hot, 0, dst)

    def propagate(x: Tensor, w: Tensor, src: Tensor, dst: Tensor) -> Tensor:
        return torch.zeros_like(x).index_add(0, dst, x.index_select(0, src) * w[:, None])

    return Workload(propagate, (param(nodes, width), torch.rand(len(src)), src, dst), True)


def gated(graph: Callable[[], Graph], dtype: torch.dtype) -> Workload:
    src, dst, nodes = graph()

    def propagate(x: Tensor, gate: Tensor, src: Tensor, dst: Tensor) -> Tensor:
        messages = torch.sigmoid(gate[src] + gate[dst]) * F.silu(x[src])
        return torch.zeros_like(x).index_add(0, dst, messages)

    tables = param(nodes, 48, dtype=dtype), param(nodes, 48, dtype=dtype)
    return Workload(propagate, (*tables, src, dst), is_linear=False)


def pair_energy(graph: Callable[[], Graph]) -> Workload:
    src, dst, nodes = graph()

    def energy(position: Tensor, src: Tensor, dst: Tensor) -> Tensor:
        squared = (position[src] - position[dst]).square().sum(1) + 1
        return position.new_zeros(len(position)).index_add(0, dst, squared**-6 - squared**-3)

    return Workload(energy, (param(nodes, 3), src, dst), fresh_indices=True, is_linear=False)


def variety(graph: Callable[[], Graph]) -> dict[str, Callable[[], Workload]]:
    counts = {1: 1_000_000, 3: 500_000, 100: 50_000, 1000: 5_000}
    return {
        **{f"rows_of_{width}": partial(rows, width, count) for width, count in counts.items()},
        "middle_axis": middle_axis,
        "last_axis": last_axis,
        "per_element": per_element,
        **{f"gcn_of_{width}": partial(weighted_sum, graph, width) for width in counts},
        "gcn_hot_row": partial(weighted_sum, graph, 64, hot=0.9),
        "gated": partial(gated, graph, torch.float32),
        "gated_f64": partial(gated, graph, torch.float64),
        "pair_energy": partial(pair_energy, graph),
    }
