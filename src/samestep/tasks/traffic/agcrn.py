"""AGCRN (Bai et al., 2020): a GRU over a graph that is learned from a table of sensor embeddings."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from samestep.tasks.traffic.forecaster import Forecaster, require_sizes
from samestep.tasks.traffic.recurrent import GraphGRU, redraw
from samestep.tasks.traffic.windows import Batch


class AGCRN(Forecaster):
    private = ("sensor_table",)

    def __init__(
        self, network: Mapping[str, Any], embedding: int = 10, units: int = 64, layers: int = 2
    ) -> None:
        super().__init__(network)
        require_sizes(embedding=embedding, units=units, layers=layers)
        self.layers = nn.ModuleList(
            GraphGRU(units if layer else self.network.channels, units, embedding) for layer in range(layers)
        )
        self.head = nn.Linear(units, self.network.output_steps * self.network.channels)
        self.sensor_table = nn.Parameter(torch.empty(self.network.size, embedding))
        redraw(self)

    def forward(self, batch: Batch) -> Tensor:
        graph = (self.sensor_table @ self.sensor_table.T).relu().softmax(dim=1)

        def spread(features: Tensor) -> Tensor:
            return (graph @ features.flatten(1)).view(features.shape)

        steps = list(self.by_sensor(self.scaled(batch["inputs"])).permute(2, 1, 0, 3))
        for layer in self.layers:
            steps = layer(steps, self.sensor_table, [(spread, spread)] * len(steps))
        return self.unscaled(self.in_columns(self.head(steps[-1]).transpose(0, 1)))
