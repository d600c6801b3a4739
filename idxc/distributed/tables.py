"""`nn.Embedding` and `nn.EmbeddingBag`, with each rank holding only its rows."""

from __future__ import annotations

import gc
import sys
from collections.abc import Callable
from functools import cache, partial
from typing import Any, TypeVar, cast

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Shard, distribute_tensor

from idxc import torch_private as private
from idxc.api.function import PureFunction
from idxc.distributed.exchange import ORIGIN, Request, offsets_error
from idxc.distributed.sharing import NEW_TABLES, Lookup, look_up, mesh_of
from idxc.errors import ArgumentError, UnsupportedError
from idxc.frontend.split import late
from idxc.optim.shards import first_row
from idxc.torch_private.dynamo import is_tracing_for_us

Table = TypeVar("Table", nn.Embedding, nn.EmbeddingBag)
# Each block of rows has a seed of its own, so that a table is the same on any number of ranks.
_SEEDED_ROWS = 4096
_is_tracing_for_us = torch.compiler.assume_constant_result(is_tracing_for_us)


def shard_rows(table: Table, device_mesh: DeviceMesh, *, share_exchanges: bool = True) -> Table:
    """Gives the table a weight that is a `Shard(0)` DTensor, and returns it. Every rank calls it.

    The rows are those of the mesh's first rank. A table on the `meta` device is never whole: each
    rank draws its own rows. Any table that is tied to this one is sharded with it.

    With `share_exchanges=False`, a lookup never waits to share its exchange with later ones.
    """
    if isinstance(table, private.ModuleProxy) or not isinstance(
        table, nn.Embedding | nn.EmbeddingBag
    ):
        kind = type(table).__name__
        raise ArgumentError(f"shard_rows takes an nn.Embedding or nn.EmbeddingBag, not a {kind}")
    if isinstance(table, _Sharded) and mesh_of(table) == device_mesh:  # through a tie
        table.shares_exchanges = share_exchanges
        return table
    if isinstance(table.weight, DTensor):
        raise ArgumentError("shard_rows: the table's weight is already a DTensor")
    if not isinstance(device_mesh, DeviceMesh) or device_mesh.ndim != 1:
        raise ArgumentError('shard_rows needs a device_mesh of one dimension, such as mesh["dp"]')
    tables = _tied_tables(table)
    if any(each.scale_grad_by_freq for each in tables):
        raise UnsupportedError("shard_rows: the option scale_grad_by_freq is not supported")
    whole = table.weight.detach()
    if whole.is_meta:
        kind_of_rows: dict[str, Any] = {"dtype": whole.dtype, "placements": [Shard(0)]}
        weight = torch.distributed.tensor.empty(
            *whole.shape, device_mesh=device_mesh, **kind_of_rows
        )
    else:
        weight = distribute_tensor(whole, device_mesh, [Shard(0)])
    parameter = nn.Parameter(weight, table.weight.requires_grad)
    for each in tables:
        each.__class__ = _sharded_class(cast(Any, type(each)))
        each.weight, each.shares_exchanges = parameter, share_exchanges
        each.enrol()
    if whole.is_meta:
        table.reset_parameters()
    return table


def _tied_tables(table: nn.Module) -> list[Any]:
    """All that have this one's weight. It refuses if anything else would go on with the old one.

    A parameter does not know who holds it, and cannot turn into a DTensor in place.
    """
    if sys.getrefcount(table.weight) <= 2:  # the table's and this call's, so no search is needed
        return [table]
    gc.collect()
    weight, tables = table.weight, [table]
    for holder in gc.get_objects():
        kind = type(holder)
        if issubclass(kind, torch.optim.Optimizer):
            groups = vars(holder).get("param_groups", ())
            if any(parameter is weight for group in groups for parameter in group["params"]):
                raise ArgumentError(
                    f"shard_rows: an optimiser ({kind.__name__}) already holds the table's weight, "
                    "which sharding replaces: make the optimiser afterwards"
                )
        elif issubclass(kind, nn.Module) and holder is not table:
            own = private.own_parameters(holder)
            for name in (name for name, parameter in own.items() if parameter is weight):
                if own is private.own_parameters(table):  # a proxy of the table
                    continue
                if name != "weight" or not issubclass(kind, nn.Embedding | nn.EmbeddingBag):
                    raise UnsupportedError(
                        f"shard_rows: the table's weight is tied to {kind.__name__}.{name}, "
                        "which cannot use a sharded one"
                    )
                tables.append(holder)
    return tables


def _rows(rows: Tensor, places: Tensor) -> Tensor:
    return F.embedding(places, rows)


def _bags(rows: Tensor, places: Tensor, offsets: Tensor | None, **options: Any) -> Tensor:
    return F.embedding_bag(places, rows, offsets, **options)


_look_up_rows, _look_up_bags = (PureFunction(function, None, True) for function in (_rows, _bags))


