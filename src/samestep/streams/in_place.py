"""A stream that cannot be read from copies: one that depends on the model, or a loader that makes its own batches.

Each rank reads all of the user's own object, with the same random numbers, and each lane keeps its part.
"""

from collections.abc import Callable, Iterator
from contextlib import ExitStack
from itertools import accumulate, chain, count, islice, pairwise
from pathlib import PurePath
from types import ModuleType
from typing import Any

from lightning_utilities.core.apply_func import apply_to_collection
from torch import Tensor, nn
from torch.utils.data import DataLoader, Dataset

from samestep.streams.copies import as_only_rank, join_nodes
from samestep.streams.iterables import checksum_of
from samestep.streams.lanes import Lane, Read, is_live
from samestep.streams.reach import first_change, marks, reached
from samestep.streams.stream import is_plain_stream
from samestep.system.devices.seeding import reseed
from samestep.system.digests import SCALARS
from samestep.system.hooks import mixed_in, replaced

_DATA = (Dataset, DataLoader)


def depends_on(model: nn.Module, stream: object, has_workers: bool) -> bool:
    """Whether it holds the model, or something that training may change, such as a replay buffer."""
    if is_plain_stream(stream) or is_live(stream):
        return False
    held = {id(value) for _, value in reached(stream)}
    if id(model) in held or has_workers or hasattr(stream, "state_dict"):  # workers have copies in any case
        return id(model) in held
    trainer = getattr(model, "trainer", None)
    owners = [vars(model), getattr(getattr(trainer, "datamodule", None), "__dict__", {})]
    attributes = [value for owner in owners for value in owner.values()]
    own = [
        each
        for value in filter(_may_be_state, attributes)
        for _, each in reached(value, ends=(*_DATA, type(stream)))
    ]
    own = [*filter(_may_be_state, own), *model.modules(), *model.parameters(), *model.buffers()]
    return not held.isdisjoint(map(id, own))


def _may_be_state(value: object) -> bool:
    """A tokenizer or a transform is none, and nor is a list of files."""
    is_of_files = isinstance(value, list) and bool(value) and isinstance(value[0], str | PurePath)
    return not (callable(value) or is_of_files or isinstance(value, (*SCALARS, tuple, PurePath, ModuleType)))


class _NotesReadings:
    _note: Callable[[str], None]

    def __getattribute__(self, name: str) -> Any:
        if not name.startswith("__"):
            vars(self)["_note"](name)
        return super().__getattribute__(name)


class InPlace:
    """With a `model`, the stream depends on it. With `gives_batches`, each of its items is a whole batch."""

    def __init__(self, stream: Any, model: nn.Module | None, gives_batches: bool) -> None:
        self.stream, self.model, self.gives_batches = stream, model, gives_batches
        self.repeats = False  # whether each lane gets every item
        self._opened = -1  # the latest lane. A rank opens its own in their order
        self._marks: dict[str | None, dict[str, int]] = {}  # of the stream, and of the model's attributes

    def read(self, lane: Lane, cursor: dict[str, Any], while_replaying: Callable[[], None]) -> Iterator[Read]:
        """A lane's batches from `cursor` on. The last is empty. A rank's lanes must keep in step."""
        start = cursor.get("batch", 0)
        if self._opened < 0 or lane.number <= self._opened:
            self._rounds = self._read_rounds(lane)
            for _ in islice(self._rounds, start):
                while_replaying()
            self._latest: list[Read] = []
        self._opened = lane.number
        return self._of_lane(lane.number, start)

    def _of_lane(self, number: int, start: int) -> Iterator[Read]:
        for batch in count(start):
            if not self._latest or self._latest[0].cursor["batch"] < batch:
                self._latest = next(self._rounds)
            yield (read := self._latest[number])
            if not read.samples:
                return

    def _read_rounds(self, lane: Lane) -> Iterator[list[Read]]:
        join_nodes(self.stream)
        self._marks = {None: marks(self.stream, type(self.stream).__name__)}
        with self._reading():
            if hasattr(self.stream, "set_epoch"):
                self.stream.set_epoch(lane.epoch)
            reseed(lane.seed, lane.turn, "start")
            items = chain(iter(self.stream))  # a chain stays ended
            items = chain(list(islice(items, 1)), items)
        edges, checksums = list(accumulate(lane.sizes, initial=0)), [0] * len(lane.sizes)
        for batch in count():
            with self._reading():
                reseed(lane.seed, lane.turn, "batch", batch, 0 if len(lane.sizes) == 1 else "all")
                taken = list(islice(items, 1 if self.repeats else edges[-1]))
            parts = [taken if self.repeats else taken[first:last] for first, last in pairwise(edges)]
            checksums = [checksum_of([*each]) for each in zip(checksums, parts, strict=True)]
            yield [
                Read({"batch": batch}, own, checksum, of_all=hash(tuple(checksums)), rows=self._rows_of(own))
                for own, checksum in zip(parts, checksums, strict=True)
            ]

    def _rows_of(self, items: list[Any]) -> int:
        if not (self.gives_batches and items):
            return len(items)
        lengths: list[int] = []
        apply_to_collection(items, Tensor, lambda each: lengths.extend(each.shape[:1]), allow_frozen=True)
        return max(1, lengths[0]) if lengths else 1

    def _reading(self) -> ExitStack:
        stack = ExitStack()
        stack.enter_context(as_only_rank(None))
        if self.model is not None:
            stack.enter_context(replaced(self.model, "_note", self._note))
            stack.enter_context(mixed_in(self.model, _NotesReadings))
        return stack

    def _note(self, attribute: str) -> None:
        if attribute not in self._marks:
            self._marks[attribute] = {}
            self._marks[attribute] = self._marks_of(attribute)

    def _marks_of(self, attribute: str | None) -> dict[str, int]:
        if attribute is None:
            return marks(self.stream, type(self.stream).__name__)
        return marks(getattr(self.model, attribute, None), f"model.{attribute}")

    def changed(self) -> str:
        """Something that this pass has read, and that has changed since, or nothing."""
        changes = (first_change(before, self._marks_of(name)) for name, before in self._marks.items())
        return next(filter(None, changes), "")

    def goes_on(self) -> bool:
        """After a pass: whether the next depends on it, through a counter, a generator or an iterator."""
        return bool(self.changed()) or any(
            hasattr(type(each), "__next__") for _, each in reached(self.stream)
        )
