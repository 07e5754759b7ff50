"""A task's pictures and texts: of its test, and under `run.validation_pictures` of each validation."""

import copy
import random
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from pytorch_lightning import Callback, LightningModule, Trainer

from samestep.config.job import Job
from samestep.reporting import tracking
from samestep.runs import report
from samestep.runs.report import Pictures
from samestep.runs.run import Run
from samestep.strategy.collected import Collected
from samestep.strategy.model_state import as_it_is
from samestep.strategy.parts import Parts
from samestep.system import heartbeat
from samestep.system.devices.ranks import Ranks
from samestep.system.devices.seeding import generator_states, reseed
from samestep.system.hooks import overrides
from samestep.task import Task


def pictures_of(model: Any, sets: list[Any]) -> Pictures:
    """The task's, of each set that it has just scored. A set has a `name` and a `dataset`."""
    figures: Pictures = {}
    for each in sets:
        if each.name in model.outputs:
            suffix = f" ({each.name.partition('/')[2]})" if "/" in each.name else ""
            for title, figure in model.pictures(model.outputs[each.name], each.dataset).items():
                figures[title + suffix] = figure
    return figures


def for_the_report(job: Job, model: LightningModule, draw: Callable[[], Pictures]) -> Pictures:
    """Rank zero gets the pictures, and the task's texts. Call it on all ranks, which a sharded model needs."""
    return _with_texts(job, model, draw) if job.settings.run.report and isinstance(model, Task) else {}


@torch.no_grad()
def _with_texts(job: Job, model: Task, draw: Callable[[], Pictures]) -> Pictures:
    model.eval()
    ranks = Ranks.world()
    reseed(job.settings.seed, "report")  # alike each time, so that a generator's pictures can be compared
    if not model.sharded:
        return ranks.on_all(lambda: {**draw(), **model.texts()} if ranks.rank == 0 else {})
    if overrides(model, Task, "pictures"):
        model.outputs = ranks.broadcast(model.outputs)
    return model.sharded.run(lambda: {**draw(), **model.texts()})


class ValidationPictures(Callback):
    """It comes before the other callbacks, one of which may end the validation by swapping its weights back.

    It has no state: a validation that a resume repeats replaces its files.
    """

    only_observes = True

    def __init__(self, run: Run) -> None:
        self.run = run

    def on_validation_epoch_end(self, trainer: Trainer, task: Any) -> None:
        if trainer.sanity_checking or trainer.state.fn != "fit":
            return
        heartbeat.rest()
        run, step = self.run, trainer.global_step
        with _leaving_no_trace(task):
            sets = task.gather_evaluated("val") if overrides(task, Task, "pictures") else []
            task.outputs = run.ranks.on_all(
                lambda: {
                    each.name: copy.deepcopy(each.joined(type(task).__name__)) for each in sets if each.parts
                }
            )
            pictures = _with_texts(run.job, task, lambda: pictures_of(task, sets))
        run.ranks.on_rank_zero(
            lambda: tracking.log_pictures(run.trackers, report.keep(run.folder.path, step, pictures), step)
        )


@contextmanager
def _leaving_no_trace(task: Task) -> Iterator[None]:
    """In the random numbers, or in the task's buffers and attributes."""
    restores = [generator_states(), as_it_is(task), Collected(list(task.modules())).restore]
    generators = torch.Generator | np.random.Generator | np.random.RandomState | random.Random
    for holder in Parts(task, parameters=False).holders.values():
        holder |= {name: copy.deepcopy(each) for name, each in holder.items() if isinstance(each, generators)}
    yield
    for restore in restores:
        restore()
