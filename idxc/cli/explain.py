"""`idxc explain`."""

from __future__ import annotations

from argparse import Namespace

from idxc.api.explain import explain_module
from idxc.cli.arguments import target_of
from idxc.cli.terminal import printable
from idxc.source import read_module


def main(options: Namespace) -> int:
    module, target = read_module(options.input), target_of(options)
    explanation = explain_module(module, target, grad=options.grad, jvp=options.jvp)
    show = (
        explanation.html
        if options.html
        else explanation.dot
        if options.dot
        else explanation.__str__
    )
    print(printable(show()))
    return 0
