"""A run that began under earlier defaults goes on under them, by the same command."""

from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import yaml

from samestep.config.build.model import Description
from samestep.config.job import Job
from samestep.errors import RunError
from samestep.resume import migrations
from samestep.resume.loading import read_outline
from samestep.runs import finding
from samestep.runs.folder import RunFolder
from samestep.runs.identity import RAISABLE, changed_settings, counted, placeless
from samestep.system.devices.ranks import Ranks
from samestep.system.earlier_defaults import VERSION
from samestep.system.nodes import Config, flattened
from samestep.system.urls import shown


def as_stored(job: Job) -> list[Job]:
    """On all ranks: the job under the defaults of each such run that it may mean. Only the data can tell for sure."""
    found = Ranks.world().on_rank_zero(lambda: [(each.cfg, each.only_continues) for each in _guesses(job)])
    # Other settings, such as the paths, may differ between nodes.
    return [
        replace(_under_defaults_of(cfg, job), only_continues=only_continues) for cfg, only_continues in found
    ]


def _guesses(job: Job) -> list[Job]:
    resume = job.settings.resume
    has_sites = ((job.settings.federation or {}).get("flower") or {}).get("address")  # which cannot know
    if job.has_earlier_defaults or has_sites:
        return []
    continues = resume.policy != "never"
    if continues:
        finding.look_in_bucket(job)
    runs = finding.of_this_name(job) if continues else []
    origin = resume.path or resume.fork
    if origin and not job.settings.federation and (config := _config_to_follow(origin, job, runs)):
        is_earlier = migrations.has_earlier_defaults(config)
        return [*_continuations(job, runs), _under_defaults_of(config, job)] if is_earlier else []
    in_sweep = sorted(job.sweep_folder.glob("*-*")) if continues and job.sweep_folder else []
    if first := next(_earlier_runs(in_sweep), None):
        _, config = first
        return [_under_defaults_of(config, job)]  # all of its jobs, whose scores end in one table
    return _continuations(job, runs)


def _continuations(job: Job, runs: list[Path]) -> list[Job]:
    guesses: list[Job] = []
    for run, config in _earlier_runs(runs):
        guess = replace(_under_defaults_of(config, job), only_continues=True)
        with suppress(KeyError, TypeError, AttributeError):  # somebody else's config.yaml
            changed = _changed(config, guess)
            is_finished = run.read("result.json").get("status") == "finished"
            is_longer = any(key in changed for key in (*RAISABLE, "federation.rounds"))
            if (
                (is_longer or not is_finished)
                and _may_differ(changed)
                and all(guess.cfg != each.cfg for each in guesses)
            ):
                guesses.append(guess)
    return guesses


def _config_to_follow(origin: Path, job: Job, runs: list[Path]) -> Config | None:
    """The job's own, if it has begun, and else that of its checkpoint, which may be large, far away or gone."""
    for path in reversed(runs):
        with suppress(OSError, ValueError, KeyError, TypeError, AttributeError, yaml.YAMLError):
            about = RunFolder(path).read("run.json")
            starts = about.get("origin"), about.get("parent", {}).get("checkpoint")
            if {shown(origin), shown(origin.resolve())} & {*starts}:
                config = yaml.safe_load((path / "config.yaml").read_bytes())
                if _changed(config, _under_defaults_of(config, job)) <= {*RAISABLE}:
                    return config
    with suppress(RunError):  # the run will say what is wrong with it, if it needs it
        return Description.of(read_outline(origin)).config
    return None


def _changed(config: Config, job: Job) -> set[str]:
    return set(changed_settings(placeless(counted(config)), placeless(counted(job.cfg))))


def _may_differ(changed: Iterable[str]) -> bool:
    """The identity decides. This only spares reading the data for a run that is plainly another."""
    return not any(key.startswith(("model.", "optimizer.", "seed", "dataset._target_")) for key in changed)


def _earlier_runs(paths: list[Path]) -> Iterator[tuple[RunFolder, Config]]:
    for path in paths:
        with suppress(OSError, ValueError, yaml.YAMLError):
            config = yaml.safe_load((path / "config.yaml").read_bytes()) if _has_earlier_mark(path) else None
            if isinstance(config, dict) and "trainer" in config and migrations.has_earlier_defaults(config):
                yield RunFolder(path), config


def _has_earlier_mark(folder: Path) -> bool:
    """Quicker than parsing each run's config."""
    lines = (folder / "config.yaml").read_bytes().splitlines()
    return b"earlier_defaults: false" not in lines or b"defaults_version: %d" % VERSION not in lines


def _under_defaults_of(config: Config, job: Job) -> Job:
    stored, own = dict(flattened(config)), dict(flattened(job.cfg))
    named = {override.lstrip("+~").partition("=")[0] for override in job.overrides}
    job = job.changed(**migrations.defaults_of(config))
    if not job.settings.earlier_defaults:
        return job
    for key, depends_on in migrations.CHANGED_DEFAULTS.items():
        if (
            key in stored
            and key in own
            and key not in named
            and stored.get(depends_on) == own.get(depends_on)
        ):
            group, name = key.split(".")
            job = job.changed(**{group: {name: stored[key]}})
    return job
