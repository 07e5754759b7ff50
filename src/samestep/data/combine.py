"""Combines the plans of several sources into one sequence of steps."""

import math
from collections import deque
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from samestep.data.plan import Plan
from samestep.data.source import Source, leaves, mapped
from samestep.errors import UserError
from samestep.system.devices.seeding import generator

ZIPS = ("min_size", "max_size", "max_size_cycle")
MODES = ("concat", "mix", *ZIPS)


@dataclass(frozen=True)
class Pick:
    """The batch that one source gives to a step."""

    source: Source
    plan: Plan
    batch: int


class Combination:
    """Sources nested in dicts and lists, combined by `mode`.

    `min_size`, `max_size` and `max_size_cycle` zip: they take a batch from every source in each step, as in
    Lightning. `concat` and `mix` give each step to one top-level entry, and zip the sources below it by `inner`.
    """

    def __init__(self, sources: Any, mode: str = "min_size", inner: str = "min_size", seed: int = 0) -> None:
        for key, value, known in (("mode", mode, MODES), ("inner", inner, ZIPS)):
            if value not in known:
                raise UserError(f"combine.{key}={value!r} is unknown. Choose from {', '.join(known)}.")
        self.mode, self.seed = mode, seed
        self.labelled = mode not in ZIPS and not isinstance(sources, Source)
        self.zip = inner if self.labelled else mode
        entries = sources if self.labelled else [sources]
        self.labels = list(entries) if isinstance(entries, Mapping) else list(range(len(entries)))
        self.trees = [entries[label] for label in self.labels]
        self.groups: list[list[Source]] = [[source for _, source in leaves(tree)] for tree in self.trees]
        self.sources = [source for group in self.groups for source in group]
        if not self.groups or not all(self.groups):
            raise UserError("A dict or list of sources is empty. Give it a source, or remove it.")
        self.is_streamed = any(source.is_stream for source in self.sources)  # see streamed.py
        self.weights = self._weights() if mode == "mix" else None
        # Every pass over a source has a turn of its own, and so an order of its own.
        self._turns_per_epoch = {
            source: self._laps(length) * self._cycles(source, length)
            for group, length in zip(self.groups, self.lengths, strict=True)
            for source in group
            if not self.is_streamed
        }

    @property
    def lengths(self) -> list[int]:
        """Of each top-level entry. They may change from one epoch to the next."""
        shortest_or_longest = min if self.zip == "min_size" else max
        return [shortest_or_longest(map(len, group)) for group in self.groups]

    @property
    def is_one_dataloader(self) -> bool:
        return isinstance(self.trees[0], Source) and not self.labelled and self.trees[0].plain

    def _laps(self, length: int) -> int:
        """Under `mix`, an entry may be gone through several times."""
        return math.ceil(len(self) / length) if self.mode == "mix" else 1

    def _cycles(self, source: Source, length: int) -> int:
        return math.ceil(length / len(source)) if self.zip == "max_size_cycle" else 1

    def begin_epoch(self, epoch: int) -> None:
        """Plan now what hooks could change later, and what decides the epoch's length."""
        for source in self.sources:
            source.begin_epoch(epoch, epoch * self._turns_per_epoch[source])
        if len(self.sources) > 1 and any(source.remembers for source in self.sources):
            deque(self.steps(epoch), maxlen=0)

    def take_plans(self, plans: dict[str, dict[int, Plan]]) -> None:
        """An epoch's, by source, as a checkpoint has kept them."""
        for source in self.sources:
            if plans.get(source.name):
                source.take_plans(plans[source.name])

    def _weights(self) -> np.ndarray:
        given = {source.name: source.weight for source in self.sources if source.weight is not None}
        if not given and not all(map(len, self.sources)):
            raise UserError(
                "combine=mix needs a `weight` for every top-level source, as a stream has no length."
            )
        if not given:  # as often as `concat` would visit each entry
            return np.array(self.lengths, np.float64)
        usable = all(isinstance(weight, int | float) and 0 <= weight < np.inf for weight in given.values())
        by_entry = [[given[s.name] for s in group if s.name in given] for group in self.groups]
        if not (usable and all(by_entry) and any(given.values())):
            raise UserError(
                "combine=mix needs a `weight` for every top-level source or for none, each 0 or more and not "
                f"all 0. Got {given}."
            )
        return np.array([sum(weights) for weights in by_entry], np.float64)

    @property
    def length(self) -> int | None:
        """An epoch's batches. With a stream it is an estimate, or None."""
        if self.is_streamed and (self.mode == "mix" or not all(map(len, self.sources))):
            return None
        return sum(self.lengths)

    def __len__(self) -> int:
        if not self.length:
            raise TypeError("These sources have no length, as one of them is a stream.")
        return self.length

    def __bool__(self) -> bool:
        return True

    def steps(self, epoch: int, start: int = 0) -> Iterator[tuple[int, list[Pick]]]:
        """From batch `start` on, the top-level entry that each step belongs to and what it takes."""
        if self.weights is not None:
            shares = self.weights / self.weights.sum()
            entries = generator(self.seed, "mix", epoch).choice(len(shares), len(self), p=shares)
        else:
            entries = np.repeat(np.arange(len(self.groups)), self.lengths)
        visits = np.bincount(entries[:start], minlength=len(self.groups)).tolist()
        lengths = self.lengths
        for entry in map(int, entries[start:]):
            yield entry, list(self._picks(epoch, entry, visits[entry], lengths[entry]))
            visits[entry] += 1

    def _picks(self, epoch: int, entry: int, visit: int, length: int) -> Iterator[Pick]:
        """The batches for the step that is number `visit` among the entry's steps of this epoch."""
        lap, position = divmod(visit, length)
        for source in self.groups[entry]:
            if self.zip == "max_size" and position >= len(source):
                continue
            cycle, batch = divmod(position, len(source))
            turn = epoch * self._turns_per_epoch[source] + lap * self._cycles(source, length) + cycle
            plan = source.plan(turn)
            # A later pass of a torch sampler may be shorter than the epoch's first.
            yield Pick(source, plan, batch % math.ceil(len(plan) / source.batches_per_step))

    def assemble(self, entry: int, batches: Mapping[str, Any]) -> Any:
        """Nest the batches like their sources, with None for one that has run out."""
        nested = mapped(self.trees[entry], lambda _, source: batches.get(source.name))
        return (nested, self.labels[entry]) if self.labelled else nested

    def take_apart(self, entry: int, batch: Any) -> dict[str, Any]:
        """Undo `assemble`, for a batch that has since moved to its device."""
        batches = {}
        for path, source in leaves(self.trees[entry]):
            batches[source.name] = batch[0] if self.labelled else batch
            for key in path:
                batches[source.name] = batches[source.name][key]
        return batches
