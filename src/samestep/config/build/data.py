"""From the `dataset`, `sampler`, `combine` and `loader` groups to the data, its sources and a datamodule."""

import inspect
import logging
from collections.abc import Callable, Mapping, Sized
from dataclasses import dataclass, replace
from functools import lru_cache, partial
from typing import Any

from pytorch_lightning import LightningDataModule

from samestep.config.build import sharding
from samestep.config.instantiate import blaming_config, instantiate, target
from samestep.config.job import Job
from samestep.data.combine import Combination
from samestep.data.lists import with_lists_as_sets
from samestep.data.module import DataModule, OfDataModule, Sources
from samestep.data.plan import Sampler
from samestep.data.samplers import RandomSampler, SequentialSampler
from samestep.data.source import (
    KeyPath,
    Source,
    Unplanned,
    in_order,
    is_stream,
    leaves,
    mapped,
    name_of,
    require_samples,
    size_of,
)
from samestep.data.splits import Data, Split, collate_of, hook, unwrapped
from samestep.data.torch_samplers import TorchSampler
from samestep.errors import UserError
from samestep.strategy.record import DeviceRecord
from samestep.system import heartbeat
from samestep.system.devices import world
from samestep.system.devices.ranks import Ranks, is_local_rank_zero
from samestep.system.devices.seeding import derive_seed, reseed
from samestep.system.devices.virtual import VirtualDevices
from samestep.system.hooks import warn_of_near_misses
from samestep.system.lightnings import is_a
from samestep.system.nodes import Config, targets
from samestep.system.types import Count, checked

log = logging.getLogger(__name__)


@dataclass
class _TrainingSet:
    """One of several sources, with the keys in its config that are not arguments of its reader."""

    is_machinery = True

    dataset: Any
    sampler: Config | None = None
    batch_size: int | None = None
    weight: float | None = None


def read_data(job: Job, epoch: int = 0) -> Data:
    """Run the data set's readers on all ranks. One may name `epoch` as a parameter."""
    heartbeat.rest()
    reseed(job.settings.seed, "read")
    reloads = job.settings.trainer.reload_dataloaders_every_n_epochs
    with job.under_its_defaults(), world.hidden():
        return Ranks.world().local_rank_zero_first(
            lambda: read_dataset(job.cfg["dataset"], epoch if reloads else None)
        )


def read_dataset(node: Config, epoch: int | None = None) -> Data:
    """Run the readers of a `dataset` config in this process. With several, `train` is nested like them."""
    if "sources" not in node:
        return _read_one("dataset", node, epoch)
    sets: dict[str, Data] = {}

    def read_all(entry: Any, path: KeyPath) -> Any:
        if isinstance(entry, Mapping) and "_target_" in entry:
            reader = dict(entry)
            options = {key: reader.pop(key, None) for key in ("sampler", "batch_size", "weight")}
            sets[name_of(path)] = _read_one(f"dataset.sources.{name_of(path)}", reader, epoch)
            return _TrainingSet(None, **options)  # its data set follows below, as `join` may replace it
        if isinstance(entry, Mapping):
            return {key: read_all(value, (*path, key)) for key, value in entry.items() if value is not None}
        if isinstance(entry, list):
            return [read_all(value, (*path, index)) for index, value in enumerate(entry)]
        raise UserError(f"dataset.sources.{name_of(path, '')} is {entry!r}. A source needs a _target_.")

    tree = read_all(node["sources"], ())
    facts = instantiate("dataset.join", node["join"], sets=sets) if node.get("join") else _common_facts(sets)
    fingerprints = [data.fingerprint for data in sets.values()]
    return Data(
        mapped(tree, lambda path, leaf: replace(leaf, dataset=sets[name_of(path)].train)),
        _by_source(sets, "val"),
        _by_source(sets, "test"),
        facts=facts,
        fingerprint=" ".join(map(str, fingerprints)) if all(fingerprints) else None,
        revision="".join(data.revision for data in sets.values()),
        notes={name: data.notes for name, data in sets.items() if data.notes},
    )


def _read_one(key: str, node: Config, epoch: int | None) -> Data:
    parameter = inspect.signature(target(key, node)).parameters.get("epoch")
    keeps_its_default = epoch is None and parameter and parameter.default is not parameter.empty
    data = instantiate(key, node) if keeps_its_default else instantiate(key, node, epoch=epoch or 0)
    if is_a(data, "LightningDataModule") and key == "dataset":
        data.prepare_data()  # as Lightning will again. But what it downloads is part of the run's data
        return OfDataModule(None, datamodule=data)
    if not isinstance(data, Data):
        raise UserError(f"{key}._target_ returned a {type(data).__name__}. A reader returns samestep.Data.")
    return data


