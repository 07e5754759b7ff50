"""Scoring a checkpoint on its own data set or another, on any number of devices."""

import logging
import re
from dataclasses import replace
from typing import Any

from pytorch_lightning import Callback, LightningDataModule, LightningModule, Trainer

from samestep.commands.pictures import for_the_report, pictures_of
from samestep.commands.write_samples import writing_samples
from samestep.config.build import plain
from samestep.config.build.data import (
    build_datamodule,
    evaluation_sources,
    prepare,
    read_data,
    virtual_devices,
)
from samestep.config.build.model import Description
from samestep.config.build.pretrained import pretrained
from samestep.config.build.saved import of_the_model, restore
from samestep.config.build.trainer import build_trainer
from samestep.config.fields import parse
from samestep.config.job import Job, Result
from samestep.config.settings import EvalSettings
from samestep.data.module import OfDataModule, Sources
from samestep.data.splits import Data
from samestep.errors import UserError
from samestep.reporting import console
from samestep.resume import store, structure
from samestep.resume.migrations import without_added_arguments
from samestep.runs import report, scoring
from samestep.runs.contents import (
    has_other_splits,
    of_data_and_inputs,
    require_same_inputs,
    shared_origin,
    trained_on,
)
from samestep.runs.folder import path_for
from samestep.runs.identity import Contents
from samestep.runs.outputs import Output
from samestep.state.attributes import Saved, restore_model
from samestep.strategy.record import warn_of_idle
from samestep.system import heartbeat
from samestep.system.checksums import short_digest
from samestep.system.devices.ranks import Ranks, set_threads
from samestep.system.devices.seeding import reseed
from samestep.system.files import write_json
from samestep.system.lightnings import has_hook, suit
from samestep.system.nodes import flattened
from samestep.system.urls import shown
from samestep.task import Task
from samestep.trainer.trainer import Options

log = logging.getLogger(__name__)


def evaluate(job: Job) -> Result:
    """Score the checkpoint's model on one split, and write the result to a folder of its own.

    A finished run gets a note of the scores too. With `output`, each sample's outputs take their place.
    """
    own_data = not job.settings.dataset
    job, model, saved, state = restore(job) if job.cfg["checkpoint"] else pretrained(job)
    if not job.cfg.get("dataset"):
        raise UserError("No dataset is chosen. Add dataset=NAME; --help lists the names.")
    asked = parse(EvalSettings, job.cfg)
    split = read_from = asked.split
    require_same_inputs(job, saved)
    set_threads(named=state.devices.fixed or job.sets("virtual_devices"))
    devices = virtual_devices(job, state.devices)
    data, ranks = read_data(job), Ranks.world()
    datamodule = data.datamodule if isinstance(data, OfDataModule) else None
    plain.check(job, model, datamodule)
    if data.test is None and _was_tested_on_its_fold(saved):
        read_from = "val"
    sources = Sources(test=evaluation_sources(job, "test", getattr(data, read_from)), datamodule=datamodule)
    # A task scores any split as its test. Any other code has its own hooks for validation.
    stage = "test" if isinstance(model, Task) and not datamodule else split
    if stage == "val":
        sources.val, sources.test = sources.test, []
    if not can_score(model, sources, stage):
        other = "val" if split == "test" else "test"
        raise UserError(
            f"split={split}, but {job.chosen('dataset')} has no such split, or the model no step for it. "
            f"Try split={other}."
        )
    if isinstance(model, Task):
        model.check(data)
    if overlap := ranks.on_rank_zero(lambda: _overlap(job, data, read_from, saved, own_data)):
        if not asked.allow_overlap:
            raise UserError(
                f"{overlap} The scores would be too good. Restore the data, or name data that the run has not seen. "
                "To score it all the same, add allow_overlap=true."
            )
        data.notes["warning"] = overlap

    weights = store.weights_sha256(model.state_dict())
    digest = _digest(job, weights, data, split)
    folder = path_for(job, f"eval-{digest}")
    output, path, plan = Output(folder / "result.json", "run.dir"), asked.checkpoint, None
    if not asked.output:
        ranks.on_rank_zero(lambda: output.require_free("report.html"))
        plan = ranks.on_rank_zero(lambda: scoring.planned(job, path, saved, data, digest)) if path else None
    if (
        path
        and plan
        and asked.rescore is False
        and (kept := ranks.on_rank_zero(lambda: scoring.earlier(path, plan)))
    ):
        log.info("Its scores are up to date. To score it again, add rescore=true.")
        return {"status": "up to date", "metrics": kept.metrics, "in_tables_as": [*kept.by_name]}

    prepare(sources)
    warn_of_idle(
        devices.count,
        ranks,
        f"With virtual_devices={ranks.world_size} all work, and the scores may round otherwise.",
    )
    trainer = build_trainer(job, model, Options(devices=devices, has_own_loaders=datamodule is None))
    suit(datamodule := build_datamodule(job, sources, devices), model)
    seed_for_setup(saved.config.get("seed", job.settings.seed), model, sources)  # or it would split anew
    if asked.output:
        with writing_samples(trainer, model, asked.output):
            scores_of(trainer, model, datamodule, of_the_model(state), stage)
        return {"status": "finished", "metrics": {}}
    scores = scores_of(trainer, model, datamodule, of_the_model(state), stage)
    heartbeat.rest()
    pictures = for_the_report(job, model, lambda: pictures_of(model, sources.test))

    def finish() -> Result:
        metrics = {split + key.removeprefix(stage): value for key, value in scores.items()}
        source = str(job.cfg["checkpoint"] or f"{job.chosen('model')}, without a checkpoint")
        result: Result = {"status": "finished", "checkpoint": source, "metrics": metrics}
        result |= {"world_size": ranks.world_size, "weights_sha256": weights}
        result |= {"notes": store.plain(data.notes), "folder": shown(folder)}
        if path and plan:
            scoring.record(path, later := replace(plan, metrics=metrics, warning=overlap))
            result["in_tables_as"] = [*later.by_name]
        with output.replaced() as new:
            if job.settings.run.report:
                report.write(new, job, result, pictures)
            write_json(new / "result.json", result)
        console.show(result)
        if plan and not plan.is_its_own and asked.rescore is None:  # of several runs, the summary says so
            log.info(f"samestep-runs puts {plan.label} before these scores' names.")
        return result

    return ranks.on_rank_zero(finish)


