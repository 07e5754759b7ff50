"""Training, from reading the data to testing the best checkpoint. Every rank takes these steps."""

import logging
import shlex
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import asdict
from functools import partial
from importlib import import_module
from typing import Any

import pytorch_lightning as pl

from samestep.commands.advice import advising_a_replay
from samestep.commands.evaluate import can_score, scores_of, seed_for_setup
from samestep.commands.pictures import ValidationPictures, for_the_report, pictures_of
from samestep.commands.pruning import Pruning
from samestep.config.build import meta, preflight, sharding
from samestep.config.build.data import (
    batch_factor,
    build_datamodule,
    build_sources,
    for_cross_validation,
    prepare,
    read_data,
    reloading,
    virtual_devices,
)
from samestep.config.build.model import Description, build_model, learns, load_weights
from samestep.config.build.optimizer import ScheduleWatch
from samestep.config.build.saved import of_the_model
from samestep.config.build.trainer import build_callbacks, build_trainer
from samestep.config.job import Job, Result
from samestep.data.module import Sources
from samestep.errors import UserError
from samestep.reporting.history import History
from samestep.reporting.progress import Progress, total_steps
from samestep.resume import store
from samestep.resume.best import Best, ValidationNames
from samestep.resume.loading import read_model
from samestep.resume.state import Checkpoint, TrainingState
from samestep.runs import earlier
from samestep.runs.claim import NoSuchRun
from samestep.runs.contents import of_data_and_inputs
from samestep.runs.forks.fork import Fork
from samestep.runs.identity import Identity
from samestep.runs.per_device import earlier_batch_factor
from samestep.runs.report import Pictures
from samestep.runs.run import Run, claim_run
from samestep.state.attributes import Saved, restore_model
from samestep.strategy.record import warn_of_idle
from samestep.system import heartbeat
from samestep.system.devices.ranks import Ranks
from samestep.system.devices.seeding import reseed
from samestep.system.devices.virtual import VirtualDevices
from samestep.system.hooks import overrides
from samestep.system.lightnings import package_of, suit
from samestep.system.urls import shown
from samestep.task import Task
from samestep.trainer.checkpointer import Checkpointer
from samestep.trainer.trainer import Options

log = logging.getLogger(__name__)


def train(job: Job) -> Result:
    """What `samestep-train` does. A clone's own copy of these steps is in src/train.py."""
    training = Training(job)
    training.read_data()
    training.build_model()
    with training.claim_folder() as run:
        if run.folder.finished:
            return run.earlier_result()
        training.fit()
        return training.test()


def as_stored_or_new(steps: Callable[[Job], Result], job: Job) -> Result:
    """Take the `steps` of training, under the defaults with which the run has begun."""
    if job.settings.federation:
        from samestep.federated.study import train_federated as steps
    for guess in earlier.as_stored(job):
        with suppress(NoSuchRun):
            return steps(guess)
    # Your own train.yaml may lack the key, and a stored config without it counts as an earlier one.
    return steps(job.changed(defaults_version=job.settings.defaults_version))