def _common_facts(sets: dict[str, Data]) -> dict[str, Any]:
    facts: dict[str, Any] = {}
    for name, data in sets.items():
        for key, value in data.facts.items():
            if repr(facts.setdefault(key, value)) != repr(value):
                raise UserError(
                    f"The source {name!r} has {key}={value}, and an earlier one has {facts[key]}. Add a "
                    "dataset.join that makes the sources fit together."
                )
    return facts


def _by_source(sets: dict[str, Data], split: str) -> dict[str, Any] | None:
    return _named({name: getattr(data, split) for name, data in sets.items()}) or None


def _named(sets: Any, name: str = "") -> dict[str, Any]:
    """The data sets within nested dicts, each named by its keys, as in `val/photos`."""
    if not isinstance(sets, Mapping):
        return {} if sets is None else {name: sets}
    inner = [_named(each, f"{name}/{key}" if name else key) for key, each in sets.items()]
    return {key: dataset for named in inner for key, dataset in named.items()}


def sets_of(data: Data) -> dict[str, Any]:
    """Each data set by a name that begins with its split's."""
    training = {
        "/".join(map(str, ("train", *path))): leaf.dataset if isinstance(leaf, _TrainingSet) else leaf
        for path, leaf in leaves(with_lists_as_sets(data.train))
    }
    found = training | _named(data.val, "val") | _named(data.test, "test")
    return {name: each for name, each in found.items() if each is not None}


def for_cross_validation(job: Job, data: Data) -> tuple[Job, Data]:
    """In a sweep over folds with no test split, the held-out fold is tested on. So it may choose no checkpoint."""
    is_a_fold = job.sweep_folder and job.sets("dataset.fold")
    if not is_a_fold or data.test is not None or data.val is None or job.settings.earlier_defaults:
        return job, data
    job = job.changed(best={"split": None, "patience": None, "keep": 1})
    return replace(job, tests_on_its_fold=True), replace(data, val=None, test=data.val)


def build_sources(job: Job, data: Data, factor: int | None = None) -> Sources:
    """The sources of a training run. `best.split` says which split it validates on. See `batch_factor`."""
    split = job.settings.best.split
    if isinstance(data, OfDataModule):
        return Sources(datamodule=data.datamodule)
    if data.train is None or (
        isinstance(data.train, Sized) and not is_stream(data.train) and not len(data.train)
    ):
        raise UserError(
            f"{job.chosen('dataset')} has no samples to train on. Check the dataset.* settings. To score a pretrained "
            "model on its test split, give the same dataset= and a model= to eval.py."
        )
    if split and getattr(data, split) is None:
        other_way = ", or best.split=test to choose on the test split" if split == "val" else ""
        raise UserError(
            f"best.split={split}, but {job.chosen('dataset')} has no {split} split. Use best.split=null to "
            f"report the last epoch{other_way}."
        )
    if split == "test":
        log.warning("best.split=test: val/* are test scores, and choosing on them flatters the result.")
    val = evaluation_sources(job, "val", getattr(data, split) if split else None, factor)
    test = evaluation_sources(job, "test", data.test, factor)
    return Sources(training_sources(job, data.train, factor), val, test)


def training_sources(job: Job, train: Any, factor: int | None = None) -> Combination:
    settings = job.settings

    def source(path: KeyPath, leaf: Any) -> Source:
        name, own = name_of(path), leaf if isinstance(leaf, _TrainingSet) else _TrainingSet(leaf)
        _check(f"The training set {name!r}", own.dataset)
        size = checked(f"dataset.sources.{name}.batch_size", Count | None, own.batch_size)
        size = (size or settings.loader.batch_size) * (factor or batch_factor(job))
        node, seed = own.sampler or settings.sampler, derive_seed(settings.seed, name)
        if is_stream(own.dataset):
            unplanned = _unplanned(job, name, node, own.dataset, size, seed)
            return Source(name, own.dataset, unplanned, collate_of(own.dataset), own.weight)
        remake = partial(_sampler, node, own.dataset, size, seed)
        try:
            sampler = remake()
        except UserError as error:
            raise UserError(f"In the source {name!r}: {error}" if path else str(error)) from error
        collate, set_epoch = collate_of(own.dataset), hook(own.dataset, "set_epoch")
        return Source(name, own.dataset, sampler, collate, own.weight, set_epoch=set_epoch, remake=remake)

    return Combination(
        mapped(with_lists_as_sets(train), source),
        settings.combine.mode,
        settings.combine.inner,
        settings.seed,
    )


def evaluation_sources(job: Job, split: str, sets: Any, factor: int | None = None) -> list[Source]:
    """Each set in its own order. `sets` is a data set, a dict of them or None."""
    loader, sources = job.settings.loader, []
    size = loader.batch_size * (factor or batch_factor(job))
    for name, dataset in _named(sets, split).items():
        _check(f"The split {name!r}", dataset)
        sampler = in_order(
            dataset, size, lanes_per_device=loader.lanes_per_device, max_bad_share=loader.max_bad_share
        )
        sources.append(Source(name, dataset, sampler, collate_of(dataset)))
    return sources


