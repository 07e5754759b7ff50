"""Models that are mostly frozen."""

import pytorch_lightning as pl
import torch
from torch import nn

from toy import large, scripts

ROWS = 2**20  # of 9 numbers: 38 MB
TASK = ("dataset=toy", "model._target_=toy.frozen.Tuned", "optimizer.fused=false", "virtual_devices=2")


class Tuned(large.Deep):
    """With a table under two names, two layers that are equal but not tied, and weights that are not contiguous."""

    def __init__(self, num_classes, width, rows=ROWS):
        super().__init__(num_classes, width)
        self.table = nn.Embedding(rows, 9).requires_grad_(False)
        self.tied = nn.Embedding(1, 9)
        self.tied.weight = self.table.weight
        self.one, self.other = (nn.Linear(9, 64, bias=False).requires_grad_(False) for _ in range(2))
        self.other.load_state_dict(self.one.state_dict())
        self.register_buffer("turned", torch.randn(9, 64).T)

    def features(self, images):
        x = images.flatten(1) + self.table(torch.arange(9, device=self.device)).mean(0)
        return super().features(x + (self.one(x) * self.other(x)) @ self.turned / 64)


class Drifting(Tuned):
    """Frozen weights that change all the same, and so that no version counter shows it."""

    def __init__(self, num_classes, width):
        super().__init__(num_classes, width)
        self.norm = nn.BatchNorm1d(512).requires_grad_(False)

    def features(self, images):
        return super().features(images) + self.norm(images.flatten(1).repeat(1, 64)[:, :512]).mean()

    def on_train_batch_end(self, *_):
        self.one.weight.data[3, 3] += 0.01


class InStages(Tuned):
    """The table is frozen, then trained in epoch 1, and then frozen again."""

    def parameter_groups(self, lr, weight_decay):
        return [{"params": list(self.parameters())}]

    def on_train_epoch_start(self):
        self.table.requires_grad_(self.current_epoch == 1)


class Plain(scripts.Quiet):
    def __init__(self):
        pl.seed_everything(0)
        super().__init__()
        self.table = nn.Embedding(ROWS, 9).requires_grad_(False)

    def forward(self, x):
        return super().forward(x + self.table.weight[-1, :6])
