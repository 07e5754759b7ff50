"""Models as people write them for DDP. None of them knows of virtual devices."""

import copy

import numpy as np
import pytorch_lightning as pl
import torch
import torch.distributed as dist
import torch.distributed.nn.functional as with_gradients
import torch.nn.functional as F
from torch import nn
from torch.distributed import all_reduce
from torch.utils.data import DataLoader, DistributedSampler, Subset

from samestep.system.devices.ranks import Ranks
from samestep.system.devices.seeding import reseed
from toy.scripts import Normalised, Quiet, points, trainer_for


class Clip(Quiet):
    def __init__(self):
        super().__init__()
        self.text, self.scale = nn.Linear(6, 8), nn.Parameter(torch.tensor(1.0))

    def loss(self, x, y):
        images, texts = F.normalize(self.body(x)), F.normalize(self.text(x.flip(1)))
        all_images = self.all_gather(images, sync_grads=True).flatten(0, 1)
        all_texts = torch.cat(with_gradients.all_gather(texts))
        labels = torch.arange(len(x), device=x.device) + self.global_rank * len(x)
        logits = self.scale.exp() * images @ all_texts.T, self.scale.exp() * texts @ all_images.T
        return sum(F.cross_entropy(each, labels) for each in logits)

    def training_step(self, batch, batch_idx):
        self.log("loss", loss := self.loss(*batch), sync_dist=True)
        return loss

    def validation_step(self, batch, batch_idx):
        self.log("val", self.loss(*batch), sync_dist=True)


class Dino(Quiet):
    """A teacher that the step updates, beside a frozen module that is far larger, and a centre."""

    def __init__(self):
        super().__init__()
        self.teacher = copy.deepcopy(self.body).requires_grad_(False)
        self.frozen = nn.Sequential(nn.Linear(6, 4000), nn.Linear(4000, 6)).requires_grad_(False)
        self.register_buffer("centre", torch.zeros(1, 8))

    def loss(self, x, y):
        for teacher, student in zip(self.teacher.parameters(), self.body.parameters(), strict=True):
            teacher.data.mul_(0.9).add_(0.1 * student.data)
        self.frozen[0].weight.data.mul_(0.99)
        targets = self.teacher(self.frozen(x))
        loss = F.cross_entropy(self.body(x), (targets - self.centre).softmax(1))
        total = targets.sum(0, keepdim=True)
        all_reduce(total)
        self.centre = 0.9 * self.centre + 0.1 * total / (len(x) * dist.get_world_size())
        return loss


class Swav(Quiet):
    """Sinkhorn's all-reduces, and prototypes that the step normalises, and freezes at first."""

    def loss(self, x, y):
        with torch.no_grad():
            self.head.weight.copy_(F.normalize(self.head.weight))
        self.head.requires_grad_(self.current_epoch > 0)
        scores = self(x)
        codes = scores.detach().exp()
        for _ in range(3):
            dist.all_reduce(total := codes.sum(0))
            codes = F.normalize(codes / total, p=1)
        return F.cross_entropy(scores, codes)


def gathered(values):
    parts = [torch.empty_like(values) for _ in range(dist.get_world_size())]
    dist.all_gather(parts, values)
    return torch.cat(parts)


class Moco(Normalised):
    def __init__(self):
        super().__init__()
        self.keys = copy.deepcopy(self.body).requires_grad_(False)
        self.register_buffer("queue", torch.randn(24, 8))

    def enqueue(self, keys):
        return gathered(keys)

    def loss(self, x, y):
        with torch.no_grad():
            for key, query in zip(self.keys.parameters(), self.body.parameters(), strict=True):
                key.data = 0.9 * key.data + 0.1 * query.data
            everyones = gathered(x)
            dist.broadcast(order := torch.randperm(len(everyones)).to(x.device), src=0)
            own, back = (each.view(-1, len(x))[dist.get_rank()] for each in (order, order.argsort()))
            keys = gathered(self.keys(everyones[own]))[back]
        queries = self.body(x)
        logits = torch.cat([(queries * keys).sum(1, keepdim=True), queries @ self.queue.clone().T], dim=1)
        self.queue.copy_(torch.cat([self.enqueue(keys), self.queue])[:24])
        return F.cross_entropy(logits, torch.zeros_like(y))


