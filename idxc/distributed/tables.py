"""`nn.Embedding` and `nn.EmbeddingBag`, with each rank holding only its rows."""

from __future__ import annotations

from functools import cache
from typing import Any, TypeVar, cast

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Shard, distribute_tensor

from idxc.api.function import PureFunction
from idxc.distributed.exchange import ORIGIN, Fetch, find_route
from idxc.errors import ArgumentError, UnsupportedError
from idxc.frontend.compiled import target_for
from idxc.optim.shards import first_row
from idxc.runtime.occupied import occupied, segments_of

Table = TypeVar("Table", nn.Embedding, nn.EmbeddingBag)
# Each block of rows has a seed of its own, so that a table is the same on any number of ranks.
_SEEDED_ROWS = 4096


def shard_rows(table: Table, device_mesh: DeviceMesh) -> Table:
    """Gives the table a weight that is a `Shard(0)` DTensor, and returns it. Every rank calls it.

    The rows are those of the mesh's first rank. A table on the `meta` device is never whole: each
    rank draws its own rows.
    """
    if not isinstance(table, nn.Embedding | nn.EmbeddingBag):
        kind = type(table).__name__
        raise ArgumentError(f"shard_rows takes an nn.Embedding or nn.EmbeddingBag, not a {kind}")
    if isinstance(table.weight, DTensor):
        raise ArgumentError("shard_rows: the table's weight is already a DTensor")
    if not isinstance(device_mesh, DeviceMesh) or device_mesh.ndim != 1:
        raise ArgumentError('shard_rows needs a device_mesh of one dimension, such as mesh["dp"]')
    if table.scale_grad_by_freq:
        raise UnsupportedError("shard_rows: the option scale_grad_by_freq is not supported")
    whole = table.weight.detach()
    if whole.is_meta:
        kind_of_rows: dict[str, Any] = {"dtype": whole.dtype, "placements": [Shard(0)]}
        weight = torch.distributed.tensor.empty(
            *whole.shape, device_mesh=device_mesh, **kind_of_rows
        )
    else:
        weight = distribute_tensor(whole, device_mesh, [Shard(0)])
    table.weight = nn.Parameter(weight, table.weight.requires_grad)
    table.__class__ = _sharded_class(cast(Any, type(table)))
    if whole.is_meta:
        table.reset_parameters()
    return table


def _rows(rows: Tensor, places: Tensor) -> Tensor:
    return F.embedding(places, rows)


def _bags(rows: Tensor, places: Tensor, offsets: Tensor | None, **options: Any) -> Tensor:
    return F.embedding_bag(places, rows, offsets, **options)


_look_up, _look_up_bags = (PureFunction(function, None, True) for function in (_rows, _bags))
_renorm = PureFunction(torch.embedding_renorm_, None, True)


