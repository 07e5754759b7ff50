"""From text to tokens and back. A tokenizer's `facts` are plain values, so a checkpoint can build it again."""

import zlib
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Protocol

import numpy as np

from samestep import UserError


class Tokenizer(Protocol):
    size: int
    end: int | None  # the token that follows each document
    facts: dict[str, Any]

    def encode(self, text: str) -> np.ndarray: ...

    def decode(self, tokens: Sequence[int]) -> str: ...


class Bytes:
    def __init__(self) -> None:
        self.size, self.facts = 257, {"name": "bytes"}
        self.end: int | None = 256

    def encode(self, text: str) -> np.ndarray:
        return np.frombuffer(text.encode(), np.uint8).astype(np.int64)

    def decode(self, tokens: Sequence[int]) -> str:
        return bytes(tokens).decode(errors="replace")


class Characters:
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
    """One of Hugging Face's: a name on the hub, a folder, or a tokenizer.json."""

    def __init__(self, name: str) -> None:
        path, library = Path(name).expanduser(), transformers()
        name = str(path.absolute()) if path.exists() else name
        try:
            if path.is_file():
                self._inner = library.PreTrainedTokenizerFast(tokenizer_file=name)
            else:
                self._inner = library.AutoTokenizer.from_pretrained(name, trust_remote_code=False)
        except Exception as error:  # the tokenizers library raises no narrower one
            raise UserError(
                f"dataset.tokenizer={name} cannot be loaded. Give bytes, characters, a name on the Hugging Face "
                f"hub, a folder or a tokenizer.json.\n{error}"
            ) from error
        vocabulary = self._inner.get_vocab()
        usual = [
            vocabulary[each] for each in ("<|endoftext|>", "<|end_of_text|>", "</s>") if each in vocabulary
        ]
        self.size, self.end = max(vocabulary.values()) + 1, self._inner.eos_token_id
        self.end = usual[0] if self.end is None and usual else self.end
        self.facts = {"name": name, "checksum": zlib.crc32(repr(sorted(vocabulary.items())).encode())}

    def encode(self, text: str) -> np.ndarray:
        return np.array(self._inner.encode(text, add_special_tokens=False, verbose=False), np.int64)

    def decode(self, tokens: Sequence[int]) -> str:
        return self._inner.decode(tokens)


def from_facts(name: str, alphabet: str = "", has_end: bool = True, checksum: int | None = None) -> Tokenizer:
    if name in ("bytes", "characters"):
        return Bytes() if name == "bytes" else Characters(alphabet, has_end)
    tokenizer = Pretrained(name)
    if checksum not in (None, tokenizer.facts["checksum"]):
        raise UserError(
            f"The tokenizer {name} has another vocabulary than the model was trained with. Restore it."
        )
    return tokenizer


def transformers() -> Any:
    try:
        import transformers
    except ImportError:
        raise UserError(
            "Hugging Face's models and tokenizers need an extra: pip install -e '.[hf]'"
        ) from None
    return transformers
