"""Mistakes that show only with the data and the model at hand. They are found before a run has a folder."""

import copy
import logging
import math
from dataclasses import replace
from typing import Any

import torch
from lightning_utilities.core.apply_func import apply_to_collection
from torch import Tensor

from samestep.config.build import plain, sharding
from samestep.config.build.data import unnamed_count
from samestep.config.build.model import learns
from samestep.config.build.optimizer import (
    batches_per_epoch,
    build_optimizer,
    build_schedule,
    require_a_count,
    steps_of,
    warn_of_misfit,
)
from samestep.config.build.trainer import build_callbacks, build_trainer
from samestep.config.job import Job
from samestep.data import per_sample
from samestep.data.combine import Combination
from samestep.data.loader import Loader
from samestep.data.module import Sources
from samestep.data.source import Source, in_order
from samestep.data.splits import hook
from samestep.errors import UserError
from samestep.system import heartbeat
from samestep.system.devices.rows import Rows
from samestep.system.hooks import overrides, replaced
from samestep.system.lightnings import is_a, package_of
from samestep.system.nodes import observers
from samestep.task import Task
from samestep.trainer.trainer import Options

log = logging.getLogger(__name__)


def check(job: Job, model: Any, sources: Sources) -> None:
    """Try now what Lightning would try only once the run has begun."""
    plain.check(job, model, sources.datamodule)
    if not learns(model):
        return
    trainer, best = job.settings.trainer, job.settings.best
    callbacks = build_callbacks(job, package_of(model))
    build_trainer(job, model, Options(), callbacks)
    sharding.check(job, callbacks)
    if not (isinstance(model, Task) and sources.train):
        return
    if sharding.is_sharded(job) and not model.automatic_optimization:
        raise UserError("trainer.fsdp does not go with automatic_optimization=False. Leave one of them out.")
    batches = batches_per_epoch(trainer, sources.train.length)
    plateau = "monitor" in build_schedule(job, build_optimizer(job, model), batches)
    steps = steps_of(trainer, batches)
    warn_of_misfit(job, steps)
    planned = (steps or math.inf) * (trainer.max_epochs or 0)
    ends_early = trainer.max_epochs in (None, -1) or 0 <= trainer.max_steps < planned
    if ends_early and any(is_a(each, "callbacks.StochasticWeightAveraging") for each in callbacks):
        log.warning(
            "StochasticWeightAveraging puts its average in the model only after trainer.max_epochs, which this run "
            f"does not reach with trainer.max_steps={trainer.max_steps}. Bound it by epochs, or use callbacks=ema."
        )
    interval, validates = trainer.val_check_interval, sources.val and trainer.limit_val_batches != 0
    if batches is None:
        require_a_count("val_check_interval", interval)
    if validates and batches and interval > batches and trainer.check_val_every_n_epoch:
        raise UserError(
            f"trainer.val_check_interval={interval} is more than an epoch's {batches} batches. Lower it, or count "
            "across epochs with trainer.check_val_every_n_epoch=null."
        )
    if not validates and (best.patience or plateau):
        raise UserError("best.patience and scheduler=plateau need validation. Set best.split=val.")
    if plateau and batches and interval > batches:
        raise UserError(
            f"scheduler=plateau needs a validation in each epoch. Lower trainer.val_check_interval={interval}."
        )
    for split, limit, sets in (
        ("val", trainer.overfit_batches or trainer.limit_val_batches, sources.val),
        ("test", trainer.limit_test_batches, sources.test),
    ):
        if any(source.is_stream for source in sets):
            require_a_count(f"limit_{split}_batches", limit)
        elif limit and any(int(limit * len(source)) == 0 for source in sets):
            raise UserError(f"trainer.limit_{split}_batches={limit} leaves no {split} batch. Raise it.")

    # A user's own callbacks and validation hooks may log further metrics.
    hooks = ("validation_step", "on_validation_epoch_end", "on_validation_batch_end")
    own_callbacks = (job.settings.callbacks or {}).keys() - observers(job.cfg)
    is_too_large = sharding.is_sharded(job)  # to be tried whole
    if validates and not (
        own_callbacks or is_too_large or any(overrides(model, Task, name) for name in hooks)
    ):
        _try_scoring(job, model, sources.val[0], str(best.metric))


def _try_scoring(job: Job, model: Task, source: Source, metric: str) -> None:
    """On a few samples, since a wrong result of `evaluate` or a wrong name would otherwise cost an epoch."""
    if hook(source.dataset, "is_live"):
        return
    dtype, names = model.dtype, list[str]()
    try:
        batch, rows = first_batch(Combination(replace(source, sampler=in_order(source.dataset, 8))), seed=0)
        batch = apply_to_collection(batch, Tensor, lambda x: x.to(dtype) if x.is_floating_point() else x)
        # A copy, as scoring may change a model.
        trial = copy.deepcopy(model, {id(value): value for value in model.parameters()}).eval()
        with torch.no_grad(), replaced(trial, "log", lambda name, *_, **__: names.append(name)):
            outputs = per_sample.checked(trial.evaluate(batch), batch, rows, type(model).__name__)
            names += trial.score(outputs, source.dataset)
    except per_sample.NotPerSample:
        if _stands_for_a_validation(job, model):
            raise
        return
    except Exception:
        return  # It may need prepared data, or more samples. A real fault shows in the first validation.
    if metric.rpartition("/")[2] not in [name.rpartition("/")[2] for name in names]:
        raise UserError(
            f"best.metric={metric} is not among the metrics: {', '.join(names)}. Set best.mode with it."
        )


def _stands_for_a_validation(job: Job, model: Task) -> bool:
    """The trial calls no hook. And a task may be written for one sample on each device."""
    hooks = ["on_before_batch_transfer", "transfer_batch_to_device", "on_after_batch_transfer", "setup"]
    hooks += ["on_validation_start", "on_validation_epoch_start", "on_validation_batch_start", "on_fit_start"]
    devices = 1 if job.settings.loader.per_device else job.settings.virtual_devices or unnamed_count(job)
    return job.settings.loader.batch_size > devices and not any(
        overrides(model, Task, name) for name in hooks
    )


def first_batch(combination: Combination, seed: int) -> tuple[Any, Rows]:
    """The first source's part of the first global batch and its rows, loaded in this process."""
    loader = Loader(combination, (seed, "train"), num_workers=0, replace_bad=True)
    try:
        return next(loader.parts(next(iter(loader)))), next(iter(loader.step.rows.values()))
    finally:
        loader.close()
        heartbeat.rest()
