"""What a data set's reader returns: `Data`, whose splits may have the hooks of `Split`."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from torch import Tensor
from torch.utils.data import Subset, default_collate

from samestep.system.devices.rows import Rows
from samestep.system.hooks import overrides


@dataclass
class Data:
    """A training, a validation and a test set, and what a model needs to know about them.

    Each is a data set or a stream; see `Split`. `val` and `test` may be dicts of them, each scored on its own.

    >>> def read(size):
    ...     points = torch.utils.data.TensorDataset(torch.randn(size, 3), torch.randn(size))
    ...     train, val = torch.utils.data.random_split(points, [0.8, 0.2])
    ...     return samestep.Data(train, val, facts={"num_features": 3})
    >>> len(read(size=100).val)
    20
    """

    is_machinery = True

    train: Any
    val: Any = None
    test: Any = None
    facts: dict[str, Any] = field(default_factory=dict)
    """Plain values that reach the model's constructor by name, and are kept in checkpoints."""
    fingerprint: str | None = None
    """A digest of the samples. Without one, a run looks at the data set's files, attributes and a few samples."""
    revision: str = ""
    """A digest of files that may be mended during a run. If it changes, a finished run is trained anew."""
    notes: dict[str, Any] = field(default_factory=dict)
    """Recorded in `result.json`."""


class Split:
    """The optional hooks of a data set. Any object with `__len__` and `__getitem__` works without them.

    Hooks are found by name, so inheriting from this class is optional too.

    >>> class Words(samestep.Split):
    ...     in_memory = True
    ...
    ...     def __len__(self):
    ...         return 2
    ...
    ...     def __getitem__(self, index):
    ...         return torch.ones(index + 1)
    ...
    ...     def collate(self, samples):
    ...         return torch.nn.utils.rnn.pad_sequence(samples, batch_first=True)
    >>> Words().collate([Words()[0], Words()[1]]).tolist()
    [[1.0, 0.0], [1.0, 1.0]]
    """

    labels: Any = None
    """A class or identity for each sample, for `sampler=identity` and `sampler=weighted`."""
    targets: Any = None
    """torchvision's name for `labels`."""
    weights: Any = None
    """A weight for each sample, for `sampler=weighted`."""
    in_memory: bool = False
    """True if loading is too cheap to be worth worker processes."""
    is_live: bool = False
    """True for an `IterableDataset` whose samples never come twice. A resume then goes on with the next ones."""
    allow_none: bool = False
    """True if a sample, or a field of one, may be None on purpose. Otherwise that is a bad sample."""

    def load_batch(self, indices: np.ndarray, rows: Rows) -> Any:
        """Load a batch at once, in place of `__getitem__` and `collate`. Draw randomness from `rows.uniform`."""
        raise NotImplementedError

    def collate(self, samples: list[Any]) -> Any:
        """Make a batch of samples. It may leave some out, and return None if none is left.

        By default, samples that are None are left out, and a field in which any sample has None stays a list.
        """
        samples = [sample for sample in samples if sample is not None]
        return _collated(samples) if samples else None

    def describe(self, index: int) -> str:
        """The sample's file, for the message if it fails to load."""
        return ""

    def prepare_data(self) -> None:
        """Runs once per node before training, to fill a cache for example."""

    def set_epoch(self, epoch: int) -> None:
        """Called on a training set before each batch is loaded, in the worker process that loads it."""


def _collated(values: list[Any]) -> Any:
    first = values[0]
    if any(value is None for value in values):
        return values
    if type(first) is dict:
        return {key: _collated([value[key] for value in values]) for key in first}
    if type(first) in (tuple, list) and len(set(map(len, values))) == 1:
        return [_collated(list(column)) for column in zip(*values, strict=True)]
    return default_collate(values)


def hook(dataset: Any, name: str) -> Any:
    """The data set's own version of one of `Split`'s hooks, or else the default."""
    return getattr(unwrapped(dataset)[0], name, getattr(Split(), name))


def collate_of(dataset: Any) -> Any:
    """Its own `collate`. Without one, torch's serves unless samples may hold None."""
    is_needed = overrides(unwrapped(dataset)[0], Split, "collate") or hook(dataset, "allow_none")
    return hook(dataset, "collate") if is_needed else default_collate


def unwrapped(dataset: Any, indices: Iterable[int] = ()) -> tuple[Any, list[int]]:
    """The data set inside any torch `Subset`s, which hide its hooks, and what `indices` are there."""
    within = list(indices)
    while type(dataset) is Subset:
        if isinstance(dataset.indices, Tensor | np.ndarray) and dataset.indices.ndim == 1 and within:
            dataset, within = dataset.dataset, list(map(int, dataset.indices[within].tolist()))
        else:
            dataset, within = dataset.dataset, [int(dataset.indices[index]) for index in within]
    return dataset, within
