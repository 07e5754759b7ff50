"""Each test fails if Lightning, torch or torchmetrics changes a private part that `turns/internals.py` uses."""

import inspect

import pytorch_lightning as pl
import torch
import torchmetrics
from pytorch_lightning.loops import _EvaluationLoop, _TrainingEpochLoop
from torch import nn

from samestep.turns import internals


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
        trainer = pl.Trainer(accelerator="cpu", sync_batchnorm=wanted, logger=False)
        assert internals.synchronises_batchnorm(trainer) == wanted


def test_a_change_to_a_tensor_shows():
    tensor = torch.ones(2)
    versions = [internals.version(tensor), internals.version(tensor.add_(1))]
    tensor.data = torch.zeros(2)
    assert len({*versions, internals.version(tensor)}) == 3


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
