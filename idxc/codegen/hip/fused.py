"""A `.hip` file for one fused op, or for a group of them in one launch."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from idxc.codegen.hip.arguments import Arguments, PackedAccesses
from idxc.codegen.hip.loops import Reduction, partial_bytes, spread_axes, write_map
from idxc.codegen.hip.prelude import prelude
from idxc.codegen.hip.schedule import Part, schedule
from idxc.codegen.hip.scope import Scope
from idxc.codegen.kernel import Fused, Source
from idxc.codegen.text import Writer
from idxc.errors import UnsupportedError
from idxc.targets import Target

MAIN, FIX_UP = "idx_main", "idx_fix_up"
_HEADER_WORDS = 4  # IDX_DIRECTORY
_BUILDING = """\
// It builds with hiprtc, NVRTC, hipcc and `nvcc -x cu -std=c++17`. Give NVIDIA's compilers
// --fmad=false, or a value's bits will depend on what it was fused with."""


@dataclass(frozen=True)
class _Function:
    name: str
    text: str
    arguments: Arguments


def emit_fused(members: Sequence[Fused], target: Target) -> Source:
    """Each part of each member is a task. Members with equal records share their parts' code."""
    parts: list[tuple[Fused, Part]] = []
    numbers: dict[Fused, range] = {}
    for fused in dict.fromkeys(members):
        first = len(parts)
        parts += [(fused, part) for part in schedule(fused, target)]
        numbers[fused] = range(first, len(parts))
    tasks = [(member, n) for member, fused in enumerate(members) for n in numbers[fused]]

    accesses = PackedAccesses()
    passes: dict[str, dict[int, _Function]] = {MAIN: {}}
    for n, (fused, part) in enumerate(parts):
        for entry_point in (MAIN, FIX_UP) if part.runs else (MAIN,):
            function = _write_function(n, fused, part, entry_point, accesses)
            passes.setdefault(entry_point, {})[n] = function

    is_atomic = any(store.atomic for fused in numbers for store in fused.stores)
    has_runs = any(fused.has_plan or part.runs for fused, part in parts)
    out = Writer()
    out.line(f"// Written by idxc for {target.architecture.name}.", _BUILDING, "//")
    for n, (fused, part) in enumerate(parts):
        out.line(*(f"// {line}" for line in _describe(n, fused, part)))
    out.line("", prelude("report", "fused", *["runs"] * has_runs, *["atomics"] * is_atomic))
    out.line("// ---- This kernel ----")
    capacities = {}
    for entry_point, functions in passes.items():
        for function in functions.values():
            out.line("", function.text.rstrip())
        lengths = [1 + len(functions[n].arguments.sources) for _, n in tasks if n in functions]
        capacities[entry_point] = _capacity(lengths, target)
        _write_entry_point(out, entry_point, functions, len(lengths), capacities[entry_point])

    described = [
        _part_details(fused, part, {name: found[n] for name, found in passes.items() if n in found})
        for n, (fused, part) in enumerate(parts)
    ]
    adds_floats = any(
        store.atomic and fused.buffers[store.buffer].dtype.is_float
        for fused in numbers
        for store in fused.stores
    )
    details = {
        "capacities": capacities,
        "parts": described,
        "tasks": [list(task) for task in tasks],
        "adds_floats": adds_floats,
    }
    return Source(out.text(), details)


def _capacity(lengths: Sequence[int], target: Target) -> int:
    """The words of one launch. The host spreads the tasks over more if they do not fit."""
    limit = target.architecture.parameter_bytes // 8
    if _HEADER_WORDS + max(lengths) > limit:
        raise UnsupportedError(
            f"a kernel needs {max(lengths)} addresses, strides and sizes, but a launch on "
            f"{target.architecture.name} can pass only {limit - _HEADER_WORDS}"
        )
    return min(limit, _HEADER_WORDS + sum(lengths))


