"""`replay.py train=true`: the run's `Training` up to one step, on one device and in a scratch folder."""

import logging
import tempfile
import warnings
from collections.abc import Callable
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any

import pytorch_lightning as pl
import torch

from samestep.commands.launch import rank
from samestep.commands.train import Training
from samestep.config.build.data import build_sources, reloading
from samestep.config.build.saved import as_trained, checkpoint_in, named_checkpoint
from samestep.config.job import Job, Result
from samestep.config.settings import ReplaySettings
from samestep.errors import Diverged, RunError, UserError
from samestep.reporting.console import why_inexact
from samestep.resume import machine
from samestep.resume.archives import Damaged
from samestep.resume.loading import load
from samestep.resume.state import KEY, Checkpoint, TrainingState
from samestep.resume.store import Store
from samestep.runs.contents import of_data_and_inputs
from samestep.runs.folder import RunFolder
from samestep.runs.forks.fork import Fork
from samestep.runs.identity import Identity, changed_settings, counted
from samestep.runs.outputs import Output
from samestep.runs.past import Past, output_folder
from samestep.runs.run import Run
from samestep.system import signals
from samestep.system.devices.ranks import Ranks
from samestep.system.hooks import replaced
from samestep.system.lightnings import around_hooks, is_a
from samestep.system.redirection import writing_to
from samestep.system.urls import shown
from samestep.trainer.checkpointer import Checkpointer
from samestep.verification.audit import Audit
from samestep.verification.compare import Trial
from samestep.verification.probe import Orders
from samestep.verification.report import NAME, Report
from samestep.verification.step import StepIsDone, StepProbe

log = logging.getLogger(__name__)

_HOOKS = sorted(
    {name for base in (pl.Callback, pl.LightningModule) for name in dir(base) if name.startswith("on_")}
)
_HOOKS.remove("on_gpu")  # a property


def retrain(job: Job, settings: ReplaySettings) -> Result:
    """Write the step's report, and raise `RunError` if the run is not reproduced."""
    step, from_step = settings.step, settings.from_step
    if from_step is not None and from_step > step:
        raise UserError(f"from_step={from_step} is after step={step}. Lower it, or leave it out.")
    run = RunFolder(checkpoint_in(named_checkpoint(job), "last").parent.parent)
    past, folder = Past(run, step), output_folder(job, run, settings)
    if folder.resolve().is_relative_to(run.path.resolve()):
        raise UserError(
            f"output={shown(folder)} lies within the run, which stays as it is. Name another folder."
        )
    output = Output(folder / NAME, "output")
    output.require_free()

    training = Retraining(_job_of(job, past), past, past.start(step if from_step is None else from_step))
    training.read_data()
    training.build_model()
    report = training.report()
    if report.events:
        with output.replaced() as new:
            report.write(new / NAME)
        report.show()
        print(f"Report: {shown(folder / NAME)}\n{report.not_finite()}")
    if report.about["differs"] or not report.about["is_checked"]:
        raise RunError(report.about["verdict"])
    print(report.about["verdict"])
    return {"status": "finished", "metrics": {}, "folder": shown(folder)}


def _job_of(command: Job, past: Past) -> Job:
    job = as_trained(command, past.run.path, past.description)
    for key, (old, new) in changed_settings(counted(past.description.config), counted(job.cfg)).items():
        if not key.startswith(("model.", "dataset.")) and key != "earlier_defaults":
            raise UserError(
                f"The run has {key}={old}, and the command asks for {new}. Leave that out. To train with other "
                "settings, fork the run."
            )
    trainer = {"profiler": None} | (
        {"use_distributed_sampler": past.state.devices.split} if past.state.run else {}
    )
    job = job.changed(
        loader={"num_workers": 0}, best={"keep": 1}, resume={"keep_every_n_steps": None}, trainer=trainer
    )
    job = rank.set_up(job, Ranks())  # again, for the run's `tf32`
    torch.set_num_threads(past.result.get("threads") or torch.get_num_threads())
    return job


