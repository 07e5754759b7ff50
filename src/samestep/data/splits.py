"""What a data set's reader returns."""

from dataclasses import dataclass, field
from typing import Any


@dataclass
class Data:
    """Three map-style data sets, and what a model needs to know about them.

    A split has `__len__`, and either `__getitem__` or the faster `load_batch(indices, rows)`, which takes its
    randomness from `rows.uniform`. It may also have:

    - `labels` (or `targets`) and `weights`, one per sample, for the samplers;
    - `collate(samples)`, in place of torch's default;
    - `describe(index)`, which names a sample's file in messages;
    - `prepare_data()`, which runs once per node before training;
    - `set_epoch(epoch)`, which reaches the workers' copies of a training set, as a hook cannot;
    - `in_memory = True`, if loading is too cheap to be worth a worker.

    `val` and `test` may be dicts of data sets, each scored on its own.
    """

    train: Any
    val: Any = None
    test: Any = None
    facts: dict[str, Any] = field(default_factory=dict)
    """Plain values that reach the model's constructor by name, and are kept in checkpoints."""
    fingerprint: str | None = None
    """A digest of the samples. With one, the data may move without making another run of it."""
    revision: str = ""
    """A digest of what may be mended during a run. A change is treated like a change of code."""
    notes: dict[str, Any] = field(default_factory=dict)
    """Recorded in `result.json`."""
