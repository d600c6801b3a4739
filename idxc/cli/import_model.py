"""`idxc import`."""

from __future__ import annotations

from argparse import Namespace
from pathlib import Path

from idxc.errors import ArgumentError
from idxc.files import is_replaceable


def main(options: Namespace) -> int:
    output = None if options.output in ("-", "/dev/stdout") else options.output
    if output is not None and not is_replaceable(output):
        raise ArgumentError(
            f"cannot write {output}: -o must name a file, as the parameters are saved beside it"
        )
    from idxc.frontend.export_command import run

    run(options.input, None if output is None else Path(output))
    return 0
