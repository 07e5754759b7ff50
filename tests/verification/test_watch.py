"""What ties a model to the device count is found by watching it, whatever its classes are."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import samestep
from samestep.system.devices.rows import Rows
from samestep.verification.watch import Watch


class Model(nn.Module):
    def __init__(self, inner):
        super().__init__()
        self.weight, self.inner = nn.Parameter(torch.ones(4, 4)), inner

    def forward(self, values):
        return self.inner(values @ (self.weight - self.weight.mean(0)))


def findings(inner):
    model = Model(inner)
    watch, values = Watch(model, {4}), torch.randn(4, 4)
    with Rows((), 0, 4, 4), watch:
        model(values)
    return list(watch.findings.values())


LABELS = torch.tensor([0, 1, 2, -100])


@pytest.mark.parametrize(
    ("inner", "finding"),
    [
        (nn.BatchNorm1d(4), "inner uses batch statistics"),
        (nn.BatchNorm1d(4, track_running_stats=False), "inner uses batch statistics"),
        (lambda x: x - x.mean(dim=0), "Model uses batch statistics"),
        (lambda x: x / (x.std() + 1e-5), "Model uses batch statistics"),
        (nn.Dropout1d(), "inner draws random numbers"),
        (nn.GRU(4, 4, 2, dropout=0.5), "inner draws random numbers"),
        (nn.TransformerEncoderLayer(4, 1, 4), "inner.self_attn draws random numbers"),
        (nn.RReLU(), "inner draws random numbers"),
        (lambda x: x + torch.randn(4, generator=torch.Generator()), "Model draws random numbers"),
        (lambda x: x.sum() / (x > 0).sum(), "Model averages over a count that differs between devices"),
        (lambda x: F.cross_entropy(x, LABELS), "Model averages over a count that differs between devices"),
        (lambda x: x @ x.T, "Model compares a device's rows with each other"),
        (lambda x: x + x.flip(0), "Model compares a device's rows with each other"),
    ],
)
def test_a_dependence_is_named(inner, finding):
    assert findings(inner) == [finding]


@pytest.mark.parametrize(
    "inner",
    [
        nn.BatchNorm1d(4).eval(),
        nn.LayerNorm(4),
        nn.TransformerEncoderLayer(4, 1, 4, dropout=0),
        lambda x: x - x.mean(dim=-1, keepdim=True),
        lambda x: x.square().mean() + 0.1 * x.abs().mean(),
        lambda x: F.cross_entropy(x, LABELS.clamp(min=0)),
        lambda x: x - samestep.mean(x) + samestep.randn_like(x),
    ],
)
def test_none_is_made_up(inner):
    assert findings(inner) == []
