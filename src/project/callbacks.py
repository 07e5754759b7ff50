"""Your callbacks. To use this one, add +callbacks.lowest._target_=project.callbacks.LowestLoss"""

import math
from typing import Any

from pytorch_lightning import Callback, LightningModule, Trainer


class LowestLoss(Callback):
    """It needs no `state_dict`: a checkpoint keeps every attribute that changes."""

    def __init__(self) -> None:
        self.lowest = math.inf

    def on_train_batch_end(self, trainer: Trainer, pl_module: LightningModule, outputs: Any, *_: Any) -> None:
        self.lowest = min(self.lowest, float(outputs["loss"]))

    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        pl_module.log("train/lowest_loss", self.lowest)
