"""How a step's cost follows a table's size: `python -m idxc.bench.tables`.

Under `torchrun` it counts instead the bytes that each rank of a sharded table sends and holds.
"""

from __future__ import annotations

from collections.abc import Callable
from itertools import cycle
from typing import Any
from unittest.mock import patch

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import init_device_mesh

from idxc import optim
from idxc.bench.harness import keep_freed_memory, peak_bytes, time_in_turns
from idxc.bench.zoo.example import FRESH_BATCHES
from idxc.bench.zoo.indices import zipf
from idxc.distributed import shard_rows
from idxc.optim.shards import local

HEIGHTS, WIDTH, SAMPLES, BAG = (250_000, 2_500_000), 64, 2048, 20


def _batches(height: int) -> list[Tensor]:
    """The same draws for each height, spread over the table, so that as many are distinct."""
    places = torch.randperm(height, generator=torch.Generator().manual_seed(0))
    torch.manual_seed(dist.get_rank() if dist.is_initialized() else 0)
    draws = (zipf(HEIGHTS[0], SAMPLES * BAG, 1.05) for _ in range(FRESH_BATCHES))
    return [places[ids].view(SAMPLES, BAG) for ids in draws]


def _step(table: nn.Module, optimiser: Any, batches: list[Tensor]) -> Callable[[], None]:
    run, feed = torch.compile(table, backend="idxc"), cycle(batches)

    def step() -> None:
        run(next(feed)).square().mean().backward()
        optimiser.step()
        optimiser.zero_grad()

    return step


def scaling() -> None:
    keep_freed_memory()
    tables = {n: nn.EmbeddingBag(n, WIDTH, mode="sum", sparse=True) for n in HEIGHTS}
    for name in optim.__all__:
        steps = {
            f"{height:,} rows": _step(
                table, getattr(optim, name)(table.parameters()), _batches(height)
            )
            for height, table in tables.items()
        }
        for step in [*steps.values()] * FRESH_BATCHES:
            step()
        for label, seconds in time_in_turns(steps, 2).items():
            megabytes = peak_bytes(steps[label]) / 1e6
            print(f"{name:16}{label:>16}{1e3 * seconds:8.2f} ms{megabytes:7.1f} MB")


def traffic() -> None:
    dist.init_process_group("gloo")
    rank, mesh = dist.get_rank(), init_device_mesh("cpu", (dist.get_world_size(),))
    table = shard_rows(
        nn.EmbeddingBag(HEIGHTS[1], WIDTH, mode="sum", sparse=True, device="meta"), mesh
    )
    optimiser, batches = optim.RowwiseAdagrad(table.parameters()), _batches(HEIGHTS[1])
    with patch.object(dist, "all_to_all_single", wraps=dist.all_to_all_single) as exchange:
        _step(table, optimiser, batches)()
    sent = 0
    for call in exchange.call_args_list:
        data = call.args[1]
        own = call.args[3][rank] if len(call.args) > 2 else 1
        sent += data.nbytes - data[:own].nbytes
    held = sum(local(t).nbytes for t in (table.weight, optimiser.state[table.weight]["sum"]))
    distinct = f"{len(batches[0].unique()):,} distinct ids of {batches[0].numel():,}"
    print(f"rank {rank}: {distinct}; sends {sent / 1e6:.2f} MB a step; holds {held / 1e6:.0f} MB")
    dist.destroy_process_group()


if __name__ == "__main__":
    (traffic if dist.is_torchelastic_launched() else scaling)()
