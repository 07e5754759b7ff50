"""Rank zero's hold on a run in a bucket: it brings the local folder up to date, and publishes each round."""

import json
import logging
import shutil
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager, nullcontext
from pathlib import Path

from samestep.errors import RunError, Stopped, UserError
from samestep.remote import PATIENCE, fetching, manifest, sender
from samestep.remote.bucket import Bucket
from samestep.remote.lease import Lease
from samestep.remote.manifest import KEPT, MARK, PARTS, RECEIPTS, STORE, Manifest
from samestep.remote.sender import Incomplete, Round, Sender
from samestep.system import heartbeat
from samestep.system.checksums import PART, Entry
from samestep.system.files import LISTING, SHARD_FOLDER, write_text

log = logging.getLogger(__name__)

READABLE = ("result.json", "config.yaml", "metrics.csv", "report.html")  # these get a plain copy too


class Mirror(Sender):
    def __init__(self, folder: Path) -> None:
        super().__init__(folder, rank=0)
        self.lease = Lease(
            Bucket(folder)
        )  # of its own, or each heartbeat would count as an upload's progress
        self.has_given_up = False
        self._published: dict[str, Entry] = {}
        self._copied: dict[str, Entry] = {}
        self._only_there: dict[str, Entry] = {}  # kept checkpoints, and what is left of damaged files
        self._may_remove = True

    def take_over(self, found: Manifest | None) -> None:
        """Once the lease is held."""
        self.bucket.put(probe := f"{STORE}/probe", b"probe")  # credentials that cannot delete fail now
        self.bucket.remove([probe])
        for links in self.folder.glob(".sending-*"):
            shutil.rmtree(links, ignore_errors=True)
        self._published = dict(found.files) if found else {}
        if not (is_current := bool(found and fetching.is_current(self.folder, found))):
            write_text(self.folder / MARK, "")
            for path in list(manifest.files_in(self.folder)):
                if path.relative_to(self.folder).as_posix() not in self._published:
                    path.unlink()
        has_shards = any(map(manifest.is_shard, self._published))
        for name in list(self._published):
            # The ranks fetch the shards as they need them. A copy that is current may have been tidied up.
            if manifest.is_shard(name) or (is_current and (self.folder / name).exists()):
                continue
            if KEPT.fullmatch(name) and not has_shards:  # an index is small, and says which shards are in use
                (self.folder / name).unlink(missing_ok=True)
                self._only_there[name] = self._published[name]
            else:
                self._download(name)
        write_text(self.folder / MARK, f"{found.holder if found else ''} {self.lease.token}")
        self._publish(self._published)  # under a new number, so that an earlier holder's no longer counts

    def _download(self, name: str) -> None:
        if not fetching.download(self.bucket, self._published[name], self.folder / name):
            aside = name.removesuffix(".damaged") + ".damaged"
            if aside != name:
                log.warning(
                    f"{self.bucket.url}/{name} is damaged in the bucket, and is kept there as {aside}."
                )
            (self.folder / name).unlink(missing_ok=True)
            self._only_there[aside] = self._published.pop(name)

    def start(self, name: str = "", helpers: int = 0) -> None:
        if helpers:  # this disk lacks their shards, so a later start must go by the bucket
            write_text(self.folder / MARK, "")
        super().start(name, helpers)

    def upload(self, patience: float) -> None:
        """Send the folder as it is now, and wait. It gives up after so many seconds without progress."""
        self.has_given_up, since = True, time.monotonic()
        if self.is_busy and self.round.helpers:
            raise self._unsaved(RunError("The other nodes have not sent their shards."))
        with heartbeat.saving():
            while self.is_busy and self.is_still_busy(patience, since):
                time.sleep(0.02)
            self.start()
            while self.is_still_busy(patience, since):
                time.sleep(0.02)
        self.has_given_up = False

    def _wants(self, name: str) -> bool:
        return True

    def _send(self, round: Round) -> None:
        self.lease.require()
        files = self._send_files(round) | _shards_listed_in(round)
        receipts = self.bucket.sizes(RECEIPTS)
        while sum(name.startswith(round.name) for name in receipts) < round.helpers:
            if self._is_closed:
                return
            time.sleep(0.5)
            receipts = self.bucket.sizes(RECEIPTS)
        there = self.bucket.sizes(PARTS)
        for name, entry in files.items():
            if entry != self._published.get(name) and not there.keys() >= set(entry["parts"]):
                raise Incomplete(
                    f"{name} has not reached {self.bucket.url}, which keeps its earlier checkpoints."
                )
        self._publish(files)

        def copy(name: str) -> None:
            if name in files and files[name] != self._copied.get(name) and files[name]["size"] <= PART:
                self.bucket.put(name, round.files[name][0].read_bytes()[: files[name]["size"]])
                self._copied[name] = files[name]

        with ThreadPoolExecutor(len(READABLE)) as pool:
            list(pool.map(copy, READABLE))
        # From listings that are older than the last look at the lease, so that a later holder's parts are safe.
        used = {part for entry in self._published.values() for part in entry["parts"]}
        unused = [name for name in there.keys() - used if manifest.PART_NAME.fullmatch(name.strip(".")[:64])]
        old_receipts = [name for name in receipts if not name.startswith(round.name or "/")]
        try:
            self.bucket.remove(f"{PARTS}/{name}" for name in unused)
            self.bucket.remove(f"{RECEIPTS}/{name}" for name in old_receipts)
        except RunError as error:  # the round is saved all the same, and the next one tries again
            if self._may_remove:
                log.warning(f"Old checkpoints stay in the bucket for now. {error}")
            self._may_remove = False

    def _publish(self, files: dict[str, Entry]) -> None:
        self.lease.require()
        own = Manifest(self.lease.token, time.time(), self._only_there | files)
        self.bucket.put(manifest.name_of("manifest", self.lease.number), own.encoded())
        self.lease.require()  # it may have arrived after another holder has read the one before
        self._published = own.files

    def forget_earlier_holders(self) -> None:
        for kind in ("manifest", "lease"):
            earlier = [number for number in manifest.numbers(self.bucket, kind) if number < self.lease.number]
            self.bucket.remove(manifest.name_of(kind, number) for number in earlier)


