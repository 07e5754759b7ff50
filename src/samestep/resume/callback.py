"""The callback that saves, stops and continues a fit, always between two batches."""

import signal
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass
from functools import partial
from typing import Any

import torch
from pytorch_lightning import Callback, LightningModule, Trainer
from torch.optim.lr_scheduler import LambdaLR

from samestep.data.keys import reseed
from samestep.data.loader import Loader, Step
from samestep.data.ranks import Ranks
from samestep.errors import RunError, Stopped, UserError
from samestep.resume import internals, signals, store
from samestep.resume.agreement import Agreement, agree
from samestep.resume.bad_samples import BadSamples
from samestep.resume.best import Best
from samestep.resume.internals import Phase, Position
from samestep.resume.journal import Journal
from samestep.resume.losses import Losses, Trained
from samestep.resume.store import FORMAT, KEY, Checkpoint, Store


@dataclass
class Cadence:
    """When to save, beyond the start of every epoch, and when to stop unasked."""

    mid_epoch: bool = True
    every_n_steps: int | None = None
    every_n_seconds: float | None = None
    max_seconds: float | None = None


class _KeyedHooks(Callback):
    """Keys the global generators for the hooks that do not follow a batch."""

    def on_train_epoch_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._reseed(trainer, "epoch", trainer.current_epoch)  # not the step: a resume runs this mid-epoch

    def on_validation_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._reseed(trainer, "after", trainer.global_step)

    on_train_epoch_end = on_validation_start

    def _reseed(self, trainer: Trainer, *key: int | str) -> None:
        if isinstance(loader := trainer.train_dataloader, Loader):
            reseed(*loader.key, *key)


