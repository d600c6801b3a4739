"""Times whole training steps beside eager torch and Inductor: `python -m idxc.bench.models`."""

from __future__ import annotations

import argparse
import copy
import json
import statistics
import sys
import warnings
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass
from importlib.util import find_spec
from itertools import cycle
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.flop_counter import FlopCounterMode

import idxc
from idxc import torch_private as private
from idxc.bench import plot, zoo
from idxc.bench.harness import (
    blas_rate,
    describe_machine,
    in_float64,
    keep_freed_memory,
    peak_bytes,
    require_right,
    time_in_turns,
    worst_error,
)
from idxc.bench.zoo import projects
from idxc.bench.zoo.example import FRESH_BATCHES, Example, MissingLibraryError
from idxc.errors import IdxcError

FAMILIES = {"projects": projects.MODELS, **zoo.FAMILIES}
MODELS = projects.MODELS | zoo.MODELS
RATE = 1e-9  # so small that every contender keeps working on the same numbers
OURS, TITLE = "idxc", "idxc, whole training steps: "


@dataclass(frozen=True)
class Result:
    error: float
    milliseconds: dict[str, float]
    peak_bytes: dict[str, int]
    gemm_milliseconds: float  # of eager's products, at the rate of a large one in the BLAS

    @property
    def speed_up(self) -> float:
        peers = [ms for who, ms in self.milliseconds.items() if who != OURS]
        return min(peers) / self.milliseconds[OURS]

    @property
    def memory_ratio(self) -> float:
        return self.peak_bytes[OURS] / self.peak_bytes["eager"]


def outputs_and_gradients(run: Callable[..., Any], model: nn.Module, args: Any) -> list[Tensor]:
    """The output, and the gradient of each parameter and input for one fixed cotangent."""
    with torch.random.fork_rng():
        torch.manual_seed(0)
        output = torch.cat([each.flatten() for each in private.tree_leaves(run(*args))])
    cotangent = torch.randn(output.shape, generator=torch.Generator().manual_seed(0))
    given = (*model.parameters(), *private.tree_leaves(args))
    sources = [t for t in given if isinstance(t, Tensor) and t.requires_grad]
    gradients = torch.autograd.grad(output, sources, cotangent.to(output), materialize_grads=True)
    return [output.detach(), *(gradient.to_dense() for gradient in gradients)]


def relative_error(run: Callable[..., Any], example: Example, args: Any) -> float:
    """The worst over the output and every gradient, against eager: in float64, if it can."""
    model = example.model
    if example.runs_in_float64:
        exact = copy.deepcopy(model).double()
        wanted = outputs_and_gradients(exact, exact, in_float64(args))
    else:
        wanted = outputs_and_gradients(model, model, args)
    found = outputs_and_gradients(run, model, args)
    if example.is_clipped:  # In so deep a model, rounding flips a ReLU here and there.
        found, wanted = (
            [ts[0], torch.cat([t.flatten() for t in ts[1:]])] for ts in (found, wanted)
        )
    # Some gradients are zero but for rounding, such as that of a bias under a softmax.
    floor = 1e-3 * max(float(tensor.norm()) for tensor in wanted[1:])
    return worst_error(found, wanted, floor)


def _optimisers(example: Example, optim: Any) -> list[torch.optim.Optimizer]:
    parameters, own = [*example.model.parameters()], getattr(optim, example.optimiser)
    if not example.is_clipped:
        return [own(parameters, lr=RATE)]
    tables = [m.weight for m in example.model.modules() if getattr(m, "sparse", False)]
    dense = [p for p in parameters if not any(p is table for table in tables)]

    def clip(*_: Any) -> None:
        nn.utils.clip_grad_norm_(dense, 1.0, foreach=True)

    adam = torch.optim.Adam(dense, RATE, fused=True)
    adam.register_step_pre_hook(clip)
    return [adam, own(tables, lr=RATE)] if tables else [adam]


def training_step(
    run: Callable[..., Any], example: Example, batches: Sequence[Any], optim: Any = torch.optim
) -> Callable[[], None]:
    optimisers, feed = _optimisers(example, optim), cycle(batches)

    def step() -> None:
        example.loss(run(*next(feed))).backward()
        for optimiser in optimisers:
            optimiser.step()
            optimiser.zero_grad()

    return step


def _inductors_step(example: Example, batches: Sequence[Any]) -> Callable[[], None] | None:
    step = training_step(torch.compile(example.model), example, batches)
    patched: Callable[[], None] = private.dynamo_config.patch(dict(example.inductor_settings))(step)
    try:
        for _ in batches[:FRESH_BATCHES]:
            patched()
    except (RuntimeError, AssertionError) as error:
        print(f"  Inductor cannot train it: {str(error).strip().splitlines()[0][:100]}")
        return None
    return patched


def _ours(example: Example, **options: Any) -> Callable[..., Any]:
    if example.is_pure:
        pure: Callable[..., Any] = idxc.compile(example.model, pure=True)
        return pure
    return torch.compile(example.model, backend="idxc", options=options)


