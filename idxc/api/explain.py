"""What idxc makes of a function or a module: `idxc.explain` and `idxc explain`."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from os import PathLike
from typing import Any

from xdsl.dialects.builtin import ModuleOp

from idxc.dialects.builder import functions
from idxc.dialects.sizes import format_shape, names_in, substitute
from idxc.errors import ArgumentError
from idxc.passes.instrumentation import instrumented
from idxc.program.artifact import TensorSlot, bound_sizes, dims_of, entry_among
from idxc.report.cost import summed
from idxc.report.explanation import Explanation, GraphReport
from idxc.report.lowered import Lowered
from idxc.report.work import Work, steady_costs
from idxc.runtime import progress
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

    `fn` runs once, eagerly, and no kernel is built. It may also be the path of a module, whose
    arguments then only give the sizes for its `cost`.
    """
    if isinstance(fn, str | PathLike):
        given = options or {}
        target = find_target(given.get("target") or "cpu", atomics=given.get("atomics", True))
        return explain_module(read_module(fn), target, arguments=args)
    from idxc.api.explain_call import explain_call

    with instrumented() as seen, progress.timed("tracing, and the eager call") as seconds:
        explanation = explain_call(fn, args, kwargs, options or {}, fullgraph)
    return replace(explanation, remarks=(*seen.remarks,), seconds=dict(seconds))


def explain_module(
    module: ModuleOp,
    target: Target,
    grad: bool = False,
    jvp: bool = False,
    sizes: Mapping[str, int] | None = None,
    arguments: Sequence[Any] = (),
) -> Explanation:
    """What `idxc compile` does with a module, which is left as it is.

    The cost is that of its entry function, or of the derivatives of that if any are asked for.
    """
    with instrumented() as seen:
        lowered = Lowered(module, target, grad, jvp)
    works = {work.function.name: work for work in lowered.works}
    entry = works[entry_among([function.sym_name.data for function in functions(module)])]
    known, strides = _sizes_for(entry, sizes or {}, arguments)
    described, cost = lowered.describe(known), None
    derived = [work for work in works.values() if work.derived_from == entry.function.name]
    if all(work.knows(known) for work in (entry, *derived)):
        recurring = range(len(entry.function.arguments))
        costs = steady_costs([entry, *derived], known, strides, recurring)
        found: dict[Work | None, Any] = dict(zip([entry, *derived], costs, strict=True))
        described = tuple(replace(f, cost=found.get(f.work)) for f in described)
        cost = summed(costs[1:] or costs)
    assumed = {name: size for name, size in lowered.typical.items() if name not in known}
    return Explanation(
        (GraphReport(described),), cost=cost, remarks=(*seen.remarks,), assumed=assumed
    )


def _sizes_for(
    entry: Work, sizes: Mapping[str, int], arguments: Sequence[Any]
) -> tuple[dict[str, int], dict[int, Sequence[int]]]:
    """The value of each name, and the strides of each tensor that was given."""
    name, slots = entry.function.name, entry.function.arguments
    names = names_in(*(dim for slot in slots for dim in dims_of(slot)))
    names += entry.function.data_sizes
    if unknown := [size for size in sizes if size not in names]:
        known = ", ".join(names) or "none"
        raise ArgumentError(f"{name} has no size named {unknown[0]}: it has {known}")
    if arguments and len(arguments) != len(slots):
        raise ArgumentError(f"{name} takes {len(slots)} arguments, but got {len(arguments)}")
    dims = [tuple(getattr(argument, "shape", (argument,))) for argument in arguments]
    bound = bound_sizes(zip(slots, dims, strict=False)) | dict(sizes)
    strides = {}
    for position, (slot, given) in enumerate(zip(slots, dims, strict=False)):
        is_whole = all(isinstance(size, int) for size in given)
        if not is_whole or given != tuple(substitute(dim, bound) for dim in dims_of(slot)):
            wanted = format_shape(dims_of(slot))
            raise ArgumentError(f"argument {position} of {name} must have the sizes {wanted}")
        if isinstance(slot, TensorSlot) and hasattr(arguments[position], "stride"):
            strides[position] = arguments[position].stride()
    return bound, strides
