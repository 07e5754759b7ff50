"""A rank under torchrun or srun, where no parent process sees all the ranks.

The ranks rendezvous at torch's store before the job, so that a mistake on one node ends them all. They do so
again after it, so that an error which they share is printed once.
"""

import logging
import os
import sys
import time
import uuid
from contextlib import ExitStack, suppress
from datetime import timedelta
from pathlib import Path

import torch.distributed as dist

from samestep.commands.launch import cluster, rank
from samestep.config.build import devices
from samestep.config.job import Job, Result
from samestep.config.settings import is_location
from samestep.errors import RunError, Stopped, UserError
from samestep.reporting import console
from samestep.system.devices.ranks import TIMEOUT, Ranks
from samestep.system.nodes import flattened
from samestep.system.urls import url_of

log = logging.getLogger(__name__)

START_TIMEOUT = timedelta(minutes=10)
EXIT_TIMEOUT = timedelta(seconds=20)

# These may differ between nodes. Of run.dir and run.name, which may hold ${now:}, rank zero's count.
_PER_NODE = ("paths.", "run.dir", "run.name", "logger.", "tags", "trainer.devices", "loader.num_workers")


def run_rank(job: Job | UserError) -> Result:
    """Run the job. A process whose command had a mistake passes that instead."""
    ranks = Ranks(int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"]))
    console.configure(ranks.rank == 0)
    try:
        if isinstance(job, Job):
            job = job.changed(trainer=cluster.layout(job.settings.trainer))
            devices.take(job.settings.trainer, ranks)
    except UserError as error:
        job = error
    own = ("", devices.accelerator(job.settings.trainer)) if isinstance(job, Job) else (str(job), "")
    store, mistakes = _rendezvous(ranks, *own)
    try:
        if first := next(filter(None, mistakes), None):
            where = "" if len(set(mistakes)) == 1 else f"On rank {mistakes.index(first)}: "
            raise UserError(where + first)
        assert isinstance(job, Job)
        job = rank.set_up(job, ranks, store=dist.PrefixStore("group", store))
        _require_same_settings(job, ranks)
        if job.trains and job.settings.trainer.num_nodes > 1:
            _require_shared_folder(job, ranks)
        result = rank.run(job)
    except (RunError, Stopped) as ending:
        _exit_barrier(store, ranks, ending if isinstance(ending, RunError) else None)
        raise
    _exit_barrier(store, ranks, None)
    if dist.is_initialized():
        dist.destroy_process_group()
    return result


def _rendezvous(ranks: Ranks, mistake: str, accelerator: str = "") -> tuple[dist.Store, list[str]]:
    """Wait for all ranks. Returns their store, and each one's mistake or an empty string."""
    address = f"{os.environ.get('MASTER_ADDR')}:{os.environ.get('MASTER_PORT')}"
    log.info("Waiting for %d ranks at %s.", ranks.world_size, address)
    try:
        shared, _, _ = next(dist.rendezvous("env://", timeout=START_TIMEOUT))
        store = dist.PrefixStore(_this_attempt(shared, ranks), shared)
        store.set(f"mistake {ranks.rank}", mistake)
        store.set(f"accelerator {ranks.rank}", accelerator)
        mistakes, accelerators = (
            [store.get(f"{topic} {other}").decode() for other in range(ranks.world_size)]
            for topic in ("mistake", "accelerator")
        )
    except (dist.DistError, ValueError, TimeoutError) as error:
        raise RunError(
            mistake
            or f"The {ranks.world_size} ranks did not meet at {address}: {error}\nLook at the other nodes' output, "
            "or set MASTER_ADDR and MASTER_PORT to an address of the first node that all can reach."
        ) from None
    store.set_timeout(TIMEOUT)
    if not any(mistakes) and len(set(accelerators)) > 1:  # they could not even form a process group
        other = next(number for number, each in enumerate(accelerators) if each != accelerators[0])
        mistakes = [
            f"trainer.accelerator means {accelerators[0]} on rank 0 and {accelerators[other]} on rank {other}. "
            "Check that node's GPUs and driver, or set trainer.accelerator=cpu."
        ] * ranks.world_size
    return store, mistakes


def _this_attempt(store: dist.Store, ranks: Ranks) -> str:
    """A name that these ranks share, and no earlier ones.

    torchrun may keep its store when it restarts the ranks, with the keys of attempts that were cut short anywhere.
    So each rank asks under a random name of its own, and rank zero answers until all have heard it.
    """
    name = uuid.uuid4().hex
    if ranks.rank != 0:
        store.set(f"question {ranks.rank}", name)
        name = store.get(f"answer {name}").decode()
        store.set(f"{name} heard by {ranks.rank}", "")
        return name
    waiting, deadline = set(range(1, ranks.world_size)), time.monotonic() + START_TIMEOUT.total_seconds()
    while waiting := {other for other in waiting if not store.check([f"{name} heard by {other}"])}:
        if time.monotonic() > deadline:
            raise TimeoutError(f"rank {min(waiting)} has not come.")
        for other in waiting:
            if store.check([f"question {other}"]):
                store.set(f"answer {store.get(f'question {other}').decode()}", name)
        time.sleep(0.05)
    return name


def _exit_barrier(store: dist.Store, ranks: Ranks, error: RunError | None) -> None:
    """Print `error` unless rank zero has. Wait for rank zero, which the launcher would end once any rank exits."""
    rank_zero_error = None
    if ranks.rank != 0:
        with suppress(dist.DistError):
            store.wait(["ending"], EXIT_TIMEOUT if error else TIMEOUT)
            rank_zero_error = store.get("ending").decode()
    if error:
        error.printed = True
        if str(error) != rank_zero_error:
            print(f"error: {error}", file=sys.stderr, flush=True)
    with suppress(dist.DistError):
        store.set(f"left {ranks.rank}", "")
        if ranks.rank == 0:  # under srun, the store ends with this process
            store.set("ending", str(error or ""))
            store.wait([f"left {other}" for other in range(ranks.world_size)], EXIT_TIMEOUT)


def _require_same_settings(job: Job, ranks: Ranks) -> None:
    """torchrun's command is typed on each node, and DDP would average two recipes without a word."""
    shared = {key: value for key, value in flattened(job.cfg) if not key.startswith(_PER_NODE)}
    ours = {key: repr(value) for key, value in shared.items() if not is_location(key)}
    first, *others = ranks.all_gather(ours)
    for number, other in enumerate(others, 1):
        for key in sorted(first.keys() | other.keys()):
            if first.get(key) != other.get(key):
                raise UserError(
                    f"{key} is {first.get(key)} on rank 0 and {other.get(key)} on rank {number}. Give every "
                    "node the same command and the same conf/."
                )


def _require_shared_folder(job: Job, ranks: Ranks) -> None:
    """Ranks write their shards, their errors and their clients there, and a later start may have another rank zero."""
    folder = job.settings.run.dir or job.sweep_folder or job.settings.paths.outputs
    if url_of(folder) and not job.settings.federation:
        return
    with ExitStack() as cleanup:

        def mark() -> Path | None:
            with suppress(OSError):  # claiming the folder gives a better message
                nearest = next(path for path in (folder, *folder.parents) if path.is_dir())
                (file := nearest / f".samestep-{uuid.uuid4().hex}").touch()
                cleanup.callback(file.unlink)
                return file
            return None

        file = ranks.on_rank_zero(mark)
        sees = ranks.all_gather(file is None or file.exists())
    if not all(sees):
        raise UserError(
            f"Rank {sees.index(False)} does not see what rank 0 writes in {ranks.all_gather(folder)[0]}. Set "
            "paths.outputs or run.dir to a file system that all nodes share, or to a bucket."
        )
