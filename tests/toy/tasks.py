"""Tasks with everyday needs."""

from dataclasses import replace

import torch
import torch.nn.functional as F
import torchmetrics
from pytorch_lightning import Callback
from torch import nn

import samestep
import toy


def listed(**settings):
    data = toy.read(**settings)
    return replace(data, train=[data.train[index] for index in range(len(data.train))])


def by_epoch(epoch, size=22, **settings):
    toy.note("read", epoch)
    return toy.read(size=size - 5 * epoch, **settings)


class _Patchy(toy.Points):
    allow_none = True

    def __getitem__(self, index):
        sample = super().__getitem__(index) | {"caption": "text" if index % 2 else None}
        return None if index in (1, 5, 6, 7, 8, 9) else sample


def patchy(**settings):
    data = toy.read(**settings)
    data.train.__class__ = data.val.__class__ = _Patchy
    return data


class Captioned(toy.Net):
    def loss(self, batch):
        assert set(batch["caption"]) <= {"text", None}
        toy.note("trained", len(batch["label"]))
        return super().loss(batch)


class Skipping(toy.Net):
    def loss(self, batch):
        if self.trainer.fit_loop.batch_idx in (1, 2):
            return None
        return F.cross_entropy(self.head(self.body(batch["image"])), batch["label"])


class Measured(toy.Net):
    def __init__(self, num_classes, width):
        super().__init__(num_classes, width)
        self.f1, self.count = (
            torchmetrics.F1Score("multiclass", num_classes=num_classes),
            torchmetrics.SumMetric(),
        )

    def evaluate(self, batch):
        self.f1.update(self.head(self.body(batch["image"])), batch["label"])
        self.count.update(len(batch["label"]))
        self.log_dict({"f1": self.f1, "count": self.count})
        return super().evaluate(batch)


class Gan(toy.Net):
    def __init__(self, num_classes, width):
        super().__init__(num_classes, width)
        self.automatic_optimization = False
        self.generator, self.critic = nn.Linear(2, 9), nn.Linear(9, 1)
        self.requires_grad_(False).generator.requires_grad_()
        self.critic.requires_grad_()

    def training_step(self, batch, batch_idx):
        real = batch["image"].flatten(1)
        fake = self.generator(samestep.randn_like(real[:, :2]))
        losses = {
            "generator": lambda: -self.critic(fake),
            "critic": lambda: self.critic(fake.detach()) - self.critic(real),
        }
        for optimizer, (name, loss) in zip(self.optimizers(), losses.items(), strict=True):
            optimizer.zero_grad()
            self.manual_backward(value := F.softplus(loss()).mean())
            optimizer.step()
            if name == "critic" or batch_idx % 2:
                self.log(name, value)


class Reweighting(Callback):
    def on_train_epoch_end(self, trainer, module):
        trainer.train_dataloader.dataset.weights = [float(index < 3) for index in range(22)]


class Counting(toy.Net):
    def __init__(self, num_classes, width):
        super().__init__(num_classes, width)
        self.steps = torch.zeros(())

    def loss(self, batch):
        self.steps += 1
        return super().loss(batch)["loss"] / self.steps
