"""Windows over a series, their split in time order, and what a model learns about the training rows."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from datetime import date

import numpy as np
import torch
from torch import Tensor

from samestep.data.folds import require_a_fold
from samestep.data.splits import Data, Split
from samestep.errors import UserError
from samestep.system import earlier_defaults
from samestep.system.devices.rows import Rows
from samestep.tasks.traffic.series import Series, calendar, row_blocks, slots_per_day, spell

Batch = dict[str, Tensor]


@dataclass(frozen=True)
class Protocol:
    """How a series is cut and scored."""

    split: Sequence[float] = (0.7, 0.1, 0.2)
    input_steps: int = 12
    output_steps: int = 12
    mask_zeros: bool = True
    overlap: bool = True  # whether neighbouring splits may share target rows, as they do in the benchmarks
    only: Sequence[str | int] | None = None  # these sensors, in this order
    fold: int | None = None  # see `sizes`
    folds: int = 5
    holidays: Sequence[str] | None = None  # dates that count as Sundays

    def __post_init__(self) -> None:
        split = self.split
        shares = isinstance(split, list | tuple) and all(isinstance(share, int | float) for share in split)
        if not (shares and len(split) == 3 and min(split) >= 0 < split[0] and abs(sum(split) - 1) < 1e-6):
            raise UserError(
                f"dataset.split={split} must be the shares of training, validation and test, which add up "
                "to 1: 'dataset.split=[0.7,0.1,0.2]'."
            )
        for key in ("input_steps", "output_steps"):
            if type(steps := getattr(self, key)) is not int or steps < 1:
                raise UserError(f"dataset.{key}={steps} must be a whole number of rows, 1 or more.")
        for key in ("mask_zeros", "overlap"):
            if not isinstance(switch := getattr(self, key), bool):
                raise UserError(f"dataset.{key}={switch} must be true or false.")
        self.parsed_holidays()
        if self.fold is not None:
            require_a_fold(self.fold, self.folds)
            if not split[2]:
                raise UserError(
                    f"Folds divide the test period, and dataset.split={split} has none. Give it a share."
                )

    def parsed_holidays(self) -> list[date]:
        try:
            return [date.fromisoformat(str(each)) for each in self.holidays or ()]
        except (TypeError, ValueError):
            raise UserError(
                f"dataset.holidays={self.holidays} must list dates: 'dataset.holidays=[2024-12-25,2025-01-01]'."
            ) from None

    @property
    def length(self) -> int:
        return self.input_steps + self.output_steps

    def sizes(self, windows: int) -> tuple[int, int, int]:
        """Of the three splits, which follow each other from the first window on.

        Folds have a rolling origin. Each tests on its own stretch of the test period, validates on the windows just
        before that, and trains on all earlier ones.
        """
        train = round(self.split[0] * windows)
        val = min(round(self.split[1] * windows), windows - train) if self.split[2] else windows - train
        test = windows - train - val
        if self.fold is None:
            return train, val, test
        start, stop = (test * each // self.folds for each in (self.fold, self.fold + 1))
        return train + start, val, stop - start

    def parts(self, starts: np.ndarray) -> list[np.ndarray]:
        """The windows of each split. Without `overlap`, one whose targets reach into a later split's is left out."""
        parts = np.split(starts, np.cumsum(self.sizes(len(starts))))[:3]
        for number in () if self.overlap else (0, 1):
            if len(later := np.concatenate(parts[number + 1 :])):
                parts[number] = parts[number][parts[number] + self.output_steps <= later[0]]
        return parts

    def valid(self, labels: np.ndarray) -> np.ndarray:
        """The labels that count in losses and metrics."""
        return ~np.isnan(labels) & (labels != 0) if self.mask_zeros else ~np.isnan(labels)


class Windows(Split):
    """A split. It keeps only each window's first row: a batch is one gather from the series' array."""

    in_memory = True

    def __init__(self, series: Series, starts: np.ndarray, protocol: Protocol) -> None:
        self.series, self.starts, self.protocol = series, starts, protocol
        self.slots, self.weekdays = calendar(series.clock, series.interval, protocol.parsed_holidays())

    def __len__(self) -> int:
        return len(self.starts)

    def load_batch(self, indices: np.ndarray, rows: Rows | None = None) -> Batch:
        """Readings as [windows, steps, columns], never scaled. The calendar covers inputs, then targets."""
        steps = self.starts[indices, None] + np.arange(self.protocol.length)
        values = self.series.values[steps]
        values = values.astype(np.result_type(values, np.float32), copy=False)
        inputs, targets = np.split(values, [self.protocol.input_steps], axis=1)
        batch = {"inputs": inputs, "targets": targets, "valid": self.protocol.valid(targets)}
        batch |= {"slots": self.slots[steps], "weekdays": self.weekdays[steps]}
        return {name: torch.from_numpy(array) for name, array in batch.items()}

    def describe(self, index: int) -> str:
        return f"the window from {self.series.clock[self.starts[index]]}"

    def rows(self, first: int, stop: int) -> np.ndarray:
        """A mask of the series' rows that are at place `first` to `stop - 1` in some window."""
        covered = np.zeros(len(self.series.values), bool)
        covered[self.starts[:, None] + np.arange(first, stop)] = True
        return covered

    # What federation divides among its clients.

    @property
    def members(self) -> list[str]:
        return self.series.members

    def subset(self, members: Sequence[int]) -> Data:
        """All three splits of some sensors, with a scaler of their own."""
        series = self.series.of_members(members)
        return cut(series, self.protocol, f"The part of the series with sensor {series.members[0]!r}")


