"""The training loop. Restore; then for each batch: agree, save or stop, step, and validate.

Lightning's own restart guesses from its counters what has been done, and so drops validations and plateau steps. This
loop begins every fit as a new one, and is then told its `Position`: Lightning's counters, and the phase that comes
next. That is an "epoch", a "batch", a "validation", or what follows one ("validated"). A `Place` is the part of it that
a loader needs. A validation agrees before each of its batches too, in `evaluation_loop.py`.

The two steps after each checkpoint go on record, and a resume compares its own with them (`check.py`).
"""

import math
from collections import OrderedDict
from contextlib import nullcontext, suppress
from dataclasses import asdict
from typing import TYPE_CHECKING, Any

import torch
from pytorch_lightning import loops as lightnings
from pytorch_lightning.trainer import call
from pytorch_lightning.trainer.connectors.data_connector import _parse_num_batches
from pytorch_lightning.trainer.states import RunningStage

from samestep.data.loader import Loader, Place
from samestep.errors import UserError
from samestep.resume.position import Phase, Position
from samestep.state.internals import loops
from samestep.strategy.fetching import takes_iterator
from samestep.system import heartbeat
from samestep.system.devices.seeding import reseed
from samestep.trainer.fetcher import Fetcher, call_hooks

if TYPE_CHECKING:
    from samestep.trainer.trainer import ExactTrainer

_FitLoop = lightnings._FitLoop if TYPE_CHECKING else object
_EpochLoop = lightnings._TrainingEpochLoop if TYPE_CHECKING else object


