"""The all-reduce before each batch, by which the ranks agree to stop or save, and compare their plans."""

from dataclasses import dataclass

import numpy as np

from samestep.data.fetch import BadSample
from samestep.data.loader import Step
from samestep.elastic.ranks import Ranks
from samestep.errors import UserError


@dataclass
class Agreement:
    signal: int  # a stop signal that any rank has noted, or 0
    save: bool  # whether a checkpoint is due by any rank's clock
    diverged: bool  # whether any rank has seen a loss that is not finite
    samples: dict[str, np.ndarray]  # the global batch, by source
    bad: list[BadSample]
    checksum: int  # of the plans
    urgent: bool = False  # whether any rank lacks its batch, or cannot wait for the optimiser step to stop
    activity: int = 0  # the highest of the ranks' `Store.activity`


def agree(
    ranks: Ranks,
    step: Step,
    signal: int,
    save: bool,
    diverged: bool,
    urgent: bool = False,
    activity: int = 0,
) -> Agreement:
    if ranks.world_size == 1 and not step.later:
        return Agreement(signal, save, diverged, step.indices, step.bad, step.checksum, urgent, activity)
    # One array carries everything, reduced by maximum. Since max(-x) = -min(x), the checksum and its negative
    # show whether any two differ. Each rank fills in the indices of its own rows, and -1 for the others'.
    flags = [signal, save, diverged, urgent, activity, bool(step.bad), step.checksum, -step.checksum]
    slots = []
    for name, rows in step.rows.items():
        slots.append(np.full(rows.total, -1))
        for turn in step.turns:
            if not (own := turn.rows[name]).placeholder:
                slots[-1][own.start : own.stop] = turn.indices[name]
    agreed = ranks.all_reduce_max(np.concatenate([flags, *slots], dtype=np.int64))
    signal, save, diverged, urgent, activity, any_bad, highest, lowest = agreed[: len(flags)].tolist()
    if highest != -lowest:
        raise UserError(
            "The ranks planned different batches. A sampler must not depend on the rank or on an unseeded "
            "generator of its own: seed it, or let it use the global generators."
        )
    parts = np.split(agreed[len(flags) :], np.cumsum([len(slot) for slot in slots], dtype=int)[:-1])
    samples = step.indices if not slots else dict(zip(step.rows, parts, strict=True))
    bad_by_rank = ranks.all_gather(step.bad) if any_bad else []
    bad = list(dict.fromkeys(sample for own in bad_by_rank for sample in own))
    return Agreement(signal, bool(save), bool(diverged), samples, bad, highest, bool(urgent), activity)