def _digest(job: Job, weights: str, data: Data, split: str) -> str:
    settings = job.settings
    scored = [weights, data.fingerprint, settings.trainer.limit_test_batches, settings.trainer.precision]
    scored += [settings.virtual_devices] if settings.virtual_devices else []
    scored += [f"{lanes} lanes"] if (lanes := settings.loader.lanes_per_device) > 1 else []
    dataset = without_added_arguments(job.shareable_cfg["dataset"])
    return short_digest([scored, dataset, job.shareable_cfg["model"], settings.seed, split])


def _was_tested_on_its_fold(saved: Description) -> bool:
    """See `for_cross_validation`."""
    return bool(saved.config) and "fold" in saved.config["dataset"] and not saved.config["best"]["split"]


def _overlap(job: Job, data: Data, split: str, saved: Description, is_its_own: bool) -> str:
    if names := trained_on(data, split, saved):
        return f"{names[0]} holds samples that the checkpoint was trained on."
    if origin := shared_origin(data, split, saved):
        return f"The checkpoint was trained on another set that is drawn from {origin}, as this one is."
    if (is_its_own and has_other_splits(data, saved)) or _has_other_datamodule(job, data, saved):
        return f"The data has changed since training: {split} may hold training samples."
    return ""


def _has_other_datamodule(job: Job, data: Data, saved: Description) -> bool:
    """Its splits do not show. So an edited file counts, and any other argument but those of its loaders."""
    if not (isinstance(data, OfDataModule) and saved.config) or job.sets("dataset"):
        return False
    contents, stored = of_data_and_inputs(job, data), dict(flattened(saved.config["dataset"], "dataset"))
    of_files = {name.partition(" ")[0] for name in contents.data}
    others = [
        key for key, value in flattened(job.shareable_cfg["dataset"], "dataset") if value != stored.get(key)
    ]
    others = [key for key in others if key not in of_files and not re.search("batch|workers|pin_memory", key)]
    edited = contents.changes(Contents.of(saved.about), "data")
    return bool(others) or not all(map(job.sets, edited))


def can_score(model: LightningModule, sources: Sources, stage: str) -> bool:
    """`stage` is "val" or "test"."""
    has_data = getattr(sources, stage) or has_hook(sources.datamodule, f"{stage}_dataloader")
    has_step = isinstance(model, Task) or has_hook(
        model, "test_step" if stage == "test" else "validation_step"
    )
    return bool(has_data) and has_step


def seed_for_setup(seed: int, model: LightningModule, sources: Sources) -> None:
    """Before each stage alike, so that a `random_split` in a `setup` gives the fit and the test the same parts."""
    if sources.datamodule or not isinstance(model, Task):
        reseed(seed, "setup")


class _PutsBack(Callback):
    """A model's `setup` may make its attributes or its layers anew."""

    only_observes = True

    def __init__(self, model: LightningModule, attributes: Saved) -> None:
        self.attributes, self.weights = attributes, {} if isinstance(model, Task) else model.state_dict()

    def on_test_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        structure.load_what_fits(pl_module, self.weights)
        restore_model(pl_module, self.attributes)

    on_validation_start = on_test_start


def scores_of(
    trainer: Any,
    model: LightningModule,
    datamodule: LightningDataModule,
    attributes: Saved,
    stage: str = "test",
) -> dict[str, float]:
    """All that the model logs, and a task's scores."""
    trainer.callbacks.append(_PutsBack(model, attributes))
    by_loader = (trainer.test if stage == "test" else trainer.validate)(
        model, datamodule=datamodule, verbose=False
    )
    logged = {name.removeprefix(f"{stage}/"): value for each in by_loader for name, value in each.items()}
    scores = model.scores if isinstance(model, Task) else {}
    return {f"{stage}/{name}": value for name, value in logged.items()} | {
        name: value for name, value in scores.items() if name.startswith(f"{stage}/")
    }
