"""From text to tokens and back. A tokenizer's `facts` are plain values, so a checkpoint can build it again."""

import json
import logging
import re
import zlib
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Protocol

import numpy as np

from samestep.errors import UserError, install_extra
from samestep.system import earlier_defaults

log = logging.getLogger(__name__)

_AN_END = re.compile(r"</s>|\W+(eos|end.?of.?(text|sentence|sequence))\W+", re.IGNORECASE)


class Tokenizer(Protocol):
    size: int
    start: Sequence[int]  # the tokens that begin each document, sequence and prompt
    end: int | None  # the token that follows each document
    facts: dict[str, Any]

    def encode(self, text: str) -> np.ndarray: ...

    def decode(self, tokens: Sequence[int]) -> str: ...


class Bytes:
    start: Sequence[int] = ()

    def __init__(self) -> None:
        self.size, self.facts = 257, {"name": "bytes"}
        self.end: int | None = 256

    def encode(self, text: str) -> np.ndarray:
        return np.frombuffer(text.encode(), np.uint8).astype(np.int64)

    def decode(self, tokens: Sequence[int]) -> str:
        return bytes(tokens).decode(errors="replace")


class Characters:
    start: Sequence[int] = ()

    def __init__(self, alphabet: str, has_end: bool) -> None:
        self.alphabet, self.size = alphabet, len(alphabet) + has_end
        self.end = len(alphabet) if has_end else None
        self.facts = {"name": "characters", "alphabet": alphabet, "has_end": has_end}
        self._tokens = {character: token for token, character in enumerate(alphabet)}

    def encode(self, text: str) -> np.ndarray:
        try:
            return np.fromiter(map(self._tokens.__getitem__, text), np.int64, len(text))
        except KeyError as error:
            raise UserError(f"The character {error} is not in the model's alphabet. Leave it out.") from None

    def decode(self, tokens: Sequence[int]) -> str:
        return "".join(self.alphabet[token] for token in tokens)


