"""Graph WaveNet (Wu et al., 2019): gated convolutions in time, each followed by hops over some graphs.

Tensors are [steps, windows, sensors, features], so that a convolution is a linear layer and a hop a matrix product.
"""

import hashlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from samestep.data.splits import Data
from samestep.errors import UserError
from samestep.system.csv_rows import read_rows
from samestep.tasks.traffic.forecaster import Forecaster, require_sizes
from samestep.tasks.traffic.readers.numbers import readings
from samestep.tasks.traffic.series import Series
from samestep.tasks.traffic.stid import Dropout
from samestep.tasks.traffic.windows import Batch

HOPS = 2


class Layer(nn.Module):
    """Without `graphs`, it gives only its skip. The last layer's other output would go nowhere."""

    def __init__(self, width: int, dilation: int, graphs: int, dropout: float) -> None:
        super().__init__()
        self.dilation = dilation
        self.gated = nn.Linear(2 * width, 2 * width)
        self.skip = nn.Linear(width, 8 * width)
        if graphs:
            self.mix = nn.Sequential(nn.Linear((1 + HOPS * graphs) * width, width), Dropout(dropout))
            self.norm = nn.BatchNorm1d(width)

    def forward(self, steps: Tensor, graphs: list[Tensor]) -> tuple[Tensor, Tensor]:
        """The next layer's steps, which are fewer, and the skip. Only the latest step of that reaches the head."""
        earlier, later = steps[: -self.dilation], steps[self.dilation :]
        signal, gate = self.gated(torch.cat([earlier, later], dim=-1)).chunk(2, dim=-1)
        hidden = signal.tanh() * gate.sigmoid()
        if graphs:
            reached = [hidden]
            for graph in graphs:
                for hop in range(HOPS):
                    reached.append(graph.T @ (reached[-1] if hop else hidden))
            later = later + self.mix(torch.cat(reached, dim=-1))
            later = self.norm(later.flatten(0, 2)).view(later.shape)
        return later, self.skip(hidden[-1])


class GraphWaveNet(Forecaster):
    """`graph` is a CSV of link weights among all the data file's sensors. Without it, there is only a learned one."""

    private = ("sources", "sinks", "roads")
    roads: Tensor
    roads_digest: Tensor

    def __init__(
        self,
        network: Mapping[str, Any],
        width: int = 32,
        layers: int = 8,
        embedding: int = 10,
        dropout: float = 0.3,
        graph: str | None = None,
    ) -> None:
        super().__init__(network)
        require_sizes(width=width, layers=layers, embedding=embedding)
        sensors, channels, dilations = self.network.size, self.network.channels, ([1, 2] * layers)[:layers]
        self.graph, self.reach = Path(graph).expanduser() if graph else None, 1 + sum(dilations)
        if self.network.input_steps > self.reach:
            raise UserError(
                f"model.layers={layers} see {self.reach} steps, and dataset.input_steps={self.network.input_steps}. "
                "Add layers."
            )
        self.register_buffer("roads", torch.zeros(2 if graph else 0, sensors, sensors))
        if graph:
            self.register_buffer("roads_digest", torch.zeros(32, dtype=torch.uint8))
        self.sources = nn.Parameter(torch.randn(sensors, embedding))
        self.sinks = nn.Parameter(torch.randn(embedding, sensors))
        self.embed = nn.Linear(channels + 1, width)
        self.layers = nn.ModuleList(
            Layer(width, dilation, len(self.roads) + 1 if number < layers else 0, dropout)
            for number, dilation in enumerate(dilations, 1)
        )
        self.head = nn.Sequential(
            nn.ReLU(),
            nn.Linear(8 * width, 16 * width),
            nn.ReLU(),
            nn.Linear(16 * width, self.network.output_steps * channels),
        )

    def initialize(self, data: Data) -> None:
        if self.graph:
            self.roads.copy_(_roads(self.graph, data.train.series))
            self.roads_digest.copy_(_digest(self.graph))

    def adapt(self, data: Data) -> None:
        self.initialize(data)

    def check(self, data: Data) -> None:
        super().check(data)
        if self.graph and not torch.equal(_digest(self.graph), self.roads_digest.cpu()):
            raise UserError(
                f"The checkpoint holds another graph than model.graph={self.graph}. Train with that."
            )

    def forward(self, batch: Batch) -> Tensor:
        values = self.by_sensor(self.scaled(batch["inputs"])).permute(2, 0, 1, 3)
        times = batch["slots"].T[: len(values), :, None, None].to(values) / self.network.slots_per_day
        inputs = torch.cat([values, times.expand(*values.shape[:3], 1)], dim=-1)
        steps = self.embed(torch.cat([inputs.new_zeros(self.reach - len(inputs), *inputs.shape[1:]), inputs]))
        graphs, skips = [*self.roads, (self.sources @ self.sinks).relu().softmax(dim=1)], []
        for layer in self.layers:
            steps, skip = layer(steps, [] if layer is self.layers[-1] else graphs)
            skips.append(skip)
        return self.unscaled(self.in_columns(self.head(sum(skips))))


def _digest(path: Path) -> Tensor:
    cells = [cells for _, cells in read_rows(path, "model.graph")]
    return torch.tensor(list(hashlib.sha256(repr(cells).encode()).digest()), dtype=torch.uint8)


def _roads(path: Path, series: Series) -> Tensor:
    """The graph among these sensors in both directions, each with rows that add up to 1. An empty row stays so."""
    if series.is_reordered:
        raise UserError(
            f"dataset.columns has another order than the file, and model.graph={path} may follow either. List the "
            "columns in the file's order. dataset.only can reorder the sensors with their graph."
        )
    places, count = series.places_in_the_file()
    links = torch.from_numpy(_read_links(path, count)[np.ix_(places, places)])
    return F.normalize(torch.stack([links, links.T]), p=1, dim=-1)


def _read_links(path: Path, sensors: int) -> np.ndarray:
    wanted = f"model.graph={path} must have {sensors} lines of {sensors} weights from 0, with no names."
    lines, rows = read_rows(path, "model.graph"), []
    # Without a sure sign such as 0,5 the comma of 1,000 stays, and is refused.
    has_decimal_commas = any(
        "," in cell and readings(cell) == ["comma"] for _, cells in lines for cell in cells
    )
    for line, cells in lines:
        try:
            rows.append([float(cell.replace(",", ".") if has_decimal_commas else cell) for cell in cells])
        except ValueError as error:
            raise UserError(f"{wanted} Line {line}: {error}.") from None
        if len(rows[-1]) != sensors:
            raise UserError(f"{wanted} Line {line} has {len(rows[-1])}.")
    if len(rows) != sensors:
        raise UserError(f"{wanted} It has {len(rows)} lines.")
    links = np.array(rows)
    if (wrong := links[~np.isfinite(links) | (links < 0)]).size:
        raise UserError(f"{wanted} It has the weight {wrong[0]:g}.")
    return links
