"""A region: part of a recorded graph, imported as one differentiable idx function."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field

import torch
from torch.fx import Node

from idxc.api.module import CompiledModule
from idxc.backend.options import Options
from idxc.backend.roles import value_of
from idxc.frontend.importer import Imported, import_subgraph

MAX_REMEMBERED = 512
# Equal regions, such as those of a model's layers, share their kernels.
_remembered: dict[tuple[str, str | None, bool, torch.device], CompiledModule] = {}


@dataclass(eq=False)
class Region:
    nodes: Sequence[Node]
    imported: Imported = field(repr=False)
    module: CompiledModule = field(repr=False)
    device: torch.device


def make_region(
    nodes: Sequence[Node],
    inputs: Sequence[Node],
    outputs: Sequence[Node],
    options: Options,
    is_whole: bool = False,
) -> Region:
    imported, device = (
        import_subgraph(nodes, inputs, outputs, is_whole),
        value_of(outputs[0]).device,
    )
    module = CompiledModule(
        imported.function, target=options.target, atomics=options.atomics, device=device
    )
    if len(_remembered) >= MAX_REMEMBERED:
        del _remembered[next(iter(_remembered))]
    key = str(imported.function), options.target, options.atomics, device
    return Region(nodes, imported, _remembered.setdefault(key, module), device)
