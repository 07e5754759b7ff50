"""From the `optimizer` and `scheduler` groups to what Lightning's `configure_optimizers` returns."""

import logging
import math
from dataclasses import dataclass
from fnmatch import fnmatch
from typing import Any, cast

from pytorch_lightning import Callback
from torch.optim import Optimizer
from torch.optim.lr_scheduler import ReduceLROnPlateau

from samestep.config.build import devices
from samestep.config.build.together import Together
from samestep.config.fields import parse
from samestep.config.instantiate import blaming_config, instantiate
from samestep.config.job import Job
from samestep.config.settings import OptimizerSettings, TrainerSettings
from samestep.errors import UserError
from samestep.system.nodes import Config
from samestep.system.types import checked
from samestep.task import Task

log = logging.getLogger(__name__)


def configure_optimizers(job: Job, model: Task) -> Any:
    trainer, fit = job.settings.trainer, cast(Any, model.trainer)
    if fit.options.has_own_loaders:
        combination = fit.datamodule.sources.train
    else:
        fit.fit_loop.setup_data()
        combination = fit.loaders.train.combination
    batches = batches_per_epoch(trainer, combination.length)
    optimizers = (
        [build_optimizer(job, model)] if model.automatic_optimization else build_optimizers(job, model)
    )
    schedules = [build_schedule(job, each, steps_of(trainer, batches)) for each in optimizers]
    return [
        {"optimizer": optimizer} | ({"lr_scheduler": schedule} if schedule else {})
        for optimizer, schedule in zip(optimizers, schedules, strict=True)
    ]


def build_optimizer(job: Job, model: Task) -> Optimizer:
    optimizers = build_optimizers(job, model)
    return optimizers[0] if len(optimizers) == 1 else Together(optimizers)


def build_optimizers(job: Job, model: Task) -> list[Optimizer]:
    """One for each entry of `optimizers`, in their order, and last `optimizer` for any parameters that are left."""
    left, optimizers = dict(model.named_parameters()), []
    for name, changes in (job.settings.optimizers or {}).items():
        key, node = f"optimizers.{name}", dict(checked(f"optimizers.{name}", dict, changes))
        patterns = node.pop("params", name)
        own: dict[str, Any] = {}
        for pattern in [patterns] if isinstance(patterns, str) else patterns:
            if not (
                found := [each for each in left if fnmatch(each, pattern) or fnmatch(each, f"{pattern}.*")]
            ):
                raise UserError(
                    f"{key} finds no parameter under {pattern!r}. Set {key}.params to some of: "
                    f"{', '.join(dict.fromkeys(each.partition('.')[0] for each in left))}."
                )
            own |= {each: left.pop(each) for each in found}
        shared = job.cfg["optimizer"]
        if node.get("_target_", shared["_target_"]) != shared["_target_"]:  # it takes other arguments
            shared = {key: shared[key] for key in ("lr", "weight_decay") if key in shared}
        optimizers.append(_optimizer(job, model, key, shared | node, set(own.values())))
    if not optimizers or any(parameter.requires_grad for parameter in left.values()):
        parameters = set(left.values()) if optimizers else None
        optimizers.append(_optimizer(job, model, "optimizer", dict(job.cfg["optimizer"]), parameters))
    return optimizers


def _optimizer(job: Job, model: Task, key: str, node: Config, parameters: set[Any] | None) -> Optimizer:
    settings, trainer = parse(OptimizerSettings, node, f"{key}."), job.settings.trainer
    if settings.fused == "auto":
        # Lightning cannot clip the gradients of a fused optimiser under mixed precision.
        clips_mixed = trainer.gradient_clip_val and "mixed" in str(devices.precision(trainer))
        kind = devices.accelerator(trainer)
        # On the CPU it rounds a tensor's last elements in another way, and so by how the tensor is sharded.
        is_cut = trainer.fsdp and trainer.is_deterministic and kind == "cpu"
        # None is torch's own choice, and False its slowest kernel.
        node["fused"] = None if clips_mixed or is_cut or kind == "mps" else True
    with blaming_config(key, node):
        groups = model.parameter_groups(settings.lr, settings.weight_decay)
        if parameters is not None:
            groups = [
                group | {"params": [each for each in group["params"] if each in parameters]}
                for group in groups
            ]
            groups = [group for group in groups if group["params"]]
        return instantiate(key, node, params=groups)


