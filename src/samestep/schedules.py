"""Learning-rate schedules. Each is a pure function of the epoch or step, so a run can be made longer.

A schedule counts in ticks: epochs or steps, as `scheduler.interval` says. The run passes in `length`, the
ticks of the whole run, and `per_epoch`, those of one epoch. With `scheduler.unit=step`, `per_epoch` is 1,
so that `warmup` and `milestones` count steps.
"""

import math
import warnings
from collections.abc import Sequence
from typing import Any

from torch.optim import Optimizer
from torch.optim.lr_scheduler import LambdaLR


def cosine(
    optimizer: Optimizer,
    length: int,
    per_epoch: int = 1,
    warmup: float = 0,
    warmup_factor: float = 0.1,
    final_factor: float = 0,
) -> LambdaLR:
    """Rise linearly from `warmup_factor` for `warmup` epochs, then fall to `final_factor` along half a cosine.

    >>> (factor,) = cosine(torch.optim.SGD([torch.zeros(1)]), length=3, warmup=1).lr_lambdas
    >>> [factor(epoch) for epoch in range(4)]
    [0.1, 1.0, 0.5, 0.0]
    """
    rise = warmup * per_epoch

    def factor(tick: int) -> float:
        if tick < rise:
            return warmup_factor + (1 - warmup_factor) * tick / rise
        fall = (1 + math.cos(math.pi * min(1, (tick - rise) / max(1, length - rise)))) / 2
        return final_factor + (1 - final_factor) * fall

    return LambdaLR(optimizer, factor)


def multistep(
    optimizer: Optimizer, length: int, milestones: Sequence[float], per_epoch: int = 1, gamma: float = 0.1
) -> LambdaLR:
    """Multiply the rate by `gamma` at each milestone: a number of epochs, or below 1 a share of the run.

    >>> (factor,) = multistep(torch.optim.SGD([torch.zeros(1)]), 4, [1, 0.75], gamma=0.5).lr_lambdas
    >>> [factor(epoch) for epoch in range(4)]
    [1.0, 0.5, 0.5, 0.25]
    """
    ticks = [max(1, round(at * length)) if at < 1 else at * per_epoch for at in milestones]
    return LambdaLR(optimizer, lambda tick: gamma ** sum(tick >= at for at in ticks))


def advance(scheduler: Any, tick: int) -> None:
    """Bring a torch scheduler, and its optimiser's rates, forward to `tick` without training."""
    if isinstance(scheduler, LambdaLR):  # its next step computes the rates from the tick alone
        scheduler.last_epoch = tick - 1
    with warnings.catch_warnings(action="ignore"):  # torch warns of steps before the optimiser's first
        for _ in range(tick - getattr(scheduler, "last_epoch", 0)):
            scheduler.step()
