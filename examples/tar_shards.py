"""An image classifier on WebDataset shards: samestep-train dataset=tar_shards "dataset.path=data/*.tar"

In a shard, 0001.jpg is an image and 0001.cls its class, as a number.
"""

import io
from functools import partial
from typing import Any

import torch.nn.functional as F
from PIL import Image
from torch import Tensor
from torchvision import transforms as T
from torchvision.models import resnet18

import samestep


def decode(transform: T.Compose, record: dict[str, bytes]) -> tuple[Tensor, int]:
    """A sample's files, such as 0001.jpg and 0001.cls, come as their bytes, by extension."""
    return transform(Image.open(io.BytesIO(record["jpg"])).convert("RGB")), int(record["cls"])


def read(path: str, size: int, num_classes: int) -> samestep.Data:
    augmented = T.Compose([T.RandomResizedCrop(size, scale=(0.5, 1)), T.RandomHorizontalFlip(), T.ToTensor()])
    plain = T.Compose([T.Resize((size, size)), T.ToTensor()])
    stream = samestep.Stream(path)
    train, val = stream.split(held_out=0.1)
    return samestep.Data(
        train.shuffle().map(partial(decode, augmented)),
        val.map(partial(decode, plain)),
        facts={"num_classes": num_classes},
        fingerprint=stream.fingerprint,
    )


class Classifier(samestep.Task):
    def __init__(self, num_classes: int) -> None:
        super().__init__()
        self.net = resnet18(num_classes=num_classes)

    def loss(self, batch: Any) -> Tensor:
        images, labels = batch
        return F.cross_entropy(self.net(images), labels)

    def evaluate(self, batch: Any) -> dict[str, Tensor]:
        images, labels = batch
        return {"accuracy": 100.0 * (self.net(images).argmax(dim=1) == labels)}
