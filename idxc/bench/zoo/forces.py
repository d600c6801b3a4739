"""Force fields, trained on their forces: the loss holds a gradient."""

from __future__ import annotations

from dataclasses import dataclass
from functools import partial
from importlib import import_module
from typing import TypeVar

import numpy as np
import torch
from torch import Tensor, nn

from idxc.bench.zoo.example import FRESH_BATCHES, Example, Maker, library, mlp
from idxc.bench.zoo.graphs import Energies

ATOMS, ELEMENTS, CUTOFF, NEIGHBOURS = 21, ("H", "C", "O"), 5.0, 18.0
# Without these, Inductor cannot train on a gradient.
_FOR_INDUCTOR = {"trace_autograd_ops": True, "capture_scalar_outputs": True}


@dataclass(frozen=True)
class Clusters:
    element: Tensor
    position: Tensor
    pairs: Tensor
    cluster: Tensor

    @staticmethod
    def draw(count: int) -> Clusters:
        """Each is a shaken part of a cubic lattice, about the size of a drug molecule."""
        site = torch.stack(torch.unravel_index(torch.arange(ATOMS), (3, 3, 3)), 1)
        position = 1.7 * site + 0.2 * torch.randn(count, ATOMS, 3)
        is_near = (torch.cdist(position, position) < CUTOFF) & ~torch.eye(ATOMS, dtype=torch.bool)
        owner, i, j = is_near.nonzero().unbind(1)
        return Clusters(
            torch.randint(len(ELEMENTS), (count * ATOMS,)),
            position.flatten(0, 1).requires_grad_(),
            torch.stack([i, j]) + ATOMS * owner,
            torch.arange(count * ATOMS) // ATOMS,
        )


class Predictions(nn.Module):
    """Joins some results of a model that takes and gives a dict."""

    def __init__(self, network: nn.Module, *names: str, **keywords: bool) -> None:
        super().__init__()
        self.network, self.names, self.keywords = network, names, keywords

    def forward(self, inputs: dict[str, Tensor]) -> Tensor:
        results = self.network({**inputs}, **self.keywords)
        return torch.cat([results[name].flatten() for name in self.names])


class WithForces(nn.Module):
    """Joins the energies of clusters and the forces on their atoms."""

    def __init__(self, energies: nn.Module) -> None:
        super().__init__()
        self.energies = energies

    def forward(self, element: Tensor, position: Tensor, pairs: Tensor, cluster: Tensor) -> Tensor:
        energy = self.energies(element, position, pairs, cluster)
        (slope,) = torch.autograd.grad(energy.sum(), position, create_graph=True)
        return torch.cat([energy.flatten(), -slope.flatten()])


def _on_forces(energies: nn.Module, count: int) -> Example:
    def inputs(step: int) -> tuple[Tensor, ...]:
        drawn = Clusters.draw(count + step)
        return drawn.element + 1, drawn.position, drawn.pairs, drawn.cluster

    return Example(WithForces(energies), inputs, FRESH_BATCHES, inductor_settings=_FOR_INDUCTOR)


def pyg_schnet(full: bool) -> Example:
    return _on_forces(Energies(64, 3), 16) if full else _on_forces(Energies(6, 1), 2)


