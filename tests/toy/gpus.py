"""The parts that tests/devices/ plays in other processes."""

from types import SimpleNamespace

import torch
import torch.nn.functional as F
from pytorch_lightning import Callback

from samestep.commands.launch import rank
from samestep.config.build import devices
from samestep.system.devices.ranks import Ranks
from toy import Net


class Compiled(Net):
    def __init__(self, num_classes, width, mode):
        super().__init__(num_classes, width)
        self.head.compile(mode=mode, dynamic=False)

    def loss(self, batch):
        return F.cross_entropy(self.head(self.body(batch["image"])), batch["label"])


class Unwrapped(Callback):
    """Lightning would build DDP on a side stream, where the gradients' hooks would then run."""

    def on_train_start(self, trainer, module):
        assert trainer.strategy.model is module


class Replaying(Net):
    """Like a CUDA graph, it returns each gradient in memory that its next backward pass overwrites."""

    def __init__(self, num_classes, width, overwrites):
        super().__init__(num_classes, width)
        self.overwrites = overwrites

    def backward(self, loss):
        loss.backward()
        if self.overwrites:
            _STATIC.setdefault("bias", torch.empty_like(self.head.bias)).copy_(self.head.bias.grad)
            self.head.bias.grad = _STATIC["bias"]


_STATIC = {}


def require_alike(trainer, unlike):
    own = Ranks.world().rank
    torch.cuda.device_count = lambda: 1
    torch.cuda.is_bf16_supported = lambda **_: unlike != "bf16" or own == 0
    torch.cuda.get_device_properties = lambda _: SimpleNamespace(uuid=own if unlike == "bf16" else 0)
    devices.require_alike(trainer, Ranks.world())


def tf32_after_set_up(job):
    rank.set_up(job, Ranks())
    return torch.backends.cuda.matmul.allow_tf32, torch.backends.cudnn.allow_tf32
