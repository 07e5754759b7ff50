"""Each test fails if Lightning, torch or torchmetrics changes a private part that `strategy/internals.py` uses."""

import inspect

import numpy as np
import pytorch_lightning as pl
import torch
import torchmetrics
from pytorch_lightning.loops import _EvaluationLoop, _TrainingEpochLoop
from torch import nn

from samestep.strategy import internals


def test_lightning_prepares_a_batch_in_these_three_calls():
    for method in (_TrainingEpochLoop.advance, _EvaluationLoop._evaluation_step):
        lines = [
            line for line in inspect.getsource(method).splitlines() if line.strip().startswith("batch = ")
        ]
        calls = [line for line in lines if "(" in line]
        names = ("convert_input", "_on_before_batch_transfer", "batch_to_device")
        assert all(name in line for name, line in zip(names, calls, strict=True))


def test_synchronised_batch_norm_shows():
    for wanted in (False, True):
        trainer = pl.Trainer(
            accelerator="cpu", devices=2, strategy="ddp", sync_batchnorm=wanted, logger=False
        )
        assert (trainer.strategy._layer_sync is not None) == internals.syncs_batch_norm(trainer) == wanted


def test_a_version_counts_changes_and_can_be_put_back():
    tensor = torch.ones(2)
    assert (internals.version(tensor), internals.version(tensor.add_(1))) == (0, 1)
    internals.set_versions([tensor], [0])
    assert internals.version(tensor) == 0


def test_a_copy_on_write_shows_a_change_through_data_and_no_reading():
    layer = nn.Linear(4, 4)
    before, (weight, bias) = layer.weight.tolist(), (each.data for each in layer.parameters())
    copies = [internals.copy_on_write(each) for each in (weight, bias)]
    layer(torch.ones(4)).sum().backward()
    layer.weight.data.add_(1)
    assert (
        internals.is_unwritten(bias) and not internals.is_unwritten(weight) and copies[0].tolist() == before
    )
    assert internals.has_memory(layer.weight, weight) and not internals.has_memory(layer.weight, copies[0])
    address = bias.const_data_ptr()
    del copies
    internals.end_copy_on_write(bias)
    assert not internals.is_unwritten(bias) and bias.data_ptr() == address
    foreign = [torch.from_numpy(np.ones(2)), torch.ones(2).share_memory_()]
    assert internals.can_copy_on_write(bias) and not any(map(internals.can_copy_on_write, foreign))


def test_buffers_are_listed_and_copied():
    layer = nn.BatchNorm1d(2)
    layer.register_buffer("cache", torch.ones(1), persistent=False)
    assert list(internals.buffers_of(layer)) == [name for name, _ in layer.named_buffers()]
    internals.copy_all([layer.running_mean, layer.num_batches_tracked], [torch.ones(2), torch.tensor(7)])
    assert layer.running_mean.tolist() == [1, 1] and layer.num_batches_tracked == 7


def test_a_metric_keeps_its_latest_value():
    metric = torchmetrics.SumMetric()
    metric(1.0), metric(2.0)
    assert internals.step_value(metric) == 2 and metric.compute() == 3
    assert internals.float_sums(metric) == ["sum_value"]
    metric.sum_value = torch.tensor(5.0)
    internals.forget_result(metric)
    assert metric.compute() == 5
