"""A source: a data set and the sampler that orders it."""

import math
from collections.abc import Callable, Generator, Iterator, Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from torch.utils.data import DataLoader, IterableDataset, default_collate

from samestep.data import internals
from samestep.data.draws import GlobalDraws
from samestep.data.generators import OwnGenerators
from samestep.data.plan import Plan, Sampler
from samestep.data.samplers import SequentialSampler
from samestep.data.splits import hook
from samestep.errors import UserError
from samestep.system.digests import digest

if TYPE_CHECKING:
    from samestep.streams.in_place import InPlace

KeyPath = tuple[Any, ...]  # the keys that lead to a leaf of nested dicts and lists


@dataclass
class Unplanned(Sampler):
    """What a stream has in place of a sampler. Its order is its own."""

    size: int  # the samples that it says it has, or 0
    batch_size: int  # of the global batch
    seed: int = 0
    drop_last: bool = False  # each lane's short batch
    lanes_per_device: int = 1
    max_bad_share: float = 0
    workers: int = 0  # those that a plain DataLoader was given
    persistent: bool = False  # and whether they stay from epoch to epoch

    def __len__(self) -> int:
        """An estimate, as lanes that end unevenly make more batches."""
        return self.size // self.batch_size if self.drop_last else math.ceil(self.size / self.batch_size)

    def plan(self, turn: int) -> Plan:
        raise TypeError("A stream has no plan.")


NOTHING = Unplanned(0, 1)  # in place of the sampler of a data set without samples


@dataclass(eq=False)
class Source:
    is_machinery = True

    name: str
    dataset: Any
    sampler: Sampler
    collate: Callable[[list[Any]], Any] = default_collate
    weight: float | None = None  # under `mix`
    # A plain DataLoader's batch sampler makes batches per device, so a step takes one for each virtual device.
    batches_per_step: int = 1
    set_epoch: Callable[[int], None] | None = None  # called wherever a batch is loaded, workers included
    remake: Callable[[], Sampler] | None = None  # makes the sampler again, for a data set that has changed
    plain: bool = False  # whether it is a DataLoader's, whose keys and samples only its own code can judge
    in_batches: bool = False  # whether to load through the data set's `__getitems__`, if it has one
    init_worker: Callable[[int], None] | None = None  # a DataLoader's `worker_init_fn`
    in_place: "InPlace | None" = None  # the reader of a stream that cannot be copied
    # Of an `IterableDataset`: the arguments of `Iterable` that a run keeps from its first start.
    first_start: dict[str, Any] = field(default_factory=dict)
    # Where each virtual device loads from its own.
    by_device: dict[int, "Source"] = field(default_factory=dict)

    def __post_init__(self) -> None:
        self.is_stream = isinstance(self.sampler, Unplanned)
        self.plans: dict[int, Plan] = {}  # by turn: the latest, or all of this epoch if it `remembers`
        # Whether its order may rest on more than the seed, so that a checkpoint must hold this epoch's plans.
        self.remembers = self.sampler.foreign is not None
        self.generators, self.draws = OwnGenerators(), GlobalDraws()
        self._batches, self._made_for = len(self.sampler), self._what_samplers_read()

    def __getstate__(self) -> dict[str, Any]:
        """For a worker that is spawned. It only loads, and a sampler may hold what cannot be pickled."""
        return vars(self) | {
            "sampler": SequentialSampler(1, 1),
            "remake": None,
            "in_place": None,
            "plans": {},
        }

    def __len__(self) -> int:
        return math.ceil(self._batches / self.batches_per_step)

    @property
    def size(self) -> int | str:
        """It stands for the data in a run's identity, unless the reader gives a fingerprint."""
        files = getattr(self.dataset, "fingerprint", None) if self.is_stream else None
        return files if isinstance(files, str) else size_of(self.dataset)

    def _what_samplers_read(self) -> int:
        names = ("weights", "labels", "targets") if not self.plain else ()
        return (
            digest([len(self.dataset), *(hook(self.dataset, name) for name in names)]) if self.remake else 0
        )

    def begin_epoch(self, epoch: int, turn: int) -> None:
        """`turn` is the epoch's first. Its plan decides the length."""
        if self.set_epoch:
            self.set_epoch(epoch)
        if self.remake and (now := self._what_samplers_read()) != self._made_for:
            self.sampler, self._made_for, self.remembers, self.plans = self.remake(), now, True, {}
        if self.remembers:
            self.take_plans({turn: self.plan(turn)})

    def begin_batch(self, epoch: int, is_first: bool = False) -> None:
        """In the process that is about to load it."""
        internals.show_worker(self.dataset)
        if self.set_epoch:
            self.set_epoch(epoch)
        self.generators.begin_batch(epoch, is_first)

    def take_plans(self, plans: dict[int, Plan]) -> None:
        self.plans, self.remembers, self._batches = plans, True, len(plans[min(plans)])

    def plan(self, turn: int) -> Plan:
        if turn not in self.plans:
            plan = self.sampler.plan(turn)
            about = f"The sampler of {self.name!r}"
            if len(plan) == 0:
                raise UserError(f"{about} has no batch in pass {turn}. Check its length and the batch size.")
            if self.sampler.foreign is None and len(plan) != len(self.sampler):
                raise UserError(f"{about} declares {len(self.sampler)} batches but planned {len(plan)}.")
            for index in () if self.plain or plan.keys else (plan.indices.min(), plan.indices.max()):
                if not 0 <= index < len(self.dataset):
                    raise UserError(f"{about} gave index {index}, outside its {len(self.dataset)} samples.")
            self.plans = (self.plans if self.remembers else {}) | {turn: plan}
        return self.plans[turn]


