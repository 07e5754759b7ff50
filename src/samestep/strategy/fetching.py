"""A step that takes `dataloader_iter` fetches its own batches. It cannot take turns, so each rank is one device."""

from collections.abc import Callable
from typing import Any

from pytorch_lightning import LightningModule, Trainer
from pytorch_lightning.utilities.signature_utils import is_param_in_hook_signature
from torch import Tensor

from samestep.errors import UserError
from samestep.strategy.gradients import accumulate, parameters_of
from samestep.system.devices.ordered_sum import OrderedSum
from samestep.system.devices.virtual import VirtualDevices


def takes_iterator(step: Callable[..., object] | None) -> bool:
    return step is not None and is_param_in_hook_signature(step, "dataloader_iter", explicit=True)


def fetches_its_own(model: LightningModule) -> bool:
    return any(map(takes_iterator, (model.training_step, model.validation_step, model.test_step)))


def check(devices: VirtualDevices, skips_steps: bool) -> None:
    if skips_steps:
        raise UserError("resume.skip_steps needs a training_step that takes a batch. Leave it out.")
    if devices.sharded or not devices.are_the_ranks:
        raise UserError(
            f"A step that takes dataloader_iter needs a device for each of the run's {devices.count} virtual ones, and "
            "cannot be sharded. Let it take a batch."
        )


def backward(trainer: Trainer, devices: VirtualDevices, loss: Tensor, *args: Any, **kwargs: Any) -> None:
    """Add the ranks' mean gradient to the parameters'. Buffers then follow rank zero, as under DDP."""
    precision, model, ranks = trainer.precision_plugin, trainer.lightning_module, devices.ranks
    if devices.count == 1:
        return precision.backward(loss, model, *args, **kwargs)
    parameters = parameters_of(trainer)
    earlier, total = [each.grad for each in parameters], OrderedSum(parameters, devices, {})
    for parameter in parameters:
        parameter.grad = None
    weight = trainer.loaders.train.step.weight  # type: ignore[attr-defined]
    precision.backward(loss * weight / devices.count, model, *args, **kwargs)
    total.add(ranks.rank)
    for parameter, gradient in zip(parameters, earlier, strict=True):
        parameter.grad = gradient
    accumulate(
        total.result({key: each for own in ranks.all_gather(total.is_sparse) for key, each in own.items()})
    )
    for buffer, first in zip(
        model.buffers(), ranks.broadcast([each.cpu() for each in model.buffers()]), strict=True
    ):
        buffer.data.copy_(first)
