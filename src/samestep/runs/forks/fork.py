"""A fork begins with a copy of its parent's checkpoint, and resumes from that as any run would.

But a resume puts back much that the settings decide, such as the learning rate. So each changed setting is either
written into the loaded checkpoint, or is known to take effect as it is, or is refused.
"""

import logging
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

from samestep.config.build.model import Description
from samestep.config.build.trainer import build_callbacks
from samestep.config.job import Job
from samestep.data.module import Sources
from samestep.errors import UserError
from samestep.resume.state import KEY, Checkpoint, TrainingState
from samestep.runs.forks import objects, own_optimizers, rates
from samestep.runs.forks.changes import CannotApply, Change, changes_since
from samestep.runs.identity import UNSET, Identity, neutral
from samestep.state.replay import hooks_on_data
from samestep.system.lightnings import PACKAGES, has_hook
from samestep.system.urls import shown

log = logging.getLogger(__name__)

_OTHER_BATCHES = "the checkpoint's place in the data would not be the same place"
_OTHER_BEST = "the validations so far were judged in another way"
_FIXED = {
    "data": "these are other samples",
    "order of sources": _OTHER_BATCHES,
    "seed": _OTHER_BATCHES,
    "sampler": _OTHER_BATCHES,
    "combine": _OTHER_BATCHES,
    "loader": _OTHER_BATCHES,
    "trainer.accumulate_grad_batches": _OTHER_BATCHES,
    "trainer.limit_train_batches": _OTHER_BATCHES,
    "trainer.overfit_batches": _OTHER_BATCHES,
    "trainer.reload_dataloaders_every_n_epochs": _OTHER_BATCHES,
    "best.metric": _OTHER_BEST,
    "best.mode": _OTHER_BEST,
    "best.split": _OTHER_BEST,
    "init_from": "the weights come from the checkpoint",
}


# After a change of these, the parent's best checkpoint and its score are not the fork's.
_SCORED_DIFFERENTLY = ("model", "dataset", "trainer.limit_val_batches", "trainer.precision")


@dataclass
class Fork:
    job: Job
    identity: Identity
    model: Any  # a `LightningModule`
    facts: dict[str, Any]  # those that the model has taken
    sources: Sources

    def check(self, parent: Checkpoint) -> dict[str, Any]:
        """Before the run has a folder: refuse what cannot apply. Returns what run.json says of the parent."""
        saved, state = Description.of(parent), TrainingState.of(parent)
        path = shown(self.job.settings.resume.fork)  # type: ignore[arg-type]
        if not (state.resumable and state.position and saved.settings):
            raise UserError(
                f"resume.fork={path} holds no whole training state. For its weights, use init_from."
            )
        changes = changes_since(saved, self.identity)
        # The cheap reasons first, as there is no point in building the model of another task.
        refused = [
            line for change in changes for line in _refusal(partial(self._check, change, saved, state))
        ]
        refused = refused or _refusal(partial(self._write_into, parent, changes))
        for change in () if refused else changes:
            if change.group == "model":
                refused += _refusal(partial(objects.check_model, self.job, self.model, change, parent))
        if refused:
            groups = [name for name in ("experiment", "dataset", "model") if saved.choices.get(name)]
            chosen = " ".join(f"{name}={saved.choices[name]}" for name in groups)
            raise UserError(
                "\n  ".join([f"resume.fork={path} cannot go on with these settings:", *refused])
                + f"\nRepeat the parent's command{f' ({chosen} ...)' if chosen else ''}, and add only what is to "
                "change. Or take the weights alone, with init_from."
            )
        said = ", ".join(map(str, changes)) or "no change"
        log.info(f"Forking {path} at step {state.position.step}, with {said}.")
        _warn_of_unasked(self.job, changes, _skipped_by(self.job, saved), state.position.step)
        _warn_of_hooks(self.job, changes, state)
        return {
            "checkpoint": path,
            "id": saved.id,
            "step": state.position.step,
            "differences": {change.key: [change.old, change.new] for change in changes},
            "has_best": not any(neutral(change.key, _SCORED_DIFFERENTLY) for change in changes),
        }

    def apply(self, parent: Checkpoint, has_best: bool) -> None:
        """Write the changes into the loaded checkpoint. `has_best` says that its best one was copied too."""
        self._write_into(parent, changes_since(Description.of(parent), self.identity))
        parent[KEY]["kept_best"] = []
        if not has_best:
            parent[KEY]["best"] = None

    def _write_into(self, parent: Checkpoint, changes: list[Change]) -> None:
        if parent["callbacks"].pop("Pruning", {}).get("pruned"):  # the fork is no trial of that search
            parent[KEY]["stopping"] = False
        rates.retune(self.job, self.model, self.sources, changes, parent)
        own_optimizers.retune(self.job, changes, parent)
        for change in changes:
            if change.group == "callbacks" or change.key == "best.patience":
                objects.retune_callbacks(self.job, change, parent)
                parent[KEY]["stopping"] &= not change.key.endswith(".patience")
        if changes and (why := _has_ended(self.job, TrainingState.of(parent))):
            raise CannotApply(changes[0], f"nothing is left to train. {why}")

    def _check(self, change: Change, saved: Description, state: TrainingState) -> None:
        for key, reason in _FIXED.items():
            if neutral(change.key, [key]) and (change.key, change.new) != ("init_from", UNSET):
                raise CannotApply(change, reason)
        is_new_callback = change.group == "callbacks" and change.old == UNSET
        if change.key.endswith("_target_") and change.group != "scheduler" and not is_new_callback:
            raise CannotApply(change, "the saved state belongs to the earlier one")
        if change.key == "callbacks.finetune.frozen" and not is_new_callback:
            raise CannotApply(change, "the layers that are frozen would stay so")
        if change.key == "virtual_devices" and self.sources.train and self.sources.train.is_streamed:
            raise CannotApply(change, "a stream keeps its number of lanes")
        if change.key == "virtual_devices" and self.sources.datamodule:
            raise CannotApply(change, "a datamodule's batch size counts per device")
        if change.key == "resume.skip_steps":
            _check_skipped(self.job, change, saved, state)
        if change.group == "dataset":
            self._check_data(change, saved, state)

    def _check_data(self, change: Change, saved: Description, state: TrainingState) -> None:
        """An argument of the reader may change the augmentation, and not the samples."""
        if self.identity.settings["data"].startswith("sizes "):
            raise CannotApply(
                change, "without a fingerprint, the reader does not say that its samples are the same"
            )
        if ".sampler." in change.key or change.key.endswith((".batch_size", ".weight")):
            raise CannotApply(change, _OTHER_BATCHES)
        if objects.has_other_samples(self.sources, state):
            raise CannotApply(change, "the splits hold other samples")
        for path in hooks_on_data(state):
            raise CannotApply(change, f"a hook has changed {path}, and would overwrite it")
        if objects.differs(self.facts, saved.facts):
            raise CannotApply(change, "the model is built from other facts of the data")


