"""Tasks that break the promise in the usual ways."""

import errno
import hashlib
import os
from dataclasses import replace

import torch
import torch.nn.functional as F
from torch import nn

import samestep
import toy


class Normalised(toy.Net):
    def __init__(self, num_classes, width):
        super().__init__(num_classes, width)
        self.body.append(nn.BatchNorm1d(width))


class PrivateGenerator(toy.Net):
    def __init__(self, num_classes, width):
        super().__init__(num_classes, width)
        self.generator = torch.Generator().manual_seed(0)

    def loss(self, batch):
        return super().loss(batch)["loss"] * torch.rand((), generator=self.generator)


class WithoutDropout(toy.Net):
    """Its other noise is by row, and so the same on any number of virtual devices."""

    def __init__(self, num_classes, width):
        super().__init__(num_classes, width)
        self.body[3].p = 0


class LocalMean(toy.Net):
    def loss(self, batch):
        return F.cross_entropy(self.head(self.body(batch["image"])), batch["label"])


class Queueing(LocalMean):
    def __init__(self, num_classes, width):
        super().__init__(num_classes, width)
        self.register_buffer("queue", torch.zeros(12))

    def loss(self, batch):
        self.queue = torch.cat([batch["image"].sum((1, 2, 3)), self.queue])[:12]
        return super().loss(batch)


class Contrasting(toy.Net):
    def loss(self, batch):
        features = self.body(batch["image"])
        return F.cross_entropy(features @ features.T, torch.arange(len(features)))


class Ignoring(toy.Net):
    def loss(self, batch):
        labels = batch["label"].masked_fill(batch["image"][:, 0, 1, 1] > 1.5, -100)
        return F.cross_entropy(self.head(self.body(batch["image"])), labels)


class LocalNoise(toy.Net):
    def loss(self, batch):
        return samestep.mean(self.head(F.dropout(self.body(batch["image"]))).square())


def stale_copy(**settings):
    return replace(toy.read(**settings), fingerprint=f"copy {os.environ['RANK']}")


class FullDisk(toy.Net):
    def on_train_batch_end(self, *_):
        if self.global_rank == 0:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))


def _hang_in_c():
    toy.note("stuck", os.getpid())
    hashlib.pbkdf2_hmac("sha512", b"", b"", 2**31 - 1)


def stuck_data(**settings):
    _hang_in_c()


class Stuck(toy.Net):
    def loss(self, batch):
        _hang_in_c()


class Manual(toy.Net):
    def __init__(self, num_classes, width):
        super().__init__(num_classes, width)
        self.automatic_optimization = False

    def training_step(self, batch, batch_idx):
        self.optimizers().zero_grad()
        self.manual_backward(loss := self.loss(batch)["loss"])
        self.optimizers().step()
        return loss


class Noiseless(LocalMean):
    def __init__(self, num_classes, width):
        super().__init__(num_classes, width)
        del self.body[-1]


class GatheringInAHook(toy.Net):
    def on_train_batch_end(self, outputs, batch, batch_idx):
        samestep.gather(batch["label"])


class Stray(toy.Net):
    def loss(self, batch):
        return (super().loss(batch)["loss"] * torch.ones(2)).mean()


class Impatient(toy.Net):
    def loss(self, batch):
        loss = super().loss(batch)["loss"]
        return loss / max(1, loss.item()) / max(1, len(batch["label"].nonzero()))


class Overflowing(LocalMean):
    """In so many steps from the third on, its loss is too large for fp16."""

    def __init__(self, num_classes, width, steps):
        super().__init__(num_classes, width)
        self.steps = range(2, 2 + steps)

    def loss(self, batch):
        loss = super().loss(batch)
        return (loss.half() * 1e6).float() if self.global_step in self.steps else loss


class OverflowingStatistics(LocalMean):
    def __init__(self, num_classes, width):
        super().__init__(num_classes, width)
        self.norm = torch.nn.BatchNorm1d(1)

    def loss(self, batch):
        self.norm(torch.full((2, 1), torch.inf if self.global_step == 2 else 1.0))
        return super().loss(batch)
