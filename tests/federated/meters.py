"""The smallest task that can be federated: each meter's reading is a shared function plus its own offset."""

import os
from dataclasses import dataclass

import numpy as np
import torch
from pytorch_lightning import Callback
from torch import nn

import samestep

TASK = (
    "dataset=toy",
    "dataset._target_=federated.meters.read",
    "+dataset.path=null",
    "model._target_=federated.meters.Offsets",
    "best.metric=rmse",
)


@dataclass
class Readings:
    inputs: torch.Tensor  # [samples, meters, 3]
    members: list
    splits: tuple = ()

    def __len__(self):
        return len(self.inputs)

    def load_batch(self, indices, rows):
        inputs = self.inputs[indices]
        offsets = torch.tensor([float(name[1:]) for name in self.members])
        if set(os.environ.get("METERS_BROKEN", "").split()) & set(self.members) and self.splits:
            offsets = offsets * torch.nan
        return {"inputs": inputs, "targets": inputs.sum(-1).tanh() + offsets}

    def subset(self, places):
        return _data([inputs[:, places] for inputs in self.splits], [self.members[place] for place in places])


def _data(splits, members):
    train = Readings(splits[0], members, tuple(splits))
    val, test = (Readings(inputs, members) if len(inputs) else None for inputs in splits[1:])
    notes = {"unit": "kWh", "mean": splits[0].mean().item()}
    return samestep.Data(train, val, test, {"meters": len(members)}, f"{members} {notes}", notes=notes)


def read(size, val, test, seed, root, path):
    """`path` stands for a client's own file: its text names the meters."""
    members = open(path).read().split() if path else [f"m{number}" for number in range(7)]  # noqa: SIM115
    columns = [
        np.random.default_rng([seed, int(name[1:])]).normal(size=(size + val + test, 3)) for name in members
    ]
    return _data(torch.tensor(np.stack(columns, 1)).float().split([size, val, test]), members)


class Offsets(samestep.Task):
    private = ("offsets",)
    loss_metric = "mse"

    def __init__(self, meters, width, dropout=0.2):
        super().__init__()
        self.body = nn.Sequential(nn.Linear(3, width), nn.Tanh(), nn.Dropout(dropout), nn.Linear(width, 1))
        self.offsets = nn.Parameter(torch.randn(meters))

    def errors(self, batch):
        return (self.body(batch["inputs"])[..., 0] + self.offsets - batch["targets"]).square()

    def loss(self, batch):
        return samestep.mean(self.errors(batch))

    def evaluate(self, batch):
        errors = self.errors(batch).double()
        return {"squared": errors.sum(1), "count": torch.ones_like(errors).sum(1)}

    def score(self, outputs, dataset):
        return self.score_sums(outputs)

    @staticmethod
    def score_sums(sums):
        mse = (sums["squared"].sum() / sums["count"].sum()).item()
        return {"mse": mse, "rmse": mse**0.5}


class AllShared(Offsets):
    private = ()


class Overflowing(Offsets):
    def loss(self, batch):
        return super().loss(batch) * (torch.inf if self.global_step == 0 else 1)


class Noise(Callback):
    def on_train_epoch_start(self, trainer, module):
        module.offsets.data += torch.rand(())

    on_train_epoch_end = on_train_epoch_start
