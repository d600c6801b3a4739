"""A region: part of a recorded graph, imported as one differentiable idx function."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch.fx import Node

from idxc import torch_private as private
from idxc.dialects.locations import set_name
from idxc.dialects.volatile import set_exposed, set_volatile
from idxc.frontend.importer.subgraph import Imported, import_subgraph
from idxc.frontend.options import Options
from idxc.frontend.partition.exposure import Exposure, paths
from idxc.frontend.partition.roles import value_of
from idxc.jit.compiled import CompiledModule
from idxc.jit.sparse_module import module_for
from idxc.passes.instrumentation import is_instrumented

MAX_REMEMBERED = 512
# Equal regions, such as those of a model's layers, share their kernels.
_remembered: dict[tuple[Any, ...], CompiledModule] = {}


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
    exposure: Exposure,
    is_whole: bool = False,
) -> Region:
    imported = import_subgraph(nodes, inputs, outputs, is_whole)
    set_volatile(imported.function, *map(exposure.volatile_among, (inputs, outputs)))
    set_exposed(imported.function)
    device = value_of(outputs[0]).device
    settings: dict[str, Any] = {"target": options.target, "atomics": options.atomics}
    settings |= {"device": device, "paths": paths(nodes, inputs, outputs)}
    settings["is_separate"] = exposure.can_part(outputs)
    settings["tunes"] = options.tunes
    key = str(imported.function), *settings.values()
    artifact = {"name": "idxc_region", "encoding": "string"}
    private.log_for_trace("artifact", lambda: artifact, payload_fn=lambda: key[0])
    if key not in _remembered or is_instrumented():  # which must see every pass run
        if len(_remembered) >= MAX_REMEMBERED:
            del _remembered[next(iter(_remembered))]
        for argument, node in zip(imported.function.args, inputs, strict=False):
            set_name(argument, node.meta.get("name"))
        _remembered[key] = module_for(imported.function, **settings)
    return Region(nodes, imported, _remembered[key], device)
