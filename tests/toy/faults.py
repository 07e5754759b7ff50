"""Faults for `debug=verify` to find. Each is in a layer, a callback or a transform, as they tend to be."""

import itertools
import time
import uuid

import numpy as np
import torch
from pytorch_lightning import Callback
from torch import nn
from torchvision import transforms

import toy

CALLS = 0


class Warming(nn.Module):
    def __init__(self):
        super().__init__()
        self.clock = itertools.count(1)

    def forward(self, x):
        return x * (1 + 1 / next(self.clock))


class Counted(nn.Module):
    def forward(self, x):
        global CALLS
        CALLS += 1
        return x + CALLS / 100


class Unseeded(nn.Module):
    def forward(self, x):
        return x + np.random.default_rng().normal()


class RankNoise(nn.Module):
    def forward(self, x):
        return x + torch.distributed.get_world_size() if torch.distributed.is_initialized() else x


class Remembering(nn.Module):
    """Only a stop between two validations loses what it knows."""

    def __init__(self):
        super().__init__()
        seen = []
        self.count = lambda: seen.append(1) or len(seen)

    def forward(self, x):
        return x if self.training else x + self.count() / 100


class With(toy.Net):
    def __init__(self, num_classes, width, layer):
        super().__init__(num_classes, width)
        self.body.append(layer)


class LateDecay(Callback):
    """Nothing shows before the fifth epoch."""

    def __init__(self):
        self.factors = (0.9**epoch for epoch in itertools.count())

    def on_train_epoch_end(self, trainer, module):
        factor = next(self.factors)
        if trainer.current_epoch >= 4:
            trainer.optimizers[0].param_groups[0]["lr"] *= factor


class ByTheClock(Callback):
    def on_before_optimizer_step(self, trainer, module, optimizer):
        module.head.bias.grad += time.time_ns() % 997 / 997


class Mixing(Callback):
    """No fault."""

    def on_train_batch_start(self, trainer, module, batch, batch_idx):
        batch["image"].lerp_(batch["image"].flip(0), torch.rand(()).item())


class Listing(Callback):
    """Its list has one entry for each rank's batch, and is joined over the ranks."""

    def __init__(self):
        self.rows = []

    def on_train_batch_start(self, trainer, module, batch, batch_idx):
        self.rows.append(len(batch["image"]))

    def on_train_epoch_end(self, trainer, module):
        rows = module.all_gather(torch.tensor(sum(self.rows))).sum()
        module.head.bias.data[0] += rows / 100
        self.rows.clear()


class Jitter:
    def __call__(self, image):
        return image + uuid.uuid4().int % 997 / 997


class Cycling:
    def __init__(self):
        self.calls = itertools.count()

    def __call__(self, image):
        return image + next(self.calls) % 97 / 97


class _Transformed(toy.Points):
    def __getitem__(self, index):
        sample = super().__getitem__(index)
        return sample | {"image": self.transform(sample["image"])}


def transformed(transform, **settings):
    data = toy.read(**settings)
    data.train.__class__ = _Transformed
    data.train.transform = transforms.Compose([transforms.RandomVerticalFlip(), transform])
    return data
