"""STID (Shao et al., 2022): an MLP over each sensor's inputs and learned identities of sensor and time."""

from collections.abc import Mapping
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from samestep.system.devices.rows import rand_like
from samestep.tasks.traffic.forecaster import Forecaster, day_kinds, require_sizes
from samestep.tasks.traffic.windows import Batch


class Dense(nn.Linear):
    """A linear layer on [windows, sensors, features].

    On the CPU it is computed as a 1 x 1 convolution over the same memory. torch gives those to oneDNN, which
    on AMD processors is much faster than its matrix product.
    """

    def forward(self, features: Tensor) -> Tensor:
        if not features.is_cpu or features.dtype != torch.float32:
            return super().forward(features)
        image = features[:, :, None].permute(0, 3, 1, 2)
        return F.conv2d(image, self.weight[:, :, None, None], self.bias).permute(0, 2, 3, 1).squeeze(2)


class Dropout(nn.Dropout):
    """On the CPU, torch's own takes four times as long to draw its mask, which is a third of a step."""

    def forward(self, features: Tensor) -> Tensor:
        if not (self.training and features.is_cpu and 0 < self.p < 1):
            return super().forward(features)
        return features * rand_like(features).ge_(self.p) / (1 - self.p)


class STID(Forecaster):
    private = ("sensor_table",)

    def __init__(
        self,
        network: Mapping[str, Any],
        width: int = 32,
        layers: int = 3,
        dropout: float = 0.15,
        weekdays: bool = True,
    ) -> None:
        """Without `weekdays`, it tells only workdays from other days."""
        super().__init__(network)
        if not weekdays:
            self.weekday_rows = torch.tensor(day_kinds(self.network.weekdays))
        require_sizes(width=width, layers=layers)
        self.embed = Dense((self.network.channels + 2) * self.network.input_steps, width)
        self.slot_table = _table(self.network.slots_per_day, width)
        self.weekday_table = _table(7, width)
        hidden = 4 * width
        self.blocks = nn.ModuleList(
            nn.Sequential(
                Dense(hidden, hidden),
                nn.ReLU(),
                Dropout(dropout),
                Dense(hidden, hidden),
            )
            for _ in range(layers)
        )
        self.head = Dense(hidden, self.network.output_steps * self.network.channels)
        self.sensor_table = _table(self.network.size, width)

    def forward(self, batch: Batch) -> Tensor:
        values = self.by_sensor(self.scaled(batch["inputs"]))
        windows, sensors, steps, _ = values.shape
        slots, weekdays = batch["slots"][:, :steps], self.weekday_rows[batch["weekdays"][:, :steps]]
        times = torch.cat([slots.to(values) / len(self.slot_table), weekdays.to(values) / 7], dim=-1)
        parts = (
            self.embed(torch.cat([values.flatten(2), times[:, None].expand(-1, sensors, -1)], dim=-1)),
            self.sensor_table,
            self.slot_table[slots[:, -1:]],
            self.weekday_table[weekdays[:, -1:]],
        )
        hidden = torch.cat([part.expand(windows, sensors, -1) for part in parts], dim=-1)
        for block in self.blocks:
            hidden = hidden + block(hidden)
        return self.unscaled(self.in_columns(self.head(hidden)))


def _table(rows: int, width: int) -> nn.Parameter:
    return nn.Parameter(nn.init.xavier_uniform_(torch.empty(rows, width)))
