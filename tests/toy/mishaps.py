"""A task with a bad day. The environment says what happens, so that the config stays the same.

TOY_MISHAP="loss 7 freeze; sample 3 block" has a place, a step or sample, and what happens there. Each happens once
unless it ends in "always", and on the last rank unless it ends in "first". With "later", it happens in a turn that
has a thread of its own.
"""

import multiprocessing
import os
import pdb
import signal
import sys
import threading
import time
from pathlib import Path

import clock
import torch
import torch.nn.functional as F
from torch import nn

import samestep
import toy
from samestep.commands.launch import fork
from samestep.resume import archives
from samestep.system.devices.ranks import Ranks

TASK = ("dataset=toy", "dataset._target_=toy.mishaps.read", "model._target_=toy.mishaps.Net")


def reach(place, number):
    rank, last = Ranks.world().rank, Ranks.world().world_size - 1
    for entry in filter(None, os.environ.get("TOY_MISHAP", "").split(";")):
        where, when, what, *options = entry.split()
        marker = Path(os.environ["SAMESTEP_OUTPUTS"]).with_name(entry.strip())
        is_here = place == "sample" or rank == (0 if "first" in options else last)
        is_here &= "later" not in options or threading.current_thread() is not threading.main_thread()
        if (where, when) == (place, str(number)) and is_here and ("always" in options or not marker.exists()):
            marker.touch()
            for part in what.split("+"):
                HAPPENINGS[part]()


def _raise():
    raise toy.PlannedCrash("as planned")


def _block():
    time.sleep(3600)


class _SlowTyping:
    def readline(self):
        clock.sleep(8)
        return "continue\n"


def _debug():
    debugger = pdb.Pdb(stdin=_SlowTyping(), nosigint=True, readrc=False)
    debugger.use_rawinput = False
    debugger.set_trace()


def _slow_the_disk():
    write = archives._InPieces.write

    def slowly(file, data):
        clock.sleep(8 / 100)  # a checkpoint has more than a hundred writes
        return write(file, data)

    archives._InPieces.write = slowly


def _kill_the_workers():
    for worker in multiprocessing.active_children():
        worker.kill()
    time.sleep(0.5)  # in which torch would raise


def _kill_them_in_the_next_save():
    write = archives._InPieces.write

    def fatally(file, data):
        archives._InPieces.write = write
        _kill_the_workers()
        return write(file, data)

    archives._InPieces.write = fatally


HAPPENINGS = {
    "kill-workers": _kill_the_workers,
    "kill-workers-in-a-save": _kill_them_in_the_next_save,
    "raise": _raise,
    "block": _block,
    "dawdle": lambda: clock.sleep(8),
    "debug": _debug,
    "slow": _slow_the_disk,
    "freeze": lambda: os.kill(os.getpid(), signal.SIGSTOP),
    "die": lambda: os.kill(os.getpid(), signal.SIGKILL),
    "signal": lambda: os.kill(os.getpid(), signal.SIGTERM),
}


class Points(toy.Points):
    def prepare_data(self):
        reach("prepare", 0)

    def __getitem__(self, index):
        if self.split == "train":
            reach("sample", index)
        return super().__getitem__(index)


def read(**settings):
    data = toy.read(**settings)
    data.train.__class__ = Points
    return data


class Net(toy.Net):
    """Its forward pass changes buffers, before anything can go wrong."""

    def __init__(self, num_classes, width):
        super().__init__(num_classes, width)
        self.register_buffer("level", torch.ones(()))

    def loss(self, batch):
        self.level.mul_(0.9)
        logits = self.head(self.body(batch["image"] * self.level.clone()))
        self._remember(logits)
        reach("loss", self.global_step)
        if logits.requires_grad:
            logits.register_hook(lambda _: reach("backward", self.global_step))
        return F.cross_entropy(logits, batch["label"])

    def _remember(self, logits):
        pass

    def evaluate(self, batch):
        reach("evaluate", self.global_step)
        return super().evaluate(batch)

    def on_train_batch_end(self, *_):
        reach("batch-end", self.global_step)

    def on_train_epoch_end(self):
        reach("epoch-end", self.global_step)


class Teaching(Net):
    """Only some of its steps write to a weight, and through `.data`, which leaves no mark."""

    def __init__(self, num_classes, width):
        super().__init__(num_classes, width)
        self.teacher = nn.Parameter(torch.ones(num_classes), requires_grad=False)

    def _remember(self, logits):
        if self.global_step % 4 == 0:
            self.teacher.data.mul_(0.9)
        logits.add_(self.teacher)


class Exiting(Net):
    def on_train_batch_end(self, *_):
        if self.global_rank == self.trainer.world_size - 1:
            sys.exit("as planned")


class Waiting(Net):
    def loss(self, batch):
        samestep.mean(batch["image"])
        return super().loss(batch)


def spawn_ranks():
    fork.START_METHOD = "spawn"
