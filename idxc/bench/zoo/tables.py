"""Models that are mostly embedding tables."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor, nn

from idxc.bench.zoo.example import FRESH_BATCHES, Example, Maker, mlp
from idxc.bench.zoo.indices import zipf


class Recommender(nn.Module):
    """A DLRM: bags of embeddings and dense features, and the dot products of every pair."""

    def __init__(self, tables: int, rows: int, width: int) -> None:
        super().__init__()
        self.bags = nn.ModuleList(nn.EmbeddingBag(rows, width, mode="sum") for _ in range(tables))
        self.bottom = mlp(13, 2 * width, width)
        self.top = mlp(width + tables * (tables + 1) // 2, 4 * width, 1)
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
        ids = torch.stack([zipf(rows, count, 1.0) for _ in range(tables)])
        offsets = torch.randint(count, (tables, batch)).sort().values
        offsets[:, 0] = 0
        return torch.randn(batch, 13), ids, offsets

    return Example(Recommender(tables, rows, width), inputs, FRESH_BATCHES)


MODELS: dict[str, Maker] = {"dlrm": dlrm}
