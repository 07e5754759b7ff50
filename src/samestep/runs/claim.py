"""Finding the run that a command means, and deciding whether it is finished, continues or starts anew."""

import logging
import shutil
import uuid
from contextlib import ExitStack, suppress
from dataclasses import asdict
from glob import escape
from pathlib import Path
from typing import Any

import yaml

from samestep.build.model import Description
from samestep.config.job import Job
from samestep.errors import UserError
from samestep.files import atomic_write, write_json
from samestep.resume import store
from samestep.resume.state import FORMAT, READABLE, TrainingState
from samestep.runs import provenance
from samestep.runs.folder import RunFolder, label_of, path_for
from samestep.runs.identity import Identity, short_digest

log = logging.getLogger(__name__)

_RUN_FILES = ("config.yaml", "result.json", "metrics.csv", "trace.jsonl", "report.html", "checkpoints")


def claim(job: Job, identity: Identity, world_size: int, cleanup: ExitStack) -> RunFolder:
    """On rank zero: find or create the run's folder, and lock it until `cleanup` closes."""
    resume, label = job.settings.resume, label_of(job)
    origin = resume.path and resume.path.resolve()
    siblings = _siblings(path_for(job, f"{label}-{identity.digest}"))
    run = None
    if resume.policy != "never":
        named_by_user = bool(job.settings.run.dir and not job.sweep_folder)
        run = _find(siblings, identity, origin, must_match=named_by_user)
        run = run or _find(_siblings(path_for(job, f"{label}-{identity.former_digest}")), identity, origin)
    if run:
        cleanup.enter_context(store.locked(run.path))
        run = _reopen(run, identity)
    if run and run.finished:
        return run
    if not (run and run.start):
        _require_a_start(job, identity, origin, siblings[-1])
    if not run:
        run = RunFolder(_unused(siblings), uuid.uuid4().hex[:12])
        cleanup.enter_context(store.locked(run.path))

    about = {"origin": origin and str(origin), "initial_weights": None} | run.read("run.json")
    about |= {key: value for key, value in asdict(identity).items() if value is not None}
    write_json(run.path / "run.json", {"id": run.id} | about | {"format": FORMAT})
    if origin and not run.start:
        run.start = _copy_in(origin, run)
    provenance.record(job, run.path, identity.code)
    # The status is "interrupted" until the run has finished, so it stays true whatever kills the run.
    so_far = {"step": 0, "epoch": 0} | run.read("result.json")
    so_far |= {"status": "interrupted", "world_size": world_size, "metrics": {}, "weights_sha256": None}
    run.update_result(**so_far | {"name": job.name, "error": None})
    return run


def _siblings(base: Path) -> list[Path]:
    """The folder, and the runs beside it that were started anew: `name~2`, `name~3` and so on."""
    base = base.resolve() if base.name in ("", "..") else base
    if base.exists() and not base.is_dir():
        raise UserError(f"run.dir={base} is a file. Name a folder.")
    suffixes = [path.name.rpartition("~")[2] for path in base.parent.glob(f"{escape(base.name)}~*")]
    numbers = sorted(filter(str.isdecimal, suffixes), key=int)
    return [base, *(base.with_name(f"{base.name}~{number}") for number in numbers)]


def _unused(siblings: list[Path]) -> Path:
    base, *later = siblings
    if not later and not any((base / name).exists() for name in ("run.json", *_RUN_FILES)):
        return base
    number = int(later[-1].name.rpartition("~")[2]) if later else 1
    return base.with_name(f"{base.name}~{number + 1}")


def _settings_of(run: RunFolder, identity: Identity) -> dict[str, Any]:
    settings = run.read("run.json").get("settings", {})
    if settings and identity.former_digest != identity.digest:
        with suppress(OSError, yaml.YAMLError):
            return identity.migrated(settings, yaml.safe_load((run.path / "config.yaml").read_text()))
    return settings