class Retraining(Training):
    """`report` takes the place of `claim_folder`, `fit` and `test`. Without a `start`, it begins as the run did."""

    def __init__(self, job: Job, past: Past, start: Path | None) -> None:
        super().__init__(job)
        self.past, self.start = past, start

    def report(self) -> Report:
        past, scratch = self.past, tempfile.TemporaryDirectory()
        with scratch, signals.before_exit(scratch.cleanup), ExitStack() as cleanup:
            self._stand_in_for_the_run(Path(scratch.name), cleanup)
            orders = Orders(Path(scratch.name, "probe"), compiled=self.job.settings.compile)
            self._probe = StepProbe(orders, past.step, past.is_last_step)
            with (
                suppress(StepIsDone, Diverged),
                writing_to(Path(scratch.name, "run"), instead_of=past.run.path),
            ):
                self.fit()
            events = [event for event in Trial.read([orders.file(0)], {}).ranks[0] if "key" in event]
        losses, broken_at = self._probe.resume.records.losses, self._probe.broken_at
        last = losses.diverged_at if losses.diverged else min(past.step, self.trainer.global_step - 1)
        self._audit.end(last, lost=bool(losses.diverged), broken=broken_at is not None)
        if not events and not self._audit.difference:
            raise self._why_it_was_not_reached()
        about: Result = {
            "run": shown(past.run.path),
            "step": past.step,
            "from": self.start and shown(self.start),
        }
        about["is_checked"] = bool(self._audit.agreeing) or self._audit.eager_step == past.step
        about |= {"machine": self._state.machine, "weights_not_finite_after": broken_at}
        verdict = "\n".join([self._audit.verdict(past.step), *self._causes()])
        return Report(about | {"differs": bool(self._audit.difference), "verdict": verdict}, events)

    def _stand_in_for_the_run(self, scratch: Path, cleanup: ExitStack) -> None:
        job, data, past, saved = self.job, self.data, self.past, self.past.description
        assert saved.settings
        factor = saved.settings["loader.batch_size"] // saved.config["loader"]["batch_size"]
        self.sources, self._reload = build_sources(job, data, factor), reloading(job, data, factor)
        sizes, contents = [each.size for each in self.sources.all()], of_data_and_inputs(job, self._as_read)
        self._now = Identity.of(job.cfg, data.fingerprint, sizes, data.revision, factor, False, contents)
        identity = Identity(saved.settings, past.about["code"], past.about["revision"], None)
        self._fork = Fork(job, identity, self.model, self._description.facts, self.sources)
        folder = RunFolder(scratch, past.about, start=self.start)
        count = past.result.get("virtual_devices") or past.state.world_size
        folder.update_result(virtual_devices=count, threads=torch.get_num_threads())
        store = _Unsaved(scratch / "checkpoints", self._compare_weights)
        self.run = _Unclaimed(job, identity, folder, store, Ranks(), cleanup)

    def _compare_weights(self, checkpoint: Checkpoint) -> None:
        for path in self.past.checkpoints_at(TrainingState.of(checkpoint).position):
            with suppress(Damaged):  # such a one is passed over
                weights = load(path)["state_dict"]
                self._audit.compare_weights(
                    path.name, checkpoint["global_step"], weights, checkpoint["state_dict"]
                )

    def _start_or_continue(self) -> Checkpointer:
        with replaced(
            logging.getLogger(Training.__module__), "disabled", True
        ):  # it would name the scratch folder
            checkpointer = super()._start_or_continue()
        past, first = self.past, checkpointer.start["global_step"] if checkpointer.start else 0
        source = f"{shown(self.start)}, at step {first}" if self.start else "the run's very start"
        log.info(f"Training up to step {past.step} again, from {source}.")
        self._audit = Audit(past.run.path / "trace.jsonl", first, past.step, past.result.get("error") or "")
        checkpointer.history = self._audit
        return checkpointer

    def _callbacks(self, checkpointer: Checkpointer) -> list[pl.Callback]:
        callbacks = super()._callbacks(checkpointer)
        warnings.filterwarnings(
            "ignore", "The dirpath has changed"
        )  # ModelCheckpoint's, which saves nothing here
        self.run.cleanup.enter_context(around_hooks([self.model, *callbacks], _HOOKS, self._writing_nothing))
        return [*callbacks, self._probe]

    def _writing_nothing(
        self, owner: object, name: str, hook: Callable[..., Any], *args: Any, **kwargs: Any
    ) -> Any:
        """A hook may know the run's real folder, from its arguments or from the checkpoint."""
        if is_a(owner, "callbacks.Checkpoint"):
            return None
        with writing_to(self.run.folder.path / "written"):
            return hook(*args, **kwargs)

    def _why_it_was_not_reached(self) -> RunError:
        step, reached = self.past.step, self.trainer.global_step
        losses, broken_at = self._probe.resume.records.losses, self._probe.broken_at
        if losses.diverged or broken_at is not None:
            at = losses.diverged_at if broken_at is None else broken_at
            return UserError(f"step={step} is beyond the run, which diverges at step {at}. Name that one.")
        if reached > step:
            return UserError(
                f"No batch begins at step={step}, as each takes several. Name one from trace.jsonl."
            )
        return UserError(f"step={step} is beyond the run, whose last step is {reached - 1}.")

    def _causes(self) -> list[str]:
        """What is known to have changed, if a step differs."""
        if not self._audit.difference:
            return []
        past, causes = self.past, []
        if changed := machine.changes(past.state.machine, self._state.machine):
            causes.append(f"The run had other hardware or libraries: {'; '.join(changed)}.")
        if not self.job.settings.trainer.is_deterministic:
            causes.append("The run has trainer.deterministic=false, so it need not repeat.")
        if reason := why_inexact(past.result):
            causes.append(f"The run is inexact: {reason}.")
        if past.was_made_longer:
            causes.append(
                "The run was made longer, which may have changed its schedule. Start from a later checkpoint."
            )
        if settings := changed_settings(past.description.settings or {}, self._now.settings):
            causes.append(f"These are not the run's: {', '.join(settings)}.")
        if words := self._now.changes(past.about):
            causes.append(f"The {words} changed since the run was last started.")
        return causes or [
            "No change of the code, the data or the kind of machine is known. So either machine may be faulty, or "
            "the code may not repeat itself: debug=verify checks that."
        ]


class _Unclaimed(Run):
    def begin(self) -> None:
        """No tracker starts, and a stop signal waits for no checkpoint."""


class _Unsaved(Store):
    """It only shows each checkpoint to `look_at`, and moves no damaged one aside."""

    def __init__(self, folder: Path, look_at: Callable[[Checkpoint], None]) -> None:
        super().__init__(folder)
        self.look_at = look_at

    def save(self, checkpoint: Checkpoint, *args: Any, **kwargs: Any) -> None:
        self.look_at(checkpoint)

    save_best = save

    def has_best(self) -> bool:
        return True

    def load_start(self, path: Path) -> Checkpoint:
        checkpoint = load(path)
        checkpoint[KEY]["checksum"] = None  # a resume would refuse other samples. The trace names their step
        return checkpoint
