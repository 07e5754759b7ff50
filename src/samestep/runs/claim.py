"""Deciding whether a run is finished, continues or starts anew, and making its folder ready for that."""

import logging
import re
import uuid
from collections.abc import Callable
from contextlib import ExitStack, suppress
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from samestep.config.build.model import Description
from samestep.config.job import Job, Result
from samestep.errors import UserError
from samestep.remote.storage import fetch, is_held, upload
from samestep.resume import migrations, record, shards, store
from samestep.resume.loading import read_outline
from samestep.resume.state import FORMAT, Checkpoint, TrainingState
from samestep.runs import elsewhere, finding, provenance
from samestep.runs.finding import is_finished, store_of
from samestep.runs.folder import RunFolder
from samestep.runs.identity import Contents, Identity, digest_of_weights
from samestep.system.files import copy, set_aside, write_json
from samestep.system.urls import shown
from samestep.trainer.checkpointer import Policy

log = logging.getLogger(__name__)

_ASKS_TO_MEND = re.compile(r"Mend (it|them)\b")  # as the error about a bad sample does


class NoSuchRun(UserError):
    """A job that only continues a run has found none."""


CheckFork = Callable[[Checkpoint], Result]  # see `Fork.check`


def claim(
    job: Job, identity: Identity, world_size: int, cleanup: ExitStack, check_fork: CheckFork | None = None
) -> RunFolder:
    """On rank zero: find or create the run's folder. Unless it is finished, lock it until `cleanup` closes."""
    resume = job.settings.resume
    origin = resume.path and resume.path.resolve()
    run = found = _found(job, identity)
    if run and not is_finished(run, identity):  # a finished one may be on a read-only disk
        _lock(job, run, cleanup)
    if run and is_finished(run, identity):
        if not (changed := identity.changes(run.about, resume.accept_edits)):
            _mend_run_json(run)
            if identity.edits(run.about):
                _accept_edits(job, run, identity)
            run.finished = True
            return run
        _warn_of_changes(run, identity, changed)
        run = None
    kept = _reopen(job, run, identity) if run else {}
    parent = None
    if resume.fork and check_fork and not origin and not (run and run.start):
        parent = check_fork(read_outline(resume.fork))
    if not (run and run.start):
        _require_a_start(job, identity, origin)
    if not run:
        if not origin:
            migrations.refuse_false(job.cfg.get("virtual_devices"), job.sweep_folder)
        finding.mention_unfinished(job, identity)
        run = RunFolder(
            finding.unused(job, identity),
            about={"id": uuid.uuid4().hex[:12], "began_with": identity.placeless_digest},
        )
        run.about["circumstances"] = elsewhere.circumstances(job)
        with ExitStack() as lock:
            is_alone = not _was_just_begun(job, identity, origin, found)
            if is_alone:
                _lock(job, run, lock)
                is_alone = not _was_just_begun(job, identity, origin, found)
            if is_alone:
                cleanup.enter_context(lock.pop_all())
        if not is_alone:
            return claim(job, identity, world_size, cleanup, check_fork)

    known = {key: value for key, value in asdict(identity).items() if value is not None} | kept
    run.about = (
        {"origin": origin and shown(origin), "initial_weights": None} | run.about | known | {"format": FORMAT}
    )
    if parent and resume.fork:
        origin = resume.fork.resolve()
        run.about["parent"] = parent | {"has_best": _inherits_best(origin, parent["has_best"])}
    write_json(run.path / "run.json", run.about)
    if origin and not run.start:
        run.start = _copy_in(origin, run)
    if job.has_earlier_defaults:
        log.info("This run keeps the defaults that it began with. CHANGELOG.md says which have changed.")
    provenance.record(job, run.path, identity.code)
    anew: Result = {"metrics": {}, "weights_sha256": None, "error": None}
    anew |= {key: run.about[key] for key in ("parent", "accepted_changes") if key in run.about}
    anew |= {"variant": job.settings.variant} if job.settings.variant else {}
    run.update_result(status="running", name=job.name, world_size=world_size, **anew)
    upload(run.path)
    return run


def _was_just_begun(job: Job, identity: Identity, origin: Path | None, found: RunFolder | None) -> bool:
    """Whether another command has begun this run, since this one has looked for it and `found` that or none."""
    now = None if job.settings.resume.policy == "never" else finding.find(job, identity, origin)
    return now is not None and now.path != (found and found.path)


def stop_patience(job: Job) -> float:
    return Policy(stop_timeout=job.settings.resume.stop_timeout).upload_patience