class Pretrained:
    """One of Hugging Face's: a name on the hub, a folder, or a tokenizer.json. `mark` gives it its start and end."""

    def __init__(self, name: str) -> None:
        path, library = Path(name).expanduser(), transformers()
        self.name = str(path.absolute()) if path.exists() else name
        try:
            if path.is_file():
                self._inner = library.PreTrainedTokenizerFast(tokenizer_file=self.name)
            else:
                self._inner = library.AutoTokenizer.from_pretrained(self.name, trust_remote_code=False)
        except Exception as error:  # the tokenizers library raises no narrower one
            raise UserError(
                f"dataset.tokenizer={self.name} cannot be loaded. Give bytes, characters, a name on the Hugging Face "
                f"hub, a folder or a tokenizer.json.\n{error}"
            ) from error
        self._inner.encode("", add_special_tokens=False)  # turns off any saved padding and truncation
        self._vocabulary = vocabulary = self._inner.get_vocab()
        self._special = [each.content for each in self._inner.added_tokens_decoder.values() if each.special]
        if vocabulary.keys() <= set(self._special):  # which transformers makes of a model without a tokenizer
            raise UserError(
                f"dataset.tokenizer={self.name} has no vocabulary. Save a tokenizer there, or name another."
            )
        self.size = max(vocabulary.values()) + 1
        self.facts: dict[str, Any] = {
            "name": self.name,
            "checksum": zlib.crc32(repr(sorted(vocabulary.items())).encode()),
        }
        # What facts without marks stand for, as in the checkpoints of earlier releases.
        usual = [vocabulary.get(each) for each in ("<|endoftext|>", "<|end_of_text|>", "</s>")]
        self.end = next((each for each in (self._inner.eos_token_id, *usual) if each is not None), None)
        self.start: Sequence[int] = []

    def mark(self, start: list[int], end: int | None) -> None:
        if (start, end) != (self.start, self.end):
            self.start, self.end = start, end
            self.facts["marks"] = {"start": start, "end": end}
        # The rest is for an export.
        if end not in (None, self._inner.eos_token_id):
            self._inner.eos_token = self._inner.convert_ids_to_tokens(end)
        before, after = self.added_tokens()
        if before and not start:
            self._inner.add_bos_token = False
            if after or self.added_tokens()[0]:  # one like BERT's adds both again when it is loaded
                log.warning(
                    f"This model is trained without the start token that {self.name} adds. Call the tokenizer of "
                    "an export with add_special_tokens=False."
                )

    def added_tokens(self) -> tuple[list[int], list[int]]:
        """Those that transformers puts before and after a text. To have a `bos_token` is not to use it."""
        words = sorted(token for word, token in self._vocabulary.items() if word not in self._special)
        text = self.decode(words[:: 1 + len(words) // 16])
        encoded = self._inner(text, return_special_tokens_mask=True, verbose=False)
        tokens, is_added = encoded["input_ids"], encoded["special_tokens_mask"]
        return tokens[: is_added.index(0)], tokens[len(tokens) - is_added[::-1].index(0) :]

    def find_end(self, named: str | int | None) -> int | None:
        """The one that is named, or else declared, or else appended to each text, or else called an end."""
        if named is False:
            return None
        if named is not None:
            return self._named_end(named)
        called_so = [each for each in self._special if _AN_END.fullmatch(each)]
        appended = self._inner.convert_ids_to_tokens(self.added_tokens()[1])
        found = self._declared_end() or appended[-1:] or called_so
        if len(found) != 1 or found[0] not in self._vocabulary:
            raise self._no_end(f"dataset.tokenizer={self.name} does not say which token ends a document")
        return self._vocabulary[found[0]]

    def _named_end(self, named: str | int) -> int:
        """A number is an id. Only so can an ordinary token be chosen, since a word such as `none` is one too."""
        setting = f"dataset.end_token={named}"
        if type(named) is int and named in self._vocabulary.values():
            if (word := self._inner.convert_ids_to_tokens(named)) not in self._special:
                log.warning(f"{setting} ends each document with {word!r}, which is no special token.")
            return named
        if not isinstance(named, str) or named not in self._vocabulary:
            raise self._no_end(f"{setting} is no token of {self.name}")
        token = self._vocabulary[named]
        if named not in self._special and not _AN_END.fullmatch(named):
            raise self._no_end(f"{setting} is ordinary text. If you mean that, give its id, {token}")
        return token

    def _no_end(self, problem: str) -> UserError:
        return UserError(
            f"{problem}. Name an end token, as in \"dataset.end_token='<eos>'\", or set dataset.end_token=false for "
            f"none. The first special tokens are: {' '.join(self._special[:12]) or 'none'}"
        )

    def _declared_end(self) -> list[str]:
        """A tokenizer.json has no place for it, so transformers writes it in a file beside that."""
        token, path = self._inner.eos_token, Path(self.name)
        for name in ("tokenizer_config.json", "special_tokens_map.json"):
            if not token and path.name == "tokenizer.json" and (file := path.with_name(name)).is_file():
                try:
                    token = json.loads(file.read_bytes()).get("eos_token")
                except (ValueError, AttributeError) as error:
                    raise UserError(
                        f"{file} is damaged: {error}. Mend it, or set dataset.end_token."
                    ) from error
        return [token["content"] if isinstance(token, dict) else token] if token else []

    def encode(self, text: str) -> np.ndarray:
        inner = self._inner
        if not inner.is_fast or inner.split_special_tokens or hasattr(inner, "fill_token"):  # Code Llama's
            return np.array(inner.encode(text, add_special_tokens=False, verbose=False), np.int64)
        # Without transformers' checks and the tokens' offsets, one text costs no more than it does in a batch.
        (encoded,) = inner.backend_tokenizer.encode_batch_fast([text], add_special_tokens=False)
        return np.array(encoded.ids, np.int64)

    def decode(self, tokens: Sequence[int]) -> str:
        return self._inner.decode(tokens)


def for_new_text(name: str, alphabet: str, end_token: str | int | None) -> Tokenizer:
    tokenizer = from_facts(name, alphabet)
    if not isinstance(tokenizer, Pretrained):
        if end_token is not None:
            raise UserError(
                f"dataset.tokenizer={name} has its own end token. Leave dataset.end_token={end_token} out."
            )
    elif not earlier_defaults.began_before(2):
        tokenizer.mark(tokenizer.added_tokens()[0], tokenizer.find_end(end_token))
    elif end_token is not None:
        tokenizer.mark([], tokenizer.find_end(end_token))
    return tokenizer


def from_facts(
    name: str,
    alphabet: str = "",
    has_end: bool = True,
    checksum: int | None = None,
    marks: dict[str, Any] | None = None,
) -> Tokenizer:
    if name in ("bytes", "characters"):
        return Bytes() if name == "bytes" else Characters(alphabet, has_end)
    tokenizer = Pretrained(name)
    if checksum not in (None, tokenizer.facts["checksum"]):
        raise UserError(
            f"The tokenizer {name} has another vocabulary than the model was trained with. Restore it."
        )
    if marks:
        tokenizer.mark(list(marks["start"]), marks["end"])
    elif checksum is not None:
        tokenizer.mark([], tokenizer.end)
    return tokenizer


def with_start(tokenizer: Tokenizer, tokens: np.ndarray) -> np.ndarray:
    """Text from a chat template has it already."""
    has_it = tokens[: len(tokenizer.start)].tolist() == list(tokenizer.start)
    return tokens if has_it else np.concatenate([tokenizer.start, tokens])


def transformers() -> Any:
    try:
        import transformers
    except ImportError:
        raise UserError(
            f"Hugging Face's models and tokenizers need an extra: {install_extra('hf')}"
        ) from None
    return transformers
