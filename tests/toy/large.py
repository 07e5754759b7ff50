"""Models with blocks, for FSDP. Their sizes are odd, so that the ranks' shards are uneven and some are empty."""

import copy
import random

import numpy as np
import torch
import torch.nn.functional as F
from pytorch_lightning import Callback
from torch import nn

import samestep
import toy
from samestep.system import dtensors

TASK = ("dataset=toy", "model._target_=toy.large.Deep", "model.width=7", "trainer.gradient_clip_val=0.5")


class Block(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.inner = nn.Sequential(nn.Linear(width, 2), nn.Tanh(), nn.Dropout(0.2), nn.Linear(2, width))

    def forward(self, x):
        return x + self.inner(x)


class Deep(samestep.Task):
    """With a single number, a weight that is used outside its layer, a frozen one and an unused one."""

    block = Block

    def __init__(self, num_classes, width):
        super().__init__()
        self.stem, self.head = nn.Linear(9, width), nn.Linear(width, num_classes)
        self.blocks = nn.ModuleList(self.block(width) for _ in range(3))
        self.scale, self.unused = nn.Parameter(torch.ones(())), nn.Parameter(torch.ones(3))
        self.stem.bias.requires_grad_(False)

    def features(self, images):
        x = self.stem(images.flatten(1))
        for block in self.blocks:
            x = block(x)
        return x

    def each(self, batch):
        logits = self.features(batch["image"]) @ self.head.weight.T * self.scale + self.head.bias
        return F.cross_entropy(logits, batch["label"], reduction="none")

    def loss(self, batch):
        return self.each(batch).mean()

    def evaluate(self, batch):
        return {"loss": self.each(batch)}


class OnMeta(Deep):
    def __init__(self, num_classes, width):
        with torch.device("meta"):
            super().__init__(num_classes, width)
            self.blocks[1].inner[0].weight = self.blocks[0].inner[0].weight

    def initialize(self, data):
        self.to_empty(device="cpu")
        for each in self.parameters():
            nn.init.normal_(each, std=0.3)


class Assigned(OnMeta):
    def initialize(self, data):
        source = Deep(self.head.out_features, self.head.in_features)
        source.blocks[1].inner[0].weight = source.blocks[0].inner[0].weight
        self.load_state_dict(source.state_dict(), assign=True)


class Untying(OnMeta):
    def initialize(self, data):
        self.load_state_dict(Deep(self.head.out_features, self.head.in_features).state_dict(), assign=True)


class Tying(OnMeta):
    def initialize(self, data):
        super().initialize(data)
        self.blocks[2].inner[0].weight = self.blocks[0].inner[0].weight


class AskingForMeta(OnMeta):
    def initialize(self, data):
        if self.stem.weight.is_meta:
            super().initialize(data)


class WithAttribute(OnMeta):
    def __init__(self, num_classes, width):
        super().__init__(num_classes, width)
        self.table = torch.ones(3, device="meta")


class Signs(torch.optim.Optimizer):
    is_element_wise = True

    def __init__(self, params, lr, weight_decay):
        super().__init__(params, {"lr": lr})

    def weights(self):
        return [each for group in self.param_groups for each in group["params"]]

    def step(self, closure):
        loss = closure()
        for each in self.weights():
            if each.grad is not None:
                assert not each.ndim or dtensors.is_sharded(each) == torch.distributed.is_initialized()
                each.data.sub_(each.grad.sign(), alpha=0.01)
        return loss


class Viewing(Signs):
    """It takes views before its closure, and its state is nested, transposed and shared."""

    is_element_wise = False

    def step(self, closure):
        views = [each.data.view(-1) for each in self.weights()]
        loss = closure()
        for each, view in zip(self.weights(), views, strict=True):
            if each.grad is not None and each.ndim == 2:
                if not (state := self.state[each]):
                    state["sum"], state["last"] = torch.zeros(each.shape[::-1]).T, [torch.zeros(len(view))]
                state["sum"].T.view(-1).add_(state["last"][0])
                state["last"] = [each.grad.flatten() / (1 + each.grad.norm())]
                view.sub_(state["sum"].flatten(), alpha=0.01)
        return loss


class Measuring(Viewing):
    def __init__(self, params, lr, weight_decay):
        super().__init__(params, lr, weight_decay)
        for each in self.weights():
            self.state[each]["norm"] = each.detach().norm()


class Keeping(Viewing):
    def __init__(self, params, lr, weight_decay):
        super().__init__(params, lr, weight_decay)
        self.first = nn.Parameter(self.weights()[-1].detach().clone())

    def step(self, closure):
        self.weights()[-1].data.lerp_(self.first.data, 0.1)
        return super().step(closure)


class Matrices(Deep):
    """Muon takes only those."""

    def parameter_groups(self, lr, weight_decay):
        return [{"params": [each for each in self.parameters() if each.ndim == 2]}]


class Contrastive(Deep):
    def loss(self, batch):
        features = self.features(batch["image"])
        return samestep.mean((features @ samestep.gather(features).T).square()) / 99 + super().loss(batch)


class Gathering(Deep):
    def loss(self, batch):
        features = self.features(batch["image"])
        return samestep.mean((features @ samestep.gather(features).T).square())


class StatefulBlock(Block):
    def __init__(self, width):
        super().__init__(width)
        self.norm, self.spectral = (
            nn.BatchNorm1d(1),
            nn.utils.parametrizations.spectral_norm(nn.Linear(width, width)),
        )

    def forward(self, x):
        return (
            super().forward(self.spectral(self.norm(x[:, None])[:, 0])) * random.random() + np.random.rand()
        )


class Stateful(Deep):
    block = StatefulBlock


class DroppingLayers(Deep):
    def features(self, images):
        x = self.stem(images.flatten(1))
        for block in self.blocks:
            x = block(x) if torch.rand(()) < 0.5 else x
        return x


class Clamping(Deep):
    def loss(self, batch):
        self.head.weight.data.clamp_(-0.1, 0.1)
        return super().loss(batch)


class Averaging(Deep):
    def on_train_batch_end(self, *_):
        self.average = self.head.weight.detach().clone()


class Reaching(Deep):
    def loss(self, batch):
        return super().loss(batch) + (self.features(batch["image"]) @ self.blocks[0].inner[0].weight.T).mean()


class Late(Deep):
    def setup(self, stage):
        self.extra = nn.Linear(2, 2)


class Assigning(Deep):
    def on_train_batch_end(self, *_):
        self.head.weight.data = self.head.weight.data.clamp(-0.1, 0.1)


class Summing(Deep):
    def on_train_batch_end(self, *_):
        self.log("sum", self.stem.weight.sum().item())


class Mixing(Deep):
    def on_train_batch_end(self, *_):
        self.stem.weight.data.mul_(torch.ones(9))


class Scoring(Deep):
    def score(self, outputs, dataset):
        return {"loss": self.blocks[0](torch.ones(7)).sum().item()}


class Distilling(Deep):
    """Its hooks change weights, use the model and log a norm, in the ways that FSDP allows."""

    def __init__(self, num_classes, width):
        super().__init__(num_classes, width)
        self.teacher = copy.deepcopy(self.blocks[0]).requires_grad_(False)

    def initialize(self, data):
        nn.init.constant_(self.stem.bias, torch.distributed.is_initialized() and torch.distributed.get_rank())

    def features(self, images):
        x = self.stem(images.flatten(1))[:, None].repeat(1, 2, 1)
        for block in self.blocks:
            x = F.relu(block.inner(x), inplace=True) + x
        with torch.no_grad():
            target = self.teacher.inner(x)
        return (x - target).mean(1)

    block_types = (nn.Sequential,)

    def on_train_batch_end(self, *_):
        for old, new in zip(self.teacher.parameters(), self.blocks[0].parameters(), strict=True):
            old.data += 0.5 * (new.data - old.data)
        self.log("norm", dtensors.whole(self.stem.weight).norm().item())

    def on_before_optimizer_step(self, _):
        run = self.sharded.run if self.sharded else lambda work: work()
        self.log("probe", run(lambda: self.features(torch.ones(1, 9)).sum().item()))

    def pictures(self, outputs, dataset):
        return {"Features": f"{self.features(torch.ones(1, 9)).tolist()} of {len(outputs['loss'])}"}


class Shares(Callback):
    """Notes how much of the weights and of the optimiser's state this rank holds."""

    def on_train_end(self, trainer, module):
        state = [each for own in trainer.optimizers[0].state.values() for each in own.values()]
        tensors = [*module.parameters(), *state]
        toy.note(
            "shares",
            sum(dtensors.local(each).numel() for each in tensors) / sum(each.numel() for each in tensors),
        )


class Halving(Deep):
    def on_save_checkpoint(self, checkpoint):
        for parameter in self.parameters():
            parameter.data.mul_(0.5)
