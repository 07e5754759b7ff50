"""`ExactResume`, the callback that saves, stops and continues a fit. It acts only between two batches."""

import copy
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

import torch
from pytorch_lightning import Callback, LightningModule, Trainer
from torch.optim.lr_scheduler import LambdaLR

from samestep import schedules, signals
from samestep.data.loader import Loader, Step, Supervisor
from samestep.elastic.ranks import Ranks
from samestep.errors import RunError, Stopped, UserError
from samestep.reporting.history import History, TrainedBatch
from samestep.resume import bad_samples, internals
from samestep.resume.agreement import Agreement, agree
from samestep.resume.logged import dealt_anew
from samestep.resume.losses import Losses
from samestep.resume.prologue import Prologue
from samestep.resume.state import Checkpoint, Phase, TrainingState
from samestep.resume.store import Store, plain
from samestep.turns.callback import OnVirtualDevices

_ADVICE = "No checkpoint holds that step. Look at those samples, or lower optimizer.lr; debug=anomaly finds the cause."


@dataclass
class Policy:
    """When to save, beyond the start of every epoch, and when to stop without a signal."""

    mid_epoch: bool = True
    every_n_steps: int | None = None
    every_n_seconds: float | None = None
    max_seconds: float | None = None
    max_bad_share: float = 0.05


@dataclass
class Snapshot:
    """A checkpoint in memory. It shares the weights and optimiser state, so it holds until the next step."""

    lightning: Checkpoint
    state: TrainingState


