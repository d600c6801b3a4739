"""Next-item and click prediction."""

from __future__ import annotations

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from idxc.bench.zoo.example import Example, Maker
from idxc.bench.zoo.projects.job import between, clicks, job, pyg, skewed

CAP = 100_000  # of the rows in one of Criteo's tables
CRITEO = (1460, 580, CAP, CAP, 305, 24, 12_000, 633, 3, 90_000, 5600, CAP, 3200, 27, 15_000, CAP)
CRITEO_FIELDS = (*CRITEO, 10, 5600, 2200, 4, CAP, 18, 15, CAP, 105, CAP)


class SasRec(nn.Module):
    """With a sampled softmax, on left-aligned histories that are padded with 0."""

    def __init__(self, items: int, width: int, negatives: int) -> None:
        super().__init__()
        self.items, self.places = nn.Embedding(items, width, 0), nn.Embedding(50, width)
        nn.init.normal_(self.items.weight[1:].data, std=0.1)
        layer = nn.TransformerEncoderLayer(width, 2, 4 * width, 0.2, "gelu", batch_first=True)
        self.body = nn.TransformerEncoder(layer, 2, enable_nested_tensor=False)
        self.drop, self.negatives = nn.Dropout(0.2), negatives

    def forward(self, history: Tensor, following: Tensor) -> Tensor:
        length = history.size(1)
        x = self.drop(self.items(history) + self.places(torch.arange(length)))
        future = torch.ones(length, length, dtype=torch.bool).triu(1)
        x = self.body(x, future, history == 0)
        real = following != 0
        x, wanted = x[real], following[real]
        others = torch.randint(1, self.items.num_embeddings, (len(wanted), self.negatives))
        ids = torch.cat([wanted[:, None], others], 1)
        logits = torch.einsum("nd,nkd->nk", x, self.items(ids))
        return F.cross_entropy(logits, torch.zeros_like(wanted))


def sasrec(full: bool) -> Example:
    users, items, width, negatives = (64, 20_000, 64, 128) if full else (4, 100, 8, 5)

    def histories() -> tuple[Tensor, ...]:
        lengths = torch.randint(3, between(40, 50) + 1, (users, 1))
        real = torch.arange(int(lengths.max())) < lengths
        ids = 1 + skewed(items - 1, users, real.size(1) + 1)
        return ids[:, :-1] * real, ids[:, 1:] * real

    return job(SasRec(items, width, negatives), histories, loss=lambda value: value)


class DeepFm(nn.Module):
    """Two sparse tables for each field, of widths 16 and 1."""

    def __init__(self, fields: tuple[int, ...]) -> None:
        super().__init__()

        def tables(width: int) -> nn.ModuleList:
            weights = (torch.randn(rows, width) / 20 for rows in fields)
            return nn.ModuleList(
                nn.Embedding.from_pretrained(w, False, sparse=True) for w in weights
            )

        self.factors, self.biases = tables(16), tables(1)
        self.deep = pyg().nn.MLP([len(fields) * 16 + 13, 256, 128, 1], dropout=0.2)

    def forward(self, dense: Tensor, ids: Tensor) -> Any:
        rows = torch.stack([table(ids[:, k]) for k, table in enumerate(self.factors)], 1)
        first = torch.cat([table(ids[:, k]) for k, table in enumerate(self.biases)], 1).sum(1)
        second = (rows.sum(1).square() - rows.square().sum(1)).sum(1) / 2
        return first + second + self.deep(torch.cat([rows.flatten(1), dense], 1))[:, 0]


def deepfm(full: bool) -> Example:
    fields, count = (CRITEO_FIELDS, 2048) if full else (CRITEO_FIELDS[:2], 32)

    def impressions() -> tuple[Tensor, ...]:
        return torch.randn(count, 13), torch.stack([skewed(rows, count) for rows in fields], 1)

    return job(DeepFm(fields), impressions, loss=clicks, optimiser="SparseAdam", is_sparse=True)


MODELS: dict[str, Maker] = {make.__name__: make for make in (sasrec, deepfm)}
