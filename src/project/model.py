"""A small model to replace with yours. Any `LightningModule` works too."""

import torch.nn.functional as F
from torch import Tensor, nn

import samestep


class Classifier(samestep.Task):
    """`num_classes` comes from the reader's facts, and the other arguments from conf/model/project.yaml."""

    def __init__(self, num_classes: int, width: int, dropout: float) -> None:
        super().__init__()
        self.net = nn.Sequential(
            nn.Linear(2, width),
            nn.ReLU(),
            nn.Dropout(dropout),
            nn.Linear(width, width),
            nn.ReLU(),
            nn.Linear(width, num_classes),
        )

    def forward(self, points: Tensor) -> Tensor:
        return self.net(points)

    def loss(self, batch: list[Tensor]) -> Tensor:
        points, labels = batch
        return F.cross_entropy(self(points), labels)

    def evaluate(self, batch: list[Tensor]) -> dict[str, Tensor]:
        """One value for each sample. A metric is their mean over the whole split."""
        points, labels = batch
        logits = self(points)
        return {
            "loss": F.cross_entropy(logits, labels, reduction="none"),
            "accuracy": 100.0 * (logits.argmax(dim=1) == labels),
        }
