"""`ExactResume`, the callback that saves, stops and continues a fit. It acts only between two batches."""

import copy
import math
import time
from collections.abc import Callable, Sequence
from contextlib import nullcontext, suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from pytorch_lightning import Callback, LightningModule, Trainer
from torch.nn.parameter import is_lazy

from samestep import dtensors, pulse, signals
from samestep.data.loader import Loader, Step, Supervisor
from samestep.elastic.ranks import Ranks
from samestep.errors import Displaced, Diverged, PeerFailed, Stopped, UserError
from samestep.redirection import throwing_writes_away
from samestep.reporting.history import History, TrainedBatch
from samestep.resume import bad_samples, cursors, machine
from samestep.resume.agreement import Agreement, agree
from samestep.resume.background import Background
from samestep.resume.best import Best
from samestep.resume.internals import logs, loops
from samestep.resume.keeper import Keeper
from samestep.resume.losses import Losses, has_loss_scale
from samestep.resume.position import Phase
from samestep.resume.prologue import Prologue
from samestep.resume.restart import Restart
from samestep.resume.snapshot import Snapshot
from samestep.resume.state import Checkpoint, TrainingState
from samestep.resume.store import Store
from samestep.watchdog import STOP_TIMEOUT

_ADVICE = "No checkpoint holds that step. Look at those samples, or lower optimizer.lr; debug=anomaly finds the cause."


@dataclass
class Policy:
    """When to save, beyond the start of every epoch, what to keep, and when to stop without a signal."""

    mid_epoch: bool = True
    every_n_steps: int | None = None
    every_n_seconds: float | None = None
    max_seconds: float | None = None
    max_bad_share: float = 0.05
    stop_timeout: float | None = STOP_TIMEOUT
    background: Background = "auto"
    keep_every_n_steps: int | None = None
    keep_best: int = 1

    @property
    def upload_patience(self) -> float:
        """For how long a stop waits for a bucket that does not answer."""
        return (self.stop_timeout or STOP_TIMEOUT) / 2


