"""Ordinary Lightning code with state that a checkpoint tends to lose, and a script that stops and resumes it."""

import collections
import copy
import dataclasses
import enum
import random
import tempfile
from pathlib import Path

import numpy as np
import pytorch_lightning as pl
import torch
import torch.nn.functional as F
import torchmetrics
from torch import nn
from torch.nn.utils import prune
from torch.nn.utils.rnn import pad_sequence
from torch.utils import data
from torch.utils.checkpoint import checkpoint

import samestep
import toy
from samestep.system.devices.ranks import Ranks
from toy import faults
from toy.scripts import points, trainer_for

Transition = collections.namedtuple("Transition", "inputs loss")


@dataclasses.dataclass
class Prediction:
    logits: torch.Tensor
    names: np.ndarray


class Plain(pl.LightningModule):
    size = 12
    options = {}  # noqa: RUF012  # for the Trainer

    def __init__(self):
        super().__init__()
        self.backbone = nn.Sequential(nn.Linear(6, 8), nn.BatchNorm1d(8), nn.Tanh(), nn.Dropout(0.1))
        self.head = nn.Linear(8, 3)

    def loss(self, x, y):
        return F.cross_entropy(self.head(self.backbone(x)), y)

    def training_step(self, batch, batch_idx):
        loss = self.loss(*batch)
        self.log("loss", loss, on_epoch=True, sync_dist=True)
        return loss

    def validation_step(self, batch, batch_idx):
        self.log("val", self.loss(*batch), sync_dist=True)

    def configure_optimizers(self):
        return torch.optim.Adam([each for each in self.parameters() if each.requires_grad], 0.05)

    def train_dataloader(self):
        return data.DataLoader(points(self.size), 4, shuffle=True)

    def val_dataloader(self):
        return data.DataLoader(points(self.size, 1), 4)


class Scheduled(Plain):
    def configure_optimizers(self):
        optimizer = super().configure_optimizers()
        return [optimizer], [torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 5)]


class Gan(Plain):
    """Two optimisers, of which one steps on every other batch, and a schedule that the model steps."""

    def __init__(self):
        super().__init__()
        self.automatic_optimization = False
        self.generator, self.critic = nn.Linear(2, 6), nn.Linear(6, 1)

    def training_step(self, batch, batch_idx):
        generator, critic = self.optimizers()
        fake = self.generator(torch.randn(len(batch[0]), 2))
        with critic.toggle_model():
            self.manual_backward(F.softplus(self.critic(fake.detach()) - self.critic(batch[0])).mean())
            critic.step()
            critic.zero_grad()
        with generator.toggle_model():
            self.manual_backward(loss := F.softplus(-self.critic(fake)).mean())
            if self.trainer.fit_loop.total_batch_idx % 2:
                generator.step()
                generator.zero_grad()
        self.log("generator", loss, on_epoch=True)

    def on_train_epoch_end(self):
        self.lr_schedulers().step()

    def configure_optimizers(self):
        optimizers = [torch.optim.Adam(each.parameters(), 0.05) for each in (self.generator, self.critic)]
        return optimizers, [torch.optim.lr_scheduler.ExponentialLR(optimizers[0], 0.5)]


class Padded(Plain):
    def loss(self, x, y):
        features = self.backbone[3](self.backbone[0](x))
        return F.cross_entropy(self.head(features.sum(dim=1)), y)

    def _loader(self, size, **options):
        samples = [(x.expand(1 + index % 5, -1), y) for index, (x, y) in enumerate(points(size))]

        def collate(samples):
            sequences, labels = zip(*samples, strict=True)
            return pad_sequence(sequences, batch_first=True), torch.stack(labels)

        return data.DataLoader(samples, 4, collate_fn=collate, **options)

    def train_dataloader(self):
        return self._loader(11, shuffle=True)

    def val_dataloader(self):
        return self._loader(7)


class Meter:
    total = count = 0


