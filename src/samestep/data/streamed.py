"""The steps of sources among which is a stream. What `Combination` plans ahead is here decided step by step."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import accumulate, count
from typing import Any

import numpy as np
from torch.utils.data import default_collate

from samestep.data.combine import Combination
from samestep.data.feeds import Feed, Round
from samestep.data.step import Step, rows_of, steps_of_rank
from samestep.errors import RunError
from samestep.system.devices.seeding import Key, generator
from samestep.system.devices.virtual import VirtualDevices


@dataclass
class StreamedSteps:
    combination: Combination
    key: Key
    devices: VirtualDevices
    feeds: dict[str, Feed]  # by source
    training: bool = True

    def steps(
        self, epoch: int, start: int, cursors: dict[str, Any], as_earlier: bool = False
    ) -> Iterator[tuple[Step, list[dict[str, Any]]]]:
        """This rank's, with their data. `cursors` are those of the step before, which may be of another epoch."""
        combination, positions = self.combination, cursors.get("feeds", {})
        for name, feed in self.feeds.items():
            before = positions.get(name, {})
            feed.as_earlier, feed.changes = as_earlier, dict(before.get("changes", {}))
            feed.source.first_start = before.get("first_start") or feed.source.first_start
            feed.must_repeat = self.training and not (positions or as_earlier)
            feed.open(epoch, positions.get(name) if start else None)
        cursors = cursors if start else {}
        # The entries that have been through their data, and the sources that `max_size_cycle` has begun again.
        finished, cycled = set(cursors.get("finished", ())), set(cursors.get("cycled", ()))
        weights = np.ones(len(combination.groups)) if combination.weights is None else combination.weights
        entries = set(np.flatnonzero(weights).tolist())

        def has_ended(feeds: list[Feed]) -> bool:
            ended = [feed.has_ended or feed.source.name in cycled for feed in feeds]
            return any(ended) if combination.zip == "min_size" else all(ended)

        for batch in count(start):
            if finished >= entries:
                return
            entry = min(entries - finished)
            if combination.mode == "mix":
                draw = generator(combination.seed, "mix", epoch, batch)
                entry = int(draw.choice(len(weights), p=weights / weights.sum()))
            feeds = [self.feeds[source.name] for source in combination.groups[entry]]
            begins_again = has_ended(feeds)
            for feed in feeds:
                if begins_again or (feed.has_ended and combination.zip == "max_size_cycle"):
                    feed.open(epoch, lap=feed.lap + 1)
                    (cycled.discard if begins_again else cycled.add)(feed.source.name)
            taken = {feed.source.name: feed.take() for feed in feeds if not feed.has_ended}
            if has_ended(feeds):
                finished.add(entry)
            step, batches = self._step(epoch, batch, entry, taken)
            step.is_last = finished >= entries
            positions = {name: feed.position() for name, feed in self.feeds.items()}
            step.cursors = {"feeds": positions, "finished": sorted(finished), "cycled": sorted(cycled)}
            yield step, batches

    def is_known_to_all(self, error: Exception) -> bool:
        """torch raises a worker's death at whatever line this rank is. The others then wait for its next round."""
        is_reported = any(feed.reported is error for feed in self.feeds.values())
        return is_reported or isinstance(error, RunError) or self.devices.sharing.ranks.world_size == 1

    def _step(
        self, epoch: int, batch: int, entry: int, taken: dict[str, Round]
    ) -> tuple[Step, list[dict[str, Any]]]:
        traced = {name: self.feeds[name].traced(each) for name, each in taken.items()}
        paddings = {name: self._first_data(each) for name, each in taken.items()}
        edges = {name: self._edges(each) for name, each in taken.items()}
        first = steps_of_rank(self.devices, list(edges.values()), epoch, batch, entry)
        first.traced = traced
        first.bad = [bad for each in taken.values() for piece in each.pieces.values() for bad in piece.bad]
        batches: list[dict[str, Any]] = []
        for step in first.turns:
            batches.append({})
            for name, each in taken.items():
                feed, key = self.feeds[name], (*self.key, name, epoch, batch)
                rows = step.rows[name] = rows_of(step.device, edges[name], key)
                rows.may_shrink = feed.source.collate is not default_collate
                numbers = range(feed.samples - each.rows, feed.samples)
                if not feed.source.is_stream:
                    numbers = traced[name]
                step.indices[name] = np.asarray(numbers[rows.start : rows.stop])
                is_first = rows.padding or step.device == 0 or not self.devices.split
                batches[-1][name] = paddings[name] if is_first else each.data[step.device]
                if batches[-1][name] is None:
                    step.emptied.add(name)
        return first, batches

    def _edges(self, taken: Round) -> list[int]:
        """Virtual device 0 must have rows, as all follow its buffers. If its lane has ended, it takes the next."""
        sizes = [
            taken.pieces[device].rows if device in taken.pieces else 0
            for device in range(self.devices.sharing.count)
        ]
        first = next(device for device, size in enumerate(sizes) if size)
        sizes[first], sizes[0] = 0, sizes[first]
        return list(accumulate(sizes, initial=0))

    def _first_data(self, taken: Round) -> Any:
        """That of the first lane with rows. It is also the padding of every device without any."""
        holders = [device for device, piece in taken.pieces.items() if piece.rows]
        data, devices = taken.data.get(holders[0]), self.devices.sharing
        if len(holders) == devices.count and devices.deals_evenly:
            return data
        return next((each for each in devices.ranks.all_gather(data) if each is not None), None)
