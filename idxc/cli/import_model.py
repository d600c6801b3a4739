"""`idxc import`. Both kinds of source are code: a factory is run, and a .pt2 file holds pickles."""

from __future__ import annotations

import logging
import os
import runpy
import sys
from argparse import Namespace
from pathlib import Path
from typing import Any

from idxc.errors import ArgumentError, IdxcError
from idxc.files import check_output, is_replaceable, write_atomically

_HEADER = "// Written by `idxc import`, with an .npz of the arguments' values.\n"


def main(options: Namespace) -> int:
    output = None if options.output in ("-", "/dev/stdout") else options.output
    if output is not None and not is_replaceable(output):
        raise ArgumentError(
            f"cannot write {output}: -o must name a file, as the parameters are saved beside it"
        )
    run(options.input, None if output is None else Path(output))
    return 0


def run(source: str, output: Path | None) -> None:
    """Writes the module, and beside it an .npz of its arguments. With no output, prints it."""
    file, _, factory = source.rpartition(":")
    is_factory = file.endswith(".py") and factory.isidentifier()
    path = Path(file if is_factory else source)
    if output is not None:
        _check_outputs(path, output)

    from idxc.frontend.importer.export import export
    from idxc.program.arrays import save_arrays

    try:
        exported = export(*_call_factory(path, factory) if is_factory else _load(path))
    except IdxcError:
        raise
    except Exception as error:
        raise ArgumentError(f"{source}: {type(error).__name__}: {error}") from error
    if output is None:
        print(exported.module)
        return
    _check_outputs(path, output)  # again, as a factory may download a data set to that name
    values = {f"arg{k}": tensor.detach().cpu() for k, tensor in enumerate(exported.arguments)}
    save_arrays(output.with_suffix(".npz"), values, marked=True)
    write_atomically(output, _HEADER + str(exported.module) + "\n")


def _check_outputs(source: Path, output: Path) -> None:
    values = output.with_suffix(".npz")
    if os.path.realpath(output) == os.path.realpath(values):
        raise ArgumentError(f"{output}: that name is needed for the parameters' values")
    check_output(output, [source])
    check_output(values, [source], _is_own)
    for other in values.parent.iterdir() if values.is_file() else ():
        is_sibling = other.stem == values.stem and other.name not in (output.name, values.name)
        if is_sibling and other.is_file() and _is_imported(other):
            raise ArgumentError(
                f"{values} holds the weights of {other}, and would be replaced: "
                "choose an output with another name before its last dot"
            )


def _is_imported(module: Path) -> bool:
    with module.open("rb") as file:
        return file.read(len(_HEADER) - 1) == _HEADER.rstrip().encode()


def _is_own(values: Path) -> bool:
    from idxc.program.arrays import is_marked

    return is_marked(values)


def _load(path: Path) -> tuple[Any, None]:
    if path.suffix == ".py":
        raise ArgumentError(f"{path}: name the function that makes the model, as in {path}:factory")
    _check_exists(path)
    import torch

    logging.disable(logging.WARNING)  # Torch logs a traceback for each format that it tries.
    try:
        return torch.export.load(path), None
    except Exception:
        raise ArgumentError(f"{path}: not a file that torch.export.save wrote") from None
    finally:
        logging.disable(logging.NOTSET)


def _call_factory(path: Path, name: str) -> tuple[Any, Any]:
    import torch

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