class FitLoop(_FitLoop):  # type: ignore[misc,valid-type]
    trainer: "ExactTrainer"
    epoch_loop: "EpochLoop"
    max_batches: float
    place = Place()  # how far training has come. The loader's workers have read further
    fetcher: Fetcher | None = None  # of the latest epoch
    _planned: float = 0  # its batches. A hook may change Lightning's `max_batches`

    def run(self) -> None:
        trainer, checkpointer = self.trainer, self.trainer.checkpointer
        self.place, self.fetcher = Place(trainer.current_epoch), None
        self.setup_data()
        if trainer.loaders.train is None or (self.done and not (checkpointer and checkpointer.restart)):
            return
        at = self._start()
        while at.phase in ("validation", "validated") or not self.done:
            fetcher = self._begin_epoch(at)
            with trainer.profiler.profile("run_training_epoch"):
                self.epoch_loop.run(fetcher, at.phase)
            self._end_epoch()
            at = loops.position(trainer, self.place.epoch, 0, "epoch")
        if stop := trainer.options.stopping.has_stopped:  # no step was left to record
            raise stop
        if checkpointer:  # before `on_train_end`, where averaged weights replace the training ones
            checkpointer.save_the_end()
        heartbeat.own.deadline = math.inf
        heartbeat.rest()
        self.on_run_end()

    def _start(self) -> Position:
        """Run the start hooks as in any new fit, and then restore. Returns the position from which to train."""
        trainer, checkpointer = self.trainer, self.trainer.checkpointer
        restart = checkpointer and checkpointer.restart
        torch.set_grad_enabled(True)
        heartbeat.rest()
        if self.epoch_loop._should_check_val_epoch() and trainer.loaders.val is None:
            loops.make_loaders(trainer, "val")
        self._warn_if_modules_in_eval_mode()
        # BatchNorm fails on a single row.
        self._loader.needs_pairs = any(hasattr(each, "running_mean") for each in trainer.model.modules())
        at = restart.at if restart else self._lightnings_position()
        loops.set_counters(trainer, asdict(at))
        call_hooks(trainer, "on_train_start", of_strategy=True)
        if checkpointer:
            checkpointer.restore()
        self.place = restart.place if restart else Place(at.epoch, at.batch)
        if (
            restart and at.batch and at.phase == "batch" and self._is_cut_short()
        ):  # it has ended in that epoch
            loops.set_counters(trainer, asdict(at) | {"epoch": at.epoch + 1})
        trainer.options.stopping.start_clock(trainer.options.policy)
        return at

    def _lightnings_position(self) -> Position:
        """The start, unless this Trainer has fitted before, or has loaded one of Lightning's own checkpoints."""
        epochs, batches = self.epoch_progress.current, self.epoch_loop.batch_progress.current
        batch = batches.processed if self.is_resuming and epochs.ready > epochs.processed else 0
        for loop in (self, self.epoch_loop, self.epoch_loop.val_loop):
            loop.on_iteration_done()  # which ends its own restart
        return loops.position(self.trainer, epochs.processed, batch, "batch" if batch else "epoch")

    def _begin_epoch(self, at: Position) -> Fetcher:
        trainer, checkpointer = self.trainer, self.trainer.checkpointer
        self.setup_data()  # under `reload_dataloaders_every_n_epochs`
        trainer.loaders.tell_samplers(self, at.epoch)
        self.epoch_progress.increment_ready()
        # By the epoch and not the step, since a resume runs these hooks again in the middle of an epoch.
        reseed(*self._loader.key, "epoch", trainer.options.earlier_epochs + at.epoch)
        call_hooks(trainer, "on_train_epoch_start")
        self.epoch_progress.increment_started()
        self.epoch_loop.reset()
        if checkpointer:
            checkpointer.after_epoch_start()
        as_earlier = trainer.options.state.streams_as_earlier
        start = Place(trainer.options.earlier_epochs + at.epoch, at.batch, self.place.cursors, as_earlier)
        self.fetcher = Fetcher(self._loader, start, self._limit_of(start.epoch))
        if checkpointer and checkpointer.restart:
            checkpointer.arrive(self.fetcher)
        self.epoch_loop.batch_progress.increment_by(0, is_last_batch=self.fetcher.done)
        self.epoch_loop.batch_progress.current.increment_by(at.batch)
        self.allow_another_batch(self.fetcher)
        return self.fetcher

    def allow_another_batch(self, fetcher: Fetcher) -> None:
        """A stream may be longer than it has said, and Lightning ends an epoch at `max_batches`."""
        if fetcher.length is None:
            self.max_batches = max(self.max_batches, fetcher.fetched + 1)

    def _limit_of(self, epoch: int) -> float:
        """Plan the epoch. Lightning takes a loader's length once, and would cut a longer epoch short."""
        trainer, loader, limit = self.trainer, self._loader, self.trainer.limit_train_batches
        by_share = isinstance(getattr(trainer, "val_check_interval", None), float)  # or a count, or a time
        if loader.combination.is_streamed:  # its length is only an estimate
            self.max_batches = self._planned
            if by_share and trainer.val_check_interval == 1:
                trainer.val_check_batch = math.inf  # which means after the last batch
            return limit if isinstance(limit, int) else self._planned if limit < 1 else math.inf
        loader.plan_epoch(epoch)
        if len(lengths := set(trainer.ranks.all_gather(len(loader)))) > 1:
            raise UserError(
                f"The ranks have from {min(lengths)} to {max(lengths)} batches in epoch {epoch}, so some would "
                "wait for ever. Give all ranks as many, and seed any generator that a sampler keeps for itself."
            )
        if (batches := _parse_num_batches(RunningStage.TRAINING, len(loader), limit)) != self._planned:
            self.max_batches = self._planned = batches
            if by_share:
                trainer.val_check_batch = max(1, int(batches * trainer.val_check_interval))
        return batches

    def _end_epoch(self) -> None:
        trainer = self.trainer
        trainer.loaders.seed_after_training()
        self.on_advance_end()  # with `on_train_epoch_end`
        is_whole = self.fetcher and self.fetcher.done
        if is_whole and trainer.options.step_schedulers:
            trainer.options.step_schedulers(trainer, "epoch")
        if is_whole or not self._is_cut_short():
            self.place = Place(self.place.epoch + 1, 0, self.place.cursors)

    def _is_cut_short(self) -> bool:
        trainer = self.trainer
        return (trainer.should_stop and self._can_stop_early) or 0 <= trainer.max_steps <= trainer.global_step

    @property
    def _loader(self) -> Loader:
        assert self.trainer.loaders.train is not None
        return self.trainer.loaders.train

    def setup_data(self) -> None:
        if self.trainer.loaders.set_up(self, "train", super().setup_data):
            self._planned = self.max_batches

    def on_save_checkpoint(self) -> dict[str, Any]:
        """Lightning would ask the user's loaders for their state, which says nothing: we read their data."""
        return {}

    def teardown(self) -> None:
        self.fetcher = None
        super().teardown()


