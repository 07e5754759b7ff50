"""`samestep.fit` on loaders of streams, against stock Lightning and against a fit that was never stopped."""

import math

import pytest
import pytorch_lightning as pl
import torch
import toy
from torch.utils.data import DataLoader, IterableDataset, get_worker_info
from toy import streams

import samestep


class Model(pl.LightningModule):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.net, self.seen, self.validated = torch.nn.Linear(1, 1), [], []

    def training_step(self, batch, batch_idx):
        batch = batch["x"] if isinstance(batch, dict) else batch
        self.seen.append((batch.flatten().int().tolist(), self.trainer.is_last_batch))
        return self.net(batch.reshape(-1, 1).int() / 20).square().mean()

    def validation_step(self, batch, batch_idx):
        self.validated.append((self.global_step, batch.flatten().int().tolist()))

    def configure_optimizers(self):
        self.estimate = self.trainer.estimated_stepping_batches
        optimizer = torch.optim.SGD(self.parameters(), 0.1)
        return [optimizer], [torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)]


def trainer(*callbacks, **options):
    quiet = dict.fromkeys(("logger", "enable_checkpointing", "enable_model_summary"), False)
    return pl.Trainer(accelerator="cpu", callbacks=list(callbacks), **{"max_epochs": 2} | quiet | options)


@pytest.mark.parametrize("kind", [streams.Whole, streams.Sized])
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"accumulate_grad_batches": 3},
        {"val_check_interval": 2, "max_steps": 6},
        {"limit_train_batches": 2},
    ],
)
def test_on_one_device_it_does_what_lightning_does(kind, options, tmp_path):
    loaders, ours, stock = (DataLoader(kind(14), 4), DataLoader(kind(5), 4)), Model(), Model()
    samestep.fit(trainer(**options), ours, *loaders, folder=tmp_path)
    trainer(**options).fit(stock, *loaders)
    assert (ours.seen, ours.validated, ours.estimate) == (stock.seen, stock.validated, stock.estimate)
    torch.testing.assert_close(ours.state_dict(), stock.state_dict(), rtol=0, atol=0)


class Range(IterableDataset):
    """The second recipe in torch's documentation: a `worker_init_fn` narrows it."""

    def __init__(self, size):
        self.start, self.end = 0, size

    def __iter__(self):
        return iter(torch.arange(self.start, self.end).float())


def narrow(worker_id):
    info = get_worker_info()
    each = math.ceil(info.dataset.end / info.num_workers)
    info.dataset.start, info.dataset.end = worker_id * each, min(info.dataset.end, (worker_id + 1) * each)


def hugging_face(shards, shuffles=True):
    datasets = pytest.importorskip("datasets")
    stream = datasets.Dataset.from_dict({"x": range(30)}).to_iterable_dataset(num_shards=shards)
    return DataLoader((stream.shuffle(seed=0, buffer_size=5) if shuffles else stream).with_format("torch"), 2)


LOADERS = {
    "worker_init_fn": lambda: DataLoader(Range(30), 2, worker_init_fn=narrow, num_workers=2),
    "batches of its own": lambda: DataLoader(streams.Uneven(30), batch_size=None),
    "Hugging Face": lambda: hugging_face(shards=5, shuffles=False),
    "Hugging Face, shuffled": lambda: hugging_face(shards=30),
    "Hugging Face with one shard": lambda: hugging_face(shards=1),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", LOADERS)
def test_a_script_sees_each_sample_once_and_resumes_exactly(name, tmp_path):
    def fit(folder, stop_at=None):
        model = Model()
        samestep.fit(trainer(toy.Events(stop_at)), model, LOADERS[name](), folder=folder, virtual_devices=3)
        return model

    whole = fit(tmp_path / "whole")
    assert sorted(number for numbers, _ in whole.seen for number in numbers) == sorted([*range(30)] * 2)
    for moment in ("train after 2", "train after 8"):
        with pytest.raises(SystemExit):
            fit(tmp_path / "stopped", moment)
    torch.testing.assert_close(fit(tmp_path / "stopped").state_dict(), whole.state_dict(), rtol=0, atol=0)


def test_a_data_set_that_holds_an_iterator_cannot_have_several_lanes(tmp_path):
    dataset = streams.Whole(0)
    dataset.numbers = (number for number in range(9))
    with pytest.raises(samestep.UserError, match=r"Whole\.numbers is a generator"):
        samestep.fit(trainer(), Model(), DataLoader(dataset), folder=tmp_path, virtual_devices=2)


def test_a_subclass_of_stream_keeps_its_own_iter(tmp_path):
    class Small(samestep.Stream):
        def __iter__(self):
            return (number for record in super().__iter__() if (number := int(record["text"])) < 5)

    streams.write(tmp_path / "numbers.txt", range(20))
    loader = DataLoader(Small(tmp_path / "numbers.txt"), 2)
    samestep.fit(trainer(max_epochs=1), model := Model(), loader, folder=tmp_path / "run", virtual_devices=2)
    assert sorted(number for numbers, _ in model.seen for number in numbers) == list(range(5))
