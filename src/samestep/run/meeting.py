"""A rank under torchrun or srun, where no parent sees all the ranks.

They meet at torch's store before the job, so that a mistake on one node ends them all, and again after it, so
that a failure they share is told once.
"""

import logging
import os
import sys
import uuid
from contextlib import ExitStack, suppress
from datetime import timedelta
from pathlib import Path

import torch.distributed as dist

from samestep.data.ranks import PATIENCE, Ranks
from samestep.errors import RunError, Stopped, UserError
from samestep.run import cluster, console, devices, rank
from samestep.run.identity import is_location
from samestep.run.job import Job, Result, flattened

log = logging.getLogger(__name__)

ARRIVAL = timedelta(minutes=10)
FAREWELL = timedelta(seconds=20)

# These may differ between nodes. Of run.dir and run.name, which may hold ${now:}, rank 0's count.
_LOCAL = ("paths.", "run.dir", "run.name", "logger.", "tags", "trainer.devices", "loader.num_workers")


def main(job: Job | UserError) -> Result:
    """Run the job. A process whose command had a mistake comes with that instead."""
    me, world = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
    console.configure(me == 0)
    try:
        if isinstance(job, Job):
            cluster.adopt(job.cfg["trainer"])
            devices.count(job.cfg["trainer"])
    except UserError as error:
        job = error
    store, mistakes = _arrive(me, world, "" if isinstance(job, Job) else str(job))
    try:
        if first := next(filter(None, mistakes), None):
            where = "" if len(set(mistakes)) == 1 else f"On rank {mistakes.index(first)}: "
            raise UserError(where + first)
        assert isinstance(job, Job)
        rank.prepare(job, store=dist.PrefixStore("group", store))
        _require_same_settings(job, Ranks.world())
        if job.action == "train" and job.cfg["trainer"]["num_nodes"] > 1:
            _require_shared_folder(job, Ranks.world())
        result = rank.run(job)
    except (RunError, Stopped) as ending:
        _leave(store, me, world, ending if isinstance(ending, RunError) else None)
        raise
    _leave(store, me, world, None)
    if dist.is_initialized():
        dist.destroy_process_group()
    return result


def _arrive(me: int, world: int, mistake: str) -> tuple[dist.Store, list[str]]:
    address = f"{os.environ.get('MASTER_ADDR')}:{os.environ.get('MASTER_PORT')}"
    log.info("Waiting for %d ranks at %s.", world, address)
    try:
        shared, _, _ = next(dist.rendezvous("env://", timeout=ARRIVAL))
        # torchrun keeps its store when it restarts the ranks, with the last attempt's keys in it.
        store = dist.PrefixStore(f"attempt {(shared.add('arrivals', 1) - 1) // world}", shared)
        store.set(f"mistake {me}", mistake)
        mistakes = [store.get(f"mistake {other}").decode() for other in range(world)]
    except (dist.DistError, ValueError) as error:
        raise RunError(
            mistake
            or f"The {world} ranks did not meet at {address}: {error}\nLook at the other nodes' output, "
            "or set MASTER_ADDR and MASTER_PORT to an address of the first node that all can reach."
        ) from None
    store.set_timeout(PATIENCE)
    return store, mistakes


def _leave(store: dist.Store, me: int, world: int, error: RunError | None) -> None:
    """Tell `error` unless rank 0 has. None leaves before rank 0 is done: the launcher would then end it."""
    told = None
    if me:
        with suppress(dist.DistError):
            store.wait(["ending"], FAREWELL if error else PATIENCE)
            told = store.get("ending").decode()
    if error:
        error.told = True
        if str(error) != told:
            print(f"error: {error}", file=sys.stderr, flush=True)
    with suppress(dist.DistError):
        store.set(f"left {me}", "")
        if not me:  # under srun, the store ends with this process
            store.set("ending", str(error or ""))
            store.wait([f"left {other}" for other in range(world)], FAREWELL)


def _require_same_settings(job: Job, ranks: Ranks) -> None:
    """torchrun's command is typed on each node, and DDP would average two recipes without a word."""
    ours = {key: repr(v) for key, v in flattened(job.cfg) if not (key.startswith(_LOCAL) or is_location(key))}
    first, *others = ranks.share(ours)
    for number, other in enumerate(others, 1):
        for key in sorted(first.keys() | other.keys()):
            if first.get(key) != other.get(key):
                raise UserError(
                    f"{key} is {first.get(key)} on rank 0 and {other.get(key)} on rank {number}. Give every "
                    "node the same command and the same conf/."
                )


def _require_shared_folder(job: Job, ranks: Ranks) -> None:
    """Only rank 0 writes checkpoints. The others would miss them first when training is over."""
    chosen = job.cfg["run"]["dir"] or (job.sweep[0] if job.sweep else job.cfg["paths"]["outputs"])
    folder = Path(str(chosen)).expanduser()
    with ExitStack() as held:

        def mark() -> Path | None:
            with suppress(OSError):  # claiming the folder tells that better
                nearest = next(path for path in (folder, *folder.parents) if path.is_dir())
                (file := nearest / f".samestep-{uuid.uuid4().hex}").touch()
                held.callback(file.unlink)
                return file
            return None

        file = ranks.on_leader(mark)
        sees = ranks.share(file is None or file.exists())
    if not all(sees):
        raise UserError(
            f"Rank {sees.index(False)} does not see what rank 0 writes in {ranks.share(folder)[0]}. Set "
            "paths.outputs or run.dir to a file system that all nodes share."
        )
