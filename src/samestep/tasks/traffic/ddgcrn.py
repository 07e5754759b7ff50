"""DDGCRN (Weng et al., 2023): AGCRN's cell with a graph per sample and step, run on the signal and then on
what the first pass could not reconstruct."""

from collections.abc import Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from samestep.tasks.traffic.forecaster import Forecaster, require_sizes
from samestep.tasks.traffic.recurrent import GraphGRU, redraw
from samestep.tasks.traffic.windows import Batch


class DynamicGraph(nn.Module):
    def __init__(self, inputs: int, embedding: int) -> None:
        super().__init__()
        self.filter = nn.Sequential(
            nn.Linear(inputs, 16), nn.Sigmoid(), nn.Linear(16, 2), nn.Sigmoid(), nn.Linear(2, embedding)
        )

    def forward(self, identities: Tensor, features: Tensor) -> Tensor:
        nodes = (identities * self.filter(features)).tanh().transpose(0, 1)  # [windows, sensors, embedding]
        # In float16 the first links are subnormal, and their scale overflows.
        with torch.autocast(nodes.device.type, enabled=False):
            nodes, features = nodes.to(identities.dtype), features.to(identities.dtype)
            links = (nodes @ nodes.mT).relu_()
            # Scaling the features on both sides normalises the graph without another [sensors, sensors] array.
            # The floor keeps a sensor without links from making every output NaN.
            scale = links.sum(-1, keepdim=True).clamp_min(1e-12).rsqrt()
            return (scale * (links @ (scale * features.transpose(0, 1)))).transpose(0, 1)


class Encoder(nn.Module):
    def __init__(self, channels: int, units: int, embedding: int, dropout: float) -> None:
        super().__init__()
        self.cell = GraphGRU(channels, units, embedding)
        self.gate_graph = DynamicGraph(channels + units, embedding)
        self.candidate_graph = DynamicGraph(channels + units, embedding)
        self.dropout = nn.Dropout(dropout)

    def forward(self, values: Tensor, table: Tensor, identities: list[Tensor]) -> Tensor:
        """From [windows, sensors, steps, channels] to the last state, [windows, sensors, units]."""
        graphs = [(partial(self.gate_graph, now), partial(self.candidate_graph, now)) for now in identities]
        states = self.cell(list(values.permute(2, 1, 0, 3)), table, graphs)
        return self.dropout(states[-1].transpose(0, 1))


class DDGCRN(Forecaster):
    private = ("sensor_table",)

    def __init__(
        self,
        network: Mapping[str, Any],
        embedding: int = 10,
        units: int = 64,
        dropout: float = 0.1,
        weekdays: bool = True,
    ) -> None:
        super().__init__(network)
        require_sizes(embedding=embedding, units=units)
        channels = self.network.channels
        self.signal, self.residual = (Encoder(channels, units, embedding, dropout) for _ in range(2))
        self.signal_head = nn.Linear(units, self.network.output_steps * channels)
        self.residual_head = nn.Linear(units, self.network.output_steps * channels)
        self.reconstruct = nn.Linear(units, self.network.input_steps * channels)
        self.slot_table = nn.Parameter(torch.empty(self.network.slots_per_day, embedding))
        self.weekday_table = nn.Parameter(torch.empty(7, embedding)) if weekdays else None
        self.sensor_table = nn.Parameter(torch.empty(self.network.size, embedding))
        redraw(self)

    def forward(self, batch: Batch) -> Tensor:
        values = self.by_sensor(self.scaled(batch["inputs"]))
        steps = values.shape[2]
        times = self.slot_table[batch["slots"][:, :steps]]  # [windows, steps, embedding]
        if self.weekday_table is not None:
            times = times * self.weekday_table[self.weekday_rows[batch["weekdays"][:, :steps]]]
        identities = [self.sensor_table[:, None] * now for now in times.unbind(1)]
        signal = self.signal(values, self.sensor_table, identities)
        residual = self.residual(
            values - self.reconstruct(signal).view(values.shape), self.sensor_table, identities
        )
        return self.unscaled(self.in_columns(self.signal_head(signal) + self.residual_head(residual)))
