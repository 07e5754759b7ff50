"""A sharded checkpoint. Each rank writes its own rows, and reads only the files that hold those which it needs.

    last.ckpt                       the index: a checkpoint with a note in place of each sharded tensor
    shards-<step>-<word>/
        rank-<r>-<n>.safetensors    written by torch.distributed.checkpoint, whose usual format is a pickle
        files.json                  their sizes and checksums

A folder is never written twice, and its index is written last. So a kill leaves the earlier checkpoints whole.
The folders of `frozen.py` are named, checked, copied and removed in the same way.
"""

import json
import re
import uuid
import warnings
import zipfile
from collections import defaultdict
from collections.abc import Callable, Collection
from contextlib import suppress
from functools import lru_cache
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from samestep.errors import UserError
from samestep.remote.storage import fetch, fetch_shard
from samestep.resume import archives
from samestep.resume.archives import Damaged
from samestep.resume.state import FORMAT, KEY, SHARDED_FORMAT, Checkpoint
from samestep.resume.values import with_tensors
from samestep.system import checksums, dtensors, heartbeat
from samestep.system.checksums import Entry
from samestep.system.files import LISTING, SHARD_FOLDER, require_to_hold, write_json
from samestep.system.files import copy as copy_file
from samestep.system.urls import shown, url_of

if TYPE_CHECKING:
    from torch.distributed.device_mesh import DeviceMesh

FILE_BYTES = 2**27  # about. The writer holds two more copies of a file's content
FIRST_FROZEN = 100_000  # the files from this number on hold only frozen weights
NOTE = "in shards"
_FILE = re.compile(r"rank-\d+-\d+\.safetensors|frozen-\d+\.pt")
_OWN_INDEX = re.compile(r"(last|previous|best|(best|step)-\d{6,})\.ckpt")

Files = dict[int, dict[str, Tensor]]  # a rank's tensors, by the number of their file and their key


# Saving.


def split(checkpoint: Checkpoint, frozen: Collection[str]) -> tuple[Checkpoint, Files]:
    """On all ranks: the index, and the sharded tensors. `frozen` has the places of those that will hardly change."""
    files: Files = defaultdict(dict)
    totals = {0: 0, FIRST_FROZEN: 0}

    def take(key: str, tensor: Any) -> object:
        if not dtensors.is_sharded(tensor) or not tensor.placements[0].is_shard(0):
            return dtensors.whole(tensor)
        first = FIRST_FROZEN if key in frozen else 0
        number = first + totals[first] // FILE_BYTES
        totals[first] += tensor.nbytes // tensor.device_mesh.size()
        files[number][key] = tensor
        return {NOTE: key, "file": number, "shape": list(tensor.shape), "dtype": tensor.dtype}

    return with_tensors(checkpoint, take), dict(files)


def new_name(checkpoint: Checkpoint) -> str:
    return f"shards-{checkpoint['global_step']}-{uuid.uuid4().hex[:8]}"


def write(folder: Path, files: Files, rank: int) -> dict[str, Entry]:
    """This rank's part. It needs no other rank, so a thread can do it."""
    import torch.distributed.checkpoint as dcp

    warnings.filterwarnings("ignore", "torch.distributed is disabled")  # which it says of `no_dist`
    entries, own_folder = {}, folder / f".rank-{rank}"  # the writer gives all ranks' files one name
    try:
        for number, tensors in files.items():
            if not (held := _untied(tensors)):
                continue
            own_folder.mkdir(parents=True, exist_ok=True)
            writer = dcp.HuggingFaceStorageWriter(str(own_folder), save_distributed=True)
            # Or this thread would use the first GPU, whichever is the rank's.
            writer.per_thread_copy_ahead = 0
            dcp.save(held, storage_writer=writer, no_dist=True)
            (written,) = own_folder.iterdir()
            path = written.rename(folder / file_name(rank, number))
            own_folder.rmdir()
            entries[path.name] = checksums.entry_of(path)
            heartbeat.own.written += entries[path.name]["size"]
    except OSError as error:
        raise archives.cannot_write(folder, error) from error
    except dcp.CheckpointException as error:
        ((cause, _),) = error.failures.values()
        raise archives.cannot_write(folder, cause) from error
    return entries