class Gathering(Plain):
    """Every kind of attribute, and an epoch's end that steers training by them."""

    def __init__(self):
        super().__init__()
        self.scale, self.meter, self.seen = 1.0, Meter(), collections.defaultdict(list)
        self.memory, self.histogram = collections.deque(maxlen=4), np.zeros(3)
        self.generators = torch.Generator().manual_seed(1), np.random.default_rng(2), random.Random(3)
        self.register_buffer("centre", torch.zeros(6), persistent=False)
        self.register_buffer("first", None)
        self.register_buffer("queue", torch.zeros(0))
        self.predictions = []

    def on_train_epoch_start(self):
        self.losses, self.is_first = [], True

    def training_step(self, batch, batch_idx):
        (x, y), (of_torch, of_numpy, of_python) = batch, self.generators
        noise = torch.rand((), generator=of_torch) + of_numpy.random() + of_python.random()
        self.first = x[0].clone() if self.first is None else self.first
        remembered = sum(each.inputs.mean() * each.loss for each in self.memory)
        loss = self.loss(x + noise + self.centre + self.first + remembered + self.is_first, y) * self.scale
        self.losses.append(loss)
        self.memory.append(Transition(x, loss.item()))
        self.centre.lerp_(x.mean(0), 0.5)
        self.queue = torch.cat([self.queue, loss.detach()[None]])
        self.seen[int(y[0])].append(batch_idx)
        self.histogram[y[0]] += 1
        self.meter.total, self.is_first = self.meter.total + loss.item(), False
        return loss

    def validation_step(self, batch, batch_idx):
        self.predictions.append(Prediction(self.head(self.backbone(batch[0])), np.array(["a", "bc"])))
        self.meter.count += 1

    def on_train_epoch_end(self):
        logits = torch.cat([each.logits for each in self.predictions])
        self.log(
            "mean", torch.stack(self.losses).mean() + logits.mean() + self.meter.total / self.meter.count
        )
        self.scale = 1 + self.histogram.std() / sum(map(len, self.seen.values())) + len(logits) / 100
        self.predictions.clear()


Phase = enum.Enum("Phase", "EARLY LATE")


class Slowing(torch.optim.SGD):
    count = 0

    def step(self, closure):
        self.count += 1
        self.param_groups[0]["lr"] = 0.1 / self.count
        return super().step(closure)


class Switching(Plain):
    """Objects that are made, swapped and deleted on the way, and start hooks that look at the step."""

    def __init__(self):
        super().__init__()
        self.phase, self.meters, self.warm = Phase.EARLY, collections.defaultdict(Meter), True
        self.first, self.second = Meter(), Meter()
        self.current, self.factor, self.first_step = self.first, 1, 0

    def on_train_start(self):
        self.first_step = self.global_step

    def on_train_epoch_start(self):
        self.counts = collections.defaultdict(lambda: 0.5)
        if self.global_step >= 4:
            self.factor = 2
        if self.current_epoch == 1:
            self.head.bias.register_hook(lambda gradient: gradient + 1)

    def training_step(self, batch, batch_idx):
        self.counts[batch_idx] += 1
        self.meters[batch_idx].total += 1
        self.current.total += 1
        if self.global_step == 1:
            self.phase, self.current, self.late = Phase.LATE, self.second, Meter()
            del self.warm
        getattr(self, "late", Meter()).count += 1
        numbers = [
            self.phase.value,
            hasattr(self, "warm"),
            self.factor,
            self.first_step,
            *self.counts.values(),
        ]
        numbers += [self.first.total / 3, self.second.total, getattr(self, "late", Meter()).count]
        return self.loss(*batch) * sum([*numbers, *(each.total for each in self.meters.values())]) / 10

    def on_validation_end(self):
        self.on_train_batch_end(outputs=None, batch=None, batch_idx=0)

    def on_train_batch_end(self, outputs, batch, batch_idx):
        self.second.count += 1

    def configure_optimizers(self):
        return Slowing(self.parameters())


