"""Trains a graph attention network twice, in eager torch and with idxc, and compares their speed.

    python examples/train_graph_network.py [--nodes 20000] [--epochs 40]

The task is to find each node's community from noisy features. The model is plain torch, and the
only line that knows of idxc is the call of `torch.compile`.
"""

import argparse
import copy
import statistics
import sys
import time

import torch
import torch.nn.functional as F
from torch import Tensor, nn

COMMUNITIES, FEATURES, HEADS, DEGREE = 8, 64, 8, 6


class Attention(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.values = nn.Linear(FEATURES, FEATURES)
        self.as_source = nn.Linear(FEATURES, HEADS)
        self.as_target = nn.Linear(FEATURES, HEADS)

    def forward(self, x: Tensor, source: Tensor, target: Tensor) -> Tensor:
        values = self.values(x).view(len(x), HEADS, -1)
        score = F.leaky_relu(self.as_source(x)[source] + self.as_target(x)[target], 0.2)
        zeros, where = x.new_zeros(len(x), HEADS), target[:, None].expand_as(score)
        top = zeros.scatter_reduce(0, where, score.detach(), "amax", include_self=False)
        weight = (score - top[target]).exp()
        weight = weight / zeros.index_add(0, target, weight)[target]
        messages = values[source] * weight[:, :, None]
        return torch.zeros_like(values).index_add(0, target, messages).flatten(1)


class Network(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.first, self.second = Attention(), Attention()
        self.classify = nn.Linear(FEATURES, COMMUNITIES)

    def forward(self, x: Tensor, source: Tensor, target: Tensor) -> Tensor:
        x = self.first(x, source, target).relu()
        return self.classify(self.second(x, source, target).relu())


def make_graph(nodes: int) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Four edges in five stay within a community."""
    labels = torch.arange(nodes) % COMMUNITIES
    target, anywhere = torch.randint(nodes, (2, DEGREE * nodes))
    nearby = (anywhere - labels[anywhere] + labels[target]) % nodes
    source = torch.where(torch.rand(len(target)) < 0.8, nearby, anywhere)
    x = 0.15 * torch.randn(COMMUNITIES, FEATURES)[labels] + torch.randn(nodes, FEATURES)
    return x, source, target, labels


def show_progress(name: str, done: int, total: int, note: str) -> None:
    bar = "#" * (30 * done // total)
    if sys.stdout.isatty() or done == total:
        end = "\n" if done == total else ""
        print(f"\r{name:6}[{bar:.<30}] {done}/{total}  {note:40}", end=end, flush=True)


def train(name: str, model: nn.Module, graph: tuple[Tensor, ...], epochs: int) -> float:
    """Trains on half of the nodes, and returns the median seconds of a step."""
    *inputs, labels = graph
    half = len(labels) // 2
    optimiser = torch.optim.Adam(model.parameters(), lr=0.01)
    seconds = []
    show_progress(name, 0, epochs, "starting")
    for epoch in range(1, epochs + 1):
        start = time.perf_counter()
        optimiser.zero_grad()
        scores = model(*inputs)
        loss = F.cross_entropy(scores[:half], labels[:half])
        loss.backward()
        optimiser.step()
        seconds.append(time.perf_counter() - start)
        accuracy = (scores[half:].argmax(1) == labels[half:]).float().mean()
        show_progress(name, epoch, epochs, f"loss {loss:.4f}, held-out accuracy {accuracy:.1%}")
    return statistics.median(seconds)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--nodes", type=int, default=20_000)
    parser.add_argument("--epochs", type=int, default=40)
    parser.add_argument("--rest", choices=("inductor", "eager"), default="eager")
    options = parser.parse_args()
    if options.nodes < 2 or options.epochs < 1:
        parser.error("it takes at least two nodes and one epoch")
    torch.manual_seed(0)
    graph, model = make_graph(options.nodes), Network()
    eager = train("eager", copy.deepcopy(model), graph, options.epochs)
    compiled = torch.compile(model, backend="idxc", options={"rest": options.rest})
    ours = train("idxc", compiled, graph, options.epochs)
    print(f"a step: eager {1e3 * eager:.1f} ms, idxc {1e3 * ours:.1f} ms, {eager / ours:.1f}x")


if __name__ == "__main__":
    main()