class ExactResume(Callback, Supervisor):
    """Saves checkpoints, stops the fit after a signal, and restores a fit from a checkpoint.

    To use it, make it the loaders' supervisor, put it `around` the other callbacks, and fit within
    `signals.deferred()`. A new fit begins with `state`. One that continues the checkpoint `start` takes its
    state from that, but for `state.devices`, which the caller has needed before. `on_save` is called on rank zero
    once a checkpoint is whole.
    """

    def __init__(
        self,
        store: Store,
        policy: Policy,
        state: TrainingState,
        history: History,
        start: Checkpoint | None = None,
        on_save: Callable[[TrainingState, Trainer], None] = lambda state, trainer: None,
    ) -> None:
        self.store, self.policy, self.state = store, policy, state
        self.history, self.start, self.on_save = history, start, on_save
        self.keeper, self.losses = Keeper(), Losses(history.record)
        self.epoch = self.batch = 0  # what has been trained on; the loader's workers have read further
        self._cursors: dict[str, Any] = {}  # of any streams, likewise
        self._restart: Restart | None = None
        self._before_validation: Snapshot | None = None
        self._logged: dict[str, Any] = {}  # the latest of `logs.logged_by_step`
        self._stopping_since = math.inf
        self._kept_step = 0
        self.saves_at_once = False  # for a fork, whose `start` describes another run
        self._start_clocks()

    def around(self, others: Sequence[Callback]) -> list[Callback]:
        """Generators must be seeded before any other hook runs, and checkpoints taken after all."""
        return [self.keeper, Prologue(), *others, self]

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        self.trainer, self.ranks = trainer, Ranks(trainer.global_rank, trainer.world_size)

    # Before each batch: every stop and periodic save happens here. The best and the final save are below.

    def position(self) -> tuple[int, int]:
        return self.epoch, self.batch

    def cursors(self) -> dict[str, Any]:
        return self._cursors

    def cannot_wait(self) -> bool:
        if signals.requested(self._deadline):
            self._stopping_since = min(self._stopping_since, time.monotonic())
        # A stop waits for a batch, or for the optimiser step, while most of its time is left for the save.
        return time.monotonic() - self._stopping_since > (self.policy.stop_timeout or STOP_TIMEOUT) / 4

    def before_batch(self, loader: Loader, step: Step) -> None:
        signal, save_due = signals.requested(self._deadline), time.monotonic() >= self._next_save
        urgent, diverged = self.cannot_wait() or step.is_missing, bool(self.losses.diverged)
        agreed = agree(self.ranks, step, signal, save_due, diverged, urgent, self.store.activity)
        self.store.go_on(agreed.activity)
        if agreed.diverged:
            self._require_finite_losses()
        problem = bad_samples.judge(agreed.bad, loader, self.state.replaced, self.policy.max_bad_share)
        if loader.training:
            self._require_planned_order(agreed.checksum)
        # While gradients accumulate, a signal waits if it can. Otherwise each rank's have to be saved.
        may_stop = not loader.training or self._is_between_steps()
        if not (problem or agreed.urgent or (agreed.signal and may_stop)):
            return self._before_training(step, agreed) if loader.training else None
        if loader.training:
            self._save("batch", agreed.checksum)
        elif self._before_validation:  # the validation or test is abandoned, and done again on resume
            self._save("validation")
        self.store.flush(self.policy.upload_patience)
        if problem or agreed.signal:
            raise UserError(problem) if problem else Stopped(agreed.signal)
        if not step.is_missing:  # otherwise the loader raises the cause
            raise PeerFailed("Another rank could not load its batch.")

    def _require_planned_order(self, checksum: int) -> None:
        if self.state.checksum not in (None, checksum):
            raise UserError(
                "The planned batches differ from those that the checkpoint was trained on. Restore the sampler, "
                "the global batch size and the data, and seed any generator that a sampler keeps for itself."
            )
        self.state.checksum = None  # only the first batch after a resume is checked

    def _before_training(self, step: Step, agreed: Agreement) -> None:
        trainer, every = self.trainer, self.policy.every_n_steps
        pulse.own.step = trainer.global_step
        if self.saves_at_once:
            self.saves_at_once, self.state.position = False, None
            self._save("batch", agreed.checksum, final=True)
        if self._is_between_steps():
            self._keep_if_due("batch", agreed.checksum)
            saved_step = self.state.position.step if self.state.position else 0
            if (
                agreed.save
                or self.batch == 0
                or (every and trainer.global_step // every > saved_step // every)
            ):
                self._save("batch", agreed.checksum, background=self.policy.background)
        if step.cursors:
            loops.follow_stream(trainer, self.batch + 1, step.is_last)
        lr = trainer.optimizers[0].param_groups[0]["lr"] if trainer.optimizers else 0
        self._training = TrainedBatch(trainer.global_step, step.epoch, step.batch, agreed.samples, float(lr))
        self._training.traced, self._cursors_after = step.traced, step.cursors
        self.history.step = trainer.global_step

    def _is_between_steps(self) -> bool:
        return self._ends_step(self.batch) or loops.skips_backward(self.trainer)

    def _ends_step(self, batches: int) -> bool:
        """Whether the optimiser has just stepped once this many batches of an epoch are done."""
        trainer = self.trainer
        return batches % trainer.accumulate_grad_batches == 0 or batches == loops.epoch_length(trainer)

    # Saving.

    def _save(
        self, phase: Phase, checksum: int | None = None, final: bool = False, background: Background = False
    ) -> None:
        if not (final or self.policy.mid_epoch or self.batch == 0):
            return
        with pulse.saving():
            self._write(self._before_validation or self._snapshot(phase, checksum), background)
        self._next_save = signals.deadline_in(self.policy.every_n_seconds)
        self._batch_began = time.monotonic()

    def _keep_if_due(self, phase: Phase, checksum: int | None = None) -> None:
        """Ahead of a save at the same place, so that no resume starts beyond a checkpoint that is not yet kept."""
        step, every = self.trainer.global_step, self.policy.keep_every_n_steps
        if every and step % every == 0 and step != self._kept_step:
            with pulse.saving():
                self.store.keep_step(self._completed(self._snapshot(phase, checksum)), self.policy.background)
            self._kept_step, self._batch_began = step, time.monotonic()

    def _write(self, snapshot: Snapshot, background: Background = False) -> None:
        if snapshot.state.position != self.state.position:  # unless this position is saved already
            checkpoint = self._completed(snapshot)
            # Without its tensors, which must not outlive the step.
            then = partial(self.on_save, replace(snapshot.state, weights={}, by_rank={}), self.trainer)
            self.store.save(checkpoint, background, then)
            self.state.position = snapshot.state.position
        if not background:
            self.store.finish()

    def _snapshot(self, phase: Phase, checksum: int | None = None) -> Snapshot:
        trainer = self.trainer
        state = replace(
            self.state,
            resumable=True,
            position=loops.position(trainer, self.epoch, self.batch, phase),
            batches=loops.epoch_length(trainer),
            checksum=checksum,
            cursors=cursors.encoded(self._cursors),
            limits=[trainer.max_epochs, trainer.max_steps],
            stopping=trainer.should_stop,
            best=copy.copy(self.state.best),
            devices=copy.deepcopy(self.state.devices),
            replaced=list(self.state.replaced),
            logged=[logs.logged(trainer)],
            world_size=self.ranks.world_size,
        )
        return Snapshot(*self.keeper.take(state, between_steps=self._ends_step(self.batch)))

    def _around_validation(self, run: Callable[[], Any]) -> Any:
        """A stop within it saves the state from before it."""
        if self.trainer.sanity_checking:
            return run()
        snapshot = self._snapshot("validation")
        snapshot.outlast_validation(self.trainer)
        self._before_validation = snapshot
        try:
            return run()
        finally:
            self._before_validation = None

    def _completed(self, snapshot: Snapshot) -> Checkpoint:
        """The checkpoint to write. Unlike taking a snapshot, this waits for the device and the other ranks."""
        state = snapshot.state
        self._require_finite_losses()
        (self.ranks.on_all if self.store.mesh else self.ranks.on_rank_zero)(self._require_finite_weights)
        self.ranks.on_rank_zero(self.history.sync)
        logged = self.keeper.gathered({"logged": state.logged})["logged"]
        by_rank, history = self.keeper.gathered(state.by_rank), self.history.unwritten()
        return replace(state, logged=logged, by_rank=by_rank, history=history).added_to(snapshot.lightning)

    def _require_finite_losses(self) -> None:
        self.losses.read(wait=True)
        for message, step in self.ranks.all_gather((self.losses.diverged, self.losses.diverged_at)):
            if message:
                raise Diverged(f"{message}\n{_ADVICE}", step)

    def _require_finite_weights(self) -> None:
        """A gradient can be infinite where the loss is not."""
        model = self.trainer.lightning_module
        # A loss scaler skips the update, and not BatchNorm's. Other buffers, such as masks, may be infinite.
        statistics = [
            each for each in model.named_buffers() if each[0].endswith(("running_mean", "running_var"))
        ]
        for name, value in (*model.named_parameters(), *statistics * self.losses.are_scaled):
            own = dtensors.local(value)
            # A sum is quicker, but may overflow.
            if not (is_lazy(own) or own.detach().sum().isfinite() or own.isfinite().all()):
                step = self.trainer.global_step - 1
                raise Diverged(f"{name} is not finite after step {step}. {_ADVICE}", step)

    # Continuing.

    def on_fit_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        parts: dict[str, Callable[..., Any]] = {
            "train start": self._around_train_start,
            "epoch": self._around_epoch,
            "batch end": self._around_batch_end,
            "validation": self._around_validation,
            "validation end": self._around_validation_end,
            "train end": self._around_train_end,
        }
        for part, wrapper in parts.items():
            self.keeper.cleanup.enter_context(loops.around(trainer, part, wrapper))
        self.keeper.cleanup.callback(self.store.finish_alone)
        if self.start:
            self._restart = Restart(trainer, self.keeper, self.start, self._on_arrival)
            saved, self.epoch, self.batch = (
                self._restart.saved,
                self._restart.at.epoch,
                self._restart.at.batch,
            )
            self._cursors = cursors.decoded(saved.cursors)
            has_best = saved.best and saved.best.step is not None and self.store.has_best()
            best, run, devices = (
                saved.best if has_best else self.state.best,
                self.state.run,
                self.state.devices,
            )
            self.state = replace(saved, best=best, run=run, devices=devices, by_rank={}, weights={})
            if has_best and self.policy.keep_best > 1:
                self._rank_the_best()
            self._restart.on_fit_start()
        self.losses.are_scaled = has_loss_scale(trainer)
        self.history.open(self.epoch, self.batch, self.state.history)

    def _rank_the_best(self) -> None:
        """`best.keep` may have been set only after the best validation so far."""
        best, kept = self.state.best, self.state.kept_best
        assert best and best.score is not None and best.step is not None
        if all(entry["step"] != best.step for entry in kept) and self.store.keep_best_as(best.step):
            self.state.kept_best = best.ranking(kept, best.score, best.step)

    def _around_validation_end(self, run: Callable[[], Any]) -> Any:
        """A resumed fit's sanity check does not know the best score yet. A hook might overwrite its best model."""
        with throwing_writes_away() if self._restart and self.trainer.sanity_checking else nullcontext():
            return run()

    def _around_train_start(self, run: Callable[[], None]) -> None:
        pulse.rest()
        run()
        self.keeper.after_train_start()
        if self._restart:
            self._restart.after_train_start()
        trainer: Any = self.trainer
        now = machine.described(trainer.strategy.root_device, trainer.precision, self.ranks)
        if trainer.is_global_zero:
            machine.warn_of_changes(self.state.machine, now)
        self.state.machine = now
        self._start_clocks()
        pulse.own.deadline = self._deadline

    def _around_epoch(self, run: Callable[..., None], fetcher: Any) -> None:
        """Its start hooks have run, and no batch has been loaded."""
        if self._restart and self._restart.is_within_epoch:
            self._restart.after_epoch_start()
        else:
            self.state.epoch_began = loops.counters(self.trainer) | {"batch": 0}
        loader: Any = self.trainer.train_dataloader
        if self.keeper.replay.data_changed:
            loader.close()  # its workers have copies of the data set
            self.keeper.replay.data_changed = False
        if loader.combination.is_streamed:
            run(fetcher)
            return loops.begin_stream(self.trainer)
        loader.plan_epoch(self.epoch)
        if len(lengths := set(self.ranks.all_gather(len(loader)))) > 1:
            raise UserError(
                f"The ranks have from {min(lengths)} to {max(lengths)} batches in epoch {self.epoch}, so some would "
                "wait for ever. Give all ranks as many, and seed any generator that a sampler keeps for itself."
            )
        loops.follow_length(self.trainer, len(loader))
        run(fetcher)

    def _on_arrival(self) -> None:
        self._newly_logged()
        self.start = self._restart = None  # free its memory

    def _start_clocks(self) -> None:
        self._deadline = signals.deadline_in(self.policy.max_seconds)
        self._next_save = signals.deadline_in(self.policy.every_n_seconds)
        self._batch_began = time.monotonic()

    # Following the fit.

    def on_train_epoch_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._batch_began = time.monotonic()

    def on_train_batch_end(
        self, trainer: Trainer, pl_module: LightningModule, outputs: Any, batch: Any, batch_idx: int
    ) -> None:
        self.batch, self._cursors = batch_idx + 1, self._cursors_after
        outputs = outputs if isinstance(outputs, dict) else {}
        # A `Task` returns "terms". Any other module returns a loss, or nothing.
        self._terms = outputs.get("terms", {"loss": outputs["loss"]} if "loss" in outputs else {})
        self._training.ends_step = self._ends_step(self.batch)

    def _around_batch_end(self, run: Callable[[], None]) -> None:
        self.losses.add(self._training, self._terms, self._newly_logged())
        self.state.samples += sum(map(len, self._training.samples.values()))
        self.state.seconds += time.monotonic() - self._batch_began
        self._batch_began = time.monotonic()
        run()

    def _newly_logged(self) -> dict[str, Any]:
        """Lightning would pass on what `self.log` has only every `log_every_n_steps`."""
        if self.history.folder is None:
            return {}
        earlier, self._logged = self._logged, logs.logged_by_step(self.trainer)
        self.history.stepwise.update(self._logged)
        return {name: value for name, value in self._logged.items() if value is not earlier.get(name)}

    def on_validation_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self._before_validation and self.state.best:
            self._save_if_good(self.state.best, self._before_validation)
        self._batch_began = time.monotonic()

    def _save_if_good(self, best: Best, before_validation: Snapshot) -> None:
        metrics, step, earlier = self.trainer.callback_metrics, self.trainer.global_step, self.state.kept_best
        is_best, most = best.improves(metrics, step), self.policy.keep_best
        if most > 1:
            self.state.kept_best = best.ranking(earlier, float(metrics[best.metric]), step)[:most]
        is_kept = any(entry not in earlier for entry in self.state.kept_best)
        if not (is_best or is_kept):
            return
        snapshot = self._snapshot("validated")
        snapshot.take_modes(before_validation)
        with pulse.saving():
            checkpoint, steps = self._completed(snapshot), [entry["step"] for entry in self.state.kept_best]
            if is_kept:
                self.store.keep_among_best(checkpoint, steps, is_best, self.policy.background)
            else:
                self.store.save_best(checkpoint, self.policy.background)

    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        is_cut_short = trainer.should_stop or 0 <= trainer.max_steps <= trainer.global_step
        if self.batch == loops.epoch_length(trainer) or not is_cut_short:
            self.epoch, self.batch, self._cursors = self.epoch + 1, 0, {}

    def _around_train_end(self, run: Callable[[], None]) -> None:
        """The last checkpoint comes before `on_train_end`, where averaged weights replace the training ones."""
        pulse.own.deadline = math.inf
        if not self.start:
            phase: Phase = "batch" if self.batch else "epoch"
            self._keep_if_due(phase)
            self._save(phase, final=True)
        elif self.ranks.rank == 0:  # the checkpoint had nothing left to train
            self.on_save(self.state, self.trainer)
        self.store.flush()
        pulse.rest()
        run()

    def on_fit_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self.state.position is None:  # its limits allowed no step
            self._save("epoch", final=True)
        self.start = self._restart = None
        self.history.close()

    def on_exception(self, trainer: Trainer, pl_module: LightningModule, exception: BaseException) -> None:
        with suppress(OSError, Displaced):  # a full disk must not hide the error that it caused
            self.history.close()
