"""Rebuilding the batch of one step of a run, with its augmentation."""

import json
import logging
import re
import shlex
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch

from samestep.commands.launch.command_line import CONF, project_conf
from samestep.config.build.data import read_data
from samestep.config.build.past_steps import PastSteps
from samestep.config.build.saved import restore
from samestep.config.fields import parse
from samestep.config.job import Job, Result
from samestep.config.settings import EvalSettings, ReplaySettings
from samestep.data.loader import Loader
from samestep.data.module import OfDataModule
from samestep.errors import Diverged, UserError
from samestep.remote.storage import fetch
from samestep.reporting import salvage
from samestep.resume.loading import read_outline
from samestep.resume.state import TrainingState
from samestep.runs import report
from samestep.runs.contents import has_other_splits
from samestep.runs.folder import RunFolder
from samestep.runs.outputs import Output
from samestep.state.replay import hooks_on_data
from samestep.system import heartbeat
from samestep.system.devices.ranks import set_threads
from samestep.system.files import write_json
from samestep.system.urls import shown
from samestep.task import Task

log = logging.getLogger(__name__)


def replay(job: Job) -> Result:
    """Write `batches.pt`, `samples.json` and the task's pictures."""
    settings = parse(ReplaySettings, job.cfg)
    if job.settings.trainer.devices != 1:
        raise UserError("One device rebuilds the batches of all. Leave trainer.devices out.")
    job, model, saved, _ = restore(job, in_a_run="last", with_samplers=True)
    path = parse(EvalSettings, job.cfg).checkpoint
    state, run = TrainingState.of(read_outline(path)), RunFolder(path.parent.parent)
    if not (state.position and saved.settings):
        raise UserError(
            f"{shown(path)} is not from a central run, so it does not say which batches it has had."
        )
    folder = (
        settings.output or job.settings.paths.outputs / f"replay-{run.path.resolve().name}-{settings.step}"
    )
    output = Output(folder / "samples.json", "output")
    output.require_free("batches.pt")

    for name in ("run.json", "result.json", "trace.jsonl"):
        fetch(run.path / name)
    is_its_run, parent = saved.id == run.read("run.json").get("id"), run.read("run.json").get("parent")
    if parent and settings.step < parent["step"]:
        raise UserError(
            f"The fork began at step {parent['step']}. For an earlier one, name {parent['checkpoint']}."
        )
    if parent and saved.id == parent["id"]:
        raise UserError(
            f"{shown(path)} is a copy of the parent's. Name a checkpoint that the fork has saved."
        )
    traced = list(salvage.trace_lines(run.path / "trace.jsonl", settings.step)) if is_its_run else []
    set_threads(named=bool(saved.config.get("virtual_devices")))
    data = read_data(job)
    if isinstance(data, OfDataModule):
        raise UserError(
            "A LightningDataModule makes its batches only within a fit. trace.jsonl has their samples."
        )
    if has_other_splits(data, saved):
        raise UserError(
            "The data has changed since the run. Restore it, or name its place with dataset.root=."
        )
    if caveats := [
        f"A hook has changed {name} during the run. The batch is rebuilt without that."
        for name in hooks_on_data(state)
    ]:
        log.warning(caveats[0])

    past = PastSteps(job, data, model, saved, state, run.read("result.json") if is_its_run else {})
    batches, about, pictures = list[Any](), list[dict[str, Any]](), dict[str, bytes]()
    for loader in past.batches_of(settings.step, traced[0] if traced else None):
        about.append({"epoch": loader.step.epoch, "batch": loader.step.batch, "samples": _samples(loader)})
        for turn, batch in zip(loader.step.turns, loader.batches, strict=True):
            if turn.device in turn.rows_by_device:
                parts = (
                    loader.combination.take_apart(turn.entry, batch)
                    if len(turn.emptied) < len(turn.rows)
                    else {}
                )
                pictures |= _pictures(model, len(batches), parts) if isinstance(model, Task) else {}
                batches.append(batch)
    heartbeat.rest()
    if any(line[key] != own[key] for line, own in zip(traced, about, strict=False) for key in own):
        raise UserError(
            f"Step {settings.step} now has other samples than {shown(run.path / 'trace.jsonl')} says. The data or the "
            "sampler's code has changed, or a hook has changed them during the run."
        )

    with output.replaced() as new:
        described = {
            "replay of": shown(run.path),
            "step": settings.step,
            "batches": about,
            "caveats": caveats,
        }
        write_json(new / "samples.json", described)
        torch.save(batches, new / "batches.pt")
        for name, picture in pictures.items():
            (new / name).write_bytes(picture)
    print(
        f"Step {settings.step} is in {shown(folder)}: {', '.join(['batches.pt', 'samples.json', *pictures])}"
    )
    return {"status": "finished", "metrics": {}, "folder": shown(folder)}


def _samples(loader: Loader) -> dict[str, Any]:
    """As the trace has them."""
    turns = loader.step.turns
    by_source = {
        name: [int(index) for turn in turns if not turn.rows[name].padding for index in turn.indices[name]]
        for name in loader.step.rows
    }
    return json.loads(json.dumps(loader.step.traced or by_source))


@torch.no_grad()
def _pictures(model: Task, number: int, parts: dict[str, Any]) -> dict[str, bytes]:
    """By file name. `parts` has each source's part of one batch."""
    pictures = {}
    for source, part in parts.items():
        for title, figure in model.eval().batch_pictures(part).items() if part is not None else ():
            words = f"{source} {title}" if len(parts) > 1 else title
            name = re.sub(r"\W+", "-", words.lower())[:80].strip("-")
            pictures[f"batch-{number}-{name}.png"] = report.png(figure)
    return pictures


@contextmanager
def advising_a_replay(job: Job, folder: Path) -> Iterator[None]:
    """Around a fit. If that diverges, its message gets the commands that show the batch and that step over it."""
    try:
        yield
    except Diverged as error:
        message, step = error.args
        script = Path(job.command[1]).with_name("replay.py") if job.command[1:] else Path()
        command = [job.command[0], str(script)] if script.is_file() else ["samestep-replay"]
        command += [f"checkpoint={shown(folder)}", f"step={step}"]
        # Only code that the command's own configs or overrides name may be run.
        command += [
            each for each in job.overrides if re.match(r"\+*(model|dataset|sampler)\.[^=]*_target_=", each)
        ]
        command += [
            f"--config-dir={each}" for each in job.config_dirs if Path(each) not in (CONF, project_conf())
        ][:1]
        advice = f"To step over it, add to this command: {_skipping(job, folder, step)}"
        raise Diverged(f"{message}\n{advice}\nTo see the batch: {shlex.join(command)}", step) from None


def _skipping(job: Job, folder: Path, step: int) -> str:
    """It takes the step before too. If that one's gradient was not finite, this one's batch is not to blame."""
    settings, first = job.settings, max(step - 1, RunFolder(folder).read("result.json").get("step", 0))
    ranges = [*([each[0], each[-1]] for each in settings.resume.skip_steps or ()), [min(first, step), step]]
    skipped = json.dumps(ranges if ranges[1:] else ranges[0], separators=(",", ":"))
    more = [f"resume.fork={shown(folder / 'checkpoints/last.ckpt')}", f"resume.skip_steps={skipped}"]
    more += [f"run.dir={shown(folder)}-skip-{step}"] if settings.run.dir else []
    return shlex.join(more + ["resume.path=null"] * bool(settings.resume.path))
