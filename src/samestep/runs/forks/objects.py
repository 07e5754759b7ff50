"""Whether a changed argument of the model, a callback or the reader would last, once the checkpoint is loaded.

To find out, the object is built with the old value too, and the two are compared.
"""

from collections.abc import Mapping
from typing import Any

from torch import nn

from samestep.config.build.model import Description, build_model
from samestep.config.build.trainer import build_callbacks
from samestep.config.job import Job
from samestep.data import data_check
from samestep.data.module import Sources
from samestep.resume.state import Checkpoint, TrainingState
from samestep.resume.store import plain
from samestep.runs.forks.changes import CannotApply, Change
from samestep.runs.identity import UNSET
from samestep.state.slots import by_name
from samestep.system.digests import digest
from samestep.system.hooks import overrides
from samestep.task import Task

_OF_TORCH = vars(nn.Module()).keys()


def differs(one: Any, other: Any) -> bool:
    """Objects that are no data count by their type alone."""
    first, second = (
        digest(plain(each), whole=True, other=lambda value: type(value).__name__) for each in (one, other)
    )
    return first != second


def _differing(one: Mapping[str, Any], other: Mapping[str, Any]) -> list[str]:
    return [name for name in {**one, **other} if differs(one.get(name), other.get(name))]


def check_model(job: Job, model: Task, change: Change, checkpoint: Checkpoint) -> None:
    saved = Description.of(checkpoint)
    earlier, _ = build_model(change.undone_in(job), saved.facts, saved.facts_in_kwargs)
    for name in _differing(earlier.state_dict(), model.state_dict()):
        raise CannotApply(change, f"it decides the tensor {name}, which comes from the checkpoint")
    frozen = [
        {name: not each.requires_grad for name, each in own.named_parameters()} for own in (earlier, model)
    ]
    for name in _differing(*frozen):
        raise CannotApply(change, f"it decides whether {name} is frozen, which comes from the checkpoint")
    layers = [
        {f"model.{name}".rstrip("."): layer for name, layer in each.named_modules()}
        for each in (earlier, model)
    ]
    _require_unsaved(change, checkpoint, *layers)
    if not overrides(model, Task, "configure_optimizers") and differs(
        _groups(job, earlier), _groups(job, model)
    ):
        raise CannotApply(
            change, "it decides how the optimiser is set up, and that comes from the checkpoint"
        )


def _groups(job: Job, model: Task) -> list[dict[str, Any]]:
    groups = model.parameter_groups(job.settings.optimizer.lr, job.settings.optimizer.weight_decay)
    return [group | {"params": len(list(group["params"]))} for group in groups]


def _require_unsaved(
    change: Change, checkpoint: Checkpoint, old: dict[str, Any], new: dict[str, Any]
) -> None:
    """`old` and `new` hold objects by the paths under which a checkpoint has their attributes."""
    values = [
        {f"{path}.{name}": value for path in each for name, value in _attributes(each[path]).items()}
        for each in (old, new)
    ]
    saved = saved_attributes(TrainingState.of(checkpoint))
    for name in _differing(*values):
        for path in (path for path in saved if path == name or path.startswith((f"{name}.", f"{name}["))):
            raise CannotApply(change, f"it decides {path}, which training has changed since")


def _attributes(owner: Any) -> dict[str, Any]:
    if not isinstance(owner, nn.Module):
        return vars(owner)
    own = {name: value for name, value in vars(owner).items() if name not in _OF_TORCH}
    return own | dict(owner.named_buffers(recurse=False))


def saved_attributes(state: TrainingState) -> list[str]:
    """The paths of those that a resume puts back, but for what every model or metric has."""
    entries = {path: entry for own in state.by_rank.get("attributes", []) for path, entry in own.items()}
    usual = {f"model.{name}" for name in vars(Task())} - {"model._hparams"}
    metrics = tuple({path.rpartition(".")[0] + "." for path in entries if "reduced by" in entries[path]})
    return [
        path
        for path in entries
        if not (path in usual or path.endswith(".training") or path.startswith(metrics))
    ]


def retune_callbacks(job: Job, change: Change, checkpoint: Checkpoint) -> None:
    """A callback's `state_dict` may hold its arguments, as `EarlyStopping`'s holds `patience`."""
    states = checkpoint["callbacks"]
    if change.key == "best.patience":
        best = job.settings.best
        key = "EarlyStopping" + repr({"monitor": best.monitor, "mode": best.mode})
        if best.patience and key in states:
            states[key]["patience"] = best.patience
        elif not best.patience:
            states.pop(key, None)
        return
    name = change.key.split(".")[1]
    if not (Description.of(checkpoint).config.get("callbacks") or {}).get(name) and change.old == UNSET:
        return  # a new callback has no saved state
    old, new = (by_name(build_callbacks(each)) for each in (change.undone_in(job), job))
    _require_unsaved(change, checkpoint, old, new)
    for before, now in zip(old.values(), new.values(), strict=True):
        if before.state_key != now.state_key:
            raise CannotApply(change, "the saved state belongs to the earlier callback")
        saved = states.get(now.state_key, {})
        for entry in _differing(before.state_dict(), now.state_dict()):
            if differs(saved.get(entry), before.state_dict().get(entry)):
                raise CannotApply(
                    change, f"it decides the callback's {entry}, which training has changed since"
                )
            saved[entry] = now.state_dict().get(entry)


def has_other_samples(sources: Sources, state: TrainingState) -> bool:
    assert sources.train
    now = [
        data_check.sketch(each, training=False, pristine=True)
        for each in (*sources.train.sources, *sources.val)
    ]
    for saved in state.by_rank.get("data", [{}])[0].values():
        without_batches = saved | {
            "size": saved["size"].replace(" samples in ", " samples\n").partition("\n")[0]
        }
        if all(data_check.difference(without_batches, each) for each in now):
            return True
    return False
