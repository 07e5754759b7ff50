"""A source: a data set and the sampler that orders it."""

import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

from torch.utils.data import IterableDataset, default_collate

from samestep.data.plan import Plan, Sampler
from samestep.errors import UserError

KeyPath = tuple[Any, ...]  # the keys that lead to a leaf of nested dicts and lists


@dataclass(eq=False)
class Source:
    name: str
    dataset: Any
    sampler: Sampler
    collate: Callable[[list[Any]], Any] = default_collate
    weight: float | None = None  # under `mix`
    # A plain DataLoader's batch sampler makes batches per device, so a step takes one for each virtual device.
    batches_per_step: int = 1
    set_epoch: Callable[[int], None] | None = None  # called wherever a batch is loaded, workers included
    _latest: tuple[int, Plan] | None = field(default=None, init=False, repr=False)

    def __len__(self) -> int:
        return math.ceil(len(self.sampler) / self.batches_per_step)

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


def require_indexed(name: str, dataset: Any) -> None:
    if isinstance(dataset, IterableDataset) or not hasattr(dataset, "__len__"):
        raise UserError(
            f"{name} is a {type(dataset).__name__}, which is an IterableDataset or has no length. Exact resume "
            "computes the order of samples, so it needs a map-style data set with __len__ and __getitem__."
        )
    if len(dataset) == 0:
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
