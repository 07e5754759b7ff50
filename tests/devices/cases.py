"""What must hold on every kind of device. `make test` runs it on the CPU and a stand-in, `make test-gpu` on GPUs."""

import importlib
import os
import sys
import tempfile
from collections import Counter
from dataclasses import replace
from functools import partial
from pathlib import Path

import harness
import torch
from harness import ROOT, assert_identical, execute, job, train
from pytorch_lightning import Callback
from pytorch_lightning.plugins.precision import MixedPrecision
from strategy.test_same_bits import RUNS

from samestep.commands import main
from samestep.config.build import devices
from samestep.config.build import trainer as building

_SHORT = RUNS["stid"] + " dataset.sensors=5 dataset.days=2"
TASKS = (
    RUNS | {"stid": _SHORT} | {name: f"{_SHORT} model={name} model.units=4" for name in ("agcrn", "ddgcrn")}
)
# No convolution may get a map of 1 x 1: see docs/devices.md.
TASKS["timm"] += " +dataset.side=32"
TASKS["gpt"] += " model.layers=2"  # so that it has blocks
TASKS["gpt of 50 MB"] = TASKS["gpt"] + " model.layers=4 model.width=512"  # its gradients fill several buckets
TASKS["gan"] = f"hydra.searchpath=[{ROOT}/examples/conf] dataset=gan dataset.size=800 trainer.max_epochs=2"


def settings_on(device, name, *options):
    """Call it in a process of its own: it changes how Trainers are built there."""
    options = [*TASKS[name].split(), *options]
    sys.path.append(str(ROOT / "examples"))
    harness.execute = main.start  # this process has not trained yet, so it may fork ranks itself
    if device == "cuda":
        if torch.cuda.device_count() == 1:
            _share_the_gpu()
        return [*options, "trainer.accelerator=cuda"]
    if device == "pretend":
        importlib.import_module("devices.pretend")
        return [*options, "++optimizer.fused=null"]
    if "trainer.precision=16-mixed" in options:
        building.trainer_class = with_loss_scale(building.trainer_class)
    return options


def _share_the_gpu():
    """Several ranks then use the one GPU. NCCL takes each for a host of its own, and connects them over loopback."""
    take = devices.take

    def take_as_a_host(trainer, ranks):
        os.environ["NCCL_HOSTID"] = f"rank {ranks.rank}"
        take(trainer, ranks)

    os.environ |= {"NCCL_SOCKET_IFNAME": "lo", "NCCL_IB_DISABLE": "1"}
    devices.take, devices.count = take_as_a_host, lambda trainer: trainer.devices
    devices.require_alike = lambda *_: None


def with_loss_scale(trainer_class):
    return lambda package: partial(_with_loss_scale, trainer_class(package))


def _with_loss_scale(lightnings, plugins, **options):
    """On a CPU, Lightning would take bf16 in place of fp16."""
    scaled = MixedPrecision("16-mixed", "cpu", torch.amp.GradScaler("cpu"))
    return lightnings(**options | {"precision": None}, plugins=[*plugins, scaled])


def resumes_exactly(device, name, options="", at_first=""):
    """`at_first` holds only until the stop. It may ask for ranks, which a process that has trained may not fork."""
    settings = settings_on(device, name, *options.split())
    with tempfile.TemporaryDirectory() as folder:
        train(*settings, *at_first.split(), dir=Path(folder, "stopped"), stop_at="train after 3")
        assert_identical(
            train(*settings, dir=Path(folder, "stopped")), train(*settings, dir=Path(folder, "whole"))
        )


def cuda_graphs_change_nothing(device, options):
    """A graph's next replay overwrites the gradients that it has returned."""
    settings = settings_on(device, "toy", "model._target_=toy.gpus.Compiled", *options.split())
    assert_identical(train(*settings, "+model.mode=reduce-overhead"), train(*settings, "+model.mode=default"))


def overwritten_gradients_change_nothing():
    settings = settings_on("pretend", "toy", "model._target_=toy.gpus.Replaying", "virtual_devices=4")
    assert_identical(train(*settings, "+model.overwrites=true"), train(*settings, "+model.overwrites=false"))


def ddp_code_is_that_of_the_cpu(device):
    """Four turns on one device, which wait for each other on threads, in forward and in backward."""
    from toy import ddp, scripts

    for kind in (ddp.Clip, ddp.Dino, ddp.Swav, ddp.Synchronised, ddp.Closures, ddp.Truncated, ddp.Ring):
        ours, theirs = (
            scripts.fit(kind, 4, size=36, precision=64, accelerator=each)["weights"]
            for each in (device, "cpu")
        )
        torch.testing.assert_close(ours, theirs, rtol=0, atol=1e-10)


def waits_in_a_step(name, *options):
    """How often the host would wait for a GPU in the third step, by operation. A checkpoint and a first step may."""
    settings = settings_on("pretend", name, *options)
    waits, marks = importlib.import_module("devices.pretend").waits, []
    callback = type("Marks", (Callback,), {"on_train_batch_end": lambda *_: marks.append(len(waits))})()
    with tempfile.TemporaryDirectory() as folder:
        execute(replace(job(*settings, f"run.dir={folder}"), probes=[callback]))
    return dict(Counter(waits[marks[1] : marks[2]]))


def study(device, name):
    settings = [each for each in settings_on(device, name) if "max_epochs" not in each]
    settings += ["federation=fedavg", "federation.rounds=2", "federation.clients=2", "++optimizer.fused=null"]
    return train(*settings, "model.dropout=0").result["metrics"]


WAITING = {
    "a blocking copy": lambda values: torch.ones(3).to(values.device),
    "a list made a tensor": lambda values: torch.tensor([1.0, 2.0], device=values.device),
    "indices on the CPU": lambda values: values[torch.tensor([0, 1])],
    "writing through a mask": lambda values: values.index_put_((values > 0,), values.clone()),
    "uneven repeats": lambda values: values.repeat_interleave(values.long()),
    "unique rows": lambda values: values.unique(dim=0),
}


def waits_of_each_kind():
    pretend, found = importlib.import_module("devices.pretend"), {}
    for kind, work in (WAITING | {"none": lambda values: (values * 2).sum()}).items():
        values = torch.ones(4).to(pretend.DEVICE)
        pretend.waits.clear()
        work(values)
        found[kind] = bool(pretend.waits)
    return found
