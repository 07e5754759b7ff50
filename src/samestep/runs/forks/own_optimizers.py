"""A fork of a model that has its own `configure_optimizers`, with a changed argument such as `model.optimizer.lr`.

The optimisers are built with the old value and with the new. An option that differs goes into the checkpoint.
"""

from types import SimpleNamespace
from typing import Any

from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from samestep.config.build.model import Description, build_layers, build_model
from samestep.config.job import Job
from samestep.data.source import leaves
from samestep.resume.averages import swa_state
from samestep.resume.state import Checkpoint
from samestep.resume.store import plain
from samestep.runs.forks.changes import CannotApply, Change
from samestep.runs.forks.objects import differs
from samestep.system.hooks import overrides
from samestep.task import Task

_RATES = ("lr", "initial_lr")


def retune(job: Job, changes: list[Change], checkpoint: Checkpoint) -> None:
    for change in (change for change in changes if change.group == "model"):
        old, new = (_built(each, change, checkpoint) for each in (change.undone_in(job), job))
        if not differs(old, new):
            continue
        saved = [group for each in checkpoint["optimizer_states"] for group in each["param_groups"]]
        if differs(old["rest"], new["rest"]) or len(saved) != len(new["groups"]) or swa_state(checkpoint):
            raise CannotApply(
                change, "it decides how the optimiser is set up, and that comes from the checkpoint"
            )
        for before, now, kept in zip(old["groups"], new["groups"], saved, strict=True):
            _retune_group(change, before, now, kept)
        for state in checkpoint["lr_schedulers"]:
            if "base_lrs" in state:
                state["base_lrs"] = [group["initial_lr"] for group in saved]
            state["_last_lr"] = [group["lr"] for group in saved]


def _retune_group(change: Change, before: dict[str, Any], now: dict[str, Any], kept: dict[str, Any]) -> None:
    for name in (name for name in now if differs(before.get(name), now[name])):
        was = before.get(name)
        if name in _RATES and was:  # a schedule may have lowered it since
            kept[name] = now[name] * (kept[name] / was)
        elif isinstance(was, bool) or (name == "momentum" and not was) or differs(was, kept.get(name)):
            raise CannotApply(change, f"it decides the optimiser's {name}, on which the saved state rests")
        else:
            kept[name] = plain(now[name])


def _built(job: Job, change: Change, checkpoint: Checkpoint) -> dict[str, Any]:
    """The optimisers' `groups`, and the `rest` of what a resume would overwrite."""
    saved = Description.of(checkpoint)
    model, _ = build_model(job, saved.facts, saved.facts_in_kwargs)
    if not overrides(model, Task, "configure_optimizers"):
        return {}
    # The old and the new value get the same stand-in, so its numbers need not be the run's.
    lengths = dict.fromkeys(("max_epochs", "max_steps", "estimated_stepping_batches"), 1000)
    model.trainer = SimpleNamespace(
        model=model, world_size=1, num_devices=1, accumulate_grad_batches=1, **lengths
    )
    try:
        build_layers(model, checkpoint["state_dict"])
        parts = [each for _, each in leaves(model.configure_optimizers())]
    except Exception:  # it asks for what only a fit has
        raise CannotApply(change, "it may decide what configure_optimizers builds") from None
    optimizers = [each for each in parts if isinstance(each, Optimizer)]
    groups = [group | {"params": len(group["params"])} for each in optimizers for group in each.param_groups]
    rest = [_without_rates(each) for each in parts if not isinstance(each, Optimizer)]
    return {"groups": groups, "rest": [*rest, [type(each).__name__ for each in optimizers]]}


def _without_rates(part: Any) -> Any:
    """A scheduler whose rates are all in proportion to the first can go on from another."""
    if not isinstance(part, LRScheduler):
        return part.state_dict() if hasattr(part, "state_dict") else part
    state = part.state_dict()
    has_floor = state.get("eta_min") or any(state.get("min_lrs", ()))
    return state if has_floor else {key: state[key] for key in state if key not in ("base_lrs", "_last_lr")}