def _untied(tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    """Those of which this rank has rows. safetensors refuses two that are the same memory, as tied weights are."""
    held, seen = {}, set()
    for key, each in tensors.items():
        if len(own := dtensors.local(each)):
            held[key] = each.clone() if own.data_ptr() in seen else each
            seen.add(own.data_ptr())
    return held


def commit(
    folder: Path,
    index: Checkpoint,
    write_index: Callable[[Checkpoint], None],
    by_rank: list[dict[str, Entry]],
) -> None:
    """On rank zero, once all have written."""
    write_json(folder / LISTING, {name: entry for own in by_rank for name, entry in own.items()})
    about = {"format": SHARDED_FORMAT, "shards": {"folder": folder.name, "ranks": len(by_rank)}}
    write_index(index | {KEY: index[KEY] | about})


def in_use(checkpoints: Path) -> list[str] | None:
    """The folders that any index here names, such as a copy called last.ckpt.bak.

    None if there is nothing to remove, or one of the run's own indexes cannot be read.
    """
    if not _folders_in(checkpoints):
        return None
    files = [
        path for path in checkpoints.iterdir() if not (path.name.startswith(".") or ".damaged" in path.name)
    ]
    files += [
        path for folder in files if not SHARD_FOLDER.fullmatch(folder.name) for path in folder.glob("*")
    ]
    names = []
    for path in filter(Path.is_file, files):
        is_own = path.parent == checkpoints and _OWN_INDEX.fullmatch(path.name)
        try:
            about = path.stat()
            if name := _folder_named_by(path, bool(is_own), (about.st_ino, about.st_ctime_ns, about.st_size)):
                names.append(name)
        except (UserError, OSError):
            if is_own:
                return None
    return names


@lru_cache(maxsize=2**16)
def _folder_named_by(path: Path, is_index: bool, version: object) -> str | None:
    """Each `version` of a file is read once, or each save would read all the kept ones again."""
    folder = (is_index or zipfile.is_zipfile(path)) and folder_of(path, archives.load(path, mmap=True))
    return folder.name if folder else None


def discard_others(checkpoints: Path, kept: list[str]) -> Path:
    """Moves them into a hidden folder, which it returns. That is quick, and deleting it may not be."""
    old, folders = checkpoints / ".old", _folders_in(checkpoints)
    require_to_hold(checkpoints)  # only now, so that none of them is a new holder's
    for folder in folders:
        if folder.name not in kept:
            with suppress(OSError):  # the next save tries again
                old.mkdir(exist_ok=True)
                folder.rename(old / folder.name)
    return old


def _folders_in(checkpoints: Path) -> list[Path]:
    return [path for path in checkpoints.glob("*-*") if SHARD_FOLDER.fullmatch(path.name)]


def file_name(rank: int, number: int) -> str:
    return f"rank-{rank:05}-{number:03}.safetensors"


# Loading. `path` is that of an index.


def folder_of(path: Path, index: Checkpoint) -> Path | None:
    """None for a checkpoint that is a single file."""
    if not (about := index.get(KEY, {}).get("shards")):
        return None
    if not SHARD_FOLDER.fullmatch(name := str(about["folder"])):
        raise Damaged(f"{shown(path)} is damaged: {name!r} is no folder of shards.")
    is_beside_its_target = path.is_symlink() and not (path.parent / name).exists()
    return (path.resolve() if is_beside_its_target else path).parent / name


def listing(path: Path, index: Checkpoint) -> dict[str, Entry]:
    """Its files, if it has any, once it is clear that they are there. Their checksums are left to their readers."""
    if not (folder := folder_of(path, index)):
        return {}
    fetch(folder / LISTING)
    with suppress(OSError, ValueError, TypeError, KeyError):
        entries = dict(json.loads((folder / LISTING).read_bytes()))
        if all(map(_FILE.fullmatch, entries)) and (
            url_of(folder) or all((folder / name).stat().st_size == entries[name]["size"] for name in entries)
        ):
            return entries
    raise Damaged(
        f"{shown(path)} is not whole: {folder.name}/ beside it is missing or lacks some of its files. "
        f"{_way_out(folder)}"
    )


def joined(path: Path, index: Checkpoint, entries: dict[str, Entry], mesh: "DeviceMesh | None") -> Checkpoint:
    """The checkpoint with its tensors: sharded over `mesh`, or whole if that is None."""
    from safetensors import safe_open

    folder, writers = folder_of(path, index), index[KEY]["shards"]["ranks"]
    assert folder
    notes = {note[NOTE]: note for note in notes_in(index)}
    tensors, reads = {}, defaultdict(list)
    for key, note in notes.items():
        count, *others = note["shape"]
        own = dtensors.rows_of(count, mesh.get_rank(), mesh.size()) if mesh else range(count)
        tensors[key] = torch.empty(len(own), *others, dtype=note["dtype"])
        if not own:
            continue
        each = len(dtensors.rows_of(count, 0, writers))
        for writer in range(own.start // each, (own.stop - 1) // each + 1):
            theirs = dtensors.rows_of(count, writer, writers)
            start, stop = max(own.start, theirs.start), min(own.stop, theirs.stop)
            rows = slice(start - theirs.start, stop - theirs.start)
            target = tensors[key][start - own.start : stop - own.start]
            reads[file_name(writer, note["file"])].append((key, rows, target))
    for name, wanted in reads.items():
        with safe_open(checked(folder, name, entries), "pt") as file:
            for key, rows, target in wanted:
                target.copy_(file.get_slice(key)[rows])
    if mesh:
        for key, note in notes.items():  # they stay on the CPU, or a GPU would hold its share twice
            tensors[key] = dtensors.of_rows(tensors[key], note["shape"], mesh).cpu()
    return whole(index, tensors)


def whole(index: Checkpoint, tensors: dict[str, Tensor]) -> Checkpoint:
    """With a tensor in place of each note."""
    checkpoint = _filled(index, tensors)
    del checkpoint[KEY]["shards"]
    checkpoint[KEY]["format"] = FORMAT
    return checkpoint


def copy(path: Path, index: Checkpoint, checkpoints: Path) -> None:
    """Its shards, if it has any, for a copy of the index in another folder."""
    if (folder := folder_of(path, index)) and folder.parent.resolve() != checkpoints.resolve():
        entries = listing(path, index)
        (checkpoints / folder.name).mkdir(exist_ok=True)
        for name in entries:
            if not checksums.matches(new := checkpoints / folder.name / name, entries[name]):
                copy_file(checked(folder, name, entries), new)
        write_json(checkpoints / folder.name / LISTING, entries)


def checked(folder: Path, name: str, entries: dict[str, Entry]) -> Path:
    file, entry = folder / name, entries.get(name)
    if not (entry and (checksums.matches(file, entry) or fetch_shard(file, entry))):
        raise Damaged(f"{shown(file)} is missing or fails its checksum. {_way_out(folder)}")
    return file


def _way_out(folder: Path) -> str:
    way_out = f"Copy {folder.name}/ from the run that wrote it"
    if folder.name.startswith("frozen"):
        return f"{way_out}, or from a new one with the same frozen weights, which writes it at its start."
    return f"{way_out}."


def notes_in(data: Any) -> list[dict[str, Any]]:
    if isinstance(data, dict):
        return [data] if NOTE in data else notes_in(list(data.values()))
    return [note for each in data for note in notes_in(each)] if type(data) in (list, tuple) else []


def _filled(data: Any, tensors: dict[str, Tensor]) -> Any:
    if isinstance(data, dict) and NOTE in data:
        return tensors[data[NOTE]]
    if isinstance(data, dict):
        for name, entry in data.items():
            data[name] = _filled(entry, tensors)
    return type(data)(_filled(each, tensors) for each in data) if type(data) in (list, tuple) else data
