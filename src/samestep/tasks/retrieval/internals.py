"""All use of what open_clip does not document. `tests/tasks/retrieval/test_internals.py` fails when it changes."""

import re

from open_clip import CLIP, SimpleTokenizer
from torch import Tensor


def tokenizer_with_mask(text: str, token: int) -> SimpleTokenizer:
    """CLIP's tokenizer, in which `text` takes `token`, the slot of the last merge."""
    clip = SimpleTokenizer()
    clip.bpe_ranks.popitem()  # "jekyll" is now spelt in two pieces
    clip.encoder[text], clip.decoder[token], clip.cache[text] = token, text + "</w>", text
    # Only the mask can be spelt out: a caption that names the end token must not end there.
    words = clip.pat.pattern.split("|", len(clip.all_special_ids))[-1]
    clip.pat = f"{re.escape(text)}|{words}"
    return clip


def text_tokens(clip: CLIP, tokens: Tensor) -> Tensor:
    """`CLIP.encode_text` without its pooling, and for fewer tokens than the context length."""
    length = tokens.shape[1]
    x = clip.token_embedding(tokens % clip.vocab_size) + clip.positional_embedding[:length]
    x = clip.transformer(x, attn_mask=clip.attn_mask[:length, :length])
    return clip.ln_final(x) @ clip.text_projection
