"""Reading a checkpoint of any form, a file or an index, for a model that is whole or sharded."""

from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from samestep.remote.storage import fetch
from samestep.resume import archives, frozen, shards
from samestep.resume.state import FROZEN_FORMAT, KEY, Checkpoint
from samestep.system.checksums import Entry
from samestep.system.devices.ranks import Ranks, is_local_rank_zero

if TYPE_CHECKING:
    from torch.distributed.device_mesh import DeviceMesh


_ONLY_FOR_TRAINING = ("optimizer_states", "callbacks")


def verify(path: Path) -> None:
    """Raises `Damaged` unless the file passes its checksums, and any shards that it names are there."""
    archives.verify(path)
    shards.listing(path, archives.load(path, mmap=True))


def load(path: Path) -> Checkpoint:
    """All of a checkpoint, in this process. For one that has not been verified yet, use `read`."""
    return load_on(Ranks(), path)


def read(path: Path) -> Checkpoint:
    """Verify and load a checkpoint that a user has named."""
    return _load_on(Ranks(), path, None, archives.read)


def read_outline(path: Path) -> Checkpoint:
    """Likewise, to see what it is of. Its tensors are not loaded."""
    return archives.read(path, mmap=True)


def read_model(ranks: Ranks, path: Path, mesh: "DeviceMesh | None" = None) -> Checkpoint:
    """On all ranks: a checkpoint that a user has named, without what only its training needs."""

    def without_training(path: Path, mmap: bool) -> Checkpoint:
        checkpoint = archives.read(path, mmap)
        return {
            key: each
            for key, each in checkpoint.items()
            if KEY not in checkpoint or key not in _ONLY_FOR_TRAINING
        }

    return _load_on(ranks, path, mesh, without_training)


def load_on(ranks: Ranks, path: Path, mesh: "DeviceMesh | None" = None) -> Checkpoint:
    """On all ranks: a verified checkpoint, for a model that is sharded over `mesh` or else whole."""
    return _load_on(ranks, path, mesh, archives.load)


def _load_on(
    ranks: Ranks, path: Path, mesh: "DeviceMesh | None", open_file: Callable[[Path, bool], Checkpoint]
) -> Checkpoint:
    """For a whole model, rank zero reads and sends. For a sharded one, each rank reads its own rows."""

    def on_rank_zero() -> tuple[Checkpoint | None, dict[str, Entry]]:
        index = open_file(path, mesh is not None)
        entries = shards.listing(path, index)
        if not mesh:
            return _joined(path, index, entries, None), {}
        return index if entries and index[KEY]["format"] != FROZEN_FORMAT else None, entries

    checkpoint, entries = ranks.on_rank_zero(on_rank_zero)
    if checkpoint is None:  # it has whole tensors, of which the model will take this rank's rows
        ranks.on_all(lambda: fetch(path) if is_local_rank_zero() and ranks.rank != 0 else None)
        checkpoint = ranks.on_all(partial(archives.load, path, mmap=True))
    return ranks.on_all(partial(_joined, path, checkpoint, entries, mesh)) if entries else checkpoint


def _joined(
    path: Path, index: Checkpoint, entries: dict[str, Entry], mesh: "DeviceMesh | None"
) -> Checkpoint:
    if not shards.folder_of(path, index):
        return index
    if index[KEY]["format"] == FROZEN_FORMAT:
        return frozen.joined(path, index, entries, mmap=mesh is not None)
    return shards.joined(path, index, entries, mesh)