class ForgetfulMoco(Moco):
    def enqueue(self, keys):
        return keys


class Synchronised(Normalised):
    options = {"sync_batchnorm": True}  # noqa: RUF012


class WithSyncLayer(Quiet):
    def __init__(self):
        super().__init__()
        self.body.insert(1, nn.SyncBatchNorm(8))


class Gan(Quiet):
    """With a gradient penalty, a graph that outlives a step, clipping, and a schedule that the step moves."""

    def __init__(self):
        super().__init__()
        self.automatic_optimization = False
        self.generator = nn.Sequential(nn.Linear(2, 6), nn.BatchNorm1d(6))

    def training_step(self, batch, batch_idx):
        (real, _), (of_generator, of_critic) = batch, self.optimizers()
        fake = self.generator(torch.randn(len(real), 2).to(real)).to(real)
        mixed = fake.detach().lerp(real, torch.rand(len(real), 1).to(real)).requires_grad_()
        (slope,) = torch.autograd.grad(self(mixed).sum(), mixed, create_graph=True)
        of_critic.zero_grad()
        self.manual_backward(
            self(fake.detach()).mean() - self(real).mean() + (slope.norm(dim=1) - 1).square().mean()
        )
        self.clip_gradients(of_critic, 0.5, "norm")
        of_critic.step()
        for each in self.head.parameters():
            each.data.clamp_(-0.3, 0.3)
        with of_generator.toggle_model():
            of_generator.zero_grad()
            self.manual_backward(loss := -self(fake).mean())
            of_generator.step()
        self.lr_schedulers().step()
        self.log("loss", loss)
        return loss

    def configure_optimizers(self):
        critic = [*self.body.parameters(), *self.head.parameters()]
        optimizers = [torch.optim.SGD(each, 0.1, 0.5) for each in (self.generator.parameters(), critic)]
        return optimizers, [torch.optim.lr_scheduler.ExponentialLR(optimizers[0], 0.9)]


class Closures(Quiet):
    """An optimiser that calls a closure, hooks around backward, and a rate that the step lowers by hand."""

    def __init__(self):
        super().__init__()
        self.automatic_optimization, self.backwards = False, 0

    def training_step(self, batch, batch_idx):
        def closure():
            optimizer.zero_grad()
            self.manual_backward(loss := self.loss(*batch) * (1 + self.backwards / 10))
            return loss

        optimizer = self.optimizers()
        optimizer.step(closure=closure)
        optimizer.param_groups[0]["lr"] *= 0.9
        return self.loss(*batch)

    def on_after_backward(self):
        self.backwards += 1
        self.head.bias.grad.mul_(2)


class ScaledRate(Quiet):
    def configure_optimizers(self):
        trainer = self.trainer
        assert trainer.num_devices * trainer.num_nodes == trainer.world_size == dist.get_world_size()
        return torch.optim.SGD(self.parameters(), 0.02 * trainer.world_size)


class Truncated(Quiet):
    """Each device carries its rows' state on, and starts anew when its data says so, and in each epoch."""

    def __init__(self):
        super().__init__()
        self.cell, self.total = nn.LSTMCell(8, 8), torch.zeros(())

    def on_train_epoch_start(self):
        self.hidden = None

    def loss(self, x, y):
        hidden = self.cell(self.body(x), self.hidden)
        self.hidden = None if y[0] == 0 else tuple(each.detach() for each in hidden)
        self.total += x.mean().item()
        return F.cross_entropy(self.head(hidden[0]) * self.total.item(), y)

    def validation_step(self, batch, batch_idx):
        pass


