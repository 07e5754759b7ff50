"""Finding a run whose batch size counts per device, when the command now has another number of devices."""

from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import cache
from glob import escape
from pathlib import Path
from typing import Any

from samestep.config.build.data import batch_factor
from samestep.config.build.model import Description
from samestep.config.job import Job
from samestep.errors import RunError
from samestep.remote.storage import fetch
from samestep.resume import migrations
from samestep.resume.loading import read_outline
from samestep.resume.state import Checkpoint, TrainingState
from samestep.runs import elsewhere
from samestep.runs.finding import look_in_bucket, readable_checkpoint, store_of
from samestep.runs.folder import RunFolder, label_of, path_for
from samestep.runs.identity import Identity
from samestep.system.devices.ranks import Ranks


def earlier_batch_factor(job: Job, identify: Callable[[int], Identity]) -> int | None:
    """The virtual devices of a run that this command continues, unless they are what a new run would have.

    A run's identity holds its global batch size, so the command alone does not name its folder.
    """
    settings = job.settings
    if settings.virtual_devices is not None or settings.resume.policy == "never":
        return None
    if not (settings.loader.per_device and settings.trainer.use_distributed_sampler):
        return None

    def search() -> int | None:
        look_in_bucket(job)
        records = [TrainingState.of(read_outline(path)).devices for path in _checkpoints(job, identify)]
        counts = [record.count for record in records if record.count]
        return None if batch_factor(job) in counts else max(counts, default=None)

    return Ranks.world().on_rank_zero(search)


def _checkpoints(job: Job, identify: Callable[[int], Identity]) -> Iterator[Path]:
    """Of the runs that are this command on their own virtual devices."""
    if origin := job.settings.resume.path:
        with suppress(RunError):  # a run that has begun there does without it
            count, about = _count_and_about(read_outline(origin))
            if count and about["settings"] and not identify(count).differences(about):
                yield origin
            return
    base = path_for(job, f"{label_of(job)}-").resolve()
    prefix = f"{base.name}~" if job.settings.run.dir and not job.sweep_folder else base.name
    identify = cache(identify)
    counts = elsewhere.virtual_device_counts(job)
    others = [path for count in counts for path in elsewhere.runs_of(job, identify(count))]
    for path in {base, *base.parent.glob(f"{escape(prefix)}*"), *others}:
        result = RunFolder(path).read("result.json")
        count, about = (
            result.get("virtual_devices", 0),
            migrations.run_json(RunFolder(path).read("run.json"), path),
        )
        if not (count and about) and (checkpoint := readable_checkpoint(path)):
            count, about = _count_and_about(checkpoint)
        if not (count and about.get("settings")) or identify(count).differences(about):
            continue
        # A finished run is another experiment, unless it was finished on as many devices as there are now.
        if result.get("status") != "finished" or result["world_size"] == Ranks.world().world_size:
            for checkpoint_file in (store_of(path).last, store_of(path).previous):
                fetch(checkpoint_file)
            yield from filter(None, [store_of(path).newest()])


def _count_and_about(checkpoint: Checkpoint) -> tuple[int, dict[str, Any]]:
    return TrainingState.of(checkpoint).devices.count, Description.of(checkpoint).about
