"""Uploads a folder in a thread, round by round, and outlasts outages."""

import logging
import os
import shutil
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from itertools import chain, islice
from pathlib import Path

from samestep.errors import Displaced, RunError
from samestep.remote import manifest
from samestep.remote.bucket import AT_ONCE, Bucket
from samestep.remote.manifest import PARTS, RECEIPTS, SUSPECTS
from samestep.system import checksums, heartbeat
from samestep.system.checksums import Entry

log = logging.getLogger(__name__)

LONGEST_PAUSE = 30  # seconds between two attempts at a round

held: dict[Path, "Sender"] = {}  # the runs whose lease this process holds, by folder


class Incomplete(RunError):
    """A round lacks files, so another attempt would not help."""


@dataclass
class Round:
    name: str
    helpers: int  # the other nodes that take part in it
    files: dict[str, tuple[Path, int]]  # by their paths within the run: a link to each, and its size then


class Sender:
    """As it is, it sends the shards on one node's disk, and a receipt. `Mirror` is rank zero's, and sends all."""

    def __init__(self, folder: Path, rank: int) -> None:
        self.folder, self.rank, self.bucket = folder, rank, Bucket(folder)
        self.sent = 0  # bytes
        self.round = Round("", 0, {})
        self._links = folder / f".sending-{rank}"
        # Of the files that have been read, by inode, time and size.
        self._entries: dict[tuple[int, int, int], Entry] = {}
        self._thread: threading.Thread | None = None
        self._error: RunError | None = None
        self._progressed = 0.0  # when it last did, by `time.monotonic`
        self._wake, self._is_closed = threading.Event(), False

    @property
    def is_busy(self) -> bool:
        return self._thread is not None and self._thread.is_alive()

    def start(self, name: str = "", helpers: int = 0) -> None:
        """Call it when no file is being written. Links keep them as they are, whatever is renamed or removed later."""
        shutil.rmtree(self._links, ignore_errors=True)
        self._links.mkdir(parents=True)
        self.round, self._error = Round(name, helpers, {}), None
        for number, path in enumerate(manifest.files_in(self.folder)):
            if self._wants(within := path.relative_to(self.folder).as_posix()):
                with suppress(FileNotFoundError):  # a tracker's
                    link = _linked(path, self._links / str(number))
                    self.round.files[within] = link, link.stat().st_size
        self._thread = threading.Thread(target=self._keep_trying, daemon=True)
        self._thread.start()

    def is_still_busy(self, patience: float, since: float) -> bool:
        """For one who has waited `since` then. Raises if the round has failed, or is stuck for `patience` seconds."""
        is_busy, error = self.is_busy, self._error
        # A failing round gets answers too, to the requests before the one that fails.
        quiet = time.monotonic() - max(since, self._progressed, 0 if error else self.bucket.answered)
        if is_busy and quiet < patience:
            self._wake.set()  # so it does not pause for long
        elif isinstance(error, Displaced):
            raise error
        elif is_busy or error:
            raise self._unsaved(error or RunError(f"{self.bucket.url} has not answered for {patience:g} s."))
        return is_busy

    def close(self) -> None:
        self._is_closed = True
        self._wake.set()

    def _unsaved(self, cause: RunError) -> RunError:
        way_out = "The same command continues from the last upload."
        if not self.round.helpers:
            way_out = (
                f"It is in {self.folder}, and the same command on this machine uploads it. On another, it continues "
                "from the last upload."
            )
        return RunError(f"{cause} The run's latest state is NOT in the bucket. {way_out}")

    def _keep_trying(self) -> None:
        pause = 1
        while not self._is_closed:
            try:
                self._send(self.round)
            except (Displaced, Incomplete) as error:
                self._error = error
                log.warning(str(error))
                return
            except Exception as error:
                cause = error if isinstance(error, RunError) else RunError(f"Cannot upload: {error!r}.")
                if not self._error:
                    log.warning(f"{cause} Training goes on, and the upload is tried again.")
                self._error = cause
            else:
                if self._error:
                    log.warning(f"{self.bucket.url} is reached again.")
                self._error = None
                return shutil.rmtree(self._links, ignore_errors=True)
            time.sleep(1)
            self._wake.wait(pause - 1)
            self._wake.clear()
            pause = min(2 * pause, LONGEST_PAUSE)

    def _wants(self, name: str) -> bool:
        return manifest.is_shard(name)

    def _send(self, round: Round) -> None:
        self._send_files(round)
        self.bucket.put(f"{RECEIPTS}/{round.name}-{self.rank}", b"sent")

    def _send_files(self, round: Round) -> dict[str, Entry]:
        """The parts that the bucket lacks."""
        suspects = {path.name for path in self.folder.glob(f"{SUSPECTS}/*")}
        there = {name: size for name, size in self.bucket.sizes(PARTS).items() if name not in suspects}
        keys, lacking = {}, {}
        for name, (link, size) in round.files.items():
            key = keys[name] = link.stat().st_ino, link.stat().st_mtime_ns, size
            if key not in self._entries or not there.keys() >= set(self._entries[key]["parts"]):
                lacking[key] = [(link, size, there, start) for start in range(0, size, checksums.PART)]
        with ThreadPoolExecutor(AT_ONCE) as pool:  # for all files together, since most have one part
            sent = pool.map(lambda part: self._send_part(*part), chain(*lacking.values()))
            for key, parts in lacking.items():
                self._entries[key] = Entry(size=key[2], parts=list(islice(sent, len(parts))))
        entries = {name: self._entries[key] for name, key in keys.items()}
        self._entries = {key: each for key, each in self._entries.items() if each in entries.values()}
        return entries

    def _send_part(self, link: Path, size: int, there: dict[str, int], start: int) -> str:
        with link.open("rb") as file:
            data = os.pread(file.fileno(), min(checksums.PART, size - start), start)
        if is_new := there.get(name := checksums.checksum(data)) != len(data):
            self.bucket.put(f"{PARTS}/{name}", data)
            (self.folder / SUSPECTS / name).unlink(missing_ok=True)
        if is_new or not self._error:  # to read a part again after each failure is no progress
            self._progressed, self.sent = time.monotonic(), self.sent + len(data)
            heartbeat.own.written += len(data)
        return name


def held_around(path: Path) -> Sender | None:
    return next((sender for folder, sender in held.items() if path.is_relative_to(folder)), None)


def _linked(path: Path, link: Path) -> Path:
    try:
        os.link(path, link)
    except OSError:  # not every file system can
        shutil.copyfile(path, link)
    return link
