"""`idxc import`."""

from __future__ import annotations

from argparse import Namespace
from pathlib import Path

from idxc.frontend import export_command


def main(options: Namespace) -> int:
    export_command.run(
        options.input, None if options.output in (None, "-") else Path(options.output)
    )
    return 0