class EpochLoop(_EpochLoop):  # type: ignore[misc,valid-type]
    trainer: "ExactTrainer"

    def run(self, fetcher: Fetcher, phase: Phase = "epoch") -> None:
        trainer, checkpointer = self.trainer, self.trainer.checkpointer
        self._fetches = takes_iterator(trainer.lightning_module.training_step)
        if phase in ("validation", "validated"):  # the checkpoint is from between a batch and what follows it
            self._after_batch(validates=phase == "validation")
        if checkpointer and fetcher.loader.reads_the_model and not fetcher.fetched:
            checkpointer.save("batch")  # before reading changes it
        with fetcher, suppress(StopIteration):  # which a step raises whose `dataloader_iter` has run out
            while not self.done and (
                step := fetcher.peek(trainer.profiler, "[_TrainingEpochLoop].train_dataloader")
            ):
                # The batch before is done, and this one has not begun. Every stop and periodic save happens here.
                agreed = trainer.options.stopping.agree(trainer, fetcher.loader, step)
                if agreed.ending:
                    trainer.options.stopping.end(trainer, agreed)
                if checkpointer:
                    checkpointer.save_if_due(agreed.checksum, by_the_clock=bool(agreed.save))
                    checkpointer.records.before_batch(step, agreed.samples)
                if not self._step(fetcher):
                    return
                self._after_batch(validates=self._should_validate(fetcher))

    def _step(self, fetcher: Fetcher) -> bool:
        """Train on the next batch. Returns False if `on_train_batch_start` has asked to end the epoch."""
        trainer, loader, progress = self.trainer, fetcher.loader, self.batch_progress
        check = trainer.checkpointer and trainer.checkpointer.check
        if not (fetches := self._fetches):
            next(fetcher)
        if check:
            check.before_batch(None if fetches else loader)
        batch, index = fetcher.latest if fetches else (trainer.strategy.transfer(loader), fetcher.fetched - 1)
        trainer.fit_loop.allow_another_batch(fetcher)
        progress.is_last_batch = fetcher.done
        progress.increment_ready()
        trainer._logger_connector.on_batch_start(batch)

        outputs, goes_on = None, True
        if batch is None and not fetches:
            self._warning_cache.warn("train_dataloader yielded None. That batch is skipped.")
        else:
            trainer.strategy.begin_batch(loader)
            if goes_on := call_hooks(trainer, "on_train_batch_start", batch, index, of_strategy=True) != -1:
                progress.increment_started()
                outputs = self._optimize(OrderedDict(any=fetcher) if fetches else None, batch, index)
            else:
                progress.is_last_batch = True
        progress.increment_processed()
        if check:
            trainer.options.stopping.record(trainer, check, outputs, ends_step=not self._should_accumulate())
        self.update_lr_schedulers("step", update_plateau_schedulers=False)
        if self._num_ready_batches_reached():
            self.update_lr_schedulers("epoch", update_plateau_schedulers=False)
        if not goes_on:
            return False

        if fetches:
            (batch, index), progress.is_last_batch = fetcher.latest, fetcher.done
        call_hooks(trainer, "on_train_batch_end", outputs, batch, index)
        if trainer.options.step_schedulers:
            trainer.options.step_schedulers(trainer, "step")
        trainer._logger_connector.on_batch_end()
        progress.increment_completed()
        trainer.fit_loop.place = Place(trainer.current_epoch, fetcher.fetched, fetcher.cursors)
        if trainer.checkpointer:
            trainer.checkpointer.records.after_batch(outputs, trainer.checkpointer.has_stepped())
        trainer._logger_connector.update_train_step_metrics()
        return True

    def _optimize(self, arguments: OrderedDict[str, Any] | None, batch: Any, index: int) -> dict[str, Any]:
        """Lightning's own: `training_step`, backward and the optimiser, through our strategy."""
        trainer, arguments = self.trainer, arguments or self._build_kwargs(OrderedDict(), batch, index)
        with trainer.profiler.profile("run_training_batch"):
            if trainer.lightning_module.automatic_optimization:
                return self.automatic_optimization.run(trainer.optimizers[0], index, arguments)
            return self.manual_optimization.run(arguments)

    def _should_validate(self, fetcher: Fetcher) -> bool:
        trainer = self.trainer
        if fetcher.done and self._fetches:
            return self._should_check_val_epoch()
        is_due = self._should_check_val_fx(fetcher)
        return is_due if trainer._val_check_time_interval is None else trainer.ranks.broadcast(is_due)

    def _after_batch(self, validates: bool) -> None:
        trainer = self.trainer
        if validates:
            trainer.validating, first_batch = True, trainer._logger_connector._first_loop_iter
            if not self._should_accumulate():
                call._call_lightning_module_hook(trainer, "on_validation_model_zero_grad")
            with trainer.checkpointer.validating() if trainer.checkpointer else nullcontext():
                self.val_loop.run()
            trainer.training, trainer._logger_connector._first_loop_iter = True, first_batch
        self.update_lr_schedulers("step", update_plateau_schedulers=True)
        if not self._should_accumulate():
            self._batches_that_stepped += 1
        self._save_loggers_on_train_batch_end()


class SkipsSteps:
    """Lightning takes None for a step without a loss, but only on one device."""

    trainer: "ExactTrainer"
    output_result_cls: Any

    def _training_step(self, kwargs: dict[str, Any]) -> Any:
        output = call._call_strategy_hook(self.trainer, "training_step", *kwargs.values())
        self.trainer.strategy.post_training_step()
        return self.output_result_cls.from_training_step_output(output, self.trainer.accumulate_grad_batches)


class CountsBatches:
    """Under manual optimisation, Lightning counts each optimiser's steps."""

    optim_step_progress: Any

    def _on_before_step(self) -> None:
        pass

    _on_after_step = _on_before_step

    def on_run_end(self) -> dict[str, Any]:
        self.optim_step_progress.increment_ready()
        self.optim_step_progress.increment_completed()
        return super().on_run_end()  # type: ignore[misc]