def build_schedule(job: Job, optimizer: Optimizer, steps_per_epoch: int | None) -> dict[str, Any]:
    """Lightning's dict for the scheduler, or an empty one."""
    node = dict(job.settings.scheduler or {})
    if not node:
        return {}
    span = _Span.of(job, steps_per_epoch)
    node = {key: value for key, value in node.items() if key not in ("interval", "unit")}
    with blaming_config("scheduler", node):
        scheduler = instantiate(
            "scheduler", node, optimizer=optimizer, per_epoch=span.per_unit, length=span.length
        )
    schedule = {"scheduler": scheduler, "interval": span.interval}
    if isinstance(scheduler, ReduceLROnPlateau):
        frequency = job.settings.trainer.check_val_every_n_epoch or 1
        schedule |= {"monitor": job.settings.best.monitor, "frequency": frequency}
    return schedule


@dataclass
class _Span:
    """A schedule's measures, in its ticks. A tick is an epoch or a step, as `interval` says."""

    interval: str
    unit: str  # of `warmup` and `milestones`
    per_unit: int
    length: int  # of the schedule
    run: int  # of the run, which `max_steps` may end earlier

    @classmethod
    def of(cls, job: Job, steps_per_epoch: int | None) -> "_Span":
        node, trainer = job.settings.scheduler or {}, job.settings.trainer
        interval, unit = node.get("interval", "epoch"), node.get("unit", "epoch")
        for key, value in (("interval", interval), ("unit", unit)):
            if value not in ("epoch", "step"):
                raise UserError(f"scheduler.{key}={value!r} must be epoch or step.")
        unlimited_epochs = trainer.max_epochs is None or trainer.max_epochs == -1
        if steps_per_epoch is None:
            if unit == "step" and trainer.max_steps >= 0:
                return cls("step", unit, 1, trainer.max_steps, trainer.max_steps)
            if interval == unit == "epoch" and (
                not unlimited_epochs or str(node.get("_target_")).startswith("torch.")
            ):
                return cls(interval, unit, 1, trainer.max_epochs or -1, trainer.max_epochs or -1)
            raise UserError(
                f"{job.chosen('scheduler')} needs an epoch's length, and a stream has none. Set trainer.max_steps, "
                "and count in steps, as scheduler=cosine_in_steps does."
            )
        planned = trainer.max_steps if unlimited_epochs else (trainer.max_epochs or 0) * steps_per_epoch
        steps = min(planned, trainer.max_steps) if trainer.max_steps >= 0 else planned
        if unit == "step":
            return cls("step", unit, 1, steps, steps)
        per_epoch = steps_per_epoch if interval == "step" else 1
        length, run = (math.ceil(each * per_epoch / steps_per_epoch) for each in (planned, steps))
        return cls(interval, unit, per_epoch, length, run)


