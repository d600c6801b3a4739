"""`idxc import`. Both kinds of source are code: a factory is run, and a .pt2 file holds pickles."""

from __future__ import annotations

import logging
import runpy
import sys
from pathlib import Path
from typing import Any

import torch

from idxc.arrays import save_arrays
from idxc.errors import ArgumentError, IdxcError
from idxc.files import write_atomically
from idxc.frontend.export import export


def run(source: str, output: Path | None) -> None:
    """Writes the module, and beside it an .npz of its arguments. With no output, prints it."""
    if output is not None and output.suffix == ".npz":
        raise ArgumentError(f"{output}: that name is needed for the parameters' values")
    file, _, factory = source.rpartition(":")
    try:
        is_factory = file.endswith(".py") and factory.isidentifier()
        exported = export(
            *_call_factory(Path(file), factory) if is_factory else _load(Path(source))
        )
    except IdxcError:
        raise
    except Exception as error:
        raise ArgumentError(f"{source}: {type(error).__name__}: {error}") from error
    if output is None:
        print(exported.module)
        return
    values = {f"arg{k}": tensor.detach().cpu() for k, tensor in enumerate(exported.arguments)}
    save_arrays(output.with_suffix(".npz"), values)
    write_atomically(output, str(exported.module) + "\n")


def _load(path: Path) -> tuple[Any, None]:
    if path.suffix == ".py":
        raise ArgumentError(f"{path}: name the function that makes the model, as in {path}:factory")
    _check_exists(path)
    logging.disable(logging.WARNING)  # Torch logs a traceback for each format that it tries.
    try:
        return torch.export.load(path), None
    except Exception:
        raise ArgumentError(f"{path}: not a file that torch.export.save wrote") from None
    finally:
        logging.disable(logging.NOTSET)


def _call_factory(path: Path, name: str) -> tuple[Any, Any]:
    _check_exists(path)
    sys.path.insert(0, folder := str(path.resolve().parent))
    try:
        factory = runpy.run_path(str(path), run_name=path.stem).get(name)
        if not callable(factory):
            raise ArgumentError(f"{path} has no function {name!r}")
        made = factory()
    finally:
        sys.path.remove(folder)
    if isinstance(made, torch.export.ExportedProgram):
        return made, None
    if not isinstance(made, tuple | list) or len(made) != 2:
        raise ArgumentError(f"{path}: {name}() must return a model and its example inputs")
    return made[0], made[1]


def _check_exists(path: Path) -> None:
    if not path.is_file():
        raise ArgumentError(f"{path}: no such file")
