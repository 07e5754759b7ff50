"""The graph GRU of AGCRN and DDGCRN. Tensors are [sensors, windows, features], so that each sensor's own
weights are one batched product."""

from collections.abc import Callable

import torch
from torch import Tensor, nn

Spread = Callable[[Tensor], Tensor]  # gives each sensor the weighted sum of its neighbours' features


class GraphLayer(nn.Module):
    """An affine map of a sensor's features and its neighbours', with weights mixed from a shared pool."""

    def __init__(self, inputs: int, outputs: int, embedding: int) -> None:
        super().__init__()
        self.weight_pool = nn.Parameter(torch.empty(embedding, 2, inputs, outputs))
        self.bias_pool = nn.Parameter(torch.empty(embedding, outputs))

    def for_sensors(self, table: Tensor) -> Callable[[Tensor, Spread], Tensor]:
        """Mixes the weights once for all steps."""
        own, neighbours = (torch.tensordot(table, pool, dims=1) for pool in self.weight_pool.unbind(1))
        bias = (table @ self.bias_pool)[:, None]
        return lambda features, spread: bias.baddbmm(features, own).baddbmm(spread(features), neighbours)


class GraphGRU(nn.Module):
    def __init__(self, inputs: int, units: int, embedding: int) -> None:
        super().__init__()
        self.units = units
        self.gates = GraphLayer(inputs + units, 2 * units, embedding)
        self.candidate = GraphLayer(inputs + units, units, embedding)

    def forward(
        self, steps: list[Tensor], table: Tensor, graphs: list[tuple[Spread, Spread]]
    ) -> list[Tensor]:
        """The state after each step. `graphs` has each step's graph for the gates and for the candidate."""
        gates, candidate = self.gates.for_sensors(table), self.candidate.for_sensors(table)
        state = steps[0].new_zeros(*steps[0].shape[:2], self.units)
        states = []
        for step, (gate_graph, candidate_graph) in zip(steps, graphs, strict=True):
            reset, keep = gates(torch.cat([step, state], dim=-1), gate_graph).sigmoid().chunk(2, dim=-1)
            proposal = candidate(torch.cat([step, reset * state], dim=-1), candidate_graph).tanh()
            state = proposal + keep * (state - proposal)
            states.append(state)
        return states


def redraw(model: nn.Module) -> None:
    """The published initialisation, which the pools depend on."""
    for parameter in model.parameters():
        nn.init.xavier_uniform_(parameter) if parameter.ndim > 1 else nn.init.uniform_(parameter)