def _lock(job: Job, run: RunFolder, cleanup: ExitStack) -> None:
    lease = cleanup.enter_context(store.locked(run.path, upload_patience=stop_patience(job)))
    run.token = lease.token
    for path in (run.path / "metrics.csv", run.path / "trace.jsonl"):
        if lease.was_taken_over and path.exists():  # the earlier holder may still append to what it has open
            copy(path, path)


def foresee(job: Job, identity: Identity) -> Result:
    """On rank zero: what `claim` would find, with `status` and `why`. It changes nothing."""
    run, resume = _found(job, identity), job.settings.resume
    if not run:
        _require_a_start(job, identity, resume.path and resume.path.resolve())
        return {"status": "missing"}
    result, changed = run.read("result.json"), identity.changes(run.about, resume.accept_edits)
    known = {
        "folder": shown(run.path),
        "step": result.get("step"),
        "why": changed and f"its {changed} changed",
    }
    if is_finished(run, identity):
        return known | {"status": "out of date" if changed else "done"}
    if is_held(run.path):
        return known | {"status": "running"}
    if result.get("step"):
        _require_its_inputs(job, run, identity)
    known["why"] = known["why"] or (result.get("error") or "").partition("\n")[0]
    return known | {"status": "failed" if result.get("status") == "failed" else "interrupted"}


def _found(job: Job, identity: Identity) -> RunFolder | None:
    resume, run = job.settings.resume, None
    finding.look_in_bucket(job)
    if resume.policy != "never":
        elsewhere.look_in_bucket(job, identity)
        run = finding.find(job, identity, resume.path and resume.path.resolve())
    if job.only_continues and (not run or is_finished(run, identity)):
        raise NoSuchRun
    return run


def _accept_edits(job: Job, run: RunFolder, identity: Identity) -> None:
    """From now on the finished run counts as one of this code, also in a table."""
    with ExitStack() as lock:
        _lock(job, run, lock)
        accepted = {"code": run.about["code"], "edited": identity.edits(run.about)}
        run.update_result(accepted_edits=[*run.read("result.json").get("accepted_edits", []), accepted])
        run.about |= {"code": identity.code, "sources": identity.sources}
        write_json(run.path / "run.json", run.about)
        upload(run.path)


def _warn_of_changes(run: RunFolder, identity: Identity, changed: str) -> None:
    message = f"{run.path} is finished, but its {changed} changed since. Training anew."
    edits = identity.edits(run.about)
    if edits and not identity.changes(run.about, edits):
        message += f" If training is as it was, as after adding a metric, add resume.accept_edits=[{','.join(edits)}]."
    log.warning(message)


def _mend_run_json(run: RunFolder) -> None:
    if not run.read("run.json"):
        path = run.path / "run.json"
        log.warning("%s is missing or damaged. The checkpoint says which run this is.", path)
        with suppress(OSError):
            if path.exists():
                set_aside(path)
            write_json(path, run.about)


def _reopen(job: Job, run: RunFolder, identity: Identity) -> dict[str, Any]:
    """Find the checkpoint to continue. Returns what its run.json is to say in place of `identity`'s own."""
    _mend_run_json(run)
    run.start = store_of(run.path).newest()
    if not run.start and (step := run.read("result.json").get("step")):
        raise UserError(
            f"{run.path} had reached step {step}, but its checkpoints are gone. Restore them, "
            "or start anew with resume=never."
        )
    if run.start and run.about["code"] != identity.code and _is_only_initialised(job, run, run.start):
        run.start = None
    if not run.start:
        return {}
    changed = _require_its_inputs(job, run, identity)
    # The resume's check judges the code.
    if words := identity.changes(run.about | {"code": identity.code, "sources": {}}):
        log.warning("The %s changed since %s was started. Continuing all the same.", words, run.path)

    # What was no input at the start is none now: the run may have written it. One that is gone still counts.
    began = (Contents.of(run.about) or identity.contents).inputs
    inputs = {key: identity.contents.inputs.get(key, digest) for key, digest in began.items()}
    kept: dict[str, Any] = {"contents": asdict(replace(identity.contents, inputs=inputs))}
    if changed:
        accepted = {"step": run.read("result.json").get("step"), "changed": changed}
        kept["accepted_changes"] = [*run.about.get("accepted_changes", []), accepted]
    return kept


def _require_its_inputs(job: Job, run: RunFolder, identity: Identity) -> list[str]:
    """Returns the changes with which the run may go on."""
    inputs_changed = identity.changed_inputs(run.about)
    result, changed = run.read("result.json"), identity.changed_data(run.about) + inputs_changed
    was_asked_for = result.get("status") == "failed" and _ASKS_TO_MEND.search(result.get("error") or "")
    unasked = inputs_changed if was_asked_for else changed
    _require_unchanged(job, unasked, shown(run.path), "start anew with resume=never")
    return changed


