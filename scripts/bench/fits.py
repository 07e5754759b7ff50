"""Whole fits of ordinary scripts, against stock Lightning. Both sides have a real `DataLoader`, and save checkpoints.

The models are thin, so most of the time is the host's, for which a short step on a GPU waits too.
"""

import tempfile
import warnings
from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from importlib.util import find_spec
from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy as np
import pytorch_lightning as pl
import torch
import torch.nn.functional as F
from measure import Row, on_one_core
from PIL import Image
from torch import Tensor, nn
from torch.utils.data import DataLoader, Dataset, StackDataset, Subset, TensorDataset
from torchvision import datasets, transforms

import samestep
from samestep.data.combine import Combination
from samestep.data.loader import Loader
from samestep.data.samplers import RandomSampler
from samestep.data.source import Source

CLASSES = 10


@dataclass
class Script:
    name: str
    network: Callable[[], nn.Module]
    data: Dataset[Any]
    batch_size: int
    target: float = 1.1
    epochs: int = 1
    validates: bool = False  # on one batch
    virtual_devices: int = 1  # stock Lightning accumulates as many batches


class Classifier(pl.LightningModule):
    def __init__(self, network: nn.Module) -> None:
        super().__init__()
        self.network = network

    def loss(self, batch: list[Tensor], name: str) -> Tensor:
        scores = self.network(batch[0])
        self.log(name, loss := F.cross_entropy(getattr(scores, "logits", scores), batch[1]))
        return loss

    def training_step(self, batch: list[Tensor], index: int) -> Tensor:
        return self.loss(batch, "train")

    def validation_step(self, batch: list[Tensor], index: int) -> None:
        self.loss(batch, "validation")

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.AdamW(self.parameters(), fused=True)


def rows() -> Iterator[Row]:
    torch.set_num_threads(1)
    warnings.simplefilter("ignore")
    with tempfile.TemporaryDirectory() as folder:
        for script in scripts(Path(folder)):
            sides = partial(fit, script, is_ours=True), partial(fit, script, is_ours=False)
            yield Row(script.name, *on_one_core(*sides), script.target)
        yield loading()


def scripts(folder: Path) -> Iterator[Script]:
    yield Script("an MLP on tensors, batch 256", mlp(784, 128), table(30_720, 784), 256, 0.5, 2, True)
    yield Script("a table, batch 4,096", mlp(32, 128), table(81_920, 32), 4096, 0.5, 2, True)
    yield Script(
        "an MLP on rows that come one by one", mlp(784, 128), Rows(table(30_720, 784)), 256, 1.1, 2, True
    )
    yield Script("50 blocks with BatchNorm and dropout", blocks, table(800, 16), 8)
    yield Script("the same on 8 virtual devices", blocks, table(1280, 16), 8, virtual_devices=8)
    yield Script("a wide MLP in short epochs", mlp(16, 3000, 3000), table(128, 16), 32, 1.1, 10, True)
    yield Script("an image folder with torchvision's transforms", small_cnn, images(folder), 32, 1.03, 2)
    if find_spec("transformers"):
        texts = StackDataset(torch.randint(1000, (1600, 64)), torch.randint(CLASSES, (1600,)))
        yield Script("a Hugging Face classifier", small_bert, texts, 16, 1.03)


def fit(script: Script, is_ours: bool) -> None:
    pl.seed_everything(0, verbose=False)
    loaders = [DataLoader(script.data, script.batch_size, shuffle=True)]
    if script.validates:
        loaders.append(DataLoader(Subset(script.data, range(script.batch_size)), script.batch_size))
    options: dict[str, Any] = dict.fromkeys(("logger", "enable_progress_bar", "enable_model_summary"), False)
    options |= {"accelerator": "cpu", "max_epochs": script.epochs, "num_sanity_val_steps": 0}
    with tempfile.TemporaryDirectory() as folder:
        if is_ours:
            trainer = samestep.Trainer(
                folder=folder, virtual_devices=script.virtual_devices, enable_checkpointing=False, **options
            )
        else:
            trainer = pl.Trainer(
                default_root_dir=folder, accumulate_grad_batches=script.virtual_devices, **options
            )
        trainer.fit(Classifier(script.network()), *loaders)
    assert trainer.global_step * script.virtual_devices == script.epochs * len(loaders[0])


def loading() -> Row:
    """The first script's loaders alone."""
    data = table(30_720, 784)
    ours = Loader(Combination(Source("train", data, RandomSampler(len(data), 256))), (0,), num_workers=0)
    sides = (partial(deque, each, 0) for each in (ours, DataLoader(data, 256, shuffle=True)))
    return Row("the MLP's batches alone, against a DataLoader", *on_one_core(*sides), 0.5)


def table(count: int, width: int) -> TensorDataset:
    return TensorDataset(torch.randn(count, width), torch.randint(CLASSES, (count,)))


class Rows(Dataset[Any]):
    def __init__(self, tensors: TensorDataset) -> None:
        self.inputs, self.labels = tensors.tensors

    def __len__(self) -> int:
        return len(self.labels)

    def __getitem__(self, index: int) -> tuple[Tensor, Tensor]:
        return self.inputs[index], self.labels[index]


def images(folder: Path) -> Dataset[Any]:
    generator = np.random.default_rng(0)
    for number in range(1280):
        (of_class := folder / str(number % CLASSES)).mkdir(exist_ok=True)
        picture = Image.fromarray(generator.integers(256, size=(12, 16, 3), dtype=np.uint8))
        picture.resize((160, 120)).save(of_class / f"{number}.jpg")
    steps = [transforms.RandomResizedCrop(64), transforms.RandomHorizontalFlip(), transforms.ToTensor()]
    return datasets.ImageFolder(folder, transforms.Compose(steps))


def mlp(*widths: int) -> Callable[[], nn.Module]:
    def build() -> nn.Module:
        hidden = [nn.Sequential(nn.Linear(*pair), nn.ReLU()) for pair in pairwise(widths)]
        return nn.Sequential(*hidden, nn.Linear(widths[-1], CLASSES))

    return build


def blocks() -> nn.Module:
    block = [
        nn.Sequential(nn.Linear(16, 16), nn.BatchNorm1d(16), nn.ReLU(), nn.Dropout(0.1)) for _ in range(50)
    ]
    return nn.Sequential(*block)


def small_cnn() -> nn.Module:
    stages = [
        nn.Sequential(nn.Conv2d(*pair, 3, stride=2), nn.BatchNorm2d(pair[1]), nn.ReLU())
        for pair in pairwise((3, 16, 32, 64))
    ]
    return nn.Sequential(*stages, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(64, CLASSES))


def small_bert() -> nn.Module:
    from transformers import BertConfig, BertForSequenceClassification

    sizes = {"hidden_size": 64, "num_hidden_layers": 2, "num_attention_heads": 2, "intermediate_size": 256}
    return BertForSequenceClassification(BertConfig(vocab_size=1000, num_labels=CLASSES, **sizes))
