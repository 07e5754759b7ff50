"""A timm model with mixup, on a folder for each class: samestep-train dataset=timm_classifier dataset.root=FOLDER

It needs timm. Lightning's EMA callback averages the weights, and that average is what is validated and exported.
"""

from typing import Any

import timm
from timm.data import Mixup, create_transform
from timm.loss import SoftTargetCrossEntropy
from torch import Tensor
from torch.utils.data import Subset
from torchvision.datasets import ImageFolder

import samestep


def read(root: str, size: int, fold: int, folds: int) -> samestep.Data:
    try:
        plain = ImageFolder(root, create_transform(size))
    except FileNotFoundError as error:
        raise samestep.UserError(
            f"dataset.root={root} needs a folder of images for each class. {error}"
        ) from error
    augmented = ImageFolder(root, create_transform(size, is_training=True, auto_augment="rand-m7"))
    train, val = samestep.fold(plain, fold, folds, labels=plain.targets)
    return samestep.Data(Subset(augmented, train.indices), val, facts={"num_classes": len(plain.classes)})


class Classifier(samestep.Task):
    def __init__(self, name: str, pretrained: bool, num_classes: int) -> None:
        super().__init__()
        self.name, self.pretrained = name, pretrained
        self.net = timm.create_model(name, num_classes=num_classes, drop_path_rate=0.1)
        self.mixup = Mixup(mixup_alpha=0.2, cutmix_alpha=1.0, num_classes=num_classes)
        self.criterion = SoftTargetCrossEntropy()

    def initialize(self, data: samestep.Data) -> None:
        """Only a new run calls this, so a resume does not read the published weights again."""
        if self.pretrained:
            published = timm.create_model(self.name, pretrained=True, num_classes=data.facts["num_classes"])
            self.net.load_state_dict(published.state_dict())

    def loss(self, batch: Any) -> Tensor:
        images, targets = self.mixup(*batch)
        return self.criterion(self.net(images), targets)

    def evaluate(self, batch: Any) -> dict[str, Tensor]:
        images, labels = batch
        return {"accuracy": 100.0 * (self.net(images).argmax(dim=1) == labels)}
