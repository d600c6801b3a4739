"""The programs idxc is measured on, written the way PyTorch users write them.

A workload is a plain torch function and its inputs. One step is the forward
call plus the gradient of every input that requires one.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cache, partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from idxc.bench.zoo.indices import Graph, citation_graph, power_law_graph, zipf


@dataclass
class Workload:
    fn: Callable[..., Any]
    args: tuple[Any, ...]
    # New index tensors every step, as in minibatch training: no plan can be reused.
    fresh_indices: bool = False
    # The same result written with a purpose-built operator, as an expert would.
    specialists: dict[str, Callable[..., Any]] = field(default_factory=dict)
    # The arithmetic of a step, where that bounds it rather than memory does.
    flops: int = 0
    is_linear: bool = True  # so the gradient need not read the trained inputs
    unread_bytes: int = 0  # of rows that no index names
    kind: str = ""  # how other libraries' versions are found


def param(*shape: int, dtype: torch.dtype = torch.float32) -> Tensor:
    return torch.randn(*shape).to(dtype).requires_grad_()


def unread(table: Tensor, index: Tensor) -> int:
    return (len(table) - len(index.unique())) * table[0].nbytes


# --- indexing ---------------------------------------------------------------


def getindex_rows() -> Workload:
    return Workload(
        lambda x, i: x[i, :, :],
        (param(8192, 1, 32), torch.randperm(8192)),
        specialists={"index_select": lambda x, i: x.index_select(0, i)},
        kind="rows",
    )


def getindex_columns() -> Workload:
    return Workload(
        lambda x, i: x[:, :, i],
        (param(32, 1, 8192), torch.randperm(8192)),
        specialists={"gather": lambda x, i: x.gather(2, i.expand(32, 1, -1))},
        kind="columns",
    )


def getindex_duplicates() -> Workload:
    return Workload(
        lambda x, i: x[i],
        (param(4096, 64), zipf(4096, 100_000, 1.2)),
        specialists={
            "index_select": lambda x, i: x.index_select(0, i),
            "embedding": lambda x, i: F.embedding(i, x),
        },
        kind="rows",
    )


def embedding(dtype: torch.dtype) -> Workload:
    tokens = zipf(30_522, 16_384).view(32, 512)
    table = param(30_522, 256, dtype=dtype)
    return Workload(
        lambda w, t: F.embedding(t, w),
        (table, tokens),
        fresh_indices=True,
        kind="rows",
        unread_bytes=unread(table, tokens),
    )


def embedding_bag() -> Workload:
    ids = zipf(100_000, 4096 * 32).view(4096, 32)
    table = param(100_000, 64)
    return Workload(
        lambda w, i: w[i].sum(1),
        (table, ids),
        fresh_indices=True,
        specialists={"embedding_bag": lambda w, i: F.embedding_bag(i, w, mode="sum")},
        kind="bag",
        unread_bytes=unread(table, ids),
    )


def group_index_select() -> Workload:
    tables = [param(2048, width) for width in [8, 16, 36, 64, 96, 128, 20, 4] * 4]
    ids = [zipf(2048, 4096) for _ in tables]
    return Workload(
        lambda ts, ii: [t.index_select(0, i) for t, i in zip(ts, ii, strict=True)],
        (tables, ids),
        fresh_indices=True,
        kind="group_index_select",
        unread_bytes=sum(map(unread, tables, ids)),
    )


# --- gather, compute, scatter -----------------------------------------------


def gcn(graph: Callable[[], Graph], fresh: bool = False) -> Workload:
    src, dst, nodes = graph()
    weight = torch.rand(len(src))

    def propagate(x: Tensor, w: Tensor, src: Tensor, dst: Tensor) -> Tensor:
        messages = x.index_select(0, src) * w.view(-1, 1)
        return torch.zeros_like(x).scatter_add(0, dst.view(-1, 1).expand_as(messages), messages)

    specialists: dict[str, Callable[..., Any]] = {}
    if not fresh:
        adjacency = torch.sparse_coo_tensor(
            torch.stack([dst, src]), weight, (nodes, nodes), check_invariants=True
        )

        @cache
        def matrices(device: torch.device) -> list[Tensor]:
            return [a.coalesce().to_sparse_csr().to(device) for a in (adjacency, adjacency.t())]

        class PrebuiltCsr(torch.autograd.Function):
            @staticmethod
            def forward(ctx: Any, x: Tensor) -> Tensor:
                return matrices(x.device)[0] @ x

            @staticmethod
            def backward(ctx: Any, grad: Tensor) -> Tensor:
                return matrices(grad.device)[1] @ grad

        specialists["prebuilt_csr"] = lambda x, *_: PrebuiltCsr.apply(x)
    return Workload(propagate, (param(nodes, 64), weight, src, dst), fresh, specialists, kind="gcn")


def gat(graph: Callable[[], Graph]) -> Workload:
    src, dst, nodes = graph()

    def attend(x: Tensor, left: Tensor, right: Tensor, src: Tensor, dst: Tensor) -> Tensor:
        score = F.leaky_relu(left[src] + right[dst], 0.2)
        where = dst.view(-1, 1).expand_as(score)
        top = torch.zeros_like(left).scatter_reduce(
            0, where, score.detach(), "amax", include_self=False
        )
        weight = (score - top[dst]).exp()
        weight = weight / (torch.zeros_like(left).index_add(0, dst, weight)[dst] + 1e-16)
        return torch.zeros_like(x).index_add(0, dst, x[src] * weight.unsqueeze(-1))

    return Workload(
        attend,
        (param(nodes, 8, 16), param(nodes, 8), param(nodes, 8), src, dst),
        is_linear=False,
        kind="gat",
    )


def neighbour_max(graph: Callable[[], Graph]) -> Workload:
    src, dst, nodes = graph()

    def pool(x: Tensor, src: Tensor, dst: Tensor) -> Tensor:
        messages = x.index_select(0, src) - x.index_select(0, dst)
        where = dst.view(-1, 1).expand_as(messages)
        return torch.zeros_like(x).scatter_reduce(0, where, messages, "amax", include_self=False)

    return Workload(pool, (param(nodes, 64), src, dst), is_linear=False)


def edge_dot(graph: Callable[[], Graph]) -> Workload:
    src, dst, nodes = graph()
    return Workload(
        lambda x, s, d: (x[s] * x[d]).sum(-1),
        (param(nodes, 128), src, dst),
        is_linear=False,
        kind="edge_dot",
    )


def moe_combine() -> Workload:
    tokens, width = 4096, 512
    token_of = torch.randperm(2 * tokens) // 2

    def combine(y: Tensor, gate: Tensor, token_of: Tensor) -> Tensor:
        return y.new_zeros(tokens, width).index_add(0, token_of, y * gate.unsqueeze(1))

    return Workload(
        combine,
        (param(2 * tokens, width), param(2 * tokens), token_of),
        True,
        is_linear=False,
        kind="combine",
    )


# --- permuted batched GEMM ---------------------------------------------------


def permuted_bmm(order: tuple[int, ...]) -> Workload:
    return Workload(
        lambda a, b: torch.bmm(a.permute(order), b.permute(order)),
        (param(128, 128, 128), param(128, 128, 128)),
        flops=6 * 128**4,
        is_linear=False,
    )


def attention_scores() -> Workload:
    return Workload(
        lambda q, k: torch.einsum("bqhd,bkhd->bhqk", q, k),
        (param(32, 64, 12, 64), param(32, 64, 12, 64)),
        flops=6 * 32 * 12 * 64**3,
        is_linear=False,
    )


def typed_linear() -> Workload:
    return Workload(
        lambda x, w, kind: torch.bmm(x.unsqueeze(1), w[kind]).squeeze(1),
        (param(16_384, 32), param(46, 32, 32), zipf(46, 16_384)),
        specialists={"sorted_loop": _typed_linear_by_sorting},
        flops=6 * 16_384 * 32 * 32,
        is_linear=False,
        kind="typed_linear",
    )


def _typed_linear_by_sorting(x: Tensor, w: Tensor, kind: Tensor) -> Tensor:
    order = kind.argsort(stable=True)
    groups = x.index_select(0, order).split(kind.bincount(minlength=len(w)).tolist())
    rows = torch.cat([group @ matrix for group, matrix in zip(groups, w.unbind(), strict=True)])
    return torch.empty_like(rows).index_copy(0, order, rows)


Families = dict[str, dict[str, Callable[[], Workload]]]


def families(graph: Callable[[], Graph] = citation_graph) -> Families:
    """`graph` is what the workloads that name no other run on."""
    power_law = partial(power_law_graph, 100_000, 1_000_000)
    return {
        "index": {
            "getindex_rows": getindex_rows,
            "getindex_columns": getindex_columns,
            "getindex_duplicates": getindex_duplicates,
            "embedding": partial(embedding, torch.float32),
            "embedding_bf16": partial(embedding, torch.bfloat16),
            "embedding_bag": embedding_bag,
            "group_index_select": group_index_select,
        },
        "fused": {
            "gcn": partial(gcn, graph),
            "gcn_power_law": partial(gcn, power_law),
            "gcn_power_law_fresh": partial(gcn, power_law, True),
            "gat": partial(gat, graph),
            "neighbour_max": partial(neighbour_max, graph),
            "edge_dot": partial(edge_dot, graph),
            "moe_combine": moe_combine,
        },
        "gemm": {
            **{
                "bmm_" + "".join(map(str, order)): partial(permuted_bmm, order)
                for order in itertools.permutations(range(3))
            },
            "attention_scores": attention_scores,
            "typed_linear": typed_linear,
        },
    }


FAMILIES = families()
