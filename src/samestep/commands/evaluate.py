"""Scoring a checkpoint on its own data set or another, on any number of devices."""

from collections.abc import Callable

import torch
from matplotlib.figure import Figure
from pytorch_lightning import LightningDataModule, Trainer

from samestep import pulse
from samestep.build.data import build_datamodule, evaluation_sources, prepare, read_data, virtual_devices
from samestep.build.model import Description
from samestep.build.saved import of_the_model, restore
from samestep.build.trainer import build_trainer
from samestep.config.fields import parse
from samestep.config.job import Job, Result
from samestep.config.settings import EvalSettings
from samestep.data.module import Sources
from samestep.data.splits import Data
from samestep.elastic.ranks import Ranks, set_threads
from samestep.elastic.seeding import reseed
from samestep.errors import UserError
from samestep.files import write_json
from samestep.hooks import overrides, wrapped
from samestep.remote.urls import shown
from samestep.reporting import console, report
from samestep.resume import store
from samestep.resume.attributes import Saved, restore_model
from samestep.resume.migrations import without_added_arguments
from samestep.resume.prologue import Prologue
from samestep.runs.contents import has_other_splits, require_same_inputs, shared_origin, trained_on
from samestep.runs.folder import path_for
from samestep.runs.identity import short_digest
from samestep.runs.outputs import Output
from samestep.task import Task
from samestep.turns.record import warn_of_idle


def evaluate(job: Job) -> Result:
    """Score the checkpoint's model on one split, and write the result to a folder of its own."""
    asked = parse(EvalSettings, job.cfg)
    split, own_data = asked.split, not job.settings.dataset
    job, model, saved, state = restore(job)
    require_same_inputs(job, saved)
    set_threads(named=state.devices.fixed or job.sets("virtual_devices"))
    devices = virtual_devices(job, state.devices)
    data, ranks = read_data(job), Ranks.world()
    if getattr(data, split) is None:
        other = "val" if split == "test" else "test"
        raise UserError(f"split={split}, but {job.chosen('dataset')} has no such split. Try split={other}.")
    model.check(data)
    if overlap := ranks.on_rank_zero(lambda: _overlap(data, split, saved, own_data)):
        if not asked.allow_overlap:
            raise UserError(
                f"{overlap} The scores would be too good. Restore the data, or name data that the run has not seen. "
                "To score it all the same, add allow_overlap=true."
            )
        data.notes["warning"] = overlap

    weights, settings = store.weights_sha256(model.state_dict()), job.settings
    scored = [weights, data.fingerprint, settings.trainer.limit_test_batches, settings.trainer.precision]
    scored += [settings.virtual_devices] if settings.virtual_devices else []
    scored += [f"{lanes} lanes"] if (lanes := settings.loader.lanes_per_device) > 1 else []
    digest = short_digest(
        [
            scored,
            without_added_arguments(job.shareable_cfg["dataset"]),
            job.shareable_cfg["model"],
            settings.seed,
            split,
        ]
    )
    folder = path_for(job, f"eval-{digest}")
    output = Output(folder / "result.json", "run.dir")
    ranks.on_rank_zero(lambda: output.require_free("report.html"))

    sources, prologue = Sources(test=evaluation_sources(job, "test", getattr(data, split))), Prologue()
    prepare(sources)
    warn_of_idle(
        devices.count,
        ranks,
        f"With virtual_devices={ranks.world_size} all work, and the scores may round otherwise.",
    )
    datamodule = build_datamodule(job, sources, prologue, devices)
    trainer = build_trainer(job, [prologue], sharded=model.sharded, virtual=devices)
    scores = scores_of_test(trainer, model, datamodule, of_the_model(state))
    pulse.rest()
    pictures = for_the_report(job, model, lambda: pictures_of_test(model, sources))

    def finish() -> Result:
        metrics = {split + key.removeprefix("test"): value for key, value in scores.items()}
        result: Result = {"status": "finished", "checkpoint": str(job.cfg["checkpoint"]), "metrics": metrics}
        result |= {"world_size": ranks.world_size, "weights_sha256": weights}
        result |= {"notes": store.plain(data.notes), "folder": shown(folder)}
        with output.replaced() as new:
            if settings.run.report:
                report.write(new, job, result, pictures)
            write_json(new / "result.json", result)
        console.show(result)
        return result

    return ranks.on_rank_zero(finish)


def _overlap(data: Data, split: str, saved: Description, is_its_own: bool) -> str:
    if names := trained_on(data, split, saved):
        return f"{names[0]} holds samples that the checkpoint was trained on."
    if origin := shared_origin(data, split, saved):
        return f"The checkpoint was trained on another set that is drawn from {origin}, as this one is."
    if is_its_own and has_other_splits(data, saved):
        return f"The data has changed since training: {split} may hold training samples."
    return ""


def scores_of_test(
    trainer: Trainer, model: Task, datamodule: LightningDataModule, attributes: Saved
) -> dict[str, float]:
    """The task's scores and all that it logs. Its `setup` may make attributes anew, so those are then put back."""

    def on_test_start(hook: Callable[[], None]) -> None:
        restore_model(model, attributes)
        hook()

    with wrapped(model, "on_test_start", on_test_start):
        by_loader = trainer.test(model, datamodule=datamodule, verbose=False)
    logged = {
        f"test/{name.removeprefix('test/')}": value for each in by_loader for name, value in each.items()
    }
    return logged | {name: value for name, value in model.scores.items() if name.startswith("test/")}


def pictures_of_test(model: Task, sources: Sources) -> dict[str, Figure | str]:
    """The task's pictures of each test set that it has just scored."""
    figures: dict[str, Figure | str] = {}
    for source in sources.test:
        if source.name in model.outputs:
            suffix = "" if source.name == "test" else f" ({source.name.removeprefix('test/')})"
            for title, figure in model.pictures(model.outputs[source.name], source.dataset).items():
                figures[title + suffix] = figure
    return figures


@torch.no_grad()
def for_the_report(
    job: Job, model: Task, draw: Callable[[], dict[str, Figure | str]]
) -> dict[str, Figure | str]:
    """Rank zero gets the pictures, and the task's texts. Call it on all ranks, which a sharded model needs."""
    if not job.settings.run.report:
        return {}
    model.eval()
    ranks = Ranks.world()
    if not model.sharded:
        return ranks.on_all(lambda: {**draw(), **model.texts()} if ranks.rank == 0 else {})
    if overrides(model, Task, "pictures"):
        model.outputs = ranks.broadcast(model.outputs)
    reseed(job.settings.seed, "report")
    return model.sharded.run(lambda: {**draw(), **model.texts()})
