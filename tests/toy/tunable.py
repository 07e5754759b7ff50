"""Tasks whose arguments a fork may or may not be able to change."""

import os

import torch
import torch.nn.functional as F
from matplotlib.figure import Figure
from pytorch_lightning import Callback
from torch import nn

import samestep
import toy


def read(noise=0.0, held_out=0, fingerprint="points", classes=3):
    generator = torch.Generator().manual_seed(0)
    inputs, labels = torch.randn(30, 4, generator=generator), torch.arange(30) % 3
    train, val = (
        torch.utils.data.Subset(
            Noisy(inputs, labels, noise), [n for n in range(30) if (n // 6 == held_out) == held]
        )
        for held in (False, True)
    )
    return samestep.Data(train, val, facts={"classes": classes}, fingerprint=fingerprint)


def in_folds(fold, folds):
    samples = read().train.dataset
    return samestep.Data(*samestep.fold(samples, fold, folds, labels=samples.labels), facts={"classes": 3})


def tested_on_folds(fold, folds):
    data = in_folds(fold, folds)
    return samestep.Data(data.train, test=data.val, facts=data.facts)


class Noisy:
    def __init__(self, inputs, labels, noise):
        self.inputs, self.labels, self.noise = inputs, labels, noise
        self.transform = torch.clone

    def __len__(self):
        return len(self.labels)

    def __getitem__(self, index):
        return self.transform(self.inputs[index]) + self.noise * torch.randn(4), self.labels[index]


class Linear(samestep.Task):
    def __init__(self, classes, smoothing=0.0, scale=1.0, temperature=1.0, head_factor=1.0):
        super().__init__()
        self.net, self.smoothing, self.temperature = nn.Linear(4, classes), smoothing, temperature
        self.head_factor = head_factor
        self.register_buffer("scale", torch.tensor(scale))

    def loss(self, batch):
        return F.cross_entropy(self.net(batch[0]), batch[1], label_smoothing=self.smoothing)

    def evaluate(self, batch):
        return {"loss": F.cross_entropy(self.net(batch[0]), batch[1], reduction="none")}

    def parameter_groups(self, lr, weight_decay):
        return [{"params": [self.net.weight]}, {"params": [self.net.bias], "lr": lr * self.head_factor}]

    def on_train_epoch_end(self):
        self.temperature *= 0.9


class OwnOptimizer(Linear):
    def __init__(self, classes, lr=0.1, smoothing=0.0):
        super().__init__(classes, smoothing)
        self.lr = lr

    def configure_optimizers(self):
        optimizer = torch.optim.SGD(self.parameters(), lr=self.lr)
        return [optimizer], [torch.optim.lr_scheduler.StepLR(optimizer, 1)]


class Manual(toy.Net):
    def __init__(self, num_classes, width):
        super().__init__(num_classes, width)
        self.automatic_optimization = False

    def training_step(self, batch, batch_idx):
        self.optimizers().zero_grad()
        self.manual_backward(loss := self.loss(batch)["loss"])
        self.optimizers().step()
        return loss


class Watched(samestep.Task):
    """Saves every batch that it is given in the folder TOY_SEEN."""

    def __init__(self, **_):
        super().__init__()
        self.weight = nn.Parameter(torch.ones(()))

    def training_step(self, batch, batch_idx):
        if self.trainer.train_dataloader.step.weight:  # and so it is no padding
            torch.save(
                batch, f"{os.environ['TOY_SEEN']}/{self.global_step}-{batch_idx:03}-{self.global_rank}"
            )
        return self.weight.square()

    def batch_pictures(self, batch):
        figure = Figure(figsize=(1, 1))
        return {"The batch": figure} if isinstance(batch, dict) else {}


class WithHyperparameters(Linear):
    def __init__(self, classes, smoothing=0.0, tau=1.0, aux=0.0, freeze=False, alpha=0.0):
        super().__init__(classes)
        self.save_hyperparameters("smoothing", "tau")
        self.weights, self.alpha = {"main": 1.0, "aux": aux}, alpha
        self.net.weight.requires_grad_(not freeze)

    def on_train_start(self):
        self.derived = 2 * self.alpha

    def on_train_epoch_end(self):
        self.hparams.tau *= 0.9
        self.weights["main"] *= 0.9


class OwnCosine(Linear):
    def configure_optimizers(self):
        optimizer = torch.optim.SGD(self.parameters(), lr=0.1)
        return [optimizer], [torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, self.trainer.max_epochs)]


class WithAThreshold(Linear):
    threshold = 0.5

    def on_save_checkpoint(self, checkpoint):
        checkpoint["threshold"] = 0.125

    def on_load_checkpoint(self, checkpoint):
        self.threshold = checkpoint["threshold"]


class InfiniteGradient(Linear):
    def loss(self, batch):
        return super().loss(batch) + ((self.net.bias.sum() * 0).sqrt() if self.global_step == 5 else 0)


class Louder(Callback):
    def on_train_epoch_end(self, trainer, module):
        trainer.train_dataloader.dataset.dataset.noise += 0.1

    def on_train_batch_end(self, trainer, module, outputs, batch, index):
        self.loss = float(outputs["loss"])


def doubled(inputs):
    return 2 * inputs


class Swapping(Callback):
    def on_train_epoch_start(self, trainer, module):
        if trainer.current_epoch == 1:
            trainer.train_dataloader.dataset.dataset.transform = doubled


def decorated(method):
    return lambda *args: method(*args)


class StepsUnderADecorator(Manual):
    @decorated
    def on_train_batch_end(self, *_):
        self.lr_schedulers().step()


class StepsAtTheEpochsEnd(Manual):
    def on_train_epoch_end(self):
        self.trainer.lr_scheduler_configs[0].scheduler.step()


class OnlyReadsItsRate(Manual):
    def on_train_batch_end(self, *_):
        self.log("rate", self.lr_schedulers().get_last_lr()[0])


class StepsRarely(Manual):
    def on_train_epoch_end(self):
        if self.current_epoch % 2:
            self.lr_schedulers().step()


class DeclaresIt(StepsRarely):
    steps_schedulers = True
