"""When the ranks upload a run that lives in a bucket.

A *round* sends the folder as it stands. Under FSDP on several nodes, each node's first rank sends that node's shards,
so all must begin a round together. A checkpoint that comes during a round is owed, and goes with the next.
"""

import time
import uuid
from pathlib import Path

from samestep.remote.sender import Sender, held_around
from samestep.system import heartbeat
from samestep.system.devices.ranks import Ranks, is_local_rank_zero


class Uploads:
    def __init__(self, checkpoints: Path, has_shards: bool) -> None:
        self.folder, self.has_shards = checkpoints, has_shards
        self._is_owed = False
        self._helper: Sender | None = None
        self._helpers = 0

    @property
    def _sender(self) -> Sender | None:
        return self._helper or held_around(self.folder)

    @property
    def is_busy(self) -> bool:
        return self._sender is not None and self._sender.is_busy

    def offer(self, ranks: Ranks) -> None:
        """There is a new checkpoint."""
        self._is_owed = True
        if not any(ranks.all_gather(self.is_busy)):
            self.start_if_owed(ranks)

    def start_if_owed(self, ranks: Ranks) -> None:
        """No rank may be busy, with a round or with a write."""
        if not self._is_owed:
            return
        if self.has_shards and ranks.rank != 0 and is_local_rank_zero():
            self._helper = self._helper or Sender(self.folder.parent, ranks.rank)
        self._is_owed, self._helpers = False, sum(ranks.all_gather(self._helper is not None))
        name = ranks.broadcast(uuid.uuid4().hex)
        ranks.on_all(lambda: self._sender.start(name, self._helpers) if self._sender else None)

    def starts_by(self, ranks: Ranks, deadline: float) -> bool:
        """Wait until the latest checkpoint is on its way. Returns whether it is."""
        while self._is_owed and not any(ranks.all_gather(time.monotonic() > deadline)):
            self.offer(ranks)
            time.sleep(0.02)
        return not self._is_owed

    def flush(self, ranks: Ranks, patience: float) -> None:
        """Wait until the other nodes' shards are in the bucket. Rank zero can send the rest alone."""
        if self._helpers:
            with heartbeat.saving():
                self._wait(ranks, patience)
                self.start_if_owed(ranks)
                self._wait(ranks, patience)

    def _wait(self, ranks: Ranks, patience: float) -> None:
        earlier, since = 0, time.monotonic()
        while True:
            is_busy = ranks.on_all(
                lambda: self._sender is not None and self._sender.is_still_busy(patience, since)
            )
            everyones = ranks.all_gather((is_busy, self._sender.sent if self._sender else 0))
            if not any(busy for busy, _ in everyones):
                return
            sent = sum(count for _, count in everyones)
            heartbeat.own.written += sent != earlier  # this node's watchdog cannot see the others' progress
            earlier = sent
            time.sleep(0.1)
