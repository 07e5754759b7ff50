"""The readers. A sample is `context + 1` tokens, of which a model predicts all but the first."""

import zlib
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch

from samestep import Data, Split, Stream, UserError
from samestep.streams.lanes import Lane
from samestep.system import earlier_defaults, leases
from samestep.system.files import write_text
from samestep.system.types import Count, checked
from samestep.tasks.language import tokenizers
from samestep.tasks.language.tokenizers import Characters, Tokenizer

MOST_BYTES = 2**26  # of text that is read whole, to find its characters


def text_files(
    path: str | Sequence[str] | None,
    context: int,
    tokenizer: str = "bytes",
    field: str = "text",
    format: str | None = None,
    val: dict[str, Any] | None = None,
    end_token: str | int | None = None,
) -> Data:
    """`val` has the `path` of other files, or else the `share` of these that is held out."""
    if not path:
        raise UserError("Name the files, as in dataset.path='data/*.jsonl.gz'.")
    val, length = val or {"share": 0.01}, checked("dataset.context", Count, context) + 1
    train = _documents(path, field, format, context)
    if val.get("path"):
        held_out = _documents(val["path"], field, format, context)
        all_text = [train, held_out]
        for both in set(train.paths) & set(held_out.paths):
            raise UserError(
                f"{both} is in dataset.val.path, and in dataset.path too. Leave it out of that one."
            )
    else:
        all_text = [train]
        train, held_out = train.split(val["share"])
        if _is_empty(train) or _is_empty(held_out):
            raise UserError(
                f"With dataset.val.share={val['share']}, one part of these {train.bytes} bytes holds no document. "
                "Change it, lower dataset.context, or name other text as dataset.val.path."
            )
    alphabet = _alphabet(all_text) if tokenizer == "characters" else ""
    chosen = tokenizers.for_new_text(str(tokenizer), alphabet, end_token)
    if context <= len(chosen.start):
        raise UserError(f"dataset.context={context} leaves no room after the start tokens. Raise it.")
    of_tokens = f"{chosen.facts.get('checksum', '')}{chosen.facts.get('marks', '')}"
    return Data(
        _sequences(train.shuffle(), chosen, length),
        _sequences(held_out, chosen, length),
        facts={"tokenizer": chosen.facts, "context": context},
        fingerprint=f"{train.fingerprint}, {held_out.fingerprint}, {of_tokens}",
    )


def _documents(path: str | Sequence[str], field: str, format: str | None, context: int) -> Stream:
    records = Stream(path, format, columns=[field])
    if records.format == "lines" and not format:  # a line alone would be too little context
        return Stream(path, "passages", passage_bytes=8 * context)
    return records


def _sequences(documents: Stream, tokenizer: Tokenizer, length: int) -> Stream:
    """A model that has always seen a start token first needs it also where a sequence begins within a document."""
    packed = documents.map(_text).map(partial(_tokens, tokenizer)).pack(length - len(tokenizer.start))
    return packed.map(partial(_started, tokenizer, length)) if tokenizer.start else packed


def _started(tokenizer: Tokenizer, length: int, tokens: np.ndarray) -> np.ndarray:
    tokens = tokenizers.with_start(tokenizer, tokens)
    return np.pad(tokens, (0, length - len(tokens)), constant_values=-100)


def _is_empty(stream: Stream) -> bool:
    with suppress(UserError):  # a bad record, which the run may skip
        return next(iter(stream), None) is None
    return False


def _text(record: dict[str, Any]) -> str:
    ((field, text),) = record.items()
    if not isinstance(text, str | bytes):
        raise TypeError(f"its {field!r} is {type(text).__name__}, and not text")
    return text if isinstance(text, str) else text.decode()


def _tokens(tokenizer: Tokenizer, text: str) -> np.ndarray:
    if not text:
        return np.zeros(0, np.int64)
    tokens = tokenizers.with_start(tokenizer, tokenizer.encode(text))
    return tokens if tokenizer.end is None else np.append(tokens, tokenizer.end)


def _alphabet(streams: list[Stream]) -> str:
    found: set[str] = set()
    for text in _within_limit(_good_texts(streams), way_out="dataset.tokenizer=bytes"):
        found.update(text)
    return "".join(sorted(found))


def _good_texts(streams: list[Stream]) -> Iterator[str]:
    """The run meets the bad records again, and treats them as `loader.on_bad_sample` says."""
    for stream in streams:
        for read in stream.read(Lane(max_bad_share=1.0)):
            with suppress(TypeError, ValueError):
                yield from map(_text, read.samples)


def _within_limit(texts: Iterable[str], way_out: str) -> Iterator[str]:
    """The size of a file says little of the text in it."""
    size = 0
    for text in texts:
        size += len(text.encode(errors="replace"))
        if size > MOST_BYTES and not earlier_defaults.began_before(2):
            raise UserError(
                f"dataset.path holds more than {MOST_BYTES >> 20} MB of text, which is too much to read first for "
                f"its characters. Use {way_out}."
            )
        yield text


def python_docs(cache: str, **options: Any) -> Data:
    """The language reference that comes with Python, for `help()`. A repeated paragraph is kept once."""
    from pydoc_data.topics import topics

    text = "\n\n".join(
        dict.fromkeys(paragraph for topic in topics.values() for paragraph in topic.split("\n\n"))
    )
    path = Path(cache).expanduser() / f"python-docs-{zlib.crc32(text.encode()):08x}.txt"
    if not path.exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        with leases.turn(path):
            if not path.exists():
                write_text(path, text)
    return text_files(str(path), **options)


class Windows(Split):
    """Windows of tokens that begin every `stride` tokens."""

    in_memory = True

    def __init__(self, tokens: np.ndarray, length: int, stride: int) -> None:
        self._windows = torch.from_numpy(tokens).unfold(0, length, stride)

    def __len__(self) -> int:
        return len(self._windows)

    def load_batch(self, indices: np.ndarray, rows: Any) -> torch.Tensor:
        return self._windows[indices]


def character_windows(path: str | None, context: int, held_out: float) -> Data:
    """One small text in memory. Training draws windows from anywhere in its start, and its end validates."""
    if not path:
        raise UserError("Name the text file, as in dataset.path=input.txt.")
    passages = Stream(path, "passages").map(_text)
    text = "".join(_within_limit(passages, way_out="dataset=text_files"))
    tokenizer = Characters("".join(sorted(set(text))), has_end=False)
    length = checked("dataset.context", Count, context) + 1
    tokens = tokenizer.encode(text)
    cut = int(len(tokens) * (1 - held_out))
    if not length <= cut <= len(tokens) - length:
        raise UserError(
            f"{path} has {len(tokens)} characters. With dataset.held_out={held_out}, that leaves no window of "
            f"dataset.context={context} to train or to validate on."
        )
    return Data(
        Windows(tokens[:cut], length, stride=1),
        Windows(tokens[cut:], length, stride=context),
        facts={"tokenizer": tokenizer.facts, "context": context},
        fingerprint=f"{len(text)} characters ({zlib.crc32(text.encode()):08x})",
    )
