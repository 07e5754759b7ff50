"""The checkpoint store. A checkpoint is a file or an index, written now or later, here or in a bucket."""

import hashlib
import logging
import shutil
from collections import Counter, OrderedDict
from collections.abc import Callable, Iterator, Mapping, MutableSequence, Sequence
from concurrent.futures import Future
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from enum import IntEnum
from functools import partial
from pathlib import Path, PurePath
from typing import TYPE_CHECKING, Any

import numpy as np
import torch

from samestep.data.internals import copy_layer_versions
from samestep.errors import UserError
from samestep.remote import PATIENCE, storage
from samestep.resume import archives, frozen, shards
from samestep.resume.archives import Damaged, write
from samestep.resume.background import Background, Copies, start
from samestep.resume.loading import load_on, read_model, read_outline, verify
from samestep.resume.loading import read as read  # the manual names it here
from samestep.resume.state import KEY, Checkpoint
from samestep.system import dtensors, heartbeat, leases
from samestep.system.devices.ranks import Ranks, is_local_rank_zero
from samestep.system.files import delete, link, move, set_aside
from samestep.system.urls import shown, url_of

if TYPE_CHECKING:
    from torch.distributed.device_mesh import DeviceMesh

log = logging.getLogger(__name__)

_NONE_LEFT = "No good checkpoint is left. Restore one, or start anew with resume=never."


class Activity(IntEnum):
    """What a rank's store is doing in the background. The ranks act on the highest."""

    IDLE = 0
    UPLOADING = 1
    WRITING = 2


@dataclass
class _Pending:
    """A save that has begun."""

    write: Future[object]  # of this rank's part
    commit: Callable[[list[Any]], None] | None  # of shards: on rank zero, given what each rank has written
    then: Callable[[], None]
    is_last: bool


