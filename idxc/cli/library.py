"""`idxc compile --library`."""

from __future__ import annotations

import re
from argparse import Namespace
from collections.abc import Callable
from pathlib import Path

from torch import Tensor
from xdsl.dialects.builtin import ModuleOp

from idxc import standalone
from idxc.cli.arguments import target_of
from idxc.errors import ArgumentError
from idxc.program.arrays import load_arrays
from idxc.standalone.interface import make_interface, weights_of


def prepare(options: Namespace, module: ModuleOp, name: str, folder: str) -> Callable[[], str]:
    """Builds it. What is returned writes it, and says what it wrote."""
    paths, inputs = standalone.paths_in(folder, name), [options.input, options.weights]
    standalone.check_outputs(paths, inputs)
    weights = _weights(options, weights_of(module))
    interface = make_interface(
        module, name, target_of(options), grad=options.grad, jvp=options.jvp, weights=weights
    )
    contents = standalone.make_files(interface, options.native)

    def write() -> str:
        standalone.check_outputs(paths, inputs)  # again, since a build takes a while
        standalone.write_files(paths, contents)
        held = ", which holds the weights," if weights else ""
        return f"wrote {paths[0]}{held} and {paths[1]}"

    return write


def _weights(options: Namespace, marked: tuple[int, ...]) -> dict[int, Tensor]:
    file = options.weights
    if file is None and marked:
        file = Path(options.input).with_suffix(".npz")
        if options.input == "-" or not file.exists():
            raise ArgumentError(
                "the model's weights are not beside it: give --weights the .npz that "
                "`idxc import` wrote"
            )
    arrays = {} if file is None else load_arrays(file)
    if strays := [name for name in arrays if not re.fullmatch(r"arg(0|[1-9][0-9]{0,8})", name)]:
        raise ArgumentError(
            f"{file} holds {strays[0][:40]!r}, but weights are named arg0, arg1, ..."
        )
    held = {int(name[3:]): array for name, array in arrays.items()}
    if missing := [f"arg{k}" for k in marked if k not in held]:
        raise ArgumentError(f"{file} lacks the weights {', '.join(missing[:20])}")
    return {k: held[k] for k in marked} if marked else held
