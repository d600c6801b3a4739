"""Undoes what a graph has done, should it find that a guess about sizes was wrong."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from functools import wraps
from typing import Any

import torch

from idxc.frontend.partition.roles import tensors_of
from idxc.frontend.record.effects import is_random, plain_tensors
from idxc.frontend.record.small_writes import size_hint
from idxc.frontend.split import nodes as dynamo
from idxc.frontend.split.nodes import example_of, storages_of
from idxc.frontend.split.stretches import Between, SplitGraph, Stretch, written_inputs
from idxc.torch_private.dynamo import FORMER_FLAG, BreakAtMasks, WrongGuessError

MAX_COPIED = 1 << 16  # elements, on each call: enough for the statistics of batch norms


@dataclass(frozen=True)
class Rollback:
    copied: list[int]  # the arguments that are written to
    devices: list[torch.device]  # whose generators are drawn from
    flags: dict[int, bool]  # what `requires_grad` was, for the arguments on which it is set

    def __call__(self, forward: Callable[..., Any]) -> Callable[..., Any]:
        if not (self.copied or self.devices or self.flags):
            return forward

        @wraps(forward)
        def run(*arguments: Any) -> Any:
            copies = [arguments[position].clone() for position in self.copied]
            states = [_generator(device).get_state() for device in self.devices]
            try:
                return forward(*arguments)
            except WrongGuessError:
                for position, flag in self.flags.items():
                    arguments[position].requires_grad_(flag)
                for position, copy in zip(self.copied, copies, strict=True):
                    arguments[position].copy_(copy)
                for device, state in zip(self.devices, states, strict=True):
                    _generator(device).set_state(state)
                raise

        return run


def _generator(device: torch.device) -> torch.Generator:
    if device.type == "cpu":
        return torch.default_generator
    return torch.cuda.default_generators[device.index]


def rollback_of(parts: SplitGraph, count: int) -> Rollback:
    """For its first `count` parts. Where they cannot be undone, the graph has to break instead."""
    written, devices = set[int](), set[torch.device]()

    def visit(part: Stretch | Between) -> None:
        if isinstance(part, Stretch):
            written.update(storages_of(written_inputs(part)))
            draws = [*filter(is_random, part.recording.graph.nodes)]
            if any(node.kwargs.get("generator") is not None for node in draws):
                raise BreakAtMasks
            devices.update(tensor.device for node in draws for tensor in tensors_of(node))
        elif part.is_compiled:
            for inner in (inner for body in part.bodies for inner in body.parts):
                visit(inner)
            written.update(*(body.written for body in part.bodies))
        elif part.reason == dynamo.SIZE_DEPENDS:
            written.update(storages_of(dynamo.written_by(part.node)))
        elif not (dynamo.is_switch(part.node) or FORMER_FLAG in part.node.meta):
            raise BreakAtMasks

    for part in parts.parts[:count]:
        visit(part)
    inputs = parts.module.graph.find_nodes(op="placeholder")
    copied = [k for k, node in enumerate(inputs) if storages_of([node]) & written]
    tensors = plain_tensors([example_of(inputs[k]) for k in copied])
    is_small = sum(size_hint(tensor.numel()) for tensor in tensors) <= MAX_COPIED
    is_known = all(device.type in ("cpu", "cuda") for device in devices)
    if not (is_small and is_known) or any(tensor.requires_grad for tensor in tensors):
        raise BreakAtMasks
    flagged, keys = dynamo.flagged_in(parts.module.graph), map(id, map(example_of, inputs))
    flags = {k: flagged[key][1] for k, key in enumerate(keys) if key in flagged}
    return Rollback(copied, [*devices], flags)
