"""A task for the core's tests, written as a user would, with every kind of randomness in it."""

import os
import random
import signal
import time
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from pytorch_lightning import Callback
from torch import nn
from torchvision import transforms

import samestep

AUGMENT = transforms.Compose([transforms.RandomHorizontalFlip(), transforms.RandomCrop(3, padding=1)])


def note(name, line):
    """Leave a line for the test, from whichever process this is."""
    if folder := os.environ.get("TOY_NOTES"):
        with Path(folder, name).open("a") as file:
            file.write(f"{line}\n")


class Points:
    """The environment breaks samples (TOY_BAD=train:3:none,...) or slows them, so the config stays the same."""

    def __init__(self, split, size, classes, seed):
        rng = np.random.default_rng([seed, len(split)])
        self.split, self.labels = split, np.arange(size) % classes
        self.images = torch.from_numpy(
            rng.normal(size=(size, 1, 3, 3)) + self.labels[:, None, None, None] / 2
        ).float()

    def __len__(self):
        return len(self.labels)

    def describe(self, index):
        return f"{self.split}/{index}.png"

    def prepare_data(self):
        note("prepared", f"{self.split} on rank {os.environ.get('RANK', 0)}")

    def __getitem__(self, index):
        note("reads", f"{self.split} {index}")
        time.sleep(float(os.environ.get(f"TOY_SLEEP_{self.split.upper()}", 0)))
        image = self.images[index]
        if self.split == "train":
            image = AUGMENT(image) + random.gauss(0, 0.1) + np.random.normal(0, 0.1)
        sample = {"image": image, "label": int(self.labels[index]), "extra": {"weights": [1.0, index % 2]}}
        faults = dict(entry.rsplit(":", 1) for entry in os.environ.get("TOY_BAD", "").split(",") if entry)
        match faults.get(f"{self.split}:{index}"):
            case "raise":
                raise OSError("cannot decode")
            case "none":
                return None
            case "nested":
                sample["extra"]["weights"][1] = None
            case "nan":
                sample["image"] = image * torch.nan
        return sample


def read(size=22, val=9, test=7, classes=5, seed=0, root=None):
    splits = {"train": size, "val": val, "test": test}
    sets = [Points(split, count, classes, seed) if count else None for split, count in splits.items()]
    return samestep.Data(*sets, facts={"num_classes": classes}, fingerprint=f"toy {seed}")


class Net(samestep.Task):
    def __init__(self, num_classes, width=8):
        super().__init__()
        self.body = nn.Sequential(nn.Flatten(), nn.Linear(9, width), nn.Tanh(), nn.Dropout(0.2))
        self.head = nn.Linear(width, num_classes)

    def loss(self, batch):
        features = self.body(batch["image"] + 0.1 * samestep.randn_like(batch["image"]))
        each = F.cross_entropy(self.head(features), batch["label"], reduction="none")
        odd = batch["extra"]["weights"][1]
        everyone, labels = samestep.gather(features), samestep.gather(batch["label"])
        alike = batch["label"][:, None] == labels
        pull = samestep.mean((features @ everyone.T - alike.to(features.dtype)).square())
        plain = samestep.mean(each)
        weight = 0.1 * samestep.rand_like(torch.zeros((), device=pull.device))
        return {"loss": plain + samestep.mean(each * odd, odd) + pull * weight, "plain": plain}

    def evaluate(self, batch):
        logits = self.head(self.body(batch["image"]))
        return {
            "loss": F.cross_entropy(logits, batch["label"], reduction="none"),
            "accuracy": 100.0 * (logits.argmax(1) == batch["label"]),
        }


class Counting(Net):
    def evaluate(self, batch):
        return {"image": batch["image"]}

    def score(self, outputs, dataset):
        images = outputs["image"].float()
        return {"rows": len(images), "in_order": torch.equal(images, dataset.images[: len(images)])}


class Growing(torch.utils.data.Sampler):
    """A batch sampler that uses a global generator and one of its own."""

    def __init__(self, data_source, seeded=True):
        self.size, self.own = len(data_source), np.random.default_rng(0 if seeded else None)

    def __len__(self):
        return 4

    def __iter__(self):
        for rows in range(1, 5):
            yield ((torch.randint(99, (rows,)).numpy() + self.own.integers(99)) % self.size).tolist()


class Harder(Points):
    def set_epoch(self, epoch):
        self.epoch = epoch

    def __getitem__(self, index):
        sample = super().__getitem__(index)
        return sample | {"image": sample["image"] + self.epoch}


def curriculum(**settings):
    data = read(**settings)
    data.train.__class__ = Harder
    data.train = torch.utils.data.Subset(data.train, range(len(data.train)))
    return data


class Noise(Callback):
    def _shake(self, trainer, module):
        module.head.bias.data += torch.rand(())

    on_train_epoch_start = on_validation_epoch_end = on_train_epoch_end = _shake


class PlannedCrash(Exception):
    pass


class Events(Callback):
    """Names each moment of a run, and at the moment `at` sends this process a signal or crashes."""

    def __init__(self, at=None, how="SIGTERM"):
        self.at, self.how = at, how

    def _reach(self, trainer, what):
        moment = f"{what} after {trainer.fit_loop.epoch_loop.total_batch_idx + 1}"
        if trainer.is_global_zero:
            note("events", moment)
        if moment == self.at and trainer.global_rank == trainer.world_size - 1:
            if self.how == "crash":
                raise PlannedCrash
            os.kill(os.getpid(), signal.Signals[self.how])

    def on_train_batch_end(self, trainer, *_):
        self._reach(trainer, "train")

    def on_validation_batch_end(self, trainer, module, outputs, batch, batch_idx, dataloader_idx=0):
        if batch_idx == dataloader_idx == 0:
            self._reach(trainer, "validating")

    def on_validation_end(self, trainer, module):
        self._reach(trainer, "validated")

    def on_test_start(self, trainer, module):
        self._reach(trainer, "test")
