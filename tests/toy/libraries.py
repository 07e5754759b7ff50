"""Lightning code as libraries write it, and a way to stop it after any batch."""

import os
import random
import signal
import tempfile
from collections import deque

import lightning
import numpy as np
import pytorch_lightning as pl
import torch
import torch.nn.functional as F
from pytorch_lightning.plugins.environments import TorchElasticEnvironment
from torch import nn
from torch.utils import data

import samestep
from samestep.resume.store import weights_sha256
from samestep.system.devices.ranks import Ranks
from samestep.trainer.script import trainer_class

POINTS = torch.randn(24, 6, generator=torch.Generator().manual_seed(0))
ROWS = data.TensorDataset(POINTS, (POINTS[:, 0] > 0).long())
QUIET = {"accelerator": "cpu", "max_epochs": 3, "logger": False, "num_sanity_val_steps": 0}
QUIET |= dict.fromkeys(("enable_checkpointing", "enable_progress_bar", "enable_model_summary"), False)


class Base(pl.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = nn.Sequential(nn.Linear(6, 8), nn.Tanh(), nn.Linear(8, 2))

    def forward(self, points):
        return self.net(points)

    def training_step(self, batch, index):
        return F.cross_entropy(self(batch[0]), batch[1])

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), 0.05)

    def train_dataloader(self):
        return data.DataLoader(ROWS, 6)


class StopAfter(pl.Callback):
    def __init__(self, batches):
        self.batches = batches

    def on_train_batch_end(self, trainer, *_):
        if trainer.fit_loop.total_batch_idx + 1 == self.batches:
            os.kill(os.getpid(), signal.SIGTERM)


def trainer_for(folder=None, stop=None, callbacks=(), **options):
    ranks = Ranks.world().world_size
    plugins = [TorchElasticEnvironment()] if ranks > 1 else []
    options = (
        QUIET | {"devices": ranks, "plugins": plugins, "callbacks": [StopAfter(stop), *callbacks]} | options
    )
    return trainer_class("pytorch_lightning")(folder=folder, **options)


def new(kind):
    pl.seed_everything(1, verbose=False)
    return kind()


def outcome(model):
    return model.trainer.global_step, weights_sha256(model.state_dict())


def fit(kind, folder=None, stop=None, **options):
    """The steps and the weights, or the exit code."""
    with tempfile.TemporaryDirectory() as scratch:
        try:
            trainer_for(folder or scratch, stop, **options).fit(model := new(kind))
        except SystemExit as stopped:
            return stopped.code
    return outcome(model)


def fit_stock(kind, **options):
    model = new(kind)
    pl.Trainer(**QUIET | options).fit(model)
    return outcome(model)


# What they put in a checkpoint.


class Scaler:
    __slots__ = ("factor",)

    def __init__(self, factor):
        self.factor = factor


class SavesObjects(Base):
    """It trains on with whatever its checkpoint gives back."""

    def __init__(self):
        super().__init__()
        vars(self)["parts"] = {
            "loss": nn.CrossEntropyLoss(),
            "scaler": Scaler(2),
            "shift": np.zeros(6, "float32"),
        }

    def training_step(self, batch, index):
        self.parts["shift"] = self.parts["shift"] + 0.1
        points = batch[0] * self.parts["scaler"].factor + torch.from_numpy(self.parts["shift"])
        return self.parts["loss"](self(points), batch[1])

    def on_save_checkpoint(self, checkpoint):
        checkpoint["parts"] = self.parts

    def on_load_checkpoint(self, checkpoint):
        assert list(map(type, checkpoint["parts"].values())) == [nn.CrossEntropyLoss, Scaler, np.ndarray]
        vars(self)["parts"] = checkpoint["parts"]


class Decay:
    def __init__(self):
        self.factor, self.change = 1.0, lambda factor: 0.9 * factor


class WarmUp(torch.optim.lr_scheduler.LRScheduler):
    """Its `state_dict` holds another scheduler, and an object that holds a function."""

    def __init__(self, optimizer):
        self.after, self.decay = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 20), Decay()
        super().__init__(optimizer)

    def get_lr(self):
        self.decay.factor = self.decay.change(self.decay.factor)
        if self.last_epoch < 2:
            return [0.01]
        self.after.step()
        return [self.after.get_last_lr()[0] * self.decay.factor]


class NestsSchedulers(Base):
    def configure_optimizers(self):
        optimizer = super().configure_optimizers()
        return [optimizer], [{"scheduler": WarmUp(optimizer), "interval": "step"}]


# Loaders that are no plain DataLoader.


class Batches:
    def __iter__(self):
        return (ROWS[start : start + 6] for start in range(0, 24, 6))


class Iterable(Base):
    def train_dataloader(self):
        return Batches()


class Doubling(data.DataLoader):
    def __iter__(self):
        return ((2 * points, labels) for points, labels in super().__iter__())


class OwnIter(Base):
    def train_dataloader(self):
        return Doubling(ROWS, 5)


class OwnGenerator(Base):
    """Each epoch's order depends on those before."""

    def train_dataloader(self):
        return Doubling(ROWS, 6, shuffle=True, generator=torch.Generator().manual_seed(0))


