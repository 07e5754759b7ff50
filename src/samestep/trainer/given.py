"""What a script chooses outside its hyperparameters, and a checkpoint would override without a word."""

import inspect
import re
from contextlib import suppress
from functools import cache

import torch
from pytorch_lightning import Trainer

from samestep.resume.state import TrainingState
from samestep.state.hyperparameters import described
from samestep.system.digests import is_library
from samestep.trainer.conditions import has_finished

_SEED = "torch's seed"
# These say which tensors an optimiser has, or follow from the device.
_NO_CHOICES = ("params", "param_names", "fused", "foreach", "capturable", "initial_lr")
_OF_THE_MACHINE = re.compile(r"worker|device|gpu|rank|world|node|thread|verbose|log_|print|time")


def seed() -> dict[str, object]:
    """That of `torch.manual_seed`. The one that torch draws by itself, or that a fit has left, is larger."""
    return {_SEED: torch.initial_seed()} if torch.initial_seed() < 2**32 else {}


def choices(trainer: Trainer) -> dict[str, object]:
    """Before the fit has changed any. A schedule has set its first rate by then."""
    found: dict[str, object] = {}
    for number, optimizer in enumerate(trainer.optimizers):
        found[f"optimiser {number}"] = type(optimizer).__name__
        for index, group in enumerate(optimizer.param_groups):
            options = group | ({"lr": group["initial_lr"]} if "initial_lr" in group else {})
            for key in options.keys() - set(_NO_CHOICES):
                found[f"{key} of optimiser {number}, group {index}"] = described(options[key])
    for number, config in enumerate(trainer.lr_scheduler_configs):
        found[f"schedule {number}"] = type(config.scheduler).__name__
        for name in _arguments_of(config.scheduler) & vars(config.scheduler).keys() - {"optimizer"}:
            found[f"{name} of schedule {number}"] = described(vars(config.scheduler)[name])
    for path, layer in trainer.lightning_module.named_modules(prefix="model"):
        # A library's integers are mostly sizes, which the weights show.
        kinds = (float,) if is_library(type(layer).__module__) else (float, int, bool)
        for name in _arguments_of(layer) & vars(layer).keys():
            if type(vars(layer)[name]) in kinds:
                found[f"{path}.{name}"] = vars(layer)[name]
    return found


def changes(saved: TrainingState, now: dict[str, object], trainer: Trainer) -> tuple[list[str], bool]:
    """A phrase for each that differs, and whether the script must be refused for them."""
    earlier, trained = saved.given, saved.by_rank.get("attributes", [{}])[0]
    shared = sorted(earlier.keys() & now.keys() - trained.keys())
    keys = [key for key in shared if repr(earlier[key]) != repr(now[key])]
    # A rate may be scaled by the devices or by the length, and a script may draw its seed at each start.
    is_alike = (saved.world_size, saved.limits) == (
        trainer.world_size,
        [trainer.max_epochs, trainer.max_steps],
    )
    are_refused = any(has_finished(saved, trainer) if key == _SEED else is_alike for key in keys)
    return [f"{key}: {earlier[key]} -> {now[key]}" for key in keys], are_refused


def _arguments_of(owner: object) -> frozenset[str]:
    kind: type = type(owner)
    return _of_the_constructor(kind)


@cache
def _of_the_constructor(kind: type) -> frozenset[str]:
    with suppress(ValueError, TypeError):  # a constructor in C does not tell
        return frozenset(
            name for name in inspect.signature(kind).parameters if not _OF_THE_MACHINE.search(name)
        )
    return frozenset()
