"""Draws the benchmark's results."""

from __future__ import annotations

from collections.abc import Mapping
from pathlib import Path

from matplotlib import rc_context
from matplotlib.figure import Figure

from idxc.bench.measure import OURS, Result

TITLE = "idxc, forward plus backward: "  # also how a later run knows the plot as its own


def draw(results: Mapping[str, Result], machine: str, path: Path) -> None:
    panels = {
        "Speed over the fastest peer\n(higher is better)": [r.speed_up for r in results.values()],
        "Time over the floor\n(lower is better)": [r.from_floor for r in results.values()],
        "Peak memory over eager's\n(lower is better)": [
            r.peak_bytes[OURS] / r.peak_bytes["eager"] for r in results.values()
        ],
    }
    figure = Figure(figsize=(11, 1.4 + 0.27 * len(results)), layout="constrained")
    figure.suptitle(TITLE + machine)
    plots = figure.subplots(1, len(panels), sharey=True)
    for plot, (title, values) in zip(plots, panels.items(), strict=True):
        plot.bar_label(plot.barh(list(results), values, color="#3572a5"), fmt="%.2fx", padding=3)
        plot.axvline(1, color="#c44e52", linewidth=1)
        plot.set_title(title, fontsize=10)
        plot.set_xlim(0, 1.2 * max(1, *values))
        plot.spines[["top", "right"]].set_visible(False)
    plots[0].invert_yaxis()
    with rc_context({"svg.fonttype": "none"}):  # text stays text, which keeps the file small
        figure.savefig(path)
