"""`idxc compile`. Only with `--library` does it import torch."""

from __future__ import annotations

from argparse import Namespace
from pathlib import Path

from xdsl.dialects.builtin import ModuleOp

from idxc.cli.arguments import target_of
from idxc.cli.show_work import showing_work
from idxc.dialects.typical import state_typical
from idxc.errors import ArgumentError, UnsupportedError
from idxc.pipeline import compile_module
from idxc.program.artifact import Program
from idxc.program.folder import check_folder, write_program
from idxc.program.manifest import check_derivatives
from idxc.source import read_module


def compile_input(options: Namespace, module: ModuleOp | None = None) -> Program:
    target, module = target_of(options), module or read_module(options.input)
    program = compile_module(module, target, grad=options.grad, jvp=options.jvp)
    check_derivatives(program)  # a module may bring its own, as `idxc opt` prints them
    return program


def main(options: Namespace) -> int:
    stem = "module" if options.input == "-" else Path(options.input).stem
    folder = options.output or f"{stem}.idxc"
    check_folder(folder, [options.input])
    if options.library and (target := target_of(options).name) != "cpu":
        raise UnsupportedError(
            f"--library is for the cpu target: for {target}, compile without it, and call the "
            "folder with idxc.load"
        )
    if not options.library and (options.weights or options.native):
        raise ArgumentError("--weights and --native are options of --library")
    module, write_library = state_typical(read_module(options.input), dict(options.size)), None
    if options.library:
        from idxc.cli.library import prepare

        write_library = prepare(options, module.clone(), stem, folder)
    with showing_work(options):
        program = compile_input(options, module)
    write_program(program, folder, [options.input])
    count = len(program.kernels)
    print(f"wrote {count} {program.target} kernel{'s' * (count != 1)} and a manifest to {folder}")
    if write_library:
        print(write_library())
    return 0
