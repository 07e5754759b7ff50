"""From the `optimizer` and `scheduler` groups to what Lightning's `configure_optimizers` returns."""

import math
from typing import Any

from torch.optim import Optimizer
from torch.optim.lr_scheduler import ReduceLROnPlateau

from samestep.build import devices
from samestep.config.instantiate import blaming_config, instantiate
from samestep.config.job import Job
from samestep.config.settings import TrainerSettings
from samestep.errors import UserError
from samestep.task import Task


def configure_optimizers(job: Job, model: Task) -> Any:
    optimizer, trainer = build_optimizer(job, model), job.settings.trainer
    batches = batches_per_epoch(trainer, len(model.trainer.datamodule.sources.train))  # type: ignore[attr-defined]
    schedule = build_schedule(job, optimizer, math.ceil(batches / trainer.accumulate_grad_batches))
    return {"optimizer": optimizer, "lr_scheduler": schedule} if schedule else optimizer


def build_optimizer(job: Job, model: Task) -> Optimizer:
    node, settings, trainer = dict(job.cfg["optimizer"]), job.settings.optimizer, job.settings.trainer
    if settings.fused == "auto":
        # Lightning cannot clip the gradients of a fused optimiser under mixed precision.
        clips_mixed = trainer.gradient_clip_val and "mixed" in str(devices.precision(trainer))
        node["fused"] = devices.accelerator(trainer) != "mps" and not clips_mixed
    with blaming_config("optimizer", node):
        groups = model.parameter_groups(settings.lr, settings.weight_decay)
        return instantiate("optimizer", node, params=groups)


def build_schedule(job: Job, optimizer: Optimizer, steps_per_epoch: int) -> dict[str, Any]:
    """Lightning's dict for the scheduler, or an empty one. It spans `max_epochs`; `max_steps` cuts it short."""
    node, trainer = dict(job.settings.scheduler or {}), job.settings.trainer
    if not node:
        return {}
    interval = node.pop("interval", "epoch")
    if interval not in ("epoch", "step"):
        raise UserError(f"scheduler.interval={interval!r} must be epoch or step.")
    unlimited_epochs = trainer.max_epochs is None or trainer.max_epochs == -1
    steps = trainer.max_steps if unlimited_epochs else (trainer.max_epochs or 0) * steps_per_epoch
    per_epoch = steps_per_epoch if interval == "step" else 1
    length = math.ceil(steps * per_epoch / steps_per_epoch)
    with blaming_config("scheduler", node):
        scheduler = instantiate("scheduler", node, optimizer=optimizer, per_epoch=per_epoch, length=length)
    schedule = {"scheduler": scheduler, "interval": interval}
    if isinstance(scheduler, ReduceLROnPlateau):
        schedule |= {"monitor": job.settings.best.monitor, "frequency": trainer.check_val_every_n_epoch or 1}
    return schedule


def batches_per_epoch(trainer: TrainerSettings, planned: int) -> int:
    """How many of the planned batches Lightning's limits leave. A float up to 1 is a share, as in Lightning."""
    key = "overfit_batches" if trainer.overfit_batches else "limit_train_batches"
    limit = trainer.overfit_batches or trainer.limit_train_batches or planned
    batches = int(planned * limit if isinstance(limit, float) and limit <= 1 else limit)
    if batches < 1:
        raise UserError(f"trainer.{key}={limit} leaves none of the {planned} batches. Raise it.")
    return min(planned, batches)
