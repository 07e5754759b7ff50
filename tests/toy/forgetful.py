"""A script with state that a checkpoint may miss: python forgetful.py CLASS FOLDER [NAME=VALUE ...]."""

import ast
import functools
import itertools
import os
import random
import signal
import sys
import time
from pathlib import Path

import numpy as np
import pytorch_lightning as pl
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, Dataset

import samestep
from samestep.resume.store import weights_sha256

STEPS_TAKEN = 0
NOISE = np.random.default_rng(0)
SETTINGS = {"temperature": 2.0}
SMOOTHING = 0.0


class Points(Dataset):
    def __init__(self):
        generator = torch.Generator().manual_seed(0)
        self.labels = torch.randint(3, (24,), generator=generator)
        self.points = torch.randn(24, 6, generator=generator) + self.labels[:, None]

    def __len__(self):
        return len(self.labels)

    def __getitem__(self, index):
        return self.points[index], self.labels[index]


def criterion(logits, labels):
    """Cross-entropy."""
    return F.cross_entropy(logits, labels, label_smoothing=SMOOTHING)


class Plain(pl.LightningModule):
    data, lr = Points, 0.1

    def __init__(self):
        super().__init__()
        self.body = nn.Sequential(nn.Linear(6, 8), nn.BatchNorm1d(8), nn.Tanh(), nn.Dropout(0.1))
        self.head = nn.Linear(8, 3)

    def forward(self, x):
        return self.head(self.body(x))

    def scale(self):
        return 1.0

    def training_step(self, batch, batch_idx):
        loss = criterion(self(batch[0]), batch[1]) * self.scale()
        self.log("loss", loss)
        return loss

    def validation_step(self, batch, batch_idx):
        self.log("val", criterion(self(batch[0]), batch[1]))

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), self.lr, momentum=0.9)


class GlobalCounter(Plain):
    def scale(self):
        global STEPS_TAKEN
        STEPS_TAKEN += 1
        return min(1, STEPS_TAKEN / 20)


class GlobalGenerator(Plain):
    def scale(self):
        return NOISE.uniform(0.5, 1.5)


class GlobalDict(Plain):
    def on_train_batch_end(self, *_):
        SETTINGS["temperature"] *= 0.9

    def forward(self, x):
        return super().forward(x) / SETTINGS["temperature"]


class ClassVariable(Plain):
    calls = 0

    def scale(self):
        ClassVariable.calls += 1
        return 1 / ClassVariable.calls


class Cycle(Plain):
    def on_train_start(self):
        self.weights = itertools.cycle([0.1, 0.2, 0.3, 0.4, 0.5, 0.6, 0.7])

    def scale(self):
        return next(self.weights)


class GeneratorFunction(Plain):
    def on_train_start(self):
        def decay(value):
            while True:
                yield (value := value * 0.9)

        self.decay = decay(1.0)

    def scale(self):
        return next(self.decay)


class Closure(Plain):
    def __init__(self):
        super().__init__()
        seen = []

        def ramp():
            seen.append(None)
            return len(seen) / 10

        self.ramp = ramp

    def scale(self):
        return self.ramp()


class DefaultArgument(Plain):
    def scale(self, seen=[]):  # noqa: B006
        seen.append(None)
        return len(seen) / 10


class Cached(Plain):
    @functools.cache  # noqa: B019
    def first_weights(self):
        return self.head.weight.detach().clone()

    def training_step(self, batch, batch_idx):
        return super().training_step(batch, batch_idx) + F.mse_loss(self.head.weight, self.first_weights())


class Environment(Plain):
    def scale(self):
        os.environ["CALLS"] = str(int(os.environ.get("CALLS", 0)) + 1)
        return int(os.environ["CALLS"]) / 10


class SecondLoader(Plain):
    def on_train_start(self):
        self.unlabelled = iter(DataLoader(torch.arange(600.0).view(100, 6) / 600, batch_size=4))

    def training_step(self, batch, batch_idx):
        return super().training_step(batch, batch_idx) + self(next(self.unlabelled)).square().mean()


class OpenFile(Plain):
    def on_train_start(self):
        self.file = Path(__file__).open("rb")  # noqa: SIM115

    def scale(self):
        return self.file.read(1)[0] / 100


class Clock(Plain):
    def scale(self):
        return 1 + time.time() % 1


class HookWithMemory(Plain):
    def on_train_start(self):
        mean = torch.zeros_like(self.head.weight)
        self.head.weight.register_hook(lambda gradient: mean.lerp_(gradient, 0.5).clone())


class TensorAttribute(Plain):
    def on_before_optimizer_step(self, optimizer):
        bias = self.head.bias
        bias.average = 0.5 * getattr(bias, "average", 0) + bias.grad
        bias.grad = bias.average.clone()


class StatefulSchedule(Plain):
    def configure_optimizers(self):
        optimizer, calls = super().configure_optimizers(), itertools.count(1)
        schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda _: 1 / next(calls))
        return [optimizer], [{"scheduler": schedule, "interval": "step"}]


