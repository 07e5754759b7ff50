"""What can be told of sharding without ranks."""

import copy
import tempfile
from contextlib import ExitStack

import psutil
import pytest
import torch
from torch import nn
from toy import large, third_party

from samestep.errors import UserError
from samestep.fsdp.blocks import blocks_of, with_own_weights
from samestep.fsdp.internals import is_view
from samestep.fsdp.optimizers import adapt_to_shards
from samestep.fsdp.scratch import parameters_on_disk
from samestep.fsdp.sharded import _casting_again


def test_blocks_are_found_or_named():
    model, bert = large.Deep(3, 4), third_party.Bert(3)
    assert blocks_of(model, ()) == list(model.blocks)
    assert set(bert.net.bert.encoder.layer) <= set(blocks_of(bert, ()))
    assert blocks_of(model, (nn.Sequential,)) == [block.inner for block in model.blocks]
    with pytest.raises(UserError, match="names LSTM, and the model has no such layer"):
        blocks_of(model, (nn.LSTM,))


def test_a_block_with_a_tied_weight_stays_with_the_root():
    model = large.Deep(2, 4)
    model.head.weight = model.blocks[1].inner[0].weight
    assert with_own_weights(model, list(model.blocks)) == [model.blocks[0], model.blocks[2]]


def test_a_model_on_disk_has_the_same_weights_and_is_not_in_memory(tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))

    def build():
        torch.manual_seed(0)
        model = nn.Sequential(*(nn.Linear(512, 512) for _ in range(2)))
        model.append(copy.deepcopy(model[0]))
        for layer in model:
            nn.init.normal_(layer.weight)
        return model

    with parameters_on_disk():
        model = build()
    mapped = [each for each in psutil.Process().memory_maps() if str(tmp_path) in each.path]
    assert [each.rss for each in mapped] == [0, 0, 0] and not list(tmp_path.iterdir())
    torch.testing.assert_close(model.state_dict(), build().state_dict(), rtol=0, atol=0)


def test_under_autocast_backward_casts_the_weights_again():
    layer, inputs = nn.Linear(4, 4), torch.randn(3, 4, requires_grad=True)
    with torch.autocast("cpu"), _casting_again():
        loss = layer(inputs).sum()
    layer.weight.data.fill_(1)  # a copy that had been kept would not show this
    loss.backward()
    assert torch.equal(inputs.grad, torch.full((3, 4), 4.0))


def test_a_view_shows():
    tensor = torch.zeros(2, 2)
    assert is_view(tensor.view(-1)) and not is_view(tensor)


@pytest.mark.parametrize(
    ("kind", "warns"), [(torch.optim.AdamW, False), (torch.optim.Adafactor, False), (torch.optim.LBFGS, True)]
)
def test_an_optimiser_that_needs_all_weights_at_once_is_warned_of(kind, warns, caplog):
    with ExitStack() as cleanup:
        adapt_to_shards(kind(nn.Linear(2, 2).parameters()), cleanup)
    assert (f"While {kind.__name__} steps, trainer.fsdp saves no memory" in caplog.text) == warns
