"""Times sparse Jacobians beside asdex and sparsejac: `python -m idxc.bench.jacobians`.

Each problem is written once, for torch or JAX. A peer that is not installed is left out.
"""

from __future__ import annotations

import argparse
import itertools
import time
import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from importlib import import_module
from importlib.util import find_spec
from typing import Any

import numpy as np
import torch
from scipy import sparse, spatial

import idxc
from idxc.bench.harness import (
    describe_machine,
    keep_freed_memory,
    peak_bytes,
    require_right,
    time_in_turns,
)

Function = Callable[[Any], Any]


@dataclass(frozen=True)
class Library:
    xp: Any
    array: Function
    added: Callable[[int, Any, Any], Any]  # terms, into so many rows
    grad: Callable[[Function], Function]


@dataclass(frozen=True)
class Problem:
    x: Any
    function: Callable[[Library], Function]
    by_blocks: Callable[[Any], Function] | None = None  # takes the matrix, for its pattern


TORCH = Library(
    torch,
    torch.from_numpy,
    lambda rows, index, terms: terms.new_zeros(rows, *terms.shape[1:]).index_add(0, index, terms),
    torch.func.grad,
)


def _jax() -> Library:
    (jax := import_module("jax")).config.update("jax_enable_x64", True)

    def added(rows: int, index: Any, terms: Any) -> Any:
        return jax.numpy.zeros((rows, *terms.shape[1:])).at[index].add(terms)

    return Library(jax.numpy, jax.numpy.asarray, added, jax.grad)


def elements(unknowns: int) -> Problem:
    """Nonlinear diffusion on a cube of tetrahedra."""
    side = round(unknowns ** (1 / 3))
    nodes, steps = np.arange(side**3).reshape(side, side, side), np.array([side**2, side, 1])
    paths = [np.cumsum([0, *steps[[*order]]]) for order in itertools.permutations(range(3))]
    cells = (nodes[:-1, :-1, :-1].reshape(-1, 1, 1) + np.array(paths)).reshape(-1, 4)
    corners = np.stack(np.unravel_index(cells, nodes.shape), -1)
    slopes = np.linalg.inv(np.concatenate([np.ones((*cells.shape, 1)), corners], -1))[:, 1:].copy()

    def local(xp: Any, u: Any, slopes: Any) -> Any:
        gradient = (slopes * u[..., None, :]).sum(-1)
        flux = gradient * (1 + u.mean(-1) ** 2 + (gradient**2).sum(-1))[..., None]
        return (slopes * flux[..., None]).sum(-2) - xp.exp(u) / 24

    def function(library: Library) -> Function:
        index, own = library.array(cells), library.array(slopes)
        return lambda u: library.added(
            side**3, index.reshape(-1), local(library.xp, u[index], own).reshape(-1)
        )

    def by_blocks(matrix: Any) -> Function:
        rows = np.repeat(np.arange(side**3), np.diff(matrix.indptr))
        keys = cells[:, :, None] * side**3 + cells[:, None]
        slots = torch.from_numpy(np.searchsorted(rows * side**3 + matrix.indices, keys.ravel()))
        blocks = torch.vmap(torch.func.jacfwd(lambda u, own: local(torch, u, own)))
        index, own = torch.from_numpy(cells), torch.from_numpy(slopes)
        return lambda u: TORCH.added(matrix.nnz, slots, blocks(u[index], own).flatten())

    return Problem(np.random.rand(side**3), function, by_blocks)


def stencil(unknowns: int) -> Problem:
    """Bratu's equation on a square."""
    side = round(unknowns**0.5)

    def function(library: Library) -> Function:
        def residual(x: Any) -> Any:
            u = x.reshape(side, side)
            around = u[:-2, 1:-1] + u[2:, 1:-1] + u[1:-1, :-2] + u[1:-1, 2:]
            return (around - 4 * u[1:-1, 1:-1] + library.xp.exp(u[1:-1, 1:-1])).reshape(-1)

        return residual

    return Problem(np.random.rand(side**2), function)


def _pairs(points: Any, each: int) -> Any:
    """Of near points, which are first put in an order that keeps neighbours close."""
    points[:] = points[spatial.cKDTree(points).indices]
    nearest = spatial.cKDTree(points).query(points, each + 1)[1][:, 1:]
    return np.stack([np.repeat(np.arange(len(points)), each), nearest.ravel()])


def flows(unknowns: int) -> Problem:
    """Turbulent flow in a network of pipes, from the pressure at each junction."""
    ends = _pairs(np.random.rand(unknowns, 2), 3)
    widths = np.random.rand(ends.shape[1]) + 1

    def function(library: Library) -> Function:
        i, j, width = map(library.array, (*ends, widths))

        def balance(pressure: Any) -> Any:
            drop = pressure[i] - pressure[j]
            flow = width * drop / library.xp.sqrt(library.xp.sqrt(drop**2 + 1e-3))
            return library.added(unknowns, i, flow) - library.added(unknowns, j, flow)

        return balance

    return Problem(np.random.rand(unknowns), function)


