"""Starts a job's ranks on this machine.

One device runs in the command's own process, where debuggers and profilers work. Several ranks, and the jobs of
a sweep, are forked from that process once it has imported the libraries, so they pay for the import only once.
Lightning's own launcher would run the script again in each rank, and with it the whole sweep.
"""

import gc
import os
import sys
import tempfile
from collections.abc import Callable
from functools import cache, partial

from samestep import signals
from samestep.config.job import Job, Result
from samestep.config.settings import TrainerSettings
from samestep.errors import UserError
from samestep.launch import cluster
from samestep.launch.fork import run_forked


def launch(job: Job, fork: bool = False) -> Result:
    """Run the job to its end, and raise `Stopped` or `RunError` as its ranks did.

    With `fork`, one device gets a new process too. A process that has trained must never fork ranks.
    """
    trainer = job.settings.trainer
    _import_libraries()
    if cluster.under_launcher():
        return join_cluster(job, device_count(trainer) if cluster.one_task_per_node() else 1)
    if trainer.num_nodes > 1:
        raise UserError(f"trainer.num_nodes={trainer.num_nodes} needs a launcher: use torchrun or srun.")
    count = device_count(trainer)
    if count == 1 and not fork:
        signals.exit_even_if_blocked()
        return _run_rank(job)
    return fork_ranks(partial(_run_rank, job), count)


def fork_ranks(work: Callable[[int, str], Result], count: int) -> Result:
    """Call `work(count, rendezvous)` in so many new processes, whose environment tells each its rank."""
    common = {"WORLD_SIZE": str(count), "LOCAL_WORLD_SIZE": str(count), "GROUP_RANK": "0"}
    common["GLOO_SOCKET_IFNAME"] = "lo" if sys.platform == "linux" else "lo0"
    environments = [common | {"RANK": str(rank), "LOCAL_RANK": str(rank)} for rank in range(count)]
    with tempfile.TemporaryDirectory() as folder:
        return run_forked(partial(work, count, f"file://{folder}/rendezvous"), environments)


def join_cluster(job: Job | UserError, count: int = 1) -> Result:
    """Under torchrun or srun: fork this process's `count` ranks, which rendezvous with the other nodes'."""
    from samestep.launch import rendezvous

    return run_forked(partial(rendezvous.run_rank, job), cluster.rank_environments(count))


def device_count(trainer: TrainerSettings) -> int:
    from samestep.build import devices

    # Counting GPUs may initialise CUDA, after which this process could no longer fork a rank that uses it.
    return 1 if trainer.devices == 1 else run_forked(partial(devices.count, trainer), [{}])


def _run_rank(job: Job, world_size: int = 1, rendezvous: str | None = None) -> Result:
    from samestep.elastic.ranks import Ranks
    from samestep.launch import rank

    ranks = Ranks(int(os.environ["RANK"]) if world_size > 1 else 0, world_size)
    return rank.run(rank.set_up(job, ranks, init_method=rendezvous))


@cache
def _import_libraries() -> None:
    """Libraries only, so that each job of a sweep reads the tasks' and the user's code afresh."""
    # The garbage collector finds nothing among modules' objects. Walking them takes a quarter of the import,
    # and in a forked rank it would copy all their pages.
    gc.disable()
    import matplotlib.figure  # noqa: F401
    import pytorch_lightning  # noqa: F401

    gc.freeze()
    gc.enable()