class Training:
    """The five steps of a run. Call them in their order. Each leaves its result in an attribute."""

    def __init__(self, job: Job) -> None:
        self.job = job

    def read_data(self) -> None:
        self._as_read = read_data(self.job)
        self.job, self.data = for_cross_validation(self.job, self._as_read)

    def build_model(self) -> None:
        job = self.job
        self.model, self._description = build_model(job, self.data.facts)
        self.sources = build_sources(job, self.data)
        preflight.check(job, self.model, self.sources)
        draws = isinstance(self.model, Task) and any(
            overrides(self.model, Task, each) for each in ("pictures", "texts")
        )
        if job.settings.run.validation_pictures and not draws:
            raise UserError(
                f"run.validation_pictures=true, but {type(self.model).__name__} is no Task with a pictures() or "
                "texts() method. Write one, or leave the setting out."
            )
        self._pruning = Pruning(job) if job.settings.best.pruner and job.sweep_folder else None

    @contextmanager
    def claim_folder(self) -> Iterator[Run]:
        job, data = self.job, self.data
        identify = partial(
            Identity.of,
            job.cfg,
            data.fingerprint,
            [source.size for source in self.sources.all()],
            data.revision,
            reads_weights=Ranks.world().rank == 0,
            contents=Ranks.world().on_rank_zero(lambda: of_data_and_inputs(job, self._as_read)),
        )
        if factor := earlier_batch_factor(job, identify):
            self.sources = build_sources(job, data, factor)
        self._reload, identity = reloading(job, data, factor), identify(factor or batch_factor(job))
        self._fork = Fork(job, identity, self.model, self._description.facts, self.sources)
        with claim_run(job, identity, self._fork.check) as self.run:
            yield self.run

    def fit(self) -> None:
        job, run = self.job, self.run
        checkpointer = self._start_or_continue()
        prepare(self.sources)
        run.begin()  # from here on, a stop signal waits for a checkpoint

        model, devices = self.model, self._virtual_devices(checkpointer.start)
        options = Options(devices=devices, state=self._state, checkpointer=checkpointer)
        options.has_own_loaders = self.sources.datamodule is None
        callbacks, loggers = self._callbacks(checkpointer), [*run.trackers, checkpointer.history]
        self.trainer = build_trainer(job, model, options, callbacks, loggers, run.folder.path)
        self.datamodule = build_datamodule(job, self.sources, devices, self._reload)
        suit(self.datamodule, model)
        if not learns(model):
            return _save_untrained(checkpointer, self._state, model)
        seed_for_setup(job.settings.seed, model, self.sources)
        with advising_a_replay(job, run.folder.path, options.has_own_loaders):
            self.trainer.fit(model, datamodule=self.datamodule)

    def test(self) -> Result:
        """Test the best checkpoint, and write the result."""
        job, run, model = self.job, self.run, self.model
        final_weights = store.weights_sha256(model.state_dict())
        outcome, attributes = _load_best(run, self._state.best, model)
        is_unvalidated = self._state.best and not outcome["best"] and self.trainer.limit_val_batches
        if is_unvalidated and can_score(
            model, self.sources, "val"
        ):  # it has ended before its first validation
            seed_for_setup(job.settings.seed, model, self.sources)
            outcome["metrics"] |= scores_of(self.trainer, model, self.datamodule, attributes, "val")
        if can_score(model, self.sources, "test") and self.trainer.limit_test_batches:
            seed_for_setup(job.settings.seed, model, self.sources)
            outcome["metrics"] |= scores_of(self.trainer, model, self.datamodule, attributes)
        heartbeat.rest()
        outcome |= {"weights_sha256": final_weights, "notes": store.plain(self.data.notes)}
        outcome |= self._pruning.state_dict() if self._pruning else {}
        pictures = for_the_report(job, model, partial(_pictures, job, model, self.sources))
        return run.ranks.on_rank_zero(lambda: run.finish(outcome, pictures))

    def _start_or_continue(self) -> Checkpointer:
        """Initialise a new run's model, or load the checkpoint that the Trainer will restore."""
        job, run, settings = self.job, self.run, self.job.settings
        start = run.store.load_start(run.folder.start) if run.folder.start and learns(self.model) else None
        is_parents = bool(
            start and "parent" in run.folder.about and Description.of(start).id != run.folder.id
        )
        if start and run.folder.start and (at := TrainingState.of(start).position):
            log.info(
                f"Resuming from {shown(run.folder.start)} at step {at.step} (epoch {at.epoch}, batch {at.batch})."
            )
            if is_parents:
                self._fork.apply(start, run.folder.about["parent"]["has_best"])
            if not Description.of(start).facts_in_kwargs:
                self.model, self._description = build_model(job, self.data.facts, facts_in_kwargs=False)
            sharding.shard(job, self.model)
        else:
            log.info("Starting %s.", shown(run.folder.path))
            self._initialize()

        self._state = TrainingState(run.described(self._description).as_dict())
        if settings.best.split or not self.sources.datamodule:  # which validates in any case
            self._state.best = Best(settings.best.monitor, settings.best.mode)
        if start:
            self._state.devices = TrainingState.of(start).devices
        folder = run.folder.path if run.ranks.rank == 0 else None
        history = History(folder, settings.run.trace, run.trackers, settings.trainer.log_every_n_steps)
        checkpointer = Checkpointer(run.store, history, start, partial(_record_progress, run))
        checkpointer.saves_at_once = checkpointer.is_fork = is_parents
        return checkpointer

    def _initialize(self) -> None:
        job, model, ranks = self.job, self.model, self.run.ranks
        if not (path := job.settings.init_from) and isinstance(model, Task):
            reseed(job.settings.seed, "initialize")
            with sharding.building(job), meta.keeping_ties(model):
                ranks.local_rank_zero_first(lambda: model.initialize(self.data))
        sharding.follow_rank_zero(job, model)
        sharding.shard(job, model)
        if path:
            weights = read_model(ranks, path, self.run.store.mesh)
            ranks.on_all(lambda: load_weights(model, path, weights))
            if isinstance(model, Task):
                ranks.on_all(lambda: model.adapt(self.data))
        ranks.on_all(lambda: meta.require_filled(model))

    def _virtual_devices(self, start: Checkpoint | None) -> VirtualDevices:
        """result.json has them from the first start on, and so also before there is a checkpoint."""
        job, run, record = self.job, self.run, self._state.devices
        if not start:
            first = run.ranks.on_rank_zero(lambda: run.folder.read("result.json"))
            record.count, record.threads = first.get("virtual_devices", 0), first.get("threads", 0)
            record.split = job.settings.trainer.use_distributed_sampler
        devices = virtual_devices(job, record, start["global_step"] if start else 0)
        run.ranks.on_rank_zero(
            lambda: run.folder.update_result(virtual_devices=record.count, threads=record.threads)
        )

        named = ("virtual_devices=", "run.dir=", "resume.fork=", "resume.path=")
        command = [each for each in job.command if not each.startswith(named)]
        command.append(f"virtual_devices={run.ranks.world_size}")
        ways = f"To start anew on all:\n  {shlex.join(command)}"
        train = self.sources.train
        if start and train and not (job.settings.loader.per_device or train.is_streamed):
            fork = shlex.join([*command, f"resume.fork={shown(run.store.last)}"])
            ways = f"To go on from here on all, which changes the mathematics:\n  {fork}\n{ways}"
        warn_of_idle(record.count, run.ranks, "" if job.sweep_folder else ways)
        return devices

    def _callbacks(self, checkpointer: Checkpointer) -> list[pl.Callback]:
        job, best, train, package = (
            self.job,
            self.job.settings.best,
            self.sources.train,
            package_of(self.model),
        )
        callbacks = [ValidationNames(best.monitor), *build_callbacks(job, package)]
        if job.settings.run.validation_pictures:
            callbacks.insert(0, ValidationPictures(self.run))
        if job.settings.scheduler and train and not train.is_streamed:
            callbacks.append(ScheduleWatch(job, len(train)))
        if best.patience:
            stopper = import_module(f"{package}.callbacks").EarlyStopping
            options = {"patience": best.patience, "mode": best.mode, "strict": False}
            callbacks.append(stopper(best.monitor, **options, check_on_train_epoch_end=False))
        if self._pruning:
            callbacks.append(self._pruning)
        if self.run.ranks.rank == 0 and job.settings.trainer.enable_progress_bar:
            first_step = checkpointer.start["global_step"] if checkpointer.start else 0
            callbacks.append(Progress(checkpointer.history, first_step, best.monitor))
        return callbacks


