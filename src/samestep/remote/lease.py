"""Keeps a second machine out of a run in a bucket. It works as `leases.py` does, with objects in place of files."""

import json
import logging
import os
import signal
import threading
import time
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

from samestep.errors import Displaced, RunError
from samestep.remote import manifest
from samestep.remote.bucket import Bucket
from samestep.system import leases

log = logging.getLogger(__name__)

DURATION, HEARTBEAT = 30, 5  # seconds


class Lease:
    def __init__(self, bucket: Bucket) -> None:
        self.bucket, self.token, self.number = bucket, uuid.uuid4().hex, 0
        self.release_timeout = HEARTBEAT

    @contextmanager
    def held(self) -> Iterator[None]:
        """Raises `leases.Taken` if the holder shows a sign of life."""
        # Somebody may have deleted the leases to free the run.
        published = max(manifest.numbers(self.bucket, "manifest"), default=0)
        self.number = max(published, self._wait_until_free()) + 1
        if not self.bucket.create(self._name, self._content()) or self._is_lost():
            raise leases.Taken
        done = threading.Event()
        (thread := threading.Thread(target=self._renew, args=(done,), daemon=True)).start()
        try:
            yield
        finally:
            done.set()
            thread.join(self.release_timeout)  # if it cannot be given up, it expires

    def require(self) -> None:
        if self._is_lost():
            raise Displaced(
                f"Another machine has taken {self.bucket.url} over, as this one had shown no sign of life for a "
                "while. This one writes no more there."
            )

    @property
    def _name(self) -> str:
        return manifest.name_of("lease", self.number)

    def _content(self, is_free: bool = False) -> bytes:
        about = {"token": self.token, "process": leases.this_process(), "time": time.time(), "free": is_free}
        return json.dumps(about).encode()

    def _is_lost(self) -> bool:
        return max(manifest.numbers(self.bucket, "lease"), default=0) > self.number

    def _wait_until_free(self) -> int:
        """Returns the last holder's number. This goes by its own clock, as the holder's may differ."""
        (number, first), since, has_warned = _newest(self.bucket), time.monotonic(), False
        seen = first
        while number and not _is_given_up(seen) and time.monotonic() - since < DURATION:
            if not has_warned and time.monotonic() - since > 2 * HEARTBEAT:
                log.warning(
                    f"{self.bucket.url} is held by a machine that shows no sign of life. Waiting {DURATION} s."
                )
                has_warned = True
            time.sleep(HEARTBEAT / 5)
            number, seen = _newest(self.bucket)
            if seen != first and not _is_given_up(seen):
                raise leases.Taken
        return number

    def _renew(self, done: threading.Event) -> None:
        while not done.wait(HEARTBEAT):
            with suppress(RunError):  # the uploads warn of an outage
                if self._is_lost():  # to train on would be in vain
                    return os.kill(os.getpid(), signal.SIGTERM)
                self.bucket.put(self._name, self._content())
        with suppress(RunError):
            self.bucket.put(self._name, self._content(is_free=True))


def is_held(bucket: Bucket) -> bool:
    """For a listing, which cannot wait. It trusts the machines' clocks."""
    _, seen = _newest(bucket)
    return not _is_given_up(seen) and time.time() - seen.get("time", 0) < DURATION


def _newest(bucket: Bucket) -> tuple[int, dict[str, Any]]:
    number = max(manifest.numbers(bucket, "lease"), default=0)
    with suppress(FileNotFoundError, ValueError, TypeError):  # its holder may be making it
        return number, dict(json.loads(bucket.get(manifest.name_of("lease", number)))) if number else {}
    return number, {}


def _is_given_up(seen: dict[str, object]) -> bool:
    return bool(seen.get("free")) or leases.state_of(str(seen.get("process"))) == "dead"
