"""Compressed files. Each may have several members, as `cat` and parallel compressors make them."""

import bz2
import gzip
import io
import lzma
import zlib
from collections.abc import Callable, Iterator
from contextlib import suppress
from itertools import chain, islice, pairwise
from typing import Any

from isal import igzip, isal_zlib

from samestep.errors import UserError

COMPRESSIONS = {
    **dict.fromkeys((".gz", ".tgz"), "gzip"),
    **dict.fromkeys((".zst", ".zstd"), "zstd"),
    **dict.fromkeys((".bz2", ".tbz2"), "bz2"),
    **dict.fromkeys((".xz", ".txz"), "xz"),
}
ERRORS = (OSError, EOFError, zlib.error, lzma.LZMAError)  # of a damaged file

_STEP = 2**16
_ZSTD = b"\x28\xb5\x2f\xfd"
_USUAL_WINDOW, _LONGEST_WINDOW = 2**27, 2**31  # of zstd. pyarrow decodes no longer one than the first


def decompressed(stored: io.BufferedReader, compression: str | None, path: str) -> Iterator[bytes]:
    """Always in the same steps, so that damage shows at the same byte after a resume. Some may be empty."""
    import pyarrow as pa

    if compression == "gzip":  # pyarrow would refuse the zeros with which a tape or `dd` fills the last block
        return _gzip(stored)
    if compression in ("xz", "bz2"):
        return _members(stored, lzma.LZMADecompressor if compression == "xz" else bz2.BZ2Decompressor)
    if compression == "zstd" and (window := _zstd_window(stored.peek(32))) > _USUAL_WINDOW:
        try:
            import zstandard
        except ImportError:
            raise UserError(
                f"{path} was packed by zstd --long, with a window of {window >> 20} MiB. To read it, run "
                "pip install zstandard."
            ) from None
        return _long_zstd(stored, zstandard)
    return _steps(pa.CompressedInputStream(stored, compression))


def _steps(file: io.BufferedIOBase) -> Iterator[bytes]:
    return iter(lambda: file.read(_STEP), b"")


def _gzip(stored: io.BufferedReader) -> Iterator[bytes]:
    """ISA-L is three times as fast. It may get a step further in a damaged file, so `gzip` gives the last steps."""
    given = 0
    with suppress(*ERRORS, isal_zlib.error):  # type: ignore[arg-type]
        for step, _following in pairwise(chain(_steps(igzip.IGzipFile(fileobj=stored)), [b""])):
            yield step
            given += 1
        return
    stored.seek(0)
    yield from islice(_steps(gzip.GzipFile(fileobj=stored)), given, None)


def _members(stored: io.BufferedReader, decompressor: Callable[[], Any]) -> Iterator[bytes]:
    """`lzma.open` would end without a word at padding between two members, or at a damaged one."""
    data = b""
    while data or (data := stored.read(_STEP)):
        if data := data.lstrip(b"\0"):
            member = decompressor()
            yield member.decompress(data, _STEP)
            while not member.eof:
                yield member.decompress(_more(stored) if member.needs_input else b"", _STEP)
            data = member.unused_data


def _long_zstd(stored: io.BufferedReader, zstandard: Any) -> Iterator[bytes]:
    """Its `stream_reader` would take a file that is cut short for whole."""
    data, decoder = b"", zstandard.ZstdDecompressor(max_window_size=_LONGEST_WINDOW)
    try:
        while data or (data := stored.read(_STEP)):
            member = decoder.decompressobj()
            yield member.decompress(data)
            while not member.eof:
                yield member.decompress(_more(stored))
            data = member.unused_data
    except zstandard.ZstdError as error:
        raise OSError(str(error)) from error


def _more(stored: io.BufferedReader) -> bytes:
    if not (data := stored.read(_STEP)):
        raise EOFError("it ends within a compressed member")
    return data


def _zstd_window(start: bytes) -> int:
    """In bytes, as the header of the first frame says. RFC 8878 describes it."""
    if len(start) < 6 or not start.startswith(_ZSTD):
        return 0
    if start[4] & 0x20:  # it is as long as the content, whose size follows the number of a dictionary
        at = 5 + (0, 1, 2, 4)[start[4] & 3]
        return int.from_bytes(start[at : at + (1 << (start[4] >> 6))], "little")
    return (8 + (start[5] & 7)) << (7 + (start[5] >> 3))
