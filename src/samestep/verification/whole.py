"""What the number of virtual devices changes: a run's first step, against that of one device on the whole batch."""

import json
import signal
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch
from pytorch_lightning import Callback, LightningModule, Trainer
from torch import Tensor
from torch.optim import Optimizer

from samestep.errors import Stopped
from samestep.strategy.internals import NORM
from samestep.system import dtensors
from samestep.system.devices.virtual import VirtualDevices
from samestep.system.hooks import Wrapped
from samestep.verification.watch import COMPARES, COUNTS, RANDOM, STATISTICS, Watch

_MENDS = {
    STATISTICS: "They cover one device's rows. For BatchNorm, set sync_batchnorm; else use samestep.mean.",
    COMPARES: "In-batch negatives come from that device alone. Compare with samestep.gather(features).",
    COUNTS: "A mean over tokens then weighs them unequally. Use samestep.mean(losses, mask=valid).",
}


class FirstStep(Callback):
    """Writes what the first optimiser step gives without dropout, and stops. With `is_whole`, on one device."""

    only_observes = True

    def __init__(self, file: Path, is_whole: bool) -> None:
        self.file, self.is_whole = file, is_whole
        self._found: dict[str, Any] = {"causes": {}, "gradients": {}}

    def on_train_start(self, trainer: Any, pl_module: LightningModule) -> None:
        loader = trainer.loaders.train
        if loader.combination.is_streamed or any(source.by_device for source in loader.combination.sources):
            raise Stopped(
                signal.SIGTERM
            )  # each device has data of its own, so there is no whole batch to cut
        loader.devices = VirtualDevices() if self.is_whole else loader.devices
        for layer in pl_module.modules():
            is_dropout = "Dropout" in type(layer).__name__
            for name, value in vars(layer).items():
                if isinstance(value, float) and ("drop" in name or (is_dropout and name == "p")):
                    vars(layer)[name] = 0.0
        vars(pl_module)["training_step"] = Wrapped(
            pl_module, "training_step", partial(self._watched, pl_module)
        )

    def _watched(self, model: Any, step: Callable[..., object], *args: object) -> object:
        with Watch(model, {len(rows) for rows in model.trainer.loaders.train.step.rows.values()}) as watch:
            output = step(*args)
        self._found["causes"] = watch.findings | self._found["causes"]
        return output

    def on_before_optimizer_step(
        self, trainer: Trainer, pl_module: LightningModule, optimizer: Optimizer
    ) -> None:
        for name, each in pl_module.named_parameters():
            if each.grad is not None:
                self._found["gradients"].setdefault(name, _summary(each.grad))

    def on_train_batch_end(self, trainer: Trainer, pl_module: LightningModule, *_: object) -> None:
        if not self._found["gradients"] and not trainer.is_last_batch:
            return
        self._found["buffers"] = {
            f"{prefix}.{name}": _summary(each)
            for prefix, layer in pl_module.named_modules(prefix="model")
            for name, each in layer.named_buffers(recurse=False)
            if not isinstance(layer, NORM)
        }
        self._found["tolerance"] = 0.05 if "16" in str(trainer.precision) else 1e-3
        self.file.parent.mkdir(parents=True, exist_ok=True)
        self.file.write_text(json.dumps(self._found))
        raise Stopped(signal.SIGTERM)


def _summary(value: Tensor) -> list[float]:
    """Numbers that rounding hardly moves."""
    flat = dtensors.whole(value).detach().cpu().to_dense().flatten()
    flat = (flat.abs() if flat.is_complex() else flat).double().nan_to_num(0, 0, 0)
    return [flat.norm().item(), (flat * torch.arange(len(flat)).double().cos()).sum().item()]


def _differ(ours: list[float], theirs: list[float], allowed: float) -> bool:
    return any(abs(one - other) > allowed for one, other in zip(ours, theirs, strict=True))


def differences(in_turns: dict[str, Any], whole: dict[str, Any]) -> list[str]:
    """Of what two `FirstStep`s have written: a line on each, with its mend."""
    tolerance, causes = whole["tolerance"], in_turns["causes"]
    lines = [
        f"The buffer {name} differs. Only the first device's change is kept. Compute it from samestep.gather(...)."
        for name, theirs in whole["buffers"].items()
        if _differ(in_turns["buffers"].get(name, [0, 0]), theirs, tolerance * theirs[0])
    ]
    named = [f"{causes[kind]}. {mend}" for kind, mend in _MENDS.items() if kind in causes]
    if RANDOM in causes:  # which makes all values differ
        lines = [line.replace(" differs.", " differs, if not only by that noise.") for line in lines]
        return [f"{causes[RANDOM]}, of which each device has its own. That needs no mend.", *lines, *named]
    allowed = tolerance * max((norm for norm, _ in whole["gradients"].values()), default=0)
    for name, theirs in whole["gradients"].items():
        if _differ(in_turns["gradients"].get(name, [0, 0]), theirs, allowed):
            unnamed = (
                f"The gradient of {name} differs. A row's result depends on its device, or on the other rows there, "
                "as by padding or a mixup in collate."
            )
            return [*lines, *(named or [unnamed])]
    return lines
