"""`samestep.fit`: exact resume for a plain Lightning script."""

import logging
import os
import sys
from contextlib import ExitStack, nullcontext
from functools import partial
from os import PathLike
from pathlib import Path
from typing import Any

import torch
from pytorch_lightning import Callback, LightningDataModule, LightningModule, Trainer
from pytorch_lightning.utilities import rank_zero_info

from samestep import memory, signals
from samestep.compat import refusals
from samestep.compat.loader_hooks import LoaderHooks
from samestep.config.types import Index, Seconds, VirtualCount, checked
from samestep.credentials import hidden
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

    def attach(
        self, trainer: Any, model: Any, datamodule: Any, given: dict[str, Any], deterministic: bool
    ) -> None:
        """Until `cleanup` closes."""
        cleanup = self.cleanup
        way_out = "samestep.fit(..., deterministic=False)"
        self.options = Options(partial(self.virtual_devices, trainer), deterministic, way_out, rank_zero_info)
        self.options.judges_setup = False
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
        hooks = LoaderHooks(trainer, self)
        cleanup.callback(hooks.close)

        # The loaders can be converted only once Lightning has started the ranks and has set up the user's
        # datamodule. It has no hook for that, so the user's own two hooks are wrapped for this one fit.
        for hook, loaders in given.items():
            owner = datamodule if datamodule and has_hook(datamodule, hook) else model
            if loaders is None and not has_hook(owner, hook):
                continue
            make = getattr(owner, hook) if loaders is None else lambda loaders=loaders: loaders
            ours = hooks.for_training if hook == "train_dataloader" else hooks.for_validation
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
        return record.devices(self.ranks, self.options.deterministic)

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
