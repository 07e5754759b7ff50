"""Image files as uint8 arrays of one size, decoded once into a cache that ranks and workers share."""

import functools
import hashlib
import json
import logging
import math
import os
import shutil
import stat
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
import PIL
import torch
import torch.nn.functional as F
from PIL import Image, ImageOps
from rich.console import Console
from rich.progress import track
from torch import Tensor

from samestep.errors import UserError
from samestep.system import leases
from samestep.system.files import atomic_write

log = logging.getLogger(__name__)

MAX_PIXELS = 25_000_000
FORMATS = ("JPEG", "PNG", "BMP", "WEBP", "TIFF", "GIF", "PPM")  # Pillow hands some others to outside programs
SPARE_BYTES = 2**30  # the cache must not take the last room for checkpoints
CHUNK = 1024  # images that a kill can cost
LABEL_BYTES = 16


class ImageTooLarge(UserError):
    pass


def decode(file: Path, size: tuple[int, int]) -> np.ndarray:
    """[3, height, width], upright and in RGB."""
    try:
        with Image.open(file, formats=FORMATS) as opened:
            if opened.width * opened.height > MAX_PIXELS:
                raise Image.DecompressionBombError
            ImageOps.exif_transpose(opened, in_place=True)
            image: Image.Image = opened
            if image.mode == "F" or (image.mode == "I" and np.asarray(image).max() >= 2**16):
                raise ValueError("its pixels are floats or have 32 bits, and so no known range")
            if image.mode.startswith("I"):  # 16 bits, which convert() would clip to white
                image = Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
            pixels = torch.from_numpy(np.array(image if image.mode == "RGB" else image.convert("RGB")))
    except Image.DecompressionBombError:
        raise ImageTooLarge(
            f"{file} has more than the limit of {MAX_PIXELS:,} pixels. Scale it down."
        ) from None
    except (OSError, SyntaxError, ValueError) as error:
        raise UserError(f"{file} cannot be read as an image ({error}). Replace it.") from None
    return _resize(pixels, *size).numpy()


