"""Finding the folder of the run that a command means. No run is changed here."""

import logging
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import asdict, replace
from functools import cache
from glob import escape
from pathlib import Path
from typing import Any

from samestep.config.build.model import Description
from samestep.config.job import Job
from samestep.errors import UserError
from samestep.remote.siblings import siblings_of
from samestep.remote.storage import look_for_runs
from samestep.resume import migrations, store
from samestep.resume.loading import read_outline
from samestep.resume.state import FORMAT, READABLE, Checkpoint
from samestep.runs import elsewhere, provenance
from samestep.runs.folder import RunFolder, label_of, path_for
from samestep.runs.identity import Identity, digest_of_weights, placeless
from samestep.system.checksums import short_digest
from samestep.system.files import HASHED_NAME, RUN_FILES
from samestep.system.urls import shown

log = logging.getLogger(__name__)


def look_in_bucket(job: Job) -> None:
    """If the runs lie in one: fetch enough of those that the command could mean, for the functions below."""
    first = path_for(job, f"{label_of(job)}-")
    look_for_runs(first, f"{first.name}~" if job.settings.run.dir and not job.sweep_folder else first.name)


def find(job: Job, identity: Identity, origin: Path | None) -> RunFolder | None:
    """The run in the job's own place, unless that is out of date and one elsewhere is not."""
    fork, own = job.settings.resume.fork, _in_its_own_place(job, identity, origin)

    @cache
    def as_it_would_begin() -> Identity:
        return (
            replace(identity, initial_weights=digest_of_weights(fork, is_needed=False)) if fork else identity
        )

    def is_outdated(run: RunFolder) -> bool:
        # A fork that is under way has its own copy of its parent's checkpoint.
        now = identity if run is own and not is_finished(run, identity) else as_it_would_begin()
        return bool(now.changes(run.about, job.settings.resume.accept_edits))

    def rank(run: RunFolder) -> tuple[bool, bool]:
        is_done = is_finished(run, identity)
        return (True, is_done) if is_outdated(run) else (False, not is_done)

    def may_take(run: RunFolder) -> bool:
        """What another command has begun with other code or data is not for this one to finish."""
        if run.about.get("format") not in READABLE or identity.differences(run.about):
            return False
        return is_finished(run, identity) or not is_outdated(run) or provenance.has_started(job, run.path)

    found = own
    if not origin and (not own or is_outdated(own)):
        others = (RunFolder(path, _about(path, identity, False)) for path in elsewhere.runs_of(job, identity))
        found = min([*([own] if own else []), *filter(may_take, others)], key=rank, default=None)
    if found and is_finished(found, identity):
        identity.initial_weights = as_it_would_begin().initial_weights
    return found


def is_finished(run: RunFolder, identity: Identity) -> bool:
    """With these very settings. Higher limits make it go on."""
    return run.read("result.json").get("status") == "finished" and has_these_settings(run, identity)


def _in_its_own_place(job: Job, identity: Identity, origin: Path | None) -> RunFolder | None:
    """The newest of the runs with these settings, or else the newest that they would make longer."""
    is_named, refusal = bool(job.settings.run.dir and not job.sweep_folder), None
    earlier_digest = short_digest(migrations.settings_in_earlier_names(identity.settings))
    paths = dict.fromkeys(siblings(job, earlier_digest) + siblings(job, identity.digest))
    paths = dict.fromkeys(path for path in _named_otherwise(job, identity) if path not in paths) | paths
    runs = [RunFolder(path, about=_about(path, identity, is_named)) for path in reversed(paths)]
    for run in sorted(runs, key=lambda run: not has_these_settings(run, identity)):
        if not run.about:
            if taken := [name for name in _files_of(job) if (run.path / name).exists()]:
                unknown = f"{run.path} has no readable run.json or checkpoint"
                refusal = f"{unknown}, and its {taken[0]} would be overwritten."
                if not is_named:
                    log.warning(f"{unknown}, and cannot be continued.")
        elif (version := run.about["format"]) not in READABLE:
            raise UserError(
                f"{run.path} has format {version}, and this samestep reads up to {max(READABLE)}. Upgrade it."
            )
        elif job.sweep_folder and elsewhere.is_set_apart(job, run.about):
            continue  # another job had this number
        elif differences := identity.differences(run.about):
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
    return siblings_of(base)


def of_this_name(job: Job) -> list[Path]:
    """The folders that the command could mean, whatever its hash, the newest of each hash last."""
    if job.settings.run.dir and not job.sweep_folder:
        return siblings(job, "")
    first = path_for(job, f"{label_of(job)}-")
    found = {path: HASHED_NAME.fullmatch(path.name) for path in first.parent.glob(f"{escape(first.name)}*")}
    order = {
        path: (name[1], int(name[2] or 1))
        for path, name in found.items()
        if name and name.start(1) == len(first.name)
    }
    return sorted(order, key=order.__getitem__)


def _named_otherwise(job: Job, identity: Identity) -> Iterator[Path]:
    """Runs that began with these settings, but with their data in another place or with a secret in their hash."""
    digest = identity.placeless_digest
    for path in of_this_name(job):
        with suppress(OSError):  # another user's
            stored = RunFolder(path).read("run.json")
            if (stored.get("began_with") or _read(path, stored).get("began_with")) == digest:
                yield path


def has_these_settings(run: RunFolder, identity: Identity) -> bool:
    return short_digest(placeless(run.about.get("settings", {}))) == identity.placeless_digest


def _files_of(job: Job) -> list[str]:
    return [name for name in RUN_FILES if job.settings.federation or not name.startswith("clients")]


def unused(job: Job, identity: Identity) -> Path:
    base, *later = siblings(job, identity.digest)
    about = _read(base, RunFolder(base).read("run.json"))
    if identity.other_data_elsewhere(about):  # so it is no rerun
        base, *later = siblings(job, short_digest([identity.settings, identity.contents.place]))
    elif job.sweep_folder and elsewhere.is_set_apart(job, about):
        base, *later = siblings(job, short_digest([identity.settings, list(job.overrides)]))
    if not later and not any((base / name).exists() for name in ("run.json", *_files_of(job))):
        return base
    number = int(later[-1].name.rpartition("~")[2]) if later else 1
    return base.with_name(f"{base.name}~{number + 1}")


def store_of(folder: Path) -> store.Store:
    return store.Store(folder / "checkpoints")


def _about(folder: Path, identity: Identity, is_named: bool) -> dict[str, Any]:
    """What its run.json says or would say. It is empty if the folder holds no run."""
    return _read(folder, RunFolder(folder).read("run.json") or _from_a_checkpoint(folder, identity, is_named))


def _read(folder: Path, stored: dict[str, Any]) -> dict[str, Any]:
    about = migrations.run_json(stored, folder)
    if about and "began_with" not in about and short_digest(stored["settings"]) in folder.name:
        about["began_with"] = short_digest(placeless(about["settings"]))
    return about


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
            changes = identity.differences(_read(run.path, run.read("run.json")))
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
