"""A region: part of a recorded graph, imported as one differentiable idx function."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch.fx import Node
from xdsl.dialects.func import FuncOp

from idxc import torch_private as private
from idxc.dialects.locations import set_name
from idxc.dialects.lookup import lookups_in
from idxc.dialects.volatile import set_exposed, set_volatile
from idxc.frontend.importer.subgraph import Imported, import_subgraph
from idxc.frontend.options import Options
from idxc.frontend.partition.exposure import Exposure, paths
from idxc.frontend.partition.roles import value_of
from idxc.jit.compiled import CompiledModule, Deferred, digest_of, prepare
from idxc.jit.sparse_module import SparseModule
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
    function = imported.function
    volatile = [tuple(exposure.volatile_among(own)) for own in (inputs, outputs)]
    device = value_of(outputs[0]).device
    settings: dict[str, Any] = {"target": options.target, "atomics": options.atomics}
    settings |= {"device": device, "paths": paths(nodes, inputs, outputs)}
    settings["is_separate"] = exposure.can_part(outputs)
    settings["tunes"] = options.tunes
    key = (text := str(function)), *volatile, *settings.values()
    artifact = {"name": "idxc_region", "encoding": "string"}
    private.log_for_trace("artifact", lambda: artifact, payload_fn=lambda: text)

    def prepared() -> FuncOp:
        made = prepare(function)
        set_exposed(set_volatile(made, *volatile))
        for argument, name in zip(made.args, names, strict=False):
            set_name(argument, name)
        return made

    if key not in _remembered or is_instrumented():  # which must see every pass run
        if len(_remembered) >= MAX_REMEMBERED:
            del _remembered[next(iter(_remembered))]
        names = [node.meta.get("name") for node in inputs]
        kind = SparseModule if lookups_in(function) else CompiledModule
        _remembered[key] = kind(Deferred((digest_of(text), *volatile), prepared), **settings)
    return Region(nodes, imported, _remembered[key], device)
