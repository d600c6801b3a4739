"""What idxc makes of a function or a module: `idxc.explain` and `idxc explain`."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from os import PathLike
from typing import Any

from xdsl.dialects.builtin import ModuleOp

from idxc.report.explanation import Explanation, Graph
from idxc.report.lowered import describe_module
from idxc.source import read_module
from idxc.targets import Target, find_target


def explain(
    fn: Callable[..., Any] | str | PathLike[str],
    *args: Any,
    options: Mapping[str, Any] | None = None,
    fullgraph: bool = False,
    **kwargs: Any,
) -> Explanation:
    """What `torch.compile(fn, backend="idxc", options=options)` does with these arguments.

    `fn` runs once, eagerly, and no kernel is built. It may also be the path of a module.
    """
    if isinstance(fn, str | PathLike):
        given = options or {}
        target = find_target(given.get("target") or "cpu", atomics=given.get("atomics", True))
        return explain_module(read_module(fn), target)
    from idxc.api.explain_call import explain_call

    return explain_call(fn, args, kwargs, options or {}, fullgraph)


def explain_module(
    module: ModuleOp, target: Target, grad: bool = False, jvp: bool = False
) -> Explanation:
    """What `idxc compile` does with a module, which is left as it is."""
    return Explanation((Graph(describe_module(module, target, grad, jvp)),))
