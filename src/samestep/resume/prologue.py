"""The first callback of every Trainer. It prepares the hooks that run between batches."""

from typing import Any

from pytorch_lightning import Callback, LightningModule, Trainer

from samestep.data.loader import Loader, Supervisor
from samestep.data.source import leaves
from samestep.elastic.seeding import reseed
from samestep.resume.internals import loops


class Prologue(Callback, Supervisor):
    """Seeds the global generators for those hooks, and ends the last batch's `with rows:` block before them.

    It can also supervise a fit that saves no checkpoints. A federated client's fit starts at epoch 0 and step 0
    in every round, so it gives the number of those that came before.
    """

    def __init__(self, earlier_epochs: int = 0, earlier_steps: int = 0) -> None:
        self.earlier_epochs, self.earlier_steps = earlier_epochs, earlier_steps

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        self.trainer = trainer
        loops.take_over(trainer)

    def teardown(self, trainer: Trainer, *_: Any, **__: Any) -> None:
        trainer.strategy.close()  # type: ignore[attr-defined]

    on_exception = teardown

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        loader: Any = trainer.train_dataloader
        # BatchNorm fails on a single row.
        loader.needs_pairs = any(hasattr(layer, "running_mean") for layer in pl_module.modules())

    def on_train_batch_start(
        self, trainer: Any, pl_module: LightningModule, batch: Any, batch_idx: int, dataloader_idx: int = 0
    ) -> None:
        trainer.strategy.begin_batch(dataloader_idx)

    on_validation_batch_start = on_test_batch_start = on_train_batch_start

    def position(self) -> tuple[int, int]:
        return self.earlier_epochs + self.trainer.current_epoch, 0

    def on_train_epoch_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        # By the epoch and not the step, since a resume runs these hooks again in the middle of an epoch.
        self._leave_training_step("epoch", self.earlier_epochs + trainer.current_epoch)

    def on_validation_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._leave_training_step("after", self.earlier_steps + trainer.global_step)

    on_train_epoch_end = on_validation_start

    def on_validation_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        for _, loader in leaves([trainer.val_dataloaders, trainer.test_dataloaders]):
            if isinstance(loader, Loader):
                loader.end_step()

    on_test_epoch_end = on_validation_epoch_end

    def _leave_training_step(self, *key: int | str) -> None:
        if isinstance(loader := self.trainer.train_dataloader, Loader):
            loader.end_step()
            reseed(*loader.key, *key)
