"""A plain Lightning script with two changed lines: python lightning_script.py --devices 2"""

import argparse
from typing import Any

import pytorch_lightning as pl
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import samestep  # the first


class Regression(pl.LightningModule):
    def __init__(self) -> None:
        super().__init__()
        self.net = nn.Sequential(
            nn.Linear(8, 32), nn.BatchNorm1d(32), nn.ReLU(), nn.Dropout(0.1), nn.Linear(32, 1)
        )

    def training_step(self, batch: Any, batch_idx: int) -> torch.Tensor:
        inputs, targets = batch
        return F.mse_loss(self.net(inputs), targets)

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.Adam(self.parameters(), lr=1e-2)


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("--devices", type=int, default=1)
    parser.add_argument("--folder", default="outputs/script")
    arguments = parser.parse_args()

    pl.seed_everything(0)
    inputs = torch.randn(2048, 8)
    loader = DataLoader(
        TensorDataset(inputs, inputs.square().mean(dim=1, keepdim=True)), batch_size=32, shuffle=True
    )
    trainer = samestep.Trainer(  # the second. It was pl.Trainer, without the first two arguments
        folder=arguments.folder,
        virtual_devices=2,
        max_epochs=10,
        devices=arguments.devices,
        logger=False,
        enable_checkpointing=False,
    )
    trainer.fit(Regression(), loader)
