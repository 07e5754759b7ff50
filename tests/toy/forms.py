"""The documented forms of a DataLoader, and what a fit makes of each."""

import tempfile

import pytorch_lightning as pl
import torch
from torch.utils import data

import samestep
from samestep.system.devices.ranks import Ranks
from toy.scripts import trainer_for


class Keyed(data.Dataset):
    """A sample is its own index, whatever the form of the key."""

    def __init__(self, size, structure):
        self.size, self.structure = size, structure

    def __len__(self):
        return self.size

    def __getitem__(self, key):
        if isinstance(key, str | tuple):
            key = int(key[1:]) if isinstance(key, str) else key[0]
        index = torch.arange(self.size)[key]
        return {"tensor": index, "tuple": (index, "text", 0.5), "dict": {"index": index, "more": [index, 1]}}[
            self.structure
        ]


class InBatches(Keyed):
    def __getitems__(self, keys):
        return [self[key] for key in reversed(keys)]


class Marked(data.Dataset):
    inherited = 0

    def __len__(self):
        return 2

    def __getitem__(self, index):
        assert data.get_worker_info().dataset is self
        return torch.tensor([self.mark, self.inherited])


def mark(worker):
    data.get_worker_info().dataset.mark = 5


class Reversed(data.Sampler):
    def __init__(self, keys):
        self.keys = keys

    def __iter__(self):
        return reversed(self.keys)

    def __len__(self):
        return len(self.keys)


class Strided(data.DistributedSampler):
    def __iter__(self):
        return reversed(list(super().__iter__()))


def loader_for(form):
    size, batch_size, drop_last, ranks = form["size"], form["batch_size"], form["drop_last"], Ranks.world()
    dataset = (InBatches if form["in_batches"] else Keyed)(size, form["structure"])
    mine = {"num_replicas": ranks.world_size, "rank": ranks.rank}

    def repeated():
        from timm.data.distributed_sampler import RepeatAugSampler

        return RepeatAugSampler(dataset, **mine, selected_round=2)

    samplers = {
        "sequential": lambda: data.SequentialSampler(dataset),
        "random": lambda: data.RandomSampler(dataset),
        "subset": lambda: data.SubsetRandomSampler(range(1, size)),
        "weighted": lambda: data.WeightedRandomSampler(torch.ones(size), size, replacement=False),
        "list": lambda: list(range(-size, 0)),
        "text keys": lambda: Reversed([f"k{index}" for index in range(size)]),
        "pairs": lambda: Reversed([(index, 224) for index in range(size)]),
        "distributed": lambda: data.DistributedSampler(dataset, **mine),
        "distributed, dropping": lambda: data.DistributedSampler(dataset, **mine, drop_last=True),
        "distributed subclass": lambda: Strided(dataset, **mine),
        "timm": repeated,
    }
    sampler, collate = samplers[form["sampler"]](), {"collate_fn": list} if form["collates"] else {}
    if form["batching"] == "batch_size":
        return data.DataLoader(dataset, batch_size, sampler=sampler, drop_last=drop_last, **collate)
    if form["batching"] == "none":
        return data.DataLoader(dataset, None, sampler=sampler)
    batches = data.BatchSampler(sampler, batch_size, drop_last)
    if form["batching"] == "batch_sampler":
        return data.DataLoader(dataset, batch_sampler=batches, **collate)
    return data.DataLoader(dataset, None, sampler=batches)


def outline(batch):
    """Its nesting and types, without its length."""
    if isinstance(batch, dict):
        return {key: outline(value) for key, value in batch.items()}
    if isinstance(batch, list | tuple):
        return type(batch).__name__, list(dict.fromkeys(repr(outline(each)) for each in batch))
    return (batch.dtype, batch.ndim) if torch.is_tensor(batch) else type(batch).__name__


def indices_in(batch):
    if torch.is_tensor(batch):
        return batch.flatten().tolist()
    if isinstance(batch, dict):
        return indices_in(batch["index"])
    is_one_sample = len(batch) == 3 and isinstance(batch[1], str | tuple) and not isinstance(batch[0], tuple)
    return indices_in(batch[0]) if is_one_sample else [index for each in batch for index in indices_in(each)]


class Noting(pl.LightningModule):
    options = {}  # noqa: RUF012

    def __init__(self):
        super().__init__()
        self.weight, self.epochs, self.outlines = torch.nn.Parameter(torch.zeros(())), [], set()

    def on_train_epoch_start(self):
        self.epochs.append([])

    def training_step(self, batch, batch_idx):
        self.epochs[-1].append(indices_in(batch))
        self.outlines.add(repr(outline(batch)))
        return self.weight * 1

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1)


def fit(form, ours):
    """The steps, the batches' structure, and each rank's batches by epoch."""
    pl.seed_everything(0, verbose=False)
    model, is_sharded = Noting(), "distributed" in form["sampler"] or form["sampler"] == "timm"
    if not (ours or is_sharded) and form["batching"] == "batch_sampler" and Ranks.world().world_size > 1:
        form = form | {
            "batching": "batch_size"
        }  # the same batches. Lightning would drop a plain batch sampler
    trainer = trainer_for(model, use_distributed_sampler=not is_sharded)
    with tempfile.TemporaryDirectory() as folder:
        samestep.fit(trainer, model, loader_for(form), folder=folder) if ours else trainer.fit(
            model, loader_for(form)
        )
    return trainer.global_step, model.outlines, Ranks.world().all_gather(model.epochs)


def fit_both(forms):
    return [(fit(form, ours=True), fit(form, ours=False)) for form in forms]
