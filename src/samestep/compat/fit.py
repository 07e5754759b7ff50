"""`samestep.fit`: exact resume for a plain Lightning script."""

import logging
import os
from argparse import Namespace
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import replace
from functools import cache, cached_property
from os import PathLike
from pathlib import Path
from typing import Any

import torch
from pytorch_lightning import Callback, LightningDataModule, LightningModule, Trainer
from pytorch_lightning.callbacks import Timer
from pytorch_lightning.utilities import CombinedLoader, rank_zero_info
from pytorch_lightning.utilities.model_helpers import is_overridden
from pytorch_lightning.utilities.seed import isolate_rng
from torch.utils.data import DistributedSampler

from samestep import signals
from samestep.compat.loaders import ConcatLoader, convert
from samestep.config.types import VirtualCount, checked
from samestep.data.loader import Loader
from samestep.data.source import leaves
from samestep.elastic.ranks import Ranks, set_threads
from samestep.elastic.virtual import VirtualDevices
from samestep.errors import Stopped, UserError
from samestep.hooks import replaced
from samestep.reporting.history import History
from samestep.resume import internals, store
from samestep.resume.callback import ExactResume, Policy
from samestep.resume.state import Checkpoint, TrainingState
from samestep.turns.callback import OnVirtualDevices
from samestep.turns.internals import synchronises_batchnorm
from samestep.turns.obstacles import obstacle_in
from samestep.turns.record import choose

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
    virtual_devices: int | bool | None = None,
) -> None:
    """Like `trainer.fit`, with checkpoints in `folder` from which running the script again continues exactly.

    On SIGTERM, SIGINT or SIGUSR1 it saves, and exits with 128 + the signal's number. With
    `virtual_devices=N`, it trains as DDP would on N devices, and gives the same bits on any number of real ones.

    >>> from pytorch_lightning.demos.boring_classes import BoringModel
    >>> trainer = Trainer(max_steps=3, logger=False, enable_progress_bar=False, enable_model_summary=False)
    >>> loader = torch.utils.data.DataLoader(torch.randn(8, 32), batch_size=2)
    >>> samestep.fit(trainer, BoringModel(), loader, folder="checkpoints/demo")
    >>> torch.load("checkpoints/demo/last.ckpt")["global_step"]
    3
    """
    if isinstance(train_dataloaders, LightningDataModule):
        datamodule, train_dataloaders = train_dataloaders, None
    if trainer.reload_dataloaders_every_n_epochs:  # type: ignore[attr-defined]
        raise UserError(
            "samestep.fit plans all epochs from one loader: unset reload_dataloaders_every_n_epochs."
        )
    checked("virtual_devices", VirtualCount, virtual_devices)
    with ExitStack() as cleanup:
        if virtual_devices and "OMP_NUM_THREADS" not in os.environ:
            cleanup.callback(torch.set_num_threads, torch.get_num_threads())
            set_threads(fixed=True)
            os.environ["OMP_NUM_THREADS"] = "1"  # or Lightning would divide the cores among the ranks
            cleanup.callback(os.environ.pop, "OMP_NUM_THREADS")
        callbacks: list[Callback] = trainer.callbacks  # type: ignore[attr-defined]
        # Lightning's Timer ends a fit for good, and adds up the time of all its starts. Ours only stops it.
        limit = next((each.time_remaining() for each in callbacks if isinstance(each, Timer)), None)
        policy = Policy(
            every_n_steps=every_n_steps, every_n_seconds=every_n_seconds or None, max_seconds=limit
        )
        resume = _ScriptResume(Path(folder), policy, cleanup, virtual_devices)
        trainer.callbacks = resume.around([each for each in callbacks if not isinstance(each, Timer)])  # type: ignore[attr-defined]
        cleanup.callback(setattr, trainer, "callbacks", callbacks)

        # The loaders can be converted only once Lightning has started the ranks and has set up the user's
        # datamodule. It has no hook for that, so the user's own two hooks are wrapped for this one fit.
        for hook, given in (("train_dataloader", train_dataloaders), ("val_dataloader", val_dataloaders)):
            owner = datamodule if datamodule and is_overridden(hook, datamodule) else model
            if given is not None or is_overridden(hook, owner):
                original = getattr(owner, hook) if given is None else lambda given=given: given
                if hook == "train_dataloader":
                    resume.given_for_training = cache(original)
                cleanup.enter_context(replaced(owner, hook, resume.converting(hook, original)))
        try:
            with signals.deferred():
                trainer.fit(model, datamodule=datamodule)
        except Stopped as stop:
            raise SystemExit(stop.exit_code) from None


