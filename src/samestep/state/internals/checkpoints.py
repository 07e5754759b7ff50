"""Lightning's checkpoint, taken and restored in parts."""

from pytorch_lightning import Trainer
from pytorch_lightning.trainer import call
from pytorch_lightning.trainer.connectors.checkpoint_connector import _CheckpointConnector

from samestep.resume.state import Checkpoint


def dump(trainer: Trainer) -> Checkpoint:
    """Lightning's checkpoint, in memory."""
    return trainer._checkpoint_connector.dump_checkpoint(weights_only=False)


def call_on_load_checkpoint(trainer: Trainer, checkpoint: Checkpoint) -> None:
    call._call_lightning_module_hook(trainer, "on_load_checkpoint", checkpoint)


def restore_datamodule(trainer: Trainer, checkpoint: Checkpoint) -> None:
    _holding(trainer, checkpoint).restore_datamodule()


def restore_callbacks(trainer: Trainer, checkpoint: Checkpoint) -> None:
    _holding(trainer, checkpoint).restore_callbacks()


def restore_optimizers(trainer: Trainer, checkpoint: Checkpoint) -> None:
    """With the schedulers and the loss scale."""
    connector = _holding(trainer, checkpoint)
    connector.restore_precision_plugin_state()
    connector.restore_optimizers_and_schedulers()


def _holding(trainer: Trainer, checkpoint: Checkpoint) -> _CheckpointConnector:
    connector = _CheckpointConnector(trainer)
    connector._loaded_checkpoint = checkpoint
    return connector
