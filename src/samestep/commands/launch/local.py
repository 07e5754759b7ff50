"""Starts a job's ranks on this machine.

One device runs in the command's own process, where debuggers and profilers work. Several ranks, and the jobs of
a sweep, are forked from that process once it has imported the libraries, so they pay for the import only once.
Lightning's own launcher would run the script again in each rank, and with it the whole sweep.
"""

import atexit
import gc
import logging
import math
import os
import signal
import sys
import tempfile
import time
from collections.abc import Callable
from functools import cache, partial

import psutil

from samestep.commands.launch import cluster
from samestep.commands.launch.fork import run_forked
from samestep.config.job import Job, Result
from samestep.config.settings import TrainerSettings
from samestep.errors import Lost, Stopped, UserError
from samestep.runs.folder import note_interruption
from samestep.system.watchdog import Watchdog

log = logging.getLogger(__name__)


def launch(job: Job, fork: bool = False) -> Result:
    """Run the job to its end, and raise `Stopped` or `RunError` as its ranks did.

    With `fork` or restarts, one device gets a new process too. A process that has trained must never fork ranks.
    """
    trainer = job.settings.trainer
    from samestep.system import memory

    memory.keep_freed()
    import_libraries()
    if cluster.under_launcher():
        return join_cluster(job, device_count(trainer) if cluster.one_task_per_node() else 1)
    if trainer.num_nodes > 1:
        raise UserError(f"trainer.num_nodes={trainer.num_nodes} needs a launcher: use torchrun or srun.")
    count = device_count(trainer)
    if count == 1 and not fork and not job.settings.run.max_restarts:
        with _watchdog(job).watching_this_process():
            return _run_rank(job)
    return _with_restarts(job, count)


def _watchdog(job: Job) -> Watchdog:
    return Watchdog(job.settings.resume.stop_timeout, job.settings.run.stall_timeout, note_interruption)


def _with_restarts(job: Job, count: int) -> Result:
    most, failed_at = job.settings.run.max_restarts, list[int]()
    while True:
        watchdog = _watchdog(job)
        try:
            return fork_ranks(partial(_run_rank, job), count, watchdog)
        except Lost as error:
            if len(failed_at) == most:
                raise
            if failed_at[-1:] == [watchdog.step]:
                raise Lost(
                    f"{error}\nIt has failed twice at the same step, so it is not restarted."
                ) from None
            failed_at.append(watchdog.step)
            cause = str(error).partition(" Run the same")[0]
            log.warning(f"{cause} Restarting ({len(failed_at)} of run.max_restarts={most}).")
        if job.settings.resume.policy == "never" and any(
            each.folder for each in watchdog.heartbeats.values()
        ):
            job = job.changed(resume={"policy": "auto"})  # which continues the run that it has just started
        if (left := watchdog.deadline - time.monotonic()) < math.inf:
            if left <= 0:
                raise Stopped(signal.SIGTERM)
            job = job.changed(trainer={"max_time": left})


def fork_ranks(
    work: Callable[[int, str], Result], count: int, watchdog: Watchdog | None = None, method: str = ""
) -> Result:
    """Call `work(count, rendezvous)` in so many new processes, whose environment tells each its rank."""
    common = {"WORLD_SIZE": str(count), "LOCAL_WORLD_SIZE": str(count), "GROUP_RANK": "0"}
    common["GLOO_SOCKET_IFNAME"] = "lo" if sys.platform == "linux" else "lo0"
    environments = [common | {"RANK": str(rank), "LOCAL_RANK": str(rank)} for rank in range(count)]
    with tempfile.TemporaryDirectory() as folder:
        return run_forked(partial(work, count, f"file://{folder}/rendezvous"), environments, watchdog, method)


def join_cluster(job: Job | UserError, count: int = 1) -> Result:
    """Under torchrun or srun: fork this process's `count` ranks, which rendezvous with the other nodes'."""
    from samestep.commands.launch import rendezvous

    watchdog = _watchdog(job) if isinstance(job, Job) else None
    return run_forked(partial(rendezvous.run_rank, job), cluster.rank_environments(count), watchdog)


def device_count(trainer: TrainerSettings) -> int:
    from samestep.config.build import devices

    # Counting GPUs may initialise CUDA, after which this process could no longer fork a rank that uses it.
    return 1 if trainer.devices == 1 else run_forked(partial(devices.count, trainer), [{}])


def _run_rank(job: Job, world_size: int = 1, rendezvous: str | None = None) -> Result:
    from samestep.commands.launch import rank
    from samestep.system.devices.ranks import Ranks

    ranks = Ranks(int(os.environ["RANK"]) if world_size > 1 else 0, world_size)
    return rank.run(rank.set_up(job, ranks, init_method=rendezvous))


def _cores_are_shared() -> bool:
    """Then a thread that waits must sleep. Spinning is quicker on idle cores, but keeps the one it waits for away."""
    busy = psutil.cpu_percent(interval=0.05, percpu=True)
    own = os.sched_getaffinity(0) if sys.platform == "linux" else range(len(busy))
    return sum(percent for core, percent in enumerate(busy) if core in own) >= 50


@cache
def import_libraries() -> None:
    """No task and none of the user's code, so that each job of a sweep reads those afresh."""
    # OpenMP reads these variables when torch is imported.
    if "torch" not in sys.modules and "OMP_WAIT_POLICY" not in os.environ:
        if _cores_are_shared():
            os.environ["OMP_WAIT_POLICY"] = "PASSIVE"
        else:  # other work may come later. The default of 300,000 would then make a step 20 times as long
            os.environ.setdefault("GOMP_SPINCOUNT", "3000")
    # The garbage collector finds nothing among modules' objects. Walking them takes a quarter of the import,
    # and in a forked rank it would copy all their pages.
    gc.disable()
    import matplotlib.figure  # noqa: F401
    import pytorch_lightning  # noqa: F401
    import torch

    gc.freeze()
    gc.enable()
    # A later triton lists frozen objects as leaked. Thawing them takes a second.
    if torch.__version__ >= "2.15":
        atexit.register(gc.unfreeze)
