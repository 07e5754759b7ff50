"""Forecasts that need no training, and that any model should beat."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from samestep.data.splits import Data
from samestep.errors import UserError
from samestep.tasks.traffic.forecaster import Forecaster
from samestep.tasks.traffic.series import row_blocks
from samestep.tasks.traffic.windows import Batch, Windows


class LastValue(Forecaster):
    """Repeats the last `period` inputs. A missing one is the reading before it, or else the training mean."""

    private = ()

    def __init__(self, network: Mapping[str, Any], period: int = 1) -> None:
        super().__init__(network)
        if type(period) is not int or not 1 <= period <= self.network.input_steps:
            raise UserError(
                f"model.period={period} must be from 1 to {self.network.input_steps} input steps."
            )
        self.period = period

    def forward(self, batch: Batch) -> Tensor:
        inputs = batch["inputs"]
        steps = torch.arange(inputs.shape[1], device=inputs.device)
        latest = torch.where(inputs.isnan(), 0, steps[:, None]).cummax(dim=1).values
        repeated = torch.arange(self.network.output_steps, device=inputs.device) % self.period - self.period
        return inputs.gather(1, latest[:, repeated]).nan_to_num(self.network.mean)


class HistoricalAverage(Forecaster):
    """Each sensor's mean at that time of day, over the valid readings that the training windows cover."""

    private: tuple[str, ...] = ("averages",)
    averages: Tensor

    def __init__(self, network: Mapping[str, Any]) -> None:
        super().__init__(network)
        shape = self.network.slots_per_day, len(self.network.sensors)
        self.register_buffer("averages", torch.zeros(shape))

    def initialize(self, data: Data) -> None:
        totals, counts = self._sums(data.train, np.ones(7, bool))
        # A slot without readings takes its sensor's mean, and a sensor without any the network's.
        by_sensor = np.where(counts.any(0), totals.sum(0) / counts.sum(0).clip(1), self.network.mean)
        self.averages.copy_(torch.from_numpy(np.where(counts, totals / counts.clip(1), by_sensor)))

    def _sums(self, train: Windows, weekdays: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """By slot and sensor, the total and the number of readings on the `weekdays` that are true."""
        values, covered = train.series.values, train.rows(0, train.protocol.length) & weekdays[train.weekdays]
        totals, counts = np.zeros((2, *self.averages.shape))
        for rows in row_blocks(values):
            valid = train.protocol.valid(values[rows]) & covered[rows, None]
            np.add.at(totals, train.slots[rows], np.where(valid, values[rows], 0))
            np.add.at(counts, train.slots[rows], valid)
        return totals, counts

    def forward(self, batch: Batch) -> Tensor:
        return self.averages[batch["slots"][:, self.network.input_steps :]]


class SeasonalAverage(HistoricalAverage):
    """Likewise, with workdays apart from weekends and holidays. Where one kind has no reading, all days count."""

    private = ("averages", "by_kind")
    by_kind: Tensor

    def __init__(self, network: Mapping[str, Any]) -> None:
        super().__init__(network)
        self.register_buffer("by_kind", torch.zeros(2, *self.averages.shape))

    def initialize(self, data: Data) -> None:
        super().initialize(data)
        for kind, weekdays in enumerate((np.arange(7) < 5, np.arange(7) >= 5)):
            totals, counts = self._sums(data.train, weekdays)
            self.by_kind[kind] = torch.from_numpy(
                np.where(counts, totals / counts.clip(1), self.averages.numpy())
            )

    def forward(self, batch: Batch) -> Tensor:
        slots, weekdays = (batch[name][:, self.network.input_steps :] for name in ("slots", "weekdays"))
        return self.by_kind[(weekdays >= 5).long(), slots]
