"""`samestep.fit`: exact resume for a plain Lightning script."""

import logging
import os
import sys
from collections.abc import Callable
from contextlib import ExitStack, nullcontext
from dataclasses import replace
from functools import cached_property, partial
from os import PathLike
from pathlib import Path
from typing import Any

import torch
from pytorch_lightning import Callback, LightningDataModule, LightningModule, Trainer
from pytorch_lightning.utilities import rank_zero_info
from pytorch_lightning.utilities.seed import isolate_rng

from samestep import pulse, signals
from samestep.compat import refusals
from samestep.compat.loaders import ConcatLoader, convert, own_sampler, shards_by_rank
from samestep.config.types import Index, Seconds, VirtualCount, checked
from samestep.credentials import hidden
from samestep.data.loader import Loader
from samestep.data.source import is_stream, leaves
from samestep.elastic.ranks import Ranks, set_threads
from samestep.elastic.virtual import VirtualDevices
from samestep.errors import RunError, Stopped, UserError
from samestep.hooks import wrapped
from samestep.lightnings import has_hook, is_a
from samestep.remote import urls
from samestep.reporting import streams
from samestep.reporting.history import History
from samestep.resume import hyperparameters, migrations, store
from samestep.resume.background import Background
from samestep.resume.callback import ExactResume, Policy
from samestep.resume.internals import checkpoints, trainers
from samestep.resume.state import TrainingState
from samestep.turns.internals import synchronises_batchnorm
from samestep.turns.obstacles import obstacle_in
from samestep.turns.record import choose
from samestep.watchdog import STALL_TIMEOUT, STOP_TIMEOUT, Watchdog

log = logging.getLogger(__name__)


def fit(
    trainer: Trainer,
    model: LightningModule,
    train_dataloaders: Any = None,
    val_dataloaders: Any = None,
    datamodule: LightningDataModule | None = None,
    *,
    folder: str | PathLike[str],
    every_n_steps: int | None = None,
    every_n_seconds: float | None = 600,
    virtual_devices: int | None = None,
    stop_timeout: float | None = STOP_TIMEOUT,
    stall_timeout: float | None = STALL_TIMEOUT,
    background: Background = "auto",
) -> None:
    """Like `trainer.fit`, with checkpoints in `folder` from which running the script again continues exactly.

    On SIGTERM, SIGINT, SIGHUP or SIGUSR1 it saves, and exits with 128 + the signal's number. With
    `virtual_devices=N`, it trains as DDP would on N devices, and gives the same bits on any number of real ones.
    A script is ended `stop_timeout` seconds after a signal, and after `stall_timeout` seconds without a batch.
    `folder` may be a URL. With `background`, training goes on while a checkpoint is written; `auto` means where
    memory allows.

    >>> from pytorch_lightning.demos.boring_classes import BoringModel
    >>> trainer = Trainer(max_steps=3, logger=False, enable_progress_bar=False, enable_model_summary=False)
    >>> loader = torch.utils.data.DataLoader(torch.randn(8, 32), batch_size=2)
    >>> samestep.fit(trainer, BoringModel(), loader, folder="checkpoints/demo")
    >>> torch.load("checkpoints/demo/last.ckpt")["global_step"]
    3
    """
    if is_a(train_dataloaders, "LightningDataModule"):
        datamodule, train_dataloaders = train_dataloaders, None
    given = {"train_dataloader": train_dataloaders, "val_dataloader": val_dataloaders}
    policy = Policy(every_n_steps=every_n_steps, every_n_seconds=every_n_seconds or None)
    resume = _ScriptResume(urls.local_path(os.fspath(folder)), policy, virtual_devices)
    try:
        refusals.check(trainer, model)
        urls.check("folder", folder)
        policy.background = checked("background", Background, background)
        checked("virtual_devices", VirtualCount, virtual_devices)
        checked("every_n_steps", Index | None, every_n_steps)
        policy.stop_timeout = checked("stop_timeout", Seconds | None, stop_timeout)
        stall_timeout = checked("stall_timeout", Seconds | None, stall_timeout)
        watchdog = Watchdog(policy.stop_timeout, stall_timeout, keys=("stop_timeout", "stall_timeout"))
        is_interactive = (
            hasattr(sys, "ps1") or "ipykernel" in sys.modules
        )  # where ending the process would lose work
        watching = nullcontext() if is_interactive else watchdog.watching_this_process(trainers.rank())
        if datamodule and any(each is not None for each in given.values()):
            raise UserError("samestep.fit got both loaders and a datamodule. Pass one or the other.")
        if trainer.fast_dev_run:  # type: ignore[attr-defined]
            # It leaves no checkpoint.
            return trainer.fit(model, train_dataloaders, val_dataloaders, datamodule)
        with streams.forgiving(), watching, resume.cleanup, signals.deferred():
            resume.attach(trainer, model, datamodule, given)
            trainer.fit(model, datamodule=datamodule)
    except Stopped as stop:
        if trainer.is_global_zero:
            at = resume.state.position
            saved = f"at step {at.step}, which is saved in {folder}" if at else "before the first step"
            with streams.forgiving():
                print(f"Stopped {saved}. Run the script again to continue.", file=sys.stderr)
        raise SystemExit(stop.exit_code) from None
    except RunError as error:
        refusals.show_without_traceback(error)
        raise