def _is_only_initialised(job: Job, run: RunFolder, start: Path) -> bool:
    """Then nothing is lost if edited code starts anew, as it will after a crash in the first epoch."""
    at, is_own = TrainingState.of(read_outline(start)).position, not run.about.get("origin")
    is_own = is_own and "parent" not in run.about and job.settings.resume.policy != "must"
    return is_own and at is not None and at.batches_in_all == 0


def _require_unchanged(job: Job, changed: list[str], trained: str, way_out: str) -> None:
    if changed and not job.settings.resume.accept_changes:
        raise UserError(
            f"{trained} was trained with other input files than there are now: {', '.join(changed)}. Restore them, "
            f"{way_out}, or go on all the same with resume.accept_changes=true. If the reader draws or splits at "
            "random, give that a seed."
        )


def _require_a_start(job: Job, identity: Identity, origin: Path | None) -> None:
    """For a run that has no checkpoint of its own yet."""
    if (weights := job.settings.resume.fork or job.settings.init_from) and not identity.initial_weights:
        identity.initial_weights = digest_of_weights(weights, is_needed=not origin)
    if origin:
        checkpoint = read_outline(origin)
        saved = Description.of(checkpoint)
        if not (TrainingState.of(checkpoint).resumable and saved.settings):
            raise UserError(
                f"resume.path={shown(origin)} holds no whole training state. For its weights, use init_from."
            )
        if differences := identity.differences(saved.about):
            lines = [f"resume.path={shown(origin)} was trained with other settings or data:", *differences]
            raise UserError("\n  ".join(lines) + "\nRestore them, or take its weights alone with init_from.")
    if (start := origin or job.settings.resume.fork) and (
        saved := Description.of(read_outline(start))
    ).inputs:
        changed = identity.contents.changes(Contents.of(saved.about), "data")
        _require_unchanged(job, changed, shown(start), "take its weights alone with init_from")
    if origin:
        return
    if job.settings.resume.policy == "must":
        folder = finding.siblings(job, identity.digest)[-1]
        raise UserError(
            f"resume=must, but there is nothing to continue in {shown(folder)}. Use resume=auto to start it."
        )
    if job.settings.init_from and not job.settings.resume.fork and not identity.initial_weights:
        raise UserError(
            f"init_from={shown(job.settings.init_from)} is not a file. Name a checkpoint, such as "
            "RUN/checkpoints/best.ckpt, or an export's model.safetensors."
        )


def _copy_in(origin: Path, run: RunFolder) -> Path:
    """Copy a checkpoint into the run, with the history and the best checkpoint of the run that it is from."""
    parent, own = RunFolder(origin.parent.parent), store_of(run.path)
    for name in ("run.json", "metrics.csv", "trace.jsonl"):
        fetch(parent.path / name)
    parent_id = (
        parent.read("run.json").get("id") or Description.of(finding.readable_checkpoint(parent.path) or {}).id
    )
    ids = (
        parent_id,
        parent.read("run.json").get("parent", {}).get("id"),
    )  # a fork holds copies of its parent's
    is_in_its_run = Description.of(read_outline(origin)).id in ids
    best = _best_of(origin) if run.about.get("parent", {}).get("has_best", True) else None
    history = [
        (parent.path / name, run.path / name) for name in ("metrics.csv", "trace.jsonl") if is_in_its_run
    ]
    if is_in_its_run and "parent" not in run.about:
        fetch(origin.with_name(record.NAME))
        history.append((origin.with_name(record.NAME), own.folder / record.NAME))
    own.folder.mkdir(exist_ok=True)
    for old, new in [*history, (best, own.best), (origin, own.last)]:
        if old and old.exists():
            if new.suffix == ".ckpt":
                shards.copy(old, read_outline(old), new.parent)
            copy(old, new)
    return own.last


def _best_of(origin: Path) -> Path | None:
    """The file of the best validation up to this checkpoint. Its run may have found a better one since."""
    state, beside = TrainingState.of(read_outline(origin)), store.Store(origin.parent)
    if state.best and state.best.step is not None:
        for path in (beside.best, beside.kept("best", state.best.step), origin):
            with suppress(UserError):
                found = TrainingState.of(read_outline(path))
                at = found.position and (found.position.step, found.position.phase)
                if (found.best, at) == (state.best, (state.best.step, "validated")):
                    return path
    return None


def _inherits_best(origin: Path, is_comparable: bool) -> bool:
    best, path = TrainingState.of(read_outline(origin)).best, is_comparable and _best_of(origin)
    if best and best.step is not None and not path:
        why = "is no longer there" if is_comparable else "was scored under other settings"
        log.info(
            f"The best checkpoint so far, of step {best.step}, {why}. The fork chooses among its own validations."
        )
    return bool(path)
