"""Training, from reading the data to testing the best checkpoint. Every rank runs `train`."""

import logging
import shlex
from contextlib import ExitStack, suppress
from dataclasses import asdict
from functools import partial

import pytorch_lightning as pl
from matplotlib.figure import Figure
from pytorch_lightning.callbacks import EarlyStopping

from samestep import pulse
from samestep.build import preflight, sharding
from samestep.build.data import (
    batch_factor,
    build_datamodule,
    build_sources,
    for_cross_validation,
    prepare,
    read_data,
    reloading,
    virtual_devices,
)
from samestep.build.model import Description, build_model, learns, load_weights
from samestep.build.optimizer import ScheduleWatch, steps_its_schedulers
from samestep.build.saved import of_the_model
from samestep.build.trainer import build_callbacks, build_trainer
from samestep.commands.evaluate import for_the_report, pictures_of_test, scores_of_test
from samestep.commands.pruning import Pruning
from samestep.commands.replay import advising_a_replay
from samestep.config.job import Job, Result
from samestep.data.module import Sources
from samestep.data.splits import Data
from samestep.elastic.ranks import Ranks
from samestep.elastic.virtual import VirtualDevices
from samestep.errors import UserError
from samestep.forks.fork import Fork
from samestep.hooks import overrides
from samestep.remote.urls import shown
from samestep.reporting.history import History
from samestep.reporting.progress import Progress, total_steps
from samestep.resume import store
from samestep.resume.attributes import Saved, restore_model
from samestep.resume.best import Best, ValidationNames
from samestep.resume.callback import ExactResume, Policy
from samestep.resume.internals import checkpoints, loops
from samestep.resume.loading import read_model
from samestep.resume.state import TrainingState
from samestep.runs import earlier
from samestep.runs.claim import NoSuchRun
from samestep.runs.contents import of_data_and_inputs
from samestep.runs.identity import Identity
from samestep.runs.per_device import earlier_batch_factor
from samestep.runs.run import Run, claim_run
from samestep.task import Task
from samestep.turns.record import warn_of_idle

log = logging.getLogger(__name__)


def train(job: Job) -> Result:
    """Train the configured model, or continue where the same command was stopped, and test it."""
    for guess in earlier.as_stored(job):
        with suppress(NoSuchRun):
            return _train(guess)
    return _train(job)


def _train(job: Job) -> Result:
    if job.settings.federation:
        from samestep.federated.study import train_federated

        return train_federated(job)

    # Read the data and build the model. A mistake shows here, before anything is written.
    as_read = read_data(job)
    job, data = for_cross_validation(job, as_read)
    model, description = build_model(job, data.facts)
    sources = build_sources(job, data)
    preflight.check(job, model, sources)
    pruning = Pruning(job) if job.settings.best.pruner and job.sweep_folder else None

    # Claim the run's folder, which the settings and the data decide.
    sizes = [source.size for source in sources.all()]
    contents = Ranks.world().on_rank_zero(lambda: of_data_and_inputs(job, as_read))
    identify = partial(
        Identity.of,
        job.cfg,
        data.fingerprint,
        sizes,
        data.revision,
        reads_weights=Ranks.world().rank == 0,
        contents=contents,
    )
    if factor := earlier_batch_factor(job, identify):
        sources = build_sources(job, data, factor)
    identity = identify(factor or batch_factor(job))
    fork = Fork(job, identity, model, description.facts, sources)
    with claim_run(job, identity, fork.check) as run:
        if run.folder.finished:
            return run.earlier_result()
        model, resume = _start_or_continue(run, data, model, description, fork)
        prepare(sources)
        run.begin()  # from here on, a stop signal waits for a checkpoint

        # Fit. `resume` saves the checkpoints, and raises `Stopped` after a signal.
        devices = _virtual_devices(run, resume, sources)
        trainer = _trainer(run, resume, sources, model, pruning, devices)
        datamodule = build_datamodule(job, sources, resume, devices, reloading(job, data, factor))
        if learns(model):
            with advising_a_replay(job, run.folder.path):
                _fit(trainer, model, datamodule)
        else:
            _save_untrained(resume, model)
        final_weights = store.weights_sha256(model.state_dict())

        # Test the best checkpoint, and write the result.
        outcome, attributes = _load_best(run, resume.state.best, model)
        if sources.test and trainer.limit_test_batches:
            outcome["metrics"] |= scores_of_test(trainer, model, datamodule, attributes)
        pulse.rest()
        outcome |= {"weights_sha256": final_weights, "notes": store.plain(data.notes)}
        outcome |= pruning.state_dict() if pruning else {}
        pictures = for_the_report(job, model, partial(_pictures, job, model, sources))
        return run.ranks.on_rank_zero(lambda: run.finish(outcome, pictures))


