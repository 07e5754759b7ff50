import json
import math

import pytest
import pytorch_lightning as pl
import torch
from harness import Python
from torch.utils.data import DataLoader, DistributedSampler, IterableDataset

from samestep import ConcatLoader


def nested(mode="min_size", **from_lightning):
    loaders = {"a": {"a1": DataLoader(range(8)), "a2": DataLoader(range(6))}, "b": DataLoader(range(9))}
    return ConcatLoader(loaders, mode, **from_lightning)


def test_each_key_in_turn():
    loader = ConcatLoader(
        {"a": DataLoader(range(10), batch_size=4), "b": DataLoader(range(20), batch_size=5)}
    )
    assert len(loader) == 7 and loader.mode == "min_size"
    expected = [(list(range(n, min(n + 4, 10))), "a") for n in (0, 4, 8)]
    expected += [(list(range(n, n + 5)), "b") for n in (0, 5, 10, 15)]
    assert [(batch.tolist(), label) for batch, label in loader] == expected


def test_nested_loaders_are_zipped():
    pair = [DataLoader(range(10), batch_size=4), DataLoader(range(20), batch_size=6)]
    loader = ConcatLoader({"a": pair, "b": DataLoader(range(20), batch_size=5)})
    zipped = [batch for batch, label in loader if label == "a"]
    assert len(loader) == 7 and all(type(batch) is list for batch in zipped)
    torch.testing.assert_close(zipped, [list(batches) for batches in zip(*pair, strict=False)])
    assert len(nested()) == 15 and len(nested("max_size_cycle")) == 17


def test_each_pass_is_shuffled_anew():
    loader = ConcatLoader({"a": DataLoader(range(20), batch_size=20, shuffle=True)})
    (first, _), (second, _) = *loader, *loader
    assert first.tolist() != second.tolist() and sorted(first.tolist()) == list(range(20))


@pytest.mark.parametrize(
    "options",
    [
        {"batch_sampler": [[3, 1], [0], [2, 4, 5]]},
        {"batch_size": None},
        {"batch_size": 4, "drop_last": True, "collate_fn": sum},
        {"batch_size": 2, "sampler": [5, 3, 1]},
    ],
)
def test_a_loaders_own_options_hold(options):
    plain = DataLoader(torch.arange(6), **options)
    torch.testing.assert_close([batch for batch, _ in ConcatLoader({"a": plain})], list(plain))


def test_a_batch_samplers_batches_go_whole_to_the_devices():
    plain = {"a": DataLoader(range(6), batch_sampler=[[3, 1], [0], [2, 4, 5]])}
    ranks = [ConcatLoader(plain, sampler=DistributedSampler([0], 2, rank)) for rank in (0, 1)]
    assert [[batch.tolist() for batch, _ in rank] for rank in ranks] == [
        [[3, 1], [2, 4, 5]],
        [[0], [2, 4, 5]],
    ]


def test_workers_see_a_changed_data_set_unless_they_are_persistent():
    values = [0]
    loader = ConcatLoader({"a": DataLoader(values, num_workers=1)})
    assert [batch.item() for batch, _ in loader] == [0]
    values[0] = 1
    assert [batch.item() for batch, _ in loader] == [1]


def test_a_stream_is_taken_up_to_its_end():
    class Stream(IterableDataset):
        def __iter__(self):
            yield from range(3)

    loader = ConcatLoader({"a": DataLoader(Stream(), 2), "b": DataLoader([7])})
    assert [(batch.tolist(), key) for batch, key in loader] == [([0, 1], "a"), ([2], "a"), ([7], "b")]


class Counter(pl.LightningModule):
    def __init__(self):
        super().__init__()
        self.weight, self.seen = torch.nn.Parameter(torch.zeros(())), []

    def training_step(self, batch, batch_idx):
        self.seen += batch[0].tolist() if batch[1] == "b" else []
        return self.weight * 1

    def on_train_end(self):
        seen = [None] * self.trainer.world_size
        if self.trainer.world_size > 1:
            torch.distributed.all_gather_object(seen, self.seen)
        if self.global_rank == 0:
            print(json.dumps([self.trainer.num_training_batches, self.global_step, seen]), flush=True)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1)


class CounterWithHook(Counter):
    def train_dataloader(self):
        return nested()


CASES = [(1, True, False), (3, True, False), (3, True, True), (3, False, False), (10, True, False)]


@pytest.mark.slow
def test_under_ddp_with_real_processes():
    (script := Python(__file__)).wait()
    results = [json.loads(line) for line in script.output.splitlines() if line.startswith("[")]
    assert len(results) == len(CASES), script.output
    for (devices, replaced, _), (batches, steps, seen) in zip(CASES, results, strict=True):
        assert batches == steps == (math.ceil(9 / devices) + math.ceil(6 / devices) if replaced else 15)
        if devices == 3:
            assert seen == [list(range(rank, 9, 3)) if replaced else list(range(9)) for rank in range(3)]


if __name__ == "__main__":
    quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False, "max_epochs": 1}
    for devices, replaced, by_hook in CASES:
        trainer = pl.Trainer(
            accelerator="cpu", devices=devices, strategy="ddp_fork", use_distributed_sampler=replaced, **quiet
        )
        trainer.fit(CounterWithHook()) if by_hook else trainer.fit(Counter(), nested())
