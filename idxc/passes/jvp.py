"""Adds each function's forward-mode derivative with respect to every float argument.

`@f_jvp` goes from the arguments and their tangents to the results and theirs.
"""

from __future__ import annotations

from xdsl.dialects.builtin import ModuleOp

from idxc.passes.differentiate import add_derivatives
from idxc.targets import Target


def run(module: ModuleOp, target: Target) -> None:
    add_derivatives(module, "jvp")
