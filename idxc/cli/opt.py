"""`idxc opt`."""

from __future__ import annotations

import re
import sys
from argparse import Namespace
from io import StringIO

from xdsl.printer import Printer

from idxc.cli import describe
from idxc.cli.arguments import target_of
from idxc.cli.show_work import showing_work
from idxc.cli.terminal import report
from idxc.dialects.typical import state_typical
from idxc.errors import ArgumentError, IdxcError
from idxc.files import check_output, write_atomically
from idxc.source import display_name, parse_module, read_text

_SEPARATOR = "// -----"


def main(options: Namespace) -> int:
    if options.list_passes:
        from idxc.pipeline import PASSES

        width = max(map(len, PASSES))
        print("\n".join(f"{name:{width}}  {each.summary}" for name, each in PASSES.items()))
        return 0
    if (options.grad or options.jvp) and "default" not in _passes(options):
        raise ArgumentError("--grad and --jvp go with -p default: or name differentiate or jvp")
    if options.output not in (None, "-"):
        check_output(options.output, [options.input])
    text = read_text(options.input)
    parts = re.split(rf"(?m)^{_SEPARATOR}[ \t\r]*$", text) if options.split_input_file else [text]
    printed, lines = [], 0
    for part in parts:
        try:
            printed.append(_transform("\n" * lines + part, options))  # keeps the line numbers
        except IdxcError as error:
            if not options.split_input_file:
                raise
            report(describe(error, options.input))
        lines += part.count("\n")
    failed, output = len(printed) < len(parts), f"{_SEPARATOR}\n".join(printed)
    if options.output in (None, "-"):
        sys.stdout.write(output)
    elif not failed:
        write_atomically(options.output, output)
    return int(failed)


def _passes(options: Namespace) -> list[str]:
    return ",".join(options.passes).replace(",", " ").split()


def _transform(text: str, options: Namespace) -> str:
    module, target = parse_module(text, display_name(options.input)), target_of(options)
    state_typical(module, dict(options.size))
    if passes := _passes(options):
        from idxc.pipeline import default_passes, run_passes

        default = default_passes(options.grad, options.jvp)
        passes = [each for name in passes for each in (default if name == "default" else [name])]
        with showing_work(options):
            run_passes(module, passes, target)
    stream = StringIO()
    Printer(stream, print_generic_format=options.generic).print_op(module)
    return stream.getvalue().rstrip("\n") + "\n"
