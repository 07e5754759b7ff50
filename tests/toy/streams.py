"""Files for streams, iterable data sets as strangers write them, and a model that notes what it sees."""

import bz2
import gzip
import io
import json
import lzma
import math
import os
import random
import tarfile
from itertools import islice

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import torch
import torch.distributed as dist
from pytorch_lightning import Callback
from torch import nn
from torch.utils.data import IterableDataset, get_worker_info

import samestep
from samestep.data.feeds import Feed
from toy import note

SUFFIXES = ("txt", "jsonl", "jsonl.gz", "jsonl.zst", "parquet", "tar", "tar.gz", "json", "json.bz2", "tar.xz")


def write(path, texts, rows_per_group=5):
    """A record for each text, in the format that the file's name says."""
    name = path.name
    if name.endswith(".parquet"):
        return pq.write_table(pa.table({"text": pa.array(texts, pa.string())}), path, rows_per_group)
    if ".tar" in name:
        with tarfile.open(fileobj=(buffer := io.BytesIO()), mode="w") as archive:
            for number, text in enumerate(texts):
                for extension, content in (("text", text.encode()), ("cls", b"1")):
                    member = tarfile.TarInfo(f"folder/{number:06}.{extension}")
                    member.size = len(content)
                    archive.addfile(member, io.BytesIO(content))
        data = buffer.getvalue()
    elif "json" in name.split("."):
        data = json.dumps([{"text": text} for text in texts], indent=1, ensure_ascii=False).encode()
    else:
        data = "".join(
            f"{json.dumps({'text': text}) if 'jsonl' in name else text}\n" for text in texts
        ).encode()
    if name.endswith((".gz", ".zst")):
        data = gzip.compress(data) if name.endswith(".gz") else pa.compress(data, "zstd", asbytes=True)
    if name.endswith((".bz2", ".xz")):
        data = bz2.compress(data) if name.endswith(".bz2") else lzma.compress(data, preset=0)
    path.write_bytes(data)


def text_of(record):
    return record["text"] if isinstance(record["text"], str) else record["text"].decode()


class Whole(IterableDataset):
    """It knows nothing of workers. Like all below, it yields each number once, with noise after the point."""

    def __init__(self, size, first=0):
        self.numbers = list(range(first, first + size))

    def mine(self):
        return self.numbers

    def __iter__(self):
        for number in self.mine():
            yield torch.tensor([number + random.random() / 4 + np.random.rand() / 4 + torch.rand(()) / 4])


class Shuffling(Whole):
    def mine(self):
        random.shuffle(self.numbers)
        return self.numbers


class Splitting(Whole):
    def mine(self):
        worker = get_worker_info()
        return self.numbers[worker.id :: worker.num_workers] if worker else self.numbers


class Sized(Splitting):
    def __len__(self):
        return len(self.numbers)


class Uneven(Sized):
    """The first worker has one sample, the second none, and the last all the rest."""

    def mine(self):
        worker = get_worker_info()
        if worker.num_workers == 1:
            return self.numbers
        return self.numbers[1:] if worker.id == worker.num_workers - 1 else self.numbers[: worker.id == 0]


class OnlyLogging(Whole):
    def mine(self):
        self.name = f"worker {get_worker_info().id} of {get_worker_info().num_workers}"
        return self.numbers


class ByRankAndWorker(Whole):
    def mine(self):
        rank, ranks = (dist.get_rank(), dist.get_world_size()) if dist.is_initialized() else (0, 1)
        worker = get_worker_info()
        return self.numbers[rank * worker.num_workers + worker.id :: ranks * worker.num_workers]


class KeepingItsRank(Whole):
    def __init__(self, size, first=0):
        super().__init__(size, first)
        self.rank, self.world_size = int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))

    def mine(self):
        return self.numbers[self.rank :: self.world_size]


class CutByRank(Whole):
    def __init__(self, size, first=0):
        super().__init__(size, first)
        self.numbers = self.numbers[int(os.environ.get("RANK", 0)) :: 2]


class Stateful(Splitting):
    done = 0

    def mine(self):
        for number in super().mine()[self.done :]:
            note("reads", number)
            self.done += 1
            yield number

    def state_dict(self):
        return {"done": self.done}

    def load_state_dict(self, state):
        self.done = state["done"]


class ForgettingItsBuffer(Stateful):
    """As Hugging Face's shuffle does."""

    def mine(self):
        numbers = super().mine()
        buffer = list(islice(numbers, 3))
        for number in numbers:
            buffer.append(number)
            yield buffer.pop(random.randrange(4))
        yield from buffer


class ObjectInItsState(Stateful):
    def state_dict(self):
        return super().state_dict() | {"object": math.sin}


class Unseeded(Whole):
    def __iter__(self):
        for _ in self.numbers:
            yield torch.tensor([np.random.default_rng().random()], dtype=torch.float32)


class Live(Unseeded):
    is_live = True


class Endless(IterableDataset):
    def __init__(self, size, first=0):
        pass

    def __iter__(self):
        while True:
            yield torch.rand(1)


class Failing(Splitting):
    def mine(self):
        for number in super().mine():
            if number == int(os.environ.get("TOY_FAIL_AT", -1)):
                raise OSError("the connection broke")
            yield number


class Interrupted(Callback):
    """As when a worker dies, rank zero gets an exception while it is not waiting for a batch."""

    def on_train_batch_end(self, trainer, *_):
        def position(_):
            raise RuntimeError("DataLoader worker (pid 1) is killed by signal: Killed.")

        if trainer.is_global_zero and os.environ.get("TOY_INTERRUPT") == str(trainer.global_step):
            Feed.position = position


def indexed(size, first=0):
    return torch.arange(first, first + size)[:, None].float()


def _number(record):
    return torch.tensor([int(text_of(record)) + random.random() / 2])


def read(kind="Splitting", size=23, val=11, first=0, path=None):
    if path:
        stream = samestep.Stream(path)
        return samestep.Data(stream.shuffle().map(_number), stream.map(_number) if val else None)
    make = globals()[kind]
    return samestep.Data(make(size, first), (Splitting if kind == "Endless" else make)(val) if val else None)


class Noting(samestep.Task):
    """It has BatchNorm, so padding or another order of the devices would show in its buffers."""

    def __init__(self):
        super().__init__()
        self.net = nn.Sequential(nn.Linear(1, 4), nn.Unflatten(1, (2, 2)), nn.BatchNorm1d(2), nn.Dropout(0.2))

    def loss(self, batch):
        if not samestep.system.devices.rows.current().padding:
            note(
                "trained",
                f"{self.current_epoch} {self.global_step} " + " ".join(map(str, batch[:, 0].int().tolist())),
            )
        return (self.net(batch / 20).sum(dim=(1, 2)) - batch[:, 0] / 20).square().mean()

    def evaluate(self, batch):
        return {"loss": self.net(batch / 20).sum(dim=(1, 2)).square(), "number": batch[:, 0].int()}

    def score(self, outputs, dataset):
        numbers = outputs["number"].tolist()
        return {"loss": outputs["loss"].double().mean(), "count": len(numbers), "distinct": len(set(numbers))}
