"""Gives a fork's checkpoint the optimiser options and the schedule of its settings.

The rate is the one that a run with those settings has at this step. Moments and all other state stay the parent's.
"""

from typing import Any

from torch.optim import Optimizer
from torch.optim.lr_scheduler import ReduceLROnPlateau

from samestep import schedules
from samestep.config.build.optimizer import (
    batches_per_epoch,
    build_optimizer,
    build_optimizers,
    build_schedule,
    steps_of,
)
from samestep.config.instantiate import blaming_config
from samestep.config.job import Job
from samestep.data.module import Sources
from samestep.resume.averages import swa_state
from samestep.resume.state import Checkpoint, TrainingState
from samestep.resume.store import plain
from samestep.runs.forks.changes import CannotApply, Change
from samestep.runs.identity import RAISABLE
from samestep.system.hooks import overrides
from samestep.task import Task
from samestep.trainer.restart import planned_by_length

Group = dict[str, Any]

_PLATEAU_COUNTERS = ("best", "num_bad_epochs", "cooldown_counter", "last_epoch")


def retune(job: Job, model: Task, sources: Sources, changes: list[Change], checkpoint: Checkpoint) -> None:
    of_options = [change for change in changes if change.group in ("optimizer", "optimizers")]
    of_schedule = [change for change in changes if change.group == "scheduler"]
    of_length = [change for change in changes if change.key in RAISABLE and job.settings.scheduler]
    has_own = overrides(model, Task, "configure_optimizers")
    for change in (change for change in changes if change.key in RAISABLE):
        if planner := planned_by_length(checkpoint, schedules=has_own):
            raise CannotApply(change, f"{planner} would keep to the parent's length")
    if has_own:
        for change in of_options + of_schedule:
            raise CannotApply(change, f"{type(model).__name__} has its own configure_optimizers")
        return
    if not (all_changes := of_options + of_schedule + of_length):
        return
    if not sources.train:
        raise CannotApply(all_changes[0], "a datamodule's epoch has no length before the fit")
    optimizers, before = _optimizers(job, model), job
    fresh, saved = (
        _groups(optimizers),
        [g for each in checkpoint["optimizer_states"] for g in each["param_groups"]],
    )
    if len(fresh) != len(saved) or swa_state(checkpoint):
        raise CannotApply(all_changes[0], "a callback has taken the optimiser's groups or its schedule over")
    for change in of_options:
        _require_an_effect(change, fresh, _groups(_optimizers(change.undone_in(job), model)))
        before = change.undone_in(before)
    earlier = _groups(_optimizers(before, model))

    rates = [change for change in of_options if change.key.endswith(".lr")]
    renewed: list[str] = []
    if rates or of_schedule or of_length:
        steps_per_epoch = steps_of(
            job.settings.trainer, batches_per_epoch(job.settings.trainer, sources.train.length)
        )
        factors = [
            now["lr"] / first["lr"] if first["lr"] else 1 for now, first in zip(saved, earlier, strict=True)
        ]
        bases = [group["lr"] for group in fresh]
        has_plateaued = _reschedule(
            job, optimizers, steps_per_epoch, checkpoint, not of_schedule, model.automatic_optimization
        )
        for group, base, factor in zip(fresh, bases, factors, strict=True):
            if rates and group.get("initial_lr", base) != base:
                raise CannotApply(rates[0], "the scheduler has rates of its own")
            group["lr"] *= factor if has_plateaued else 1
        renewed = ["lr", "betas", "momentum"] if of_schedule else ["lr"]  # a schedule may cycle the last two
    for group, first, kept in zip(fresh, earlier, saved, strict=True):
        names = [
            name for name in group if name != "params" and (name in renewed or _changed(group, first, name))
        ]
        kept |= plain({name: group[name] for name in names})


def _optimizers(job: Job, model: Task) -> list[Optimizer]:
    return [build_optimizer(job, model)] if model.automatic_optimization else build_optimizers(job, model)


def _groups(optimizers: list[Optimizer]) -> list[Group]:
    return [group for optimizer in optimizers for group in optimizer.param_groups]


def _changed(new: Group, old: Group, name: str) -> bool:
    return repr(new.get(name)) != repr(old.get(name))


def _require_an_effect(change: Change, fresh: list[Group], earlier: list[Group]) -> None:
    if [list(map(id, group["params"])) for group in fresh] != [
        list(map(id, group["params"])) for group in earlier
    ]:
        raise CannotApply(change, "the saved state belongs to other groups of parameters")
    changed = [
        (name, old.get(name))
        for new, old in zip(fresh, earlier, strict=True)
        for name in new
        if name != "params" and _changed(new, old, name)
    ]
    if not changed:
        raise CannotApply(change, "it changes none of the optimiser's options")
    # Such as `amsgrad`, or RMSprop's `momentum`.
    if any(isinstance(old, bool) or (name == "momentum" and not old) for name, old in changed):
        raise CannotApply(change, "the saved state is of another kind of update")


def _reschedule(
    job: Job,
    optimizers: list[Optimizer],
    steps_per_epoch: int | None,
    checkpoint: Checkpoint,
    is_same: bool,
    is_automatic: bool,
) -> bool:
    """Bring new schedulers, and with them the rates, to the checkpoint. True if it goes on with a plateau's counts."""
    earlier, checkpoint["lr_schedulers"], has_plateaued = checkpoint["lr_schedulers"], [], False
    for number, optimizer in enumerate(optimizers if job.settings.scheduler else ()):
        schedule, saved = build_schedule(job, optimizer, steps_per_epoch), earlier[number] if earlier else {}
        scheduler, counters = schedule["scheduler"], {}
        if isinstance(scheduler, ReduceLROnPlateau):
            has_plateaued = "num_bad_epochs" in saved
            counters = {name: saved[name] for name in _PLATEAU_COUNTERS if has_plateaued}
        else:
            ticks = _ticks(TrainingState.of(checkpoint), schedule["interval"], is_automatic)
            with blaming_config("scheduler", job.cfg["scheduler"]):
                schedules.advance(scheduler, saved.get("last_epoch", ticks) if is_same else ticks)
        checkpoint["lr_schedulers"].append(plain(scheduler.state_dict() | counters))
    return has_plateaued


def _ticks(state: TrainingState, interval: str, is_automatic: bool) -> int:
    """Lightning moves a schedule by epochs with the last batch, ahead of the validation."""
    at = state.position
    assert at
    return (
        at.step
        if interval == "step"
        else at.epoch + (is_automatic and at.batch == state.batches and at.batch > 0)
    )
