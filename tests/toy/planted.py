"""A task with a fault that TOY_FAULT names. So its config stays the same, as on a faulty machine."""

import os
from pathlib import Path

import torch
import torch.distributed as dist
from pytorch_lightning import Callback
from torch import nn

import toy

STEP, DEVICE = 6, 2  # of the faults that come only once
now = {"step": 0}


def has(fault, device=None, step=STEP):
    is_there = device is None or (dist.is_initialized() and dist.get_rank() == device)
    return os.environ.get("TOY_FAULT") == fault and step in (None, now["step"]) and is_there


class _Backward(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, factor):
        ctx.factor = factor
        return x.clone()

    @staticmethod
    def backward(ctx, gradient):
        return gradient * ctx.factor, None


class Kernel(nn.Module):
    def forward(self, x):
        if not self.training:
            return x.tanh()
        if has("breakpoint", DEVICE):
            breakpoint()
        if has("nan", DEVICE):
            return x.tanh() + (-x.abs()).sqrt()
        if has("overflow", DEVICE):
            return (1e4 * x).exp()
        if has("nan in backward", DEVICE):
            return x.tanh() + (x - x.detach()).abs().sqrt()
        if has("flipped bit", DEVICE):
            flip = torch.zeros_like(x, dtype=torch.int32)
            flip[0, 0] = 1 << 20
            y = x.tanh()
            return y + ((y.detach().view(torch.int32) ^ flip).view(torch.float32) - y.detach())
        if has("kernel", step=None) and now["step"] >= STEP:
            return (2 * (2 * x).sigmoid() - 1).half().float()
        if has("backward kernel", DEVICE):
            return _Backward.apply(x.tanh(), 1.5)
        return x.tanh()


class Net(toy.Net):
    def __init__(self, num_classes, width):
        super().__init__(num_classes, width)
        self.body[2] = Kernel()

    def on_train_batch_start(self, batch, batch_idx):
        now["step"] = self.global_step

    def loss(self, batch):
        terms = super().loss(batch)
        if has("nan in loss", DEVICE):
            return terms | {"loss": (-terms["loss"]).log()}
        return terms | {"loss": terms["loss"] * 1.5} if has("loss", DEVICE) else terms

    def on_before_optimizer_step(self, optimizer):
        if has("hook"):
            self.head.bias.grad[0] = 0


class Fetching(toy.Net):
    def training_step(self, dataloader_iter):
        return self.loss(next(dataloader_iter)[0])


class Adam(torch.optim.Adam):
    def step(self, closure=None):
        loss = super().step(closure)
        bias = self.param_groups[0]["params"][-1]
        if has("update"):
            bias.data[0] += 0.01
        if has("nan in update"):
            bias.data[0] = torch.nan
        return loss


class _Points(toy.Points):
    def __getitem__(self, index):
        sample = super().__getitem__(index)
        is_changed = has("data", step=None) and index == int(os.environ["TOY_SAMPLE"])
        return sample | {"image": sample["image"] + 0.1} if is_changed and self.epoch else sample

    def set_epoch(self, epoch):
        self.epoch = epoch


def read(**settings):
    data = toy.read(**settings)
    data.train.__class__, data.train.epoch = _Points, 0
    return data


class Diary(Callback):
    def __init__(self, file):
        self.file = file

    def on_train_batch_end(self, *_):
        with Path(self.file).open("a") as diary:
            diary.write("a step\n")

    on_fit_start = on_exception = on_train_batch_end


class Unnoticed(Callback):
    """From step 2 on, it changes a weight that no loss reads before step 7."""

    def __init__(self, by):
        self.by = by

    def on_train_batch_end(self, trainer, model, *_):
        if trainer.global_step == 3:
            model.spare += self.by


class Late(toy.Net):
    def __init__(self, num_classes, width):
        super().__init__(num_classes, width)
        self.register_buffer("spare", torch.zeros(()))

    def loss(self, batch):
        return super().loss(batch)["loss"] + (self.spare if self.global_step >= 7 else 0)