class Exporting(Plain):
    """Rank zero keeps a copy of a layer, after a collective, and writes files."""

    def on_validation_end(self):
        self.trainer.strategy.barrier()
        if self.trainer.is_global_zero and self.current_epoch == 0:
            self.copies = [copy.deepcopy(self.head)]
            folder = Path(self.trainer.default_root_dir)
            torch.save(self.head.state_dict(), folder / "head.pt")
            (folder / "head.txt").write_text(str(self.head.bias.tolist()))


class Measuring(Plain):
    def __init__(self):
        super().__init__()
        self.accuracy = torchmetrics.Accuracy("multiclass", num_classes=3)
        self.area = torchmetrics.AUROC("multiclass", num_classes=3)
        self.both = torchmetrics.MetricCollection(
            [torchmetrics.MeanSquaredError(), torchmetrics.MeanAbsoluteError()]
        )

    def training_step(self, batch, batch_idx):
        logits = self.head(self.backbone(batch[0]))
        self.accuracy(logits, batch[1])
        self.area.update(logits.detach(), batch[1])
        self.log("accuracy", self.accuracy, on_epoch=True)
        return F.cross_entropy(logits, batch[1])

    def validation_step(self, batch, batch_idx):
        self.both.update(self.head(self.backbone(batch[0]))[:, 0], batch[0][:, 0])

    def on_train_epoch_end(self):
        self.log_dict({"area": self.area.compute(), **self.both.compute()})
        self.area.reset()
        self.both.reset()


class Counting(Plain):
    def __init__(self):
        super().__init__()
        self.summed, self.listed = torchmetrics.SumMetric(), torchmetrics.CatMetric()

    def training_step(self, batch, batch_idx):
        self.summed.update(len(batch[1]))
        self.listed.update(batch[1])
        return super().training_step(batch, batch_idx)

    def on_train_epoch_end(self):
        self.log_dict({"summed": self.summed.compute(), "listed": float(len(self.listed.compute()))})
        self.summed.reset()
        self.listed.reset()


class CountingAlike(Counting):
    """All ranks have the same attributes, which a checkpoint then holds once."""

    def training_step(self, batch, batch_idx):
        return super().training_step((batch[0], 0 * batch[1]), batch_idx)


class Growing(Plain):
    """Hooks add a layer and its parameter group, swap a layer and a function, freeze, and change the Trainer."""

    def __init__(self):
        super().__init__()
        self.squash = torch.tanh

    def loss(self, x, y):
        return super().loss(self.squash(x), y)

    def on_train_epoch_start(self):
        if self.current_epoch == 1:
            self.backbone.append(nn.Linear(8, 8))
            self.trainer.optimizers[0].add_param_group({"params": self.backbone[-1].parameters(), "lr": 0.01})
            self.trainer.accumulate_grad_batches = 2

    def on_validation_epoch_end(self):
        if self.current_epoch == 1 and self.trainer.callback_metrics["val"] > 0:
            self.backbone[2], self.squash = random.choice([nn.ReLU, nn.GELU, nn.ELU, nn.SiLU])(), torch.sin
            self.backbone[0].requires_grad_(False)
            self.backbone[1].eval()
            self.backbone[3].p = 0.3

    def on_train_batch_end(self, outputs, batch, batch_idx):
        if (self.current_epoch, batch_idx) == (0, 1):
            prune.l1_unstructured(self.head, "weight", 0.3)
        if (self.current_epoch, batch_idx) == (2, 1):
            self.backbone.append(nn.Softsign())


class Lazy(Plain):
    options = {"num_sanity_val_steps": 0}  # noqa: RUF012

    def __init__(self):
        super().__init__()
        self.backbone[1], self.head = nn.LazyBatchNorm1d(), nn.LazyLinear(3)


