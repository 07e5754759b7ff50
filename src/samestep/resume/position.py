"""A moment in training, at which a checkpoint stands. Its field names are part of the checkpoint format."""

from dataclasses import dataclass
from typing import Literal

Phase = Literal["epoch", "batch", "validation", "validated"]


@dataclass(frozen=True)
class Position:
    """Where training stands: `batch` batches of `epoch` are done."""

    epoch: int
    batch: int
    phase: Phase
    """What comes next: an epoch's start, a batch or a validation. "validated": that is done, and not repeated."""
    step: int
    """Optimiser steps so far."""
    batches_in_all: int
    """Batches so far, over all epochs."""
    logger_step: int
    """Lightning's own count, which it passes to loggers."""
