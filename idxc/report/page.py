"""Draws an explanation as HTML, in the page's colours, with no script and nothing to fetch."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from html import escape
from itertools import groupby
from xml.etree import ElementTree

from idxc.errors import UnsupportedError
from idxc.report.dot import draw_function
from idxc.report.explanation import (
    Explanation,
    FunctionReport,
    GraphReport,
    LeftOp,
    format_bytes,
    format_cost,
    tally,
)

_SVG, _LINK = "{http://www.w3.org/2000/svg}", "{http://www.w3.org/1999/xlink}"
_SMALLEST = 0.7
_NOTE = '<p style="margin: 0.3em 0; opacity: 0.75">{}</p>'
_CELL = '<{0} style="text-align: left; padding: 0.2em 1.5em 0.2em 0">{1}</{0}>'


def whole_page(explanation: Explanation) -> str:
    return (
        '<!DOCTYPE html>\n<html lang="en"><meta charset="utf-8">\n'
        '<meta name="viewport" content="width=device-width">\n'
        '<meta name="color-scheme" content="light dark"><title>idxc explain</title>\n'
        f'<body style="margin: 1.5em">{fragment(explanation)}</body></html>'
    )


def for_notebook(explanation: Explanation) -> str:
    """A notebook asks for this by itself, so it gets the text where nothing can be drawn."""
    try:
        return fragment(explanation)
    except UnsupportedError as error:
        return f"<pre>{escape(str(explanation))}</pre>{_NOTE.format(escape(str(error)))}"


def fragment(explanation: Explanation) -> str:
    parts = [f"<p><b>{escape(explanation.summary)}</b></p>"]
    if explanation.cost is not None:
        parts.append(_NOTE.format(f"Cost: {format_cost(explanation.cost)}."))
    parts += _table("Left to torch", explanation.left)
    parts += _table("Graph breaks, at which torch runs an op eagerly", explanation.breaks)
    shown = [graph for graph in explanation.graphs if graph.functions or graph.rest_ops]
    for (number, direction), graphs in groupby(shown, lambda g: (g.number, g.direction)):
        if shown[0].rest:  # a module has no graphs to tell apart
            parts.append(f"<h3>Graph {number}, {direction}</h3>")
        parts += (part for graph in graphs for part in _graph(graph))
    if explanation.remarks:
        remarks = escape("\n".join(map(str, explanation.remarks)))
        parts.append(f"<details><summary><b>Remarks</b></summary><pre>{remarks}</pre></details>")
    text = "\n".join(['<div style="font-family: system-ui, sans-serif">', *parts, "</div>"])
    return text.encode("ascii", "xmlcharrefreplace").decode()


def _table(title: str, ops: Sequence[LeftOp]) -> Iterator[str]:
    if ops:
        yield f'<h3>{title}</h3><table style="color: inherit">'
        rows = [("td", (op.op, op.line, op.reason)) for op in ops]
        for tag, cells in [("th", ("Op", "Line", "Why")), *rows]:
            yield f"<tr>{''.join(_CELL.format(tag, escape(cell)) for cell in cells)}</tr>"
        yield "</table>"


def _graph(graph: GraphReport) -> Iterator[str]:
    for function in graph.functions:
        saved, kept = map(format_bytes, (function.bytes_not_materialised, function.allocated_bytes))
        note = f"On {function.target}. Not materialised: {saved}. Temporary: {kept}."
        yield f"<details open><summary><b>{escape(function.name)}</b></summary>"
        yield _NOTE.format(escape(note))
        yield f'<div style="overflow-x: auto; margin-bottom: 1em">{picture(function)}</div>'
        yield "</details>"
    if graph.rest_ops:
        yield _NOTE.format(escape(f"The rest, run by {graph.rest}: {tally(graph.rest_ops)}."))


def picture(function: FunctionReport) -> str:
    """An SVG element. It is written again from its tree, so all text in it is escaped."""
    try:
        from pygraphviz import AGraph
    except ModuleNotFoundError:
        raise UnsupportedError('drawing needs PyGraphviz: pip install "idxc[draw]"') from None
    root = ElementTree.fromstring(
        AGraph(string=draw_function(function)).draw(format="svg", prog="dot")
    )
    for element in list(root.iter()):
        element[:] = [child for child in element if child.tag != f"{_SVG}title"]
        element.tag = element.tag.removeprefix(_SVG)
        element.attrib.pop("id", None)  # which another picture on the page would repeat
        if element.tag == "text":
            element.set("font-family", "ui-monospace, Menlo, Consolas, monospace")
        if tooltip := element.attrib.pop(f"{_LINK}title", None):
            element.tag, ElementTree.SubElement(element, "title").text = "g", tooltip
    # A wide picture shrinks to fit while its text can be read, and then scrolls.
    least = _SMALLEST * float(root.attrib["width"].removesuffix("pt"))
    root.set("style", f"max-width: 100%; min-width: {least:.0f}pt; height: auto")
    root.attrib |= {"fill": "currentColor", "role": "img", "aria-label": function.name}
    return ElementTree.tostring(root, encoding="unicode")
