"""Score a checkpoint on its own data set or another, on any number of devices."""

import logging

import torch
from matplotlib.figure import Figure

from samestep.data.module import DataModule
from samestep.data.ranks import Ranks
from samestep.errors import UserError
from samestep.files import write_json
from samestep.resume import store
from samestep.run import build, console, report, saved, sources
from samestep.run.folder import place_of
from samestep.run.identity import short_digest
from samestep.run.job import Job, Result
from samestep.run.session import weights_sha256
from samestep.task import Task

log = logging.getLogger(__name__)


def run(job: Job) -> Result:
    model, cfg, ranks = saved.restore(job), job.cfg, Ranks.world()
    data, split = sources.read(cfg), cfg["split"]
    if getattr(data, split) is None:
        raise UserError(
            f"split={split}, but {job.chosen('dataset')} has no such split. Choose the other one."
        )
    model.check(data)
    if job.trained_on and data.fingerprint not in (None, job.trained_on):
        data.notes["warning"] = (
            f"The data has changed since training, so its {split} split may hold training samples."
        )
        log.warning(data.notes["warning"])
    weights = weights_sha256(model.state_dict())
    scored = [weights, data.fingerprint, cfg["trainer"]["limit_test_batches"], cfg["trainer"]["precision"]]
    folder = place_of(job, f"eval-{short_digest([scored, cfg['dataset'], cfg['model'], cfg['seed'], split])}")
    if (folder / "run.json").exists():
        raise UserError(
            f"run.dir={folder} holds a training run, whose result would be overwritten. Name another."
        )
    datamodule = sources.datamodule(cfg, test=getattr(data, split))
    sources.prepare(datamodule)
    build.trainer(cfg).test(model, datamodule=datamodule, verbose=False)

    def finish() -> Result:
        result = {"status": "finished", "checkpoint": str(cfg["checkpoint"]), "world_size": ranks.count}
        result |= {
            "metrics": {split + key.removeprefix("test"): value for key, value in model.scores.items()}
        }
        result |= {"weights_sha256": weights, "notes": store.plain(data.notes), "folder": str(folder)}
        folder.mkdir(parents=True, exist_ok=True)
        if cfg["run"]["report"]:
            report.write(folder, job, result, pictures(model, datamodule))
        write_json(folder / "result.json", result)
        console.show(result)
        return result

    return ranks.on_leader(finish)


@torch.no_grad()
def pictures(model: Task, datamodule: DataModule) -> dict[str, Figure]:
    """The task's pictures of each test set that it has just scored."""
    model.eval()
    figures: dict[str, Figure] = {}
    for source in datamodule.sets["test"]:
        if source.name in model.outputs:
            suffix = "" if source.name == "test" else f" ({source.name.removeprefix('test/')})"
            figures |= {
                title + suffix: figure
                for title, figure in model.pictures(model.outputs[source.name], source.dataset).items()
            }
    return figures
