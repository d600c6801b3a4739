"""Fetches distinct rows from the ranks that own them, and sends their gradients back.

However many lookups share it, a fetch is three all-to-alls (counts, ids and rows) and a return is
one. Each waits for the device once.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate, chain
from math import prod
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor
from torch.distributed.tensor import DTensor

from idxc.api.function import PureFunction
from idxc.errors import ArgumentError, IndexRangeError
from idxc.jit.coalesce import sparse_rows, sum_by_segment
from idxc.jit.compiled import target_for
from idxc.library.group_select import group_index_select
from idxc.optim.shards import allow_foreign_rows, first_row, rows_per_rank

ORIGIN = "a sharded table"
Counts = Sequence[Sequence[int]]  # of rows: for each tensor, and then for each rank

_renorm = PureFunction(torch.embedding_renorm_, None, True)


@dataclass(frozen=True)
class Request:
    """What one lookup asks for. One whose input is wrong has a `failure`, and no ids."""

    weight: DTensor
    padding: int | None
    norm: tuple[float, float] | None  # `max_norm` and `norm_type`
    is_sparse: bool
    ids: Tensor  # a vector of int64
    offsets: Tensor | None = None  # which are only checked
    failure: Exception | None = None


@dataclass(frozen=True)
class Route:
    """Which rows pass between the ranks in one lookup."""

    request: Request
    asked: Sequence[int]  # how many rows this rank asks of each
    served: Sequence[int]  # how many each asks of this one
    ids: Tensor  # of those, within this rank's shard


class Fetched(NamedTuple):
    route: Route
    rows: Tensor  # one for each distinct id
    places: Tensor  # of each id among them


def offsets_error(count: int) -> ArgumentError:
    complaint = f"start at 0, never decrease, and be at most {count}"
    return ArgumentError(f"{ORIGIN}: the offsets must be integers that {complaint}")


def fetch(group: dist.ProcessGroup, requests: Sequence[Request], room: int) -> list[Fetched]:
    """Serves as many of the first requests as every rank has brought, which is at most `room`.

    A fault travels with the counts, so that every rank raises, and none is left waiting.
    """
    ranks, ids = group.size(), torch.cat([request.ids for request in requests])
    heights = [len(request.weight) for request in requests]
    shares = [rows_per_rank(request.weight) for request in requests]
    lengths = [len(request.ids) for request in requests]
    which, (height, share, base) = _spread(ids, lengths, heights, shares, _bases(heights))
    is_bad = (ids < 0) | (ids >= height)
    cuts = [
        [start + min(rank * rows, end) for rank in range(ranks + 1)]
        for start, rows, end in zip(_bases(heights), shares, heights, strict=True)
    ]
    wanted, places, marks = _distinct(base + ids.masked_fill(is_bad, 0), ids % share, cuts)
    places -= marks[:, 0][which]

    faults = [_like(ids, [len(requests)]), *_first(is_bad, room, which, ids)]
    faults.append(_first_bad_input(requests, room))
    asking = F.pad(marks.diff().t(), (0, room - len(requests)))
    told = torch.cat([torch.cat(faults).expand(ranks, -1), asking], 1)
    dist.all_to_all_single(heard := torch.empty_like(told), told, group=group)
    own, others = torch.stack([told, heard]).mT.tolist()
    count = min(others[0])
    _raise_faults(requests[:count], group.rank(), *others[1:4])

    asked, served = own[4:][:count], others[4:][:count]
    totals = list(map(sum, asked))
    wanted = wanted[: sum(totals)].to(torch.int32 if max(shares[:count]) < 2**31 else torch.int64)
    local_ids = [part.long() for part in _all_to_all(group, wanted.split(totals), asked, served)]
    routes = list(map(Route, requests, asked, served, local_ids))
    shards = [route.request.weight.to_local().data for route in routes]
    for route, shard in zip(routes, shards, strict=True):
        if route.request.norm and len(route.ids):
            _renorm(shard, route.ids, *route.request.norm)
    rows = _all_to_all(group, group_index_select(shards, local_ids), served, asked)
    return list(map(Fetched, routes, rows, places.split(lengths)))


def _first_bad_input(requests: Sequence[Request], none: int) -> Tensor:
    failed = next((n for n, request in enumerate(requests) if request.failure), none)
    lists = [r.ids[:0] if r.offsets is None else r.offsets for r in requests]
    offsets = torch.cat(lists)
    which, [end] = _spread(offsets, list(map(len, lists)), [len(r.ids) for r in requests])
    is_bad = torch.where(_changes(which), offsets != 0, offsets < offsets.roll(1)) | (offsets > end)
    return _first(is_bad, none, which)[0].clamp(max=failed)


def _raise_faults(
    requests: Sequence[Request], rank: int, bad_ids: list[int], values: list[int], inputs: list[int]
) -> None:
    """For each rank, the first request with a bad id, that id, and the first with a wrong input."""
    if inputs[rank] < len(requests):
        request = requests[inputs[rank]]
        raise request.failure or offsets_error(len(request.ids))
    for other, (bad_id, value, wrong) in enumerate(zip(bad_ids, values, inputs, strict=True)):
        if wrong < len(requests):
            raise ArgumentError(f"{ORIGIN}: the input on rank {other} is wrong, as its error says")
        if bad_id < len(requests):
            height = len(requests[bad_id].weight)
            raise IndexRangeError.of(f"{ORIGIN}, on rank {other}", value, height)


def send_back(
    group: dist.ProcessGroup, routes: Sequence[Route], gradients: Sequence[Tensor | None]
) -> list[Tensor | None]:
    """Each weight's gradient, from those of the fetched rows. A rank has None for the rows that
    its loss does not depend on, and a weight gets None if every rank has.
    """
    ranks, weights = group.size(), [route.request.weight for route in routes]
    ids, shards = torch.cat([route.ids for route in routes]), [w.to_local() for w in weights]
    sent = [
        shard.new_zeros(sum(route.asked), shard.shape[1]) if gradient is None else gradient
        for route, shard, gradient in zip(routes, shards, gradients, strict=True)
    ]
    has_gradients = _like(ids, [gradient is not None for gradient in gradients])
    news = torch.cat([has_gradients, _may_overflow(sent, ranks)]).expand(ranks, -1)
    asked, served, ones = [r.asked for r in routes], [r.served for r in routes], [1] * ranks
    *received, heard = _all_to_all(group, [*sent, news], [*asked, ones], [*served, ones])

    # Padding, and rows that a rank sent only to keep in step, go to a spare row past the last.
    heights, lengths = list(map(len, weights)), list(map(sum, served))
    paddings = [-1 if r.request.padding is None else r.request.padding for r in routes]
    columns = heights, paddings, list(map(first_row, weights)), _bases(heights)
    which, (height, padding, first, base) = _spread(ids, lengths, *columns)
    is_sent = heard[:, :-1].t().flatten()[_spread(ids, [*chain(*served)])[0]].bool()
    ids = torch.where(is_sent & (ids + first != padding), ids + first, height)
    cuts = [[b, b + h, b + h + 1] for b, h in zip(_bases(heights), heights, strict=True)]
    distinct, places, marks = _distinct(base + ids, ids, cuts)
    places -= marks[:, 0][which]
    *numbers, may_overflow = torch.cat([marks.flatten(), heard.amax(0)]).tolist()

    found: dict[int, tuple[Tensor, Tensor]] = {}
    target = target_for(ids.device, None)
    for n, (values, segments) in enumerate(zip(received, places.split(lengths), strict=True)):
        if numbers[marks.numel() + n]:
            start, spare, end = numbers[3 * n : 3 * n + 3]
            sums = sum_by_segment(values, segments, end - start, target)
            found[n] = distinct[start:spare], sums[: spare - start].div_(ranks)
    if may_overflow:
        _share_overflows(group, weights, found, [n for n in found if routes[n].request.is_sparse])
    return [
        _gradient(route.request, *found[n]) if n in found else None
        for n, route in enumerate(routes)
    ]


def _may_overflow(gradients: Sequence[Tensor], ranks: int) -> Tensor:
    """Whether a sum of one such value from each rank might not be finite."""
    filled = [gradient for gradient in gradients if gradient.numel()]
    largest = torch.nn.utils.get_total_norm(filled or [gradients[0].new_zeros(1)], torch.inf)
    limit = min(torch.finfo(gradient.dtype).max for gradient in gradients)
    return (largest < limit / ranks).logical_not().long().view(1)


def _share_overflows(
    group: dist.ProcessGroup,
    weights: Sequence[DTensor],
    found: dict[int, tuple[Tensor, Tensor]],
    sparse: Sequence[int],
) -> None:
    """Every rank's gradient gets the table's first row that is not finite, if there is one.

    A `GradScaler` looks only at its own rank's part of a sparse gradient, and all must skip a step.
    """
    for n in sparse:
        (ids, sums), weight = found[n], weights[n]
        row = F.pad(ids[~sums.isfinite().all(1)], (0, 1), value=len(weight))[:1]
        dist.all_reduce(row, dist.ReduceOp.MIN, group)
        if int(row) < len(weight) and row not in ids:
            ids, order = torch.cat([ids, row]).sort()
            found[n] = ids, F.pad(sums, (0, 0, 0, 1), value=torch.nan)[order]
            allow_foreign_rows(weight)


def _gradient(request: Request, ids: Tensor, sums: Tensor) -> Tensor:
    weight = request.weight
    if request.is_sparse:  # A DTensor cannot be, so this is a plain tensor with the rank's rows.
        return sparse_rows(ids, sums, len(weight))
    local = torch.zeros_like(weight.to_local()).index_copy_(0, ids - first_row(weight), sums)
    layout: dict[str, Any] = {"shape": weight.shape, "stride": weight.stride()}
    return DTensor.from_local(local, weight.device_mesh, weight.placements, **layout)


def _all_to_all(
    group: dist.ProcessGroup, tensors: Sequence[Tensor], sending: Counts, receiving: Counts
) -> list[Tensor]:
    """One collective for tensors of any widths and dtypes, whose rows are in order of rank."""
    widths = [prod(tensor.shape[1:]) * tensor.itemsize for tensor in tensors]
    sent, due = (
        [[count * width for count in counts] for counts, width in zip(each, widths, strict=True)]
        for each in (sending, receiving)
    )
    pieces = [_bytes(tensor).split(sizes) for tensor, sizes in zip(tensors, sent, strict=True)]
    by_rank = [*chain(*zip(*pieces, strict=True))]
    data = torch.cat(by_rank) if len(tensors) > 1 else _bytes(tensors[0])
    incoming, outgoing = (list(map(sum, zip(*sizes, strict=True))) for sizes in (due, sent))
    received = data.new_empty(sum(incoming))
    dist.all_to_all_single(received, data, incoming, outgoing, group)
    joined = [received]
    if len(tensors) > 1:
        arrived = received.split([*chain(*zip(*due, strict=True))])
        joined = [torch.cat(arrived[n :: len(tensors)]) for n in range(len(tensors))]
    return [
        data.view(like.dtype).view(sum(counts), *like.shape[1:])
        for data, like, counts in zip(joined, tensors, receiving, strict=True)
    ]


def _bytes(tensor: Tensor) -> Tensor:
    # The stride of a vector of one element or none can be anything.
    return tensor.contiguous().as_strided([tensor.numel()], [1]).view(torch.uint8)


def _like(tensor: Tensor, numbers: Sequence[Any]) -> Tensor:
    """Integers on the tensor's device. `new_tensor` would wait for it."""
    made = torch.tensor(numbers, dtype=torch.int64, device="cpu")
    return made.to(tensor.device, non_blocking=True)


