"""From the `dataset`, `sampler`, `combine` and `loader` groups to a datamodule."""

import logging
from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

from samestep.data.combine import Combination
from samestep.data.foreign import TorchSampler
from samestep.data.keys import derive, reseed
from samestep.data.module import DataModule
from samestep.data.plan import Sampler
from samestep.data.ranks import Ranks, leads_node
from samestep.data.source import Place, Source, collate_of, mapped, name_of, require_indexed, unwrapped
from samestep.data.splits import Data
from samestep.errors import UserError
from samestep.run.create import create, explaining
from samestep.run.job import Config

log = logging.getLogger(__name__)

PER_SOURCE = ("sampler", "batch_size", "weight")  # keys of a source that are not its reader's


@dataclass
class _Configured:
    dataset: Any
    options: Config


def read(cfg: Config) -> Data:
    """Run the data set's readers, on one rank per node first."""
    reseed(cfg["seed"], "read")
    return Ranks.world().node_leaders_first(lambda: read_alone(cfg["dataset"]))


def read_alone(node: Config) -> Data:
    if "sources" not in node:
        return _one("dataset", node)
    sets: dict[str, Data] = {}

    def walk(entry: Any, place: Place) -> Any:
        if isinstance(entry, Mapping) and "_target_" in entry:
            reader = {key: value for key, value in entry.items() if key not in PER_SOURCE}
            sets[name_of(place)] = _one(f"dataset.sources.{name_of(place)}", reader)
            return _Configured(name_of(place), {key: entry.get(key) for key in PER_SOURCE})
        if isinstance(entry, Mapping):
            return {key: walk(value, (*place, key)) for key, value in entry.items() if value is not None}
        if isinstance(entry, list):
            return [walk(value, (*place, index)) for index, value in enumerate(entry)]
        raise UserError(f"dataset.sources.{name_of(place, '')} is {entry!r}. A source needs a _target_.")

    tree = walk(node["sources"], ())
    facts = create("dataset.join", node["join"], {"sets": sets}) if node.get("join") else _common_facts(sets)
    prints = [data.fingerprint for data in sets.values()]
    return Data(
        mapped(tree, lambda _, leaf: _Configured(sets[leaf.dataset].train, leaf.options)),
        _by_source(sets, "val"),
        _by_source(sets, "test"),
        facts=facts,
        fingerprint=" ".join(map(str, prints)) if all(prints) else None,
        revision="".join(data.revision for data in sets.values()),
        notes={name: data.notes for name, data in sets.items() if data.notes},
    )


def _one(key: str, node: Config) -> Data:
    data = create(key, node)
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
    named: dict[str, Any] = {}
    for name, data in sets.items():
        own = getattr(data, split)
        named |= (
            {f"{name}/{key}": each for key, each in own.items()} if isinstance(own, Mapping) else {name: own}
        )
    return {name: dataset for name, dataset in named.items() if dataset is not None} or None


def batch_factor(cfg: Config) -> int:
    """What turns a configured batch size into the global one."""
    return (
        Ranks.world().count
        if cfg["loader"]["per_device"] and cfg["trainer"]["use_distributed_sampler"]
        else 1
    )


def combination(cfg: Config, train: Any) -> Combination:
    def source(place: Place, leaf: Any) -> Source:
        name = name_of(place)
        dataset, options = (leaf.dataset, leaf.options) if isinstance(leaf, _Configured) else (leaf, {})
        require_indexed(f"The training set {name!r}", dataset)
        size = cfg["loader"]["batch_size"] if options.get("batch_size") is None else options["batch_size"]
        if type(size) is not int or size < 1:
            raise UserError(f"dataset.sources.{name}.batch_size={size!r} must be a whole number from 1.")
        node = options.get("sampler") or cfg["sampler"]
        try:
            sampler = _sampler(node, dataset, size * batch_factor(cfg), derive(cfg["seed"], name))
        except UserError as error:
            raise UserError(f"In the source {name!r}: {error}" if place else str(error)) from error
        tell_epoch = getattr(unwrapped(dataset)[0], "set_epoch", None)
        return Source(
            name, dataset, sampler, collate_of(dataset), options.get("weight"), tell_epoch=tell_epoch
        )

    return Combination(mapped(train, source), seed=cfg["seed"], **cfg["combine"])


def _sampler(node: Config, dataset: Any, batch_size: int, seed: int) -> Sampler:
    offered = {"size": len(dataset), "batch_size": batch_size, "seed": seed, "dataset": dataset}
    offered |= {"data_source": dataset, "labels": _per_sample(dataset, "labels", "targets")}
    offered |= {"weights": _per_sample(dataset, "weights"), "num_replicas": 1, "rank": 0}
    make = partial(create, "sampler", node, offered)
    with explaining("sampler", node):
        made = make()
    return made if isinstance(made, Sampler) else TorchSampler(make, batch_size, seed)


def _per_sample(dataset: Any, *names: str) -> Any:
    whole = unwrapped(dataset)[0]
    values = next((getattr(whole, name) for name in names if hasattr(whole, name)), None)
    if values is None or whole is dataset:
        return values
    return [values[index] for index in unwrapped(dataset, range(len(dataset)))[1]]


def datamodule(cfg: Config, train: Any = None, val: Any = None, test: Any = None) -> DataModule:
    split = cfg["trainer"]["use_distributed_sampler"]
    if not split and Ranks.world().count > 1:
        log.warning(
            "trainer.use_distributed_sampler=false: every rank sees every row, so the work is repeated "
            "%d times for the same result.",
            Ranks.world().count,
        )
    return DataModule(
        None if train is None else combination(cfg, train),
        val,
        test,
        batch_size=cfg["loader"]["batch_size"] * batch_factor(cfg),
        seed=cfg["seed"],
        split=split,
        num_workers=cfg["loader"]["num_workers"],
        replace_bad=cfg["loader"]["on_bad_sample"] == "replace",
    )


def prepare(module: DataModule) -> None:
    """Ahead of Lightning's own call, so that a failure on one rank reaches all."""
    Ranks.world().together(module.prepare_data if leads_node() else lambda: None)
    module.prepared = True
