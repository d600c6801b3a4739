"""`idxc run`."""

from __future__ import annotations

import os
import warnings
from argparse import Namespace
from pathlib import Path

from idxc.errors import ArtifactError
from idxc.files import check_output
from idxc.program.artifact import Program
from idxc.program.folder import MANIFEST, program_files, read_program


def main(options: Namespace) -> int:
    if options.output not in (None, "-"):
        sources = program_files(options.input) if _is_folder(options.input) else [options.input]
        check_output(options.output, [*sources, Path(options.inputs) if options.inputs else None])
    program = _program(options)  # first, so that a bad module does not wait for torch's import

    from idxc.cli.session import Session

    session = Session(program, options.function, options.inputs)
    if options.grad or (session.gradient and session.has("cotangent")):
        session.add_gradients()
    if options.jvp or (session.jvp and session.has("tangent")):
        session.add_tangents()
    if not session.results:
        session.add_results()
    if session.arrays:
        unused = ", ".join(repr(name[:40]) for name in list(session.arrays)[:20])
        warnings.warn(f"these arrays of {options.inputs} were not used: {unused}", stacklevel=1)
    session.deliver("/dev/stdout" if options.output == "-" else options.output)
    return 0


def _is_folder(source: str) -> bool:
    return os.path.isdir(source) or os.path.basename(source) == MANIFEST


def _program(options: Namespace) -> Program:
    source = options.input
    if not _is_folder(source):
        from idxc.cli.compile import compile_input

        if options.target not in (None, "cpu") and options.arch is None:
            from idxc.cli.session import architecture_at_hand

            options.arch = architecture_at_hand()
        return compile_input(options)
    program = read_program(source)
    conflicts = {
        f"--target {options.target}": options.target not in (None, program.target),
        f"--arch {options.arch}": options.arch not in (None, program.architecture),
        "--no-atomics": options.no_atomics and program.atomics and program.target != "cpu",
        "--grad": options.grad and not program.gradients,
        "--jvp": options.jvp and not program.jvps,
    }
    for flag in (flag for flag, is_lacking in conflicts.items() if is_lacking):
        raise ArtifactError(
            f"{source} (for {program.target}, {program.architecture}) was compiled without "
            f"{flag}: compile the module again with it"
        )
    return program
