"""A sweep's summary: a table, `summary.csv` and a plot, from the record that each job leaves."""

import json
import logging
import math
import statistics
from collections import defaultdict
from contextlib import suppress
from pathlib import Path
from typing import Any

from samestep.reporting import console
from samestep.system import urls
from samestep.system.files import atomic_write, write_csv, write_json

log = logging.getLogger(__name__)

Row = dict[str, Any]

_REPEATS = {"seed": "seeds", "dataset.fold": "folds"}  # swept keys to average over, and what each counts


def retire_records(folder: Path) -> None:
    """When a sweep starts again. Each job writes its own anew, and a finished one's stands in for it until then."""
    for record in records_of(folder).values():
        if record["status"] == "finished":
            write_json(folder / ".jobs" / f"{record['job']}.earlier", record)
    for path in folder.glob(".jobs/*.json"):
        path.unlink()


def records_of(folder: Path, suffix: str = "json") -> dict[int, Row]:
    """By job: its result, with its overrides."""
    found = {}
    for path in folder.glob(f".jobs/*.{suffix}"):
        with suppress(ValueError, TypeError):  # a damaged one is made again from its job's folder
            if {"job", "status", "overrides", "metric"} <= (
                record := dict(json.loads(path.read_bytes()))
            ).keys():
                found[record["job"]] = record
    return found


def summarize(folder: Path, into: Path, is_complete: bool = False) -> list[Row]:
    """Print the summary, write its files `into` a folder, and return its rows.

    `is_complete` says that every job has had its turn.
    """
    if is_complete:
        for path in folder.glob(".jobs/*.earlier"):
            path.unlink()
    by_job = records_of(folder)
    earlier = {
        job: record
        for job, record in records_of(folder, "earlier").items()
        if job not in by_job
        or (by_job[job]["status"], by_job[job]["overrides"]) == ("interrupted", record["overrides"])
    }
    if earlier:
        log.warning(f"The rows of {len(earlier)} jobs are from an earlier start of this sweep.")
    records = [record for _, record in sorted((by_job | earlier).items())]
    if not records:
        return []
    if edited := sum("accepted_edits" in each for each in records):
        log.warning(
            f"{edited} runs were scored before the code was edited. For today's scores, use eval.py and samestep-runs."
        )
    settings = swept_settings([each["overrides"] for each in records])
    swept = list(settings[0])
    rows = [
        {"job": each["job"], **own, "status": _status(each)}
        | {"inexact": console.why_inexact(each) or None}
        | {key: each.get(key) for key in ("world_size", "step", "samples_per_second")}
        | each.get("metrics", {})
        | {"weights_sha256": each.get("weights_sha256")}
        | {"overrides": " ".join(each["overrides"]), "folder": each.get("folder"), "error": each.get("error")}
        for each, own in zip(records, settings, strict=True)
    ]
    metrics = list(dict.fromkeys(name for each in records for name in each.get("metrics", {})))
    best_by = {each["metric"] for each in records}
    main = [name for name in metrics if name.partition("/")[2] in best_by] or metrics[:2]
    front = ["job", *swept, "status", "world_size", "step", "samples_per_second"]
    back = ["weights_sha256", "overrides", "folder", "error", "inexact"]
    write_csv(into / "summary.csv", [*front, *metrics, *back], rows)
    marked = [row | {"status": f"{row['status']}, inexact"} if row["inexact"] else row for row in rows]
    cells = ([*(row.get(key) for key in front + main), (row["weights_sha256"] or "")[:8]] for row in marked)
    console.table(f"Sweep {urls.shown(folder)}", [*front, *main, "weights"], cells)

    # With both, a fold counts once, with its mean over the seeds.
    groups, others = [row for row in rows if row["status"] == "finished"], swept
    names, repeats = [*metrics, "samples_per_second"], [key for key in _REPEATS if key in swept]
    for key in repeats:
        others, what = [other for other in others if other != key], _REPEATS[key]
        if groups := _averaged(groups, others, names, what):
            write_csv(
                into / f"{what}.csv", list(dict.fromkeys(name for row in groups for name in row)), groups
            )
            shown = [*others, what, *(f"{name} {part}" for name in main for part in ("mean", "std"))]
            console.table(f"Over {what}", shown, ([group.get(name) for name in shown] for group in groups))
    if groups:
        groups = groups if repeats else _averaged(groups, ["job", *others], names, "jobs")
        _plot(into / "summary.png", groups, others, [*main, "samples_per_second"])
    return rows


def swept_settings(jobs: list[list[str]]) -> list[dict[str, str | None]]:
    """From each job's overrides, those in which the jobs differ. A variant's name stands for the keys that it sets."""
    settings = [dict(text.lstrip("+").partition("=")[::2] for text in overrides) for overrides in jobs]

    for own in settings:
        if own.get("variant", "").startswith("'"):  # Hydra's quotes
            own["variant"] = own["variant"][1:-1].replace("\\'", "'")

    def count(*keys: str) -> int:
        return len({tuple(own.get(key) for key in keys) for own in settings})

    keys = dict.fromkeys(key for own in settings for key in own)
    swept = ["variant"] if count("variant") > 1 else []
    swept += [key for key in keys if count("variant", key) > count("variant")]
    return [{key: own.get(key) for key in swept} for own in settings]


def _status(record: Row) -> str:
    return "pruned" if record.get("pruned") else record["status"]


def _averaged(rows: list[Row], keys: list[str], names: list[str], what: str) -> list[Row]:
    """The mean and sample standard deviation over the rows that agree in `keys`. A row may hold means itself."""
    members = defaultdict(list)
    for row in rows:
        members[tuple(row[key] for key in keys)].append(row)
    groups = []
    for values, alike in members.items():
        groups.append({**dict(zip(keys, values, strict=True)), what: len(alike)})
        for name in names:
            found = (row.get(f"{name} mean", row.get(name)) for row in alike)
            if scores := [score for score in found if score is not None]:
                spread = len(scores) > 1 and all(map(math.isfinite, scores))
                groups[-1][f"{name} mean"] = sum(scores) / len(scores)
                groups[-1][f"{name} std"] = statistics.stdev(scores) if spread else None
    return groups


def _plot(path: Path, groups: list[Row], keys: list[str], names: list[str]) -> None:
    from matplotlib.figure import Figure

    labels = [" ".join(f"{key.rpartition('.')[2]}={group[key]}" for key in keys) or "all" for group in groups]
    figure = Figure(figsize=(3 + 3 * len(names), 1.2 + 0.3 * len(groups)), layout="constrained")
    for axes, name in zip(figure.subplots(1, len(names), sharey=True, squeeze=False)[0], names, strict=True):
        means = [group.get(f"{name} mean", math.nan) for group in groups]
        deviations = [group.get(f"{name} std") or 0 for group in groups]
        bars = axes.barh(range(len(groups)), means, xerr=deviations, color="#9ec5e8")
        axes.bar_label(bars, fmt="%.4g", label_type="center", fontsize=8)
        axes.set_yticks(range(len(groups)), labels, parse_math=False)
        axes.set_ylim(len(groups) - 0.5, -0.5)
        axes.set_title(name, parse_math=False)
    with atomic_write(path) as file:
        figure.savefig(file, format="png")
