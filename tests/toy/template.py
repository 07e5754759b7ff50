"""A module and a datamodule in the manner of lightning-hydra-template. Neither knows of samestep."""

from pathlib import Path

import torch
from lightning import LightningDataModule, LightningModule
from torch import nn
from torch.utils.data import DataLoader, TensorDataset, random_split
from torchmetrics import Accuracy, MaxMetric


class Points(LightningDataModule):
    def __init__(self, data_dir, batch_size, split):
        super().__init__()
        self.save_hyperparameters(logger=False)

    def prepare_data(self):
        if not (file := Path(self.hparams.data_dir, "points.pt")).exists():
            file.parent.mkdir(parents=True, exist_ok=True)
            torch.save(torch.randn(60, 4, generator=torch.Generator().manual_seed(0)), file)

    def setup(self, stage):
        points = torch.load(Path(self.hparams.data_dir, "points.pt"))
        self.per_device = self.hparams.batch_size // self.trainer.world_size
        self.parts = random_split(TensorDataset(points, (points[:, 0] > 0).long()), self.hparams.split.sizes)

    def train_dataloader(self):
        return DataLoader(self.parts[0], self.per_device, shuffle=True)

    def val_dataloader(self):
        return DataLoader(self.parts[1], self.per_device)

    def test_dataloader(self):
        return DataLoader(self.parts[2], self.per_device)


def dense(width):
    return nn.Sequential(nn.Linear(4, width), nn.ReLU(), nn.Dropout(0.1), nn.Linear(width, 2))


class Classifier(LightningModule):
    def __init__(self, net, optimizer, scheduler):
        super().__init__()
        self.save_hyperparameters(logger=False, ignore="net")
        self.net, self.best = net, MaxMetric()
        self.accuracy = nn.ModuleDict(
            {f"of_{name}": Accuracy("multiclass", num_classes=2) for name in ("val", "test")}
        )

    def forward(self, points):
        return self.net(points)

    def training_step(self, batch, index):
        self.log("train/mean", loss := nn.functional.cross_entropy(self(batch[0]), batch[1]), on_epoch=True)
        return loss

    def score(self, name, batch):
        self.accuracy[f"of_{name}"](logits := self(batch[0]), batch[1])
        self.log(f"{name}/acc", self.accuracy[f"of_{name}"])
        self.log(f"{name}_loss", nn.functional.cross_entropy(logits, batch[1]))

    def validation_step(self, batch, index):
        self.score("val", batch)

    def test_step(self, batch, index):
        self.score("test", batch)

    def on_validation_epoch_end(self):
        self.best(self.accuracy["of_val"].compute())
        self.log("val/acc_best", self.best.compute(), sync_dist=True)

    def configure_optimizers(self):
        optimizer = self.hparams.optimizer(params=self.trainer.model.parameters())
        schedule = {"scheduler": self.hparams.scheduler(optimizer=optimizer), "monitor": "val_loss"}
        return {"optimizer": optimizer, "lr_scheduler": schedule}


class TwoSteps(Classifier):
    """Lightning counts two steps for each of its batches."""

    automatic_optimization = False

    def training_step(self, batch, index):
        for _ in range(2):
            self.optimizers().zero_grad()
            self.manual_backward(super().training_step(batch, index))
            self.optimizers().step()


class BuiltLate(Classifier):
    def __init__(self, smoothing=0.0, **parts):
        super().__init__(**parts)
        self.smoothing = smoothing

    def setup(self, stage):
        self.head = nn.Linear(2, 2)

    def forward(self, points):
        return self.head(self.net(points))

    def configure_optimizers(self):
        optimizer = torch.optim.SGD(self.parameters(), 0.1)
        return [optimizer], [torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, self.trainer.max_epochs)]
