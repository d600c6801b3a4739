"""One of two processes under torchrun. Its arguments are a folder for its weights, and `rest`."""

import copy
import sys
from pathlib import Path

import torch
import torch.distributed as dist
from backend_checks import indexing_ops, profiled
from torch.nn.parallel import DistributedDataParallel


class Network(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.table = torch.nn.Embedding(11, 4)
        # Large enough to fill a bucket, at whose edge Dynamo splits the graph.
        self.late = torch.nn.Embedding(70_000, 4)
        self.layers = torch.nn.ModuleList(torch.nn.Linear(4, 4) for _ in range(2))

    def forward(self, ids, source, target):
        x = self.table(ids)
        for layer in self.layers:
            x = torch.zeros_like(x).index_add(0, target, layer(x)[source])
        return (x + self.late(ids)).square().mean()


def batch(rank, step):
    generator = torch.Generator().manual_seed(10 * step + rank)
    ids, source, target = (
        torch.randint(bound, (count,), generator=generator)
        for bound, count in ((11, 9), (9, 30), (9, 30))
    )
    return ids, source, target


def main():
    dist.init_process_group("gloo")
    rank = dist.get_rank()
    torch.manual_seed(0)
    model = Network()
    parallel = DistributedDataParallel(model, bucket_cap_mb=1)
    ours = torch.compile(parallel, backend="idxc", options={"rest": sys.argv[2], "strict": True})
    exact = copy.deepcopy(model).double()
    optimisers = [torch.optim.SGD(m.parameters(), lr=1e-3) for m in (model, exact)]
    for step in range(3):
        ours(*batch(rank, step)).backward()
        (sum(exact(*batch(other, step)) for other in range(2)) / 2).backward()
        for found, wanted in zip(model.parameters(), exact.parameters(), strict=True):
            torch.testing.assert_close(found.grad, wanted.grad.float(), atol=1e-4, rtol=1e-4)
        for optimiser in optimisers:
            optimiser.step()
            optimiser.zero_grad()
    assert indexing_ops(lambda: ours(*batch(rank, 0)).backward()) == []
    events = profiled(lambda: ours(*batch(rank, 0)))
    assert sum(event.name == "Compiled" for event in events) == 2
    torch.save(model.state_dict(), Path(sys.argv[1]) / f"rank{rank}.pt")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
