"""The datamodule, which gives Lightning a `Loader` for each of a run's sources."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any

from pytorch_lightning import LightningDataModule

from samestep.data.combine import Combination
from samestep.data.loader import Loader, Supervisor
from samestep.data.source import Source
from samestep.data.splits import hook, unwrapped
from samestep.elastic.ranks import Ranks
from samestep.elastic.virtual import VirtualDevices


@dataclass
class Sources:
    """Everything that a run reads: the combined training sources, and a source for each evaluation set."""

    train: Combination | None = None
    val: list[Source] = field(default_factory=list)
    test: list[Source] = field(default_factory=list)

    def all(self) -> list[Source]:
        return [*(self.train.sources if self.train else []), *self.val, *self.test]

    def prepare(self) -> None:
        """Call `prepare_data` once on each data set, also where several splits are subsets of one."""
        datasets = [unwrapped(source.dataset)[0] for source in self.all()]
        for dataset in {id(dataset): dataset for dataset in datasets}.values():
            hook(dataset, "prepare_data")()


class DataModule(LightningDataModule):
    """Its loaders cut each batch for `devices`. By default each of the Trainer's ranks is one.

    `reload(epoch)` gives the sources when Lightning asks for loaders in a later epoch.
    """

    def __init__(
        self,
        sources: Sources,
        supervisor: Supervisor,
        seed: int = 0,
        devices: VirtualDevices | None = None,
        num_workers: int | None = None,
        replace_bad: bool = False,
        reload: Callable[[int], Sources] | None = None,
        pin_memory: bool = True,
    ) -> None:
        super().__init__()
        self.sources, self.supervisor, self.seed = sources, supervisor, seed
        self.devices, self.num_workers, self.replace_bad = devices, num_workers, replace_bad
        self.reload, self.pin_memory = reload, pin_memory
        self._loaders: list[Loader] = []

    def _sources_now(self, training: bool) -> Sources:
        trainer: Any = self.trainer
        if not (self.reload and trainer.reload_dataloaders_every_n_epochs and trainer.current_epoch):
            return self.sources
        for loader in [each for each in self._loaders if each.training == training]:
            self._loaders.remove(loader)
            loader.close()
        return self.reload(trainer.current_epoch)

    def train_dataloader(self) -> Loader:
        combination = self._sources_now(training=True).train
        assert combination is not None
        return self._loader(combination, training=True)

    def val_dataloader(self) -> list[Loader]:
        sources = self._sources_now(training=False).val
        return [self._loader(Combination(source), training=False) for source in sources]

    def test_dataloader(self) -> list[Loader]:
        return [self._loader(Combination(source), training=False) for source in self.sources.test]

    def predict_dataloader(self) -> list[Loader]:
        """Prediction takes no turns."""
        return [
            self._loader(Combination(source), training=False, turns=False) for source in self.sources.test
        ]

    def teardown(self, stage: str = "") -> None:
        while self._loaders:
            self._loaders.pop().close()

    def on_exception(self, exception: BaseException) -> None:
        self.teardown()

    def _loader(self, combination: Combination, training: bool, turns: bool = True) -> Loader:
        trainer: Any = self.trainer
        devices = self.devices or VirtualDevices(
            Ranks(trainer.global_rank, trainer.world_size), trainer.world_size
        )
        loader = Loader(
            combination,
            (self.seed, "train" if training else "evaluate"),
            devices if turns else replace(devices, count=devices.ranks.world_size),
            self.supervisor,
            training,
            self.num_workers,
            replace_bad=self.replace_bad and (training or combination.is_streamed),
            pin_memory=self.pin_memory and trainer.strategy.root_device.type == "cuda",
            repeat_first_epoch=training and bool(trainer.overfit_batches),
        )
        self._loaders.append(loader)
        return loader
