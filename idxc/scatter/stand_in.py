"""Answers to `import torch_scatter`, for code that the user cannot change."""

from __future__ import annotations

import sys
import warnings
from collections.abc import Iterator
from importlib.machinery import ModuleSpec
from importlib.util import module_from_spec
from typing import Any

import torch
from torch import Tensor

from idxc.scatter import composite, reductions, segments, utils

_libraries: list[torch.library.Library] = []  # an op lives as long as its library


def install() -> bool:
    """From now on, `import torch_scatter` gives `idxc.scatter`. Returns whether that is so."""
    package = sys.modules["idxc.scatter"]
    if (found := sys.modules.get("torch_scatter")) is not None:
        if found is not package:
            warnings.warn(
                "torch_scatter is already imported, so idxc.scatter.install() changes nothing: "
                "call it before that import",
                stacklevel=2,
            )
        return found is package
    if "torch_geometric.typing" in sys.modules:
        warnings.warn(
            "torch_geometric has already looked for torch_scatter, and will not use idxc's: "
            "call idxc.scatter.install() before importing it",
            stacklevel=2,
        )
    if not _libraries:
        _libraries.append(_define_ops())
    sys.modules["torch_scatter"] = package
    sys.modules["torch_scatter.utils"] = utils
    sys.modules["torch_scatter.composite"] = composite
    for path, members in _submodules():
        module = sys.modules[f"torch_scatter.{path}"] = module_from_spec(
            ModuleSpec(f"torch_scatter.{path}", None)
        )
        vars(module).update(members)
        parent, _, name = module.__name__.rpartition(".")
        vars(sys.modules[parent]).setdefault(name, module)  # `scatter` stays the function
    return True


def _submodules() -> Iterator[tuple[str, dict[str, Any]]]:
    def functions(module: Any, word: str) -> dict[str, Any]:
        found = {name: value for name, value in vars(module).items() if word in name}
        return found | {"broadcast": utils.broadcast}

    def tensor(values: Any, dtype: torch.dtype, device: torch.device) -> Tensor | None:
        return values if values is None else torch.tensor(values, device=device).to(dtype)

    yield "scatter", functions(reductions, "scatter")
    for kind in ("coo", "csr"):
        yield f"segment_{kind}", functions(segments, f"_{kind}")
    for word in ("softmax", "std", "logsumexp"):
        yield f"composite.{word}", functions(composite, word)
    floats = [torch.float32, torch.float64]
    devices = ["cpu", "cuda:0"][: 1 + torch.cuda.is_available()]
    yield (
        "testing",
        {
            "reductions": ["sum", "add", "mean", "min", "max"],
            "dtypes": [torch.float16, torch.bfloat16, *floats, torch.int32, torch.int64],
            "grad_dtypes": floats,
            "devices": [*map(torch.device, devices)],
            "tensor": tensor,
        },
    )


def _define_ops() -> torch.library.Library:
    """`torch.ops.torch_scatter`, which models that were scripted with the real package call."""
    library = torch.library.Library("torch_scatter", "FRAGMENT")

    def define(module: Any, name: str, parameters: str) -> None:
        results = "(Tensor, Tensor)" if "_min" in name or "_max" in name else "Tensor"
        library.define(f"{name}(Tensor src, Tensor index, {parameters}) -> {results}")
        library.impl(name, getattr(module, name), "CompositeImplicitAutograd")

    out = "Tensor(a!)? out"
    for kind in ("sum", "mul", "mean", "min", "max"):
        define(reductions, f"scatter_{kind}", f"int dim, {out}, SymInt? dim_size")
    for kind in ("sum", "mean", "min", "max"):
        define(segments, f"segment_{kind}_coo", f"{out}, SymInt? dim_size")
        define(segments, f"segment_{kind}_csr", out)
    for kind in ("coo", "csr"):
        define(segments, f"gather_{kind}", out)
    library.define("cuda_version() -> int")
    library.impl("cuda_version", lambda: -1, "CompositeImplicitAutograd")  # as a CPU build says
    return library
