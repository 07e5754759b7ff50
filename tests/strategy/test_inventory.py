"""An inventory that still holds is the one that a new search would give."""

from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch import nn
from torchmetrics import MeanMetric

from samestep.strategy.inventory import Inventory
from samestep.strategy.model_state import as_it_is


class Helper:
    def __init__(self):
        self.total, self.layers = torch.zeros(1), [nn.Linear(1, 1)]


def trainer():
    model = nn.Sequential(nn.Linear(2, 2), nn.BatchNorm1d(2), nn.Sequential(), nn.ReLU())
    model.helper, model.count, model.state, model.kept = Helper(), 0, None, {"a": torch.ones(1)}
    model.long, model.metric, model.scale = [torch.ones(1)] * 1001, MeanMetric(), torch.ones(2)
    optimizer = torch.optim.SGD(model.parameters())
    model.lazy = nn.LazyLinear(1)
    return SimpleNamespace(lightning_module=model, optimizers=[optimizer])


def described(inventory):
    parts = inventory.parts
    by_path = (parts.holders, parts.owners, parts.tensors, parts.arrays, parts.containers)
    listed = (inventory.layers, inventory.parameters, parts.metrics, parts.steppers)
    ids = [{path: id(value) for path, value in each.items()} for each in by_path]
    return ids, [list(map(id, each)) for each in listed], parts.attribute_of


CHANGES = [
    "model.state = torch.ones(1)",
    "model.state = np.ones(1)",
    "model.other = model.scale; del model.scale",
    "model.scale.requires_grad_()",
    "model.scale.data = torch.ones(1).expand(2)",
    "model[2].append(nn.Linear(1, 1))",
    "model[0] = nn.Linear(2, 2)",
    "model[3].slope = nn.Parameter(torch.ones(1))",
    "model[3].register_buffer('seen', torch.ones(1))",
    "model[1].running_mean = torch.ones(2)",
    "model.metric.inner = nn.Linear(1, 1)",
    "model.helper.total = model.helper.total + 1",
    "model.helper.layers[0].bias = None",
    "model.kept['b'] = model.kept.pop('a')",
    "model.long.pop()",
    "model.lazy(torch.ones(1))",
    "optimizer.add_param_group({'params': [model.helper.layers[0].weight]})",
    "optimizer.param_groups[0]['params'].append(model.helper.layers[0].weight)",
    "optimizer.load_state_dict(optimizer.state_dict())",
]
OF_VALUES = "model.count += 1; model.eval(); optimizer.param_groups[0]['lr'] /= 2; model.scale += 1"


@pytest.mark.parametrize("change", [*CHANGES, OF_VALUES])
def test_it_holds_until_the_structure_changes(change):
    fit = trainer()
    before = Inventory(fit, {})
    exec(change, globals() | {"np": np, "model": fit.lightning_module, "optimizer": fit.optimizers[0]})
    is_the_same = described(Inventory(fit, {})) == described(before)
    assert before.still_holds({}) == is_the_same == (change == OF_VALUES)
    assert not before.still_holds({"own_buffers": True})


@pytest.mark.filterwarnings("ignore:torch.quantize_per_tensor")
def test_a_quantised_tensor_is_put_back_like_any_other():
    model = nn.Module()
    model.table, other = (
        torch.quantize_per_tensor(torch.full((2,), x), 0.5, 0, torch.qint8) for x in (1.0, 2.0)
    )
    put_back = as_it_is(model)
    model.table.copy_(other)
    put_back()
    assert model.table.dequantize().tolist() == [1, 1]
