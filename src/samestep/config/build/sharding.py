"""From `trainer.fsdp` to a sharded model."""

import logging
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from pytorch_lightning import LightningModule

from samestep.config.build import devices
from samestep.config.job import Job
from samestep.errors import UserError
from samestep.system import dtensors
from samestep.system.devices.ranks import Ranks
from samestep.system.lightnings import is_a
from samestep.task import Task

log = logging.getLogger(__name__)

_NEED_THE_WHOLE = ("WeightAveraging", "StochasticWeightAveraging", "ModelPruning", "Checkpoint")


def is_sharded(job: Job) -> bool:
    """One device has nobody to share with, and runs as a plain one."""
    return job.settings.trainer.fsdp and Ranks.world().world_size > 1


def mesh_of(job: Job) -> Any:
    return dtensors.mesh(devices.accelerator(job.settings.trainer)) if is_sharded(job) else None


def building(job: Job) -> AbstractContextManager[None]:
    """Around code that makes or fills a model which is still whole."""
    if not is_sharded(job):
        return nullcontext()
    from samestep.fsdp.scratch import parameters_on_disk

    return parameters_on_disk()


def check(job: Job, callbacks: list[Any]) -> None:
    """Refuse what cannot be sharded."""
    if not is_sharded(job):
        return
    settings = job.settings
    if settings.trainer.sync_batchnorm:
        raise UserError("trainer.fsdp does not go with trainer.sync_batchnorm. Leave one of them out.")
    if str(precision := devices.precision(settings.trainer)) in ("16", "16-mixed", "16-true", "bf16-true"):
        raise UserError(f"trainer.fsdp does not go with the precision {precision}. Use bf16-mixed, 32 or 64.")
    if not settings.trainer.use_distributed_sampler:
        raise UserError(
            "trainer.fsdp does not go with trainer.use_distributed_sampler=false. Leave one of them out."
        )
    for callback in callbacks:
        if is_a(callback, *(f"callbacks.{name}" for name in _NEED_THE_WHOLE)):
            raise UserError(
                f"{type(callback).__name__} needs the whole model, which under trainer.fsdp no rank has. Leave one "
                "of them out."
            )


def follow_rank_zero(job: Job, model: LightningModule) -> None:
    """Before a new model is sharded, as DDP would. Its initialisation may have drawn from a generator of its own."""
    with building(job):
        for each in (*model.parameters(), *model.buffers()) if is_sharded(job) else ():
            if each.layout == torch.strided:
                first = Ranks.world().broadcast(own := each.detach())
                if not torch.equal(own, first):
                    own.copy_(first)


def shard(job: Job, model: LightningModule) -> None:
    """Once it is initialised. It leaves a model alone that is not to be sharded."""
    if not (is_sharded(job) and isinstance(model, Task)):
        return
    from samestep.fsdp.blocks import blocks_of, with_own_weights
    from samestep.fsdp.sharded import Sharded

    if not (blocks := with_own_weights(model, blocks_of(model, model.block_types))):
        log.warning(
            f"{type(model).__name__} has no blocks, so each step gathers all of it. Name them in its block_types."
        )
    kind = devices.accelerator(job.settings.trainer)
    device = torch.device(kind, torch.cuda.current_device()) if kind == "cuda" else torch.device(kind)
    model.sharded = Sharded(model, blocks, device)