class Store:
    """A run's checkpoints: `last.ckpt`, the `previous.ckpt` before it, `best.ckpt`, and any that are kept.

    Call each method on all of `ranks`. If one of them fails, it raises on all. With a `mesh`, the model is sharded
    over it.
    """

    def __init__(self, folder: Path, ranks: Ranks = Ranks(), mesh: "DeviceMesh | None" = None) -> None:
        self.folder, self.ranks, self.mesh = folder, ranks, mesh
        self.last, self.previous = folder / "last.ckpt", folder / "previous.ckpt"
        self.best = folder / "best.ckpt"
        self.uploads = None
        if url_of(folder):
            from samestep.resume.uploads import Uploads  # a run on a disk needs no bucket code

            self.uploads = Uploads(folder, has_shards=mesh is not None)
        self._copies = Copies()
        self._links = frozen.ShardLinks()
        self._pending: list[_Pending] = []  # at most two: a best or kept one, and the `last.ckpt` after it
        self._removal: Future[None] | None = None  # of old shards

    # Saving.

    def save(
        self, checkpoint: Checkpoint, background: Background = False, then: Callable[[], None] = lambda: None
    ) -> None:
        """`then` is called on rank zero once the checkpoint is whole. In the `background`, that is in `finish`."""
        write_file = partial(write, self.last, keep_old_as=self.previous)
        self._begin(write_file, checkpoint, background, then, is_last=True)

    def save_best(self, checkpoint: Checkpoint, background: Background = False) -> None:
        self._begin(partial(write, self.best), checkpoint, background)

    def kept(self, kind: str, step: int) -> Path:
        """`kind` is "step" or "best"."""
        return self.folder / f"{kind}-{step:06}.ckpt"

    def keep_step(self, checkpoint: Checkpoint, background: Background = False) -> None:
        self._begin(
            partial(_write_kept, self.kept("step", checkpoint["global_step"])), checkpoint, background
        )

    def keep_best_as(self, step: int) -> bool:
        """Give `best.ckpt` the name of a kept one too. False if it is from another step, as it may be after a kill."""

        def on_rank_zero() -> bool:
            best = read_outline(self.best)
            if is_from_there := best["global_step"] == step:
                _make_way(self.kept("best", step), _run_id(best))
                link(self.best, self.kept("best", step))
            return is_from_there

        return self.ranks.on_rank_zero(on_rank_zero)

    def keep_among_best(
        self, checkpoint: Checkpoint, steps: Sequence[int], is_best: bool, background: Background = False
    ) -> None:
        """`steps` are those of the best checkpoints, this one included. Others are then removed."""
        path, wanted = (
            self.kept("best", checkpoint["global_step"]),
            [self.kept("best", step) for step in steps],
        )

        run_id = _run_id(checkpoint)

        def remove_others() -> None:
            others = set(self.folder.glob("best-*.ckpt")) - set(wanted)
            delete(other for other in others if _is_kept_by(other, run_id))

        write_file = partial(_write_kept, path, also_as=[self.best] if is_best else [])
        self._begin(write_file, checkpoint, background, remove_others)

    def _begin(
        self,
        write_file: Callable[[Checkpoint], None],
        checkpoint: Checkpoint,
        background: Background,
        then: Callable[[], None] = lambda: None,
        is_last: bool = False,
    ) -> None:
        index, tensors = (
            shards.split(checkpoint, frozen.candidates(checkpoint)) if self.mesh else (checkpoint, {})
        )
        own: Any = [index if self.ranks.rank == 0 else {}, tensors]
        # An epoch's checkpoint follows a best or kept one at once. With a copy of its own, it need not wait for that.
        follows_another = background and is_last and [each.is_last for each in self._pending] == [False]
        if follows_another and all(self.ranks.all_gather(Copies().has_room_for(own))):
            copy = Copies().of(own, background=True)
        else:
            self.finish()
            copy = self._copies.of(own, background)
        index, tensors = copy or own
        work: Callable[[], object] = partial(self._write, write_file, index) if self.ranks.rank == 0 else dict
        commit = None
        if tensors:
            folder = self.folder / self.ranks.broadcast(shards.new_name(checkpoint))
            work = partial(self._links.write, folder, tensors, self.ranks.rank)
            commit = partial(shards.commit, folder, index, write_file)
        after = self._pending[0].write if self._pending else None
        self._pending.append(_Pending(start(work, bool(copy), after), commit, then, is_last))
        if not background:
            self.finish()

    def _write(self, write_file: Callable[[Checkpoint], None], checkpoint: Checkpoint) -> None:
        write_file(frozen.set_apart(checkpoint, self.last))

    def make_last_whole(self) -> None:
        """Put the frozen weights back into `last.ckpt`, for programs that know nothing of their folder."""

        def on_rank_zero() -> None:
            if any(self.folder.glob("frozen-*")) and shards.folder_of(
                self.last, archives.load(self.last, mmap=True)
            ):
                write(self.last, read(self.last))

        self.finish()
        with heartbeat.saving():
            self.ranks.on_rank_zero(on_rank_zero)

    @property
    def activity(self) -> Activity:
        """This rank's alone."""
        if not all(each.write.done() for each in self._pending):
            return Activity.WRITING
        return Activity.UPLOADING if self.uploads and self.uploads.is_busy else Activity.IDLE

    def go_on(self, highest: int) -> None:
        """Before each batch, with the highest `activity` of any rank. It never waits for a write or an upload."""
        if self._pending and highest < Activity.WRITING:
            self._commit()
        elif self.uploads and highest == Activity.IDLE:
            self.uploads.start_if_owed(self.ranks)

    def offer_upload(self) -> None:
        """Another file in the folder has changed. A save that is under way will take it along."""
        if self.uploads and not self._pending:
            self.uploads.offer(self.ranks)

    def finish(self) -> None:
        """Wait for the saves that are under way, and raise if one has failed."""
        if self._pending:
            self._commit()
        self._await_removal()

    def _commit(self) -> None:
        saves, self._pending = self._pending, []
        with heartbeat.saving():
            for save in saves:
                written = self.ranks.on_all(save.write.result)
                if save.commit:
                    self.ranks.on_rank_zero(partial(save.commit, self.ranks.gather(written)))
                if self.ranks.rank == 0:
                    save.then()
            self._remove_old_shards()
            if self.uploads:
                self.uploads.offer(self.ranks)

    def flush(self, patience: float = PATIENCE) -> None:
        """Before the ranks end: `finish`, and send what only other nodes hold. See `Uploads.flush`."""
        self.finish()
        self._copies = Copies()
        if self.uploads:
            self.uploads.flush(self.ranks, patience)

    def finish_alone(self) -> None:
        """After an exception, when the other ranks may be gone. Shards are lost then, but a single file is not."""
        saves, self._pending = self._pending, []
        with suppress(Exception), heartbeat.saving():
            for save in saves:
                save.write.result()
                if not save.commit and self.ranks.rank == 0:
                    save.then()

    def _remove_old_shards(self) -> None:
        if (in_use := self.ranks.on_rank_zero(lambda: shards.in_use(self.folder))) is None:
            return
        self._await_removal()
        has_a_disk = is_local_rank_zero() if url_of(self.folder) else self.ranks.rank == 0
        if old := self.ranks.on_all(lambda: has_a_disk and shards.discard_others(self.folder, in_use)):
            self._removal = start(partial(shutil.rmtree, old, ignore_errors=True), in_a_thread=True)

    def _await_removal(self) -> None:
        if self._removal:
            with heartbeat.saving():
                self._removal.result()
            self._removal = None

    # Loading.

    def load_start(self, path: Path) -> Checkpoint:
        """The one that `newest` has found. Damage in a shard shows only now, to the rank that reads it."""
        try:
            return load_on(self.ranks, path, self.mesh)
        except Damaged as error:
            if path != self.last or not self.ranks.on_rank_zero(self.previous.exists):
                raise UserError(f"{error}\n{_NONE_LEFT}") from error
            problem = str(error)
        checkpoint = self.load_start(self.previous)  # first, as it may need the same damaged file
        log.warning("%s Continuing from %s.", problem, self.previous.name)
        self.ranks.on_rank_zero(lambda: move(self.last, self.last.with_suffix(".damaged")))
        return checkpoint

    def load_best(self) -> Checkpoint:
        """Without what only training needs."""
        try:
            return read_model(self.ranks, self.best, self.mesh)
        except Damaged as error:
            raise UserError(f"{error} Restore it, or delete best.ckpt to test the last weights.") from error

    def newest(self) -> Path | None:
        """The newest checkpoint that is whole, or None if there has never been one."""
        name = self.ranks.on_rank_zero(lambda: (path := self._find_newest()) and path.name)
        return self.folder / name if name else None

    def has_best(self) -> bool:
        """Whether `best.ckpt` is whole. If not, this warns and moves a damaged file aside."""
        return self.ranks.on_rank_zero(self._check_best)

    def _check_best(self) -> bool:
        try:
            verify(self.best)
        except (Damaged, FileNotFoundError) as error:
            log.warning(
                f"{self.best} is missing or damaged. The best is chosen among later validations. {error}"
            )
            if self.best.exists():
                move(self.best, self.best.with_suffix(".damaged"))
            return False
        return True

    def _find_newest(self) -> Path | None:
        problems = []
        for path in filter(Path.exists, (self.last, self.previous)):
            try:
                verify(path)
            except Damaged as error:
                problems.append(str(error))
                continue
            if problems:  # move it aside, or the next save would make it the previous one
                log.warning("%s Continuing from %s.", problems[0], path.name)
                move(self.last, self.last.with_suffix(".damaged"))
            elif path == self.previous:
                log.warning("%s is gone. Continuing from %s.", self.last, path.name)
            return path
        if problems:
            raise UserError("\n".join([*problems, _NONE_LEFT]))
        return None


