"""What a run remembers of its virtual devices, and how the next start chooses them."""

import logging
from dataclasses import dataclass, field
from typing import Any

from pytorch_lightning import LightningModule
from pytorch_lightning.utilities.signature_utils import is_param_in_hook_signature
from torch import nn

from samestep.elastic.ranks import Ranks
from samestep.elastic.virtual import VirtualDevices
from samestep.errors import UserError

log = logging.getLogger(__name__)


@dataclass
class DeviceRecord:
    """Part of the training state, so its field names are part of the checkpoint format."""

    count: int = 0
    """Of virtual devices, or 0 before the first start. It and the next two are as in `VirtualDevices`."""
    fixed: bool = False
    format_1: bool = False
    batch_sizes: list[int | None] = field(default_factory=list)
    """Under `samestep.fit`, those of the training loaders. They count per virtual device."""
    watched: bool = False
    """Whether a step has been watched since `count` last changed."""
    dependence: dict[str, str] = field(default_factory=dict)
    """How the model has been seen to depend on `count`: see `Watch.findings`."""
    unbatched: list[str] = field(default_factory=list)
    """See `Scope`. They are learnt in the run's first step."""
    obstacle: str = ""
    """What has been seen to keep the model from taking turns."""
    changes: list[dict[str, Any]] = field(default_factory=list)
    """Each change of `count`, with its `causes` if it changed the mathematics. result.json shows them."""


def choose(
    asked: int | bool | None,
    ranks: Ranks,
    earlier: DeviceRecord,
    obstacle: str = "",
    per_device: bool = False,
) -> VirtualDevices:
    """The virtual devices for `virtual_devices=asked`. With `per_device`, their count sets the global batch."""
    if asked:
        if obstacle and (asked > 1 or ranks.world_size > 1):
            raise refusal(asked, obstacle)
        return VirtualDevices(ranks, asked, fixed=True)
    if asked is False or earlier.format_1:
        return VirtualDevices(ranks, ranks.world_size, format_1=True)
    count = earlier.count if per_device and earlier.count else max(earlier.count, ranks.world_size)
    if count != ranks.world_size and (obstacle := obstacle or earlier.obstacle):
        if ranks.rank == 0:
            log.warning(
                f"This run has had {count} devices, but {ranks.world_size} cannot stand in for them in turns, "
                f"because {obstacle}. It goes on with plain DDP."
            )
        count = ranks.world_size
    return VirtualDevices(ranks, count)


def refusal(asked: int, obstacle: str) -> UserError:
    return UserError(
        f"virtual_devices={asked} needs a model that can take turns, and this one cannot, because {obstacle}. "
        "Change that, or leave virtual_devices out."
    )


def obstacle_in(model: LightningModule, sync_batchnorm: bool) -> str:
    """What shows before training that this model cannot take turns, or nothing."""
    layers = dict(model.named_modules())
    if not model.automatic_optimization:
        return "it steps its optimisers itself (automatic_optimization=False)"
    if is_param_in_hook_signature(model.training_step, "dataloader_iter", explicit=True):
        return "its training_step fetches its own batches (dataloader_iter)"
    if sync_batchnorm or any(isinstance(layer, nn.SyncBatchNorm) for layer in layers.values()):
        return "synchronised BatchNorm (sync_batchnorm) needs all devices at once"
    for name, parameter in model.named_parameters():
        if nn.parameter.is_lazy(parameter):
            return f"{name} is lazy, and would be made from one device's random numbers"
    return ""
