"""The curves of `metrics.csv`, of one run or of several overlaid."""

import math
from collections import defaultdict
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.figure import Figure
from matplotlib.lines import Line2D

from samestep.reporting import salvage

MAX_CURVES, MAX_POINTS = 12, 1000
_DASHES = ("solid", "dashed", "dotted", "dashdot")  # or a run would hide another that is the same

Curves = dict[str, np.ndarray]  # by name, rows of (step, value)


def read(path: Path) -> Curves:
    series = defaultdict(list)
    for row in salvage.metric_rows(path):
        for name, value in row.items():
            if name and name not in ("step", "epoch"):
                with suppress(ValueError):  # an empty cell, or a user's note
                    point = (float(row["step"]), float(value))
                    series[name].append(point)
    return {name: np.array(points) for name, points in series.items()}


def drawn(runs: dict[str, Curves], first: str = "") -> Figure | None:
    """A plot for each metric, with the training loss and the metric `first` ahead of the others."""
    names = list(dict.fromkeys(name for curves in runs.values() for name in curves))
    names = sorted(names, key=lambda name: (name not in ("train/loss", first), name.count("/")))[:MAX_CURVES]
    if not names:
        return None
    several = len(runs) > 1
    across, (width, height) = min(2 if several else 4, len(names)), (6, 3.2) if several else (3.2, 2.4)
    down = math.ceil(len(names) / across)
    legend = 0.25 * len(runs) * several
    wide, high = width * across, height * down + legend
    figure = Figure(figsize=(wide, high))
    # Margins in inches. A layout engine would draw everything twice.
    figure.subplots_adjust(0.8 / wide, 0.5 / high, 1 - 0.15 / wide, 1 - (legend + 0.45) / high)
    figure.subplots_adjust(wspace=0.85 / (width - 0.85), hspace=0.95 / (height - 0.95))
    styles: list[Any] = [{"color": f"C{each}", "linestyle": _DASHES[each % 4]} for each in range(len(runs))]
    for number, name in enumerate(names, 1):
        axes = figure.add_subplot(down, across, number, xlabel="step")
        for curves, style in zip(runs.values(), styles, strict=True):
            if len(points := curves.get(name, np.empty((0, 2)))) > MAX_POINTS:
                points = np.array([chunk.mean(axis=0) for chunk in np.array_split(points, MAX_POINTS)])
            axes.plot(*points.T, marker="." if len(points) < 40 else None, linewidth=1, **style)
        axes.set_title(name, y=1, fontsize=10, parse_math=False)
        axes.spines[["top", "right"]].set_visible(False)
    if several:
        lines = [Line2D([], [], **style) for style in styles]
        labels = [
            f" {run}".replace("$", r"\$") for run in runs
        ]  # matplotlib would hide one that begins with "_"
        figure.legend(lines, labels, loc="upper left", frameon=False)
    return figure
