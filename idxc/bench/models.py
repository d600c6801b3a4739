"""Times whole training steps beside eager torch and Inductor: `python -m idxc.bench.models`."""

from __future__ import annotations

import argparse
import copy
import json
import sys
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from idxc import torch_private as private
from idxc.bench.harness import (
    in_float64,
    keep_freed_memory,
    peak_bytes,
    require_right,
    time_in_turns,
    worst_error,
)
from idxc.bench.model_zoo import MODELS
from idxc.errors import IdxcError

TOLERANCE = 1e-3
PEERS = ("eager", "inductor")


@dataclass(frozen=True)
class Result:
    error: float
    milliseconds: dict[str, float]
    peak_bytes: dict[str, int]

    @property
    def speed_up(self) -> float:
        return min(self.milliseconds[peer] for peer in PEERS) / self.milliseconds["idxc"]

    @property
    def memory_ratio(self) -> float:
        return self.peak_bytes["idxc"] / min(self.peak_bytes[peer] for peer in PEERS)


def outputs_and_gradients(run: Callable[..., Tensor], model: nn.Module, args: Any) -> list[Tensor]:
    """The output, and the gradient of each parameter and input for one fixed cotangent."""
    output = run(*args)
    cotangent = torch.randn(output.shape, generator=torch.Generator().manual_seed(0))
    sources = [t for t in (*model.parameters(), *args) if t.requires_grad]
    gradients = torch.autograd.grad(output, sources, cotangent.to(output), materialize_grads=True)
    return [output.detach(), *gradients]


def relative_error(run: Callable[..., Tensor], model: nn.Module, args: Any) -> float:
    """The worst over the output and every gradient, against the model run eagerly in float64."""
    exact = copy.deepcopy(model).double()
    wanted = outputs_and_gradients(exact, exact, in_float64(args))
    found = outputs_and_gradients(run, model, args)
    # Some gradients are zero but for rounding, such as that of a bias under a softmax.
    floor = 1e-3 * max(float(tensor.norm()) for tensor in wanted[1:])
    return worst_error(found, wanted, floor)


def training_step(run: Callable[..., Tensor], model: nn.Module, args: Any) -> Callable[[], None]:
    # So small a rate that every contender keeps working on the same numbers.
    optimiser = torch.optim.SGD(model.parameters(), lr=1e-9)

    def step() -> None:
        output = run(*args)
        nn.functional.mse_loss(output, output.new_zeros(()).expand_as(output)).backward()
        optimiser.step()
        optimiser.zero_grad()

    return step


def measure(name: str, seconds: float, full: bool = True, rest: str = "inductor") -> Result:
    torch.compiler.reset()
    torch.manual_seed(0)
    example = MODELS[name](full)
    model, args = example.model, example.inputs(0)
    ours = torch.compile(model, backend="idxc", options={"rest": rest})
    error = relative_error(ours, model, args)
    require_right(name, error, TOLERANCE)
    contenders: dict[str, Any] = {"eager": model, "inductor": torch.compile(model), "idxc": ours}
    steps = {who: training_step(run, model, args) for who, run in contenders.items()}
    # Dynamo keeps each backend's graphs for a function in one list, which has a limit.
    with private.dynamo_config.patch(recompile_limit=32):
        times = time_in_turns(steps, seconds)
        peaks = {who: peak_bytes(step) for who, step in steps.items()}
    return Result(error, {who: 1e3 * taken for who, taken in times.items()}, peaks)


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", metavar="MODEL", help=", ".join(MODELS))
    parser.add_argument("--seconds", type=float, default=3.0, help="of timing, for each model")
    parser.add_argument("--rest", choices=("inductor", "eager"), default="inductor")
    parser.add_argument("--json", type=Path, help="write the figures to this file")
    options = parser.parse_args(argv)
    if unknown := [name for name in options.models if name not in MODELS]:
        parser.error(f"unknown model {unknown[0]!r}: choose from {', '.join(MODELS)}")
    keep_freed_memory()
    results = {}
    print(f"{'ms per step':20}{'eager':>9}{'inductor':>9}{'idxc':>9}{'speed':>9}{'memory':>9}")
    for name in options.models or MODELS:
        if sys.stdout.isatty():
            print(f"{name:20}compiling...", end="\r", flush=True)
        try:
            result = results[name] = measure(name, options.seconds, rest=options.rest)
        except IdxcError as error:
            print(f"error: {error}", file=sys.stderr)
            return 1
        times = "".join(f"{ms:9.2f}" for ms in result.milliseconds.values())
        ratios = f"{result.speed_up:8.2f}x{result.memory_ratio:8.2f}x"
        print(f"{name:20}{times}{ratios}", flush=True)
    print("Speed is against the faster peer, and peak memory against the smaller.")
    if options.json:
        figures = {name: asdict(result) for name, result in results.items()}
        options.json.write_text(json.dumps(figures, indent=1))
    return 0


if __name__ == "__main__":
    sys.exit(main())
