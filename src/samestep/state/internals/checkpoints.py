"""Lightning's checkpoint, taken and restored in parts."""

from typing import Any

from pytorch_lightning import Trainer

from samestep.system.hooks import replaced


def dump(trainer: Trainer) -> dict[str, Any]:
    """Lightning's checkpoint, in memory."""
    return trainer._checkpoint_connector.dump_checkpoint(weights_only=False)


def call_on_load_checkpoint(trainer: Trainer, checkpoint: dict[str, Any]) -> None:
    with replaced(trainer.lightning_module, "_current_fx_name", "on_load_checkpoint"):
        trainer.lightning_module.on_load_checkpoint(checkpoint)


def restore_datamodule(trainer: Trainer, checkpoint: dict[str, Any]) -> None:
    with replaced(connector := trainer._checkpoint_connector, "_loaded_checkpoint", checkpoint):
        connector.restore_datamodule()


def restore_callbacks(trainer: Trainer, checkpoint: dict[str, Any]) -> None:
    with replaced(connector := trainer._checkpoint_connector, "_loaded_checkpoint", checkpoint):
        connector.restore_callbacks()


def restore_optimizers(trainer: Trainer, checkpoint: dict[str, Any]) -> None:
    """With the schedulers and the loss scale."""
    with replaced(connector := trainer._checkpoint_connector, "_loaded_checkpoint", checkpoint):
        connector.restore_precision_plugin_state()
        connector.restore_optimizers_and_schedulers()