class ExactResume(Callback, Supervisor):
    """Saves checkpoints, stops the fit after a signal, and restores a fit from a checkpoint.

    To use it, make it the loaders' supervisor, put it `around` the other callbacks, and fit within
    `signals.deferred()`. A new fit begins with `state`. One that continues the checkpoint `start` takes its
    state from that, but for `state.devices`, which the caller has needed before. `on_save` is called on rank zero
    after each checkpoint. `compiled` says that the loss goes through `torch.compile`.
    """

    def __init__(
        self,
        store: Store,
        policy: Policy,
        state: TrainingState,
        history: History,
        start: Checkpoint | None = None,
        on_save: Callable[[TrainingState, Trainer], None] = lambda state, trainer: None,
        compiled: bool = False,
    ) -> None:
        self.store, self.policy, self.state = store, policy, state
        self.history, self.start, self.on_save = history, start, on_save
        self.turns = OnVirtualDevices(state.devices, compiled)
        self.losses = Losses(lambda trained: history.record(trained, self._ends_step(trained.batch + 1)))
        self.epoch = self.batch = 0  # what has been trained on; the loader's workers have read further
        self._step_start: Snapshot | None = None
        self._start_clocks()

    def around(self, others: Sequence[Callback]) -> list[Callback]:
        """Generators must be seeded before any other hook runs, and checkpoints taken after all."""
        return [Prologue(), self.turns, *others, self]

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        self.trainer, self.ranks = trainer, Ranks(trainer.global_rank, trainer.world_size)

    # Before each batch: every stop and periodic save happens here. The best and the final save are below.

    def position(self) -> tuple[int, int]:
        return self.epoch, self.batch

    def before_batch(self, loader: Loader, step: Step) -> None:
        signal, save_due = signals.requested(self._deadline), time.monotonic() >= self._next_save
        agreed = agree(self.ranks, step, signal, save_due, bool(self.losses.diverged))
        if agreed.diverged:
            self._require_finite_losses()
        problem = bad_samples.judge(agreed.bad, loader, self.state.replaced, self.policy.max_bad_share)
        if loader.training:
            self._before_training(step, agreed, problem)
        elif problem or agreed.signal:  # the validation or test is abandoned, and done again on resume
            if self.trainer.state.fn == "fit" and not self.trainer.sanity_checking:
                self._save("validation")
            raise UserError(problem) if problem else Stopped(agreed.signal)

    def _before_training(self, step: Step, agreed: Agreement, problem: str | None) -> None:
        trainer, every = self.trainer, self.policy.every_n_steps
        if self.state.checksum not in (None, step.checksum):
            raise UserError(
                "The planned batches differ from those that the checkpoint was trained on. Restore the sampler, "
                "the global batch size and the data, and seed any generator that a sampler keeps for itself."
            )
        self.state.checksum = None  # only the first batch after a resume is checked
        if problem:
            self._save("batch", step.checksum)
            raise UserError(problem)
        if self._ends_step(self.batch):  # otherwise gradients are accumulating, and a signal waits
            due = agreed.save or self.batch == 0 or (every and trainer.global_step % every == 0)
            if agreed.signal or due:
                self._save("batch", step.checksum)
            if agreed.signal:
                raise Stopped(agreed.signal)
            if trainer.accumulate_grad_batches > 1:
                # Gradients are not saved, so a stop that cannot wait for the step's end saves its start.
                self._step_start = self._snapshot("batch", step.checksum)
        lr = trainer.optimizers[0].param_groups[0]["lr"] if trainer.optimizers else 0
        self._training = TrainedBatch(trainer.global_step, step.epoch, step.batch, agreed.samples, float(lr))
        self.history.step = trainer.global_step

    def _ends_step(self, batches: int) -> bool:
        """Whether the optimiser has just stepped once this many batches of an epoch are done."""
        trainer = self.trainer
        return batches % trainer.accumulate_grad_batches == 0 or batches == trainer.num_training_batches

    # Saving.

    def _save(self, phase: Phase, checksum: int | None = None, final: bool = False) -> None:
        if not (final or self.policy.mid_epoch or self.batch == 0):
            return
        between_steps = final or self._ends_step(self.batch)
        snapshot = self._snapshot(phase, checksum) if between_steps else self._step_start
        assert snapshot
        if snapshot.state.position != self.state.position:  # unless this position is saved already
            self.store.save(self._completed(snapshot))
            self.state.position = snapshot.state.position
            if self.ranks.rank == 0:
                self.on_save(snapshot.state, self.trainer)
        self._next_save = signals.deadline_in(self.policy.every_n_seconds)
        self._batch_began = time.monotonic()

    def dump(self) -> Checkpoint:
        return plain(internals.dump(self.trainer))

    def _snapshot(self, phase: Phase, checksum: int | None = None) -> Snapshot:
        trainer, lightning = self.trainer, self.dump()
        parameters = {name for name, _ in trainer.lightning_module.named_parameters(remove_duplicate=False)}
        for name, value in lightning["state_dict"].items():
            if name not in parameters and torch.is_tensor(value):  # a buffer, which any batch may change
                lightning["state_dict"][name] = value.clone()
        state = replace(
            self.state,
            resumable=True,
            position=internals.position(trainer, self.epoch, self.batch, phase),
            batches=int(trainer.num_training_batches),
            checksum=checksum,
            limits=[trainer.max_epochs, trainer.max_steps],
            stopping=trainer.should_stop,
            best=copy.copy(self.state.best),
            devices=copy.deepcopy(self.state.devices),
            replaced=list(self.state.replaced),
            logged=[internals.logged(trainer)],
        )
        return Snapshot(lightning, state)

    def _completed(self, snapshot: Snapshot) -> Checkpoint:
        """The checkpoint to write. Unlike taking a snapshot, this waits for the device and the other ranks."""
        state = snapshot.state
        assert state.position
        self._require_finite_losses()
        self.ranks.on_rank_zero(self._require_finite_weights)
        self.ranks.on_rank_zero(self.history.sync)
        logged = state.logged if self._takes_turns() else self.ranks.all_gather(state.logged[0])
        row = self.history.unwritten_row(state.position.step - 1)
        return replace(state, logged=logged, row=row).added_to(snapshot.lightning)

    def _takes_turns(self) -> bool:
        loader: Any = self.trainer.train_dataloader
        return loader is not None and loader.devices.takes_turns

    def _require_finite_losses(self) -> None:
        self.losses.read(wait=True)
        for message in self.ranks.all_gather(self.losses.diverged):
            if message:
                raise RunError(f"{message}\n{_ADVICE}")

    def _require_finite_weights(self) -> None:
        """A gradient can be infinite where the loss is not."""
        for name, value in self.trainer.lightning_module.named_parameters():
            if not value.isfinite().all():
                raise RunError(f"{name} is not finite after step {self.trainer.global_step - 1}. {_ADVICE}")

    # Continuing.

    def on_fit_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self.start:
            saved = TrainingState.of(self.start)
            if not saved.best or saved.best.step is None or not self.store.has_best():
                saved.best = self.state.best
            self.state, at = replace(saved, run=self.state.run, devices=self.state.devices), saved.position
            assert at
            self.epoch, self.batch = at.epoch, at.batch
            self._restore()
            trainer.should_stop = saved.stopping and at.phase in ("epoch", "batch")
            internals.move_to(trainer, at, self._on_arrival)
        self.history.open(self.epoch, self.batch, self.state.row)

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self.start and self.state.batches != trainer.num_training_batches:
            raise UserError(
                f"The checkpoint's epochs have {self.state.batches} batches, and these have "
                f"{trainer.num_training_batches}. Restore the data and the global batch size, or start a new run."
            )
        self._start_clocks()

    def _on_arrival(self) -> None:
        """Lightning has run the epoch's start hooks, and has been moved to the checkpoint's batch."""
        assert self.state.position
        if self.state.position.phase != "epoch":
            # Those hooks have now run twice. Keep what they set outside the checkpoint, and undo the rest.
            self._restore()
        self.trainer.should_stop = self.state.stopping
        logged, holders = self.state.logged, 1 if self._takes_turns() else self.ranks.world_size
        own = logged[self.ranks.rank % holders] if len(logged) == holders else dealt_anew(logged, holders)
        internals.restore_logged(self.trainer, own)
        self.start = None  # free its memory

    def _restore(self) -> None:
        trainer = self.trainer
        assert self.start
        for optimizer, saved in zip(trainer.optimizers, self.start["optimizer_states"], strict=True):
            if "fused" in optimizer.defaults:  # it depends on the device, which may be another now
                for group in saved["param_groups"]:
                    group["fused"] = optimizer.defaults["fused"]
        internals.restore(trainer, self.start)
        if self.state.limits != [trainer.max_epochs, trainer.max_steps]:
            # A longer run has a longer schedule. The saved rate is the old schedule's, and may be 0.
            for config in trainer.lr_scheduler_configs:
                if isinstance(config.scheduler, LambdaLR):
                    schedules.advance(config.scheduler, config.scheduler.last_epoch)

    def _start_clocks(self) -> None:
        self._deadline = signals.deadline_in(self.policy.max_seconds)
        self._next_save = signals.deadline_in(self.policy.every_n_seconds)
        self._batch_began = time.monotonic()

    # Following the fit.

    def on_train_epoch_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if trainer.current_epoch != self.epoch:  # a hook cut the epoch before short
            self.epoch, self.batch = trainer.current_epoch, 0
        self._batch_began = time.monotonic()

    def on_train_batch_end(
        self, trainer: Trainer, pl_module: LightningModule, outputs: Any, batch: Any, batch_idx: int
    ) -> None:
        self.batch = batch_idx + 1
        outputs = outputs if isinstance(outputs, dict) else {}
        # A `Task` returns "terms". Any other module returns a loss, or nothing.
        terms = outputs.get("terms") or ({"loss": outputs["loss"]} if "loss" in outputs else {})
        self.losses.add(self._training, terms)
        self.state.samples += sum(map(len, self._training.samples.values()))
        self.state.seconds += time.monotonic() - self._batch_began
        self._batch_began = time.monotonic()

    def on_validation_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        fitting, best = trainer.state.fn == "fit" and not trainer.sanity_checking, self.state.best
        if fitting and best and best.improves(trainer.callback_metrics, trainer.global_step):
            snapshot = self._snapshot("validated")
            snapshot.state.resumable = self._ends_step(self.batch)
            self.store.save_best(self._completed(snapshot))
        self._batch_began = time.monotonic()

    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self.batch == trainer.num_training_batches:
            self.epoch, self.batch = self.epoch + 1, 0

    def on_fit_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if not self.start:
            self._save("batch" if self.batch else "epoch", final=True)
        elif self.ranks.rank == 0:  # the checkpoint had nothing left to train
            self.on_save(self.state, trainer)
        self.start = self._step_start = None
        self.history.close()

    def on_exception(self, trainer: Trainer, pl_module: LightningModule, exception: BaseException) -> None:
        with suppress(OSError):  # a full disk must not hide the error that it caused
            self.history.close()
