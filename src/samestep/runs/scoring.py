"""Whether eval.py is about to score a run on its own terms. If not, the scores' names say what differs."""

import logging
import re
from dataclasses import replace
from pathlib import Path

from samestep.config.build.model import Description
from samestep.config.job import Job
from samestep.data.splits import Data
from samestep.errors import UserError
from samestep.remote.storage import fetch
from samestep.runs import later_scores
from samestep.runs.code import code_digest
from samestep.runs.contents import of_data_and_inputs
from samestep.runs.entries import as_typed
from samestep.runs.folder import RunFolder
from samestep.runs.identity import UNSET, Contents, Identity, changed_settings, neutral, placeless
from samestep.runs.later_scores import LaterScores
from samestep.system.checksums import short_digest
from samestep.system.credentials import hidden_in
from samestep.system.nodes import targets
from samestep.system.urls import shown

log = logging.getLogger(__name__)

_LIMIT = "trainer.limit_test_batches"
_CHANGE_A_SCORE = ("dataset", "experiment", "model", "seed", "trainer.precision", _LIMIT)
_ONLY_FOR_TRAINING = re.compile(r".*\.sampler\..*|dataset.*\.batch_size")


def planned(job: Job, path: Path, saved: Description, data: Data, settings: str) -> LaterScores | None:
    """All but the metrics, if the checkpoint at `path` belongs to a finished run. `settings` is their digest."""
    run = RunFolder(path.absolute().parents[1]) if path.absolute().parent.name == "checkpoints" else None
    if not (run and saved.id):
        return None
    for name in ("run.json", "result.json", later_scores.FILE):
        fetch(run.path / name)
    run.about = run.read("run.json")
    if run.about.get("id") != saved.id or run.read("result.json").get("status") != "finished":
        return None
    contents = of_data_and_inputs(job, data)
    now = Identity.of(job.cfg, data.fingerprint, None, data.revision, reads_weights=False, contents=contents)
    differences = _differences(job, run, now, data) | (
        {} if path.name == "best.ckpt" else {"file": path.name}
    )
    built = targets([job.cfg["dataset"], job.cfg["model"]])
    return LaterScores(
        label=_label(job, differences),
        is_its_own=not differences,
        split=job.cfg["split"],
        checkpoint=path.name,
        stamp=later_scores.stamp_of(run.path, path.name),
        targets=sorted(built),
        code=code_digest(built, False),
        data=short_digest([data.fingerprint, data.revision, contents.data, contents.rough]),
        settings=short_digest([settings, contents.inputs, job.settings.loader.batch_size]),
    )


def _differences(job: Job, run: RunFolder, now: Identity, data: Data) -> dict[str, str]:
    """From the way in which the run scored this split itself. Each is a word for the label, by its setting."""
    split, stored, asked = job.cfg["split"], run.about["settings"], now.settings
    stored = stored | {_LIMIT: stored.get(f"trainer.limit_{split}_batches", UNSET)}
    if Contents.of(run.about):  # which tells whether data that lies elsewhere is the same
        stored, asked = placeless(stored), placeless(asked)
    found = {
        key: f"{key}={as_typed(asked.get(key)) or 'null'}"
        for key in changed_settings(stored, asked)
        if neutral(key, _CHANGE_A_SCORE) and not _ONLY_FOR_TRAINING.fullmatch(key)
    }
    if split == "val" and stored.get("best.split") == "test":  # its own val/* are scores of the test split
        found["split"] = "split=val"
    parts = [*now.changed_data(run.about, "rough", "inputs"), *now.other_data_elsewhere(run.about)]
    if data.fingerprint not in (None, stored["data"]) or not all(part.startswith("train") for part in parts):
        found["dataset"] = "other-data"
    return found


def _label(job: Job, differences: dict[str, str]) -> str:
    """What the command line has changed, so that it is the same for all runs, and then anything else that differs."""
    named = {each.lstrip("+~").partition("=")[0]: hidden_in(each.lstrip("+")) for each in job.overrides}
    named = {
        key: text
        for key, text in sorted(named.items())
        if neutral(key, _CHANGE_A_SCORE) and key != "model" and not key.endswith("_target_")
    }
    if any(key.startswith(("dataset", "experiment", "seed")) for key in named):
        differences = {key: text for key, text in differences.items() if key != "dataset"}
    explained = [*named, *(["dataset"] if "experiment" in named else [])]
    words = [*named.values(), *(text for key, text in differences.items() if not neutral(key, explained))]
    return "+".join(words).replace(",", "+").replace("'", "") + ":" if words else ""


def earlier(path: Path, plan: LaterScores) -> LaterScores | None:
    """The scores that the plan has given before, if nothing has changed since."""
    found = later_scores.read(path.absolute().parents[1])
    return next((each for each in found if replace(each, metrics={}, warning="") == plan), None)


def record(path: Path, scores: LaterScores) -> None:
    try:
        later_scores.add(run := path.absolute().parents[1], scores)
    except (OSError, UserError) as error:  # such as another user's run
        log.warning(f"Cannot note the scores in {shown(run)}, so no table will have them: {error}")