def _start_or_continue(
    run: Run, data: Data, model: Task, description: Description, fork: Fork
) -> tuple[Task, ExactResume]:
    """Initialise a new run's model, or load the checkpoint that the callback will restore when the fit starts."""
    settings = run.job.settings
    start = run.store.load_start(run.folder.start) if run.folder.start and learns(model) else None
    is_parents = bool(start and "parent" in run.folder.about and Description.of(start).id != run.folder.id)
    if start and run.folder.start and (at := TrainingState.of(start).position):
        log.info(
            f"Resuming from {shown(run.folder.start)} at step {at.step} (epoch {at.epoch}, batch {at.batch})."
        )
        if is_parents:
            fork.apply(start, run.folder.about["parent"]["has_best"])
        if not Description.of(start).facts_in_kwargs:
            model, description = build_model(run.job, data.facts, facts_in_kwargs=False)
        sharding.shard(run.job, model)
    else:
        log.info("Starting %s.", shown(run.folder.path))
        if not (path := settings.init_from):
            with sharding.building(run.job):
                run.ranks.local_rank_zero_first(lambda: model.initialize(data))
        sharding.follow_rank_zero(run.job, model)
        sharding.shard(run.job, model)
        if path:
            weights = read_model(run.ranks, path, run.store.mesh)
            run.ranks.on_all(lambda: load_weights(model, path, weights))

    policy = Policy(
        mid_epoch=settings.resume.policy != "epoch",
        every_n_steps=settings.resume.every_n_steps,
        every_n_seconds=settings.resume.every_n_seconds,
        max_seconds=settings.trainer.max_time,
        max_bad_share=settings.loader.max_bad_share,
        stop_timeout=settings.resume.stop_timeout,
        background=settings.resume.background,
        keep_every_n_steps=settings.resume.keep_every_n_steps,
        keep_best=settings.best.keep,
    )
    description = run.described(description)
    state = TrainingState(description.as_dict(), best=Best(settings.best.monitor, settings.best.mode))
    if start:
        state.devices = TrainingState.of(start).devices
    folder = run.folder.path if run.ranks.rank == 0 else None
    history = History(folder, settings.run.trace, run.trackers, settings.trainer.log_every_n_steps)
    on_save = partial(_record_progress, run)
    resume = ExactResume(run.store, policy, state, history, start, on_save)
    resume.saves_at_once = is_parents
    return model, resume


def _virtual_devices(run: Run, resume: ExactResume, sources: Sources) -> VirtualDevices:
    """result.json has them from the first start on, and so also before there is a checkpoint."""
    job, record, folder = run.job, resume.state.devices, run.folder
    if not resume.start:
        first = run.ranks.on_rank_zero(lambda: folder.read("result.json"))
        record.count, record.threads = first.get("virtual_devices", 0), first.get("threads", 0)
        record.split = job.settings.trainer.use_distributed_sampler
    devices = virtual_devices(job, record, resume.start["global_step"] if resume.start else 0)
    run.ranks.on_rank_zero(lambda: folder.update_result(virtual_devices=record.count, threads=record.threads))

    named = ("virtual_devices=", "run.dir=", "resume.fork=", "resume.path=")
    command = [each for each in job.command if not each.startswith(named)]
    command.append(f"virtual_devices={run.ranks.world_size}")
    fork = [*command, f"resume.fork={shown(run.store.last)}"]
    can_fork = resume.start and not (
        job.settings.loader.per_device or (sources.train and sources.train.is_streamed)
    )
    ways = (
        [f"To go on from here on all, which changes the mathematics:\n  {shlex.join(fork)}\n"]
        if can_fork
        else []
    )
    ways.append(f"To start anew on all:\n  {shlex.join(command)}")
    warn_of_idle(record.count, run.ranks, "" if job.sweep_folder else "".join(ways))
    return devices