def warn_of_misfit(job: Job, steps_per_epoch: int | None) -> None:
    """Warn of a schedule that does not fit its run."""
    if not (node := job.settings.scheduler) or str(node.get("_target_")).endswith("Plateau"):
        return
    span, name = _Span.of(job, steps_per_epoch), job.chosen("scheduler")
    if span.run < 0:
        return
    lasts = f"the run's {round(span.run / span.per_unit, 2):g} {span.unit}s"
    warmup, milestones = node.get("warmup") or 0, node.get("milestones") or []
    if span.run <= 1:
        problem = f"{name} never moves, as it waits for an epoch's end and the run has only one"
    elif warmup * span.per_unit >= span.run:
        problem = f"scheduler.warmup={warmup} counts {span.unit}s, and so lasts through {lasts}"
    elif warmup * span.per_unit > span.run / 2:
        problem = f"scheduler.warmup={warmup} counts {span.unit}s, and so takes most of {lasts}"
    elif late := [each for each in milestones if each * span.per_unit >= span.run and each >= 1]:
        problem = f"The milestone {late[0]} of {name} counts {span.unit}s, and so comes after {lasts}"
    elif span.run < span.length and str(node.get("_target_")).startswith("samestep."):
        problem = f"{name} spans trainer.max_epochs, and max_steps ends the run at {span.run / span.length:.0%} of it"
    else:
        return
    in_steps = " To count steps, use scheduler=cosine_in_steps, multistep_in_steps or +scheduler.unit=step."
    log.warning(f"{problem}.{in_steps if span.unit == 'epoch' else ''}")


class ScheduleWatch(Callback):
    """Warns if the epochs change their length under a schedule that has counted its steps by the first."""

    only_observes = True

    def __init__(self, job: Job, planned: int) -> None:
        node, trainer = job.settings.scheduler or {}, job.settings.trainer
        self.name, self.first = job.chosen("scheduler"), batches_per_epoch(trainer, planned)
        self.watches = "step" in (node.get("interval"), node.get("unit")) and trainer.max_steps < 0

    def on_train_epoch_end(self, trainer: Any, pl_module: Any) -> None:
        if self.watches and trainer.num_training_batches != self.first and trainer.is_global_zero:
            self.watches = False
            log.warning(
                f"{self.name} expects {self.first} batches in each epoch, and epoch {trainer.current_epoch} has "
                f"{trainer.num_training_batches}. Bound the run by trainer.max_steps, or count in epochs."
            )


def step_schedulers(trainer: Any, interval: str) -> None:
    """Under manual optimisation, after a step's or an epoch's hooks: step those that the task has not."""
    model: Task = trainer.lightning_module
    ticks = trainer.global_step if interval == "step" else trainer.current_epoch
    due = [
        each
        for each in trainer.lr_scheduler_configs
        if each.interval == interval and ticks % each.frequency == 0
    ]
    if model.steps_schedulers or not due:
        return
    behind = [each for each in due if getattr(each.scheduler, "last_epoch", 0) < ticks // each.frequency]
    if behind:
        model.steps_schedulers = False
    elif model.steps_schedulers is False:
        raise UserError(
            f"{type(model).__name__} has stepped a scheduler that the run has stepped before. If it is to do that "
            "alone, give its class steps_schedulers = True, and start anew."
        )
    elif interval == "step":  # so that it is not stepped for a batch that is skipped
        model.steps_schedulers = True
    for each in behind:
        model.lr_scheduler_step(
            each.scheduler, trainer.callback_metrics[each.monitor] if each.monitor else None
        )


def steps_of(trainer: TrainerSettings, batches: int | None) -> int | None:
    return batches and math.ceil(batches / trainer.accumulate_grad_batches)


def batches_per_epoch(trainer: TrainerSettings, planned: int | None) -> int | None:
    """How many of the planned batches Lightning's limits leave. A float up to 1 is a share, as in Lightning.

    None stands for a stream of unknown length.
    """
    key = "overfit_batches" if trainer.overfit_batches else "limit_train_batches"
    limit = trainer.overfit_batches or trainer.limit_train_batches or 1.0
    if planned is None:
        require_a_count(key, limit)
        return None if isinstance(limit, float) and limit == 1 else int(limit)
    batches = int(planned * limit if isinstance(limit, float) and limit <= 1 else limit)
    if batches < 1:
        raise UserError(f"trainer.{key}={limit} leaves none of the {planned} batches. Raise it.")
    return min(planned, batches)


def require_a_count(key: str, value: float | None) -> None:
    if isinstance(value, float) and 0 < value < 1:
        raise UserError(
            f"trainer.{key}={value} is a share, and a stream has no length. Give a number of batches."
        )
