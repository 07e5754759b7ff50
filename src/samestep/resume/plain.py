"""Exact resume for a plain Lightning script."""

import logging
from argparse import Namespace
from collections.abc import Callable
from contextlib import ExitStack
from os import PathLike
from pathlib import Path
from typing import Any

from pytorch_lightning import Callback, LightningDataModule, LightningModule, Trainer
from pytorch_lightning.callbacks import Timer
from pytorch_lightning.utilities import CombinedLoader
from pytorch_lightning.utilities.model_helpers import is_overridden
from torch.utils.data import DistributedSampler

from samestep.data.loader import Loader
from samestep.data.plain import ConcatLoader, planned
from samestep.data.ranks import Ranks
from samestep.data.source import leaves
from samestep.errors import Stopped, UserError
from samestep.resume import internals, signals, store
from samestep.resume.callback import Cadence, ExactResume
from samestep.resume.store import KEY, Checkpoint, Store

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
) -> None:
    """`trainer.fit`, with checkpoints in `folder` from which running the script again continues exactly.

    On SIGTERM, SIGINT or SIGUSR1 it saves and exits with 128 + the signal.
    """
    if isinstance(train_dataloaders, LightningDataModule):
        datamodule, train_dataloaders = train_dataloaders, None
    if trainer.reload_dataloaders_every_n_epochs:  # type: ignore[attr-defined]
        raise UserError(
            "samestep.fit plans every epoch from one loader: unset reload_dataloaders_every_n_epochs."
        )
    with ExitStack() as cleanup:
        for hook, given in (("train_dataloader", train_dataloaders), ("val_dataloader", val_dataloaders)):
            owner = datamodule if datamodule and is_overridden(hook, datamodule) else model
            if given is not None or is_overridden(hook, owner):
                original = getattr(owner, hook) if given is None else lambda given=given: given
                setattr(owner, hook, _planning(original, hook == "train_dataloader", trainer, cleanup))
                cleanup.callback(delattr, owner, hook)
        own: list[Callback] = trainer.callbacks  # type: ignore[attr-defined]
        # Lightning's timer ends a fit for good, and adds up the time of all its starts.
        limit = next((each.time_remaining() for each in own if isinstance(each, Timer)), None)
        resume = _FolderResume(Store(Path(folder)), Cadence(True, every_n_steps, every_n_seconds, limit))
        resume.cleanup = cleanup
        cleanup.callback(setattr, trainer, "callbacks", own)
        trainer.callbacks = resume.around([each for each in own if not isinstance(each, Timer)])  # type: ignore[attr-defined]
        try:
            with signals.deferred():
                trainer.fit(model, datamodule=datamodule)
                if late := signals.requested():
                    raise Stopped(late)
        except Stopped as stop:
            raise SystemExit(stop.exit_code) from None


def _planning(
    original: Callable[[], Any], training: bool, trainer: Trainer, cleanup: ExitStack
) -> Callable[[], Any]:
    def plan(loaders: Any) -> Loader:
        mode, inner = "max_size_cycle", "min_size"  # Lightning's meaning of nested loaders
        if isinstance(loaders, ConcatLoader):
            loaders, mode, inner = loaders.loaders, "concat", loaders.mode
        elif isinstance(loaders, CombinedLoader):
            loaders, mode = loaders.iterables, internals.mode_of(loaders)
        by_hand = any(
            isinstance(getattr(each, "sampler", None), DistributedSampler) for _, each in leaves(loaders)
        )
        split = by_hand or internals.splits_batches(trainer)
        ranks = Ranks(trainer.global_rank, trainer.world_size) if split else Ranks()
        loader = planned(loaders, ranks, mode, inner, "train" if training else "evaluate")
        cleanup.callback(loader.close)
        return loader

    def hook() -> Any:
        loaders = original()
        if (
            isinstance(loaders, CombinedLoader)
            and not training
            and internals.mode_of(loaders) == "sequential"
        ):
            loaders = loaders.iterables
        if training or not isinstance(loaders, dict | list | tuple):
            return plan(loaders)
        return [plan(each) for _, each in leaves(loaders)]

    return hook


class _FolderResume(ExactResume):
    """Finds its own checkpoint, which it can do only once Lightning has started the ranks."""

    cleanup: ExitStack

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        super().setup(trainer, pl_module, stage)

        def claim() -> Path | None:
            self.checkpoints.folder.mkdir(parents=True, exist_ok=True)
            self.cleanup.enter_context(store.locked(self.checkpoints.folder))
            return self.checkpoints.newest()

        self.about = {name: _comparable(value) for name, value in pl_module.hparams.items()}
        if path := self.ranks.on_leader(claim):
            self.start = store.load(path)
            before = self.start[KEY]["run"]
            if changed := [
                f"{k}: {before.get(k)} -> {v}" for k, v in self.about.items() if before.get(k) != v
            ]:
                raise UserError(
                    f"{path} has other hyperparameters ({'; '.join(changed)}). Use another folder."
                )
            if self.ranks.leads:
                log.warning("Resuming from %s at step %d.", path, self.start["global_step"])

    def dump(self) -> Checkpoint:
        checkpoint = super().dump()
        # They may be any objects, and the script gives them again when it resumes.
        for key in (
            "hyper_parameters",
            "datamodule_hyper_parameters",
            "hparams_type",
            "datamodule_hparams_type",
        ):
            if key in checkpoint:
                checkpoint[key] = _comparable(checkpoint[key])
        return checkpoint


def _comparable(value: Any) -> Any:
    """Plain data as it is, and the name of its type for anything else."""
    value = store.plain(vars(value) if isinstance(value, Namespace) else value)
    if isinstance(value, dict):
        return {key: _comparable(entry) for key, entry in value.items()}
    if isinstance(value, list | tuple):
        return [_comparable(entry) for entry in value]
    return value if value is None or type(value) in (bool, int, float, str) else type(value).__name__
