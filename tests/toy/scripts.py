"""Plain Lightning modules, each with one habit that could tie it to the device count, and a script for them."""

import copy
import os
import random
import tempfile
from contextlib import suppress

import numpy as np
import pytorch_lightning as pl
import torch
import torch.nn.functional as F
import torchmetrics
from pytorch_lightning.plugins import MixedPrecision
from pytorch_lightning.plugins.environments import TorchElasticEnvironment
from torch import nn
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader, TensorDataset

import samestep
import toy
from samestep.resume.store import weights_sha256
from samestep.system.devices import ordered_sum
from samestep.system.devices.ranks import Ranks

ACCELERATOR = os.environ.get("TOY_ACCELERATOR", "cpu")


def points(size, seed=0):
    generator = torch.Generator().manual_seed(seed)
    labels = torch.randint(3, (size,), generator=generator)
    return TensorDataset(torch.randn(size, 6, generator=generator) + labels[:, None], labels)


class Quiet(pl.LightningModule):
    """No noise, so that other programs can check it."""

    options = {}  # noqa: RUF012  # for the Trainer

    def __init__(self):
        super().__init__()
        self.body = nn.Sequential(nn.Linear(6, 8), nn.Tanh())
        self.head = nn.Linear(8, 3)

    def forward(self, x):
        return self.head(self.body(x))

    def loss(self, x, y):
        return F.cross_entropy(self(x), y)

    def training_step(self, batch, batch_idx):
        loss = self.loss(*batch)
        self.log("loss", loss, on_epoch=True, sync_dist=True)
        return loss

    def validation_step(self, batch, batch_idx):
        x, y = batch
        self.log_dict({"val": F.cross_entropy(self(x), y), "one": 1})
        self.log("seen", float(len(x)), reduce_fx="sum", sync_dist=True)
        self.log("largest", x.max(), reduce_fx="max")

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1, momentum=0.9, weight_decay=0.01)


class Normalised(Quiet):
    def __init__(self):
        super().__init__()
        self.body.insert(1, nn.BatchNorm1d(8))


class Noisy(Quiet):
    def __init__(self):
        super().__init__()
        self.body.extend([nn.Dropout(0.2), nn.AlphaDropout(0.1)])

    def on_after_batch_transfer(self, batch, dataloader_idx):
        return batch[0] + 0.1 * torch.randn_like(batch[0]), batch[1]

    def loss(self, x, y):
        return super().loss(x.mul_(1 + 0.1 * random.random()) + 0.1 * np.random.rand(), y)

    def on_after_backward(self):
        self.head.bias.grad += 0.01 * torch.randn_like(self.head.bias)

    def on_train_batch_end(self, *_):
        self.log("drawn", torch.rand(()), on_epoch=True, sync_dist=True)

    def configure_optimizers(self):
        optimizer = torch.optim.AdamW(self.parameters(), 0.05)
        plateau = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, patience=0, threshold=0.5)
        return {"optimizer": optimizer, "lr_scheduler": {"scheduler": plateau, "monitor": "val"}}


class Accumulating(Noisy):
    options = {"accumulate_grad_batches": 2, "gradient_clip_val": 0.3}  # noqa: RUF012


class Brain16(Noisy):
    options = {"precision": "bf16-mixed"}  # noqa: RUF012


class Scaled(Quiet):
    """The scale starts so high that the first steps overflow and are skipped."""

    @property
    def options(self):
        return {
            "plugins": [MixedPrecision("16-mixed", ACCELERATOR, torch.amp.GradScaler(ACCELERATOR, 2.0**22))]
        }

    def on_train_epoch_end(self):
        self.log("scale", self.trainer.precision_plugin.scaler.get_scale())


class Choosy(Quiet):
    """Parameters that are tied, never used, used by some rows, sparse, complex, and unfrozen on the way."""

    def __init__(self):
        super().__init__()
        self.never, self.experts = nn.Linear(2, 2), nn.ModuleList(nn.Linear(8, 8) for _ in range(3))
        self.tied, self.table = nn.Linear(8, 3), nn.Embedding(5, 3, sparse=True)
        self.tied.weight = self.head.weight
        self.phase = nn.Parameter(torch.ones(3, dtype=torch.complex64))
        self.conv = nn.Conv2d(2, 2, 2).to(memory_format=torch.channels_last)
        self.body.requires_grad_(False)

    def on_train_epoch_end(self):
        self.body.requires_grad_(True)

    def loss(self, x, y):
        features = self.experts[y[0]](self.body(x))
        logits = self.head(features) + self.tied(features) + self.table(y) * self.phase.real
        return F.cross_entropy(logits + self.conv(features.view(-1, 2, 2, 2)).mean(), y)

    def configure_optimizers(self):
        rest = [each for each in self.parameters() if each is not self.table.weight]
        return torch.optim.SGD([{"params": rest, "weight_decay": 0.1}, {"params": [self.table.weight]}], 0.1)