def _find(
    siblings: list[Path], identity: Identity, origin: Path | None, must_match: bool = False
) -> RunFolder | None:
    """The newest of the runs with these settings, or else the newest that they would make longer."""
    refusal, runs = None, [RunFolder(path) for path in reversed(siblings)]
    for run in sorted(runs, key=lambda run: short_digest(_settings_of(run, identity)) != identity.digest):
        if not (about := run.read("run.json")):
            if taken := [name for name in _RUN_FILES if (run.path / name).exists()]:
                refusal = f"{run.path} is not a run's folder, and its {taken[0]} would be overwritten."
        elif about["format"] not in READABLE:
            raise UserError(
                f"{run.path} has format {about['format']}, and this samestep reads up to {FORMAT}. Upgrade it."
            )
        elif differences := identity.differences(_settings_of(run, identity)):
            refusal = f"{run.path} holds a run with other settings or data:\n  " + "\n  ".join(differences)
        elif origin is None or str(origin) == about["origin"] or origin == _store(run).last.resolve():
            return run
        else:
            return None  # going back to an earlier checkpoint must not overwrite the later ones
    if refusal and must_match:
        raise UserError(f"{refusal}\nChoose another run.dir, or start anew beside it with resume=never.")
    return None


def _reopen(run: RunFolder, identity: Identity) -> RunFolder | None:
    """The run, marked as finished or with the checkpoint to continue. None if its result is out of date."""
    about, result = run.read("run.json"), run.read("result.json")
    changed, run.id = identity.changes(about), about["id"]
    if result.get("status") == "finished" and short_digest(_settings_of(run, identity)) == identity.digest:
        if changed:
            log.warning(f"{run.path} is finished, but its {changed} changed since. Training anew beside it.")
            return None
        run.finished = True
        return run
    run.start = _store(run).newest()
    if not run.start and result.get("step"):
        raise UserError(
            f"{run.path} had reached step {result['step']}, but its checkpoints are gone. Restore them, "
            "or start anew with resume=never."
        )
    if changed and run.start:
        log.warning("The %s changed since %s was started. Continuing all the same.", changed, run.path)
    return run


def _require_a_start(job: Job, identity: Identity, origin: Path | None, folder: Path) -> None:
    """For a run that has no checkpoint of its own yet."""
    if origin:
        checkpoint = store.read(origin)
        saved = Description.of(checkpoint)
        if not (TrainingState.of(checkpoint).resumable and saved.settings):
            raise UserError(
                f"resume.path={origin} holds no whole training state. For its weights, use init_from."
            )
        if differences := identity.differences(identity.migrated(saved.settings, saved.config)):
            lines = [f"resume.path={origin} was trained with other settings or data:", *differences]
            raise UserError("\n  ".join(lines) + "\nRestore them, or take its weights alone with init_from.")
    elif job.settings.resume.policy == "must":
        raise UserError(
            f"resume=must, but there is nothing to continue in {folder}. Use resume=auto to start it."
        )
    elif job.settings.init_from and not identity.initial_weights:
        raise UserError(
            f"init_from={job.settings.init_from} is not a file. Name a checkpoint, such as RUN/checkpoints/best.ckpt."
        )


def _copy_in(origin: Path, run: RunFolder) -> Path:
    """Copy `resume.path` into the run, with the history and the best checkpoint of the run that it is from."""
    parent, state, names = RunFolder(origin.parent.parent), TrainingState.of(store.load(origin)), []
    if parent.read("run.json").get("id") == state.run["id"]:
        names = ["metrics.csv", "trace.jsonl"]
        with suppress(UserError):  # a best from after `origin` is not this run's, until it gets there again
            if TrainingState.of(store.read(_store(parent).best)).best == state.best:
                names.append("checkpoints/best.ckpt")
    _store(run).folder.mkdir(exist_ok=True)
    for old, new in [*((parent.path / name, run.path / name) for name in names), (origin, _store(run).last)]:
        if old.exists():
            with old.open("rb") as source, atomic_write(new) as copy:
                shutil.copyfileobj(source, copy)
    return _store(run).last


def _store(run: RunFolder) -> store.Store:
    return store.Store(run.path / "checkpoints")
