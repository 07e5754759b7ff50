"""Loading a rank's rows of one batch, and dealing with the samples that fail."""

from bisect import bisect_right
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, fields, is_dataclass
from functools import partial
from typing import Any

import numpy as np
import torch
from torch.utils.data import ConcatDataset, TensorDataset, default_collate

from samestep.data.source import Source
from samestep.data.splits import Split, hook, unwrapped
from samestep.system import failures
from samestep.system.devices.rows import Rows
from samestep.system.devices.seeding import generator, reseed
from samestep.system.hooks import overrides

SUBSTITUTES_TRIED = 50


@dataclass(frozen=True)
class BadSample:
    source: str
    index: int | str
    file: str
    problem: str
    substitute: int | None = None

    def __str__(self) -> str:
        file = f" ({self.file})" if self.file else ""
        return f"sample {self.index} of {self.source!r}{file}: {self.problem}"


class BadRecord(BadSample):
    """Of a stream. Its `index` names its file and line. If it is skipped, its `substitute` is -1."""

    def __str__(self) -> str:
        return f"{self.index}: {self.problem}"


@dataclass
class Loaded:
    data: Any  # None if a bad sample had no substitute, or if `collate` has left all samples out
    indices: np.ndarray
    bad: list[BadSample] = field(default_factory=list)


class _HoldsNone(Exception):
    pass


def fetch(source: Source, indices: np.ndarray, rows: Rows, replace: bool) -> Loaded:
    """Load the rows. A failure comes back as a value, so that all ranks can stop at the same step.

    `indices` is an array of objects if the data set's keys are no numbers.
    """
    try:
        return _load_batch(source, indices, rows)
    except Exception as error:
        _raise_if_the_machines(error)
        # Try each sample alone. If none fails, the fault was temporary or is in `collate`, and then
        # the last line loads the batch or raises.
        problems = [
            _problem(source, indices[row : row + 1], rows.part(row, row + 1)) for row in range(len(indices))
        ]
    indices, bad = indices.copy(), []
    for row, problem in enumerate(problems):
        if problem and indices.dtype == object:
            bad.append(BadSample(source.name, repr(indices[row]), "", problem))
        elif problem:
            index = int(indices[row])
            substitute = _substitute(source, index, rows.part(row, row + 1)) if replace else None
            bad.append(BadSample(source.name, index, _file(source.dataset, index), problem, substitute))
            indices[row] = index if substitute is None else substitute
    whole = all(sample.substitute is not None for sample in bad)
    return Loaded(_load_batch(source, indices, rows).data if whole else None, indices, bad)


def _load_batch(source: Source, indices: np.ndarray, rows: Rows) -> Loaded:
    return Loaded(source.generators.loading(partial(_seeded_batch, source, indices, rows)), indices)


def _seeded_batch(source: Source, indices: np.ndarray, rows: Rows) -> Any:
    def seed(owner: object) -> None:
        reseed(*rows.key, rows.start)
        source.generators.seed(owner, (*rows.key, rows.start))

    dataset, within = source.dataset, indices.tolist()
    if indices.dtype != object:
        dataset, within = unwrapped(dataset, within)
    collates_itself = source.collate is not default_collate
    allows_none = collates_itself if source.plain else getattr(dataset, "allow_none", False)
    if overrides(dataset, Split, "load_batch"):
        seed(dataset)
        batch = dataset.load_batch(np.array(within), rows.part(0, len(rows)))
        return batch if allows_none else _without_none(batch)
    if not collates_itself and indices.dtype != object and _holds_only_tensors(dataset):
        chosen = torch.from_numpy(np.array(within))
        chosen = chosen.where(
            chosen >= 0, chosen + len(dataset.tensors[0])
        )  # a `Subset` may count from the end
        return [each.index_select(0, chosen.to(each.device)).contiguous() for each in dataset.tensors]
    if source.in_batches and getattr(dataset, "__getitems__", None):
        seed(dataset)
        samples, allows_none = dataset.__getitems__(within), True
    else:
        samples = _samples(source, dataset, within, rows)
    if collates_itself:
        source.generators.seed(source.collate, (*rows.key, "collate", rows.start))
        return source.collate(samples if allows_none else list(map(_without_none, samples)))
    if allows_none:
        return default_collate(samples)
    try:
        return _without_none(default_collate(samples))  # which lets None pass only among strings
    except Exception:
        for sample in samples:
            _without_none(sample)
        raise


