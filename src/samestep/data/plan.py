"""A plan: one pass over a data set as global batches of indices. It knows nothing of devices."""

import os
import zlib
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from samestep.errors import UserError
from samestep.system.digests import digest


@dataclass(frozen=True)
class Plan:
    indices: np.ndarray
    bounds: np.ndarray  # batch i is indices[bounds[i] : bounds[i + 1]]
    keys: list[Any] | None = None  # if the data set's keys are no numbers, `indices` point into this list

    @classmethod
    def cut(cls, indices: np.ndarray, batch_size: int, batches: int) -> "Plan":
        return cls(indices, np.minimum(np.arange(batches + 1) * batch_size, len(indices)))

    @classmethod
    def of(cls, batches: Sequence[Sequence[int]]) -> "Plan":
        bounds = np.cumsum([0, *map(len, batches)])
        return cls(np.fromiter((index for batch in batches for index in batch), np.int64), bounds)

    def __len__(self) -> int:
        return len(self.bounds) - 1

    def __getitem__(self, batch: int) -> np.ndarray:
        return self.indices[self.bounds[batch] : self.bounds[batch + 1]]

    def keys_at(self, indices: np.ndarray) -> np.ndarray | None:
        return (
            np.fromiter((self.keys[index] for index in indices), object, len(indices)) if self.keys else None
        )

    @cached_property
    def checksum(self) -> int:
        """Ranks compare it with each other, and a resumed run with its checkpoint, to notice another order."""
        numbers = np.concatenate([self.bounds, self.indices]).astype(np.int64, copy=False)
        return zlib.crc32(numbers.data, digest(self.keys, other=lambda key: None) if self.keys else 0)


def require_room(items: int, bytes_each: int, what: str) -> None:
    """A plan is held in memory. Filling that up would take minutes, and end without a message."""
    most = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES") // bytes_each
    if items > most:
        raise UserError(
            f"{what} is too many for one epoch: this machine's memory holds a plan of {most:,} at most. Use more "
            "epochs of fewer samples."
        )


class Sampler(ABC):
    """Makes a plan for each turn. A turn is one pass over the data set, which is usually one epoch."""

    foreign: Any = None  # the torch sampler that it runs, if any. Then a checkpoint holds the epoch's plans
    about = ""  # describes that, for the message if a resume finds another

    @abstractmethod
    def __len__(self) -> int:
        """The number of batches in every plan."""

    @abstractmethod
    def plan(self, turn: int) -> Plan:
        """The batches of pass number `turn`. They must follow from the seed and `turn` alone."""

    def substitutes(self, index: int) -> np.ndarray | None:
        """The samples that may stand in for a bad one. None allows any."""
        return None
