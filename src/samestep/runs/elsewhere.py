"""The runs that another command has made with a job's settings: alone, in its sweep or in another."""

import os
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from samestep.config.job import Job
from samestep.remote.siblings import siblings_of
from samestep.remote.storage import look_for_runs_below
from samestep.runs.folder import RunFolder
from samestep.runs.identity import Identity, counted
from samestep.system.nodes import flattened
from samestep.system.urls import url_of

DEPTH = 3  # below the outputs, as in outputs/paper/table-1/RUN

# A run goes on under other values of these, but no job takes one elsewhere that began with others.
_CHANGE_THE_BITS = (
    *("compile", "earlier_defaults", "defaults_version", "loader.on_bad_sample"),
    *("trainer.use_distributed_sampler", "trainer.deterministic", "trainer.benchmark"),
    *("tests on its fold", "prunes", "most devices"),
)


def look_in_bucket(job: Job, identity: Identity) -> None:
    """There a run is known by the hash in its name, since reading them all would take long."""
    for folder in _places(job):
        look_for_runs_below(folder, _names_of(identity))


def runs_of(job: Job, identity: Identity) -> list[Path]:
    """Those that began with these settings, and that this job would have trained in the same way."""
    began_with, found = f'"{identity.placeless_digest}"'.encode(), []
    for path in _all_runs(job):
        if url_of(path) and not _names_of(identity).fullmatch(path.name):
            continue  # this machine's copy may be old
        with suppress(OSError):  # another user's
            if (
                began_with in (path / "run.json").read_bytes()
                and _is_newest(path)
                and _suits(job, RunFolder(path))
            ):
                found.append((_preference(path), path))
    return [path for _, path in sorted(found)]


def virtual_device_counts(job: Job) -> set[int]:
    """Of all runs that the job could take."""
    counts = set()
    for path in _all_runs(job):
        with suppress(OSError):
            counts.add(RunFolder(path).read("result.json").get("virtual_devices", 0))
    return counts - {0}


def _all_runs(job: Job) -> set[Path]:
    depths = {str(folder): 2 if url_of(folder) else DEPTH for folder in _places(job)}
    return {Path(run) for folder, depth in depths.items() for run in _runs_below(folder, depth)}


def _places(job: Job) -> list[Path]:
    """None if the command names its run's folder. Nor for a search that prunes, which goes by its own trials."""
    run, outputs = job.settings.run, job.settings.paths.outputs
    if (run.dir and not job.sweep_folder) or job.settings.best.pruner:
        return []
    sweep = job.sweep_folder and (run.dir or job.sweep_folder)
    return [outputs, sweep] if sweep and sweep.parent != outputs else [outputs]


def _names_of(identity: Identity) -> re.Pattern[str]:
    return re.compile(rf".*-{identity.digest}(~\d+)?")


def _runs_below(folder: str, depth: int) -> Iterator[str]:
    with suppress(OSError), os.scandir(folder) as entries:
        for entry in entries:
            if entry.is_dir() and not entry.name.startswith("."):
                if os.path.exists(f"{entry.path}/run.json"):
                    yield entry.path
                elif depth > 1:
                    yield from _runs_below(entry.path, depth - 1)


def _is_newest(path: Path) -> bool:
    """To eval.py, a folder stands for its newest sibling."""
    return siblings_of(path.with_name(re.sub(r"~\d+$", "", path.name)))[-1] == path


def circumstances(job: Job) -> dict[str, Any]:
    """For a new run's run.json: what it begins with beyond its identity, and which of that its sweep has chosen."""
    in_identity = counted(job.cfg)
    values = {
        key: each for key, each in flattened(job.as_asked or job.shareable_cfg) if key not in in_identity
    }
    values |= job.choices | {
        "tests on its fold": job.tests_on_its_fold,
        "prunes": bool(job.settings.best.pruner),
    }
    values["most devices"] = (
        0 if job.settings.virtual_devices or job.settings.loader.per_device else job.most_devices
    )
    return {"values": values, "swept": list(job.swept)}


def is_set_apart(job: Job, about: dict[str, Any], also: Sequence[str] = ()) -> bool:
    """Whether the run's sweep or the job's is there to try another value, as one over the devices is."""
    ours = circumstances(job)
    theirs = about.get("circumstances", ours)
    keys = (*ours["swept"], *theirs["swept"], *also)
    return any(ours["values"].get(key) != theirs["values"].get(key) for key in keys)


def _suits(job: Job, run: RunFolder) -> bool:
    about, named = run.read("run.json"), ["run.name"] if job.settings.run.name else []
    may_use = run.read("result.json").get("status") == "finished" or os.access(run.path, os.W_OK)
    return may_use and "circumstances" in about and not is_set_apart(job, about, [*_CHANGE_THE_BITS, *named])


def _preference(path: Path) -> tuple[bool, float]:
    """A run before a copy of it, and then the newest."""
    made_in = RunFolder(path).read("result.json").get("folder", "")
    return Path(made_in).parts[-2:] != path.parts[-2:], -(path / "run.json").stat().st_mtime
