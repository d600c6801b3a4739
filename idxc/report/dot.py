"""Draws an explanation in Graphviz's language."""

from __future__ import annotations

from collections.abc import Iterator

from idxc.report.explanation import Explanation, Function, tally


def draw(explanation: Explanation) -> str:
    lines = ["digraph idxc {", "  node [fontname=monospace, fontsize=10, shape=plaintext];"]
    for number, function in enumerate(explanation.functions):
        lines.append(f"  subgraph cluster_{number} {{")
        lines += [f"    {line}" for line in _function(function, f"f{number}")]
        lines.append("  }")
    for number, op in enumerate([*explanation.left, *explanation.breaks]):
        label = _quote(f"left to torch\n{op}")
        lines.append(f"  left{number} [shape=box, color=red, label={label}];")
    return "\n".join([*lines, "}"])


def _function(function: Function, prefix: str) -> Iterator[str]:
    def node(name: str) -> str:
        return _quote(f"{prefix} {name}")

    yield f"label={_quote(function.name)};"
    loops = [(kernel, loop) for kernel in function.kernels for loop in kernel.loops]
    for value in (*function.arguments, *(v for _, loop in loops for v in loop.writes)):
        border = ", shape=ellipse" if value.name in function.results else ""
        yield f"{node(value.name)} [label={_quote(value.name, value.type)}{border}];"
    for plan in function.plans:
        yield f"{node(plan.name)} [shape=hexagon, label={_quote(f'plan {plan.name}')}];"
        if plan.index:
            yield f"{node(plan.index)} -> {node(plan.name)} [style=dashed];"
    for number, (kernel, loop) in enumerate(loops):
        box = node(f"loop {number}")
        label = _quote(kernel.name, tally(loop.fused), loop.schedule)
        yield f"{box} [shape=box, style=filled, fillcolor=lightblue, label={label}];"
        yield from (f"{node(name)} -> {box};" for name in loop.reads)
        yield from (f"{box} -> {node(value.name)};" for value in loop.writes)
        if loop.plan is not None:
            yield f"{node(loop.plan)} -> {box} [style=dashed];"


def _quote(*lines: str) -> str:
    text = "\n".join(lines).replace("\\", "\\\\").replace('"', '\\"').replace("\n", "\\n")
    return f'"{text}"'
