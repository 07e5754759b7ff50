"""Several optimisers that step as one, for a task with one loss."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.optim import Optimizer


class Together(Optimizer):
    """It shares its groups and its state with them, so schedules, clipping and checkpoints see one optimiser.

    >>> weight, bias = torch.ones(2, requires_grad=True), torch.ones(1, requires_grad=True)
    >>> optimizer = Together([torch.optim.SGD([weight], lr=1), torch.optim.Adam([bias], lr=0.5)])
    >>> (weight.sum() + bias.sum()).backward()
    >>> optimizer.step()
    >>> weight.tolist(), round(bias.item(), 3)
    ([0.0, 0.0], 0.5)
    """

    is_machinery = True

    def __init__(self, optimizers: Sequence[Optimizer]) -> None:
        self.optimizers = optimizers
        super().__init__([group for each in optimizers for group in each.param_groups], {})

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        with torch.enable_grad():
            loss = closure() if closure else None
        groups = iter(self.param_groups)  # loading a state replaces the groups and the state
        for optimizer in self.optimizers:
            optimizer.param_groups = [next(groups) for _ in optimizer.param_groups]
            optimizer.state = self.state
            optimizer.step()
        return loss
