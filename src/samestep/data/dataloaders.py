"""A `Loader` that does what plain torch `DataLoader`s would, and `ConcatLoader`."""

import logging
import math
import os
from collections.abc import Callable, Iterable, Iterator, Sized
from dataclasses import dataclass, replace
from fractions import Fraction
from functools import partial
from operator import itemgetter
from typing import Any

import torch.utils.data as torch_data
from torch import nn
from torch.utils.data import DataLoader, DistributedSampler

from samestep.data.combine import Combination
from samestep.data.data_check import sketch
from samestep.data.internals import is_for_prediction
from samestep.data.loader import Loader, Place
from samestep.data.per_device import Joined
from samestep.data.plan import Sampler
from samestep.data.samplers import RandomSampler, SequentialSampler
from samestep.data.source import (
    NOTHING,
    KeyPath,
    Source,
    Unplanned,
    is_stream,
    leaves,
    mapped,
    name_of,
    require_samples,
    size_of,
)
from samestep.data.torch_samplers import LiveSampler, Resized, ShardedSampler
from samestep.errors import UserError
from samestep.system.devices.ranks import Ranks
from samestep.system.devices.seeding import derive_seed
from samestep.system.devices.virtual import VirtualDevices
from samestep.system.digests import digest

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Conversion:
    devices: VirtualDevices
    ranks: Ranks  # the real ones, also where all but the first idle
    cuts: bool = True  # `use_distributed_sampler`
    seed: int = 0
    training: bool = True
    cuts_again: bool = False  # for a stored run: see `TrainingState.cuts_parts_again`
    pads: bool = True  # whether an epoch has as many steps as under a `DistributedSampler`
    model: nn.Module | None = None  # on which a stream may depend
    scale: Fraction | int = 1  # of each batch size, for a script that divides it by its real devices


def global_seed() -> int:
    """That of `seed_everything`, by which Lightning shuffles too."""
    return int(os.environ.get("PL_GLOBAL_SEED", 0))


def convert(
    loaders: Any,
    how: Conversion,
    mode: str,
    inner: str,
    by_turn: dict[int, Any] | None = None,
) -> Loader:
    """A `Loader` that yields what these nested `DataLoader`s would. Their batch sizes are per virtual device.

    If the virtual devices may have different ones, `by_turn` has them for this rank's.
    """
    seed, purpose = how.seed, "train" if how.training else "evaluate"

    def source(path: KeyPath, loader: Any) -> Source:
        if not by_turn:
            return _source(name_of(path, purpose), loader, how, seed)
        own = {turn: dict(leaves(each))[path] for turn, each in by_turn.items()}
        return _by_device(name_of(path, purpose), own, how, seed)

    sources = mapped(loaders, source)
    flat = [loader for _, loader in leaves(loaders) if is_plain(loader)] or [DataLoader([])]  # type: ignore[arg-type]
    busiest = max(flat, key=lambda loader: loader.num_workers)  # all sources share one set of workers
    options = {
        name: getattr(busiest, name) for name in ("multiprocessing_context", "prefetch_factor", "timeout")
    }
    return Loader(
        Combination(sources, mode, inner, seed),
        (seed, purpose),
        how.devices,
        how.training,
        num_workers=busiest.num_workers,
        persistent=all(loader.persistent_workers for loader in flat if loader.num_workers),
        pin_memory=any(loader.pin_memory for loader in flat),
        worker_options={name: value for name, value in options.items() if value},
    )


def own_sampler(loader: Any) -> Any:
    """What decides its order: its batch sampler, unless that is torch's plain one."""
    batches = getattr(loader, "batch_sampler", None)
    if batches is None:
        return getattr(loader, "sampler", None)
    return batches.sampler if type(batches) is torch_data.BatchSampler else batches


def shards_by_rank(sampler: Any) -> bool:
    """As `DistributedSampler` and timm's `RepeatAugSampler` do, or a batch sampler around one of them."""
    return any(
        hasattr(each, "rank") and (hasattr(each, "num_replicas") or hasattr(each, "world_size"))
        for each in (sampler, getattr(sampler, "sampler", None))
    )


def is_plainly_distributed(loader: Any) -> bool:
    """Whether it has torch's own `DistributedSampler`, for which one of our samplers stands in."""
    is_cut = type(getattr(loader, "batch_sampler", None)) is torch_data.BatchSampler
    return is_cut and type(own_sampler(loader)) is DistributedSampler


