"""Calls whose results arrive late, as a sharded table's do. They gain from starting together.

Dynamo puts `start` in its graph. Its result may be a subclass that only eager code can read, so it
passes through `arrive`, which is put off until as many others as possible have started.
"""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from operator import is_not
from typing import Any, Protocol
from weakref import WeakValueDictionary

import torch
from torch import Tensor
from torch.fx import Graph, Node

from idxc import torch_private as private
from idxc.frontend.split.nodes import (
    LEFT,
    is_tensor_op,
    name_of,
    reason_to_leave,
    written_by,
)

_REASON = "it exchanges rows with other ranks"
# What prepares the arguments of a later call. It writes nothing, and draws no random number.
_PREPARES = """
    getitem select narrow view reshape flatten squeeze unsqueeze contiguous to long int size
    add sub mul mod floordiv clamp arange
""".split()  # noqa: SIM905


class Starter(Protocol):
    def start(self, *arguments: Any) -> Tensor: ...


_starters: WeakValueDictionary[int, Starter] = WeakValueDictionary()


def key_for(starter: Starter) -> Tensor:
    """A tensor for it to keep. As an input of a graph, it lets one graph serve many starters."""
    _starters[id(key := torch.empty(0, device="cpu"))] = starter
    return key


@torch.compiler.allow_in_graph  # type: ignore[untyped-decorator]
def start(key: Tensor, shape: Sequence[int], kind: dict[str, Any], *arguments: Any) -> Tensor:
    """`shape` and `kind` describe the result, as for `torch.empty`."""
    if isinstance(key, private.FakeTensor):
        return torch.empty(shape, **kind).clone()
    return _starters[id(key)].start(*arguments)


def arrive(result: Any) -> Any:
    return result.arrived() if hasattr(result, "arrived") else result


def put_off_arrivals(graph: Graph) -> None:
    started, users = list[Node](), list[Node]()

    def arrive_before(place: Node) -> None:
        for node in started:
            with graph.inserting_before(place):
                arrival = graph.call_function(arrive, (node,))
            node.replace_all_uses_with(arrival, partial(is_not, arrival))
            node.meta[LEFT] = _REASON
            arrival.meta.update(node.meta)
        for node in users:
            place.prepend(node)
        started.clear()
        users.clear()

    for node in list(graph.nodes):
        is_start = node.target is start and LEFT not in node.meta
        if started:
            is_user = any(n in started or n in users for n in node.all_input_nodes)
            is_pure = is_tensor_op(node) and not (written_by(node) or reason_to_leave(node))
            if is_user and is_pure and not is_start and node.op != "output":
                users.append(node)
            elif is_user or node.op == "output" or (users and not (is_start or _prepares(node))):
                arrive_before(node)
        if is_start:
            started.append(node)


def _prepares(node: Node) -> bool:
    is_known = name_of(node) in _PREPARES and "out" not in node.kwargs
    return node.op in ("placeholder", "get_attr") or is_known
