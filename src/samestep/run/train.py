"""Central training, from the checks that need the data to the test of the best checkpoint."""

import logging
from pathlib import Path
from typing import Any

import pytorch_lightning as pl
from matplotlib.figure import Figure
from pytorch_lightning.callbacks import EarlyStopping

from samestep.data.module import DataModule
from samestep.data.splits import Data
from samestep.errors import UserError
from samestep.resume import store
from samestep.resume.bad_samples import BadSamples
from samestep.resume.best import Best
from samestep.resume.callback import Cadence, ExactResume
from samestep.resume.journal import Journal
from samestep.resume.store import FORMAT, KEY, Checkpoint
from samestep.run import build, checks, evaluate, preflight, sources
from samestep.run.create import create
from samestep.run.identity import Identity
from samestep.run.job import Config, Job, Result
from samestep.run.progress import Progress
from samestep.run.session import Session, session, weights_sha256
from samestep.task import Task

log = logging.getLogger(__name__)


def run(job: Job) -> Result:
    cfg = job.cfg
    data = sources.read(cfg)
    if data.train is None:
        raise UserError(f"{job.chosen('dataset')} has no samples to train on. Check the dataset.* settings.")
    model = build.model(job, data.facts)
    datamodule = sources.datamodule(cfg, data.train, _selection_split(job, data), data.test)
    assert datamodule.train
    learns = any(parameter.requires_grad for parameter in model.parameters())
    if learns:
        preflight.check(cfg, model, datamodule)
    sizes = [len(source.dataset) for source in datamodule.sources]
    identity = Identity.of(cfg, data.fingerprint, sizes, data.revision, sources.batch_factor(cfg))

    with session(job, identity) as run:
        if run.folder.finished:
            return run.earlier_result()
        start = store.load(run.folder.start) if run.folder.start and learns else None
        if start:
            at = start[KEY]["position"]
            log.info(
                "Resuming from %s at step %d (epoch %d, batch %d).",
                run.folder.start,
                at["step"],
                at["epoch"],
                at["batch"],
            )
        else:
            log.info("Starting %s.", run.folder.path)
            run.ranks.node_leaders_first(lambda: _initialize(cfg, model, data))
        sources.prepare(datamodule)
        run.begin()
        resume = _resume_callback(run, data, start)
        del start  # the callback lets go of it once it is restored
        trainer = _trainer(run, resume)
        if learns:
            trainer.fit(model, datamodule=datamodule)
        else:
            run.ranks.on_leader(lambda: _save_untrained(run, model, data))
        final = weights_sha256(model.state_dict())

        outcome = _load_best(run, resume, model)
        if datamodule.sets["test"] and trainer.limit_test_batches:
            trainer.test(model, datamodule=datamodule, verbose=False)
            outcome["metrics"] |= model.scores
        outcome |= {"weights_sha256": final, "notes": store.plain(data.notes)}
        return run.ranks.on_leader(lambda: run.finish(outcome, _pictures(cfg, model, datamodule)))


def _selection_split(job: Job, data: Data) -> Any:
    """The split that is scored during training, to choose the best checkpoint."""
    split = job.cfg["best"]["split"]
    if split and getattr(data, split) is None:
        raise UserError(
            f"best.split={split}, but {job.chosen('dataset')} has no {split} split. Use best.split=null to report "
            "the last epoch"
            + (", or best.split=test to choose on the test split." if split == "val" else ".")
        )
    if split == "test":
        log.warning("best.split=test: val/* are test scores, and choosing on them flatters the result.")
    return getattr(data, split) if split else None


def _initialize(cfg: Config, model: Task, data: Data) -> None:
    if cfg["init_from"]:
        path = Path(cfg["init_from"]).expanduser()
        build.load_weights(model, path, store.read(path))
    else:
        model.initialize(data)


