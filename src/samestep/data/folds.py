"""Folds for cross-validation."""

from typing import Any

import numpy as np
from torch.utils.data import Subset

from samestep.errors import UserError
from samestep.system.devices.seeding import generator


def fold(
    dataset: Any, fold: int, folds: int = 5, *, labels: Any = None, groups: Any = None, seed: int = 0
) -> tuple[Subset[Any], Subset[Any]]:
    """Cut a data set into `folds` parts. Returns the samples outside part number `fold`, and those within it.

    With `labels`, one for each sample, every part has about the same share of each label. With `groups`, such as a
    patient's id for each sample, a group lies in one part only. The two can be combined.

    The parts follow from `seed` and not from the run's, so that runs with other seeds can be compared fold by fold.
    To augment only the training part, give its `indices` to a `Subset` of another data set.

    >>> train, val = samestep.fold("abcdef", 0, folds=3, groups=[1, 1, 2, 2, 3, 3])
    >>> "".join(train), "".join(val)
    ('abcd', 'ef')
    """
    require_a_fold(fold, folds)
    size = len(dataset)
    classes = np.zeros(size, int) if labels is None else _numbered("labels", labels, size)
    units = np.arange(size) if groups is None else _numbered("groups", groups, size)
    if (count := len(np.unique(units))) < folds:
        what = "samples" if groups is None else "groups"
        raise UserError(f"There are {count} {what}, which is too few for {folds} folds. Lower dataset.folds.")
    order = generator(seed, "folds").permutation(count)
    if groups is None:  # deal them out like cards, class after class
        parts = np.empty(size, int)
        parts[order[np.argsort(classes[order], kind="stable")]] = np.arange(size) % folds
    else:
        parts = _parts_of_groups(units, classes, order, folds)[units]
    return Subset(dataset, np.flatnonzero(parts != fold).tolist()), Subset(
        dataset, np.flatnonzero(parts == fold).tolist()
    )


def require_a_fold(fold: Any, folds: Any) -> None:
    if not isinstance(folds, int | np.integer) or folds < 2:
        raise UserError(f"folds={folds} must be a whole number from 2.")
    if isinstance(fold, bool) or not isinstance(fold, int | np.integer) or not 0 <= fold < folds:
        raise UserError(
            f"fold={fold} must be a whole number from 0 to {folds - 1}, as there are {folds} folds."
        )


def _numbered(name: str, values: Any, size: int) -> np.ndarray:
    """Equal values get equal numbers, from 0."""
    values = np.asarray(values)
    if values.shape != (size,):
        raise UserError(
            f"{name} has the shape {list(values.shape)}. Give one value for each of the {size} samples."
        )
    is_missing = (values != values) | (values == None)  # noqa: E711
    if is_missing.any():
        raise UserError(
            f"{name} has no value for sample {is_missing.argmax()}. Give it one, or leave the sample out."
        )
    if name == "labels" and values.dtype.kind == "f" and (values % 1).any():
        raise UserError(
            "labels must be classes, and these are fractions. Put them in bins, as np.digitize does."
        )
    return np.unique(values.astype(str) if values.dtype.hasobject else values, return_inverse=True)[1]


def _parts_of_groups(groups: np.ndarray, classes: np.ndarray, order: np.ndarray, folds: int) -> np.ndarray:
    """The largest group first, each goes to the part that has least of its classes, and then to the smallest."""
    sizes, totals = np.bincount(groups), np.bincount(classes)
    members = np.split(classes[np.argsort(groups, kind="stable")], np.cumsum(sizes)[:-1])
    shares = np.zeros((folds, len(totals)))  # of each class, in each part
    parts, filled = np.empty(len(sizes), int), np.zeros(folds, int)
    for group in order[np.argsort(-sizes[order], kind="stable")]:
        own, counts = np.unique(members[group], return_counts=True)
        added = counts / totals[own]
        # Without a matrix product, whose rounding would depend on the machine.
        part = parts[group] = np.lexsort((filled, (shares[:, own] * added).sum(axis=1)))[0]
        shares[part, own] += added
        filled[part] += sizes[group]
    return parts