@contextmanager
def mirrored(folder: Path, patience: float) -> Iterator[None]:
    """Hold the run. The block's end uploads it once more, and raises if that fails after a stop or a finish."""
    mirror = Mirror(folder)
    if not manifest.numbers(mirror.bucket, "manifest"):
        require_no_other_files(mirror.bucket)
    with mirror.lease.held(), closing(mirror):
        mirror.take_over(manifest.newest(mirror.bucket))
        mirror.forget_earlier_holders()
        sender.held[folder] = mirror
        has_failed = False
        try:
            yield
            patience = max(patience, PATIENCE)
        except BaseException as ending:
            has_failed = not isinstance(ending, Stopped)
            raise
        finally:
            del sender.held[folder]
            if mirror.has_given_up:  # and a stop has little time left to say so
                mirror.lease.release_timeout = 1
            else:
                with _as_a_warning() if has_failed else nullcontext():
                    mirror.upload(patience)


def upload(folder: Path, patience: float) -> None:
    """If this process holds the folder, and that stands for a URL."""
    if isinstance(mirror := sender.held.get(folder), Mirror):
        mirror.upload(patience)


def require_no_other_files(bucket: Bucket) -> None:
    if names := bucket.sizes().keys() & {*READABLE, "run.json", "checkpoints", "last.ckpt"}:
        name = next(iter(names))
        raise UserError(
            f"{bucket.url} holds a {name} that no run has uploaded. Choose another folder. To continue a run that "
            "was copied there, name its checkpoint with resume.path."
        )


@contextmanager
def _as_a_warning() -> Iterator[None]:
    """A failed upload must not hide the error that has ended the run."""
    try:
        yield
    except (RunError, OSError) as error:
        log.warning(str(error))


def _shards_listed_in(round: Round) -> dict[str, Entry]:
    """All ranks', whether or not they lie on this disk."""
    entries: dict[str, Entry] = {}
    for name, (link, _) in round.files.items():
        if (path := Path(name)).name == LISTING and SHARD_FOLDER.fullmatch(path.parent.name):
            listed = json.loads(link.read_bytes())
            entries |= {path.with_name(file).as_posix(): entry for file, entry in listed.items()}
    return entries