def pairs(unknowns: int) -> Problem:
    """The Hessian of a Morse potential, with about a dozen neighbours for each atom."""
    points = np.random.rand(unknowns // 3, 3) * (unknowns / 3) ** (1 / 3)
    ends = _pairs(points, 6)

    def function(library: Library) -> Function:
        i, j = map(library.array, ends)

        def energy(x: Any) -> Any:
            positions = x.reshape(-1, 3)
            distance = library.xp.sqrt(((positions[i] - positions[j]) ** 2).sum(1))
            return ((1 - library.xp.exp(1 - distance)) ** 2).sum()

        return library.grad(energy)

    return Problem(points.ravel(), function)


PROBLEMS = {make.__name__: make for make in (elements, stencil, flows, pairs)}


def _asdex(function: Function, x: Any, matrix: Any) -> Function:
    found: Function = import_module("asdex").jacobian(function, x)
    return found


def _sparsejac(function: Function, x: Any, matrix: Any) -> Function:
    """It cannot find a pattern, so it is given idxc's."""
    pattern = import_module("jax.experimental.sparse").BCOO.from_scipy_sparse(matrix)
    found: Function = import_module("sparsejac").jacfwd(function, pattern)
    return found


def _error(found: Any, wanted: Any) -> float:
    return float(abs(found - wanted).max() / abs(wanted).max())


def measure(name: str, unknowns: int, seconds: float, peers: Sequence[str]) -> None:
    np.random.seed(0)
    problem, start = PROBLEMS[name](unknowns), time.perf_counter()
    function, x = problem.function(TORCH), torch.from_numpy(problem.x)
    out = idxc.jacobian(function, x, sparse=True)
    waits, arrays = {"idxc": time.perf_counter() - start}, (out.col_indices(), out.crow_indices())
    matrix = sparse.csr_array((out.values().clone(), *arrays), out.shape)
    direction = torch.randn_like(x)
    along = torch.func.jvp(function, (x,), (direction,))[1]
    require_right("idxc", _error(matrix @ direction.numpy(), along.numpy()), 1e-9)
    calls = {"idxc": lambda: idxc.jacobian(function, x, sparse=True)}
    calls["idxc, out="] = lambda: idxc.jacobian(function, x, out=out, sparse=True)
    if problem.by_blocks and "blocks" in peers:
        blocks = problem.by_blocks(matrix)
        require_right("blocks", _error(blocks(x).numpy(), matrix.data), 1e-9)
        calls["blocks"] = lambda: blocks(x)
    for peer, make in (("asdex", _asdex), ("sparsejac", _sparsejac)):
        if peer in peers and find_spec(peer):
            library, start = _jax(), time.perf_counter()
            point = library.array(problem.x)
            run = import_module("jax").jit(make(problem.function(library), point, matrix))
            calls[peer] = lambda run=run, point=point: run(point).data.block_until_ready()  # type: ignore[misc]
            found, waits[peer] = run(point), time.perf_counter() - start
            entries = np.asarray(found.data), tuple(np.asarray(found.indices).T)
            require_right(peer, _error(sparse.csr_array(entries, matrix.shape), matrix), 1e-9)
    times, peak = time_in_turns(calls, seconds), peak_bytes(calls["idxc"])
    print(f"{name}: {len(x):,} unknowns, {matrix.nnz:,} values, {peak / 1e6:.0f} MB in a call")
    for who, taken in times.items():
        wait = f", first call {waits[who]:.1f} s" if who in waits else ""
        print(f"  {who:12}{1e3 * taken:9.2f} ms{taken / times['idxc']:7.2f} of idxc's{wait}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("problems", nargs="*", metavar="PROBLEM", help=", ".join(PROBLEMS))
    parser.add_argument("--unknowns", type=int, default=100_000)
    parser.add_argument("--seconds", type=float, default=1.0)
    parser.add_argument("--peers", nargs="*", default=["blocks", "asdex", "sparsejac"])
    options = parser.parse_args()
    if unknown := set(options.problems) - PROBLEMS.keys():
        parser.error(f"unknown problem {min(unknown)!r}: choose from {', '.join(PROBLEMS)}")
    keep_freed_memory()
    warnings.filterwarnings("ignore", message="Sparse")
    print(describe_machine())
    for name in options.problems or PROBLEMS:
        measure(name, options.unknowns, options.seconds, options.peers)


if __name__ == "__main__":
    main()
