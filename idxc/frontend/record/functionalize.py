"""How a write in place is said without mutation: the op's pure twin, and each view's inverse."""

from __future__ import annotations

from collections.abc import Sequence
from functools import cache
from typing import Any

import torch

from idxc.frontend.strides import inverse
from idxc.torch_private import OpOverload, schema_of

aten = torch.ops.aten
_RESHAPES = {"view", "_unsafe_view", "_reshape_alias", "unsqueeze", "squeeze", "alias", "view_of"}


def name_of(op: OpOverload) -> str:
    """`add` for `aten.add.Tensor`."""
    return str(op.overloadpacket.__name__)


def writes_first(op: OpOverload) -> bool:
    arguments = schema_of(op).arguments
    return bool(arguments and arguments[0].alias_info and arguments[0].alias_info.is_write)


def out_names(op: OpOverload) -> list[str]:
    return [argument.name for argument in schema_of(op).arguments if argument.is_out]


@cache
def pure_twin(op: OpOverload) -> OpOverload | None:
    """`add.Tensor` for `add_.Tensor` and for `add.out`."""

    def inputs(overload: OpOverload, keywords: bool) -> list[str]:
        arguments = schema_of(overload).arguments
        return [str(a.type) for a in arguments if not a.is_out and (keywords or not a.kwarg_only)]

    name = name_of(op)
    name = name.replace("__i", "__") if name.startswith("__") else name.removesuffix("_")
    packet = getattr(getattr(torch.ops, op.namespace), name, None)
    twins: list[OpOverload] = [getattr(packet, o) for o in packet.overloads()] if packet else []
    # A factory's `out` stands for its dtype and device, so its keywords differ.
    for keywords in (True, False):
        for twin in twins:
            if not schema_of(twin).is_mutable and inputs(twin, keywords) == inputs(op, keywords):
                return twin
    return None


def undo_view(
    op: OpOverload, arguments: Sequence[Any], piece: int | None, parent: torch.Tensor
) -> tuple[OpOverload, bool, Sequence[Any]] | None:
    """The op that gives the parent from the view's new value, whether it first takes the old
    parent, and its other arguments. `arguments` are the view's, after its tensor.
    """
    name = name_of(op)
    if name in _RESHAPES or name == "expand":  # A write to a true expansion is refused earlier.
        return aten._unsafe_view.default, False, [list(parent.shape)]
    if name in ("t", "transpose") and op.namespace == "aten":
        return op, False, arguments
    if name == "permute":
        return op, False, [list(inverse([dim % parent.dim() for dim in arguments[0]]))]
    if name in ("select", "slice", "diagonal"):
        return getattr(aten, f"{name}_scatter").default, True, arguments
    if name == "unbind":
        return aten.select_scatter.default, True, [arguments[0], piece]
    if name in ("split", "split_with_sizes") and piece is not None:
        sizes, dim = arguments
        start = sizes * piece if name == "split" else sum(sizes[:piece])
        return aten.slice_scatter.default, True, [dim, start, None, 1]
    return None
