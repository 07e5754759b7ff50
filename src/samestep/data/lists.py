"""A Python list in `Data.train` is either a data set of samples or a list of sources. This tells which."""

import logging
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch.utils.data import Dataset

from samestep.data.source import leaves
from samestep.system.digests import is_machinery

log = logging.getLogger(__name__)

MOST_SOURCES = 32  # in one list, unless they are torch Datasets


class Samples(Dataset[Any]):
    """A list of samples, in a form that is not taken for nested sources."""

    def __init__(self, samples: Any) -> None:
        self.samples = samples

    def __len__(self) -> int:
        return len(self.samples)

    def __getitem__(self, index: int) -> Any:
        return self.samples[index]


def with_lists_as_sets(tree: Any) -> Any:
    """The same nested sources, with `Samples` for each list that holds samples."""
    if isinstance(tree, Mapping):
        return {key: with_lists_as_sets(branch) for key, branch in tree.items()}
    if not isinstance(tree, list | tuple):
        return tree
    if _holds_samples(tree):
        return Samples(tree)
    return type(tree)(map(with_lists_as_sets, tree))


def _holds_samples(entries: Any) -> bool:
    parts = [leaf for _, leaf in leaves(entries[:1])]
    if not parts or any(isinstance(part, Dataset) or is_machinery(part.__class__) for part in parts):
        return False
    if len(entries) > MOST_SOURCES or not all(map(_could_be_a_set, parts)):
        return True
    if all(isinstance(part, torch.Tensor | np.ndarray) for part in parts):
        log.warning(
            f"The training set is a list of {len(entries)} entries that hold only tensors, and each tensor counts as "
            "a source. If they are samples, return torch.utils.data.Subset(samples, range(len(samples)))."
        )
    return False


def _could_be_a_set(value: Any) -> bool:
    is_indexed = hasattr(value, "__len__") and hasattr(value, "__getitem__")
    return is_indexed and not isinstance(value, str | bytes) and getattr(value, "ndim", 1) > 0