class ExactResume(Callback):
    """Put it `around` the other callbacks, and run the fit inside `signals.deferred()`.

    `start` is the checkpoint to continue. `about` is kept in every checkpoint, and `on_save` is told of each.
    Only rank 0 has a `journal`.
    """

    def __init__(
        self,
        checkpoints: Store,
        cadence: Cadence,
        start: Checkpoint | None = None,
        *,
        best: Best | None = None,
        bad_samples: BadSamples | None = None,
        journal: Journal | None = None,
        about: dict[str, Any] | None = None,
        on_save: Callable[[dict[str, Any]], None] = lambda state: None,
    ) -> None:
        self.checkpoints, self.cadence, self.start = checkpoints, cadence, start
        self.best, self.journal, self.about, self.on_save = best, journal, about, on_save
        self.bad_samples = bad_samples or BadSamples()
        self.losses = Losses(self._record)
        self.epoch = self.batch = 0  # trained on, not handed out: workers read ahead
        self.samples, self.seconds = 0, 0.0
        self.saved: Position | None = None
        self._expected: int | None = None
        self._window_start: Checkpoint | None = None
        self._began = self._saved_at = self._tick = time.monotonic()

    def around(self, others: Sequence[Callback]) -> list[Callback]:
        """Generators must be keyed before any other hook, and checkpoints taken after all."""
        return [_KeyedHooks(), *others, self]

    # Continuing.

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        self.trainer, self.ranks = trainer, Ranks(trainer.global_rank, trainer.world_size)
        internals.take_over(trainer)

    def on_fit_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        state = self.start[KEY] if self.start else None
        if self.start and state:
            at = self.saved = Position(**state["position"])
            self.epoch, self.batch, self._expected = at.epoch, at.batch, state["checksum"]
            self.samples, self.seconds = state["samples"], state["seconds"]
            self.bad_samples.replaced = list(state["replaced"])
            if self.best and state["best"]:
                self.best.score, self.best.step = state["best"]["score"], state["best"]["step"]
            self._restore()
            trainer.should_stop = state["stopping"] and at.phase in ("epoch", "batch")
            internals.move_to(trainer, at, self._arrive)
        if self.journal:
            self.journal.open(self.epoch, self.batch, state and state["row"])

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self.loader: Loader = trainer.train_dataloader  # type: ignore[assignment]
        self.loader.position = lambda: (self.epoch, self.batch)
        self.loader.gate = self._before_training
        if self.start and self.start[KEY]["batches"] != trainer.num_training_batches:
            raise UserError(
                f"The checkpoint's epochs have {self.start[KEY]['batches']} batches, and these have "
                f"{trainer.num_training_batches}. Restore the data and the global batch size, or start a new run."
            )
        self._began = self._saved_at = time.monotonic()

    def on_train_epoch_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if trainer.current_epoch != self.epoch:  # a hook cut the epoch before short
            self.epoch, self.batch = trainer.current_epoch, 0
        self._tick = time.monotonic()

    def _arrive(self) -> None:
        assert self.start and self.saved
        state = self.start[KEY]
        if self.saved.phase != "epoch":
            # The epoch's start hooks ran again, for what they set outside the checkpoint. Undo the rest.
            self._restore()
        self.trainer.should_stop = state["stopping"]
        internals.restore_logged(self.trainer, state["logged"][self.ranks.rank % len(state["logged"])])
        self.start = None

    def _restore(self) -> None:
        assert self.start
        for optimizer, saved in zip(self.trainer.optimizers, self.start["optimizer_states"], strict=True):
            for group in saved["param_groups"] if "fused" in optimizer.defaults else []:
                group["fused"] = optimizer.defaults[
                    "fused"
                ]  # a matter of the device, which may be another now
        internals.restore(self.trainer, self.start)
        if self.start[KEY]["limits"] != self._limits():
            # A longer run has a longer schedule. The saved rate is the old schedule's, and may be 0.
            for config in self.trainer.lr_scheduler_configs:
                if isinstance(schedule := config.scheduler, LambdaLR):
                    for group, factor in zip(
                        schedule.optimizer.param_groups, schedule.lr_lambdas, strict=True
                    ):
                        group["lr"] = group["initial_lr"] * factor(schedule.last_epoch)

    def _limits(self) -> list[int | None]:
        return [self.trainer.max_epochs, self.trainer.max_steps]

    # Between batches.

    def _before_training(self, step: Step) -> None:
        if self._expected not in (None, step.checksum):
            raise UserError(
                "The planned batches differ from those that the checkpoint was trained on. Restore the sampler, "
                "the global batch size and the data, and seed any generator that a sampler keeps for itself."
            )
        self._expected, cadence, trainer = None, self.cadence, self.trainer
        overdue = bool(
            cadence.every_n_seconds and time.monotonic() - self._saved_at >= cadence.every_n_seconds
        )
        agreed = self._agree(step, overdue)
        problem = self.bad_samples.judge(agreed.bad, self.loader, training=True) if agreed.bad else None
        between_steps = not self._mid_window()
        due = agreed.save or (cadence.every_n_steps and trainer.global_step % cadence.every_n_steps == 0)
        if problem or (between_steps and (agreed.signal or due or self.batch == 0)):
            self._save("batch", step.checksum)
        if problem:
            raise problem
        if between_steps and agreed.signal:
            raise Stopped(agreed.signal)
        if between_steps and trainer.accumulate_grad_batches > 1:
            # Gradients are not saved, so a stop that cannot wait for the step falls back to its start.
            self._window_start = self._snapshot("batch", step.checksum)
        rate = trainer.optimizers[0].param_groups[0]["lr"] if trainer.optimizers else 0
        self._training = Trained(trainer.global_step, step.epoch, step.batch, agreed.samples, float(rate))
        if self.journal:
            self.journal.step = trainer.global_step

    def _before_evaluating(self, loader: Loader, step: Step) -> None:
        agreed = self._agree(step, False)
        problem = self.bad_samples.judge(agreed.bad, loader, training=False) if agreed.bad else None
        if (problem or agreed.signal) and self.trainer.state.fn == "fit" and not self.trainer.sanity_checking:
            self._save("validation")
        if problem or agreed.signal:
            raise problem or Stopped(agreed.signal)

    def _agree(self, step: Step, save: bool) -> Agreement:
        limit = self.cadence.max_seconds
        out_of_time = limit is not None and time.monotonic() - self._began >= limit
        stop = signals.requested() or (signal.SIGTERM if out_of_time else 0)
        agreed = agree(self.ranks, step, int(stop), save, bool(self.losses.diverged))
        if agreed.diverged:
            self._require_finite()
        return agreed

    def _mid_window(self) -> bool:
        return not self._ends_step(self.batch)

    def _ends_step(self, batches: int) -> bool:
        return (
            batches % self.trainer.accumulate_grad_batches == 0
            or batches == self.trainer.num_training_batches
        )

    def on_train_batch_end(
        self, trainer: Trainer, pl_module: LightningModule, outputs: Any, batch: Any, batch_idx: int
    ) -> None:
        self.batch = batch_idx + 1
        outputs = outputs if isinstance(outputs, dict) else {}
        terms = outputs.get("terms") or {name: outputs[name] for name in ("loss",) if name in outputs}
        self.losses.add(self._training, terms)
        now = time.monotonic()
        self.samples += sum(map(len, self._training.samples.values()))
        self.seconds, self._tick = self.seconds + now - self._tick, now

    def _record(self, trained: Trained) -> None:
        if self.journal:
            self.journal.record(trained, self._ends_step(trained.batch + 1))

    def on_validation_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._guard(trainer.val_dataloaders)

    def on_test_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._guard(trainer.test_dataloaders)

    def _guard(self, loaders: Any) -> None:
        for loader in loaders if isinstance(loaders, list) else [loaders]:
            if isinstance(loader, Loader):
                loader.gate = partial(self._before_evaluating, loader)

    def on_validation_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        fitting = trainer.state.fn == "fit" and not trainer.sanity_checking
        if fitting and self.best and self.best.improves(trainer.callback_metrics, trainer.global_step):
            checkpoint = self._snapshot("validated")
            checkpoint[KEY]["resumable"] = not self._mid_window()
            self._write(checkpoint, partial(store.write, self.checkpoints.best))
        self._tick = time.monotonic()

    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self.batch == trainer.num_training_batches:
            self.epoch, self.batch = self.epoch + 1, 0

    def on_fit_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._save("batch" if self.batch else "epoch", final=True)
        self._close()

    def on_exception(self, trainer: Trainer, pl_module: LightningModule, exception: BaseException) -> None:
        with suppress(OSError):  # a full disk must not hide the error that it caused
            self._close()

    def _close(self) -> None:
        self.start = self._window_start = None
        if self.journal:
            self.journal.close()

    # Saving.

    def _save(self, phase: Phase, checksum: int | None = None, final: bool = False) -> None:
        if not (final or self.cadence.mid_epoch or self.batch == 0):
            return
        if self.start and final:  # the fit had nothing left to do
            if self.ranks.leads:
                self.on_save(self.start[KEY])
            return
        checkpoint = (
            self._snapshot(phase, checksum) if final or not self._mid_window() else self._window_start
        )
        assert checkpoint
        at = Position(**checkpoint[KEY]["position"])
        if at != self.saved:
            self._write(checkpoint, self.checkpoints.save)
            self.saved = at
            if self.ranks.leads:
                self.on_save(checkpoint[KEY])
        self._saved_at = self._tick = time.monotonic()

    def dump(self) -> Checkpoint:
        return store.plain(internals.dump(self.trainer))

    def _snapshot(self, phase: Phase, checksum: int | None = None) -> Checkpoint:
        """The state now. It shares weights and optimiser state, so it holds until the next optimiser step."""
        trainer = self.trainer
        checkpoint = self.dump()
        parameters = {name for name, _ in trainer.lightning_module.named_parameters(remove_duplicate=False)}
        for name, value in checkpoint["state_dict"].items():
            if name not in parameters and torch.is_tensor(value):
                checkpoint["state_dict"][name] = value.clone()
        checkpoint[KEY] = {
            "format": FORMAT,
            "position": asdict(internals.position(trainer, self.epoch, self.batch, phase)),
            "resumable": True,
            "batches": trainer.num_training_batches,
            "checksum": checksum,
            "limits": self._limits(),
            "stopping": trainer.should_stop,
            "best": self.best and asdict(self.best),
            "replaced": list(self.bad_samples.replaced),
            "logged": internals.logged(trainer),
            "samples": self.samples,
            "seconds": self.seconds,
            "run": self.about,
        }
        return checkpoint

    def _write(self, checkpoint: Checkpoint, write: Callable[[Checkpoint], None]) -> None:
        self._require_finite()
        state = checkpoint[KEY]
        state["logged"] = self.ranks.share(state["logged"])
        state["row"] = self.journal and self.journal.latest(state["position"]["step"] - 1)

        def on_leader() -> None:
            # A gradient can be infinite where the loss is not.
            for name, value in self.trainer.lightning_module.named_parameters():
                if not value.isfinite().all():
                    raise RunError(
                        f"{name} is not finite after step {self.trainer.global_step - 1}. {_ADVICE}"
                    )
            if self.journal:
                self.journal.sync()
            write(checkpoint)

        self.ranks.on_leader(on_leader)

    def _require_finite(self) -> None:
        self.losses.read(wait=True)
        if diverged := next(filter(None, self.ranks.share(self.losses.diverged)), None):
            raise RunError(f"{diverged}\n{_ADVICE}")


_ADVICE = "No checkpoint holds that step. Look at those samples, or lower optimizer.lr; debug=anomaly finds the cause."
