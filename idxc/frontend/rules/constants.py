"""Small constant tensors, written with selects because the dialect has only scalar constants."""

from __future__ import annotations

from dataclasses import dataclass

import torch

from idxc.dialects.dtypes import I64
from idxc.frontend.rules.registry import Call
from idxc.frontend.rules.terms import Term, where

_MAX_ELEMENTS = 1 << 16


@dataclass
class Run:
    """From position `start` on, the elements are `first`, `first + step`, ..."""

    start: int
    first: float
    step: int = 0


def runs_of(tensor: torch.Tensor, limit: int) -> list[Run] | None:
    """The flattened tensor as at most `limit` runs, if it can be."""
    if tensor.numel() > _MAX_ELEMENTS or tensor.is_complex():
        return None
    runs: list[Run] = []
    for position, value in enumerate(tensor.flatten().tolist()):
        if runs and type(value) is int and position == runs[-1].start + 1:
            step = int(value - runs[-1].first)
            runs[-1].step = step if abs(step) < 1 << 31 else 0
        last = runs[-1] if runs else None
        if last is None or value != last.first + last.step * (position - last.start):
            runs.append(Run(position, value))
        if len(runs) > limit:
            return None
    return runs


def emit_runs(call: Call, runs: list[Run]) -> Term:
    if not runs:
        return call.full(0)
    flat = call.full(0).flatten().shape
    position, result = call.iota(flat, 0), None
    for run in runs:
        values = call.full(run.first, flat, I64 if run.step else call.dtype)
        if run.step:
            values = (values + (position - run.start) * run.step).to(call.dtype)
        result = values if result is None else where(position < run.start, result, values)
    assert result
    return result.reshape(call.shape)