class _Sharded(nn.Module):
    weight: Any
    embedding_dim: int
    padding_idx: int | None
    max_norm: float | None
    norm_type: float
    sparse: bool
    shares_exchanges = True  # for a table that was pickled without it

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self.enrol()

    def enrol(self) -> None:
        self._key = late.key_for(self)
        NEW_TABLES.add(self)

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

    def _look_up(self, ids: Tensor, *others: Any) -> Any:
        """idxc's graphs hold the call. Those of other backends break at it."""
        if not (torch.compiler.is_dynamo_compiling() and _is_tracing_for_us()):
            return self.start(ids, *others)
        try:
            self._check(ids, *others)
        except ArgumentError:
            return self.start(ids, *others)
        weight = self.weight
        learns = any(t is not None and t.requires_grad for t in (weight, *others))
        kind = {"dtype": weight.dtype, "device": weight.device, "requires_grad": learns}
        return late.start(self._key, self._shape(ids, *others), kind, ids, *others)

    @private.disable_dynamo  # type: ignore[untyped-decorator]
    def start(self, ids: Tensor, *others: Any) -> Tensor:
        norm = None if self.max_norm is None else (self.max_norm, self.norm_type)
        request = partial(Request, self.weight, self.padding_idx, norm, self.sparse)
        try:
            self._check(ids, *others)
        except Exception as error:  # of which the other ranks must hear
            nothing = torch.empty(0, dtype=torch.int64, device=self.weight.device)
            lookup = Lookup(request(nothing, failure=error), (), _rows)
        else:
            lookup = self._describe(request, _own_copy(ids), *others)
        return look_up(self, lookup, self.shares_exchanges)

    def _describe(self, request: Callable[..., Request], ids: Tensor, *others: Any) -> Lookup:
        def finish(rows: Tensor, places: Tensor, _: None) -> Any:
            return _look_up_rows(rows, places.view(ids.shape))

        return Lookup(request(ids.flatten()), self._shape(ids), finish)

    def _shape(self, ids: Tensor, *others: Any) -> tuple[int, ...]:
        return (*ids.shape, self.embedding_dim)

    def _check(self, ids: Tensor, *others: Any) -> None:
        """Whatever can fail on one rank must fail before the exchange, which checks the values."""
        if not isinstance(ids, Tensor) or ids.dtype not in (torch.int32, torch.int64):
            raise ArgumentError(f"{ORIGIN}: the ids must be a tensor of int32 or int64")
        for tensor in (ids, *others):
            if tensor is not None and tensor.device != self.weight.device:
                places = f"{tensor.device}, but its rows are on {self.weight.device}"
                raise ArgumentError(f"{ORIGIN}: an input is on {places}")


def _own_copy(integers: Tensor) -> Tensor:
    """The caller may write to its tensor before the exchange."""
    return integers.to(torch.int64, copy=True, memory_format=torch.contiguous_format)


class ShardedEmbedding(_Sharded, nn.Embedding):
    def forward(self, input: Tensor) -> Any:
        return self._look_up(input)


class ShardedEmbeddingBag(_Sharded, nn.EmbeddingBag):
    def forward(
        self, input: Tensor, offsets: Tensor | None = None, per_sample_weights: Tensor | None = None
    ) -> Any:
        return self._look_up(input, offsets, per_sample_weights)

    def _shape(self, ids: Tensor, *others: Any) -> tuple[int, ...]:
        count = (ids if others[0] is None else others[0]).shape[0]
        has_end = self.include_last_offset and others[0] is not None and count > 0
        return count - 1 if has_end else count, self.embedding_dim

    def _describe(self, request: Callable[..., Request], ids: Tensor, *others: Any) -> Lookup:
        offsets = None if others[0] is None else _own_copy(others[0])
        padding, shape = self.padding_idx, self._shape(ids, *others)
        options = {"mode": self.mode, "include_last_offset": self.include_last_offset}

        def finish(rows: Tensor, places: Tensor, weights: Tensor | None) -> Any:
            if not ids.numel():  # torch refuses some empty batches, but this rank must take part
                nothing = rows.sum(0) if weights is None else rows.sum(0) + weights.sum()
                return nothing.expand(shape).contiguous()
            places, spare = places.view(ids.shape), None
            if padding is not None:  # It gets a spare first row, whose place the host knows.
                rows, spare = F.pad(rows, (0, 0, 1, 0)), 0
                places = (places + 1).masked_fill_(ids == padding, spare)
            return _look_up_bags(
                rows, places, offsets, per_sample_weights=weights, padding_idx=spare, **options
            )

        return Lookup(request(ids.flatten(), offsets), shape, finish, others[1])

    def _check(self, ids: Tensor, *others: Any) -> None:
        super()._check(ids, *others)
        offsets, weights = others
        if (ids.dim(), offsets is None) not in ((1, False), (2, True)):
            raise ArgumentError(f"{ORIGIN}: bags are a matrix of ids, or a vector with offsets")
        if offsets is not None:
            is_index = offsets.dim() == 1 and offsets.dtype in (torch.int32, torch.int64)
            if not is_index or (len(ids) and not len(offsets)):
                raise offsets_error(len(ids))
        wanted = ids.shape, self.weight.dtype, "sum"
        if weights is not None and (weights.shape, weights.dtype, self.mode) != wanted:
            complaint = "need the ids' shape, the table's dtype and the mode \"sum\""
            raise ArgumentError(f"{ORIGIN}: per_sample_weights {complaint}")


@cache
def _sharded_class(kind: type[nn.Module]) -> Any:
    """A subclass keeps its own methods, and finds the sharded ones through `super()`."""
    ours = ShardedEmbedding if issubclass(kind, nn.Embedding) else ShardedEmbeddingBag
    return ours if issubclass(ours, kind) else type(kind.__name__, (kind, ours), {})
