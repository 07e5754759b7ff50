"""The one exchange between ranks before each step: whether to stop or save, and what was really loaded."""

from dataclasses import dataclass

import numpy as np

from samestep.data.fetch import BadSample
from samestep.data.loader import Step
from samestep.data.ranks import Ranks
from samestep.errors import UserError


@dataclass
class Agreement:
    signal: int
    save: bool
    diverged: bool
    samples: dict[str, np.ndarray]  # the global batch, by source
    bad: list[BadSample]


def agree(ranks: Ranks, step: Step, signal: int, save: bool, diverged: bool) -> Agreement:
    if ranks.count == 1:
        return Agreement(signal, save, diverged, step.indices, step.bad)
    flags = [signal, save, diverged, bool(step.bad), step.checksum, -step.checksum]
    slots = []
    for name, rows in step.rows.items():
        slots.append(np.full(rows.total, -1))
        if not rows.placeholder:
            slots[-1][rows.start : rows.stop] = step.indices[name]
    agreed = ranks.maximum(np.concatenate([flags, *slots], dtype=np.int64))
    signal, save, diverged, any_bad, highest, lowest = agreed[: len(flags)].tolist()
    if highest != -lowest:
        raise UserError(
            "The ranks planned different batches. A sampler must not depend on the rank or on an unseeded "
            "generator of its own: seed it, or let it use the global generators."
        )
    samples = np.split(agreed[len(flags) :], np.cumsum([len(slot) for slot in slots])[:-1])
    bad = list(dict.fromkeys(sample for own in ranks.share(step.bad) for sample in own)) if any_bad else []
    return Agreement(signal, bool(save), bool(diverged), dict(zip(step.rows, samples, strict=True)), bad)
