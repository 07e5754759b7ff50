"""Finding the folder of the run that a command means. No run is changed here."""

import logging
from contextlib import suppress
from dataclasses import asdict
from glob import escape
from pathlib import Path
from typing import Any

from samestep.build.model import Description
from samestep.config.job import Job
from samestep.errors import UserError
from samestep.remote.fetching import look_for_runs
from samestep.remote.urls import shown
from samestep.resume import migrations, store
from samestep.resume.loading import read_outline
from samestep.resume.state import FORMAT, READABLE, Checkpoint
from samestep.runs import provenance
from samestep.runs.folder import RunFolder, label_of, path_for
from samestep.runs.identity import Identity, short_digest

log = logging.getLogger(__name__)

_RUN_FILES = ("config.yaml", "result.json", "metrics.csv", "trace.jsonl", "report.html", "checkpoints")


def look_in_bucket(job: Job) -> None:
    """If the runs lie in one: fetch enough of those that the command could mean, for the functions below."""
    first = path_for(job, f"{label_of(job)}-")
    look_for_runs(first, f"{first.name}~" if job.settings.run.dir and not job.sweep_folder else first.name)


def find(job: Job, identity: Identity, origin: Path | None) -> RunFolder | None:
    """The newest of the runs with these settings, or else the newest that they would make longer."""
    is_named, refusal = bool(job.settings.run.dir and not job.sweep_folder), None
    earlier_digest = short_digest(migrations.settings_in_earlier_names(identity.settings))
    paths = dict.fromkeys(siblings(job, earlier_digest) + siblings(job, identity.digest))
    runs = [RunFolder(path, about=_about(path, identity, is_named)) for path in reversed(paths)]
    for run in sorted(runs, key=lambda run: short_digest(run.about.get("settings")) != identity.digest):
        if not run.about:
            if taken := [name for name in _RUN_FILES if (run.path / name).exists()]:
                unknown = f"{run.path} has no readable run.json or checkpoint"
                refusal = f"{unknown}, and its {taken[0]} would be overwritten."
                if not is_named:
                    log.warning(f"{unknown}, and cannot be continued.")
        elif (version := run.about["format"]) not in READABLE:
            raise UserError(
                f"{run.path} has format {version}, and this samestep reads up to {max(READABLE)}. Upgrade it."
            )
        elif differences := identity.differences(run.about["settings"]):
            refusal = f"{shown(run.path)} holds a run with other settings or data:\n  " + "\n  ".join(
                differences
            )
        elif (
            origin is None
            or shown(origin) == run.about.get("origin")
            or origin == store_of(run.path).last.resolve()
        ):
            return run
        else:
            return None  # going back to an earlier checkpoint must not overwrite the later ones
    if refusal and is_named:
        raise UserError(f"{refusal}\nChoose another run.dir, or start anew beside it with resume=never.")
    return None


def siblings(job: Job, digest: str) -> list[Path]:
    """The run's folder, and those beside it that were started anew: `name~2`, `name~3` and so on."""
    base = path_for(job, f"{label_of(job)}-{digest}")
    base = base.resolve() if base.name in ("", "..") else base
    if base.exists() and not base.is_dir():
        raise UserError(f"run.dir={base} is a file. Name a folder.")
    suffixes = [path.name.rpartition("~")[2] for path in base.parent.glob(f"{escape(base.name)}~*")]
    numbers = sorted(filter(str.isdecimal, suffixes), key=int)
    return [base, *(base.with_name(f"{base.name}~{number}") for number in numbers)]


def unused(job: Job, identity: Identity) -> Path:
    base, *later = siblings(job, identity.digest)
    if not later and not any((base / name).exists() for name in ("run.json", *_RUN_FILES)):
        return base
    number = int(later[-1].name.rpartition("~")[2]) if later else 1
    return base.with_name(f"{base.name}~{number + 1}")


def store_of(folder: Path) -> store.Store:
    return store.Store(folder / "checkpoints")


def _about(folder: Path, identity: Identity, is_named: bool) -> dict[str, Any]:
    """What its run.json says or would say. It is empty if the folder holds no run."""
    about = RunFolder(folder).read("run.json") or _from_a_checkpoint(folder, identity, is_named)
    return migrations.run_json(about, folder)


def _from_a_checkpoint(folder: Path, identity: Identity, is_named: bool) -> dict[str, Any]:
    """What an older one does not say is taken to be as it is now. For the settings, the folder's hash vouches."""
    saved = Description.of(readable_checkpoint(folder) or {})
    if not saved.id or (is_named and not saved.settings):
        return {}
    about = asdict(identity) | {"id": saved.id, "origin": None, "format": FORMAT}
    return about | {"settings": saved.settings or identity.settings} | (saved.inputs or {})


def readable_checkpoint(folder: Path) -> Checkpoint | None:
    for path in (store_of(folder).last, store_of(folder).previous):
        with suppress(UserError):
            return read_outline(path)
    return None


def mention_unfinished(job: Job, identity: Identity) -> None:
    """Before a new run starts: those that this command would have continued, but for edited data or YAML files."""
    if job.settings.resume.fork:
        return
    pattern = path_for(job, f"{label_of(job)}-")
    for run in map(RunFolder, sorted(pattern.parent.glob(f"{escape(pattern.name)}*"))):
        with suppress(OSError):  # another user's
            result = run.read("result.json")
            if not result.get("step") or result["status"] == "finished":
                continue
            changes = identity.differences(run.read("run.json").get("settings", {}))
            unfinished = f"is unfinished at step {result['step']}"
            if len(changes) == 1 and changes[0].startswith("data:"):
                log.warning(
                    f"The data has changed, so this is a new run. {run.path} has the same settings, and "
                    f"{unfinished}. With its data restored, this command continues it."
                )
            elif changes and all(change.startswith("resume.skip_steps") for change in changes):
                log.warning(
                    f"resume.skip_steps makes this a new run, from step 0. To go on from {run.path}, which "
                    f"{unfinished}, add resume.fork={shown(store_of(run.path).last)}."
                )
            elif changes and not job.sweep_folder and provenance.has_started(job, run.path):
                log.warning(
                    f"The config has changed ({'; '.join(changes)}), so this is a new run. {run.path} is from "
                    f"the same command, and {unfinished}. With those values restored, this command continues it."
                )