def cut(series: Series, protocol: Protocol, source: str) -> Data:
    """The standard split: by windows and in time order."""
    if protocol.only is not None:
        series = series.of_members(_places_of(protocol.only, series, source))
        protocol = replace(protocol, only=None)
    starts = series.window_starts(protocol.length)
    parts = protocol.parts(starts)
    sizes = list(map(len, parts))
    if any(share and not size for share, size in zip(protocol.split, sizes, strict=True)):
        gaps = np.flatnonzero(~series.joined)
        unused = f" The last {protocol.output_steps - 1} of a split go unused, unless dataset.overlap=true."
        broken = f" and {len(gaps)} gaps, the first after {series.clock[gaps[0]]}" if len(gaps) else ""
        raise UserError(
            f"{source} is too short for dataset.split={list(protocol.split)}: each split needs a window. "
            f"It has {len(series.values)} rows{broken}, and so {len(starts)} windows of {protocol.length}. "
            "Add rows, or change dataset.split, dataset.input_steps or dataset.output_steps."
            + ("" if protocol.overlap else unused)
            + (" If its times are irregular, set dataset.resample." if len(gaps) else "")
        )
    train, val, test = (Windows(series, part, protocol) if len(part) else None for part in parts)
    assert train is not None
    seen = train.rows(0, protocol.input_steps)
    mean, std = fit_scaler(series.values, seen, source)
    # A weekday counts as seen once half a day of windows end on it. A few rows leave its table row untrained.
    endings = np.bincount(train.weekdays[parts[0] + protocol.input_steps - 1])
    facts = {
        "sensors": series.sensors,
        "interval": series.interval.total_seconds(),
        "slots_per_day": slots_per_day(series.interval),
        "input_steps": protocol.input_steps,
        "output_steps": protocol.output_steps,
        "weekdays": np.flatnonzero(
            2 * endings >= min(slots_per_day(series.interval), endings.max())
        ).tolist(),
        "mean": mean,
        "std": std,
        "origin": series.origin(),
    }
    if len(series.channels) > 1:
        facts["channels"] = len(series.channels)
    unseen = np.setdiff1d(
        np.arange(slots_per_day(series.interval)), train.slots[train.rows(0, protocol.length)]
    )
    if unseen.size and not earlier_defaults.began_before(2):  # a fork must find the facts of its parent
        facts["unseen_slots"] = unseen.tolist()
    notes = {
        "mask": "labels that are 0 or missing" if protocol.mask_zeros else "missing labels; for MAPE also 0",
        "protocol": f"{protocol.input_steps} steps of {spell(series.interval)} in, {protocol.output_steps} out",
        "split": " / ".join(f"{share:g}" for share in protocol.split),
        "windows": dict(zip(("train", "val", "test"), sizes, strict=True)),
        "scaler": {"mean": mean, "std": std},
    }
    if protocol.fold is not None:
        notes["fold"] = f"{protocol.fold} of 0 to {protocol.folds - 1}, with a rolling origin"
    fingerprint = series.digest() + ("" if protocol.overlap else ", with no shared targets")
    return Data(train, val, test, {"network": facts}, fingerprint, notes=notes)


def _places_of(names: Sequence[str | int], series: Series, source: str) -> list[int]:
    if not isinstance(names, list | tuple) or not names:
        raise UserError(f"dataset.only={names} must be a list of sensors, or null.")
    places = {name: place for place, name in enumerate(series.members)}
    try:
        return [places.pop(str(name)) for name in names]
    except KeyError as error:
        raise UserError(f"dataset.only lists {error} twice, or {source} has no such sensor.") from None


def fit_scaler(values: np.ndarray, rows: np.ndarray, source: str) -> tuple[float, float]:
    """One mean and one population deviation for all sensors, over the masked rows. Zeros count."""

    def blocks() -> Iterator[np.ndarray]:
        for block in row_blocks(values):
            readings = values[block][rows[block]].astype(np.float64)
            yield readings[~np.isnan(readings)]

    total, count = np.sum([(block.sum(), block.size) for block in blocks()], axis=0)
    if not count:
        raise UserError(f"{source} has no reading in its training rows. Check dataset.columns and .split.")
    mean = total / count
    variance = sum(np.square(block - mean).sum() for block in blocks()) / count
    return float(mean), float(np.sqrt(variance)) or 1.0