def _trainer(
    run: Run,
    resume: ExactResume,
    sources: Sources,
    model: Task,
    pruning: Pruning | None,
    devices: VirtualDevices,
) -> pl.Trainer:
    best = run.job.settings.best
    callbacks = [ValidationNames(), *build_callbacks(run.job)]
    if run.job.settings.scheduler and sources.train and not sources.train.is_streamed:
        callbacks.append(ScheduleWatch(run.job, len(sources.train)))
    if best.patience:
        stopper = partial(EarlyStopping, strict=False, check_on_train_epoch_end=False)
        callbacks.append(stopper(best.monitor, patience=best.patience, mode=best.mode))
    callbacks += [pruning] if pruning else []
    if run.ranks.rank == 0 and run.job.settings.trainer.enable_progress_bar:
        first_step = resume.start["global_step"] if resume.start else 0
        callbacks.append(Progress(resume.history, first_step, best.monitor))
    return build_trainer(
        run.job,
        resume.around(callbacks),
        [*run.trackers, resume.history],
        run.folder.path,
        sharded=model.sharded,
        virtual=devices,
    )


def _fit(trainer: pl.Trainer, model: Task, datamodule: pl.LightningDataModule) -> None:
    with ExitStack() as stack:
        stack.enter_context(checkpoints.without_own_resume(trainer))
        schedules_are_ours = not overrides(model, Task, "configure_optimizers")
        if not model.automatic_optimization and schedules_are_ours and not steps_its_schedulers(model):
            stack.enter_context(loops.stepping_schedulers(trainer))
        trainer.fit(model, datamodule=datamodule)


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
        virtual_devices=state.devices.count,
        device_changes=state.devices.changes,
        **{"kept_best": state.kept_best} if state.kept_best else {},
    )


def _described(run: Run, best: Best | None) -> Result | None:
    """The entry `best` of result.json, or None if there has been no validation."""
    return asdict(best) | {"split": run.job.settings.best.split} if best and best.step is not None else None


def _save_untrained(resume: ExactResume, model: Task) -> None:
    """A model without parameters leaves the same files as any other."""
    entries = {"epoch": 0, "global_step": 0, "pytorch-lightning_version": pl.__version__}
    resume.store.save(resume.state.added_to({"state_dict": model.state_dict()} | entries))
    resume.store.ranks.on_rank_zero(resume.history.open)
    resume.history.close()


def _load_best(run: Run, best: Best | None, model: Task) -> tuple[Result, Saved]:
    """Put the best checkpoint in the model. Returns its validation scores, and its attributes."""
    if not _described(run, best):  # there was no validation, so the last weights are the best
        last = run.store.load_start(run.store.newest() or run.store.last)
        state = TrainingState.of(last)
        # `on_train_end` may have put their average in the model.
        state.weights = state.weights or last["state_dict"]
        if store.weights_sha256(last["state_dict"]) != store.weights_sha256(model.state_dict()):
            last = state.added_to(last | {"state_dict": store.plain(model.state_dict())})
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


def _pictures(job: Job, model: Task, sources: Sources) -> dict[str, Figure | str]:
    pictures = pictures_of_test(model, sources)
    if sources.train and overrides(model, Task, "batch_pictures"):
        return {**model.batch_pictures(preflight.first_batch(sources.train, job.settings.seed)), **pictures}
    return pictures
