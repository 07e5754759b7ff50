"""Reads each step's loss once the device has it ready, so that no step waits for it."""

import math
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor


@dataclass
class Trained:
    step: int
    epoch: int
    batch: int
    samples: dict[str, np.ndarray]
    rate: float
    terms: dict[str, float] = field(default_factory=dict)


class Losses:
    def __init__(self, listener: Callable[[Trained], None]) -> None:
        self.listener = listener
        self.latest: float | None = None
        self.diverged = ""  # names the first batch whose loss was not finite
        self._waiting: deque[tuple[Trained, dict[str, Tensor], Any]] = deque()

    def add(self, trained: Trained, terms: dict[str, Tensor]) -> None:
        copied = None
        if any(value.is_cuda for value in terms.values()):
            terms = {name: value.to("cpu", non_blocking=True) for name, value in terms.items()}
            copied = torch.cuda.Event()
            copied.record()
        self._waiting.append((trained, terms, copied))
        self.read(wait=False)

    def read(self, wait: bool) -> None:
        while self._waiting and not self.diverged:
            trained, terms, copied = self._waiting[0]
            if copied is not None and not copied.query():
                if not wait:
                    return
                copied.synchronize()
            self._waiting.popleft()
            trained.terms = {name: value.item() for name, value in terms.items()}
            self.latest = trained.terms.get("loss")
            if self.latest is None or math.isfinite(self.latest):
                self.listener(trained)
            else:
                samples = {name: indices.tolist() for name, indices in trained.samples.items()}
                self.diverged = (
                    f"The loss is {self.latest} at step {trained.step} (epoch {trained.epoch}, batch "
                    f"{trained.batch}), on the samples {samples}."
                )
