"""Copies each loss to the CPU in the background. Calling `.item()` at once would make every step wait."""

import logging
import math
from collections import deque
from collections.abc import Callable
from typing import Any

import torch
from pytorch_lightning import Trainer
from torch import Tensor

from samestep.reporting.history import TrainedBatch

log = logging.getLogger(__name__)

MOST_OVERFLOWS = 10  # steps in a row. The loss scale is halved at each


class Losses:
    def __init__(self, listener: Callable[[TrainedBatch], None]) -> None:
        self.listener = listener
        self.diverged = ""  # names the first batch whose loss was not finite
        self.diverged_at = 0  # its step
        self.are_scaled = False  # then a step that overflows is skipped
        self._overflows: list[int] = []  # the latest steps in a row that did
        self._waiting: deque[tuple[TrainedBatch, list[dict[str, Tensor]], Any]] = deque()

    def add(self, trained: TrainedBatch, terms: dict[str, Tensor], logged: dict[str, Tensor]) -> None:
        values, copied = [terms, logged], None
        if gpus := {value.device.type for each in values for value in each.values()} - {"cpu", "mps"}:
            values = [
                {name: value.to("cpu", non_blocking=True) for name, value in each.items()} for each in values
            ]
            copied = torch.get_device_module(gpus.pop()).Event()
            copied.record()
        self._waiting.append((trained, values, copied))
        self.read(wait=False)

    def read(self, wait: bool) -> None:
        """Pass the losses that have arrived on to the listener, up to the first that has diverged."""
        while self._waiting and not self.diverged:
            trained, (terms, logged), copied = self._waiting[0]
            if copied is not None and not copied.query():
                if not wait:
                    return
                copied.synchronize()
            self._waiting.popleft()
            trained.terms = {name: value.item() for name, value in terms.items()}
            trained.logged = {name: value.item() for name, value in logged.items() if value.numel() == 1}
            loss = trained.terms.get("loss")
            if loss is None or math.isfinite(loss) or self._may_overflow(trained.step):
                self.listener(trained)
            else:
                streak = f" So it was in the {MOST_OVERFLOWS} steps before, under fp16." * self.are_scaled
                self.diverged_at = trained.step
                self.diverged = (
                    f"The loss is {loss} at step {trained.step} (epoch {trained.epoch}, batch "
                    f"{trained.batch}), on the samples {trained.named_samples()}.{streak}"
                )

    def _may_overflow(self, step: int) -> bool:
        if not self.are_scaled:
            return False
        if not self._overflows:
            log.warning(f"The loss of step {step} is not finite. Under fp16, such a step is skipped.")
        if self._overflows[-1:] != [step]:
            self._overflows = [*self._overflows, step] if self._overflows[-1:] == [step - 1] else [step]
        return len(self._overflows) <= MOST_OVERFLOWS


def has_loss_scale(trainer: Trainer) -> bool:
    return getattr(trainer.precision_plugin, "scaler", None) is not None
