"""`idxc bench`."""

from __future__ import annotations

from argparse import Namespace
from pathlib import Path

from idxc.cli.arguments import target_of


def main(options: Namespace) -> int:
    from idxc.cli.time_module import bench_module

    inputs = Path(options.inputs) if options.inputs else None
    path, target, sizes = Path(options.input), target_of(options), dict(options.size)
    print(bench_module(path, target, options.grad, sizes, inputs, options.seconds))
    return 0
