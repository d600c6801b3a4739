"""Models that are mostly embedding tables."""

from __future__ import annotations

from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from idxc.bench.zoo.example import FRESH_BATCHES, Example, Maker, mlp
from idxc.bench.zoo.indices import zipf


class Recommender(nn.Module):
    """A DLRM: bags of embeddings and dense features, and the dot products of every pair."""

    def __init__(self, tables: int, rows: int, width: int, sparse: bool) -> None:
        super().__init__()
        self.bags = nn.ModuleList(
            nn.EmbeddingBag(rows, width, mode="sum", sparse=sparse) for _ in range(tables)
        )
        self.bottom = mlp(13, 2 * width, width)
        self.top = mlp(width + tables * (tables + 1) // 2, 4 * width, 1)
        self.pairs = nn.Buffer(torch.tril_indices(tables + 1, tables + 1, -1))

    def forward(self, dense: Tensor, ids: Tensor, offsets: Tensor) -> Any:
        x = self.bottom(dense)
        bags = [bag(ids[number], offsets[number]) for number, bag in enumerate(self.bags)]
        features = torch.stack([x, *bags], dim=1)
        products = torch.bmm(features, features.transpose(1, 2))
        return self.top(torch.cat([x, products[:, self.pairs[0], self.pairs[1]]], dim=1))


def dlrm(sparse: bool, full: bool) -> Example:
    tables, rows, width, samples, bag = (8, 20_000, 64, 2048, 16) if full else (2, 23, 4, 7, 3)
    rows *= 5 if sparse else 1

    def inputs(step: int) -> tuple[Tensor, ...]:
        batch = samples + 2 * step
        count = bag * batch + step
        ids = torch.stack([zipf(rows, count, 1.0) for _ in range(tables)])
        offsets = torch.randint(count, (tables, batch)).sort().values
        offsets[:, 0] = 0
        return torch.randn(batch, 13), ids, offsets

    model, optimiser = Recommender(tables, rows, width, sparse), "Adagrad" if sparse else "SGD"
    return Example(model, inputs, FRESH_BATCHES, optimiser=optimiser, is_sparse=sparse)


class KnowledgeGraph(nn.Module):
    """DistMult: it scores each fact, and the same with other tails."""

    def __init__(self, entities: int, relations: int, width: int) -> None:
        super().__init__()
        self.entity = nn.Embedding(entities, width, sparse=True)
        self.relation = nn.Embedding(relations, width, sparse=True)

    def forward(self, head: Tensor, relation: Tensor, tails: Tensor) -> Any:
        query = self.entity(head) * self.relation(relation)
        return (query[:, None] * self.entity(tails)).sum(2)


def knowledge_graph(full: bool) -> Example:
    entities, relations, width, facts = (300_000, 200, 128, 1024) if full else (23, 3, 4, 7)

    def inputs(step: int) -> tuple[Tensor, ...]:
        count = facts + step
        tails = torch.randint(entities, (count, 32))
        return zipf(entities, count, 1.0), zipf(relations, count, 1.0), tails

    model = KnowledgeGraph(entities, relations, width)
    return Example(model, inputs, FRESH_BATCHES, optimiser="SparseAdam", is_sparse=True)


MODELS: dict[str, Maker] = {
    "dlrm": partial(dlrm, False),
    "dlrm_sparse": partial(dlrm, True),
    "knowledge_graph": knowledge_graph,
}