class _Sharded(nn.Module):
    weight: Any
    padding_idx: int | None
    max_norm: float | None
    norm_type: float
    sparse: bool

    @torch.no_grad()
    def reset_parameters(self) -> None:
        shard, first = self.weight.to_local(), first_row(self.weight)
        seed = torch.randint(2**31, (), device="cpu").to(shard.device)
        dist.broadcast(seed, group=self.weight.device_mesh.get_group(), group_src=0)
        generator, base = torch.Generator(shard.device), int(seed)
        for start in range(first - first % _SEEDED_ROWS, first + len(shard), _SEEDED_ROWS):
            generator.manual_seed(base + start // _SEEDED_ROWS)
            block = shard.new_empty(_SEEDED_ROWS, shard.shape[1]).normal_(generator=generator)
            own = shard[max(start - first, 0) : start - first + _SEEDED_ROWS]
            own.copy_(block[max(first - start, 0) :][: len(own)])
        if self.padding_idx is not None and 0 <= self.padding_idx - first < len(shard):
            shard[self.padding_idx - first] = 0

    def _fetch(self, ids: Tensor, *others: Any) -> tuple[Tensor, Tensor]:
        """The distinct rows after a spare one, and each id's place there. Padding has the spare."""
        weight, failure, bad_id = self.weight, None, None
        device, wanted = weight.device, torch.empty(0, dtype=torch.int64, device=weight.device)
        try:
            self._check(ids, *others)
        except Exception as error:
            failure = error
        else:
            lowest, highest = map(int, ids.aminmax()) if ids.numel() else (0, -1)
            bad_id = lowest if lowest < 0 else highest if highest >= len(weight) else None
        if failure is None and bad_id is None:
            target = target_for(device, None).name
            [(wanted, plan)] = occupied(target, [ids.flatten().long()], [len(weight)], ORIGIN)
        route = find_route(weight, wanted, failure, bad_id)

        places, spare = segments_of(target, plan).view(ids.shape) + 1, None
        if self.padding_idx is not None and len(at := (wanted == self.padding_idx).nonzero()):
            places, spare = places.masked_fill(ids == self.padding_idx, 0), int(at)
        if self.max_norm is not None and len(route.ids):
            with torch.no_grad():
                _renorm(weight.to_local(), route.ids, self.max_norm, self.norm_type)
        return Fetch.apply(weight, route, spare, self.padding_idx, self.sparse), places

    def _check(self, ids: Tensor, *others: Any) -> None:
        """Whatever can fail on one rank must fail before the exchange."""
        if not isinstance(ids, Tensor) or ids.dtype not in (torch.int32, torch.int64):
            raise ArgumentError(f"{ORIGIN}: the ids must be a tensor of int32 or int64")
        for tensor in (ids, *others):
            if tensor is not None and tensor.device != self.weight.device:
                places = f"{tensor.device}, but its rows are on {self.weight.device}"
                raise ArgumentError(f"{ORIGIN}: an input is on {places}")


class ShardedEmbedding(_Sharded, nn.Embedding):
    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def forward(self, input: Tensor) -> Any:
        return _look_up(*self._fetch(input))


class ShardedEmbeddingBag(_Sharded, nn.EmbeddingBag):
    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def forward(
        self, input: Tensor, offsets: Tensor | None = None, per_sample_weights: Tensor | None = None
    ) -> Any:
        rows, places = self._fetch(input, offsets, per_sample_weights)
        if not input.numel():  # torch refuses some empty batches, but this rank must take part
            count = len(input) if offsets is None else len(offsets) - self.include_last_offset
            return rows[:1].expand(max(count, 0), -1) * 1
        return _look_up_bags(
            rows,
            places,
            None if offsets is None else offsets.to(places.dtype),
            mode=self.mode,
            per_sample_weights=per_sample_weights,
            include_last_offset=self.include_last_offset,
            padding_idx=None if self.padding_idx is None else 0,
        )

    def _check(self, ids: Tensor, *others: Any) -> None:
        super()._check(ids, *others)
        offsets, weights = others
        if (ids.dim(), offsets is None) not in ((1, False), (2, True)):
            raise ArgumentError(f"{ORIGIN}: bags are a matrix of ids, or a vector with offsets")
        if offsets is not None:
            is_index = offsets.dim() == 1 and offsets.dtype in (torch.int32, torch.int64)
            bounds = F.pad(offsets, (0, 1), value=len(ids)) if is_index else None
            if bounds is None or bounds[0] != 0 or (bounds.diff() < 0).any():
                complaint = f"start at 0, never decrease, and be at most {len(ids)}"
                raise ArgumentError(f"{ORIGIN}: the offsets must be integers that {complaint}")
        wanted = ids.shape, self.weight.dtype, "sum"
        if weights is not None and (weights.shape, weights.dtype, self.mode) != wanted:
            complaint = "need the ids' shape, the table's dtype and the mode \"sum\""
            raise ArgumentError(f"{ORIGIN}: per_sample_weights {complaint}")


@cache
def _sharded_class(kind: type[nn.Module]) -> Any:
    """A subclass keeps its own methods, and finds the sharded ones through `super()`."""
    ours = ShardedEmbedding if issubclass(kind, nn.Embedding) else ShardedEmbeddingBag
    return ours if issubclass(ours, kind) else type(kind.__name__, (kind, ours), {})
