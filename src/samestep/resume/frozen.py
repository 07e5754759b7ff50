"""Weights that training leaves alone are stored once, and not in each checkpoint.

    last.ckpt             an index, as of shards: a checkpoint with a note in place of each such tensor
    frozen-<digest>/
        frozen-<n>.pt     the tensors, by their digests
        files.json        the files' sizes and checksums

That a weight is frozen is only a reason to look at it. Each save takes its digest anew, so one that has changed all
the same goes into the checkpoint itself. The folder is written before any index that names it.
"""

import hashlib
import logging
import os
from collections import defaultdict
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from samestep.errors import UserError
from samestep.resume import archives, shards
from samestep.resume.archives import Damaged
from samestep.resume.state import FROZEN_FORMAT, KEY, Checkpoint
from samestep.resume.values import memory_key, with_tensors
from samestep.system import checksums, dtensors, heartbeat
from samestep.system.checksums import Entry
from samestep.system.files import LISTING, write_json
from samestep.system.urls import shown

log = logging.getLogger(__name__)

LEAST_BYTES = 2**25  # for less, a second file is not worth the trouble
_NOTE_BYTES = 2**10  # a smaller tensor gains little from being replaced by a note


def candidates(checkpoint: Checkpoint) -> dict[str, Tensor]:
    """By their places: the weights that no optimiser changes, and their copies, as EMA has.

    There are none unless they take twice as much as the trained ones.
    """
    if not (structure := checkpoint.get(KEY, {}).get("structure")):
        return {}
    weights = {name: each for name, each in checkpoint["state_dict"].items() if _is_ordinary(each)}
    if sum(each.nbytes for each in weights.values()) < LEAST_BYTES:
        return {}
    sizes = {memory_key(each): each.nbytes for each in weights.values()}  # tied weights count once
    stepped = {name for optimizer in structure["groups"] for group in optimizer for name in group}
    stepped -= set(structure["frozen"])
    # A hook may have renamed them, or the optimiser may step copies.
    if not stepped <= checkpoint["state_dict"].keys():
        return {}
    trained = {memory_key(weights[name]) for name in stepped & weights.keys()}
    trained_bytes = sum(sizes[key] for key in trained)
    if sum(sizes.values()) - trained_bytes < max(LEAST_BYTES, 2 * trained_bytes):
        return {}
    names = {name for name, each in weights.items() if memory_key(each) not in trained}
    shapes = {weights[name].shape for name in names}

    def may_be_one(place: str, tensor: Tensor) -> bool:
        """A copy within an attribute, as SWA has, is saved without its name."""
        return place.split("/")[-1] in names or ("/attributes/" in place and tensor.shape in shapes)

    found: dict[str, Tensor] = {}
    with_tensors(checkpoint, found.setdefault)
    return {place: each for place, each in found.items() if _is_ordinary(each) and may_be_one(place, each)}


def _is_ordinary(value: Any) -> bool:
    if not (type(value) is Tensor or dtensors.is_sharded(value)) or value.layout != torch.strided:
        return False
    is_special = value.is_quantized or value.is_nested or value.is_meta or value.is_complex()
    return not is_special and value.nbytes >= _NOTE_BYTES


def digest(tensor: Tensor) -> str:
    """Of its type, its layout and every bit."""
    found = hashlib.sha256(f"{tensor.dtype} {list(tensor.shape)} {tensor.stride()}".encode())
    for piece in tensor.detach().contiguous().view(-1).view(torch.uint8).split(2**22):
        found.update(piece.to("cpu", copy=True).numpy().data)  # NumPy would pin the weight's own memory
        heartbeat.own.written += len(piece)
    return found.hexdigest()


# Saving.