def is_stream(dataset: Any) -> bool:
    is_indexed = hasattr(dataset, "__getitem__") and hasattr(dataset, "__len__")
    return isinstance(dataset, IterableDataset) or (hasattr(dataset, "__iter__") and not is_indexed)


def in_order(dataset: Any, batch_size: int, **of_a_stream: Any) -> Sampler:
    """For an evaluation. `of_a_stream` goes to `Unplanned`."""
    if is_stream(dataset):
        return Unplanned(0, batch_size, **of_a_stream)
    return SequentialSampler(len(dataset), batch_size)


def size_of(dataset: Any) -> int:
    """Its length, or 0 if it has none."""
    try:
        if not is_stream(dataset):
            return len(dataset)
        from samestep.streams.copies import whole_length

        return whole_length(dataset)
    except (TypeError, NotImplementedError):
        return 0


def require_samples(name: str, dataset: Any) -> None:
    kind = type(dataset).__name__
    if isinstance(dataset, Generator | DataLoader):
        raise UserError(
            f"{name} is a {kind}. Give a data set, such as an IterableDataset with this as its __iter__."
        )
    if not is_stream(dataset) and not hasattr(dataset, "__len__"):
        raise UserError(f"{name} is a {kind}. A data set needs __len__ and __getitem__, or else __iter__.")
    if not is_stream(dataset) and len(dataset) == 0:
        raise UserError(f"{name} has no samples. Check the data set's settings.")


def leaves(tree: Any, path: KeyPath = ()) -> Iterator[tuple[KeyPath, Any]]:
    """Each leaf of nested dicts and lists, with the keys that lead to it."""
    if not isinstance(tree, Mapping | list | tuple):
        yield path, tree
    else:
        for key, branch in tree.items() if isinstance(tree, Mapping) else enumerate(tree):
            yield from leaves(branch, (*path, key))


def mapped(tree: Any, change: Callable[[KeyPath, Any], Any], path: KeyPath = ()) -> Any:
    """The same nesting, with each leaf replaced by `change(path, leaf)`."""
    if not isinstance(tree, Mapping | list | tuple):
        return change(path, tree)
    if isinstance(tree, Mapping):
        return {key: mapped(branch, change, (*path, key)) for key, branch in tree.items()}
    branches = [mapped(branch, change, (*path, key)) for key, branch in enumerate(tree)]
    return tuple(branches) if isinstance(tree, tuple) else branches


def name_of(path: KeyPath, default: str = "train") -> str:
    return ".".join(map(str, path)) or default