class Checkpointed(Quiet):
    reentrant = False

    def __init__(self):
        super().__init__()
        self.block = nn.Sequential(nn.Linear(8, 8), nn.Dropout(0.3))

    def loss(self, x, y):
        features = self.body(x)
        for _ in range(2):
            features = checkpoint(self.block, features, use_reentrant=self.reentrant)
        return F.cross_entropy(self.head(features), y)


class Reentrant(Checkpointed):
    reentrant = True


class Taught(Quiet):
    """A counter, and a teacher that follows the student, both changed within the step."""

    def __init__(self):
        super().__init__()
        self.steps, self.teacher = 0, copy.deepcopy(self.body).requires_grad_(False)

    def loss(self, x, y):
        self.steps += 1
        for teacher, student in zip(self.teacher.parameters(), self.body.parameters(), strict=True):
            teacher.data = 0.8 * teacher.data + 0.2 * student.data
        return super().loss(x, y) + F.mse_loss(self.body(x), self.teacher(x)) / self.steps


class Stateful(Taught):
    """Also a buffer that grows, and torchmetrics objects."""

    def __init__(self):
        super().__init__()
        self.register_buffer("queue", torch.zeros(1, 6))
        self.accuracy = torchmetrics.Accuracy("multiclass", num_classes=3)
        self.average = torchmetrics.MeanMetric()

    def loss(self, x, y):
        self.queue = torch.cat([self.queue, x[:1]])
        self.accuracy(self(x), y)
        self.average(x.sum())
        self.log("average", self.average, on_epoch=True)
        self.log("accuracy", self.accuracy, on_epoch=True)
        return super().loss(x + self.queue.mean(), y)


class StatefulGathering(Stateful):
    def loss(self, x, y):
        return super().loss(x, y) + samestep.gather(self.body(x)).var()


class Mixing(Quiet):
    def on_train_batch_start(self, batch, batch_idx):
        batch[0].lerp_(batch[0].flip(0), 0.3 * random.random())


class OneMean(Quiet):
    def loss(self, x, y):
        return samestep.mean(F.cross_entropy(self(x), y, reduction="none"), mask=y > 0)


class UsedMean(OneMean):
    def loss(self, x, y):
        loss = super().loss(x, y)
        self.log("perplexity", loss.exp())
        return loss


class SometimesUsedMean(OneMean):
    def loss(self, x, y):
        loss = super().loss(x, y)
        return loss + 0 if y[0] == 0 else loss


class GlobalContrast(Quiet):
    def loss(self, x, y):
        left, right = samestep.gather(self.body(x)), samestep.gather(self.body(x.flip(1)))
        return F.cross_entropy(left @ right.T, torch.arange(len(left), device=x.device)) + super().loss(x, y)


class LocalContrast(Quiet):
    """Each device has a loss of its own rows, whose gradient flows to the others'."""

    def loss(self, x, y):
        features, alike = self.body(x), y[:, None] == samestep.gather(y)
        return (features @ samestep.gather(features).T - alike.to(x.dtype)).square().mean()


class Chained(Quiet):
    """One exchange feeds the next, three deep."""

    def loss(self, x, y):
        features = self.body(x)
        centred = features - samestep.mean(features)
        similar = (centred @ samestep.gather(centred).T).logsumexp(dim=1)
        return samestep.mean(similar * F.cross_entropy(self.head(centred), y, reduction="none")).sqrt()

    def validation_step(self, batch, batch_idx):
        self.log("val", self.loss(*batch))


class Aliased(Quiet):
    """Autograd gives both offsets the same tensor as their gradient."""

    def __init__(self):
        super().__init__()
        self.left, self.right = nn.Parameter(torch.zeros(6)), nn.Parameter(torch.ones(6))

    def loss(self, x, y):
        return super().loss(x + (self.left[None] + self.right[None]), y)


class Remembering(Quiet):
    """State that follows the data: in a buffer that is not saved, a frozen parameter, a number and a tensor."""

    def __init__(self):
        super().__init__()
        self.register_buffer("centre", torch.zeros(6), persistent=False)
        self.codebook = nn.Parameter(torch.zeros(6), requires_grad=False)
        self.baseline, self.latest = 1.0, torch.zeros(6)

    def loss(self, x, y):
        loss = super().loss(x - self.centre + self.codebook * self.latest, y) / self.baseline
        self.centre.lerp_(x.mean(0), 0.5)
        self.codebook.data.lerp_(x[0], 0.5)
        if y[0] == 0:
            self.baseline, self.latest = 0.5 * self.baseline + loss.item(), x[0]
        return loss


class MixingOnTheWay(GlobalContrast):
    """The hook that moves the batch keeps a number for the step, and updates a buffer."""

    def __init__(self):
        super().__init__()
        self.register_buffer("centre", torch.zeros(6))

    def on_after_batch_transfer(self, batch, dataloader_idx):
        if self.training:
            self.share = random.random()
            self.centre.lerp_(batch[0].mean(0), 0.5)
            batch[0].mul_(self.share).sub_(self.centre)
        return batch

    def loss(self, x, y):
        return self.share * super().loss(x, y)


