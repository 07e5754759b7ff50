"""What `debug=verify` records of a run: small sketches of each step's batch, loss, gradients and weights."""

import json
import os
import signal
from pathlib import Path
from typing import Any

import torch
from lightning_utilities.core.apply_func import apply_to_collection
from pytorch_lightning import Callback, LightningModule, Trainer

from samestep.turns.callback import OnVirtualDevices


def sketch(values: torch.Tensor) -> list[float]:
    """The norm and one projection. Any change of the values moves them, and rounding hardly does."""
    flat = values.detach().cpu().double().flatten().nan_to_num()
    return [flat.norm().item(), (flat * torch.arange(len(flat), dtype=torch.float64).cos()).sum().item()]


class Probe(Callback):
    """Appends a JSON line per step to its rank's file, and sends itself SIGTERM after step `stop_after`."""

    def __init__(self, files: list[Path], stop_after: int | None = None) -> None:
        self.files, self.stop_after = files, stop_after
        self.line: dict[str, Any] = {"rows": {}, "loss": {}}

    def on_train_batch_start(
        self, trainer: Trainer, pl_module: LightningModule, batch: Any, batch_idx: int
    ) -> None:
        loader: Any = trainer.train_dataloader
        parts = loader.combination.take_apart(loader.step.entry, batch)
        for name, rows in loader.step.rows.items():
            tensors: list[torch.Tensor] = []
            apply_to_collection(parts[name], torch.Tensor, tensors.append, allow_frozen=True)
            by_row = [each for each in tensors if each.shape[:1] == (len(rows),)]
            for row in range(0 if rows.placeholder else len(rows)):
                # The plain sum, since padding to a device's longest sample must not count as a difference.
                sums = [each[row].cpu().double().nansum().item() for each in by_row]
                self.line["rows"][f"row {rows.start + row} of batch {batch_idx} of {name!r}"] = sums

    def on_before_optimizer_step(self, trainer: Trainer, pl_module: LightningModule, optimizer: Any) -> None:
        named = pl_module.named_parameters()
        self.line["gradient"] = {name: sketch(value.grad) for name, value in named if value.grad is not None}

    def on_train_batch_end(
        self, trainer: Trainer, pl_module: LightningModule, outputs: Any, batch: Any, batch_idx: int
    ) -> None:
        self.line["loss"][f"batch {batch_idx}"] = [outputs.get("terms", outputs)["loss"].item()]
        if "gradient" not in self.line:  # still accumulating
            return
        self.line["weights"] = {name: sketch(value) for name, value in pl_module.state_dict().items()}
        (turns,) = (each for each in trainer.callbacks if isinstance(each, OnVirtualDevices))  # type: ignore[attr-defined]
        self.line |= {"step": trainer.global_step - 1, "causes": [*turns.observer.record.dependence.values()]}
        with self.files[trainer.global_rank].open("a") as file:
            file.write(json.dumps(self.line) + "\n")
        self.line = {"rows": {}, "loss": {}}
        if trainer.global_step - 1 == self.stop_after:
            os.kill(os.getpid(), signal.SIGTERM)
