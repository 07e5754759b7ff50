"""Learning-rate schedules. Each is a pure function of the epoch or step, so a longer run simply goes on."""

import math
from collections.abc import Sequence

from torch.optim import Optimizer
from torch.optim.lr_scheduler import LambdaLR


def cosine(
    optimizer: Optimizer, length: int, per_epoch: int = 1, warmup: float = 0, warmup_factor: float = 0.1
) -> LambdaLR:
    """Rise linearly from `warmup_factor` for `warmup` epochs, then fall to 0 along half a cosine.

    `length` is the run's length and `per_epoch` an epoch's, both in the schedule's unit: epochs or steps.
    """
    rise = warmup * per_epoch

    def factor(tick: int) -> float:
        if tick < rise:
            return warmup_factor + (1 - warmup_factor) * tick / rise
        return (1 + math.cos(math.pi * min(1, (tick - rise) / max(1, length - rise)))) / 2

    return LambdaLR(optimizer, factor)


def multistep(
    optimizer: Optimizer, length: int, milestones: Sequence[float], per_epoch: int = 1, gamma: float = 0.1
) -> LambdaLR:
    """Multiply by `gamma` at each milestone: a number of epochs, or below 1 a share of the run."""
    ticks = [max(1, round(at * length)) if at < 1 else at * per_epoch for at in milestones]
    return LambdaLR(optimizer, lambda tick: gamma ** sum(tick >= at for at in ticks))
