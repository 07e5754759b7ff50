"""What each rank does around its job: take its device and cores, and join the process group."""

import ctypes
import platform
from typing import Any

import torch
import torch.distributed as dist

from samestep import failures
from samestep.build import devices
from samestep.config.job import Job, Result
from samestep.elastic.ranks import TIMEOUT, Ranks, set_threads
from samestep.reporting import console
from samestep.resume.internals import trainers


def set_up(job: Job, ranks: Ranks, **rendezvous: Any) -> Job:
    """Returns the job with `trainer.devices=auto` resolved. `rendezvous` goes to `init_process_group`."""
    trainers.set_rank(ranks.rank)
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
    set_threads(fixed=bool(job.settings.virtual_devices))
    # glibc may return a step's activations to the system and fault them in again: 40 % of a CPU step.
    if platform.libc_ver()[0] == "glibc":
        trim_threshold, mmap_threshold = -1, -3  # from malloc.h
        ctypes.CDLL(None).mallopt(trim_threshold, 512 << 20)
        ctypes.CDLL(None).mallopt(mmap_threshold, 32 << 20)
    return job if isinstance(trainer.devices, list) else job.changed(trainer={"devices": count})


def run(job: Job) -> Result:
    with failures.explained():
        return job.work(job)
