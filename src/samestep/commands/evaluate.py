"""Scoring a checkpoint on its own data set or another, on any number of devices."""

import logging
from collections.abc import Callable

import torch
from matplotlib.figure import Figure

from samestep import pulse
from samestep.build.data import build_datamodule, evaluation_sources, prepare, read_data, virtual_devices
from samestep.build.saved import restore
from samestep.build.trainer import build_trainer
from samestep.commands.outputs import require_free_for_evaluation
from samestep.config.fields import parse
from samestep.config.job import Job, Result
from samestep.config.settings import EvalSettings
from samestep.data.module import Sources
from samestep.elastic.ranks import Ranks, set_threads
from samestep.elastic.seeding import reseed
from samestep.errors import UserError
from samestep.files import write_json
from samestep.hooks import overrides
from samestep.remote.bucket import put_files
from samestep.remote.urls import shown
from samestep.reporting import console, report
from samestep.resume import store
from samestep.resume.migrations import without_added_arguments
from samestep.resume.prologue import Prologue
from samestep.runs.folder import path_for
from samestep.runs.identity import short_digest
from samestep.task import Task
from samestep.turns.callback import OnVirtualDevices

log = logging.getLogger(__name__)


def evaluate(job: Job) -> Result:
    """Score the checkpoint's model on one split, and write the result to a folder of its own."""
    split, own_data = parse(EvalSettings, job.cfg).split, not job.settings.dataset
    job, model, saved, earlier = restore(job)
    set_threads(fixed=bool(job.settings.virtual_devices))  # the checkpoint may have named them
    data, ranks = read_data(job), Ranks.world()
    if getattr(data, split) is None:
        other = "val" if split == "test" else "test"
        raise UserError(f"split={split}, but {job.chosen('dataset')} has no such split. Try split={other}.")
    model.check(data)
    if own_data and saved.settings and data.fingerprint not in (None, saved.settings["data"]):
        data.notes["warning"] = f"The data has changed since training: {split} may hold training samples."
        log.warning(data.notes["warning"])

    weights, settings = store.weights_sha256(model.state_dict()), job.settings
    scored = [weights, data.fingerprint, settings.trainer.limit_test_batches, settings.trainer.precision]
    scored += [settings.virtual_devices] if settings.virtual_devices else []
    scored += [f"{lanes} lanes"] if (lanes := settings.loader.lanes_per_device) > 1 else []
    digest = short_digest(
        [scored, without_added_arguments(settings.dataset), settings.model, settings.seed, split]
    )
    folder = path_for(job, f"eval-{digest}")
    if folder == settings.run.dir:
        ranks.on_rank_zero(lambda: require_free_for_evaluation(folder))

    sources, prologue = Sources(test=evaluation_sources(job, "test", getattr(data, split))), Prologue()
    prepare(sources)
    # A stream is read in the run's lanes, since packing cuts it in another way for each number of them.
    has_lanes = any(source.is_stream for source in sources.test)
    devices = virtual_devices(job, earlier, has_lanes=True) if has_lanes else None
    datamodule = build_datamodule(job, sources, prologue, devices)
    trainer = build_trainer(job, [prologue, OnVirtualDevices()], sharded=model.sharded)
    trainer.test(model, datamodule=datamodule, verbose=False)
    pulse.rest()
    pictures = for_the_report(job, model, lambda: pictures_of_test(model, sources))

    def finish() -> Result:
        metrics = {split + key.removeprefix("test"): value for key, value in model.scores.items()}
        result: Result = {"status": "finished", "checkpoint": str(job.cfg["checkpoint"]), "metrics": metrics}
        result |= {"world_size": ranks.world_size, "weights_sha256": weights}
        result |= {"notes": store.plain(data.notes), "folder": shown(folder)}
        folder.mkdir(parents=True, exist_ok=True)
        if settings.run.report:
            report.write(folder, job, result, pictures)
        write_json(folder / "result.json", result)
        put_files(folder, "report.html", "result.json")
        console.show(result)
        return result

    return ranks.on_rank_zero(finish)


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
