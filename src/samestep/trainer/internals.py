"""A Trainer's rank and devices, and how it treats a script's loaders."""

from importlib import import_module
from pathlib import Path
from typing import Any

from pytorch_lightning import Trainer
from pytorch_lightning.utilities import CombinedLoader, rank_zero_only


def set_rank(rank: int) -> None:
    """Lightning reads the rank when it is imported, which is before the ranks are forked."""
    rank_zero_only.rank = rank  # type: ignore[attr-defined]


def rank() -> int:
    """As Lightning has read it from the environment, before any Trainer knows its own."""
    return rank_zero_only.rank  # type: ignore[attr-defined]


def start_method(trainer: Trainer) -> str:
    return getattr(trainer.strategy, "_start_method", "")


def move_to_devices(trainer: Any, accelerator: str, count: int, folder: Path) -> None:
    """For a trial: give a Trainer that has not run yet other devices, whose ranks exist already, and another folder."""
    old = trainer._accelerator_connector
    environments = import_module(f"{type(old).__module__.partition('.trainer.')[0]}.plugins.environments")
    environment = environments.TorchElasticEnvironment() if count > 1 else environments.LightningEnvironment()
    trainer._accelerator_connector = type(old)(
        devices=count,
        accelerator=accelerator,
        strategy="ddp" if count > 1 else "auto",
        plugins=[trainer.precision_plugin, environment],
        sync_batchnorm=old._layer_sync is not None,
        use_distributed_sampler=old.use_distributed_sampler,
    )
    trainer._default_root_dir = str(folder)


def mode_of(loader: CombinedLoader) -> str:
    return loader._mode


def splits_batches(trainer: Trainer) -> bool:
    return trainer._accelerator_connector.use_distributed_sampler
