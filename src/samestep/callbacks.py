"""Callbacks for the presets in conf/callbacks/ that Lightning does not have."""

from collections.abc import Sequence

from pytorch_lightning import Callback, LightningModule, Trainer
from torch import nn

from samestep.errors import UserError


class Finetuning(Callback):
    """Keeps the `frozen` layers as they are until `until_epoch`, or for good if that is None.

    Their parameters are in the optimiser from the start, so any schedule works. Their BatchNorm statistics and
    dropout go on as in training.
    """

    def __init__(self, frozen: str | Sequence[str], until_epoch: int | None) -> None:
        self.names, self.until_epoch = [frozen] if isinstance(frozen, str) else frozen, until_epoch

    def on_fit_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        layers = dict(pl_module.named_modules())
        for name in set(self.names) - layers.keys():
            children = ", ".join(name for name, _ in pl_module.named_children())
            raise UserError(
                f"callbacks.finetune.frozen names {name!r}, which is no layer. The model has: {children}."
            )
        own = [parameter for name in self.names for parameter in layers[name].parameters()]
        self.parameters: list[nn.Parameter] = [parameter for parameter in own if parameter.requires_grad]
        if {each for each in pl_module.parameters() if each.requires_grad} <= set(self.parameters):
            raise UserError(
                f"callbacks.finetune.frozen={list(self.names)} leaves nothing to train. Name fewer layers."
            )

    def on_train_epoch_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        for parameter in self.parameters:
            parameter.requires_grad_(
                self.until_epoch is not None and trainer.current_epoch >= self.until_epoch
            )