class Swapping(Plain):
    """Its own average of the weights, which it makes when training starts and swaps in for validation."""

    options = {"accumulate_grad_batches": 2, "val_check_interval": 1}  # noqa: RUF012

    def on_train_start(self):
        self.average = [each.detach().clone() for each in self.parameters()]
        self.anchor = copy.deepcopy(self.head).requires_grad_(False)

    def loss(self, x, y):
        pull = (self.head.weight - self.anchor.weight).square().sum() if self.training else 0
        return super().loss(x, y) + pull

    def on_train_batch_end(self, *_):
        for average, each in zip(self.average, self.parameters(), strict=False):
            average.lerp_(each.data, 0.3)

    def on_validation_start(self):
        for average, each in zip(getattr(self, "average", []), self.parameters(), strict=False):
            kept = each.data.clone()
            each.data.copy_(average)
            average.copy_(kept)

    on_validation_end = on_validation_start


class Mining(Plain):
    """Each step changes the weights of a sampler that has a generator of its own."""

    def __init__(self):
        super().__init__()
        self.sampler = data.WeightedRandomSampler(
            torch.ones(12), 12, generator=torch.Generator().manual_seed(0)
        )

    def training_step(self, batch, batch_idx):
        self.sampler.weights[(batch_idx + 5 * self.current_epoch) % 12] *= 9
        return super().training_step(batch, batch_idx)

    def train_dataloader(self):
        self.sampler.num_samples = self.size
        return data.DataLoader(points(12), 4, sampler=self.sampler)


class Curriculum(data.Dataset):
    def __init__(self):
        self.points, self.size, self.transform = points(20), 8, torch.neg

    def __len__(self):
        return self.size

    def __getitem__(self, index):
        x, y = self.points[index]
        return self.transform(x), y


class Lengthening(Plain):
    """A hook makes the data set longer and swaps its transform, with a worker that persists."""

    def train_dataloader(self):
        return data.DataLoader(Curriculum(), 4, shuffle=True, num_workers=1, persistent_workers=True)

    def on_train_epoch_end(self):
        dataset = self.trainer.train_dataloader.dataset
        dataset.size, dataset.transform = (16, 12, 8)[self.current_epoch % 3], torch.abs


class Reloading(Plain):
    """Its loaders depend on the epoch, on random numbers, and on an attribute that changes in every step."""

    options = {"reload_dataloaders_every_n_epochs": 2, "max_epochs": 4}  # noqa: RUF012
    steps = 0

    def on_train_batch_end(self, *_):
        self.steps += 1

    def train_dataloader(self):
        chosen = torch.randperm(20)[: 8 + self.steps].tolist()
        return data.DataLoader(
            data.Subset(points(20), chosen), 4, sampler=data.SubsetRandomSampler(range(len(chosen)))
        )

    def val_dataloader(self):
        return data.DataLoader(points(4 + 2 * self.current_epoch, self.steps), 2)


class Relabelling(Plain):
    """Its training labels are its own predictions, and its validation samples follow from a weight."""

    options = {"reload_dataloaders_every_n_epochs": 1}  # noqa: RUF012

    def train_dataloader(self):
        inputs = points(12).tensors[0]
        labels = self.head(self.backbone(inputs.to(self.dtype))).softmax(dim=1).detach()
        return data.DataLoader(data.TensorDataset(inputs, labels.roll(1, 1)), 4, shuffle=True)

    def val_dataloader(self):
        inputs, labels = points(8, 1).tensors
        return data.DataLoader(data.TensorDataset(inputs + self.head.bias.data.sum(), labels), 4)


class Labelling(Relabelling):
    options = {}  # noqa: RUF012  # so only at the start


class Taught(data.Dataset):
    def __init__(self):
        self.inputs, self.teacher = points(12).tensors[0], nn.Linear(6, 8)

    def __len__(self):
        return 12

    def __getitem__(self, index):
        return self.inputs[index], self.teacher(self.inputs[index])[:3].softmax(dim=0).detach()