def _refusal(check: Callable[[], None]) -> list[str]:
    try:
        check()
    except CannotApply as error:
        return [str(error)]
    return []


def _skipped_by(job: Job, parent: Description) -> tuple[range, ...]:
    earlier = job.changed(resume={"skip_steps": parent.config["resume"].get("skip_steps")})
    return earlier.settings.resume.skip_steps or ()


def _check_skipped(job: Job, change: Change, saved: Description, state: TrainingState) -> None:
    assert state.position
    for steps in job.settings.resume.skip_steps or ():
        done = range(steps.start, min(steps.stop, state.position.step))
        if done and not any(done[0] in old and done[-1] in old for old in _skipped_by(job, saved)):
            raise CannotApply(change, f"the checkpoint has been trained up to step {state.position.step - 1}")


def _has_ended(job: Job, state: TrainingState) -> str:
    at, trainer = state.position, job.settings.trainer
    assert at
    if 0 <= trainer.max_steps <= at.step:
        return f"Raise trainer.max_steps above {at.step}"
    epochs = at.epoch + (at.batch == state.batches and at.batch > 0)
    if trainer.max_epochs is not None and 0 <= trainer.max_epochs <= epochs:
        return f"Raise trainer.max_epochs above {epochs}"
    return "The parent has stopped early: raise best.patience" if state.stopping else ""


def _warn_of_unasked(job: Job, changes: list[Change], skipped: tuple[range, ...], step: int) -> None:
    """A fork has this command's settings, so one that only the parent's command gave is back at its default."""
    typed = [override.lstrip("+~").partition("=")[0] for override in job.overrides]
    for change in changes:
        is_past = change.key == "resume.skip_steps" and all(each.stop <= step for each in skipped)
        if not (neutral(change.key, typed) or is_past):
            way_out = "" if change.old == UNSET else f" To keep it, add {change.key}={change.old}."
            log.warning(f"The fork also changes {change}, which the command does not name.{way_out}")


def _warn_of_hooks(job: Job, changes: list[Change], state: TrainingState) -> None:
    """Nothing shows whether a hook has computed a value from a changed setting."""
    if not (keys := [change.key for change in changes if change.group in ("model", "callbacks")]):
        return
    assert state.position
    callbacks = build_callbacks(job)
    users = {type(each).__name__ for each in callbacks if not type(each).__module__.startswith(PACKAGES)}
    if kept := [
        path for path in objects.saved_attributes(state) if path.partition(".")[0] in ("model", *users)
    ]:
        log.warning(
            f"The fork takes {', '.join(kept[:5])}{' and others' * (len(kept) > 5)} from the checkpoint. If your code "
            f"has computed them from {' or '.join(keys)}, they keep the parent's value until it sets them again."
        )
    if any(key.startswith("callbacks") for key in keys) and state.position.phase != "epoch":
        acting = [each for each in callbacks if not getattr(each, "only_observes", False)]
        for each in (each for each in acting if has_hook(each, "on_train_epoch_start")):
            log.warning(
                f"Epoch {state.position.epoch} has begun already, so what {type(each).__name__} does at an epoch's "
                "start changes only from the next one."
            )