def set_apart(checkpoint: Checkpoint, last: Path) -> Checkpoint:
    """What to write in place of `checkpoint`, beside the run's `last` one. It writes their folder if need be."""
    if not (found := candidates(checkpoint)):
        return checkpoint
    owners: dict[Any, str] = {}  # tied weights are one tensor, known by its first place
    owner_of = {place: owners.setdefault(memory_key(each), place) for place, each in found.items()}
    digests = {place: digest(found[place]) for place in owners.values()}
    tensors = {each: found[place] for place, each in digests.items()}

    def size(some: Iterable[str]) -> int:
        return sum(tensors[each].nbytes for each in some)

    earlier, step = _outline(last), checkpoint["global_step"]
    folder = shards.folder_of(last, earlier)
    files = {
        note["digest"]: note["file"] for note in shards.notes_in(earlier) if note.get("digest") in tensors
    }
    steady = set(tensors) if step == 0 else set(files)
    if earlier and earlier["global_step"] < step:  # they may have been frozen only during the run
        steady |= tensors.keys() & earlier[KEY].get("frozen", ())
    if size(steady - files.keys()) >= LEAST_BYTES:
        folder, files = _write(last.parent, {each: tensors[each] for each in steady})
    checkpoint = checkpoint | {KEY: checkpoint[KEY] | {"frozen": list(tensors)}}  # for the next save
    if not folder or size(files) < LEAST_BYTES:
        return checkpoint

    def note(place: str, tensor: Tensor) -> object:
        if place not in found or (own := digests[owner_of[place]]) not in files:
            return tensor
        return {shards.NOTE: owner_of[place], "file": files[own], "digest": own}

    index = with_tensors(checkpoint, note)
    index[KEY] |= {"format": FROZEN_FORMAT, "shards": {"folder": folder.name}}
    return index


def _outline(path: Path) -> Checkpoint:
    """It is empty unless the checkpoint's folder is still there."""
    with suppress(UserError, OSError):
        shards.listing(path, index := archives.load(path, mmap=True))
        return index
    return {}


def _write(checkpoints: Path, tensors: dict[str, Tensor]) -> tuple[Path, dict[str, str]]:
    """Returns the folder, and each tensor's file. The same tensors always give the same names and bytes."""
    folder = checkpoints / f"frozen-{checksums.checksum(' '.join(sorted(tensors)).encode())[:8]}"
    contents, total = defaultdict(list), 0
    for each in sorted(tensors):
        contents[f"frozen-{total // shards.FILE_BYTES:03}.pt"].append(each)
        total += tensors[each].nbytes
    for name, held in contents.items():
        archives.write(folder / name, {each: tensors[each].detach().to("cpu", copy=True) for each in held})
    try:
        write_json(folder / LISTING, {name: checksums.entry_of(folder / name) for name in contents})
    except OSError as error:
        raise archives.cannot_write(folder, error) from error
    log.info(
        f"{total / 1e6:.0f} MB of frozen weights are stored once, in {shown(folder)}. A checkpoint needs that folder "
        "beside it. For one file that needs nothing else, export it with output=FILE.ckpt."
    )
    return folder, {each: name for name, held in contents.items() for each in held}


class ShardLinks:
    """Under FSDP, frozen weights have files of their own among the shards. One that is unchanged is only linked."""

    def __init__(self) -> None:
        self._latest: dict[int, tuple[dict[str, str], Path, Entry]] = {}  # by the file's number

    def write(self, folder: Path, files: shards.Files, rank: int) -> dict[str, Entry]:
        """Like `shards.write`."""
        entries: dict[str, Entry] = {}
        for number, tensors in files.items():
            path, is_frozen = folder / shards.file_name(rank, number), number >= shards.FIRST_FROZEN
            digests = (
                {key: digest(dtensors.local(each)) for key, each in tensors.items()} if is_frozen else {}
            )
            entries |= self._link(number, digests, path) or shards.write(folder, {number: tensors}, rank)
            if is_frozen and path.name in entries:
                self._latest[number] = digests, path, entries[path.name]
        return entries

    def _link(self, number: int, digests: dict[str, str], path: Path) -> dict[str, Entry]:
        with suppress(KeyError, OSError):  # there is no earlier file, or the file system has no hard links
            earlier, old, entry = self._latest[number]
            if earlier == digests and old.stat().st_size == entry["size"]:
                path.parent.mkdir(exist_ok=True)
                os.link(old, path)
                return {path.name: entry}
        return {}


# Loading.


def joined(path: Path, index: Checkpoint, entries: dict[str, Entry], mmap: bool) -> Checkpoint:
    """The checkpoint with its tensors. Those that were one memory are so again, and no others."""
    folder = shards.folder_of(path, index)
    notes = {each[shards.NOTE]: each for each in shards.notes_in(index)}
    assert folder
    stored, tensors, taken = dict[str, Tensor](), {}, set()
    for name in sorted({note["file"] for note in notes.values()}):
        stored |= archives.load(shards.checked(folder, name, entries), mmap)
    for place, note in notes.items():
        if (own := note["digest"]) not in stored:
            raise Damaged(f"{shown(folder)} holds other weights than {path.name} needs, such as for {place}.")
        tensors[place] = stored[own].clone() if own in taken else stored[own]
        taken.add(own)
    return shards.whole(index, tensors)
