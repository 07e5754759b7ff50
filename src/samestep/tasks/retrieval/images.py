"""Image files as uint8 arrays of one size, decoded once into a cache that ranks and workers share."""

import hashlib
import json
import logging
import math
import os
import shutil
import stat
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
import PIL
import torch
import torch.nn.functional as F
from filelock import FileLock
from PIL import Image, ImageOps
from rich.console import Console
from rich.progress import track
from torch import Tensor

from samestep.errors import UserError

log = logging.getLogger(__name__)

MAX_PIXELS = 25_000_000
FORMATS = ("JPEG", "PNG", "BMP", "WEBP", "TIFF", "GIF", "PPM")  # Pillow hands some others to outside programs
SPARE_BYTES = 2**30  # the cache must not take the last room for checkpoints
CHUNK = 1024  # images that a kill can cost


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
    bilinear = partial(F.interpolate, mode="bilinear", antialias=True)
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


class Images:
    """`images[i]` is `decode` of the i-th path, whether the cache is complete, partial, stale or absent.

    The cache is one file: a stamp per image, then the pixels. An image's pixels count only while its stamp
    equals its file's, and the stamp is written after them.
    """

    def __init__(self, folder: Path, paths: Sequence[str], size: tuple[int, int], cache: Path | None) -> None:
        self.folder, self.paths, self.size = folder, paths, size
        self.stamps = np.array([_stamp(f"{folder}/{path}") for path in paths], np.int64).reshape(-1, 3)
        key = digest([str(folder.resolve()), paths, size, PIL.__version__, torch.__version__])
        self.cache = cache / f"images-{key}.u8" if cache else None
        self._image_bytes = 3 * size[0] * size[1]
        self._cache_bytes = self.stamps.nbytes + len(paths) * self._image_bytes
        self._mapped: tuple[np.ndarray, np.ndarray] | None = None

    def __len__(self) -> int:
        return len(self.paths)

    def __getitem__(self, index: int) -> np.ndarray:
        if self._mapped is None:
            self._mapped = self._map()
        cached, pixels = self._mapped
        return pixels[index] if cached[index] else decode(self.file(index), self.size)

    def __getstate__(self) -> dict[str, Any]:
        return {**self.__dict__, "_mapped": None}  # a spawned worker maps the file, instead of getting a copy

    def resized(self, size: tuple[int, int]) -> "Images":
        cache = self.cache.parent if self.cache else None
        return self if size == self.size else Images(self.folder, self.paths, size, cache)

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
            with FileLock(self.cache.with_suffix(".lock")):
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
        if self.cache is None or not self._has_file():
            return np.zeros(len(self), bool)
        return (np.fromfile(self.cache, np.int64, self.stamps.size).reshape(-1, 3) == self.stamps).all(axis=1)

    def _map(self) -> tuple[np.ndarray, np.ndarray]:
        cached = self._cached()
        if self.cache is None or not cached.any():
            return cached, np.empty(0)
        pixels = np.memmap(self.cache, np.uint8, "r", self.stamps.nbytes, (len(self), 3, *self.size))
        return cached, np.asarray(pixels)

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
            out.seek(self.stamps.nbytes + index * self._image_bytes)
            out.write(pixels.data)
        out.flush()
        os.fsync(out.fileno())
        for index in images:
            out.seek(index * self.stamps[index].nbytes)
            out.write(self.stamps[index].data)
        out.flush()


def digest(plain: object) -> str:
    return hashlib.sha256(json.dumps(plain).encode()).hexdigest()[:16]