def _by_device(name: str, by_turn: dict[int, Any], how: Conversion, seed: int) -> Source:
    """Where all have the same samples, they share each batch as ever. Otherwise each follows its own sampler."""
    alone = replace(how, devices=VirtualDevices(), ranks=Ranks())
    made = {id(each): _source(name, each, alone, seed) for each in dict.fromkeys(by_turn.values())}
    parts = {turn: made[id(each)] for turn, each in by_turn.items()}

    loader, first = next(iter(by_turn.values())), next(iter(parts.values()))
    if how.cuts and not shards_by_rank(own_sampler(loader)):
        own = {digest(sketch(each, training=False, pristine=True)) for each in made.values()}
        if len(own.union(*how.devices.ranks.all_gather(own))) == 1:
            return replace(_source(name, loader, how, seed), by_device=parts)
    sampler = Joined({turn: each.sampler for turn, each in parts.items()}, how.devices)
    return replace(first, sampler=sampler, remake=None, batches_per_step=how.devices.count, by_device=parts)


def _source(name: str, loader: Any, how: Conversion, seed: int) -> Source:
    if not is_plain(loader):
        return _of_whole_batches(name, loader, how, derive_seed(seed, name))
    if (
        not (how.training or is_stream(loader.dataset))
        and isinstance(loader.dataset, Sized)
        and not len(loader.dataset)
    ):
        return Source(name, loader.dataset, NOTHING, plain=True)  # Lightning warns of it, and skips it
    if hasattr(loader.dataset, "__len__"):
        require_samples(f"The data set of {name!r}", loader.dataset)
    devices = how.devices
    dataset, order, seed = loader.dataset, own_sampler(loader), derive_seed(seed, name)
    collate, batches = loader.collate_fn, loader.batch_sampler
    source = partial(
        Source, name, dataset, plain=True, init_worker=loader.worker_init_fn, in_batches=batches is not None
    )
    if batches is None:  # batch_size=None: each of the sampler's keys gives a whole batch
        collate = partial(_only_sample, collate)
    if is_stream(dataset):
        size, workers = max(1, int((loader.batch_size or 1) * how.scale)) * devices.count, loader.num_workers
        order = Unplanned(size_of(dataset), size, seed, loader.drop_last)
        order = replace(order, workers=workers, persistent=loader.persistent_workers)
        return source(order, collate, in_place=_in_place(dataset, how.model, workers > 0))
    is_cut = type(batches) is torch_data.BatchSampler  # from a sampler of single keys
    if is_cut and how.scale != 1:
        batches = torch_data.BatchSampler(
            order, max(1, int(batches.batch_size * how.scale)), batches.drop_last
        )
    if is_cut and _is_torchs_own(order, dataset, (how.ranks.world_size, devices.count)):
        make = partial(_our_sampler, batches, dataset, devices, seed, how.pads)
        return source(make(), collate, remake=make)

    options: dict[str, Any] = {"seed": seed, "batched": batches is not None and not is_cut}
    options |= (
        {"batch_size": batches.batch_size, "drop_last": batches.drop_last} if is_cut else {"batch_size": 1}
    )
    if shards_by_rank(order):
        inner = getattr(order, "sampler", None)
        known = isinstance(order, DistributedSampler) or isinstance(inner, DistributedSampler)
        again = how.cuts_again and not known and how.ranks.world_size > 1
        _warn_of_sharding(type(order).__name__, how)
        sampler = ShardedSampler(order, replace(devices, ranks=how.ranks), again, **options)
        return source(sampler, collate, batches_per_step=devices.count)
    if is_cut:
        options["batch_size"] *= devices.count
    live = LiveSampler(order, **options, shares=devices.count if is_cut and how.pads else 1)
    return source(live, collate, batches_per_step=1 if is_cut else devices.count)


def is_plain(loader: object) -> bool:
    """Whether it is a `DataLoader` that does what its arguments say. Any other is read as it is."""
    method = getattr(type(loader), "__iter__", DataLoader.__iter__)
    is_torchs = method is DataLoader.__iter__ or getattr(method, "__module__", "").startswith("torchdata.")
    return isinstance(loader, DataLoader) and is_torchs


def _of_whole_batches(name: str, loader: Any, how: Conversion, seed: int) -> Source:
    """The virtual devices take them in turn. But in training, DDP divides only a `DataLoader` with a sampler."""
    if not isinstance(loader, Iterable) and not hasattr(loader, "__getitem__"):
        raise UserError(
            f"The loader {name!r} is a {type(loader).__name__}. Pass a DataLoader, or any iterable."
        )
    in_place = _in_place(loader, how.model, has_workers=False, gives_batches=True)
    count, is_divided = how.devices.count, isinstance(loader, DataLoader) and how.cuts
    in_place.repeats = how.training and not is_divided
    if in_place.repeats and count > 1 and how.ranks.rank == 0:
        log.warning(
            f"As under DDP, each of the {count} devices trains on every batch of {type(loader).__name__}."
        )
    order = Unplanned(size_of(loader) * (count if in_place.repeats else 1), count, seed)
    return Source(name, loader, order, itemgetter(0), plain=True, in_place=in_place)


