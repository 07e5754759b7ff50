"""The runs that another command has made with a job's settings: alone, in its sweep or in another."""

import os
import re
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import yaml

from samestep.config.job import Job
from samestep.remote.siblings import siblings_of
from samestep.remote.storage import look_for_runs_below
from samestep.resume import migrations
from samestep.runs.folder import RunFolder
from samestep.runs.identity import Identity, counted, neutral
from samestep.system.nodes import flattened
from samestep.system.urls import url_of

DEPTH = 3  # below the outputs, as in outputs/paper/table-1/RUN


def look_in_bucket(job: Job, identity: Identity) -> None:
    """There a run is known by the hash in its name, since reading them all would take long."""
    for folder in _places(job):
        look_for_runs_below(folder, _names_of(identity))


def runs_of(job: Job, identity: Identity) -> Iterator[Path]:
    """Those that began with these settings, and that this job would have trained in the same way."""
    began_with = f'"{identity.placeless_digest}"'.encode()
    for path in all_runs(job):
        if url_of(path) and not _names_of(identity).fullmatch(path.name):
            continue  # this machine's copy may be old
        with suppress(OSError, ValueError, yaml.YAMLError):  # another user's, or damaged
            if began_with in (path / "run.json").read_bytes() and _is_newest(path) and _suits(job, path):
                yield path


def all_runs(job: Job) -> list[Path]:
    return sorted({Path(run) for folder in _places(job) for run in _runs_below(str(folder), DEPTH)})


def _places(job: Job) -> list[Path]:
    """None if the command names its run's folder. Nor for a search that prunes, which goes by its own trials."""
    run, outputs = job.settings.run, job.settings.paths.outputs
    if (run.dir and not job.sweep_folder) or job.settings.best.pruner:
        return []
    sweep = job.sweep_folder and (run.dir or job.sweep_folder)
    return [outputs, sweep] if sweep and sweep.parent != outputs else [outputs]


def _names_of(identity: Identity) -> re.Pattern[str]:
    return re.compile(rf".*-{identity.digest}(~\d+)?")


def _runs_below(folder: str, depth: int) -> Iterator[str]:
    with suppress(OSError), os.scandir(folder) as entries:
        for entry in entries:
            if entry.is_dir() and not entry.name.startswith("."):
                if os.path.exists(f"{entry.path}/run.json"):
                    yield entry.path
                elif depth > 1:
                    yield from _runs_below(entry.path, depth - 1)


def _is_newest(path: Path) -> bool:
    """To eval.py, a folder stands for its newest sibling."""
    return siblings_of(path.with_name(re.sub(r"~\d+$", "", path.name)))[-1] == path


def _suits(job: Job, path: Path) -> bool:
    """Some settings outside the identity still set a job apart. A sweep over the devices, say, is there to try each."""
    result, config = RunFolder(path).read("result.json"), yaml.safe_load((path / "config.yaml").read_bytes())
    if not isinstance(config, dict) or migrations.defaults_of(config) != migrations.defaults_of(job.cfg):
        return False
    if result.get("status") != "finished" and not os.access(path, os.W_OK):
        return False
    is_for_most = job.most_devices and not (job.settings.virtual_devices or job.settings.loader.per_device)
    if is_for_most and result.get("virtual_devices") != job.most_devices:
        return False
    apart = [*job.swept, "trainer.use_distributed_sampler"]
    apart += ["run.name"] if job.settings.run.name else []
    theirs, in_identity = dict(flattened(config)), counted(job.cfg)
    ours = {
        key: value for key, value in flattened(job.as_asked or job.shareable_cfg) if key not in in_identity
    }
    has_pruner = bool(config.get("best", {}).get("pruner"))
    return not has_pruner and all(
        theirs.get(key) == value for key, value in ours.items() if neutral(key, apart)
    )
