"""A `Loader` that does what plain torch `DataLoader`s would, and `ConcatLoader`."""

import copy
import os
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch.utils.data as torch_data
from torch.utils.data import DataLoader, DistributedSampler

from samestep.compat.samplers import TorchSampler
from samestep.data.combine import Combination
from samestep.data.loader import Loader, Supervisor
from samestep.data.samplers import RandomSampler, SequentialSampler
from samestep.data.source import Source, leaves, mapped, name_of, require_indexed
from samestep.elastic.ranks import Ranks
from samestep.elastic.seeding import derive_seed
from samestep.elastic.virtual import VirtualDevices
from samestep.errors import UserError
from samestep.resume import internals


def convert(
    loaders: Any,
    devices: VirtualDevices,
    supervisor: Supervisor,
    mode: str,
    inner: str,
    training: bool = True,
) -> Loader:
    """A `Loader` that yields what these nested `DataLoader`s would. Their batch sizes are per virtual device."""
    seed = int(os.environ.get("PL_GLOBAL_SEED", 0))  # set by `seed_everything`; Lightning shuffles by it too
    purpose = "train" if training else "evaluate"
    sources = mapped(loaders, lambda path, each: _source(name_of(path, purpose), each, devices.count, seed))
    flat = [loader for _, loader in leaves(loaders)]
    return Loader(
        Combination(sources, mode, inner, seed),
        (seed, purpose),
        devices,
        supervisor,
        training,
        num_workers=max(loader.num_workers for loader in flat),
        persistent=all(loader.persistent_workers for loader in flat if loader.num_workers),
        pin_memory=any(loader.pin_memory for loader in flat),
        worker_init_fns=[loader.worker_init_fn for loader in flat if loader.worker_init_fn],
    )


def _source(name: str, loader: Any, devices: int, seed: int) -> Source:
    if not isinstance(loader, DataLoader):
        raise UserError(f"The loader {name!r} is a {type(loader).__name__}. Pass a torch DataLoader.")
    dataset: Any = loader.dataset
    require_indexed(f"The data set of {name!r}", dataset)
    seed = derive_seed(seed, name)

    def replayed(sampler: Any) -> TorchSampler:
        return TorchSampler(partial(_copy, sampler, dataset), 1, seed)

    if loader.batch_sampler is None:  # batch_size=None: each sample is a batch
        collate = partial(_only_sample, loader.collate_fn)
        return Source(name, dataset, replayed(loader.sampler), collate, batches_per_step=devices)
    if type(loader.batch_sampler) is not torch_data.BatchSampler:
        sampler = replayed(loader.batch_sampler)
        return Source(name, dataset, sampler, loader.collate_fn, batches_per_step=devices)

    order: Any = loader.batch_sampler.sampler
    batch_size, drop_last = loader.batch_sampler.batch_size * devices, loader.batch_sampler.drop_last
    kind = type(order)
    whole = kind in (torch_data.RandomSampler, torch_data.SequentialSampler) and len(order) == len(dataset)
    if kind is DistributedSampler or (whole and not getattr(order, "replacement", False)):
        shuffled = order.shuffle if kind is DistributedSampler else kind is torch_data.RandomSampler
        ours = RandomSampler if shuffled else SequentialSampler
        return Source(name, dataset, ours(len(dataset), batch_size, drop_last, seed), loader.collate_fn)
    batches = replayed(torch_data.BatchSampler(order, batch_size, drop_last))
    return Source(name, dataset, batches, loader.collate_fn)


def _copy(sampler: Any, dataset: Any) -> Any:
    """A copy of a sampler for each replay. Its data set is not copied."""
    return copy.deepcopy(sampler, {id(dataset): dataset})


def _only_sample(convert_sample: Callable[[Any], Any], samples: list[Any]) -> Any:
    return convert_sample(samples[0])


@dataclass
class _Arguments(torch_data.Dataset[Any]):
    """A `ConcatLoader`'s arguments in the guise of its data set, which Lightning keeps when it rebuilds it."""

    loaders: Any
    mode: str

    def __len__(self) -> int:
        return 1


class _EpochCounter(torch_data.SequentialSampler, Supervisor):
    """Lightning tells a loader the epoch through its sampler. Without Lightning, each pass is the next one."""

    epoch = 0

    def set_epoch(self, epoch: int) -> None:
        self.epoch = epoch

    def position(self) -> tuple[int, int]:
        self.epoch += 1
        return self.epoch - 1, 0


class ConcatLoader(DataLoader[Any]):
    """Goes through several DataLoaders one after another, and yields `(batch, key)`.

    Loaders that are nested under one key are zipped by `mode`: "min_size", "max_size" or "max_size_cycle".

    >>> loader = samestep.ConcatLoader({"a": DataLoader(range(3), 2), "b": DataLoader(range(2), 2)})
    >>> [(batch.tolist(), key) for batch, key in loader]
    [([0, 1], 'a'), ([2], 'a'), ([0, 1], 'b')]
    """

    def __init__(self, loaders: Any = None, mode: str = "min_size", **from_lightning: Any) -> None:
        # With sampler replacement on, Lightning builds each DataLoader again, with its old data set and a
        # DistributedSampler. That sampler is how this one learns that it should split its batches.
        arguments = from_lightning.get("dataset") or _Arguments(loaders, mode)
        given = from_lightning.get("sampler")
        ranks = Ranks(given.rank, given.num_replicas) if isinstance(given, DistributedSampler) else Ranks()
        self.loaders, self.mode = arguments.loaders, arguments.mode
        if not isinstance(self.loaders, dict | list | tuple):
            raise UserError(f"ConcatLoader takes a dict of DataLoaders, not a {type(self.loaders).__name__}.")
        epochs = _EpochCounter(arguments)
        self._loader = convert(
            self.loaders, VirtualDevices(ranks, ranks.world_size), epochs, "concat", self.mode
        )
        self._predicting = internals.is_for_prediction(given)
        workers = self._loader.num_workers or 0
        super().__init__(dataset=arguments, batch_size=None, sampler=epochs, num_workers=workers)

    def __len__(self) -> int:
        return len(self._loader)

    def __iter__(self) -> Iterator[Any]:  # type: ignore[override]
        for batch in self._loader:
            if not (self._predicting and all(rows.placeholder for rows in self._loader.step.rows.values())):
                yield batch
