"""Sweeps: every job runs whatever became of the others, and the end is a table, `summary.csv` and a plot."""

import csv
import io
import json
import logging
import math
import re
import statistics
import sys
from collections import defaultdict
from collections.abc import Callable
from pathlib import Path
from typing import Any

from filelock import BaseFileLock, FileLock, Timeout
from hydra.experimental.callback import Callback
from omegaconf import DictConfig

from samestep.errors import RunError, Stopped, UserError
from samestep.files import atomic_write, csv_text, write_json, write_text
from samestep.run import cluster, console, launch
from samestep.run.identity import neutral, short_digest
from samestep.run.job import Job, Result

log = logging.getLogger(__name__)

Row = dict[str, Any]


def identify(arguments: list[str]) -> str:
    """The same for the same sweep, so that running it again finds its jobs."""

    per_device = "loader.per_device=true" in map(str.lower, arguments)

    def counts(argument: str) -> bool:
        key, _, value = argument.lstrip("+~").partition("=")
        if key in ("-m", "--multirun", "hydra/launcher"):  # where the jobs run
            return False
        if key in ("run.name", "run.dir") or (per_device and key in ("loader.per_device", "trainer.devices")):
            return True
        return not neutral(key) or bool(re.search(r"[,(]", value) and value[0] != "[")

    return short_digest(list(filter(counts, arguments)))


def run(job: Job, start: Callable[[Job], Result], own_processes: bool) -> float | None:
    """Run one job and record it. Returns its best validation score, which is a search's objective."""
    assert job.sweep
    folder, number = Path(job.sweep[0]), job.sweep[1]
    if cluster.started_ranks() and not own_processes:
        raise UserError(
            "A sweep starts each job's ranks itself. Run it without torchrun or srun, or use submitit."
        )
    console.configure(cluster.rank() == 0)
    log.info("Job %d: %s", number, " ".join(job.overrides))

    def record(result: Result) -> None:
        if cluster.rank() == 0:
            (folder / ".jobs").mkdir(parents=True, exist_ok=True)
            about = {"job": number, "overrides": job.overrides, "metric": job.cfg["best"]["metric"]}
            write_json(folder / ".jobs" / f"{number}.json", result | about)

    record({"status": "interrupted"})
    try:
        result = start(job)
    except RunError as error:
        log.error("Job %d failed. %s", number, "" if error.told else error)
        result = {"status": "failed", "error": str(error).splitlines()[-1]}
    except Stopped:
        if not own_processes:
            summarize(folder)
        raise
    finally:
        if own_processes:
            launch.end_server()
    record(result)
    return (result.get("best") or {}).get("score")


class Summary(Callback):
    """Hydra calls this in the process that was given the command, wherever the jobs run."""

    folder: Path | None = None
    lock: BaseFileLock  # not on the instance, which submitit pickles

    def on_multirun_start(self, config: DictConfig, **_: Any) -> None:
        Summary.folder = Path(config.hydra.sweep.dir)
        Summary.lock = FileLock(Summary.folder / ".lock", timeout=0)  # held until this process ends
        try:
            Summary.lock.acquire()
        except Timeout:  # Hydra would turn an ordinary exception into a warning
            print(f"error: This sweep is running already, in {Summary.folder}.", file=sys.stderr)
            raise SystemExit(UserError.exit_code) from None
        for record in Summary.folder.glob(".jobs/*.json"):
            record.unlink()  # each job writes its own again

    def on_multirun_end(self, config: DictConfig, **_: Any) -> None:
        if any(row["status"] != "finished" for row in summarize(Path(config.hydra.sweep.dir))):
            raise SystemExit(1)


def abandoned(error: Exception) -> RunError:
    """submitit stops waiting at the first job that is refused or vanishes, and Hydra ends there."""
    assert Summary.folder
    summarize(Summary.folder)
    return RunError(
        f"{error}\nJobs that were submitted go on. When squeue shows none, run the same command to finish "
        "the sweep."
    )