def _holds_only_tensors(dataset: Any) -> bool:
    """Whether indexing them gives what stacking their rows does. That keeps a layout such as channels last."""
    return (
        type(dataset).__getitem__ is TensorDataset.__getitem__
        and not hasattr(dataset, "__getitems__")
        and all(
            type(each) is torch.Tensor
            and each.layout == torch.strided
            and not (each.is_nested or each.requires_grad)
            and (each.ndim < 4 or each.is_contiguous())
            for each in dataset.tensors
        )
    )


def _samples(source: Source, dataset: Any, indices: list[Any], rows: Rows) -> list[Any]:
    own, is_joined = source.generators, type(dataset) is ConcatDataset
    has_own = is_joined or own.are_in(dataset)

    def load(row: int) -> Any:
        index = indices[row - rows.start]
        if has_own:
            own.seed(_holder(dataset, index), (*rows.key, row))
        return dataset[index]

    return source.draws.seeded(load, rows.key, range(rows.start, rows.start + len(indices)))


def _holder(dataset: Any, index: Any) -> object:
    """The part of a `ConcatDataset` that has this sample. There may be thousands, each with its generators."""
    if type(dataset) is not ConcatDataset or not isinstance(index, int) or not 0 <= index < len(dataset):
        return dataset
    number = bisect_right(dataset.cumulative_sizes, index)
    start = dataset.cumulative_sizes[number - 1] if number else 0
    part, (within,) = unwrapped(dataset.datasets[number], [index - start])
    return _holder(part, within)


def _without_none(value: Any, name: str = "sample") -> Any:
    parts: Iterable[tuple[Any, Any]] = ()
    if value is None:
        raise _HoldsNone(f"{name} is None")
    if isinstance(value, Mapping):
        parts = value.items()
    elif isinstance(value, list | tuple):
        parts = zip(getattr(value, "_fields", range(len(value))), value, strict=True)
    elif is_dataclass(value):
        parts = ((part.name, getattr(value, part.name)) for part in fields(value))
    elif isinstance(value, np.ndarray) and value.dtype == object:
        parts = enumerate(value.flat)
    for key, part in parts:
        if not isinstance(part, int | float | str | torch.Tensor):
            _without_none(part, f"{name}[{key!r}]")
    return value


def _problem(source: Source, index: np.ndarray, row: Rows) -> str | None:
    try:
        _load_batch(source, index, row)
    except _HoldsNone as error:
        way_out = "set allow_none = True on the data set, which then cannot be a plain list"
        if source.plain:
            way_out = "pass a collate_fn that handles it"
        return f"{error}. If that is on purpose, {way_out}."
    except Exception as error:
        _raise_if_the_machines(error)
        return f"{type(error).__name__}: {error}"
    return None


def _raise_if_the_machines(error: Exception) -> None:
    """A want of memory says nothing of a sample, and must not get it replaced."""
    if isinstance(error, MemoryError | RuntimeError) and failures.explanation(error):
        raise error


def _substitute(source: Source, index: int, row: Rows) -> int | None:
    allowed = source.sampler.substitutes(index)
    count = len(source.dataset) if allowed is None else len(allowed)
    drawn = generator(*row.key, "substitute", row.start).choice(count, min(count, SUBSTITUTES_TRIED), False)
    candidates = drawn if allowed is None else allowed[drawn]
    return next((int(other) for other in candidates if not _problem(source, np.array([other]), row)), None)


def _file(dataset: Any, index: int) -> str:
    dataset, (index,) = unwrapped(dataset, [index])
    is_image_folder = hasattr(dataset, "loader") and hasattr(dataset, "samples")  # torchvision's
    return str(hook(dataset, "describe")(index) or (dataset.samples[index][0] if is_image_folder else ""))
