"""Several runs on one page, and the step at which two of them first part."""

import base64
import json
import zlib
from collections import Counter
from itertools import combinations
from pathlib import Path
from typing import Any, NamedTuple

from samestep.errors import UserError
from samestep.remote.storage import fetch
from samestep.reporting import console, curves, salvage
from samestep.runs import report
from samestep.runs.entries import Entry
from samestep.runs.outputs import Output
from samestep.system.files import write_text

MOST_RUNS = 20
_TITLE = "Runs compared"

# By step and by batch within it: a checksum of the samples, or None if they are not known, and the loss.
Course = dict[tuple[int, int], tuple[int | None, float | None]]


class Parting(NamedTuple):
    one: str
    other: str
    finding: str
    step: int | None  # the first that differs, or the last if only the final weights do


def write(path: Path, entries: dict[str, Entry], table: list[dict[str, Any]]) -> list[Parting]:
    """`table` has a row for each of the `entries`. Returns each pair of runs with where they part."""
    if len(entries) > MOST_RUNS:
        raise UserError(
            f"A page takes {MOST_RUNS} runs, and these are {len(entries)}. Choose with --where or --top."
        )
    for entry in entries.values():
        for name in ("metrics.csv", "trace.jsonl"):
            fetch(entry.folder / name)
    series = {name: curves.read(entry.folder / "metrics.csv") for name, entry in entries.items()}
    traces = {name: _traced(entry.folder / "trace.jsonl") for name, entry in entries.items()}
    partings = []
    for pair in combinations(entries, 2):
        ours, theirs = (
            traces[name] if all(map(traces.get, pair)) else _logged(series[name]) for name in pair
        )
        partings.append(Parting(*pair, *_parting(entries[pair[0]], entries[pair[1]], ours, theirs)))
    figure = curves.drawn(series, next(iter(entries.values())).best.get("metric", ""))
    keys = dict.fromkeys(key for row in table for key in row if key != "run")
    page = report.template("comparison.html").render(
        name=_TITLE,
        runs=list(entries),
        rows={key: [console.cell(row.get(key)) for row in table] for key in keys},
        partings=partings,
        curves=figure and base64.b64encode(report.png(figure)).decode(),
    )
    with Output(path, "--html").replaced() as new:
        write_text(new / path.name, page)
    return partings


def _traced(path: Path) -> Course:
    course, batches = Course(), Counter[int]()
    for line in salvage.trace_lines(path):
        course[line["step"], batches[line["step"]]] = (
            zlib.crc32(json.dumps(line["samples"]).encode()),
            line["loss"],
        )
        batches[line["step"]] += 1
    return course


def _logged(series: curves.Curves) -> Course:
    return {(int(step), 0): (None, float(loss)) for step, loss in series.get("train/loss", ())}


def _parting(one: Entry, other: Entry, ours: Course, theirs: Course) -> tuple[str, int | None]:
    if not (shared := sorted(ours.keys() & theirs.keys())):
        return "They have no step in common.", None
    if one.settings and other.settings and one.settings.get("data") != other.settings.get("data"):
        return f"They part at step {shared[0][0]}, in data: their data sets differ.", shared[0][0]
    for key in shared:
        (samples, loss), (other_samples, other_loss) = ours[key], theirs[key]
        if samples != other_samples:
            return f"They part at step {key[0]}, in data: the batches hold other samples.", key[0]
        if repr(loss) != repr(other_loss):
            batch = "without a trace, the samples are not known" if samples is None else "on the same samples"
            first, second = ("none" if each is None else f"{each:.9g}" for each in (loss, other_loss))
            if first == second:
                first, second = repr(loss), repr(other_loss)
            return f"They part at step {key[0]}, in loss: {first} against {second}, {batch}.", key[0]
    weights = {entry.result.get("weights_sha256") for entry in (one, other)}
    if ours.keys() != theirs.keys() or None in weights:
        return f"They agree up to step {shared[-1][0]}, the last that both have taken.", None
    agreeing = f"They agree at all {shared[-1][0] + 1} steps"
    if len(weights) == 1:
        return f"{agreeing}, and end at the same weights.", None
    return f"{agreeing}, but end at other weights.", shared[-1][0]