def _check(name: str, dataset: Any) -> None:
    require_samples(name, dataset)
    warn_of_near_misses(unwrapped(dataset)[0], Split)


def batch_factor(job: Job) -> int:
    """The global batch size divided by the configured one, for a new run."""
    settings = job.settings
    if not settings.loader.per_device:
        return 1
    return settings.virtual_devices or (unnamed_count(job) if settings.trainer.use_distributed_sampler else 1)


def unnamed_count(job: Job) -> int:
    """The virtual devices of a new run that names none. Under a batch size per device, a sweep's jobs differ anyway."""
    return max(Ranks.world().world_size, 0 if job.settings.loader.per_device else job.most_devices)


def virtual_devices(job: Job, record: DeviceRecord, step: int = 0) -> VirtualDevices:
    """Those of the run that has this `record`, which is brought up to date for a start from this step."""
    trainer = job.settings.trainer
    if not record.count:
        record.split = trainer.use_distributed_sampler
    elif job.trains and record.split != trainer.use_distributed_sampler and record.count > 1:
        log.warning(
            f"The run began with trainer.use_distributed_sampler={str(record.split).lower()}, and keeps that."
        )
    record.choose(job.settings.virtual_devices, unnamed_count(job), step)
    if not record.split and record.count > 1:
        log.warning("trainer.use_distributed_sampler=false: the work is repeated on every virtual device.")
    return record.devices(Ranks.world(), trainer.is_deterministic, sharding.is_sharded(job))


def _sampler(node: Any, dataset: Any, batch_size: int, seed: int) -> Sampler:
    offered = {"size": len(dataset), "batch_size": batch_size, "seed": seed, "dataset": dataset}
    offered |= {"data_source": dataset, "labels": _per_sample(dataset, "labels", "targets")}
    offered |= {"weights": _per_sample(dataset, "weights"), "num_replicas": 1, "rank": 0}
    make = partial(instantiate, "sampler", node, **offered)
    with blaming_config("sampler", node):
        made = make()
    return made if isinstance(made, Sampler) else TorchSampler(make, batch_size, seed)


def _unplanned(job: Job, name: str, node: Any, dataset: Any, batch_size: int, seed: int) -> Unplanned:
    if target("sampler", node) not in (RandomSampler, SequentialSampler):
        raise UserError(
            f"The source {name!r} is a stream, which has its own order, so {node['_target_']} cannot draw from it. "
            "Use sampler=random for it."
        )
    loader, drop_last = job.settings.loader, checked("sampler.drop_last", bool, node.get("drop_last", False))
    return Unplanned(
        size_of(dataset), batch_size, seed, drop_last, loader.lanes_per_device, loader.max_bad_share
    )


def _per_sample(dataset: Any, *names: str) -> Any:
    """The first of these hooks that the data set has, cut down to its samples if it is a `Subset`."""
    values = next((hook(dataset, name) for name in names if hook(dataset, name) is not None), None)
    if values is None or unwrapped(dataset)[0] is dataset:
        return values
    return [values[index] for index in unwrapped(dataset, range(len(dataset)))[1]]


def prepare(sources: Sources) -> None:
    """Run `prepare_data` once per node. Lightning's own call would leave the others waiting if it failed."""
    heartbeat.rest()
    Ranks.world().on_all(sources.prepare if is_local_rank_zero() else lambda: None)


def build_datamodule(
    job: Job,
    sources: Sources,
    devices: VirtualDevices,
    reload: Callable[[int], Sources] | None = None,
) -> LightningDataModule:
    if sources.datamodule:
        return sources.datamodule
    loader = job.settings.loader
    replace_bad = loader.on_bad_sample == "replace"
    return DataModule(
        sources,
        job.settings.seed,
        devices,
        loader.num_workers,
        replace_bad,
        reload,
        loader.pin_memory,
    )


def reloading(job: Job, data: Data, factor: int | None) -> Callable[[int], Sources]:
    """For `trainer.reload_dataloaders_every_n_epochs`: a function that builds an epoch's sources.

    It reads the data again if a reader names `epoch`. Otherwise the data sets stay, with all that hooks did to them.
    """
    readers = [target("dataset", {"_target_": name}) for name in targets(job.cfg["dataset"])]
    by_epoch = any("epoch" in inspect.signature(reader).parameters for reader in readers)

    @lru_cache(maxsize=1)  # training and validation ask one after the other
    def sources_of(epoch: int) -> Sources:
        sources = build_sources(
            *for_cross_validation(job, read_data(job, epoch) if by_epoch else data), factor
        )
        if by_epoch:
            prepare(sources)
        return sources

    return sources_of
