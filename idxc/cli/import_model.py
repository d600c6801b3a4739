"""`idxc import`."""

from __future__ import annotations

from argparse import Namespace
from pathlib import Path

from idxc.frontend.export_command import run


def main(options: Namespace) -> int:
    run(options.input, None if options.output in (None, "-") else Path(options.output))
    return 0
