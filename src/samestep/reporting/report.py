"""`report.html`: a run's results, curves and pictures in one file that needs no other."""

import base64
import io
import math
from collections import defaultdict
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

import jinja2
import numpy as np
import yaml
from matplotlib.figure import Figure

from samestep.config.job import Job, Result
from samestep.config.nodes import flattened
from samestep.files import write_text
from samestep.reporting import console
from samestep.reporting.history import read_rows

MAX_CURVES, MAX_POINTS = 12, 1000


def write(folder: Path, job: Job, result: Result, pictures: Mapping[str, Figure | str]) -> dict[str, bytes]:
    """Write the report, and return the pictures as PNG files for the trackers. Those that are text stay text."""
    rendered = {title: png(figure) for title, figure in pictures.items() if isinstance(figure, Figure)}
    curves = _curves(folder / "metrics.csv", job.settings.best.monitor)
    shown = ({"Curves": png(curves)} if curves else {}) | rendered
    columns, rows = console.by_split(result["metrics"])
    template = jinja2.Template(Path(__file__).with_name("report.html").read_text(), autoescape=True)
    page = template.render(
        name=job.name,
        headline=console.headline(result),
        columns=columns,
        rows=[map(console.cell, row) for row in rows],
        result=result,
        notes=[(key.replace(".", " "), note) for key, note in flattened(result.get("notes") or {})],
        pictures={title: base64.b64encode(data).decode() for title, data in shown.items()},
        texts={title: text for title, text in pictures.items() if isinstance(text, str)},
        config=yaml.safe_dump(job.cfg, sort_keys=False, allow_unicode=True),
    )
    write_text(folder / "report.html", page)
    return rendered


def png(figure: Figure) -> bytes:
    buffer = io.BytesIO()
    figure.savefig(buffer, format="png", dpi=100)
    return buffer.getvalue()


def _curves(path: Path, first: str) -> Figure | None:
    series = defaultdict(list)
    for row in read_rows(path):
        for name, value in row.items():
            if name not in ("step", "epoch"):
                with suppress(ValueError):  # an empty cell, or a user's note
                    point = (float(row["step"]), float(value))
                    series[name].append(point)
    names = sorted(series, key=lambda name: (name not in ("train/loss", first), name.count("/")))[:MAX_CURVES]
    if not names:
        return None
    across = min(4, len(names))
    down = math.ceil(len(names) / across)
    figure = Figure(figsize=(3 * across, 2.2 * down), layout="tight")
    for number, name in enumerate(names, 1):
        points = np.array(series[name])
        if len(points) > MAX_POINTS:
            points = np.array([chunk.mean(axis=0) for chunk in np.array_split(points, MAX_POINTS)])
        axes = figure.add_subplot(down, across, number, xlabel="step")
        axes.plot(*points.T, marker="." if len(points) < 40 else None, linewidth=1)
        axes.set_title(name, fontsize=10, parse_math=False)
        axes.spines[["top", "right"]].set_visible(False)
    return figure
