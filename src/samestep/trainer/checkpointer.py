"""When a fit saves, and how its state becomes a checkpoint. The loops call it, and only between two batches."""

import copy
import logging
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import TYPE_CHECKING

from pytorch_lightning import Trainer

from samestep.errors import Displaced, UserError
from samestep.reporting.history import History
from samestep.resume import cursors, machine
from samestep.resume.background import Background
from samestep.resume.position import Phase, Position
from samestep.resume.state import KEY, Checkpoint, TrainingState
from samestep.resume.store import Store
from samestep.resume.values import copied
from samestep.state.fit_state import FitState
from samestep.state.internals import logs, loops
from samestep.state.snapshot import Snapshot
from samestep.system import heartbeat, signals
from samestep.system.watchdog import STOP_TIMEOUT
from samestep.trainer.check import STEPS, Check
from samestep.trainer.conditions import Conditions
from samestep.trainer.fetcher import Fetcher
from samestep.trainer.records import Records
from samestep.trainer.restart import Restart

if TYPE_CHECKING:
    from samestep.trainer.trainer import ExactTrainer

log = logging.getLogger(__name__)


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
    ends_whole: bool = False  # whether the final `last.ckpt` holds the frozen weights too
    checks: bool = True  # whether steps go on record, and a resume is checked by them
    accept_changes: bool = False
    accept_key: str = "resume.accept_changes=true"  # how the user sets that
    how_anew: str = "with resume=never"

    @property
    def upload_patience(self) -> float:
        """For how long a stop waits for a bucket that does not answer."""
        return (self.stop_timeout or STOP_TIMEOUT) / 2