class _ScriptResume(ExactResume):
    """Finds its own checkpoint, which it can do only once Lightning has started the ranks."""

    def __init__(self, folder: Path, policy: Policy, asked: int | None) -> None:
        super().__init__(store.Store(folder), policy, TrainingState(), History())
        self.cleanup, self.asked = ExitStack(), asked
        self.turns.script, self.turns.observer.say = True, rank_zero_info
        self._make_training: Callable[[], Any] = list  # returns the user's own loaders
        self._made_early: list[Any] = []
        self._in_use: dict[bool, list[Loader]] = {True: [], False: []}  # by whether they are for training

    def attach(self, trainer: Any, model: Any, datamodule: Any, given: dict[str, Any]) -> None:
        """Until `cleanup` closes."""
        cleanup = self.cleanup
        if self.asked and "OMP_NUM_THREADS" not in os.environ:
            cleanup.callback(torch.set_num_threads, torch.get_num_threads())
            set_threads(fixed=True)
            os.environ["OMP_NUM_THREADS"] = "1"  # or Lightning would divide the cores among the ranks
            cleanup.callback(os.environ.pop, "OMP_NUM_THREADS")
        # Lightning's Timer ends a fit for good, and adds up the time of all its starts. Ours only stops it.
        timers = [
            each
            for each in trainer.callbacks
            if is_a(each, "callbacks.Timer") and each.time_remaining() is not None
        ]
        self.policy.max_seconds = min((each.time_remaining() for each in timers), default=None)
        trainer.callbacks = self.around([each for each in trainer.callbacks if each not in timers])
        # The model's `configure_callbacks` may add some, which must stay.
        cleanup.callback(
            lambda: setattr(trainer, "callbacks", [*filter(self._is_users, trainer.callbacks), *timers])
        )
        cleanup.enter_context(checkpoints.without_own_resume(trainer))
        for training in self._in_use:
            cleanup.callback(self._close, training)

        # The loaders can be converted only once Lightning has started the ranks and has set up the user's
        # datamodule. It has no hook for that, so the user's own two hooks are wrapped for this one fit.
        for hook, loaders in given.items():
            owner = datamodule if datamodule and has_hook(datamodule, hook) else model
            if loaders is None and not has_hook(owner, hook):
                continue
            make = getattr(owner, hook) if loaders is None else lambda loaders=loaders: loaders
            if hook == "train_dataloader":
                self._make_training = make
                cleanup.enter_context(wrapped(owner, hook, lambda _: self._training_loader()))
            else:
                cleanup.enter_context(wrapped(owner, hook, partial(self._validation_loaders, make)))

    def _is_users(self, callback: Callback) -> bool:
        return not isinstance(callback, tuple(map(type, self.around([]))))

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        super().setup(trainer, pl_module, stage)
        refusals.check_callbacks(trainer.callbacks)  # type: ignore[attr-defined]
        self.store = store.Store(self.store.folder, self.ranks)
        lock = store.locked(self.store.folder, upload_patience=self.policy.upload_patience)
        self.ranks.on_rank_zero(lambda: self.cleanup.enter_context(lock))
        self.state.run = hidden(hyperparameters.described(pl_module.hparams))
        if not (path := self.store.newest()):
            migrations.refuse_false(self.asked)
            return
        self.start = self.store.load_start(path)
        saved = TrainingState.of(self.start)
        if not saved.position:
            raise UserError(f"{path} was not written by samestep.fit. Give it a folder of its own.")
        earlier = saved.devices.count if saved.devices.fixed else None
        if (self.asked or None) != earlier:
            raise UserError(
                f"{path} was trained with virtual_devices={earlier}, and this script says {self.asked}. "
                "Restore that, or use another folder."
            )
        if changed := hyperparameters.changes(saved.run, pl_module.hparams):
            raise UserError(f"{path} has other hyperparameters ({'; '.join(changed)}). Use another folder.")
        self.state.devices = self.turns.observer.record = saved.devices
        self.state.pads_epochs, self.state.cuts_parts_again = saved.pads_epochs, saved.cuts_parts_again
        if self.ranks.rank == 0:
            log.warning("Resuming from %s at step %d.", urls.shown(path), self.start["global_step"])

    def on_exception(self, trainer: Trainer, pl_module: LightningModule, exception: BaseException) -> None:
        if isinstance(exception, Stopped):
            trainers.let_ranks_exit(trainer)
        super().on_exception(trainer, pl_module, exception)

    def _training_loader(self) -> Loader:
        pulse.rest()
        _ = self._devices
        self._close(training=True)
        return self._convert(
            self._made_early.pop() if self._made_early else self._make_training(), training=True
        )

    def _validation_loaders(self, make: Callable[[], Any], _: Any) -> Loader | list[Loader]:
        pulse.rest()
        # The training loaders decide the devices. A sanity check comes before Lightning would make those, so
        # that must leave the generators as they are.
        with isolate_rng(include_cuda=False):
            _ = self._devices
        self._close(training=False)
        loaders = make()
        if is_a(loaders, "utilities.CombinedLoader") and trainers.mode_of(loaders) == "sequential":
            loaders = loaders.iterables
        if isinstance(loaders, dict | list | tuple):
            return [self._convert(each, training=False) for _, each in leaves(loaders)]
        return self._convert(loaders, training=False)

    def _close(self, training: bool) -> None:
        while self._in_use[training]:
            self._in_use[training].pop().close()

    def _convert(self, given: Any, training: bool) -> Loader:
        loaders, mode, inner = _unpacked(given)
        devices = self._devices
        if not self._splits(loaders):
            devices = replace(devices, ranks=Ranks(), count=self.asked or 1)
        elif devices.ranks != self.ranks:  # only validation is split
            devices = replace(devices, ranks=self.ranks, count=self.asked or self.ranks.world_size)
        shards = self.state.cuts_parts_again and trainers.splits_batches(self.trainer)
        loader = convert(loaders, devices, self, mode, inner, training, shards, self.state.pads_epochs)
        if self.trainer.overfit_batches:  # type: ignore[attr-defined]
            loader.overfit()
        self._in_use[training].append(loader)
        return loader

    def _splits(self, loaders: Any) -> bool:
        """Whether the ranks share these loaders' batches. Otherwise each follows its own sampler."""
        by_user = any(shards_by_rank(own_sampler(each)) for _, each in leaves(loaders))
        has_lanes = any(is_stream(getattr(each, "dataset", None)) for _, each in leaves(loaders))
        return by_user or has_lanes or trainers.splits_batches(self.trainer) or self.ranks.world_size == 1

    @cached_property
    def _devices(self) -> VirtualDevices:
        self._made_early.append(self._make_training())
        loaders, *_ = _unpacked(self._made_early[0])
        record, ranks = self.state.devices, self.ranks if self._splits(loaders) else Ranks()
        sizes = [getattr(each, "batch_size", None) for _, each in leaves(loaders)]
        # A script may divide a global batch size by the devices itself. Then each is one virtual device.
        earlier = record if sizes == record.batch_sizes else replace(record, count=0)
        record.batch_sizes = sizes
        obstacle = obstacle_in(self.trainer.lightning_module, synchronises_batchnorm(self.trainer))
        return choose(self.asked, ranks, earlier, obstacle, keeps_count=True)


def _unpacked(loaders: Any) -> tuple[Any, str, str]:
    """Plain nested DataLoaders, with the `mode` and `inner` of a `Combination`."""
    if isinstance(loaders, ConcatLoader):
        return loaders.loaders, "concat", loaders.mode
    if is_a(loaders, "utilities.CombinedLoader"):
        return loaders.iterables, trainers.mode_of(loaders), "min_size"
    return loaders, "max_size_cycle", "min_size"  # what nested loaders mean to Lightning