def _write_function(
    number: int, fused: Fused, part: Part, entry_point: str, accesses: PackedAccesses
) -> _Function:
    arguments, body = Arguments(fused, accesses), Writer()
    scope, name, batch = Scope(fused, part, arguments, body), f"part{number}", 1
    if part.runs is None:
        write_map(scope)
    elif entry_point == MAIN:
        Reduction(scope, part.runs).write_main()
        batch = part.runs.batch
    else:
        Reduction(scope, part.runs).write_fix_up()
        name, batch = f"{name}_fix_up", max(1, min(8, 128 // partial_bytes(fused, part)))
    out = Writer()
    with out.braces(f"IDX_DEVICE void {name}(const i64* header, const i64* words, i64 block)"):
        out.line(f"enum {{ V = {part.vector}, U = {batch} }};", *arguments.declarations(), "")
        out.line(body.text().rstrip())
    return _Function(name, out.text(), arguments)


def _write_entry_point(
    out: Writer, name: str, functions: dict[int, _Function], tasks: int, capacity: int
) -> None:
    out.line("")
    with out.braces(f"IDX_KERNEL(IDX_THREADS) {name}(IDX_WORDS({capacity}) words)"):
        out.line("const i64 block = idx_block();", "if (block >= words.at[IDX_BLOCKS]) return;")
        if tasks == 1:
            [function] = functions.values()
            out.line(f"{function.name}(words.at, words.at + IDX_DIRECTORY + 1, block);")
            return
        out.line("const Task task = idx_find_task(words.at, block);")
        with out.braces("switch (task.part)"):
            for n, function in functions.items():
                out.line(f"case {n}: return {function.name}(words.at, task.words, task.block);")


def _part_details(fused: Fused, part: Part, functions: dict[str, _Function]) -> dict[str, Any]:
    """The keywords of `idxc.runtime.hip.geometry.Part`."""
    size_number = functions[MAIN].arguments.size_number
    steps = {a: part.vector if a == part.vector_axis else 1 for a in spread_axes(fused, part)}
    static = [width // step for axis, step in steps.items() if (width := fused.widths[axis])]
    details = {
        "static_threads": math.prod(static) * (part.team.lanes if part.team else 1),
        "axes": [[size_number(a), step] for a, step in steps.items() if fused.widths[a] is None],
        "packed": [
            list(a) for a in sorted({a for f in functions.values() for a in f.arguments.packed})
        ],
        "words": {name: list(map(list, f.arguments.sources)) for name, f in functions.items()},
    }
    if (runs := part.runs) is None:
        return details
    [entry] = fused.axes_of("entry")
    per_strand = runs.batch * (part.vector if part.vector_axis == entry else 1)
    return details | {
        "entries": size_number(entry),
        "segments": size_number(entry - 1) if fused.has_plan else None,
        "chunk": runs.chunk,
        "entries_per_strand": per_strand * runs.has_strands,
        "fix_up_lanes": runs.fix_up_lanes,
        "partial_bytes": partial_bytes(fused, part),
    }


def _describe(number: int, fused: Fused, part: Part) -> list[str]:
    """The schedule, for the top of the file."""

    def names(axes: Sequence[int]) -> str:
        widths = (f"[{fused.widths[axis]}]" if fused.widths[axis] else "" for axis in axes)
        return " x ".join(f"{fused.roles[a]}{a}{w}" for a, w in zip(axes, widths, strict=True))

    kind = "map" if part.runs is None else "sorted" if fused.has_plan else "dense reduction"
    kind = "atomics" if part.stores[0].atomic else kind
    facts = [f"threads: {names(part.axes) or 'one'}"]
    if part.vector > 1 and part.vector_axis is not None:
        facts.append(f"vector: {part.vector} elements of {names([part.vector_axis])} to a thread")
    if team := part.team:
        facts.append(f"team: {team.lanes} lanes reduce {names(team.axes)} in {team.steps} step(s)")
    if runs := part.runs:
        kinds = ", ".join(fused.nodes[n].text for n in runs.reductions)
        shared = ", shared by up to 32 lanes" * runs.has_strands
        facts.append(f"runs: {kinds} in chunks of {runs.chunk}{shared}, {runs.batch} at a time")
        facts.append(f"fix-up: {runs.fix_up_lanes} lanes to a very long segment")
    results = ", ".join(f"out{store.buffer}" for store in part.stores)
    return [f"Schedule of part{number}: {kind}, into {results}", *(f"    {fact}" for fact in facts)]