class Reading(Quiet):
    """A hook scores what validation returns, and a metric is computed within the step."""

    def __init__(self):
        super().__init__()
        self.count = torchmetrics.SumMetric()

    def validation_step(self, batch, batch_idx):
        self.count.update(len(batch[0]))
        self.count.compute()
        self.log("count", self.count)
        return self(batch[0])

    def on_validation_batch_end(self, outputs, batch, batch_idx):
        self.log("val", F.cross_entropy(outputs, batch[1]))


class Fetching(Quiet):
    def training_step(self, dataloader_iter):
        return self.loss(*next(dataloader_iter)[0])


class Recorder(pl.Callback):
    def __init__(self):
        self.metrics = []

    def on_train_batch_end(self, trainer, module, outputs, *_):
        self.metrics.append({"returned": outputs["loss"].item()})
        self.on_train_epoch_end(trainer, module)

    def on_train_epoch_end(self, trainer, module):
        self.metrics.append({name: repr(value.item()) for name, value in trainer.callback_metrics.items()})


def trainer_for(model, callbacks=(), **options):
    world_size = Ranks.world().world_size
    options = {"max_epochs": 2, "accelerator": ACCELERATOR, "logger": False} | model.options | options
    if world_size > 1:
        options["plugins"] = [*options.get("plugins", []), TorchElasticEnvironment()]
    off = dict.fromkeys(("enable_checkpointing", "enable_progress_bar", "enable_model_summary"), False)
    return pl.Trainer(devices=world_size, callbacks=list(callbacks), **off | options)


def fit(kind, virtual_devices, folder=None, batch_size=3, size=38, callbacks=(), shuffle=True, **options):
    """38 rows on 5 virtual devices of 3 leave a last batch of 8, and validation one of 2."""
    pl.seed_everything(0, verbose=False)
    model, recorder = kind(), Recorder()
    loaders = DataLoader(points(size), batch_size, shuffle=shuffle), DataLoader(points(17, 1), batch_size)
    with tempfile.TemporaryDirectory() as scratch:
        ours = {name: options.pop(name) for name in ("deterministic", "every_n_steps") if name in options}
        trainer = trainer_for(model, [recorder, *callbacks], **options)
        loaders = (None, loaders[1]) if "train_dataloader" in vars(kind) else loaders
        samestep.fit(
            trainer, model, *loaders, folder=folder or scratch, virtual_devices=virtual_devices, **ours
        )
    weights = {name: value.tolist() for name, value in model.state_dict().items()}
    return {"hash": weights_sha256(model.state_dict()), "weights": weights, "metrics": recorder.metrics}


def fit_until(folder, moment, kind=Accumulating, virtual_devices=4, options=None):
    """The exit code, if `moment` is one that `toy.Events` names."""
    try:
        return fit(kind, virtual_devices, folder, callbacks=[toy.Events(moment)], **options or {})
    except SystemExit as stop:
        return stop.code


def die_in_each(kinds, folder, batches):
    """No stop signal, so each is left at the checkpoint before that batch."""
    for kind in kinds:
        with suppress(toy.PlannedCrash):
            fit(kind, None, folder / kind.__name__, size=36, every_n_steps=1, callbacks=[Dying(batches)])


class Dying(pl.Callback):
    def __init__(self, batches):
        self.batches = batches

    def on_train_batch_end(self, trainer, *_):
        if trainer.fit_loop.total_batch_idx == self.batches:
            raise toy.PlannedCrash


def fit_scaled(kind):
    scaler = torch.amp.GradScaler(ACCELERATOR, 2.0**22, backoff_factor=0.02)
    result = fit(kind, 4, size=36, plugins=[MixedPrecision("16-mixed", ACCELERATOR, scaler)])
    return {"hash": result["hash"], "scale": scaler.get_scale()}


def fit_stock(kind, batch_size, size):
    """Lightning's own DDP, on the rows that samestep gives each device."""
    pl.seed_everything(0, verbose=False)
    model, ranks = kind(), Ranks.world()
    rows = torch.arange(size).view(-1, ranks.world_size, batch_size)[:, ranks.rank]
    loader = DataLoader(points(size), batch_sampler=rows.tolist())
    trainer_for(model, precision=64, use_distributed_sampler=False, limit_val_batches=0).fit(model, loader)
    return {name: value.tolist() for name, value in model.state_dict().items()}


def fit_each(cases):
    """Several fits on the same ranks. The buckets are tiny, so that some are sent during backward."""
    usual, ordered_sum.BUCKET_BYTES = ordered_sum.BUCKET_BYTES, 64
    try:
        return {name: fit(kind, **options) for name, (kind, options) in cases.items()}
    finally:
        ordered_sum.BUCKET_BYTES = usual
