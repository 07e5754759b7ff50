"""`samestep.fit`: exact resume for a plain Lightning script."""

import logging
import os
import sys
from collections.abc import Callable
from contextlib import ExitStack, nullcontext
from fractions import Fraction
from functools import partial
from os import PathLike
from pathlib import Path
from typing import Any

import torch
from pytorch_lightning import Callback, LightningDataModule, LightningModule, Trainer
from pytorch_lightning.utilities import rank_zero_info

from samestep import memory, pulse, signals
from samestep.compat import refusals
from samestep.compat.loaders import (
    ConcatLoader,
    Conversion,
    convert,
    is_plainly_distributed,
    own_sampler,
    shards_by_rank,
)
from samestep.compat.per_device import made_for_each
from samestep.config.types import Index, Seconds, VirtualCount, checked
from samestep.credentials import hidden
from samestep.data.loader import Loader
from samestep.data.source import is_stream, leaves
from samestep.elastic import world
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
from samestep.resume.state import KEY, TrainingState
from samestep.turns.record import warn_of_idle
from samestep.turns.strategy import Options, use_lockstep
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
    deterministic: bool = True,
) -> None:
    """Like `trainer.fit`, with checkpoints in `folder` from which running the script again continues exactly.

    On SIGTERM, SIGINT, SIGHUP or SIGUSR1 it saves, and exits with 128 + the signal's number. It trains as DDP
    would on the devices of its first start, or on `virtual_devices`, and gives the same bits on any number of real
    ones. `deterministic=False` gives that up, for the fastest kernels.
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
        if trainer.strategy.root_device.type == "cpu":
            memory.keep_freed()
        with streams.forgiving(), watching, resume.cleanup, signals.deferred():
            resume.attach(trainer, model, datamodule, given, checked("deterministic", bool, deterministic))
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
        self._scale: Fraction | int = 1  # see `Conversion`
        self._in_use: dict[bool, list[Loader]] = {True: [], False: []}  # by whether they are for training

    def attach(
        self, trainer: Any, model: Any, datamodule: Any, given: dict[str, Any], deterministic: bool
    ) -> None:
        """Until `cleanup` closes."""
        cleanup = self.cleanup
        way_out = "samestep.fit(..., deterministic=False)"
        self.options = Options(partial(self.virtual_devices, trainer), deterministic, way_out, rank_zero_info)
        use_lockstep(trainer, self.options, cleanup)
        cleanup.callback(torch.set_num_threads, torch.get_num_threads())
        if self.asked and "OMP_NUM_THREADS" not in os.environ:
            set_threads(named=True)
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
            ours = self._training_loader if hook == "train_dataloader" else self._validation_loaders
            cleanup.enter_context(wrapped(owner, hook, partial(ours, make)))

    def _is_users(self, callback: Callback) -> bool:
        return not isinstance(callback, tuple(map(type, self.around([]))))

    def virtual_devices(self, trainer: Any) -> VirtualDevices:
        """The strategy asks once it has started the ranks, before the user's `setup`."""
        refusals.check_callbacks(trainer.callbacks)
        self.trainer, self.ranks = trainer, Ranks(trainer.global_rank, trainer.world_size)
        self.store = store.Store(self.store.folder, self.ranks)
        lock = store.locked(self.store.folder, upload_patience=self.policy.upload_patience)
        self.ranks.on_rank_zero(lambda: self.cleanup.enter_context(lock))
        if path := self.store.newest():
            self._continue(path)
        else:
            migrations.refuse_false(self.asked)
        record = self.state.devices
        record.choose(self.asked, self.ranks.world_size)
        way_out = (
            f"To use all, start anew in another folder, with virtual_devices={self.ranks.world_size} or none."
        )
        warn_of_idle(record.count, self.ranks, way_out)
        self.devices = record.devices(self.ranks, self.options.deterministic)
        return self.devices

    def _continue(self, path: Path) -> None:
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
        self._path, self.state.devices = path, saved.devices
        self.state.pads_epochs, self.state.cuts_parts_again = saved.pads_epochs, saved.cuts_parts_again
        self.state.sets_up_by_ranks = self.options.sets_up_by_ranks = saved.sets_up_by_ranks
        if not (saved.devices.ranks or saved.devices.fixed or trainers.splits_batches(self.trainer)):
            migrations.with_a_device_per_rank(self.start[KEY], saved.devices)

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        super().setup(trainer, pl_module, stage)
        self.state.run = hidden(hyperparameters.described(pl_module.hparams))
        if not self.start:
            return
        if changed := hyperparameters.changes(TrainingState.of(self.start).run, pl_module.hparams):
            raise UserError(
                f"{self._path} has other hyperparameters ({'; '.join(changed)}). Use another folder."
            )
        if self.ranks.rank == 0:
            log.warning("Resuming from %s at step %d.", urls.shown(self._path), self.start["global_step"])

    def on_exception(self, trainer: Trainer, pl_module: LightningModule, exception: BaseException) -> None:
        if isinstance(exception, Stopped):
            trainers.let_ranks_exit(trainer)
        super().on_exception(trainer, pl_module, exception)

    def _training_loader(self, make: Callable[[], Any], _: Any) -> Loader:
        pulse.rest()
        self._close(training=True)
        by_turn, is_by_rank = self._made(make)
        sizes = [
            getattr(each, "batch_size", None)
            for _, each in leaves(_unpacked(next(iter(by_turn.values())))[0])
        ]
        record = self.state.devices
        if not record.ranks:
            record.batch_sizes = record.batch_sizes or sizes
            record.ranks = record.count if self.state.sets_up_by_ranks else self.ranks.world_size
        # A script may divide a global batch size by its real devices, outside any hook.
        is_divided = sizes != record.batch_sizes and [
            size and size * self.ranks.world_size for size in sizes
        ] == [size and size * record.ranks for size in record.batch_sizes]
        return self._convert(
            by_turn, is_by_rank, True, Fraction(self.ranks.world_size, record.ranks) if is_divided else 1
        )

    def _validation_loaders(self, make: Callable[[], Any], _: Any) -> Loader | list[Loader]:
        pulse.rest()
        self._close(training=False)
        by_turn, is_by_rank = self._made(make)
        for turn, loaders in by_turn.items():
            if is_a(loaders, "utilities.CombinedLoader") and trainers.mode_of(loaders) == "sequential":
                by_turn[turn] = loaders.iterables
        if not isinstance(next(iter(by_turn.values())), dict | list | tuple):
            return self._convert(by_turn, is_by_rank, False, self._scale)
        alike = zip(*([each for _, each in leaves(loaders)] for loaders in by_turn.values()), strict=True)
        return [
            self._convert(dict(zip(by_turn, each, strict=True)), is_by_rank, False, self._scale)
            for each in alike
        ]

    def _close(self, training: bool) -> None:
        while self._in_use[training]:
            self._in_use[training].pop().close()

    def _made(self, make: Callable[[], Any]) -> tuple[dict[int, Any], bool]:
        """The user's loaders by turn, and whether each virtual device follows its own."""
        groups, state = self.trainer.strategy.between.groups, self.state  # type: ignore[attr-defined]
        if state.sets_up_by_ranks:
            with world.showing_the_real():
                by_turn, has_read = dict.fromkeys(self.devices.turns, make()), False
        else:
            by_turn, has_read = made_for_each(groups, make)
        flat = [each for _, each in leaves(_unpacked(next(iter(by_turn.values())))[0])]
        has_lanes = any(is_stream(getattr(each, "dataset", None)) for each in flat)
        if self.devices.count == 1 or has_lanes:
            return by_turn, False
        if any(shards_by_rank(own_sampler(each)) for each in flat):  # one made outside the hook is dealt anew
            return by_turn, has_read and not all(map(is_plainly_distributed, flat))
        is_whole = not trainers.splits_batches(self.trainer) and not (
            state.sets_up_by_ranks and state.devices.fixed
        )
        return by_turn, has_read or groups.setup_read_the_rank or is_whole

    def _convert(
        self, by_turn: dict[int, Any], is_by_rank: bool, training: bool, scale: Fraction | int
    ) -> Loader:
        unpacked = {turn: _unpacked(each) for turn, each in by_turn.items()}
        loaders, mode, inner = unpacked[self.devices.turns[0]]
        again = self.state.cuts_parts_again and trainers.splits_batches(self.trainer)
        how = Conversion(self.devices, self.ranks, again, self.state.pads_epochs, scale)
        own = {turn: each[0] for turn, each in unpacked.items()} if is_by_rank else {}
        self._scale = scale
        with world.showing_the_real():
            loader = convert(loaders, how, self, mode, inner, training, own)
        if self.trainer.overfit_batches:  # type: ignore[attr-defined]
            loader.overfit()
        self._in_use[training].append(loader)
        return loader


def _unpacked(loaders: Any) -> tuple[Any, str, str]:
    """Plain nested DataLoaders, with the `mode` and `inner` of a `Combination`."""
    if isinstance(loaders, ConcatLoader):
        return loaders.loaders, "concat", loaders.mode
    if is_a(loaders, "utilities.CombinedLoader"):
        return loaders.iterables, trainers.mode_of(loaders), "min_size"
    return loaders, "max_size_cycle", "min_size"  # what nested loaders mean to Lightning
