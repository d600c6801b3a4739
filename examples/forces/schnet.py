"""SchNet (Schütt et al., 2017), giving each molecule's energy and the force on each atom.

idxc import schnet.py:make -o schnet.mlir
idxc compile schnet.mlir --library -o lib
cc forces.c -Ilib -Llib -lschnet -lm -pthread -Wl,-rpath,lib -o forces && ./forces
"""

import math

import torch
from torch import nn
from torch.nn.functional import softplus

WIDTH, DEPTH, BASIS, CUTOFF = 64, 3, 20, 5.0


class ShiftedSoftplus(nn.Module):
    def forward(self, x):
        return softplus(x) - math.log(2)


def two_layers(first, last):
    return nn.Sequential(nn.Linear(first, WIDTH), ShiftedSoftplus(), nn.Linear(WIDTH, last))


class SchNet(nn.Module):
    """The energy of each atom."""

    def __init__(self):
        super().__init__()
        self.embedding = nn.Embedding(100, WIDTH)
        self.register_buffer("centres", torch.linspace(0, CUTOFF, BASIS))
        self.into = nn.ModuleList(nn.Linear(WIDTH, WIDTH, bias=False) for _ in range(DEPTH))
        self.filters = nn.ModuleList(two_layers(BASIS, WIDTH) for _ in range(DEPTH))
        self.updates = nn.ModuleList(two_layers(WIDTH, WIDTH) for _ in range(DEPTH))
        self.energy = two_layers(WIDTH, 1)

    def forward(self, number, position, i, j):
        distance = (position[j] - position[i]).norm(dim=1, keepdim=True)
        basis = (-0.5 * ((distance - self.centres) * (BASIS - 1) / CUTOFF) ** 2).exp()
        envelope = 0.5 * (torch.cos(distance * math.pi / CUTOFF) + 1) * (distance < CUTOFF)
        x = self.embedding(number)
        for into, weigh, update in zip(self.into, self.filters, self.updates, strict=True):
            messages = into(x)[j] * weigh(basis) * envelope
            x = x + update(torch.zeros_like(x).index_add(0, i, messages))
        return self.energy(x)[:, 0]


class FromSchNetPack(nn.Module):
    """The same, from a model of that package."""

    def __init__(self, potential):
        super().__init__()
        self.representation = potential.representation
        self.energy = potential.output_modules[0].outnet

    def forward(self, number, position, i, j):
        inputs = {"_atomic_numbers": number, "_idx_i": i, "_idx_j": j}
        inputs = self.representation(inputs | {"_Rij": position[j] - position[i]})
        return self.energy(inputs["scalar_representation"])[:, 0]


class Forces(nn.Module):
    def __init__(self, network):
        super().__init__()
        self.network = network

    def forward(self, number, position, i, j, molecule, reference):
        """Atoms i and j are neighbours. Each molecule's energy starts from its `reference`."""
        position = position.detach().requires_grad_()
        energy = reference.index_add(0, molecule, self.network(number, position, i, j))
        return energy, -torch.autograd.grad(energy.sum(), position)[0]


def molecules(count, atoms=21):
    """Shaken pieces of a cubic lattice, as forces.c makes them."""
    atom = torch.arange(count * atoms)
    site = torch.stack([atom % atoms // 9, atom % atoms // 3 % 3, atom % atoms % 3], 1)
    shake = torch.arange(3 * len(atom), dtype=torch.float64).square().sin().view(-1, 3)
    position, molecule = (1.7 * site.double() + 0.2 * shake).float(), atom // atoms
    is_near = (position[:, None] - position).norm(dim=2) < CUTOFF
    i, j = (
        (is_near & (molecule[:, None] == molecule)).fill_diagonal_(False).nonzero().t().contiguous()
    )
    return atom % 3 + 1, position, i, j, molecule, torch.zeros(count)


def make():
    torch.manual_seed(0)
    return Forces(SchNet()), molecules(4)