def _resume_callback(run: Session, data: Data, start: Checkpoint | None) -> ExactResume:
    cfg, folder = run.job.cfg, run.folder
    policy = cfg["resume"]
    if (
        start
        and start[KEY]["best"]["step"] is not None
        and not run.ranks.on_leader(folder.checkpoints.has_best)
    ):
        start[KEY]["best"] = None

    def on_save(state: dict[str, Any]) -> None:
        folder.update_result(
            step=state["position"]["step"],
            epoch=state["position"]["epoch"],
            total_steps=resume.trainer.estimated_stepping_batches,
            best=state["best"] | {"split": cfg["best"]["split"]}
            if state["best"]["step"] is not None
            else None,
            samples_per_second=state["samples"] / state["seconds"] if state["seconds"] else None,
            replaced=state["replaced"],
        )

    journal = Journal(folder.path, cfg["run"]["trace"], run.loggers, cfg["trainer"]["log_every_n_steps"])
    resume = ExactResume(
        folder.checkpoints,
        Cadence(
            policy["policy"] != "epoch",
            policy["every_n_steps"],
            policy["every_n_seconds"],
            checks.seconds(cfg["trainer"]["max_time"]),
        ),
        start,
        best=Best(f"val/{cfg['best']['metric']}", cfg["best"]["mode"]),
        bad_samples=BadSamples(cfg["loader"]["max_bad_share"]),
        journal=journal if run.ranks.leads else None,
        about=run.about(data),
        on_save=on_save,
    )
    return resume


def _trainer(run: Session, resume: ExactResume) -> pl.Trainer:
    cfg, best = run.job.cfg, run.job.cfg["best"]
    callbacks = [
        create(f"callbacks.{name}", node) for name, node in (cfg.get("callbacks") or {}).items() if node
    ]
    if best["patience"]:
        monitor = f"val/{best['metric']}"
        callbacks.append(
            EarlyStopping(
                monitor,
                patience=best["patience"],
                mode=best["mode"],
                strict=False,
                check_on_train_epoch_end=False,
            )
        )
    if run.ranks.leads and cfg["trainer"]["enable_progress_bar"]:
        callbacks.append(Progress(resume))
    # Every rank has a logger, as callbacks may ask for one. An unopened journal writes nothing.
    loggers = [*run.loggers, resume.journal or Journal(run.folder.path)]
    return build.trainer(cfg, run.folder.path, resume.around(callbacks), loggers)


def _save_untrained(run: Session, model: Task, data: Data) -> None:
    state = {"format": FORMAT, "resumable": False, "run": run.about(data)}
    checkpoint = {"state_dict": model.state_dict(), "epoch": 0, "global_step": 0, KEY: state}
    store.write(run.folder.checkpoints.last, checkpoint | {"pytorch-lightning_version": pl.__version__})
    journal = Journal(run.folder.path, run.job.cfg["run"]["trace"])
    journal.open()
    journal.close()


def _load_best(run: Session, resume: ExactResume, model: Task) -> Result:
    """Put the best weights in the model, and return what is known of them."""
    checkpoints = run.folder.checkpoints
    if resume.best is None or resume.best.step is None:
        run.ranks.on_leader(
            lambda: store.write(checkpoints.best, store.load(checkpoints.newest() or checkpoints.last))
        )
        return {"best": None, "metrics": {}}
    run.ranks.on_leader(lambda: store.verify(checkpoints.best))
    checkpoint = store.load(checkpoints.best)
    model.load_state_dict(checkpoint["state_dict"])
    state = checkpoint[KEY]
    latest = state["logged"][0]["latest"]
    metrics = {name: float(value) for name, value in latest.items() if name.startswith("val/")}
    return {"best": state["best"] | {"split": run.job.cfg["best"]["split"]}, "metrics": metrics}


def _pictures(cfg: Config, model: Task, datamodule: DataModule) -> dict[str, Figure]:
    if not cfg["run"]["report"]:
        return {}
    assert datamodule.train
    pictures = evaluate.pictures(model, datamodule)
    if type(model).batch_pictures is not Task.batch_pictures:
        pictures = model.batch_pictures(preflight.first_batch(datamodule.train, cfg["seed"])) | pictures
    return pictures
