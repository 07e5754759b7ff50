"""CLIP's tokens, and their masking for masked language modelling."""

from collections.abc import Sequence
from functools import cache

import numpy as np
from open_clip import SimpleTokenizer

from samestep.tasks.retrieval.internals import tokenizer_with_mask

CONTEXT_LENGTH = 77
# As in IRRA, the mask borrows the slot of CLIP's last merge, so that no pretrained tensor changes shape.
MASK, START, END = 49405, 49406, 49407
MASK_TEXT = "<|mask|>"
VOCABULARY_SIZE = END + 1


@cache
def tokenizer() -> SimpleTokenizer:
    return tokenizer_with_mask(MASK_TEXT, MASK)


def tokenize(captions: Sequence[str]) -> np.ndarray:
    """[captions, length]: start, up to 75 tokens, end, then zeros up to the longest caption's length."""
    tokens = np.zeros((len(captions), CONTEXT_LENGTH), np.int32)
    for row, caption in zip(tokens, captions, strict=True):
        ids = [START, *_encode(caption)[: CONTEXT_LENGTH - 2], END]
        row[: len(ids)] = ids
    return np.ascontiguousarray(tokens[:, : tokens.argmax(axis=1).max(initial=0) + 1])


def _encode(caption: str) -> list[int]:
    # Repairing text takes most of the time, and plain ASCII needs none: its words can be looked up.
    if caption.isascii() and caption.isprintable() and "&" not in caption:
        return [token for word in caption.split() for token in _encode_word(word)]
    return tokenizer().encode(caption)


@cache
def _encode_word(word: str) -> list[int]:
    return tokenizer().encode(word)


def mask_tokens(tokens: np.ndarray, uniform: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """BERT's masking. `uniform` is [captions, length, 3]. Returns the new tokens and the chosen positions."""
    choice, action, word = np.moveaxis(uniform, -1, 0)
    chosen = (choice < 0.15) & (tokens > 0) & (tokens < MASK)
    replacement = np.select([action < 0.8, action < 0.9], [MASK, 1 + (word * (MASK - 1)).astype(int)], tokens)
    masked = np.where(chosen, replacement, tokens)
    # Every caption gets at least one word to guess. The end token stays: the feature is read there.
    idle = ~chosen.any(axis=1) & (tokens[:, 1] != END)
    masked[idle, 1], chosen[idle, 1] = MASK, True
    return masked, chosen
