"""Moves the drawing of random tensors into kernels. Torch then draws only a key for each.

The key takes the draw's place in the order of random ops, so a seed, a checkpoint and `fork_rng`
fix the tensor as they fix the key. The rest is pure, and a backward pass computes it again.
"""

from __future__ import annotations

from contextlib import suppress
from typing import Any

import torch
from torch.fx import Graph, Node

from idxc.errors import IdxcError
from idxc.frontend.options import Options
from idxc.frontend.partition.roles import aten, value_of
from idxc.frontend.record.recorder import dropout_mask, with_defaults
from idxc.frontend.rules.draws import BERNOULLI, UNIFORM
from idxc.frontend.rules.registry import overloads
from idxc.runtime.dtypes import dtype_for

_BERNOULLIS = set(overloads("bernoulli_.float bernoulli.p"))
_UNIFORMS = set(overloads("rand rand.generator rand_like"))
_KEYS = torch.iinfo(torch.int64)


def draw_from_keys(graph: Graph, options: Options) -> None:
    """`options` are the whole graph's. A checkpoint's two runs may be carved differently, and must
    still agree on which draws these are.
    """
    if not options.takes_all or options.has_eagers_numbers:
        return
    for node in list(graph.nodes):
        if found := _keyed(node):
            _replace(node, *found)


def _keyed(node: Node) -> tuple[Any, list[float]] | None:
    """The op that can stand for the node, with its numbers."""
    op, p = node.target, None
    if op is dropout_mask:
        p = 1 - node.args[1] if isinstance(node.args[1], int | float) else None
    elif op in _BERNOULLIS or op in _UNIFORMS:
        given = with_defaults(op, node.args, node.kwargs)
        if given.get("generator") is not None or given.get("pin_memory"):
            return None
        p = given.get("p")
    else:
        return None
    if not _fits_kernel(value_of(node)):
        return None
    if op in _UNIFORMS:
        return (UNIFORM, []) if value_of(node).is_floating_point() else None
    # Torch raises the error of a bad probability.
    return (BERNOULLI, [float(p), 1.0]) if isinstance(p, int | float) and 0 <= p <= 1 else None


def _fits_kernel(fake: torch.Tensor) -> bool:
    """A scalar costs torch no more to draw than a key."""
    with suppress(IdxcError):
        dtype_for(fake.dtype)
        return fake.dim() > 0 and fake.layout is torch.strided and (fake.is_cpu or fake.is_cuda)
    return False


def _replace(node: Node, op: Any, numbers: list[float]) -> None:
    graph, fake, blanks = node.graph, value_of(node), node.all_input_nodes
    with graph.inserting_before(node):
        kind = {"dtype": torch.int64, "device": fake.device}
        key = graph.call_function(aten.randint.low, (_KEYS.min, _KEYS.max, [1]), kind)
    key.meta["val"] = aten.new_empty.default(fake, [1], dtype=torch.int64)
    key.meta["stack_trace"] = node.meta.get("stack_trace")
    unused = []
    match [*node.users]:
        # Dropout scales its mask. Folded in, that is a constant rather than a division for each.
        case [Node(args=(_, float(divisor))) as user] if op is BERNOULLI and divisor > 0:
            if user.target is aten.div.Scalar and value_of(user).dtype == fake.dtype:
                unused, node, numbers = [node], user, [numbers[0], divisor]
    node.target, node.kwargs = op, {}
    node.args = key, [*fake.shape], *numbers, fake.dtype
    for dead in (*unused, *blanks):
        graph.erase_node(dead)