def _gemm_seconds(example: Example, args: Any) -> float:
    with FlopCounterMode(display=False) as counter:
        counter.mod_tracker.__exit__()  # whose hooks refuse `autograd.grad` inside a model
        example.loss(example.model(*args)).backward()
    example.model.zero_grad()
    return float(counter.get_total_flops()) / blas_rate()


def measure(name: str, seconds: float, full: bool = True, rest: str = "inductor") -> Result:
    torch.compiler.reset()
    torch.manual_seed(0)
    example = MODELS[name](full)
    model, batches = example.model, [example.inputs(0) for _ in range(example.batches)]
    ours = _ours(example, rest=rest)
    # Dynamo keeps each backend's graphs for a function in one list, which has a limit.
    with private.dynamo_config.patch(recompile_limit=32):
        checked = _ours(example, rest=rest, fallback_random=True) if example.draws else ours
        error = relative_error(checked, example, batches[0])
        require_right(name, error, example.tolerance)
        steps = {"eager": training_step(model, example, batches)}
        steps[OURS] = training_step(
            ours, example, batches, idxc.optim if example.is_sparse else torch.optim
        )
        for _ in batches[:FRESH_BATCHES]:
            steps["eager"]()
            steps[OURS]()
        has_inductor = not (example.is_pure or example.is_sparse)
        if has_inductor and (step := _inductors_step(example, batches)):
            steps["inductor"] = step
        # Each contender is at the same batch.
        peaks = {who: peak_bytes(step) for who, step in steps.items()}
        times = time_in_turns(steps, seconds)
    milliseconds = {who: 1e3 * taken for who, taken in times.items()}
    return Result(error, milliseconds, peaks, 1e3 * _gemm_seconds(example, batches[0]))


def _row(name: str, result: Result) -> str:
    times = [result.milliseconds.get(who) for who in ("eager", "inductor", OURS)]
    columns = "".join(f"{ms:9.2f}" if ms else f"{'-':>9}" for ms in times)
    ratios = f"{result.speed_up:8.2f}x{result.memory_ratio:8.2f}x"
    return f"{name:20}{columns}{result.gemm_milliseconds:9.2f}{ratios}"


def _run(names: Sequence[str], seconds: float, rest: str) -> dict[str, Result]:
    """A model whose library is missing is skipped, unless it was asked for by name."""
    results: dict[str, Result] = {}
    titles = "eager", "inductor", OURS, "GEMMs", "speed", "memory"
    print(f"{'ms per step':20}{''.join(f'{title:>9}' for title in titles)}")
    for family, members in FAMILIES.items():
        for name in (name for name in members if not names or {family, name} & {*names}):
            try:
                results[name] = measure(name, seconds, rest=rest)
                print(_row(name, results[name]), flush=True)
            except MissingLibraryError as error:
                if name in names:
                    raise
                print(f"{name:20}skipped: {error}")
        if ratios := [results[name].speed_up for name in members if name in results]:
            mean = statistics.geometric_mean(ratios)
            print(f"== {family}: geometric mean {mean:.2f}x, worst {min(ratios):.2f}x", flush=True)
    print("Speed is against the faster peer, and peak memory against eager.")
    return results


def _plot(results: dict[str, Result], path: Path) -> None:
    panels = {
        plot.SPEED: [result.speed_up for result in results.values()],
        plot.MEMORY: [result.memory_ratio for result in results.values()],
    }
    plot.draw(TITLE + describe_machine(), [*results], panels, path)
    print(f"Wrote {path}.")


def main(argv: Sequence[str] | None = None) -> int:
    parser, known = argparse.ArgumentParser(description=__doc__), [*FAMILIES, *MODELS]
    parser.add_argument("models", nargs="*", metavar="MODEL", help=", ".join(known))
    parser.add_argument("--seconds", type=float, default=3.0, help="of timing, for each model")
    parser.add_argument("--rest", choices=("inductor", "eager"), default="inductor")
    parser.add_argument("--json", type=Path, metavar="FILE", help="write the figures to this file")
    parser.add_argument("--plot", type=Path, metavar="FILE", help="draw them in this .svg or .png")
    options = parser.parse_args(argv)
    if unknown := [name for name in options.models if name not in known]:
        parser.error(f"unknown model {unknown[0]!r}: choose from {', '.join(known)}")
    if options.plot and not find_spec("matplotlib"):
        parser.error("--plot needs matplotlib: pip install matplotlib")
    keep_freed_memory()
    warnings.filterwarnings("ignore", message="Sparse")
    try:
        for path in filter(None, (options.json, options.plot)):
            path.parent.mkdir(parents=True, exist_ok=True)
        results = _run(options.models, options.seconds, options.rest)
        if options.json:
            figures = {name: asdict(result) for name, result in results.items()}
            options.json.write_text(json.dumps(figures, indent=1))
        if options.plot and results:
            _plot(results, options.plot)
    except (IdxcError, OSError) as error:
        print(f"error: {error}", file=sys.stderr)
        return 1
    return 0


if __name__ == "__main__":
    sys.exit(main())
