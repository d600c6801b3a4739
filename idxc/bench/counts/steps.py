"""A model's training step, as each contender runs it."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from functools import cache
from typing import Any

import torch
from torch import Tensor, nn

import idxc
from idxc import torch_private as private
from idxc.bench.counts import inductor, ours
from idxc.bench.counts.eager import counting_ops
from idxc.bench.counts.tally import TALLY, Seen
from idxc.bench.zoo.example import Example
from idxc.report.cost import Cost

OURS, SORTED = "idxc", "idxc-sorted"
CONTENDERS = ("eager", "inductor", OURS, SORTED)


@dataclass(frozen=True)
class Way:
    contender: str
    target: str = "triton"
    has_autocast: bool = False

    @property
    def is_ours(self) -> bool:
        return self.contender in (OURS, SORTED)


@cache
def _install() -> None:
    inductor.install()
    ours.install()


def _compiled(example: Example, way: Way) -> Callable[..., Any]:
    if not way.is_ours:
        return torch.compile(example.model) if way.contender == "inductor" else example.model
    options: dict[str, Any] = {"target": way.target, "atomics": way.contender != SORTED}
    if example.is_pure:
        compiled: Callable[..., Any] = idxc.compile(example.model, pure=True, **options)
        return compiled
    return torch.compile(example.model, backend="idxc", options=options)


def _optimisers(example: Example, way: Way) -> Sequence[torch.optim.Optimizer]:
    """Sparse tables have the example's own. All else has SGD, by lists as on a GPU."""
    kinds = nn.Embedding, nn.EmbeddingBag
    tables = [m.weight for m in example.model.modules() if isinstance(m, kinds) and m.sparse]
    dense = [p for p in example.model.parameters() if not any(p is table for table in tables)]
    optimisers = [torch.optim.SGD(dense, lr=1e-9, foreach=True)] if dense else []
    if tables:
        optim = idxc.optim if way.is_ours else torch.optim
        optimisers.append(sparse := getattr(optim, example.optimiser)(tables, lr=1e-9))
        if way.is_ours:
            sparse.target = way.target
    return optimisers


def count_step(example: Example, way: Way) -> dict[str, Cost]:
    """The third step's costs, by who ran what. Minibatches have the same sizes but new indices."""
    _install()
    torch.compiler.reset()
    ours.forget_plans()
    batch = example.inputs(0)
    run, optimisers = _compiled(example, way), _optimisers(example, way)

    def renewed(tensor: Tensor) -> Tensor:
        return tensor if tensor.is_floating_point() or example.batches == 1 else tensor.clone()

    def step() -> None:
        with TALLY.seeing(Seen.NONE):
            arguments = private.tree_map_only(Tensor, renewed, batch)
        with torch.autocast("cpu", torch.bfloat16) if way.has_autocast else nullcontext():
            outputs = private.tree_leaves(run(*arguments))
            loss: Any = sum((output - 0.3).square().mean() for output in outputs)
        loss.backward()
        for optimiser in optimisers:
            optimiser.step()
            optimiser.zero_grad()

    settings = example.inductor_settings if way.contender == "inductor" else {}
    with private.dynamo_config.patch({"recompile_limit": 64, **settings}):
        step()
        step()
        with TALLY.counting() as costs, counting_ops():
            step()
    return dict(costs)
