"""`idxc compile`. It never imports torch."""

from __future__ import annotations

from argparse import Namespace
from pathlib import Path

from idxc.cli.arguments import target_of
from idxc.pipeline import compile_module
from idxc.program.artifact import Program
from idxc.program.folder import check_folder, write_program
from idxc.program.manifest import check_derivatives
from idxc.source import read_module


def compile_input(options: Namespace) -> Program:
    target = target_of(options)
    program = compile_module(read_module(options.input), target, grad=options.grad, jvp=options.jvp)
    check_derivatives(program)  # a module may bring its own, as `idxc opt` prints them
    return program


def main(options: Namespace) -> int:
    stem = "module" if options.input == "-" else Path(options.input).stem
    folder = options.output or f"{stem}.idxc"
    check_folder(folder, [options.input])
    program = compile_input(options)
    write_program(program, folder, [options.input])
    count = len(program.kernels)
    print(f"wrote {count} {program.target} kernel{'s' * (count != 1)} and a manifest to {folder}")
    return 0