def _record_progress(run: Run, state: TrainingState, trainer: pl.Trainer) -> None:
    """Bring result.json up to the checkpoint that has just been saved."""
    assert state.position
    run.folder.update_result(
        step=state.position.step,
        epoch=state.position.epoch,
        total_steps=total_steps(trainer),
        best=_described(run, state.best),
        samples_per_second=state.samples / state.seconds if state.seconds else None,
        replaced=state.replaced,
        resumes=state.resumes,
        virtual_devices=state.devices.count,
        device_changes=state.devices.changes,
        **{"kept_best": state.kept_best} if state.kept_best else {},
    )


def _described(run: Run, best: Best | None) -> Result | None:
    """The entry `best` of result.json, or None if there has been no validation."""
    return asdict(best) | {"split": run.job.settings.best.split} if best and best.step is not None else None


def _save_untrained(checkpointer: Checkpointer, state: TrainingState, model: pl.LightningModule) -> None:
    """A task without parameters leaves the same files as any other."""
    entries = {"epoch": 0, "global_step": 0, "pytorch-lightning_version": pl.__version__}
    checkpointer.store.save(state.added_to({"state_dict": model.state_dict()} | entries))
    checkpointer.store.ranks.on_rank_zero(checkpointer.history.open)
    checkpointer.history.close()


def _load_best(run: Run, best: Best | None, model: pl.LightningModule) -> tuple[Result, Saved]:
    """Put the best checkpoint in the model. Returns its validation scores, and its attributes."""
    if not _described(run, best):  # there was no validation, so the last weights are the best
        last = run.store.load_start(run.store.newest() or run.store.last)
        state = TrainingState.of(last)
        state.weights, now = state.weights or last["state_dict"], model.state_dict()
        is_as_trained = store.weights_sha256(state.weights) == store.weights_sha256(now)
        if is_as_trained and last["state_dict"].keys() == now.keys():
            model.load_state_dict(last["state_dict"])  # which `on_save_checkpoint` may have chosen
        else:  # `on_train_end` may have put their average in the model
            last = state.added_to(last | {"state_dict": store.plain(now)})
        run.store.save_best(last)
        run.store.flush()
        return {"best": None, "metrics": {}}, {}
    checkpoint = run.store.load_best()
    try:
        model.load_state_dict(checkpoint["state_dict"])
    except RuntimeError as error:
        raise UserError(
            f"A hook has changed the model's layers since {run.store.best} was saved, so that cannot be tested. "
            f"With best.split=null, a run tests its last weights.\n{error}"
        ) from error
    state = TrainingState.of(checkpoint)
    logged = state.logged[0]["latest"]
    scores = {name: float(value) for name, value in logged.items() if name.startswith("val/")}
    restore_model(model, attributes := of_the_model(state))
    return {"best": _described(run, state.best), "metrics": scores}, attributes


def _pictures(job: Job, model: Any, sources: Sources) -> Pictures:
    pictures = pictures_of(model, sources.test)
    if sources.train and overrides(model, Task, "batch_pictures"):
        batch, _ = preflight.first_batch(sources.train, job.settings.seed)
        return {**model.batch_pictures(batch), **pictures}
    return pictures
