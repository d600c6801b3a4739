"""What a benchmark knows of a model."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from importlib import import_module
from itertools import pairwise
from typing import Any

from torch import Tensor, nn

from idxc.errors import ToolchainError

FRESH_BATCHES = 8


def mean_square(output: Tensor) -> Tensor:
    return nn.functional.mse_loss(output, output.new_zeros(()).expand_as(output))


@dataclass(frozen=True)
class Example:
    model: nn.Module
    # Makes the arguments of a call. Their sizes grow with the step that it is given, from 0.
    inputs: Callable[[int], tuple[Any, ...]]
    batches: int = 1  # that are timed in turn, so that several mean changing indices
    runs_in_float64: bool = True
    loss: Callable[[Any], Tensor] = mean_square
    tolerance: float = 1e-3
    draws: bool = False  # random numbers
    optimiser: str = "SGD"  # of `torch.optim` for the peers, and of `idxc.optim` if it is sparse
    is_clipped: bool = False  # its dense parameters have clipping and torch's fused Adam instead
    is_sparse: bool = False
    is_pure: bool = False  # Dynamo cannot read it, so it goes through `idxc.compile(pure=True)`
    inductor_settings: Mapping[str, bool] = field(default_factory=dict)  # Dynamo's; idxc gets none


Maker = Callable[[bool], Example]  # takes whether to build the benchmark's size, or a tiny one


class MissingLibraryError(ToolchainError):
    pass


def library(name: str, package: str | None = None) -> Any:
    try:
        return import_module(name)
    except ImportError:
        package = package or name.partition(".")[0].replace("_", "-")
        raise MissingLibraryError(f"this model needs {package}: pip install {package}") from None


def mlp(*widths: int, activation: type[nn.Module] = nn.ReLU) -> nn.Module:
    layers = [m for a, b in pairwise(widths) for m in (nn.Linear(a, b), activation())]
    return nn.Sequential(*layers[:-1])
