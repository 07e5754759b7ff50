"""A model without a checkpoint, as its `initialize` fills it: eval.py and predict.py use it zero-shot."""

import logging

import torch

from samestep.config.build import sharding
from samestep.config.build.data import read_data
from samestep.config.build.model import Description, build_model
from samestep.config.build.saved import with_settings_of
from samestep.config.instantiate import target
from samestep.config.job import Job
from samestep.data.splits import Data
from samestep.errors import UserError
from samestep.resume.state import TrainingState
from samestep.system.devices.ranks import Ranks
from samestep.system.devices.seeding import reseed
from samestep.task import Task

log = logging.getLogger(__name__)


def pretrained(job: Job) -> tuple[Job, Task, Description, TrainingState]:
    """As `restore`, for the model that the command line names."""
    # A data set brings a model too. `checkpoint=` may only have been forgotten, or set from an empty shell variable.
    if not job.sets("model") or job.cfg["checkpoint"] is not None:
        raise UserError(
            "Name a run's folder or a file with checkpoint=. For pretrained weights as they are, name their model=."
        )
    job = with_settings_of(job, Description(), TrainingState())
    if job.choices.get("dataset"):
        data = read_data(job)
    else:
        data = Data(None, facts=getattr(target("model", job.cfg["model"]), "facts_without_data", {}))
    model, _ = build_model(job, data.facts)
    if not isinstance(model, Task):
        raise UserError(f"{job.chosen('model')} is no samestep.Task, so it needs a checkpoint=.")
    if unfilled := _initialize(job, model, data):
        raise UserError(
            f"Without checkpoint=, {job.chosen('model')} has no weights: its initialize() leaves {len(unfilled)} "
            f"tensors unfilled, such as {unfilled[0]}. Name a checkpoint, or a pretrained model."
        )
    sharding.shard(job, model)
    log.info(f"There is no checkpoint=, so this is {job.chosen('model')} without any training here.")
    return job, model, Description(), TrainingState()


def _initialize(job: Job, model: Task, data: Data) -> list[str]:
    """Returns the parameters that a score needs and that `initialize` has not filled."""

    def needed() -> dict[str, torch.Tensor]:
        return {
            name: each for name, each in model.named_parameters() if not name.startswith(model.training_only)
        }

    for parameter in needed().values():
        parameter.detach().fill_(torch.nan)
    reseed(job.settings.seed, "initialize")
    with sharding.building(job):
        Ranks.world().local_rank_zero_first(lambda: model.initialize(data))
    return [name for name, parameter in needed().items() if parameter.isnan().any()]