class _ScriptResume(ExactResume):
    """Finds its own checkpoint, which it can do only once Lightning has started the ranks."""

    given_for_training: Callable[[], Any]  # returns the user's own loaders

    def __init__(self, folder: Path, policy: Policy, cleanup: ExitStack, asked: int | bool | None) -> None:
        super().__init__(store.Store(folder), policy, TrainingState(), History())
        self.cleanup, self.asked = cleanup, asked
        self.turns = OnVirtualDevices(self.state.devices, say=rank_zero_info, script=True)

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        super().setup(trainer, pl_module, stage)
        self.store = store.Store(self.store.folder, self.ranks)
        self.ranks.on_rank_zero(lambda: self.cleanup.enter_context(store.locked(self.store.folder)))
        hparams = self.state.run = _comparable(pl_module.hparams)
        if path := self.store.newest():
            self.start = store.load(path)
            saved = TrainingState.of(self.start)
            old, earlier = saved.run, saved.devices.count if saved.devices.fixed else None
            if (self.asked or None) != earlier:
                raise UserError(
                    f"{path} was trained with virtual_devices={earlier}, and this script says {self.asked}. "
                    "Restore that, or use another folder."
                )
            self.state.devices = self.turns.observer.record = saved.devices
            changed = [
                f"{key}: {old.get(key)} -> {new}" for key, new in hparams.items() if old.get(key) != new
            ]
            if changed:
                raise UserError(
                    f"{path} has other hyperparameters ({'; '.join(changed)}). Use another folder."
                )
            if self.ranks.rank == 0:
                log.warning("Resuming from %s at step %d.", path, self.start["global_step"])

    def dump(self) -> Checkpoint:
        checkpoint = super().dump()
        # Hyperparameters may be any objects, and the script gives them again when it resumes.
        keys = {"hyper_parameters", "hparams_type", "datamodule_hyper_parameters", "datamodule_hparams_type"}
        return checkpoint | {key: _comparable(checkpoint[key]) for key in keys & checkpoint.keys()}

    def converting(self, hook: str, original: Callable[[], Any]) -> Callable[[], Any]:
        """A plain function, since callbacks make deep copies of the model with whatever its methods belong to."""
        if hook == "train_dataloader":
            return lambda: self._convert(self.given_for_training(), training=True)
        return lambda: self._validation_loaders(original)

    def _validation_loaders(self, make: Callable[[], Any]) -> Loader | list[Loader]:
        # The training loaders decide the devices. A sanity check comes before Lightning would make those, so
        # that must leave the generators as they are.
        with isolate_rng(include_cuda=False):
            _ = self._devices
        loaders = make()
        if isinstance(loaders, CombinedLoader) and internals.mode_of(loaders) == "sequential":
            loaders = loaders.iterables
        if isinstance(loaders, dict | list | tuple):
            return [self._convert(each, training=False) for _, each in leaves(loaders)]
        return self._convert(loaders, training=False)

    def _convert(self, given: Any, training: bool) -> Loader:
        loaders, mode, inner = _unpacked(given)
        devices = self._devices
        if not self._splits(loaders):
            devices = replace(devices, ranks=Ranks(), count=self.asked or 1)
        elif devices.ranks != self.ranks:  # only validation is split
            devices = replace(devices, ranks=self.ranks, count=self.asked or self.ranks.world_size)
        loader = convert(loaders, devices, self, mode, inner, training)
        self.cleanup.callback(loader.close)
        return loader

    def _splits(self, loaders: Any) -> bool:
        """Whether the ranks share these loaders' batches. Otherwise each does all the work alone."""
        samplers = [getattr(each, "sampler", None) for _, each in leaves(loaders)]
        by_user = any(isinstance(sampler, DistributedSampler) for sampler in samplers)
        return by_user or internals.splits_batches(self.trainer) or self.ranks.world_size == 1

    @cached_property
    def _devices(self) -> VirtualDevices:
        loaders, *_ = _unpacked(self.given_for_training())
        record, ranks = self.state.devices, self.ranks if self._splits(loaders) else Ranks()
        sizes = [getattr(each, "batch_size", None) for _, each in leaves(loaders)]
        # A script may divide a global batch size by the devices itself. Then each is one virtual device.
        earlier = record if sizes == record.batch_sizes else replace(record, count=0)
        record.batch_sizes = sizes
        obstacle = obstacle_in(self.trainer.lightning_module, synchronises_batchnorm(self.trainer))
        return choose(self.asked, ranks, earlier, obstacle, per_device=True)


def _unpacked(loaders: Any) -> tuple[Any, str, str]:
    """Plain nested DataLoaders, with the `mode` and `inner` of a `Combination`."""
    if isinstance(loaders, ConcatLoader):
        return loaders.loaders, "concat", loaders.mode
    if isinstance(loaders, CombinedLoader):
        return loaders.iterables, internals.mode_of(loaders), "min_size"
    return loaders, "max_size_cycle", "min_size"  # what nested loaders mean to Lightning


def _comparable(value: Any) -> Any:
    """Plain data as it is, and the name of its type for anything else."""
    value = store.plain(vars(value) if isinstance(value, Namespace) else value)
    if isinstance(value, dict):
        return {key: _comparable(entry) for key, entry in value.items()}
    if isinstance(value, list | tuple):
        return [_comparable(entry) for entry in value]
    return value if value is None or type(value) in (bool, int, float, str) else type(value).__name__