class Ring(Quiet):
    """Every other collective."""

    def loss(self, x, y):
        rank, size, own = dist.get_rank(), dist.get_world_size(), x.mean(0)
        sends = dist.P2POp(dist.isend, own, (rank + 1) % size)
        for work in dist.batch_isend_irecv(
            [sends, dist.P2POp(dist.irecv, left := own * 0, (rank - 1) % size)]
        ):
            work.wait()
        dist.all_gather_object(names := [None] * size, "x" * rank)
        dist.all_to_all_single(swapped := own[:4] * 0, own[:4].clone())
        dist.reduce_scatter_single(part := own[:1] * 0, own[:4].clone())
        dist.all_gather_single(stacked := own.new_empty(size * 6), own)
        dist.reduce(largest := own.clone(), 1, dist.ReduceOp.MAX)
        dist.gather(own, parts := [own * 0 for _ in range(size)] if rank == 2 else None, 2)
        dist.scatter(back := own * 0, parts and parts[::-1], 2)
        dist.all_reduce(later := own.clone(), async_op=True).wait()
        dist.barrier()
        strategy = self.trainer.strategy
        shift = (
            left + back + later + largest * (rank == 1) + strategy.reduce(own.clone()) + len(names[rank - 1])
        )
        shift += (
            swapped.std() + part + stacked[rank] + strategy.broadcast(rank, 3) + self.trainer.is_global_zero
        )
        return super().loss(x + shift.sin() + strategy.reduce_boolean_decision(rank == 1, all=False), y)

    def validation_step(self, batch, batch_idx):
        pass


class Lazy(Quiet):
    options = {"num_sanity_val_steps": 0}  # noqa: RUF012

    def __init__(self):
        super().__init__()
        self.body = nn.Sequential(nn.Dropout(0.1), nn.LazyLinear(8), nn.LazyBatchNorm1d())


class Average:
    def __init__(self, layer):
        self.steps, self.weights = 0, [each.detach().clone() for each in layer.parameters()]

    def update(self, layer):
        self.steps += 1
        for average, each in zip(self.weights, layer.parameters(), strict=True):
            average.lerp_(each.detach().to(average), 1 / self.steps)


class Averaging(Quiet):
    def __init__(self):
        super().__init__()
        self.average = Average(self.head)

    def loss(self, x, y):
        self.average.update(self.head)
        return super().loss(x, y) + (self.head.weight - self.average.weights[0]).abs().sum() / 10


class PlainBackward(Quiet):
    """Under stock DDP its ranks would part."""

    def __init__(self):
        super().__init__()
        self.automatic_optimization = False

    def training_step(self, batch, batch_idx):
        (loss := self.loss(*batch)).backward()
        if batch_idx % 2:
            for optimizer in self.optimizers(use_pl_optimizer=False):
                optimizer.step()
                optimizer.zero_grad()
            self.loss(*batch).backward()
        return loss

    def configure_optimizers(self):
        return [torch.optim.SGD(each.parameters(), 0.1) for each in (self.body, self.head)]


class Caching(Quiet):
    """A table that grows in an evaluation, by each device's rows, beside a constant buffer."""

    def __init__(self):
        super().__init__()
        self.register_buffer("table", torch.zeros(1), persistent=False)
        self.register_buffer("scale", torch.arange(1.0, 7))

    def forward(self, x):
        return super().forward(x / self.scale)

    def validation_step(self, batch, batch_idx):
        self.table = batch[0].new_zeros(2 + int(batch[0].abs().sum()))


class Sometimes(Quiet):
    """A collective in the backward pass, of some steps only."""

    def loss(self, x, y):
        features = self.body(x)
        if self.global_step % 3 == 2:
            features = with_gradients.all_reduce(features.mean(0)) + features
        return F.cross_entropy(self.head(features), y)


class Distilling(Quiet):
    """Forward hooks store features, which the step reads after a collective."""

    def __init__(self):
        super().__init__()
        self.by_name, self.in_order = {"extra": 0}, []
        self.body.register_forward_hook(lambda _, __, output: self.by_name.update(body=output))
        self.head.register_forward_hook(lambda _, __, output: self.in_order.append(output))

    def loss(self, x, y):
        self.in_order.clear()
        self.by_name["extra"] = self.by_name["extra"] + self.head.weight.square().sum() * x.std()
        everyones = gathered(self(x).detach())
        own = everyones[self.local_rank * len(x) :][: len(x)]
        extra, self.by_name["extra"] = self.by_name["extra"], 0
        return F.cross_entropy(self.in_order[0] + own, y) + extra / 10 + self.by_name["body"].square().mean()

    def validation_step(self, batch, batch_idx):
        pass


