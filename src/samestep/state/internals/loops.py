"""The counters of Lightning's loops, and what else the saved state needs of them."""

from dataclasses import fields
from typing import Any

from pytorch_lightning import Trainer

from samestep.resume.position import Phase, Position


def counters(trainer: Trainer) -> dict[str, int]:
    loop = trainer.fit_loop.epoch_loop
    return {
        "epoch": trainer.current_epoch,
        "batch": loop.batch_progress.current.ready,
        "step": trainer.global_step,
        "batches_in_all": loop.total_batch_idx + 1,
        "logger_step": loop._batches_that_stepped,
    }


def position(trainer: Trainer, epoch: int, batch: int, phase: Phase) -> Position:
    return Position(phase=phase, **counters(trainer) | {"epoch": epoch, "batch": batch})


def set_counters(trainer: Trainer, values: dict[str, int]) -> None:
    fit, loop = trainer.fit_loop, trainer.fit_loop.epoch_loop
    steps: Any = loop.automatic_optimization.optim_progress.optimizer.step
    if not trainer.lightning_module.automatic_optimization:
        steps = loop.manual_optimization.optim_step_progress
    trackers = [
        (fit.epoch_progress.total, "epoch"),
        (fit.epoch_progress.current, "epoch"),
        (steps.total, "step"),
    ]
    trackers += [(loop.batch_progress.current, "batch"), (loop.batch_progress.total, "batches_in_all")]
    for tracker, name in trackers:
        for field in fields(tracker):
            setattr(tracker, field.name, values[name])
    loop._batches_that_stepped = values["logger_step"]


def skips_backward(trainer: Trainer) -> bool:
    """So it does in the epoch in which `StochasticWeightAveraging` renews BatchNorm's statistics."""
    return trainer.fit_loop._skip_backward


def loop_settings(trainer: Trainer) -> dict[str, str]:
    """Those that hooks are known to change."""
    names = [
        "accumulate_grad_batches",
        "gradient_clip_val",
        "max_epochs",
        "max_steps",
        "num_training_batches",
    ]
    names += ["limit_train_batches", "limit_val_batches", "check_val_every_n_epoch", "val_check_batch"]
    values = {name: getattr(trainer, name, None) for name in names} | {"backward": skips_backward(trainer)}
    return {f"trainer.{name}": str(value) for name, value in values.items()}


def make_loaders(trainer: Trainer, kind: str) -> None:
    loop: Any = trainer.fit_loop if kind == "train" else trainer.fit_loop.epoch_loop.val_loop
    loop._combined_loader, trainer.validating = None, kind == "val"
    loop.setup_data()
    trainer.training = True
