"""The parts that tests/devices/ plays in other processes."""

from types import SimpleNamespace

import torch
import torch.nn.functional as F
from pytorch_lightning import Callback

from samestep.build import devices
from samestep.elastic.ranks import Ranks
from samestep.launch import rank
from toy import Net


class Compiled(Net):
    def __init__(self, num_classes, width, mode):
        super().__init__(num_classes, width)
        self.head.compile(mode=mode, dynamic=False)

    def loss(self, batch):
        return F.cross_entropy(self.head(self.body(batch["image"])), batch["label"])


class LateBroadcast(Callback):
    """DDP's broadcast of the first weights lands as late as a side stream may let it: at the first wait or batch."""

    def setup(self, trainer, module, stage):
        first, is_pending = [each.detach().clone() for each in module.parameters()], [stage == "fit"]

        def land(*_):
            if is_pending.pop() if is_pending else False:
                for parameter, value in zip(module.parameters(), first, strict=True):
                    parameter.data.copy_(value)

        torch.cpu.synchronize = land
        module.body.register_forward_pre_hook(land)


def require_alike(trainer, unlike):
    own = Ranks.world().rank
    torch.cuda.device_count = lambda: 1
    torch.cuda.is_bf16_supported = lambda **_: unlike != "bf16" or own == 0
    torch.cuda.get_device_properties = lambda _: SimpleNamespace(uuid=own if unlike == "bf16" else 0)
    devices.require_alike(trainer, Ranks.world())


def tf32_after_set_up(job):
    rank.set_up(job, Ranks())
    return torch.backends.cuda.matmul.allow_tf32, torch.backends.cudnn.allow_tf32
