"""What each rank does around its job: take its device and cores, and join the process group."""

from typing import Any

import torch
import torch.distributed as dist

from samestep.config.build import devices
from samestep.config.job import Job, Result
from samestep.reporting import console
from samestep.system import failures
from samestep.system.devices.ranks import TIMEOUT, Ranks, set_threads
from samestep.trainer import internals


def set_up(job: Job, ranks: Ranks, **rendezvous: Any) -> Job:
    """Returns the job with `trainer.devices=auto` resolved. `rendezvous` goes to `init_process_group`."""
    internals.set_rank(ranks.rank)
    _ = job.shareable_cfg  # a rank that is spawned thereby learns which secrets no message may show
    console.configure(ranks.rank == 0 and not job.quiet)
    trainer, rank, world_size = job.settings.trainer, ranks.rank, ranks.world_size
    count = devices.count(trainer)
    devices.take(trainer, ranks)
    if world_size > 1:
        # Long waits go through gloo, so NCCL keeps torch's ten minutes.
        backend, timeout = ("nccl", None) if devices.accelerator(trainer) == "cuda" else ("gloo", TIMEOUT)
        dist.init_process_group(backend, timeout=timeout, world_size=world_size, rank=rank, **rendezvous)
        devices.require_alike(trainer, ranks)
    if trainer.tf32 is not None:
        torch.backends.cuda.matmul.allow_tf32 = torch.backends.cudnn.allow_tf32 = trainer.tf32
    set_threads(bool(job.settings.virtual_devices), job.most_devices // trainer.num_nodes)
    return job if isinstance(trainer.devices, list) else job.changed(trainer={"devices": count})


def run(job: Job) -> Result:
    with failures.explained():
        return job.work(job)
