"""Copies each loss to the CPU in the background. Calling `.item()` at once would make every step wait."""

import math
from collections import deque
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from samestep.reporting.history import TrainedBatch


class Losses:
    def __init__(self, listener: Callable[[TrainedBatch], None]) -> None:
        self.listener = listener
        self.diverged = ""  # names the first batch whose loss was not finite
        self._waiting: deque[tuple[TrainedBatch, list[dict[str, Tensor]], Any]] = deque()

    def add(self, trained: TrainedBatch, terms: dict[str, Tensor], logged: dict[str, Tensor]) -> None:
        values, copied = [terms, logged], None
        if any(value.is_cuda for each in values for value in each.values()):
            values = [
                {name: value.to("cpu", non_blocking=True) for name, value in each.items()} for each in values
            ]
            copied = torch.cuda.Event()
            copied.record()
        self._waiting.append((trained, values, copied))
        self.read(wait=False)

    def read(self, wait: bool) -> None:
        """Pass the losses that have arrived on to the listener, up to the first that is not finite."""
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
            if loss is None or math.isfinite(loss):
                self.listener(trained)
            else:
                samples = {name: indices.tolist() for name, indices in trained.samples.items()}
                self.diverged = (
                    f"The loss is {loss} at step {trained.step} (epoch {trained.epoch}, batch "
                    f"{trained.batch}), on the samples {samples}."
                )
