"""What the jobs share: their training recipe, their losses and their ids."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from idxc.bench.zoo.example import Example, library

BATCHES = 48


def pyg() -> Any:
    return library("torch_geometric")


def classify(logits: Tensor) -> Tensor:
    return F.cross_entropy(logits, torch.arange(len(logits)) % logits.size(1))


def clicks(logits: Tensor) -> Tensor:
    return F.binary_cross_entropy_with_logits(logits, (torch.arange(len(logits)) % 4 == 0).float())


def job(model: nn.Module, batch: Callable[[], tuple[Any, ...]], **differences: Any) -> Example:
    usual = Example(model, lambda _: batch(), BATCHES, False, draws=True, is_clipped=True)
    return replace(usual, **differences)


def between(low: int, high: int) -> int:
    return int(torch.randint(low, high + 1, ()))


def skewed(rows: int, *shape: int) -> Tensor:
    """Ids of which a few are popular, spread over the table."""
    return (torch.rand(shape) ** 3 * rows).long().clamp(max=rows - 1) * 7919 % rows
