"""The one datamodule."""

from collections.abc import Mapping
from typing import Any

from pytorch_lightning import LightningDataModule

from samestep.data.combine import Combination
from samestep.data.loader import Loader
from samestep.data.ranks import Ranks
from samestep.data.samplers import SequentialSampler
from samestep.data.source import Source, collate_of, require_indexed, unwrapped


class DataModule(LightningDataModule):
    """Serves a combination of training sources, and evaluation sets in order, without padding.

    `val` and `test` are a data set, a dict of them or None. `batch_size` is their global batch. With
    `split=False` every rank sees every row.
    """

    def __init__(
        self,
        train: Combination | None,
        val: Any = None,
        test: Any = None,
        *,
        batch_size: int,
        seed: int = 0,
        split: bool = True,
        num_workers: int | None = None,
        replace_bad: bool = False,
    ) -> None:
        super().__init__()
        self.train, self.seed, self.split = train, seed, split
        self.num_workers, self.replace_bad = num_workers, replace_bad
        self.sets = {"val": _in_order("val", val, batch_size), "test": _in_order("test", test, batch_size)}
        self.loaders: dict[str, list[Loader]] = {}
        self.prepared = False

    @property
    def sources(self) -> list[Source]:
        return [*(self.train.sources if self.train else []), *self.sets["val"], *self.sets["test"]]

    def prepare_data(self) -> None:
        if not self.prepared:
            datasets = [unwrapped(source.dataset)[0] for source in self.sources]
            for dataset in {id(dataset): dataset for dataset in datasets}.values():
                getattr(dataset, "prepare_data", lambda: None)()
            self.prepared = True

    def train_dataloader(self) -> Loader:
        trainer = self.trainer
        assert trainer is not None and self.train is not None
        if "train" not in self.loaders:
            overfit = bool(trainer.overfit_batches)  # type: ignore[attr-defined]
            loader = self._loader(
                self.train, "train", replace_bad=self.replace_bad, repeat_first_epoch=overfit
            )
            loader.position = lambda: (trainer.current_epoch, 0)
            self.loaders["train"] = [loader]
        return self.loaders["train"][0]

    def val_dataloader(self) -> list[Loader]:
        return self._evaluation("val")

    def test_dataloader(self) -> list[Loader]:
        return self._evaluation("test")

    def predict_dataloader(self) -> list[Loader]:
        return self._evaluation("test")

    def teardown(self, stage: str = "") -> None:
        for loaders in self.loaders.values():
            for loader in loaders:
                loader.close()
        self.loaders = {}

    def on_exception(self, exception: BaseException) -> None:
        self.teardown()

    def _evaluation(self, name: str) -> list[Loader]:
        if name not in self.loaders:
            self.loaders[name] = [self._loader(Combination(source), "evaluate") for source in self.sets[name]]
        return self.loaders[name]

    def _loader(self, combination: Combination, purpose: str, **options: Any) -> Loader:
        assert self.trainer is not None
        return Loader(
            combination,
            (self.seed, purpose),
            Ranks(self.trainer.global_rank, self.trainer.world_size) if self.split else Ranks(),
            num_workers=self.num_workers,
            pin_memory=self.trainer.strategy.root_device.type == "cuda",
            **options,
        )


def _in_order(split: str, sets: Any, batch_size: int) -> list[Source]:
    """A source for each evaluation set, named `val` or `val/<its key>`."""
    named = (
        {f"{split}/{key}": value for key, value in sets.items()}
        if isinstance(sets, Mapping)
        else {split: sets}
    )
    sources = []
    for name, dataset in named.items():
        if dataset is not None:
            require_indexed(f"The split {name!r}", dataset)
            collate = collate_of(dataset)
            sources.append(Source(name, dataset, SequentialSampler(len(dataset), batch_size), collate))
    return sources
