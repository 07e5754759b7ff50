"""Optimisers as they are copied from their authors' repositories, and the ways in which models use them."""

import copy
from collections import defaultdict

import pytorch_lightning as pl
import torch
from torch.optim import Optimizer

from toy.stateful import Plain


class SAM(Optimizer):
    def __init__(self, params, base_optimizer, rho=0.05, **kwargs):
        super().__init__(params, dict(rho=rho, **kwargs))
        self.base_optimizer = base_optimizer(self.param_groups, **kwargs)
        self.param_groups = self.base_optimizer.param_groups
        self.defaults.update(self.base_optimizer.defaults)

    @torch.no_grad()
    def step(self, closure):
        closure = torch.enable_grad()(closure)
        loss = closure()
        params = [p for group in self.param_groups for p in group["params"]]
        for p in params:
            self.state[p]["old_p"] = p.data.clone()
            p.add_(p.grad.sign(), alpha=self.defaults["rho"])
        closure()
        for p in params:
            p.data = self.state[p]["old_p"]
        self.base_optimizer.step()
        return loss

    def load_state_dict(self, state_dict):
        super().load_state_dict(state_dict)
        self.base_optimizer.param_groups = self.param_groups


class Lookahead(Optimizer):
    """Its `state_dict` is its base's, without the slow weights and the counter."""

    def __init__(self, optimizer, k=4):
        self.optimizer, self.k, self.count, self.state = optimizer, k, 0, defaultdict(dict)
        self.param_groups, self.defaults = optimizer.param_groups, optimizer.defaults
        self.fast_state = optimizer.state

    def slow(self, p):
        return self.state[p].setdefault("slow", p.data.clone())

    def step(self, closure=None):
        loss = self.optimizer.step(closure)
        self.count += 1
        for group in self.param_groups:
            for p in group["params"]:
                slow = self.slow(p)
                if self.count % self.k == 0:
                    p.data.copy_(slow.lerp_(p.data, 0.5))
        return loss

    def zero_grad(self, set_to_none=True):
        self.optimizer.zero_grad(set_to_none)

    def state_dict(self):
        return self.optimizer.state_dict()

    def load_state_dict(self, state_dict):
        self.optimizer.load_state_dict(state_dict)


class SharingLookahead(Lookahead):
    """It shares its base's state, has the slow weights by parameter, and leaves loading to torch."""

    state_dict, load_state_dict = Optimizer.state_dict, Optimizer.load_state_dict

    def __init__(self, optimizer):
        Optimizer.__init__(self, optimizer.param_groups, optimizer.defaults)
        super().__init__(optimizer)
        self.state, self.slow_weights = optimizer.state, {}

    def slow(self, p):
        return self.slow_weights.setdefault(p, p.data.clone())


def scheduled(make):
    class Wrapping(Plain):
        def configure_optimizers(self):
            optimizer = make(list(self.parameters()))
            scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.8)
            return [optimizer], [{"scheduler": scheduler, "interval": "step"}]

    return Wrapping


WRAPPING = {
    "SAM": scheduled(lambda params: SAM(params, torch.optim.SGD, lr=0.1, momentum=0.9)),
    "Lookahead": scheduled(lambda params: Lookahead(torch.optim.Adam(params, 0.05))),
    "one state": scheduled(lambda params: SharingLookahead(torch.optim.Adam(params, 0.05))),
    "both": scheduled(lambda params: Lookahead(SAM(params, torch.optim.Adam, lr=0.05))),
}


class ScheduleFree(Optimizer):
    def __init__(self, params, lr=0.1):
        super().__init__(params, {"lr": lr, "k": 0, "train_mode": False})

    @torch.no_grad()
    def train(self, mode=True):
        for group in self.param_groups:
            for p in group["params"]:
                if group["train_mode"] != mode and "z" in self.state[p]:
                    p.lerp_(self.state[p]["z"], 1 - 0.9 if mode else 1 - 1 / 0.9)
            group["train_mode"] = mode

    def eval(self):
        self.train(False)

    @torch.no_grad()
    def step(self, closure):
        loss = torch.enable_grad()(closure)()
        for group in self.param_groups:
            assert group["train_mode"]
            group["k"] += 1
            for p in group["params"]:
                z = self.state[p].setdefault("z", p.clone())
                p.lerp_(z, 1 / group["k"]).add_(p.grad, alpha=group["lr"] * (0.9 * (1 - 1 / group["k"]) - 1))
                z.sub_(p.grad, alpha=group["lr"])
        return loss


class NeverSaving(Plain):
    def configure_optimizers(self):
        return ScheduleFree(self.parameters())

    def on_train_batch_start(self, batch, batch_idx):
        self.trainer.optimizers[0].train()

    def on_validation_start(self):
        self.trainer.optimizers[0].eval()


class SavingInEval(NeverSaving):
    def on_save_checkpoint(self, checkpoint):
        self.trainer.optimizers[0].eval()


class SavingAndBack(NeverSaving):
    def on_save_checkpoint(self, checkpoint):
        optimizer = self.trainer.optimizers[0]
        optimizer.eval()
        checkpoint["state_dict"] = copy.deepcopy(self.state_dict())
        checkpoint["optimizer_states"] = [optimizer.state_dict()]
        optimizer.train()


class SwappingAverage(pl.Callback):
    """It swaps the weights with their average to save, and back before the next batch."""

    def on_fit_start(self, trainer, module):
        self.average, self.swapped = [p.detach().clone() for p in module.parameters()], False

    def swap(self, module):
        self.swapped = not self.swapped
        for p, average in zip(module.parameters(), self.average, strict=True):
            own = p.detach().clone()
            p.data.copy_(average)
            average.copy_(own)

    def on_save_checkpoint(self, trainer, module, checkpoint):
        self.swap(module)

    def on_train_batch_start(self, trainer, module, *_):
        if self.swapped:
            self.swap(module)

    def on_train_batch_end(self, trainer, module, *_):
        for p, average in zip(module.parameters(), self.average, strict=True):
            average.lerp_(p.detach(), 0.3)