def summarize(folder: Path) -> list[Row]:
    records = sorted(
        (json.loads(path.read_text()) for path in folder.glob(".jobs/*.json")), key=lambda r: r["job"]
    )
    if not records:
        return []
    settings = [
        dict(override.lstrip("+").partition("=")[::2] for override in each["overrides"]) for each in records
    ]
    swept = [
        key
        for key in dict.fromkeys(k for each in settings for k in each)
        if len({s.get(key) for s in settings}) > 1
    ]
    rows = [
        {"job": each["job"], **{key: own.get(key) for key in swept}, "status": each["status"]}
        | {key: each.get(key) for key in ("world_size", "step", "samples_per_second")}
        | each.get("metrics", {})
        | {"overrides": " ".join(each["overrides"]), "folder": each.get("folder"), "error": each.get("error")}
        for each, own in zip(records, settings, strict=True)
    ]
    metrics = list(dict.fromkeys(name for each in records for name in each.get("metrics", {})))
    main = [
        name for name in metrics if name.partition("/")[2] in {each["metric"] for each in records}
    ] or metrics[:2]
    front = ["job", *swept, "status", "world_size", "step", "samples_per_second"]
    _write_csv(folder / "summary.csv", [*front, *metrics, "overrides", "folder", "error"], rows)
    console.table(f"Sweep {folder}", front + main, ([row.get(key) for key in front + main] for row in rows))

    others = [key for key in swept if key != "seed"]
    groups = _over_seeds(rows, others if "seed" in swept else ["job", *others], metrics)
    if "seed" in swept and groups:
        _write_csv(
            folder / "seeds.csv", list(dict.fromkeys(key for group in groups for key in group)), groups
        )
        shown = [*others, "seeds", *(f"{name} {part}" for name in main for part in ("mean", "std"))]
        console.table("Over seeds", shown, ([group.get(key) for key in shown] for group in groups))
    if groups:
        _plot(folder / "summary.png", groups, others, [*main, "samples_per_second"])
    return rows


def _over_seeds(rows: list[Row], keys: list[str], metrics: list[str]) -> list[Row]:
    """The mean and sample standard deviation of the finished jobs that agree in `keys`."""
    members = defaultdict(list)
    for row in rows:
        if row["status"] == "finished":
            members[tuple(row[key] for key in keys)].append(row)
    groups = []
    for values, alike in members.items():
        groups.append({**dict(zip(keys, values, strict=True)), "seeds": len(alike)})
        for name in (*metrics, "samples_per_second"):
            if scores := [row[name] for row in alike if row.get(name) is not None]:
                spread = len(scores) > 1 and all(map(math.isfinite, scores))
                groups[-1] |= {
                    f"{name} mean": sum(scores) / len(scores),
                    f"{name} std": statistics.stdev(scores) if spread else None,
                }
    return groups


def _write_csv(path: Path, columns: list[str], rows: list[Row]) -> None:
    text = io.StringIO()
    lines: list[list[Any]] = [columns, *([row.get(key) for key in columns] for row in rows)]
    for line in lines:
        csv.writer(text).writerow([csv_text(cell) if isinstance(cell, str) else cell for cell in line])
    write_text(path, text.getvalue())


def _plot(path: Path, groups: list[Row], keys: list[str], names: list[str]) -> None:
    from matplotlib.figure import Figure

    labels = [" ".join(f"{key.rpartition('.')[2]}={group[key]}" for key in keys) or "all" for group in groups]
    figure = Figure(figsize=(3 + 3 * len(names), 1.2 + 0.3 * len(groups)), layout="constrained")
    for axes, name in zip(figure.subplots(1, len(names), sharey=True, squeeze=False)[0], names, strict=True):
        means = [group.get(f"{name} mean", math.nan) for group in groups]
        bars = axes.barh(
            range(len(groups)),
            means,
            xerr=[group.get(f"{name} std") or 0 for group in groups],
            color="#9ec5e8",
        )
        axes.bar_label(bars, fmt="%.4g", label_type="center", fontsize=8)
        axes.set_yticks(range(len(groups)), labels, parse_math=False)
        axes.set_ylim(len(groups) - 0.5, -0.5)
        axes.set_title(name, parse_math=False)
    with atomic_write(path) as file:
        figure.savefig(file, format="png")