def _bases(heights: Sequence[int]) -> list[int]:
    """Where each table's keys start, if it has a spare one."""
    return list(accumulate((height + 1 for height in heights[:-1]), initial=0))


def _spread(
    joined: Tensor, lengths: Sequence[int], *columns: Sequence[int]
) -> tuple[Tensor, Sequence[Tensor]]:
    """For each element of a concatenation, the number of its part, and that part's numbers."""
    table = _like(joined, [lengths, *columns])
    which = torch.repeat_interleave(table[0], output_size=len(joined))
    return which, table[1:].index_select(1, which).unbind()


def _changes(values: Tensor) -> Tensor:
    """Where a run of equal values starts. None is negative."""
    return values != F.pad(values, (1, 0), value=-1)[:-1]


def _first(mask: Tensor, none: int, *columns: Tensor) -> list[Tensor]:
    """Each column's element where the mask is first true, or else `none`."""
    place = F.pad(mask.to(torch.uint8), (0, 1), value=1).argmax(0, keepdim=True)
    return [F.pad(column, (0, 1), value=none)[place] for column in columns]


def _distinct(keys: Tensor, names: Tensor, cuts: Counts) -> tuple[Tensor, Tensor, Tensor]:
    """The names of the distinct keys in order, each key's place among them, and how many are
    below each cut. The first is padded to the length of `keys`, so that nothing waits.
    """
    ordered, order = keys.sort()
    below = F.pad(_changes(ordered).cumsum(0), (1, 0))
    places = torch.empty_like(keys).scatter_(0, order, below[1:] - 1)
    marks = below[torch.searchsorted(ordered, _like(keys, cuts))]
    return torch.empty_like(names).scatter_(0, places, names), places, marks
