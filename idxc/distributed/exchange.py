"""Fetches distinct rows from the ranks that own them, and sends their gradients back."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.autograd import Function
from torch.autograd.function import once_differentiable
from torch.distributed.tensor import DTensor

from idxc.errors import ArgumentError, IndexRangeError
from idxc.frontend.coalesce import merge_duplicates, sparse_rows
from idxc.frontend.compiled import target_for
from idxc.library.group_select import group_index_select
from idxc.optim.shards import first_row, rows_per_rank

ORIGIN = "a sharded table"
_BAD_ID, _BAD_INPUT = 1, 2


@dataclass(frozen=True)
class Route:
    """Which rows pass between the ranks in one lookup."""

    group: dist.ProcessGroup
    asked: list[int]  # how many rows this rank asks of each
    served: list[int]  # how many each asks of this one
    ids: Tensor  # of those, within this rank's shard

    def fetch(self, rows: Tensor, into: Tensor) -> None:
        dist.all_to_all_single(into, rows, self.asked, self.served, self.group)

    def send_back(self, gradient: Tensor) -> Tensor:
        received = gradient.new_empty(len(self.ids), gradient.shape[1])
        dist.all_to_all_single(received, gradient.contiguous(), self.served, self.asked, self.group)
        return received


def find_route(
    weight: DTensor, wanted: Tensor, failure: Exception | None, bad_id: int | None
) -> Route:
    """`wanted` increases. A fault travels with the counts, so that every rank raises, and no rank
    is left waiting for another.
    """
    mesh, share = weight.device_mesh, rows_per_rank(weight)
    group, starts = mesh.get_group(), torch.arange(mesh.size() + 1, device=wanted.device) * share
    asked = torch.searchsorted(wanted, starts).diff().tolist()
    fault = _BAD_ID if bad_id is not None else _BAD_INPUT if failure else 0
    told = wanted.new_tensor([[count, fault, bad_id or 0] for count in asked])
    dist.all_to_all_single(heard := torch.empty_like(told), told, group=group)
    served, faults, values = heard.t().tolist()
    if failure:
        raise failure
    for rank, (fault, value) in enumerate(zip(faults, values, strict=True)):
        if fault == _BAD_ID:
            raise IndexRangeError.of(f"{ORIGIN}, on rank {rank}", value, len(weight))
        if fault:
            raise ArgumentError(f"{ORIGIN}: the input on rank {rank} is wrong, as its error says")
    within = (wanted % share).to(torch.int32 if share < 2**31 else torch.int64)
    ids = within.new_empty(sum(served))
    dist.all_to_all_single(ids, within, served, asked, group)
    return Route(group, asked, served, ids.long())


class Fetch(Function):
    """A spare row, and then the rows that were asked for. The spare one has no gradient.

    It is a copy of the row at `spare` among those, or else zeros.
    """

    @staticmethod
    def forward(
        ctx: Any,
        weight: DTensor,
        route: Route,
        spare: int | None,
        padding: int | None,
        is_sparse: bool,
    ) -> Tensor:
        ctx.weight, ctx.route, ctx.padding, ctx.is_sparse = weight, route, padding, is_sparse
        shard = weight.to_local().detach()
        rows = shard.new_empty(1 + sum(route.asked), shard.shape[1])
        route.fetch(group_index_select([shard], [route.ids])[0], rows[1:])
        rows[0] = 0 if spare is None else rows[1 + spare]
        return rows

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> Any:
        weight, ids, values = ctx.weight, ctx.route.ids, ctx.route.send_back(gradient[1:])
        shard, first, height = weight.to_local(), first_row(weight), len(weight)
        ids = ids + first
        if ctx.padding is not None:
            ids = ids.masked_fill(ids == ctx.padding, height)
        ids, sums = merge_duplicates(ids, values, height + 1, ORIGIN, target_for(ids.device, None))
        # A DTensor cannot be sparse, so this is a plain tensor with only the rank's own rows.
        own = sparse_rows(ids, sums.div_(weight.device_mesh.size()), height, is_padded=True)
        if not ctx.is_sparse:
            local = torch.zeros_like(shard).index_copy_(0, own.indices()[0] - first, own.values())
            layout = {"shape": weight.shape, "stride": weight.stride()}
            own = DTensor.from_local(local, weight.device_mesh, weight.placements, **layout)
        return own, None, None, None, None
