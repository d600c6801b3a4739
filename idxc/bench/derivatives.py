"""Times second derivatives, Jacobians and small calls, each beside its peer in one run.

python -m idxc.bench.derivatives [forces] [jacobian] [rows] [call]
"""

from __future__ import annotations

import sys
from collections.abc import Callable, Sequence
from functools import partial
from timeit import timeit
from typing import Any

import torch
from torch import Tensor

import idxc
from idxc.bench.harness import check, in_float64, peak_bytes, run_named, time_in_turns

Job = Callable[[], Any]
REPEATS = 100


def microseconds(jobs: dict[str, Job]) -> dict[str, float]:
    """For jobs so short that they are timed in runs."""
    runs = {name: partial(timeit, job, number=REPEATS) for name, job in jobs.items()}
    return {name: 1e6 * seconds / REPEATS for name, seconds in time_in_turns(runs).items()}


def morse_energy(x: Tensor, depth: Tensor, stiffness: Tensor, i: Tensor, j: Tensor) -> Tensor:
    distance = (x[i] - x[j]).square().sum(-1).sqrt()
    return (depth[i] * depth[j] * (1 - torch.exp(stiffness * (1 - distance))) ** 2).sum()


def radial_energy(x: Tensor, weights: Tensor, centres: Tensor, i: Tensor, j: Tensor) -> Tensor:
    distance = (x[i] - x[j]).norm(dim=-1)
    return (weights * torch.exp(-((distance[:, None] - centres) ** 2))).sum()


def train_on_forces(energy: Callable[..., Tensor], wanted: Tensor, *args: Tensor) -> list[Tensor]:
    """The forces, and the gradient of their error by the two parameters."""
    (slope,) = torch.autograd.grad(energy(*args), args[0], create_graph=True)
    return [slope, *torch.autograd.grad((slope + wanted).square().mean(), args[1:3])]


def forces(atoms: int = 10_000, edges: int = 100_000) -> None:
    x, wanted, i = torch.randn(atoms, 3), torch.randn(atoms, 3), torch.randint(atoms, (edges,))
    j = (i + torch.randint(1, atoms, (edges,))) % atoms
    for energy, parameters in (
        (morse_energy, [torch.rand(atoms), torch.tensor(0.7)]),
        (radial_energy, [torch.randn(16), torch.linspace(0, 5, 16)]),
    ):
        args = [wanted, *(t.requires_grad_() for t in (x, *parameters)), i, j]
        ours = partial(train_on_forces, idxc.compile(energy), *args)
        check(ours(), train_on_forces(energy, *in_float64(args)))
        times = time_in_turns({"eager": partial(train_on_forces, energy, *args), "idxc": ours})
        print(
            f"training on forces, {energy.__name__}: eager {1e3 * times['eager']:.2f} ms, "
            f"idxc {1e3 * times['idxc']:.2f} ms, {times['eager'] / times['idxc']:.2f}x"
        )


def jacobian(inputs: int = 1000, edges: int = 4000) -> None:
    i, j = torch.randint(inputs, (2, edges))
    x = torch.randn(inputs)

    def coupled(x: Tensor) -> Tensor:
        return torch.zeros_like(x).index_add(0, j, torch.sin(x[i]) * x[j])

    def gathered(x: Tensor) -> Tensor:
        return x[i] * torch.tanh(x[j])

    for fn in (coupled, gathered):
        ours, peer = partial(idxc.jacobian, fn, x), partial(torch.func.jacfwd(fn), x)
        check([ours()], [torch.func.jacfwd(fn)(x.double())])
        reusing = partial(ours, out=ours())
        check([reusing()], [ours()])
        times = time_in_turns({"jacfwd": peer, "idxc": ours})
        peaks = [peak_bytes(job) / 1e6 for job in (peer, ours, reusing)]
        print(
            f"jacobian, {fn.__name__}: jacfwd {1e3 * times['jacfwd']:.2f} ms and "
            f"{peaks[0]:.1f} MB, idxc {1e3 * times['idxc']:.2f} ms and {peaks[1]:.1f} MB "
            f"({peaks[2]:.1f} MB with out=), {times['jacfwd'] / times['idxc']:.2f}x"
        )


def read_row(x: Tensor) -> Tensor:
    return x[1, :]


def assign_row(x: Tensor, v: Tensor) -> Tensor:
    x = x.clone()
    x[1, :] = v
    return x


def assign_row_in_place(x: Tensor, v: Tensor) -> Tensor:
    x[1, :] = v
    return x


def rows() -> None:
    x, v = torch.randn(2, 100, requires_grad=True), torch.randn(100, requires_grad=True)

    def step(fn: Callable[..., Tensor], args: list[Tensor], g: Tensor, copy: bool) -> list[Tensor]:
        result = fn(args[0].clone(), *args[1:]) if copy else fn(*args)
        return [result, *torch.autograd.grad(result, args, g)]

    for fn, args in ((read_row, [x]), (assign_row, [x, v]), (assign_row_in_place, [x, v])):
        cotangent = torch.randn(100) if fn is read_row else torch.randn(2, 100)
        eager, ours = (
            partial(step, f, args, cotangent, fn is assign_row_in_place)
            for f in (fn, idxc.compile(fn))
        )
        check(ours(), eager())
        times = microseconds({"eager": eager, "idxc": ours})
        print(
            f"2x100 with gradients, {fn.__name__}: eager {times['eager']:.1f} us, idxc "
            f"{times['idxc']:.1f} us, {times['idxc'] / times['eager']:.2f} of eager's time"
        )


def call() -> None:
    def select(x: Tensor, i: Tensor) -> Tensor:
        return x.index_select(0, i)

    args = torch.randn(2, 100), torch.tensor([1, 0])
    ways: dict[str, Callable[..., Tensor]] = {
        "plain op": select,
        "pure": idxc.compile(select, pure=True),
        "guarded": idxc.compile(select),
    }
    check([way(*args) for way in ways.values()], [select(*args)] * len(ways))
    times = microseconds({name: partial(way, *args) for name, way in ways.items()})
    print("a call with no gradient: " + ", ".join(f"{k} {us:.1f} us" for k, us in times.items()))


BENCHMARKS: dict[str, Job] = {"forces": forces, "jacobian": jacobian, "rows": rows, "call": call}


def main(names: Sequence[str] = ()) -> None:
    run_named(BENCHMARKS, names)


if __name__ == "__main__":
    main(sys.argv[1:])
