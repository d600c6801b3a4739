"""Trains word vectors on Python's own help, by skip-gram with negative sampling.

    python examples/word_vectors.py
    torchrun --standalone --nproc-per-node 2 examples/word_vectors.py

Under torchrun each rank holds a share of both tables, and takes a share of each batch.
"""

import argparse
import re
from pydoc_data.topics import topics

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.distributed.device_mesh import init_device_mesh

import idxc

WIDTH, WINDOW, NEGATIVES, BATCH = 32, 3, 5, 1536


class SkipGram(nn.Module):
    def __init__(self, words):
        super().__init__()
        self.centre = nn.Embedding(words, WIDTH, sparse=True)
        self.context = nn.Embedding(words, WIDTH, sparse=True)
        for table in (self.centre, self.context):
            nn.init.normal_(table.weight, std=0.1)

    def forward(self, word, others):
        """The first of each word's others stood near it in the text, and the rest are drawn."""
        scores = (self.centre(word)[:, None] * self.context(others)).sum(-1)
        return (F.softplus(-scores[:, 0]) + F.softplus(scores[:, 1:]).sum(1)).mean()


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--steps", type=int, default=1000)
    steps, numbers = parser.parse_args().steps, {}
    words = re.findall(r"\w+", " ".join(topics.values()).lower())
    text = torch.tensor([numbers.setdefault(word, len(numbers)) for word in words])
    frequencies = text.bincount() ** 0.75

    torch.manual_seed(0)
    model, rank, ranks = SkipGram(len(numbers)), 0, 1
    if dist.is_torchelastic_launched():
        dist.init_process_group("gloo")
        rank, ranks = dist.get_rank(), dist.get_world_size()
        mesh = init_device_mesh("cpu", (ranks,))
        for table in (model.centre, model.context):
            idxc.distributed.shard_rows(table, mesh)
    optimiser = idxc.optim.SparseAdam(model.parameters(), lr=0.01)
    compiled = torch.compile(model, backend="idxc")

    for step in range(steps):
        places = torch.randint(WINDOW, len(text) - WINDOW, (BATCH,))
        distance = torch.randint(1, WINDOW + 1, (BATCH,)) * (2 * torch.randint(2, (BATCH,)) - 1)
        drawn = torch.multinomial(frequencies, BATCH * NEGATIVES, True).view(BATCH, -1)
        others = torch.cat([text[places + distance, None], drawn], 1)
        loss = compiled(text[places][rank::ranks], others[rank::ranks])
        loss.backward()
        optimiser.step()
        optimiser.zero_grad()
        if step % 100 == 0 or step == steps - 1:
            if ranks > 1:
                dist.all_reduce(loss := loss.detach() / ranks)
            if rank == 0:
                print(f"step {step:4}  loss {loss.item():.3f}")

    with torch.no_grad():
        vectors = F.normalize(model.centre(torch.arange(len(numbers))))
    for word in ("integer", "exception", "tuple") if rank == 0 else ():
        nearest = (vectors @ vectors[numbers[word]]).topk(6).indices[1:]
        print(f"{word}: {' '.join(list(numbers)[k] for k in nearest)}")
    if dist.is_initialized():
        dist.destroy_process_group()


if __name__ == "__main__":
    main()
