"""Draws an explanation in Graphviz's language."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from textwrap import wrap

from idxc.report.explanation import Explanation, FunctionReport, LoopReport, tally

# The fills are translucent, so that they suit a light page and a dark one.
_KERNEL = 'shape=box, style="rounded,filled", color="#3b82f6", fillcolor="#3b82f62e"'
_GEMM = 'shape=box, style="rounded,filled", color="#a855f7", fillcolor="#a855f72e"'
_PLAN = 'shape=box, style="dashed,filled", color="#d97706", fillcolor="#d9770622"'
_RESULT = 'shape=box, style=filled, color="#16a34a", fillcolor="#16a34a2e"'
_STYLE = (
    "graph [bgcolor=transparent, nodesep=0.2, ranksep=0.28, fontname=Courier];",
    'node [fontname=Courier, fontsize=10, shape=plaintext, height=0, margin="0.1,0.05"];',
    'edge [color="#888888", arrowsize=0.6];',
)
_WIDTH = 40  # characters


def draw(explanation: Explanation) -> str:
    lines = []
    for number, function in enumerate(explanation.functions):
        inner = [f"label={_quote(function.name)};", *_function(function, f"f{number}")]
        lines += [f"subgraph cluster_{number} {{", *(f"  {line}" for line in inner), "}"]
    for number, op in enumerate([*explanation.left, *explanation.breaks]):
        label = _quote("left to torch", str(op))
        lines.append(f"left{number} [shape=box, color=red, label={label}];")
    return _digraph(lines)


def draw_function(function: FunctionReport) -> str:
    return _digraph(_function(function, "f"))


def _digraph(lines: Iterable[str]) -> str:
    return "\n".join(["digraph idxc {", *(f"  {line}" for line in (*_STYLE, *lines)), "}"])


def _function(function: FunctionReport, prefix: str) -> Iterator[str]:
    def node(name: str) -> str:
        return _quote(f"{prefix} {name}")

    loops = [(n, k.name, loop) for n, k in enumerate(function.kernels, 1) for loop in k.loops]
    # An index may be named with the part of it that is meant.
    sources = {plan.name: plan.index.partition("[")[0] for plan in function.plans}
    used = {*function.results, *sources.values(), *(n for *_, loop in loops for n in loop.reads)}
    given = [value for value in function.arguments if value.name in used - sources.keys()]
    for value in (*given, *(v for *_, loop in loops for v in loop.writes)):
        style = f", {_RESULT}" if value.name in function.results else ""
        yield f"{node(value.name)} [label={_quote(value.name, value.type)}{style}];"
    for plan in function.plans:
        subject = f"plan of {plan.index}" if plan.index else f"plan {plan.name}"
        label = _quote(subject, f"{plan.entries} in {plan.segments}, {plan.origin}")
        yield f"{node(plan.name)} [{_PLAN}, label={label}];"
        if plan.index:
            yield f"{node(sources[plan.name])} -> {node(plan.name)} [style=dashed];"
    for position, (number, name, loop) in enumerate(loops):
        box, style = node(f"loop {position}"), _GEMM if name.startswith("gemm") else _KERNEL
        tooltip = _quote(name, loop.schedule)
        yield f"{box} [{style}, label={_label(number, loop)}, tooltip={tooltip}];"
        yield from (f"{node(read)} -> {box};" for read in loop.reads)
        yield from (f"{box} -> {node(value.name)};" for value in loop.writes)
        if loop.plan is not None:
            yield f"{node(loop.plan)} -> {box} [style=dashed];"


def _label(number: int, loop: LoopReport) -> str:
    by_file: dict[str, list[int]] = {}
    for file, _, line in (line.rpartition(":") for line in loop.lines):
        by_file.setdefault(file, []).append(int(line))
    places = [f"{file}:{', '.join(map(str, sorted(lines)))}" for file, lines in by_file.items()]
    texts = f"kernel {number}: {tally(loop.fused) or 'copy'}", *places
    return _quote(*(line for text in texts for line in wrap(text, _WIDTH)))


def _quote(*lines: str) -> str:
    escapes = str.maketrans({"\\": "\\\\", '"': '\\"', "&": "&amp;"})
    shown = ("".join(c if c.isprintable() else "?" for c in line) for line in lines)
    return '"' + "\\n".join(line.translate(escapes) for line in shown) + '"'