def _run_id(checkpoint: Checkpoint) -> str | None:
    return checkpoint.get(KEY, {}).get("run", {}).get("id")


def _is_kept_by(path: Path, run_id: str | None) -> bool:
    """Whether this run has written it. A name does not tell: best-20261231.ckpt may be somebody's own copy."""
    with suppress(UserError, OSError):
        found = archives.load(path, mmap=True)
        return (
            KEY in found
            and _run_id(found) == run_id
            and path.stem.endswith(f"-{found.get('global_step', 0):06}")
        )
    return False


def _make_way(path: Path, run_id: str | None) -> None:
    if path.exists() and not _is_kept_by(path, run_id):
        log.warning(f"{path} is not from this run, and is kept as {set_aside(path).name}.")


def _write_kept(path: Path, checkpoint: Checkpoint, also_as: Sequence[Path] = ()) -> None:
    _make_way(path, _run_id(checkpoint))
    write(path, checkpoint, also_as=also_as)


def weights_in(checkpoint: Checkpoint) -> dict[str, torch.Tensor]:
    """The tensors of a Lightning checkpoint, of a dict with a `model` entry, or of a bare state dict."""
    candidates = (checkpoint.get("state_dict"), checkpoint.get("model"), checkpoint)
    state = next(each for each in candidates if isinstance(each, dict))
    return {name.removeprefix("module."): value for name, value in state.items() if torch.is_tensor(value)}


def weights_sha256(state_dict: Mapping[str, object]) -> str:
    """Of a sharded model, every rank must ask. They gather one tensor at a time."""
    digest = hashlib.sha256()
    for name, value in sorted(state_dict.items()):
        if torch.is_tensor(value):
            digest.update(f"{name} {value.dtype} {list(value.shape)}".encode())
            digest.update(
                dtensors.whole(value).detach().cpu().contiguous().reshape(-1).view(torch.uint8).numpy().data
            )
    return digest.hexdigest()


def plain(value: Any) -> Any:
    """A copy that `weights_only=True` can load: paths, NumPy numbers and configs become plain. Tensors stay."""
    if isinstance(value, Counter):
        return value.copy()
    if isinstance(value, Mapping):
        copy = {key: plain(entry) for key, entry in value.items()}
        if isinstance(value, OrderedDict):
            copy_layer_versions(value, copy := OrderedDict(copy))
        return copy
    if isinstance(value, tuple):
        return tuple(map(plain, value))
    if isinstance(value, MutableSequence) and not isinstance(value, bytearray):
        return list(map(plain, value))
    if isinstance(value, np.generic):
        return value.item()
    return str(value) if isinstance(value, PurePath) else value


@contextmanager
def locked(folder: Path, patience: float = 3, upload_patience: float = 30) -> Iterator[leases.Lease]:
    """Keep other processes out of a run's folder. A killed run's ranks take a moment to follow it.

    A folder that stands for a URL is first brought up to date, and is uploaded when the block ends.
    """
    with ExitStack() as cleanup:
        try:
            lease = cleanup.enter_context(leases.holding(folder, patience))
            cleanup.enter_context(storage.mirrored(folder, upload_patience))
        except leases.Taken:
            raise UserError(
                f"Another process is training in {shown(folder)}. Wait for it, stop it, or choose another run.dir."
            ) from None
        yield lease
