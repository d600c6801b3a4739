"""Molecular dynamics in ASE, with a neighbour list that changes from step to step.

It first fits a small network to the forces of ASE's own potential for copper.
"""

import numpy as np
import torch
from ase import units
from ase.build import bulk
from ase.calculators.calculator import Calculator
from ase.calculators.emt import EMT
from ase.md.verlet import VelocityVerlet
from ase.neighborlist import neighbor_list
from torch import nn

CUTOFF, BASIS = 4.5, 16


class Potential(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("centres", torch.linspace(2, CUTOFF, BASIS))
        self.energy = nn.Sequential(nn.Linear(BASIS, 32), nn.SiLU(), nn.Linear(32, 1))

    def forward(self, position, i, j, shift):
        position = position.detach().requires_grad_()
        distance = (position[j] - position[i] + shift).norm(dim=1, keepdim=True)
        envelope = (1 + torch.cos(distance * torch.pi / CUTOFF)) / 2
        basis = (-8 * (distance - self.centres) ** 2).exp() * envelope
        density = basis.new_zeros(len(position), BASIS).index_add(0, i, basis)
        energy = self.energy(density).sum()
        return energy, -torch.autograd.grad(energy, position, create_graph=self.training)[0]


def inputs_of(atoms):
    i, j, images = neighbor_list("ijS", atoms, CUTOFF)
    return (*map(torch.from_numpy, (atoms.positions, i, j, images @ atoms.cell.array)),)


class NetworkCalculator(Calculator):
    implemented_properties = ("energy", "forces")

    def __init__(self, model):
        super().__init__()
        self.model, self.pair_counts = model, set()

    def calculate(self, atoms, *others):
        super().calculate(atoms, *others)
        inputs = inputs_of(atoms)
        self.pair_counts.add(len(inputs[1]))
        energy, forces = self.model.forward(*inputs)  # as some libraries' calculators do
        self.results = {"energy": energy.item(), "forces": forces.numpy()}


def copper(seed):
    atoms = bulk("Cu", cubic=True).repeat(2)
    atoms.rattle(0.08, seed=seed)
    return atoms


def simulate(model):
    """The total energy at each step, in eV."""
    atoms = copper(100)
    atoms.calc = NetworkCalculator(model)
    dynamics = VelocityVerlet(atoms, 2 * units.fs)
    energies = [atoms.get_total_energy() for _ in dynamics.irun(60)]
    assert len(atoms.calc.pair_counts) > 3
    return np.array(energies)


torch.manual_seed(0)
model = Potential().double()
eager = model.forward
# `model.compile()` would reach only `model(...)`, and so miss a calculator that calls `.forward`.
model.forward = torch.compile(model.forward, backend="idxc")

frames = [(inputs_of(atoms), EMT().get_forces(atoms)) for atoms in map(copper, range(8))]
optimizer, losses = torch.optim.Adam(model.parameters(), lr=0.02), []
for inputs, forces in frames * 20:
    loss = (model(*inputs)[1] - torch.from_numpy(forces)).square().mean()
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    losses.append(loss.item())
print(f"loss {losses[0]:.4f} -> {losses[-1]:.4f}")

model.eval().requires_grad_(False)  # so nothing is computed or saved for the weights
ours = simulate(model)
model.forward = eager
theirs = simulate(model)
print(f"the total energy varies by {np.ptp(ours):.2e} eV, and in eager by {np.ptp(theirs):.2e} eV")
assert np.ptp(ours) < min(1.01 * np.ptp(theirs), 0.01)