class UnsavedMomentum(Plain):
    def configure_optimizers(self):
        class Forgetting(torch.optim.SGD):
            def load_state_dict(self, state_dict):
                pass

        return Forgetting(self.parameters(), self.lr, momentum=0.9)


class LongList(Plain):
    def __init__(self):
        super().__init__()
        self.table = [0.0] * 50_000

    def scale(self):
        self.table[7] += 0.1
        return self.table[7]


class CountingData(Plain):
    class data(Points):
        loaded = 0

        def __getitem__(self, index):
            self.loaded += 1
            point, label = super().__getitem__(index)
            return point * min(1, self.loaded / 100), label


class OwnGenerator(Plain):
    class data(Points):
        def __init__(self):
            super().__init__()
            self.transforms = [{"jitter": random.Random(0)}]

        def __getitem__(self, index):
            point, label = super().__getitem__(index)
            return point + self.transforms[0]["jitter"].random(), label


class LateGlobal(Plain):
    """The first two steps after a stop in epoch 0 do not show it."""

    def on_train_batch_end(self, *_):
        global STEPS_TAKEN
        STEPS_TAKEN += 1

    def scale(self):
        return 1.0 if self.current_epoch == 0 else 1 / STEPS_TAKEN


class TimedBatches(Plain):
    """No fault: its batches hold something that differs each time, and that it does not train on."""

    class data(Points):
        def __getitem__(self, index):
            return *super().__getitem__(index), time.time()


class Writing(Plain):
    """It leaves traces of each step, in all the usual ways."""

    def on_train_batch_end(self, *_):
        folder = Path(self.trainer.default_root_dir)
        (folder / f"step-{self.global_step}.txt").write_text("")
        self.logger.experiment.log_metrics({"direct": 1}, self.global_step)
        self.logger.save()

    def configure_callbacks(self):
        return pl.callbacks.ModelCheckpoint(
            Path(self.trainer.default_root_dir, "kept"), every_n_train_steps=1
        )


class Keeping(Plain):
    def configure_callbacks(self):
        return pl.callbacks.ModelCheckpoint(
            Path(self.trainer.default_root_dir, "kept"), "best", monitor="val"
        )


class Taught(Keeping):
    """No fault: each epoch reads the best model so far."""

    def on_train_epoch_start(self):
        best = Path(self.trainer.default_root_dir, "kept/best.ckpt")
        self.teacher = torch.load(best)["state_dict"]["head.bias"] if self.current_epoch else torch.zeros(3)

    def scale(self):
        return 1 + self.teacher.abs().sum()


class Banked(Plain):
    """No fault: its memory lies in a file."""

    def on_train_start(self):
        path = Path(self.trainer.default_root_dir, "bank")
        self.bank = np.memmap(path, np.float32, "r+" if path.exists() else "w+", shape=1)

    def scale(self):
        self.bank += 0.1
        return float(self.bank[0])


class LazyTable(Plain):
    class data(Points):
        def __init__(self):
            super().__init__()
            self.rng, self.shift = np.random.default_rng(7), None

        def __getitem__(self, index):
            if self.shift is None:
                self.shift = self.rng.normal()
            point, label = super().__getitem__(index)
            return point + self.shift + self.rng.normal(), label


class Hanging(Plain):
    def on_train_batch_start(self, *_):
        time.sleep(600 if self.global_step == 4 and "HANG" in os.environ else 0)


class Stop(pl.Callback):
    def __init__(self, step, how):
        self.step, self.how = step, how

    def on_train_batch_end(self, trainer, *_):
        if trainer.global_step == self.step:
            os.kill(os.getpid(), signal.Signals[self.how])


def main(name, folder, stop=None, how="SIGTERM", seed=0, lr=0.1, dropout=0.1, **options):
    torch.manual_seed(seed)
    model = globals()[name]()
    model.lr, model.body[3].p = lr, dropout
    logger = pl.loggers.CSVLogger(folder, version=0) if name == "Writing" else False
    options |= {
        "enable_progress_bar": False,
        "enable_model_summary": False,
        "enable_checkpointing": name in ("Writing", "Keeping", "Taught"),
    }
    options = {"max_epochs": 2, "accelerator": "cpu", "background": False, "log_every_n_steps": 1} | options
    trainer = samestep.Trainer(
        folder=f"{folder}/run",
        default_root_dir=folder,
        logger=logger,
        callbacks=[Stop(stop, how)],
        **options,
    )
    trainer.fit(
        model, DataLoader(model.data(), batch_size=4, shuffle=True), DataLoader(Points(), batch_size=12)
    )
    print("weights", weights_sha256(model.state_dict()))


if __name__ == "__main__":
    pairs = (each.partition("=") for each in sys.argv[3:])
    main(*sys.argv[1:3], **{name: ast.literal_eval(value) for name, _, value in pairs})
