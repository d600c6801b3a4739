"""A graph network under FSDP2: `torchrun --nproc-per-node 2 fsdp2.py`."""

import os

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard


class Layer(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.own, self.message = torch.nn.Linear(16, 16), torch.nn.Linear(16, 16)

    def forward(self, x, source, target):
        return self.own(x).index_add(0, target, self.message(x)[source].tanh())


class Network(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = torch.nn.ModuleList([Layer(), Layer()])

    def forward(self, x, source, target):
        for layer in self.layers:
            x = layer(x, source, target)
        return x


device = "cuda" if torch.cuda.is_available() else "cpu"
mesh = init_device_mesh(device, (int(os.environ["WORLD_SIZE"]),))
torch.manual_seed(0)
model = Network()
for layer in model.layers:
    # Layer by layer, so that FSDP2 gathers each one's weights just before it runs.
    layer.compile(backend="idxc")
    fully_shard(layer, mesh=mesh)
fully_shard(model, mesh=mesh)

torch.manual_seed(1 + dist.get_rank())
optimizer, losses = torch.optim.Adam(model.parameters(), lr=0.02), []
for _ in range(30):
    x, (source, target) = torch.randn(100, 16), torch.randint(100, (2, 300))
    x, source, target = x.to(device), source.to(device), target.to(device)
    loss = torch.nn.functional.mse_loss(model(x, source, target), x)
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    losses.append(loss.item())
if dist.get_rank() == 0:
    print(f"loss {losses[0]:.4f} -> {losses[-1]:.4f}")
dist.barrier()  # or a thread of gloo may still be freeing tensors as Python exits
dist.destroy_process_group()
