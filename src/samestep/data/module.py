"""The datamodule, which gives Lightning a `Loader` for each of a run's sources."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from pytorch_lightning import LightningDataModule

from samestep.data.combine import Combination
from samestep.data.loader import Loader
from samestep.data.source import Source
from samestep.data.splits import Data, hook, unwrapped
from samestep.system.devices.virtual import VirtualDevices


@dataclass
class OfDataModule(Data):
    """What a run has read if `dataset._target_` is a `LightningDataModule`. Its splits show only in a fit."""

    datamodule: LightningDataModule | None = None


@dataclass
class Sources:
    """Everything that a run reads: the combined training sources, and a source for each evaluation set."""

    train: Combination | None = None
    val: list[Source] = field(default_factory=list)
    test: list[Source] = field(default_factory=list)
    datamodule: LightningDataModule | None = None  # the user's, in place of all these

    def all(self) -> list[Source]:
        return [*(self.train.sources if self.train else []), *self.val, *self.test]

    def prepare(self) -> None:
        """Call `prepare_data` once on each data set, also where several splits are subsets of one."""
        datasets = [unwrapped(source.dataset)[0] for source in self.all()]
        for dataset in {id(dataset): dataset for dataset in datasets}.values():
            hook(dataset, "prepare_data")()


class DataModule(LightningDataModule):
    """Its loaders cut each batch for `devices`. `reload(epoch)` gives the sources of a later epoch's loaders."""

    is_machinery = True

    def __init__(
        self,
        sources: Sources,
        seed: int = 0,
        devices: VirtualDevices = VirtualDevices(),
        num_workers: int | None = None,
        replace_bad: bool = False,
        reload: Callable[[int], Sources] | None = None,
        pin_memory: bool = True,
    ) -> None:
        super().__init__()
        self.sources, self.seed, self.devices = sources, seed, devices
        self.num_workers, self.replace_bad = num_workers, replace_bad
        self.reload, self.pin_memory = reload, pin_memory

    def _sources_now(self) -> Sources:
        trainer: Any = self.trainer
        if self.reload and trainer.reload_dataloaders_every_n_epochs and trainer.current_epoch:
            return self.reload(trainer.current_epoch)
        return self.sources

    def train_dataloader(self) -> Loader:
        combination = self._sources_now().train
        assert combination is not None
        return self._loader(combination, training=True)

    def val_dataloader(self) -> list[Loader]:
        return [self._loader(Combination(source), training=False) for source in self._sources_now().val]

    def test_dataloader(self) -> list[Loader]:
        return [self._loader(Combination(source), training=False) for source in self.sources.test]

    predict_dataloader = test_dataloader

    def _loader(self, combination: Combination, training: bool) -> Loader:
        trainer: Any = self.trainer
        return Loader(
            combination,
            (self.seed, "train" if training else "evaluate"),
            self.devices,
            training,
            self.num_workers,
            replace_bad=self.replace_bad and (training or combination.is_streamed),
            pin_memory=self.pin_memory and trainer.strategy.root_device.type == "cuda",
            repeat_first_epoch=training and bool(trainer.overfit_batches),
        )
