"""Readers that give no fingerprint, and tasks that do things their own way."""

import json
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import Dataset, TensorDataset, random_split
from torchmetrics import Metric

import samestep
from toy import Net
from toy import read as read_points

TASK = ("dataset=toy", "dataset._target_=toy.readers.table", "model._target_=toy.readers.Linear")
TASK += (
    "~dataset.size",
    "~dataset.val",
    "~dataset.test",
    "~dataset.seed",
    "~model.width",
    "trainer.max_epochs=3",
)
ELSEWHERE = {}  # what a reader may know of without any setting


def write_table(folder, rows=40, flipped=()):
    folder.mkdir(exist_ok=True)
    rng = np.random.default_rng(0)
    table = [
        {"x": rng.normal(size=4).round(3).tolist(), "y": int(n % 2 != (n in flipped))} for n in range(rows)
    ]
    (folder / "rows.json").write_text(json.dumps(table))
    return folder


def _split(rows):
    return samestep.Data(*random_split(rows, [0.6, 0.2, 0.2], torch.Generator().manual_seed(0)))


def _rows(root):
    return json.loads(Path(root or ELSEWHERE["root"], "rows.json").read_text())


def table(root=None, **_):
    rows = _rows(root)
    return _split(
        TensorDataset(torch.tensor([row["x"] for row in rows]), torch.tensor([row["y"] for row in rows]))
    )


class Opaque(Dataset):
    """No attribute tells what it holds. It opens its file at the first sample, as h5py's users do."""

    def __init__(self, root, unseeded):
        self.root, self.rows, self.own = root, None, np.random.default_rng() if unseeded else None

    def __len__(self):
        return 40

    def __getitem__(self, index):
        self.rows = self.rows or {"all": _rows(self.root)}
        row, noise = self.rows["all"][index], self.own.normal() if self.own else 0
        return torch.tensor(row["x"]) + noise, row["y"]


def opaque(root=None, unseeded=False):
    return _split(Opaque(root, unseeded))


def in_folds(root, fold, folds):
    return samestep.Data(*samestep.fold(table(root).train.dataset, fold, folds))


class Linear(samestep.Task):
    def __init__(self, **_):
        super().__init__()
        self.net = nn.Linear(4, 2)

    def loss(self, batch):
        return F.cross_entropy(self.net(batch[0]), batch[1])

    def evaluate(self, batch):
        logits = self.net(batch[0])
        losses = F.cross_entropy(logits, batch[1], reduction="none")
        return {"loss": losses, "accuracy": 100.0 * (logits.argmax(1) == batch[1]), "top1": -losses}


def with_token(token=None, url=None, storage_options=None, **settings):
    return read_points(**settings)


class Saving(Net):
    def __init__(self, num_classes, width, api_key=None, pad_token=None):
        super().__init__(num_classes, width)
        self.save_hyperparameters("api_key", "pad_token")


class OwnHooks:
    def on_validation_epoch_end(self):
        self.log("seen", 1.0)

    def on_test_epoch_end(self):
        self.log_dict({"test/mine": 1.0, "plain": 2.0, "group/other": 3.0})


class Forgetful(OwnHooks, Net):
    """Its hooks come from a mixin, and call no `super()`."""


class Average:
    """As diffusers' EMAModel, it is no layer."""

    def __init__(self, parameters):
        self.shadow = [each.detach().clone() for each in parameters]

    def step(self, parameters):
        for shadow, each in zip(self.shadow, parameters, strict=True):
            shadow.lerp_(each.detach(), 0.5)

    def state_dict(self):
        return {"shadow": self.shadow}

    def load_state_dict(self, state):
        self.shadow = state["shadow"]


class Averaging(Net):
    def __init__(self, num_classes, width, in_setup=False):
        super().__init__(num_classes, width)
        self.average, self.in_setup, self.steps = Average(self.head.parameters()), in_setup, 0

    def setup(self, stage):
        if self.in_setup:
            self.average = Average(self.head.parameters())

    def on_train_batch_end(self, *_):
        self.average.step(self.head.parameters())
        self.steps += 1

    def on_save_checkpoint(self, checkpoint):
        checkpoint["note"] = f"after {self.steps}"

    def on_load_checkpoint(self, checkpoint):
        self.loaded = iter([checkpoint["note"]])

    def evaluate(self, batch):
        logits = F.linear(self.body(batch["image"]), *self.average.shadow)
        return {"loss": F.cross_entropy(logits, batch["label"], reduction="none")}


class ByImage(Metric):
    """As MeanAveragePrecision, it keeps an entry for each image and joins none."""

    def __init__(self):
        super().__init__()
        self.add_state("images", [], dist_reduce_fx=None)
        self.add_state("labels", [], dist_reduce_fx="cat")
        self.add_state("count", torch.tensor(0), dist_reduce_fx="sum")

    def update(self, batch):
        self.images += [
            image[:, : 1 + label % 3] for image, label in zip(batch["image"], batch["label"], strict=True)
        ]
        self.labels.append(batch["label"])
        self.count += len(batch["label"])

    def compute(self):
        labels = self.labels if torch.is_tensor(self.labels) else torch.cat(self.labels)
        return sum(each.double().sum() for each in self.images) + 100 * labels.sum() + 10_000 * self.count


class Detecting(Net):
    def __init__(self, num_classes, width):
        super().__init__(num_classes, width)
        self.by_image = ByImage()

    def evaluate(self, batch):
        self.by_image.update(batch)
        return super().evaluate(batch)

    def on_validation_epoch_end(self):
        self.log("by_image", self.by_image.compute())
        self.by_image.reset()

    on_test_epoch_end = on_validation_epoch_end
