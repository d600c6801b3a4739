"""A PyG minibatch loop. The counts of nodes and edges change on every step."""

import torch
from torch_geometric.data import Data
from torch_geometric.loader import DataLoader
from torch_geometric.nn import GraphConv, global_mean_pool


class Network(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.conv, self.head = GraphConv(8, 32), torch.nn.Linear(32, 1)

    def forward(self, x, edge_index, batch, graphs):
        x = self.conv(x, edge_index).relu()
        return self.head(global_mean_pool(x, batch, graphs))[:, 0]


def graph(nodes):
    x, edge_index = torch.randn(nodes, 8), torch.randint(nodes, (2, 3 * nodes))
    return Data(x, edge_index, y=x[edge_index[0], :1].mean(0))


torch.manual_seed(0)
loader = DataLoader([graph(10 + k % 17) for k in range(256)], batch_size=32, shuffle=True)
model = Network()
model.compile(backend="idxc")
optimizer, losses = torch.optim.Adam(model.parameters(), lr=0.01), []
for _ in range(10):
    for data in loader:
        # Passing the count of graphs saves reading it back from `batch`.
        predicted = model(data.x, data.edge_index, data.batch, data.num_graphs)
        loss = torch.nn.functional.mse_loss(predicted, data.y)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
print(f"loss {losses[0]:.4f} -> {losses[-1]:.4f}")
