"""The checks that need the data and the model, made before a run has a folder."""

import copy
import logging
import warnings
from dataclasses import replace
from typing import Any

import torch
from lightning_utilities.core.apply_func import apply_to_collection
from torch import Tensor

from samestep.data.combine import Combination
from samestep.data.dropout import device_dependent
from samestep.data.loader import Loader
from samestep.data.module import DataModule
from samestep.data.samplers import SequentialSampler
from samestep.data.source import Source
from samestep.errors import UserError
from samestep.run import build
from samestep.run.identity import neutral
from samestep.run.job import Config
from samestep.task import Task

log = logging.getLogger(__name__)


def check(cfg: Config, model: Task, datamodule: DataModule) -> None:
    """Try now what Lightning would try only once the run has a folder and has begun."""
    assert datamodule.train
    options = cfg["trainer"]
    build.trainer(cfg)
    batches = build.batches_per_epoch(cfg, len(datamodule.train))
    schedule = build.scheduler(cfg, build.optimizer(cfg, model), batches)
    interval, validates = (
        options["val_check_interval"],
        datamodule.sets["val"] and options["limit_val_batches"] != 0,
    )
    if validates and interval > batches and options["check_val_every_n_epoch"]:
        raise UserError(
            f"trainer.val_check_interval={interval} is more than an epoch's {batches} batches. Lower it, or count "
            "across epochs with trainer.check_val_every_n_epoch=null."
        )
    if not validates and (cfg["best"]["patience"] or (schedule and "monitor" in schedule)):
        raise UserError(
            "best.patience and scheduler=plateau need validation, and this run has none. Set best.split=val."
        )
    for split in ("val", "test"):
        limit = (
            options["overfit_batches"]
            if split == "val" and options["overfit_batches"]
            else options[f"limit_{split}_batches"]
        )
        if limit and any(int(limit * len(source)) == 0 for source in datamodule.sets[split]):
            raise UserError(
                f"trainer.limit_{split}_batches={limit} leaves no {split} batch. Raise it, or give a count."
            )
    if schedule and "monitor" in schedule and not options["check_val_every_n_epoch"] and interval > batches:
        raise UserError(
            f"scheduler=plateau needs a validation in each epoch. Lower trainer.val_check_interval={interval}."
        )
    if validates and all(
        neutral(f"callbacks.{name}") for name in cfg.get("callbacks") or {}
    ):  # others may log metrics
        _check_metric(cfg["best"]["metric"], model, datamodule.sets["val"][0])
    layers = {
        name: cause
        for name, cause in device_dependent(model).items()
        if not (options["sync_batchnorm"] and cause.startswith("BatchNorm"))
    }
    for name, cause in list(layers.items())[:1]:
        log.warning(
            "This model depends on the device count, through %d layers such as %s. %s.",
            len(layers),
            name,
            cause,
        )


def _check_metric(metric: str, model: Task, source: Source) -> None:
    """Score a few samples, since a wrong name would otherwise cost an epoch."""
    hooks = ("validation_step", "on_validation_epoch_end", "on_validation_batch_end")
    if any(getattr(type(model), hook) is not getattr(Task, hook) for hook in hooks):
        return  # they may log metrics of their own
    try:
        batch = first_batch(
            Combination(replace(source, sampler=SequentialSampler(len(source.dataset), 8))), 0
        )
        batch = apply_to_collection(
            batch, Tensor, lambda x: x.to(model.dtype) if x.is_floating_point() else x
        )
        # A copy, as scoring may change a model. Logging without a trainer warns, which ends the trial too.
        with torch.no_grad(), warnings.catch_warnings():
            warnings.filterwarnings("error", ".*self.log")
            trial = copy.deepcopy(model, {id(value): value for value in model.parameters()}).eval()
            names = list(trial.score(trial.evaluate(batch), source.dataset))
    except (
        Exception
    ):  # it may need prepared data, or more samples. A real fault shows in the first validation
        return
    if metric.rpartition("/")[2] not in names:
        raise UserError(
            f"best.metric={metric} is not among the metrics: {', '.join(names)}. Set best.mode with it."
        )


def first_batch(combination: Combination, seed: int) -> Any:
    """The first source's share of the first step, whole, and loaded in this process."""
    loader = Loader(combination, (seed, "train"), num_workers=0, replace_bad=True)
    try:
        return next(loader.parts(next(iter(loader))))
    finally:
        loader.close()
