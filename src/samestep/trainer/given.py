"""What a script chooses outside its hyperparameters, and a checkpoint would override without a word."""

import torch
from pytorch_lightning import Trainer

from samestep.state.hyperparameters import described

# These say which tensors an optimiser has, or follow from the device.
_NO_CHOICES = ("params", "param_names", "fused", "foreach", "capturable", "initial_lr")


def seed() -> dict[str, object]:
    """That of `torch.manual_seed`. The one that torch draws by itself, or that a fit has left, is larger."""
    return {"torch's seed": torch.initial_seed()} if torch.initial_seed() < 2**32 else {}


def optimizer_options(trainer: Trainer) -> dict[str, object]:
    """As they were given. A schedule's first rate may depend on the run's length, which can be raised."""
    found: dict[str, object] = {}
    for number, optimizer in enumerate(trainer.optimizers):
        found[f"optimiser {number}"] = type(optimizer).__name__
        for index, group in enumerate(optimizer.param_groups):
            options = group | ({"lr": group["initial_lr"]} if "initial_lr" in group else {})
            for key in options.keys() - set(_NO_CHOICES):
                found[f"{key} of optimiser {number}, group {index}"] = described(options[key])
    return found


def changes(earlier: dict[str, object], now: dict[str, object]) -> list[str]:
    shared = sorted(earlier.keys() & now.keys())
    return [f"{key}: {earlier[key]} -> {now[key]}" for key in shared if repr(earlier[key]) != repr(now[key])]