class Slices:
    """Each epoch takes the next batches of one endless iterator."""

    def __init__(self):
        self.endless = (ROWS[start % 19 : start % 19 + 5] for start in range(10**6))

    def __iter__(self):
        return (next(self.endless) for _ in range(4))


class OneIterator(Base):
    def train_dataloader(self):
        return Slices()


class Draws:
    def __init__(self):
        self.generator = np.random.default_rng(0)

    def __iter__(self):
        yield ROWS[self.generator.integers(24, size=4)]


class ValidatesOnDraws(Base):
    def val_dataloader(self):
        return Draws()

    def validation_step(self, batch, index):
        self.net[0].bias.data += batch[0].mean()


# Streams that depend on the model.


class FromFunction(data.IterableDataset):
    def __init__(self, function):
        self.function = function

    def __iter__(self):
        return self.function()


class Curriculum(Base):
    def samples(self):
        yield from (ROWS[row] for row in range(8 * (self.current_epoch + 1)))

    def train_dataloader(self):
        return data.DataLoader(FromFunction(self.samples), 4)


class Rollouts(Base):
    """It labels a list with its current weights, goes through that, and clears it."""

    def __init__(self):
        super().__init__()
        self.collected = []

    def samples(self):
        with torch.no_grad():
            self.collected += [(point, self(point).argmin()) for point in POINTS]
        yield from self.collected
        self.collected.clear()

    def train_dataloader(self):
        return data.DataLoader(FromFunction(lambda: self.samples()), 6)


class Sampled(data.IterableDataset):
    def __init__(self, memory):
        self.memory, self.generator = memory, random.Random(0)

    def __iter__(self):
        return (self.generator.choice(self.memory) for _ in range(16))


class Replays(Base):
    def __init__(self):
        super().__init__()
        self.memory = deque(ROWS, maxlen=24)

    def on_train_batch_end(self, *_):
        self.memory.append((POINTS[self.global_step] * 2, torch.tensor(0)))

    def train_dataloader(self):
        return data.DataLoader(Sampled(self.memory), 4)


class ReplaysFromADict(Base):
    def __init__(self):
        super().__init__()
        self.agent = {"memory": list(ROWS)}

    def on_train_batch_end(self, *_):
        self.agent["memory"].append((POINTS[self.global_step] * 2, torch.tensor(0)))

    def train_dataloader(self):
        return data.DataLoader(Sampled(self.agent["memory"]), 4)


LATEST = {}


class LabelsByAGlobal(data.IterableDataset):
    def __iter__(self):
        for point in POINTS:
            yield point, LATEST["model"](point).argmin()


class IsAGlobal(Base):
    def train_dataloader(self):
        LATEST["model"] = self
        return data.DataLoader(LabelsByAGlobal(), 6)


# Evaluation.


class Scored(Base):
    def validation_step(self, batch, index):
        self.log("mean", batch[0].double().mean())
        self.log("rows", float(len(batch[0])), reduce_fx="sum", sync_dist=True)

    test_step = validation_step

    def predict_step(self, batch, index):
        return batch[0][:, 0]


class Indices(pl.callbacks.BasePredictionWriter):
    def __init__(self):
        super().__init__("epoch")

    def write_on_epoch_end(self, trainer, model, predictions, batch_indices):
        self.found = [index for batch in batch_indices[0] for index in batch]


def evaluate(kind_of_loader, virtual_devices=None):
    """Of 23 rows, which no number of devices divides."""
    loader, model = kind_of_loader(data.Subset(ROWS, range(23)), 4), new(Scored)
    trainer = trainer_for(callbacks=[writer := Indices()], virtual_devices=virtual_devices)
    scores = [stage(model, loader, verbose=False)[0] for stage in (trainer.validate, trainer.test)]
    predicted = torch.cat(trainer.predict(model, loader)).tolist()
    return scores, predicted, sorted(index for own in Ranks.world().all_gather(writer.found) for index in own)


def library(folder, stop=None):
    """Two fits, each with a Trainer of its own. The second begins with the first one's weights."""
    model = new(Base)
    with samestep.resumable(folder):
        pl.Trainer(**QUIET).fit(model)
        pl.Trainer(**QUIET, callbacks=[StopAfter(stop)]).fit(model, data.DataLoader(ROWS, 4))
    return outcome(model)


# One of ours with one of Lightning's.


class OnADataModule(samestep.Task):
    def __init__(self):
        super().__init__()
        self.net = nn.Linear(4, 2)

    def loss(self, batch):
        return self.evaluate(batch)["loss"].mean()

    def evaluate(self, batch):
        return {"loss": F.cross_entropy(self.net(batch[0]), batch[1], reduction="none")}


class OnAReader(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = nn.LazyLinear(3)

    def training_step(self, batch, index, name="train"):
        self.log(f"{name}/loss", loss := self.net(batch["image"].flatten(1)).square().mean())
        return loss

    def validation_step(self, batch, index):
        self.training_step(batch, index, "val")

    def test_step(self, batch, index):
        self.training_step(batch, index, "test")

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1)