def _in_place(stream: Any, model: nn.Module | None, has_workers: bool, gives_batches: bool = False) -> Any:
    from samestep.streams.in_place import InPlace, depends_on

    depends = model is not None and depends_on(model, stream, has_workers)
    return InPlace(stream, model if depends else None, gives_batches) if depends or gives_batches else None


def _is_torchs_own(order: Any, dataset: Any, world_sizes: tuple[int, ...]) -> bool:
    """Whether it takes each sample once, so that one of our samplers can stand in for it."""
    if type(order) is DistributedSampler:
        return order.num_replicas in world_sizes and len(order.dataset) == len(dataset)  # type: ignore[arg-type]
    is_plain = type(order) in (torch_data.RandomSampler, torch_data.SequentialSampler)
    return (
        is_plain
        and len(order) == len(order.data_source) == len(dataset)
        and not getattr(order, "replacement", False)
    )


def _our_sampler(batches: Any, dataset: Any, devices: VirtualDevices, seed: int, pads: bool) -> Sampler:
    order, size, count = batches.sampler, len(dataset), devices.count
    kind = (
        RandomSampler
        if getattr(order, "shuffle", type(order) is torch_data.RandomSampler)
        else SequentialSampler
    )
    # No sample is repeated to give all devices as many. But an epoch has as many steps as it would then have.
    each = size // count if getattr(order, "drop_last", False) else math.ceil(size / count)
    steps = each // batches.batch_size if batches.drop_last else math.ceil(each / batches.batch_size)
    whole = kind(size, batches.batch_size * count, seed=seed)
    ours = size // whole.batch_size if batches.drop_last else len(whole)
    if steps in (0, ours) or not pads:
        return kind(size, whole.batch_size, batches.drop_last, seed)
    return Resized(whole, min(each, steps * batches.batch_size) * count)


def _warn_of_sharding(name: str, how: Conversion) -> None:
    if how.devices.count != how.ranks.world_size and how.ranks.rank == 0:
        log.warning(
            f"{name} was made for the real devices. Their parts are zipped and dealt again, which may not be the order "
            f"that {how.devices.count} would have had. Make it in train_dataloader, which runs for each virtual device."
        )


def _only_sample(convert_sample: Callable[[Any], Any], samples: list[Any]) -> Any:
    return convert_sample(samples[0])


@dataclass
class _Arguments(torch_data.Dataset[Any]):
    """A `ConcatLoader`'s arguments in the guise of its data set, which Lightning keeps when it rebuilds it."""

    loaders: Any
    mode: str

    def __len__(self) -> int:
        return 1


class _EpochCounter(torch_data.SequentialSampler):
    """Lightning tells a loader the epoch through its sampler. Without Lightning, each pass is the next one."""

    epoch = 0

    def set_epoch(self, epoch: int) -> None:
        self.epoch = epoch


class ConcatLoader(DataLoader[Any]):
    """Goes through several DataLoaders one after another, and yields `(batch, key)`.

    Loaders that are nested under one key are zipped by `mode`: "min_size", "max_size" or "max_size_cycle".

    >>> loader = samestep.ConcatLoader({"a": DataLoader(range(3), 2), "b": DataLoader(range(2), 2)})
    >>> [(batch.tolist(), key) for batch, key in loader]
    [([0, 1], 'a'), ([2], 'a'), ([0, 1], 'b')]
    """

    is_machinery = True

    def __init__(self, loaders: Any = None, mode: str = "min_size", **from_lightning: Any) -> None:
        # With sampler replacement on, Lightning builds each DataLoader again, with its old data set and a
        # DistributedSampler. That sampler is how this one learns that it should split its batches.
        arguments = from_lightning.get("dataset") or _Arguments(loaders, mode)
        given = from_lightning.get("sampler")
        ranks = Ranks(given.rank, given.num_replicas) if isinstance(given, DistributedSampler) else Ranks()
        self.loaders, self.mode = arguments.loaders, arguments.mode
        if not isinstance(self.loaders, dict | list | tuple):
            raise UserError(f"ConcatLoader takes a dict of DataLoaders, not a {type(self.loaders).__name__}.")
        self._epochs = _EpochCounter(arguments)
        self._loader = convert(
            self.loaders,
            Conversion(VirtualDevices(ranks, ranks.world_size), ranks, seed=global_seed()),
            "concat",
            self.mode,
        )
        self._predicting = is_for_prediction(given)
        workers = self._loader.num_workers or 0
        super().__init__(dataset=arguments, batch_size=None, sampler=self._epochs, num_workers=workers)

    def __len__(self) -> int:
        return len(self._loader)

    def __iter__(self) -> Iterator[Any]:  # type: ignore[override]
        self._loader.start = Place(self._epochs.epoch)
        self._epochs.epoch += 1
        for batch in self._loader:
            if not (self._predicting and all(rows.padding for rows in self._loader.step.rows.values())):
                yield batch