def _resize(pixels: Tensor, height: int, width: int) -> Tensor:
    """Pillow's bilinear filter, to within a grey level and several times as fast. Channels move first."""
    bilinear = functools.partial(F.interpolate, mode="bilinear", antialias=True)
    planes = bilinear(pixels.permute(2, 0, 1)[None], (len(pixels), width)).contiguous()
    # torch is fastest on four interleaved channels. Down a column, any four neighbours can pose as those.
    four = math.gcd(width, 4)
    tall = bilinear(planes.view(3, len(pixels), -1, four).permute(0, 3, 1, 2), (height, width // four))
    return tall.permute(0, 2, 3, 1).reshape(3, height, width).contiguous()


def _stamp(file: str) -> tuple[int, int, int]:
    try:
        status = os.stat(file)
    except OSError:
        return (-1, 0, 0)
    # The change time also moves when a copy keeps the size and the modification time.
    return (status.st_size if stat.S_ISREG(status.st_mode) else -1, status.st_mtime_ns, status.st_ctime_ns)


def _contents(folder: Path, paths: Sequence[str], stamps: np.ndarray, cache: Path | None) -> np.ndarray:
    """A 64-bit digest of each file. The cache remembers it for as long as the file's stamp stays the same."""
    contents, memo = np.zeros(len(paths), np.uint64), None
    if cache:
        memo = cache / f"digests-{digest([str(folder.resolve()), paths])}.npz"
        with suppress(Exception), np.load(memo) as kept:  # it has checksums, and damage raises many things
            contents = kept["contents"] * (kept["stamps"] == stamps).all(axis=1)

    def of_file(index: int) -> int:
        with suppress(OSError), (folder / paths[index]).open("rb") as file:
            return int.from_bytes(hashlib.file_digest(file, "sha256").digest()[:8])
        return 0  # decoding it gives the message

    if todo := np.flatnonzero((contents == 0) & (stamps[:, 0] >= 0)).tolist():
        with ThreadPoolExecutor() as pool:
            contents[todo] = np.fromiter(pool.map(of_file, todo), np.uint64)
        if memo:
            with suppress(OSError):
                memo.parent.mkdir(parents=True, exist_ok=True)
                with leases.turn(memo), atomic_write(memo) as out:
                    np.savez(out, contents=contents, stamps=stamps)
    return contents


class Images:
    """`images[i]` is `decode` of the i-th path, whether the cache is complete, partial, stale, damaged or absent.

    The cache is one file: a label per image, then the pixels. A label holds the digest of the file that they
    come from and their checksum, and is written after them. So copies of a data set can share it.
    """

    def __init__(self, folder: Path, paths: Sequence[str], size: tuple[int, int], cache: Path | None) -> None:
        self.folder, self.paths, self.size = folder, paths, size
        self.stamps = np.array([_stamp(f"{folder}/{path}") for path in paths], np.int64).reshape(-1, 3)
        self._cache_folder, self.cache = cache, None
        if cache:  # the first image tells apart sets that have the same file names
            key = digest([paths, self.contents[:1].tolist(), size, PIL.__version__, torch.__version__])
            self.cache = cache / f"images-{key}.u8"
        self._image_bytes, self._labels_bytes = 3 * size[0] * size[1], LABEL_BYTES * len(paths)
        self._cache_bytes = self._labels_bytes + len(paths) * self._image_bytes
        self._mapped: tuple[np.ndarray, np.ndarray] | None = None

    def __len__(self) -> int:
        return len(self.paths)

    def __getitem__(self, index: int) -> np.ndarray:
        if self._mapped is None:
            self._mapped = self._map()
        labels, cached = self._mapped
        content, checksum = labels[index].copy()  # at once, as another copy of the data may be rewriting it
        if content and content == self.contents[index]:
            if _checksum(pixels := cached[index].copy()) == checksum:
                return pixels
            self._disown(index)
        return decode(self.file(index), self.size)

    def __getstate__(self) -> dict[str, Any]:
        return {**self.__dict__, "_mapped": None}  # a spawned worker maps the file, instead of getting a copy

    def resized(self, size: tuple[int, int]) -> "Images":
        return self if size == self.size else Images(self.folder, self.paths, size, self._cache_folder)

    @functools.cached_property
    def contents(self) -> np.ndarray:
        """Each file's digest. A search needs none, and so reads only the files that it has not encoded."""
        return _contents(self.folder, self.paths, self.stamps, self._cache_folder)

    def file(self, index: int) -> Path:
        return self.folder / self.paths[index]

    @property
    def file_sizes(self) -> np.ndarray:
        """In bytes; -1 for a missing file."""
        return self.stamps[:, 0]

    def build_cache(self) -> None:
        """Decode the images that are new or have changed. Without room for them, say so and carry on."""
        if self.cache is None or self._cached().all():
            return
        try:
            self.cache.parent.mkdir(parents=True, exist_ok=True)
            with leases.turn(self.cache):
                self._fill(self.cache)
        except OSError as error:
            log.warning(
                f"Cannot write the image cache in {self.cache.parent}: {error}. Decoding at each use is "
                "slower, and gives the same result. Set dataset.cache to use another folder."
            )
        self._mapped = None

    def _has_file(self) -> bool:
        return self.cache is not None and _stamp(str(self.cache))[0] == self._cache_bytes

    def _cached(self) -> np.ndarray:
        return (self._map()[0][:, 0] == self.contents) & (self.contents != 0)

    def _map(self) -> tuple[np.ndarray, np.ndarray]:
        """The labels and the pixels."""
        if self.cache is None or not self._has_file():
            return np.zeros((len(self), 2), np.uint64), np.empty(0)
        whole = np.asarray(np.memmap(self.cache, np.uint8, "r"))
        labels, pixels = np.split(whole, [self._labels_bytes])
        return labels.view(np.uint64).reshape(-1, 2), pixels.reshape(len(self), 3, *self.size)

    def _disown(self, index: int) -> None:
        assert self.cache
        _warn_of_damage(self.cache)
        with suppress(OSError), self.cache.open("r+b") as out:
            out.seek(index * LABEL_BYTES)
            out.write(bytes(LABEL_BYTES))

    def _fill(self, cache: Path) -> None:
        todo = np.flatnonzero(~self._cached()).tolist()
        needed, free = len(todo) * self._image_bytes + SPARE_BYTES, shutil.disk_usage(cache.parent).free
        if todo and needed > free:
            raise OSError(f"it needs {needed / 1e9:.1f} GB free, and the disk has {free / 1e9:.1f} GB")
        chunks = [todo[start : start + CHUNK] for start in range(0, len(todo), CHUNK)]
        console = Console(stderr=True)
        with cache.open("r+b" if self._has_file() else "wb") as out, ThreadPoolExecutor() as pool:
            out.truncate(self._cache_bytes)
            label = f"Caching {len(todo):,} images"
            for chunk in track(
                chunks, label, console=console, transient=True, disable=not console.is_terminal
            ):
                decoded = zip(chunk, pool.map(self._try_decode, chunk), strict=True)
                self._write(out, {index: pixels for index, pixels in decoded if pixels is not None})

    def _try_decode(self, index: int) -> np.ndarray | None:
        try:
            return decode(self.file(index), self.size)
        except ImageTooLarge:
            raise
        except UserError as error:
            log.warning(f"{error} The run will stop when it needs this image.")
            return None

    def _write(self, out: BinaryIO, images: dict[int, np.ndarray]) -> None:
        for index, pixels in images.items():
            out.seek(self._labels_bytes + index * self._image_bytes)
            out.write(pixels.data)
        out.flush()
        os.fsync(out.fileno())
        for index, pixels in images.items():
            out.seek(index * LABEL_BYTES)
            out.write(np.array([self.contents[index], _checksum(pixels)], np.uint64).data)
        out.flush()


def _checksum(pixels: np.ndarray) -> int:
    """The sum of the bytes, taken eight at a time. Unlike a CRC, it is about as quick as reading them."""
    flat, odd = pixels.reshape(-1), pixels.size % 8
    return (int(flat[odd:].view(np.uint64).sum()) + int.from_bytes(flat[:odd].data)) % 2**64


@functools.cache
def _warn_of_damage(cache: Path) -> None:
    log.warning(
        f"{cache} is damaged. Those images are decoded from their files, and cached again at the next start."
    )


def digest(plain: object) -> str:
    return hashlib.sha256(json.dumps(plain).encode()).hexdigest()[:16]
