import numpy as np
import open_clip
import pytest

from samestep.tasks.retrieval.text import END, MASK, START, mask_tokens, tokenize, tokenizer


def test_tokens_are_irras(reference):
    for case in reference["tokenizer"]:
        assert tokenize([case["text"]])[0].tolist() == case["ids"]


def test_padding_and_truncation_are_clips():
    texts = ["A man's RED t-shirt &amp; 42 bags!", "word " * 100, "He's (6ft)  tall,isn't he?", "it’s Ã©"]
    assert np.array_equal(tokenize(texts), open_clip.tokenize(texts))
    assert tokenize(["a", "a red coat"]).shape == (2, 5)


@pytest.mark.parametrize("text", ["jekyll", "a <end_of_text> b <start_of_text>", "<|endoftext|>"])
def test_words_do_not_become_special_tokens(text):
    inner = tokenize([text])[0, 1:-1]
    assert inner.max() < MASK
    assert tokenizer().decode(inner).replace(" ", "") == text.replace(" ", "")


def test_masking_has_berts_rates():
    tokens = np.tile([START, *range(1000, 1060), END, 0, 0], (4000, 1))
    masked, chosen = mask_tokens(tokens, np.random.default_rng(0).random((*tokens.shape, 3)))
    assert not chosen[:, [0, 61, 62, 63]].any()
    assert np.array_equal(masked[~chosen], tokens[~chosen])
    assert chosen[:, 1:61].mean() == pytest.approx(0.15, abs=0.003)
    new, old = masked[chosen], tokens[chosen]
    assert [(new == MASK).mean(), (new == old).mean()] == pytest.approx([0.8, 0.1], abs=0.01)
    random = new[(new != MASK) & (new != old)]
    assert 0 < random.min() < 100 and MASK - 100 < random.max() < MASK


def test_the_first_word_is_masked_when_none_was_drawn_but_never_the_end():
    tokens = np.array([[START, 320, 321, END], [START, END, 0, 0]])
    masked, chosen = mask_tokens(tokens, np.full((2, 4, 3), 0.99))
    assert masked.tolist() == [[START, MASK, 321, END], [START, END, 0, 0]]
    assert np.argwhere(chosen).tolist() == [[0, 1]]
