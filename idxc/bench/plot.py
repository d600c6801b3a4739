"""Draws a benchmark's results."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from pathlib import Path

SPEED = "Speed over the fastest peer\n(higher is better)"
FLOOR = "Time over the floor\n(lower is better)"
MEMORY = "Peak memory over eager's\n(lower is better)"


def draw(heading: str, names: list[str], panels: Mapping[str, Sequence[float]], path: Path) -> None:
    """Each panel has a ratio for each name."""
    from matplotlib import rc_context
    from matplotlib.figure import Figure

    figure = Figure(figsize=(11, 1.4 + 0.27 * len(names)), layout="constrained")
    figure.suptitle(heading)
    plots = figure.subplots(1, len(panels), sharey=True)
    for plot, (title, values) in zip(plots, panels.items(), strict=True):
        plot.bar_label(plot.barh(names, values, color="#3572a5"), fmt="%.2fx", padding=3)
        plot.axvline(1, color="#c44e52", linewidth=1)
        plot.set_title(title, fontsize=10)
        plot.set_xlim(0, 1.2 * max(1, *values))
        plot.spines[["top", "right"]].set_visible(False)
    plots[0].invert_yaxis()
    with rc_context({"svg.fonttype": "none"}):  # text stays text, which keeps the file small
        figure.savefig(path)
