"""`report.html`: a run's results, curves and pictures in one file that needs no other."""

import base64
import io
import json
import logging
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

import jinja2
import yaml
from matplotlib.figure import Figure

from samestep.config.job import Job, Result
from samestep.reporting import console, curves
from samestep.system.files import atomic_write, set_aside, write_json, write_text
from samestep.system.nodes import flattened

log = logging.getLogger(__name__)

_MARK = b"font: 15px/1.5 system-ui, sans-serif; color: #1c2128"  # of page.html
MOST_VALIDATIONS = 9  # of which a page shows the pictures

Pictures = dict[str, Figure | str]  # by title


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
        developing=_developing(folder, result.get("step", 0)),
        texts={title: text for title, text in pictures.items() if isinstance(text, str)},
        config=yaml.safe_dump(job.shareable_cfg, sort_keys=False, allow_unicode=True),
    )
    if (path := folder / "report.html").exists() and _MARK not in path.read_bytes()[:2000]:
        log.warning(f"{path} is no report of samestep's, and is kept as {set_aside(path).name}.")
    write_text(path, page)
    return rendered


def keep(folder: Path, step: int, pictures: Pictures) -> dict[str, bytes]:
    """Write a validation's pictures and texts into the run's folder, and return the former as `write` does."""
    (place := folder / "validations" / f"step-{step:06}").mkdir(parents=True, exist_ok=True)
    rendered, files = {title: png(each) for title, each in pictures.items() if isinstance(each, Figure)}, {}
    for number, (title, each) in enumerate(pictures.items()):
        files[title] = f"{number}.{'png' if title in rendered else 'txt'}"
        with atomic_write(place / files[title]) as file:
            file.write(rendered.get(title) or str(each).encode(errors="replace"))
    write_json(place / "titles.json", files)
    return rendered


def _developing(folder: Path, last_step: int) -> dict[str, list[dict[str, object]]]:
    """By title, what `keep` has written at the first validation, the last, and some evenly between them."""
    places = {int(each.parent.name[5:]): each for each in folder.glob("validations/step-*[0-9]/titles.json")}
    steps, found = sorted(step for step in places if step <= last_step), dict[str, list[dict[str, object]]]()
    chosen = {
        steps[round(n * (len(steps) - 1) / (MOST_VALIDATIONS - 1))] for n in range(MOST_VALIDATIONS) if steps
    }
    for step in sorted(chosen):
        with suppress(OSError, ValueError):  # the user may have deleted some
            for title, name in json.loads(places[step].read_bytes()).items():
                data, is_text = places[step].with_name(name).read_bytes(), name.endswith(".txt")
                shown = {"text": data.decode()} if is_text else {"png": base64.b64encode(data).decode()}
                found.setdefault(title, []).append({"step": step, **shown})
    return found


def template(name: str) -> jinja2.Template:
    """Its values are escaped, so users' text stays text."""
    return jinja2.Environment(
        loader=jinja2.FileSystemLoader(Path(__file__).parent), autoescape=True
    ).get_template(name)


def png(figure: Figure) -> bytes:
    buffer = io.BytesIO()
    figure.savefig(buffer, format="png", dpi=100)
    return buffer.getvalue()
