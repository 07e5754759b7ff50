"""A source: a data set and the sampler that orders it."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

from torch.utils.data import IterableDataset, Subset, default_collate

from samestep.data.plan import Plan, Sampler
from samestep.errors import UserError

Place = tuple[Any, ...]  # the keys that lead to a leaf of nested dicts and lists


@dataclass(eq=False)
class Source:
    name: str
    dataset: Any
    sampler: Sampler
    collate: Callable[[list[Any]], Any] = default_collate
    weight: float | None = None  # under `mix`
    # Plain torch loaders count per device: a step is then this many of the plan's batches, one for each.
    deal: int = 1
    tell_epoch: Callable[[int], None] | None = None  # called wherever a batch is loaded, workers included
    _latest: tuple[int, Plan] | None = field(default=None, init=False, repr=False)

    def __len__(self) -> int:
        return -(-len(self.sampler) // self.deal)

    def plan(self, turn: int) -> Plan:
        if self._latest is None or self._latest[0] != turn:
            plan = self.sampler.plan(turn)
            about = f"The sampler of {self.name!r}"
            if len(plan) != len(self.sampler):
                raise UserError(f"{about} declares {len(self.sampler)} batches but planned {len(plan)}.")
            for index in (plan.indices.min(), plan.indices.max()):
                if not 0 <= index < len(self.dataset):
                    raise UserError(f"{about} gave index {index}, outside its {len(self.dataset)} samples.")
            self._latest = turn, plan
        return self._latest[1]


def unwrapped(dataset: Any, indices: Iterable[int] = ()) -> tuple[Any, list[int]]:
    """The data set inside any torch `Subset`s, which hide its attributes, and what `indices` are there."""
    within = list(indices)
    while type(dataset) is Subset:
        dataset, within = dataset.dataset, [int(dataset.indices[index]) for index in within]
    return dataset, within


def collate_of(dataset: Any) -> Callable[[list[Any]], Any]:
    return getattr(unwrapped(dataset)[0], "collate", default_collate)


def require_indexed(name: str, dataset: Any) -> None:
    if isinstance(dataset, IterableDataset) or not hasattr(dataset, "__len__"):
        raise UserError(
            f"{name} is a {type(dataset).__name__}, which is an IterableDataset or has no length. Exact resume "
            "computes the order of samples, so it needs a map-style data set with __len__ and __getitem__."
        )
    if len(dataset) == 0:
        raise UserError(f"{name} has no samples. Check the data set's settings.")


def leaves(tree: Any, place: Place = ()) -> Iterator[tuple[Place, Any]]:
    if not isinstance(tree, Mapping | list | tuple):
        yield place, tree
    else:
        for key, branch in tree.items() if isinstance(tree, Mapping) else enumerate(tree):
            yield from leaves(branch, (*place, key))


def mapped(tree: Any, change: Callable[[Place, Any], Any], place: Place = ()) -> Any:
    """The same nesting, with each leaf changed."""
    if not isinstance(tree, Mapping | list | tuple):
        return change(place, tree)
    if isinstance(tree, Mapping):
        return {key: mapped(branch, change, (*place, key)) for key, branch in tree.items()}
    branches = [mapped(branch, change, (*place, key)) for key, branch in enumerate(tree)]
    return tuple(branches) if isinstance(tree, tuple) else branches


def name_of(place: Place, default: str = "train") -> str:
    return ".".join(map(str, place)) or default