class Teaching(Plain):
    """A hook renews a model that labels the samples while they load."""

    def train_dataloader(self):
        return data.DataLoader(Taught(), 4)

    def on_train_epoch_end(self):
        dataset = self.trainer.train_dataloader.dataset
        if self.current_epoch == 0:
            dataset.teacher.load_state_dict(self.backbone[0].state_dict())
        else:
            dataset.teacher = copy.deepcopy(self.backbone[0])


class Repeating(Plain):
    options = {"use_distributed_sampler": False, "precision": 64}  # noqa: RUF012

    def train_dataloader(self):
        from timm.data.distributed_sampler import RepeatAugSampler

        dataset = points(24)
        sampler = RepeatAugSampler(dataset, self.trainer.world_size, self.global_rank, selected_round=8)
        return data.DataLoader(dataset, 4, sampler=sampler)


class Wide(Plain):
    """Enough weights for several of DDP's buckets, behind reentrant checkpointing."""

    def __init__(self):
        super().__init__()
        self.block = nn.Sequential(nn.Linear(8, 600), nn.Linear(600, 600), nn.Linear(600, 8))

    def loss(self, x, y):
        return F.cross_entropy(self.head(checkpoint(self.block, self.backbone(x), use_reentrant=True)), y)


class Faulty(Plain):
    def __init__(self):
        super().__init__()
        self.backbone.append(faults.Warming())


HABITS = [
    Switching,
    Plain,
    Gan,
    Padded,
    Gathering,
    Measuring,
    Growing,
    Lazy,
    Swapping,
    Mining,
    Lengthening,
    Reloading,
    Relabelling,
    Labelling,
    Teaching,
]


class Events(toy.Events):
    def on_train_epoch_end(self, trainer, module):
        self._reach(trainer, "epoch")


class Recorder(pl.Callback):
    """Its list is an attribute, and so is resumed too."""

    def __init__(self):
        self.metrics = []

    def on_train_epoch_end(self, trainer, module):
        self.metrics.append({name: repr(value.tolist()) for name, value in trainer.callback_metrics.items()})

    on_validation_end = on_train_end = on_train_epoch_end


def fit(kind, folder=None, stop_at=None, callbacks=list, virtual_devices=None, size=12, **options):
    """All that two runs must agree on, or the exit code."""
    pl.seed_everything(0, verbose=False)
    model, recorder = kind(), Recorder()
    model.size = size
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(folder or scratch)
        options = {"max_epochs": 3, "default_root_dir": folder} | kind.options | options
        trainer = trainer_for(model, [*callbacks(), recorder, Events(stop_at)], **options)
        try:
            samestep.fit(trainer, model, folder=folder / "resume", virtual_devices=virtual_devices)
        except SystemExit as stop:
            return stop.code
    return {
        "weights": {name: value.tolist() for name, value in model.state_dict().items()},
        "frozen": [name for name, value in model.named_parameters() if not value.requires_grad],
        "layers": [type(each).__name__.removeprefix("Lazy") for each in model.modules() if each is not model],
        "rates": [[group["lr"] for group in each.param_groups] for each in trainer.optimizers],
        "step": trainer.global_step,
        "metrics": recorder.metrics,
        "best": [
            Path(each.best_model_path).name
            for each in trainer.checkpoint_callbacks
            if hasattr(each, "monitor")
        ],
    }


def verify(kind, options):
    pl.seed_everything(0, verbose=False)
    model = kind()
    model.size = options.pop("size", 12)
    samestep.verify(trainer := trainer_for(model), model, folder="unused", **options)
    return trainer.global_step


def backbone_finetuning():
    return [pl.callbacks.BackboneFinetuning(1, should_align=False)]


def fit_with(kind, folder, stop_at, options):
    return fit(kind, folder, stop_at, **options)


def on_every_rank(kind, options):
    return Ranks.world().all_gather(fit(kind, **options))


def stopped_again_and_again(kind, folder, moments, options):
    """The run that was never stopped, and the one that was."""
    for moment in moments:
        assert fit(kind, folder, moment, **options) == 143, moment
    return fit(kind, **options), fit(kind, folder, **options)
