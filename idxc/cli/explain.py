"""`idxc explain`."""

from __future__ import annotations

from argparse import Namespace

from idxc.api.explain import explain_module
from idxc.cli.arguments import target_of
from idxc.cli.terminal import printable
from idxc.dialects.typical import state_typical
from idxc.source import read_module


def main(options: Namespace) -> int:
    module, target = read_module(options.input), target_of(options)
    state_typical(module, dict(options.size))
    explanation = explain_module(module, target, options.grad, options.jvp, dict(options.size))
    if options.html:
        print(printable(explanation.html()))
    else:
        print(printable(explanation.dot() if options.dot else str(explanation)))
    return 0
