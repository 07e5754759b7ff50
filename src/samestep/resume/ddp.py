"""Keeps torch's DDP in step with a model that hooks change, and its sums in one order."""

from typing import Any

from pytorch_lightning import Trainer
from torch.nn.parallel import DistributedDataParallel

from samestep.resume.internals import strategies


class FollowingDDP:
    """DDP averages the gradients of the parameters that were trainable when it was built, and no others. One that
    is unfrozen or added later would silently go its own way on each rank.
    """

    def __init__(self, trainer: Trainer) -> None:
        """Make it when DDP has just been built."""
        self.trainer = trainer
        if isinstance(trainer.strategy.model, DistributedDataParallel):
            # Or its broadcast could land on top of a checkpoint's weights.
            strategies.wait_for_device(trainer)
        self._covered, self._settled = self._trainable(), False

    def _trainable(self) -> list[Any]:
        return [each for each in self.trainer.lightning_module.parameters() if each.requires_grad]

    def before_step(self) -> None:
        if not isinstance(self.trainer.strategy.model, DistributedDataParallel):
            return
        trainable = self._trainable()
        if trainable and list(map(id, trainable)) != list(map(id, self._covered)):
            strategies.rebuild_ddp(self.trainer)
            self._covered, self._settled = trainable, False
        if not self._settled:
            strategies.settle_buckets(self.trainer.strategy.model)
            self._settled = True
            self.share_buffers()  # which a sanity check has switched off

    def share_buffers(self) -> None:
        """In the next forward pass. A checkpoint has rank zero's, and DDP may leave each rank its own for a while."""
        if isinstance(ddp := self.trainer.strategy.model, DistributedDataParallel):
            ddp.require_forward_param_sync = True
