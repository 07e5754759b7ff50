"""What each rank does before its job: take its device and cores, and meet the others."""

import ctypes
import errno
import os
import platform
from importlib import import_module
from typing import Any

import torch
import torch.distributed as dist
from pytorch_lightning.utilities import rank_zero_only

from samestep.data.ranks import PATIENCE, cores_per_rank
from samestep.errors import RunError
from samestep.run import console, devices
from samestep.run.job import Job, Result

_DISK = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG, errno.EROFS, errno.EACCES, errno.EPERM, errno.ENOTDIR)


def main(job: Job, meeting: str) -> Result:
    prepare(job, init_method=meeting)
    return run(job)


def prepare(job: Job, **meeting: Any) -> None:
    trainer = job.cfg["trainer"]
    rank, world = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
    rank_zero_only.rank = rank  # type: ignore[attr-defined]  # Lightning read it before the fork
    console.configure(rank == 0 and not job.quiet)
    count = devices.count(trainer)
    if not isinstance(trainer["devices"], list):
        trainer["devices"] = count
    on_gpu = devices.accelerator(trainer) == "cuda"
    if on_gpu:
        local = int(os.environ["LOCAL_RANK"])
        torch.cuda.set_device(trainer["devices"][local] if isinstance(trainer["devices"], list) else local)
    if world > 1:
        backend = "nccl" if on_gpu else "gloo"
        dist.init_process_group(backend, timeout=PATIENCE, world_size=world, rank=rank, **meeting)
    # Rounding depends on the number of threads, so that must not depend on the number of loader workers.
    if "OMP_NUM_THREADS" not in os.environ:
        torch.set_num_threads(cores_per_rank())


def _keep_freed_memory() -> None:
    """glibc may return a step's activations to the system and fault them in again: 40 % of a CPU step."""
    if platform.libc_ver()[0] == "glibc":
        trim_threshold, mmap_threshold = -1, -3  # from malloc.h
        ctypes.CDLL(None).mallopt(trim_threshold, 512 << 20)
        ctypes.CDLL(None).mallopt(mmap_threshold, 32 << 20)


def run(job: Job) -> Result:
    _keep_freed_memory()
    action = "samestep.run.study.main" if job.action == "train" and job.cfg.get("federation") else job.action
    try:
        return import_module(action if "." in action else f"samestep.run.{action}").run(job)
    except OSError as error:
        if error.errno not in _DISK:
            raise
        raise RunError(
            f"{error}. Earlier checkpoints are whole. Free some space or mend the path and its permissions, then "
            "run the same command again."
        ) from error
