"""Alarms for an open_clip that has changed what `tasks/retrieval/internals.py` uses."""

import open_clip
import torch

from samestep.tasks.retrieval import internals
from samestep.tasks.retrieval.text import MASK, MASK_TEXT


def test_the_mask_takes_the_last_merge_and_changes_no_other_word():
    stock, ours = open_clip.SimpleTokenizer(), internals.tokenizer_with_mask(MASK_TEXT, MASK)
    assert stock.encode("jekyll") == [MASK] == ours.encode(MASK_TEXT) and len(ours.encode("jekyll")) == 2
    red, coat = stock.encode("a man's red"), stock.encode("coat, 42!")
    assert ours.encode(f"a man's red {MASK_TEXT} coat, 42!") == [*red, MASK, *coat]
    assert ours.decode([MASK]).strip() == MASK_TEXT


def test_the_text_features_are_open_clips_own():
    vision = open_clip.CLIPVisionCfg(layers=1, width=8, head_width=8, patch_size=8, image_size=8)
    clip = open_clip.CLIP(8, vision, open_clip.CLIPTextCfg(vocab_size=9, width=8, heads=1, layers=1)).double()
    tokens = torch.tensor([[7, 1, 2, 8] + [0] * 73])
    torch.testing.assert_close(internals.text_tokens(clip, tokens[:, :5])[:, 3], clip.encode_text(tokens))