class Bookkeeping(Quiet):
    """State in an array, a list, the hyperparameters and a new parameter, and a buffer that rank zero's hook sets."""

    def __init__(self, temperature=1.0):
        super().__init__()
        self.save_hyperparameters()
        self.counts, self.memory = np.ones(3), [torch.zeros(8)]
        self.views = [self.counts[:]]
        self.codes = nn.Parameter(torch.ones(6), requires_grad=False)
        self.register_buffer("shift", torch.zeros(()))

    def on_train_batch_end(self, *_):
        self.memory = [each.detach() for each in self.memory]
        if self.trainer.is_global_zero:
            self.shift += 0.1

    def loss(self, x, y):
        self.counts += np.bincount(y.cpu(), minlength=3)
        self.hparams.temperature *= 0.9
        self.codes = nn.Parameter(0.9 * self.codes, requires_grad=False)
        features = self.body(x * self.codes + self.shift) + self.memory[0].to(x)
        self.memory = [features.mean(0)]
        logits = self.head(features) / self.hparams.temperature
        return F.cross_entropy(logits, y, torch.tensor(1 / self.views[0]).to(x))


class Sharpness(torch.optim.Optimizer):
    def __init__(self, parameters):
        super().__init__(parameters, {})
        self.inner = torch.optim.SGD(self.param_groups, 0.1, 0.9)

    def climb(self):
        for each in self.param_groups[0]["params"]:
            self.state[each]["old"] = each.data.clone()
            each.data.add_(0.05 * each.grad)
        self.zero_grad()

    def descend(self):
        for each in self.param_groups[0]["params"]:
            each.data = self.state[each]["old"]
        self.inner.step()
        self.zero_grad()


class Sam(Quiet):
    def __init__(self):
        super().__init__()
        self.automatic_optimization, self.calls = False, np.ones(2)

    def training_step(self, batch, batch_idx):
        self.calls[0] += 1
        self.manual_backward(self.loss(*batch))
        self.optimizers().climb()
        self.manual_backward(loss := self.loss(*batch) * self.calls[1] / self.calls[0])
        self.optimizers().descend()
        self.calls[1] += 1
        return loss

    def configure_optimizers(self):
        return Sharpness(self.parameters())


class ByRank(DistributedSampler):
    pass


class OwnSampler(Quiet):
    def train_dataloader(self):
        self.trainer.strategy.barrier()
        return DataLoader(rows := points(35), 3, sampler=ByRank(rows))


class OwnPart(Quiet):
    options = {"use_distributed_sampler": False}  # noqa: RUF012

    def train_dataloader(self):
        return DataLoader(Subset(points(36), range(self.global_rank, 36, self.trainer.world_size)), 3)


class EveryRow(Quiet):
    options = {"use_distributed_sampler": False}  # noqa: RUF012

    def train_dataloader(self):
        return DataLoader(points(9), 3)

    def loss(self, x, y):
        return super().loss(x + torch.randn_like(x), y)


AS_UNDER_DDP = [Clip, Dino, Swav, Moco, Gan, Closures, ScaledRate, Truncated, Ring, Averaging, Sometimes]
AS_UNDER_DDP += [Distilling, Bookkeeping, Sam]
WITH_OWN_LOADERS = [OwnSampler, OwnPart, EveryRow]


def fit_stock(kind, size=36):
    """Lightning's own DDP, with the rows and the random numbers that samestep gives each device."""

    class Seeded(kind):
        def training_step(self, batch, batch_idx):
            reseed(0, "train", "step", self.current_epoch, batch_idx, "forward", self.global_rank)
            return super().training_step(batch, batch_idx)

    pl.seed_everything(0, verbose=False)
    model, ranks = Seeded(), Ranks.world()
    rows = torch.arange(size).view(-1, ranks.world_size, 3)[:, ranks.rank]
    loader = None if kind in WITH_OWN_LOADERS else DataLoader(points(size), batch_sampler=rows.tolist())
    options = {"strategy": "ddp_find_unused_parameters_true", "use_distributed_sampler": False}
    trainer_for(model, precision=64, limit_val_batches=0, **options).fit(model, loader)
    return {name: value.tolist() for name, value in model.state_dict().items()}


def fit_each_stock(kinds):
    return {kind: fit_stock(kind) for kind in kinds}
