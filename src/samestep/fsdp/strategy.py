"""Lightning's strategy for a model that is sharded already.

Its own `ModelParallelStrategy` refuses precision 64, and keeps the checkpoints to itself.
"""

from functools import partial
from typing import Any

import torch
from pytorch_lightning.strategies import DDPStrategy
from torch.optim import Optimizer

from samestep.fsdp.optimizers import adapt_to_shards
from samestep.fsdp.sharded import Sharded
from samestep.system import dtensors


class ShardedStrategy(DDPStrategy):
    """With `same_bits`, gradients are clipped with the very norm that one device would find."""

    def __init__(self, sharded: Sharded, same_bits: bool, **options: Any) -> None:
        super().__init__(**options)
        self.sharded, self.same_bits = sharded, same_bits

    def setup(self, trainer: Any) -> None:
        assert self.accelerator
        self.accelerator.setup(trainer)
        if trainer.state.fn == "fit":
            self.setup_optimizers(trainer)
            for optimizer in self.optimizers:
                adapt_to_shards(optimizer, trainer.cleanup)
        self.setup_precision_plugin()
        vars(self.precision_plugin)["clip_grad_by_norm"] = partial(_clip_by_norm, self.same_bits)
        vars(self.precision_plugin)["clip_grad_by_value"] = _clip_by_value

    def on_exception(self, exception: BaseException) -> None:
        if "DTensor" in str(exception) and not hasattr(exception, "__notes__"):
            exception.add_note(
                "Under trainer.fsdp, a hook sees each weight and gradient as a DTensor, of which a rank holds some "
                "rows. full_tensor(), called on every rank, gives a plain one."
            )

    def teardown(self) -> None:
        """The model stays where it is, for the test."""
        assert self.accelerator
        self.precision_plugin.teardown()
        self.accelerator.teardown()


def _gradients_of(optimizer: Optimizer) -> list[torch.Tensor]:
    return [
        each.grad for group in optimizer.param_groups for each in group["params"] if each.grad is not None
    ]


def _clip_by_norm(same_bits: bool, optimizer: Optimizer, most: float) -> None:
    """As `clip_grad_norm_` does it."""
    if not (gradients := _gradients_of(optimizer)):
        return
    if same_bits or not any(map(dtensors.is_sharded, gradients)):
        # a norm rounds by how its tensor is cut, so each is gathered in its turn
        norms = torch.stack([torch.nn.utils.get_total_norm([dtensors.whole(each)]) for each in gradients])
    else:
        own = [dtensors.local(each).norm() for each in gradients if dtensors.is_sharded(each)]
        torch.distributed.all_reduce(squares := torch.stack(own).square().sum())
        norms = torch.stack(
            [squares.sqrt(), *(each.abs() for each in gradients if not dtensors.is_sharded(each))]
        )
    factor = (float(most) / (torch.linalg.vector_norm(norms) + 1e-6)).clamp(max=1)
    for each in gradients:
        dtensors.local(each).mul_(factor)


def _clip_by_value(optimizer: Optimizer, clip_val: float) -> None:
    for each in _gradients_of(optimizer):
        dtensors.local(each).clamp_(-clip_val, clip_val)
