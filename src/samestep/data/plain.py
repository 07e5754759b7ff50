"""The same machinery for people who have plain torch `DataLoader`s."""

import copy
import os
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch.utils.data as torch_data
from pytorch_lightning.overrides.distributed import UnrepeatedDistributedSampler
from torch.utils.data import DataLoader, DistributedSampler

from samestep.data.combine import Combination
from samestep.data.foreign import TorchSampler
from samestep.data.keys import derive
from samestep.data.loader import Loader
from samestep.data.ranks import Ranks
from samestep.data.samplers import RandomSampler, SequentialSampler
from samestep.data.source import Source, leaves, mapped, name_of, require_indexed
from samestep.errors import UserError


def planned(loaders: Any, ranks: Ranks, mode: str, inner: str = "min_size", purpose: str = "train") -> Loader:
    """A `Loader` that yields what these nested `DataLoader`s would. Their batch sizes are per device."""
    seed = int(os.environ.get("PL_GLOBAL_SEED", 0))  # set by `seed_everything`; Lightning shuffles by it too
    sources = mapped(
        loaders, lambda place, loader: _source(name_of(place, purpose), loader, ranks.count, seed)
    )
    flat = [loader for _, loader in leaves(loaders)]
    return Loader(
        Combination(sources, mode, inner, seed),
        (seed, purpose),
        ranks,
        num_workers=max(loader.num_workers for loader in flat),
        persistent=all(loader.persistent_workers for loader in flat if loader.num_workers),
        pin_memory=any(loader.pin_memory for loader in flat),
        worker_init_fn=partial(
            _call_each, [loader.worker_init_fn for loader in flat if loader.worker_init_fn]
        ),
    )


def _source(name: str, loader: Any, devices: int, seed: int) -> Source:
    if not isinstance(loader, DataLoader):
        raise UserError(f"The loader {name!r} is a {type(loader).__name__}. Pass a torch DataLoader.")
    dataset: Any = loader.dataset
    require_indexed(f"The data set of {name!r}", dataset)
    seed = derive(seed, name)

    def fresh(sampler: Any) -> Callable[[], Any]:
        return partial(_copy, sampler, dataset)

    if loader.batch_sampler is None:  # batch_size=None: each sample is a batch
        one_by_one = TorchSampler(fresh(loader.sampler), 1, seed)
        return Source(name, dataset, one_by_one, partial(_alone, loader.collate_fn), deal=devices)
    if type(loader.batch_sampler) is not torch_data.BatchSampler:
        own = TorchSampler(fresh(loader.batch_sampler), 1, seed)
        return Source(name, dataset, own, loader.collate_fn, deal=devices)

    order: Any = loader.batch_sampler.sampler
    batch_size, drop_last = loader.batch_sampler.batch_size * devices, loader.batch_sampler.drop_last
    kind = type(order)
    whole = kind in (torch_data.RandomSampler, torch_data.SequentialSampler) and len(order) == len(dataset)
    if kind is DistributedSampler or (whole and not getattr(order, "replacement", False)):
        shuffled = order.shuffle if kind is DistributedSampler else kind is torch_data.RandomSampler
        sampler = (RandomSampler if shuffled else SequentialSampler)(
            len(dataset), batch_size, drop_last, seed
        )
        return Source(name, dataset, sampler, loader.collate_fn)
    batches = TorchSampler(fresh(torch_data.BatchSampler(order, batch_size, drop_last)), batch_size, seed)
    return Source(name, dataset, batches, loader.collate_fn)


def _copy(sampler: Any, dataset: Any) -> Any:
    return copy.deepcopy(sampler, {id(dataset): dataset})


def _alone(convert: Callable[[Any], Any], samples: list[Any]) -> Any:
    return convert(samples[0])


def _call_each(functions: list[Callable[[int], None]], worker: int) -> None:
    for function in functions:
        function(worker)


@dataclass
class _Nest(torch_data.Dataset[Any]):
    loaders: Any
    mode: str

    def __len__(self) -> int:
        return 1


class _Epoch(torch_data.SequentialSampler):
    """Lightning tells a loader the epoch through its sampler. Without Lightning, each pass is the next one."""

    epoch = 0

    def set_epoch(self, epoch: int) -> None:
        self.epoch = epoch

    def begin(self) -> tuple[int, int]:
        self.epoch += 1
        return self.epoch - 1, 0


class ConcatLoader(DataLoader[Any]):
    """Yields `(batch, label)` for each top-level key of `loaders` in turn.

    Loaders nested under one key are zipped by `mode`: "min_size", "max_size" or "max_size_cycle".
    """

    def __init__(self, loaders: Any = None, mode: str = "min_size", **from_lightning: Any) -> None:
        # With sampler replacement on, Lightning builds each DataLoader again, with its old data set and a
        # DistributedSampler. That sampler is how this one learns that it should split its batches.
        nest = from_lightning.get("dataset") or _Nest(loaders, mode)
        given = from_lightning.get("sampler")
        ranks = Ranks(given.rank, given.num_replicas) if isinstance(given, DistributedSampler) else Ranks()
        if not isinstance(nest.loaders, dict | list | tuple):
            raise UserError(f"ConcatLoader takes a dict of DataLoaders, not a {type(nest.loaders).__name__}.")
        self.loaders, self.mode = nest.loaders, nest.mode
        self._loader = planned(self.loaders, ranks, "concat", self.mode)
        self._predicting = isinstance(given, UnrepeatedDistributedSampler)
        epoch = _Epoch(nest)
        self._loader.position = epoch.begin
        super().__init__(dataset=nest, batch_size=None, sampler=epoch, num_workers=self._loader.num_workers)

    def __len__(self) -> int:
        return len(self._loader)

    def __iter__(self) -> Iterator[Any]:  # type: ignore[override]
        for batch in self._loader:
            if not (self._predicting and all(rows.placeholder for rows in self._loader.step.rows.values())):
                yield batch
