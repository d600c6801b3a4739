"""A region: part of a recorded graph, imported as one differentiable idx function."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from operator import getitem
from typing import Any

import torch
from torch.fx import Node

from idxc import torch_private as private
from idxc.dialects.locations import set_name
from idxc.frontend.importer.subgraph import Imported, import_subgraph
from idxc.frontend.options import Options
from idxc.frontend.partition.roles import aten, tensors_of, value_of
from idxc.frontend.record.recorder import keep_gradient
from idxc.jit.compiled import CompiledModule, Influences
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
    is_whole: bool = False,
) -> Region:
    imported = import_subgraph(nodes, inputs, outputs, is_whole)
    device = value_of(outputs[0]).device
    settings: dict[str, Any] = {"target": options.target, "atomics": options.atomics}
    settings |= {"device": device, "paths": _paths(nodes, inputs, outputs)}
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


def _paths(nodes: Sequence[Node], inputs: Sequence[Node], outputs: Sequence[Node]) -> Influences:
    """For each output, the inputs that eager's autograd joins to it.

    The IR may have lost such a path, as in a gather of no rows, whose gradient is zeros.
    """
    found = {node: frozenset([k]) for k, node in enumerate(inputs) if value_of(node).requires_grad}
    for node in nodes:
        is_float = any(tensor.is_floating_point() for tensor in tensors_of(node))
        is_cut = node.target is getitem and not value_of(node).requires_grad
        if is_float and not is_cut and node.target is not aten.detach.default:
            operands = node.all_input_nodes[node.target is keep_gradient :]
            found[node] = frozenset[int]().union(*(found.get(operand, ()) for operand in operands))
    return tuple(found.get(node, frozenset()) for node in outputs)
