"""`report.html`: a run's results, curves and pictures in one file that needs no other."""

import base64
import io
import logging
from collections.abc import Mapping
from pathlib import Path

import jinja2
import yaml
from matplotlib.figure import Figure

from samestep.config.job import Job, Result
from samestep.reporting import console, curves
from samestep.system.files import set_aside, write_text
from samestep.system.nodes import flattened

log = logging.getLogger(__name__)

_MARK = b"font: 15px/1.5 system-ui, sans-serif; color: #1c2128"  # of page.html


def write(folder: Path, job: Job, result: Result, pictures: Mapping[str, Figure | str]) -> dict[str, bytes]:
    """Write the report, and return the pictures as PNG files for the trackers. Those that are text stay text."""
    rendered = {title: png(figure) for title, figure in pictures.items() if isinstance(figure, Figure)}
    figure = curves.drawn({job.name: curves.read(folder / "metrics.csv")}, job.settings.best.monitor)
    shown = ({"Curves": png(figure)} if figure else {}) | rendered
    columns, rows = console.by_split(result["metrics"])
    page = template("report.html").render(
        name=job.name,
        headline=console.headline(result),
        columns=columns,
        rows=[map(console.cell, row) for row in rows],
        result=result,
        notes=[(key.replace(".", " "), note) for key, note in flattened(result.get("notes") or {})],
        pictures={title: base64.b64encode(data).decode() for title, data in shown.items()},
        texts={title: text for title, text in pictures.items() if isinstance(text, str)},
        config=yaml.safe_dump(job.shareable_cfg, sort_keys=False, allow_unicode=True),
    )
    if (path := folder / "report.html").exists() and _MARK not in path.read_bytes()[:2000]:
        log.warning(f"{path} is no report of samestep's, and is kept as {set_aside(path).name}.")
    write_text(path, page)
    return rendered


def template(name: str) -> jinja2.Template:
    """Its values are escaped, so users' text stays text."""
    return jinja2.Environment(
        loader=jinja2.FileSystemLoader(Path(__file__).parent), autoescape=True
    ).get_template(name)


def png(figure: Figure) -> bytes:
    buffer = io.BytesIO()
    figure.savefig(buffer, format="png", dpi=100)
    return buffer.getvalue()
