"""Rebuilding the batch of one step of a run, with its augmentation. `retrain.py` trains that step again."""

import json
import logging
import re
from typing import Any

import torch

from samestep.config.build.data import read_data
from samestep.config.build.past_steps import PastSteps
from samestep.config.build.saved import named_checkpoint, restore
from samestep.config.fields import parse
from samestep.config.job import Job, Result
from samestep.config.settings import ReplaySettings
from samestep.data.loader import Loader
from samestep.data.module import OfDataModule
from samestep.errors import UserError
from samestep.remote.storage import fetch
from samestep.reporting import salvage
from samestep.resume.loading import read_outline
from samestep.resume.state import TrainingState
from samestep.runs import report
from samestep.runs.contents import has_other_splits
from samestep.runs.folder import RunFolder
from samestep.runs.outputs import Output
from samestep.runs.past import output_folder, require_its_own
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
        raise UserError("One device does the work of all. Leave trainer.devices out.")
    if settings.train:
        from samestep.commands.retrain import retrain

        return retrain(job, settings)
    if settings.from_step is not None:
        raise UserError(
            f"from_step={settings.from_step} says where training starts. Add train=true, or leave it out."
        )
    job, model, saved, _ = restore(job, in_a_run="last", with_samplers=True)
    path = named_checkpoint(job)
    state, run = TrainingState.of(read_outline(path)), RunFolder(path.parent.parent)
    if not (state.position and saved.settings):
        raise UserError(
            f"{shown(path)} is not from a central run, so it does not say which batches it has had."
        )
    folder = output_folder(job, run, settings)
    output = Output(folder / "samples.json", "output")
    output.require_free("batches.pt")

    for name in ("run.json", "result.json", "trace.jsonl"):
        fetch(run.path / name)
    is_its_run, parent = saved.id == run.read("run.json").get("id"), run.read("run.json").get("parent")
    require_its_own(run, settings.step)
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
