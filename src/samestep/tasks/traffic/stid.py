"""STID (Shao et al., 2022): an MLP over each sensor's inputs and learned identities of sensor and time."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from samestep.tasks.traffic.forecaster import Forecaster
from samestep.tasks.traffic.windows import Batch


class STID(Forecaster):
    private = ("sensor_table",)

    def __init__(
        self, network: Mapping[str, Any], width: int = 32, layers: int = 3, dropout: float = 0.15
    ) -> None:
        super().__init__(network)
        self.embed = nn.Linear(3 * self.network.input_steps, width)
        self.slot_table = _table(self.network.slots_per_day, width)
        self.weekday_table = _table(7, width)
        hidden = 4 * width
        self.blocks = nn.ModuleList(
            nn.Sequential(
                nn.Linear(hidden, hidden),
                nn.ReLU(inplace=True),
                nn.Dropout(dropout),
                nn.Linear(hidden, hidden),
            )
            for _ in range(layers)
        )
        self.head = nn.Linear(hidden, self.network.output_steps)
        self.sensor_table = _table(len(self.network.sensors), width)

    def forward(self, batch: Batch) -> Tensor:
        values = self.scaled(batch["inputs"]).mT  # [windows, sensors, steps]
        windows, sensors, steps = values.shape
        slots, weekdays = batch["slots"][:, :steps], self.weekday_rows[batch["weekdays"][:, :steps]]
        times = torch.cat([slots.to(values) / len(self.slot_table), weekdays.to(values) / 7], dim=-1)
        parts = (
            self.embed(torch.cat([values, times[:, None].expand(-1, sensors, -1)], dim=-1)),
            self.sensor_table,
            self.slot_table[slots[:, -1:]],
            self.weekday_table[weekdays[:, -1:]],
        )
        hidden = torch.cat([part.expand(windows, sensors, -1) for part in parts], dim=-1)
        for block in self.blocks:
            hidden = hidden + block(hidden)
        return self.unscaled(self.head(hidden).mT)


def _table(rows: int, width: int) -> nn.Parameter:
    return nn.Parameter(nn.init.xavier_uniform_(torch.empty(rows, width)))