class Checkpointer:
    """A fit continues the checkpoint `start`, if there is one. `on_save` is called on rank zero once one is whole."""

    def __init__(
        self,
        store: Store,
        history: History,
        start: Checkpoint | None = None,
        on_save: Callable[[TrainingState, Trainer], None] = lambda state, trainer: None,
    ) -> None:
        self.store, self.history, self.start, self.on_save = store, history, start, on_save
        self.saves_at_once = False  # for a fork, whose `start` describes another run
        self.is_fork = False
        self.restart: Restart | None = None  # until the fit is at the position of `start`
        self._before_validation: Snapshot | None = None
        self._kept_step, self._has_warned = 0, False

    # The start and the end of a fit, in their order.

    def attach(self, trainer: "ExactTrainer") -> None:
        self.trainer, self.ranks, self.fit_state = trainer, trainer.ranks, FitState(trainer, trainer.ranks)
        self.policy: Policy = trainer.options.policy
        self.state: TrainingState = trainer.options.state
        self.records = Records(trainer, self.history, self.state)
        self.check, self._stopping = Check(trainer, self.store), trainer.options.stopping

    @contextmanager
    def opened(self) -> Iterator[None]:
        """Around the sanity check and the loop."""
        self._next_save = signals.deadline_in(self.policy.every_n_seconds)
        if self.start:
            self.restart = Restart(self.trainer, self.fit_state, self.start)
            self.restart.take_state(self.state, self.store, self.policy.keep_best)
        at = self.state.position
        self.history.open(at.epoch if at else 0, at.batch if at else 0, self.state.history)
        try:
            with ExitStack() as self._after_stop:
                yield
            if self.state.position is None:  # its limits allowed no step
                self.save("epoch", final=True)
            self.history.close()
        finally:
            self.start = self.restart = None
            self.store.finish_alone()
            with suppress(OSError, Displaced):  # a full disk must not hide the error that it caused
                self.history.close()
                self.check.write_the_rest()

    def restore(self) -> None:
        """After `on_train_start`."""
        trainer = self.trainer
        self.fit_state.after_train_start()
        now = machine.described(trainer.strategy.root_device, trainer.precision, self.ranks)
        conditions = Conditions(trainer, now)
        if self.restart:
            self.restart.after_train_start()
        if trainer.is_global_zero:
            machine.warn_of_changes(self.state.machine, now)
        self.state.machine, self._next_save = now, signals.deadline_in(self.policy.every_n_seconds)
        self.check.begin(conditions, is_resume=bool(self.restart) and not self.is_fork)

    def after_epoch_start(self) -> None:
        if self.restart and self.restart.is_within_epoch:
            self.restart.after_epoch_start()
        else:
            self.state.epoch_began = loops.counters(self.trainer)
        if self.fit_state.replay.data_changed:
            self.trainer.loaders.close("train")  # its workers have copies of the data set
            self.fit_state.replay.data_changed = False
        self.records.start_clock()

    def arrive(self, fetcher: Fetcher) -> None:
        assert self.restart
        self.restart.arrive(fetcher)
        self.records.newly_logged()
        self.start = self.restart = None  # free its memory

    def save_the_end(self) -> None:
        self.check.end()
        if not self.start:
            phase: Phase = "batch" if self.trainer.fit_loop.place.batch else "epoch"
            self._keep_if_due(phase)
            self.save(phase, final=True)
        elif self.ranks.rank == 0:  # the checkpoint had nothing left to train
            self.on_save(self.state, self.trainer)
        if self.start and self.state.resumes and self.state.resumes[-1]["accepted"]:  # which must be recorded
            changed = {name: getattr(self.state, name) for name in ("code", "rounding", "resumes")}
            self.store.save(self.start | {KEY: self.start[KEY] | changed})
        if self.policy.ends_whole:
            self.store.make_last_whole()
        self.store.flush()

    # Before each batch.

    def news(self) -> dict[str, int]:
        """What this rank tells the others: see `Agreement`."""
        is_due, has_diverged = time.monotonic() >= self._next_save, bool(self.records.losses.diverged)
        return {"save": is_due, "diverged": has_diverged, "activity": self.store.activity}

    def follow(self, activity: int, diverged: int, checksum: int | None) -> None:
        """Act on the news of all ranks. A training batch has the `checksum` of its epoch's order."""
        self.store.go_on(activity)
        if diverged:
            self.records.require_finite_losses(self.ranks)
        if checksum is not None:
            if self.state.checksum not in (None, checksum):
                raise UserError(
                    "The planned batches differ from those that the checkpoint was trained on. Restore the sampler, "
                    "the global batch size and the data, and seed any generator that a sampler keeps for itself."
                )
            self.state.checksum = None  # only the first batch after a resume is checked

    def has_stepped(self) -> bool:
        """Whether the latest batch has ended an optimiser step."""
        batch = self.trainer.fit_loop.place.batch
        return batch % self.trainer.accumulate_grad_batches == 0 or batch == self._epoch_length()

    def is_between_steps(self) -> bool:
        return self.has_stepped() or loops.skips_backward(self.trainer)

    def save_if_due(self, checksum: int, by_the_clock: bool) -> None:
        if self._stopping.has_stopped:
            return
        if self.saves_at_once:
            self.saves_at_once, self.state.position = False, None
            self.save("batch", checksum, final=True)
        if not self.is_between_steps():
            return
        self._keep_if_due("batch", checksum)
        every, saved_step = self.policy.every_n_steps, self.state.position.step if self.state.position else 0
        by_steps = every and self.trainer.global_step // every > saved_step // every
        is_due = by_the_clock or by_steps or self.trainer.fit_loop.place.batch == 0
        if is_due and not self.check.expected:
            self.save("batch", checksum, background=self.policy.background)
        elif is_due and self._position("batch") != self.state.position:
            self._next_save = 0  # as soon as the resume is checked

    def save_to_stop(self, checksum: int | None = None) -> None:
        """The sanity check has nothing new to save. Where `save` may not, the epoch's first checkpoint stands."""
        if self.check.doubts_the_code:
            return self.store.flush(self.policy.upload_patience)
        self.check.release()
        if self._before_validation:
            self.save("validation")
        elif self.trainer.training:
            self.save("batch", checksum)
        self.store.flush(self.policy.upload_patience)

    def go_on_within(self, block: AbstractContextManager[None]) -> None:
        """After `save_to_stop`: the rest of the fit only adds to the record."""
        self.history.close()
        self.check.notes_state = self.check.to_record == STEPS
        self._after_stop.enter_context(block)

    # Around a validation.

    @contextmanager
    def validating(self) -> Iterator[None]:
        """A stop within the block saves the state from before it."""
        self._before_validation = self._snapshot("validation")
        self._before_validation.outlast_validation(self.trainer)
        try:
            yield
        finally:
            self._before_validation = None
            self.records.start_clock()

    def save_if_best(self) -> None:
        if not (best := self.state.best) or not self._before_validation or self._stopping.has_stopped:
            return
        metrics, step, earlier = self.trainer.callback_metrics, self.trainer.global_step, self.state.kept_best
        is_best, most = best.improves(metrics, step), self.policy.keep_best
        if most > 1:
            self.state.kept_best = best.ranking(earlier, float(metrics[best.metric]), step)[:most]
        is_kept = any(entry not in earlier for entry in self.state.kept_best)
        if not (is_best or is_kept):
            return
        snapshot = self._snapshot("validated")
        snapshot.take_modes(self._before_validation)
        with heartbeat.saving():
            checkpoint, steps = self._completed(snapshot), [entry["step"] for entry in self.state.kept_best]
            among_best = partial(self.store.keep_among_best, steps=steps, is_best=is_best)
            self._once_checked(among_best if is_kept else self.store.save_best, checkpoint)

    # Saving.

    def save(
        self, phase: Phase, checksum: int | None = None, final: bool = False, background: Background = False
    ) -> None:
        """Write `last.ckpt`, unless it is from this position already. `phase` is what comes next."""
        if self._stopping.has_stopped:
            return
        if not (final or self.trainer.fit_loop.place.batch == 0 or self._may_save_within_epoch()):
            self._next_save = signals.deadline_in(self.policy.every_n_seconds)
            return
        with heartbeat.saving():
            snapshot = self._before_validation or self._snapshot(phase, checksum)
            if snapshot.state.position != self.state.position:
                # Without its tensors, which must not outlive the step.
                then = partial(self.on_save, replace(snapshot.state, weights={}, by_rank={}), self.trainer)
                checkpoint = self._completed(snapshot)
                assert snapshot.state.position
                self.check.before_save(snapshot.state.position.batches_in_all)
                self.store.save(checkpoint, background, then)
                self.state.position = snapshot.state.position
            if not background:
                self.store.finish()
        self._next_save = signals.deadline_in(self.policy.every_n_seconds)
        self.records.start_clock()

    def _may_save_within_epoch(self) -> bool:
        """A resume reads a stream again up to its place. It cannot if what the stream has read has changed since."""
        fetcher = self.trainer.fit_loop.fetcher
        if not (self.policy.mid_epoch and fetcher.loader.reads_the_model) or fetcher.done:
            return self.policy.mid_epoch
        changed = next(filter(None, self.ranks.all_gather(fetcher.loader.changed_under_it())), None)
        if changed and not self._has_warned and self.ranks.rank == 0:
            self._has_warned = True
            log.warning(
                f"The training data depends on {changed}, so a resume goes back to the epoch's start."
            )
        return not changed

    def _keep_if_due(self, phase: Phase, checksum: int | None = None) -> None:
        """Ahead of a save at the same place, so that no resume starts beyond a checkpoint that is not yet kept."""
        step, every = self.trainer.global_step, self.policy.keep_every_n_steps
        if every and step % every == 0 and step != self._kept_step:
            with heartbeat.saving():
                self._once_checked(self.store.keep_step, self._completed(self._snapshot(phase, checksum)))
            self._kept_step = step
            self.records.start_clock()

    def _once_checked(self, save: Callable[..., None], checkpoint: Checkpoint) -> None:
        """A resume that is refused must have overwritten nothing. So until then, a copy waits in memory."""
        if self.check.expected:
            self.check.held.append(partial(save, copied(checkpoint), background=False))
        else:
            save(checkpoint, background=self.policy.background)

    def _position(self, phase: Phase) -> Position:
        place = self.trainer.fit_loop.place
        return loops.position(self.trainer, place.epoch, place.batch, phase)

    def _epoch_length(self) -> int | None:
        fit_loop = self.trainer.fit_loop
        return fit_loop.fetcher.length if fit_loop.fetcher else 0

    def _snapshot(self, phase: Phase, checksum: int | None = None) -> Snapshot:
        trainer, place = self.trainer, self.trainer.fit_loop.place
        state = replace(
            self.state,
            resumable=True,
            position=self._position(phase),
            batches=self._epoch_length(),
            checksum=checksum,
            cursors=cursors.encoded(place.cursors),
            limits=[trainer.max_epochs, trainer.max_steps],
            stopping=trainer.should_stop,
            best=copy.copy(self.state.best),
            devices=copy.deepcopy(self.state.devices),
            replaced=list(self.state.replaced),
            resumes=copy.deepcopy(self.state.resumes),
            logged=[logs.logged(trainer)],
            world_size=self.ranks.world_size,
        )
        return Snapshot(*self.fit_state.take(state, between_steps=self.has_stepped()))

    def _completed(self, snapshot: Snapshot) -> Checkpoint:
        """The checkpoint to write. Unlike taking a snapshot, this waits for the device and the other ranks."""
        state, ranks = snapshot.state, self.ranks
        self.records.require_finite_losses(ranks)
        (ranks.on_all if self.store.mesh else ranks.on_rank_zero)(self.records.require_finite_weights)
        ranks.on_rank_zero(self.history.sync)
        logged = self.fit_state.gathered({"logged": state.logged})["logged"]
        by_rank, history = self.fit_state.gathered(state.by_rank), self.history.unwritten()
        return replace(state, logged=logged, by_rank=by_rank, history=history).added_to(snapshot.lightning)