class TensorField(nn.Module):
    """Equivariant convolutions from e3nn's parts: each message is a tensor product."""

    def __init__(self, width: int, degree: int, depth: int) -> None:
        super().__init__()
        e3nn = library("e3nn")
        e3nn.set_optimization_defaults(jit_script_fx=False)  # or no compiler can read its code
        o3 = library("e3nn.o3")
        harmonics, features = o3.Irreps.spherical_harmonics(degree), o3.Irreps(f"{width}x0e")
        self.embedding = nn.Embedding(len(ELEMENTS) + 1, width)
        self.harmonics = o3.SphericalHarmonics(harmonics, normalize=True)
        self.centres = nn.Buffer(torch.linspace(0, CUTOFF, 8))
        self.products, self.radial, self.mixing = (nn.ModuleList() for _ in range(3))
        for layer in range(depth):
            kept = [kind for _, kind in (harmonics if layer + 1 < depth else harmonics[:1])]
            paths = [
                (i, j, kind)
                for i, (_, feature) in enumerate(features)
                for j, (_, harmonic) in enumerate(harmonics)
                for kind in feature * harmonic
                if kind in kept
            ]
            messages = o3.Irreps([(width, kind) for *_, kind in paths])
            routes = [(i, j, k, "uvu", True) for k, (i, j, _) in enumerate(paths)]
            product = o3.TensorProduct(features, harmonics, messages, routes, shared_weights=False)
            features = o3.Irreps([(width, kind) for kind in kept])
            self.products.append(product)
            self.radial.append(mlp(8, 2 * width, product.weight_numel, activation=nn.SiLU))
            self.mixing.append(o3.Linear(messages, features))
        self.head = mlp(width, width, 1, activation=nn.SiLU)

    def forward(self, element: Tensor, position: Tensor, pairs: Tensor, cluster: Tensor) -> Tensor:
        source, target = pairs
        vector = position[target] - position[source]
        basis = (-(vector.norm(dim=1, keepdim=True) - self.centres).square()).exp()
        x, harmonics = self.embedding(element), self.harmonics(vector)
        for product, radial, mix in zip(self.products, self.radial, self.mixing, strict=True):
            messages = product(x[source], harmonics, radial(basis))
            received = messages.new_zeros(len(x), messages.size(1)).index_add(0, target, messages)
            x = mix(received / NEIGHBOURS**0.5)
        energy: Tensor = self.head(x)
        return energy.new_zeros(len(x) // ATOMS, 1).index_add(0, cluster, energy)


def tensor_field(full: bool) -> Example:
    return _on_forces(TensorField(32, 2, 2), 8) if full else _on_forces(TensorField(4, 1, 2), 2)


def schnetpack(representation: str, full: bool) -> Example:
    # Its release 2.1.1 imports a name that torch has dropped.
    vars(import_module("torch.utils.data.dataloader")).setdefault("T_co", TypeVar("T_co"))
    spk = library("schnetpack")
    width, depth, count = (64, 3, 16) if full else (4, 1, 2)
    basis, cutoff = spk.nn.GaussianRBF(20, CUTOFF), spk.nn.CosineCutoff(CUTOFF)
    network = spk.model.NeuralNetworkPotential(
        getattr(spk.representation, representation)(width, depth, basis, cutoff_fn=cutoff),
        input_modules=[spk.atomistic.PairwiseDistances()],
        output_modules=[spk.atomistic.Atomwise(width, output_key="energy"), spk.atomistic.Forces()],
    )

    def inputs(step: int) -> tuple[dict[str, Tensor]]:
        drawn, key = Clusters.draw(count + step), spk.properties
        batch = {key.Z: drawn.element + 1, key.R: drawn.position, key.idx_m: drawn.cluster}
        batch |= {key.idx_i: drawn.pairs[0], key.idx_j: drawn.pairs[1]}
        batch |= {key.offsets: torch.zeros(drawn.pairs.size(1), 3)}
        return (batch | {key.n_atoms: drawn.cluster.bincount()},)

    model = Predictions(network, "energy", "forces")
    return Example(model, inputs, FRESH_BATCHES, inductor_settings=_FOR_INDUCTOR)


def nequip(full: bool) -> Example:
    default = torch.get_default_dtype()
    library("nequip.utils.global_state", "'nequip>=0.19'").set_global_state()
    network = library("nequip.model").NequIPGNNModel(
        seed=0,
        model_dtype="float32",
        type_names=[*ELEMENTS],
        r_max=CUTOFF,
        num_layers=3 if full else 2,
        l_max=2 if full else 1,
        parity=False,
        num_features=32 if full else 4,
        radial_mlp_width=64 if full else 4,
        avg_num_neighbors=NEIGHBOURS,
        per_type_energy_shifts=0.0,
        per_type_energy_scales=1.0,
    )
    torch.set_default_dtype(default)  # which its global state changes

    def inputs(step: int) -> tuple[dict[str, Tensor]]:
        drawn = Clusters.draw((8 if full else 2) + step)
        batch = {"pos": drawn.position.detach().double().requires_grad_()}
        batch |= {"edge_index": drawn.pairs, "atom_types": drawn.element, "batch": drawn.cluster}
        return (batch | {"num_atoms": drawn.cluster.bincount()},)

    model = Predictions(network, "total_energy", "forces")
    return Example(
        model, inputs, FRESH_BATCHES, runs_in_float64=False, inductor_settings=_FOR_INDUCTOR
    )


def mace(full: bool) -> Example:
    modules, e3nn = library("mace.modules", "mace-torch"), library("e3nn")
    e3nn.set_optimization_defaults(jit_script_fx=False)  # as MACE asks before any compiler
    block = modules.interaction_classes["RealAgnosticResidualInteractionBlock"]
    width = 32 if full else 4
    network = modules.ScaleShiftMACE(
        atomic_inter_scale=1.0,
        atomic_inter_shift=0.0,
        r_max=CUTOFF,
        num_bessel=8,
        num_polynomial_cutoff=5,
        max_ell=2,
        interaction_cls=block,
        interaction_cls_first=block,
        num_interactions=2,
        num_elements=len(ELEMENTS),
        hidden_irreps=e3nn.o3.Irreps(f"{width}x0e+{width}x1o"),
        MLP_irreps=e3nn.o3.Irreps("16x0e"),
        atomic_energies=np.zeros(len(ELEMENTS)),
        avg_num_neighbors=NEIGHBOURS,
        atomic_numbers=[1, 6, 8],
        correlation=2,
        gate=nn.functional.silu,
        use_reduced_cg=False,
    )

    def inputs(step: int) -> tuple[dict[str, Tensor]]:
        count = (8 if full else 2) + step
        drawn = Clusters.draw(count)
        batch = {"positions": drawn.position, "edge_index": drawn.pairs, "batch": drawn.cluster}
        batch |= {name: torch.zeros(drawn.pairs.size(1), 3) for name in ("shifts", "unit_shifts")}
        batch |= {"node_attrs": torch.eye(len(ELEMENTS))[drawn.element]}
        batch |= {"ptr": ATOMS * torch.arange(count + 1)}
        return (batch | {"cell": 20 * torch.eye(3).repeat(count, 1)},)

    model = Predictions(network, "energy", "forces", "stress", training=True, compute_stress=True)
    return Example(model, inputs, FRESH_BATCHES, runs_in_float64=False, is_pure=True)


MODELS: dict[str, Maker] = {
    "schnet_forces": partial(schnetpack, "SchNet"),
    "painn": partial(schnetpack, "PaiNN"),
    "nequip": nequip,
    "mace": mace,
}
# For `make gpu-check`, on a machine that has none of the force fields' own libraries.
PORTABLE: dict[str, Maker] = {"pyg_schnet_forces": pyg_schnet, "e3nn_forces": tensor_field}
