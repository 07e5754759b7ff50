"""Before each batch, one all-reduce tells all ranks whether to stop or to save, and that their plans are the same.

During a fit, a signal's handler only notes it (`system/signals.py`), and `signals.requested` returns that. Once the
loop has saved and raised `Stopped`, the command or the script's `fit` exits with 128 + the signal's number.
"""

import math
import time
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from samestep.data.fetch import BadSample
from samestep.data.loader import Loader
from samestep.data.step import Step
from samestep.errors import PeerFailed, Stopped, UserError
from samestep.system import heartbeat, signals
from samestep.system.devices.ranks import Ranks
from samestep.system.watchdog import STOP_TIMEOUT
from samestep.trainer import bad_samples
from samestep.trainer.checkpointer import Policy

if TYPE_CHECKING:
    from samestep.trainer.trainer import ExactTrainer


@dataclass
class Agreement:
    """What any of the ranks has to report."""

    signal: int  # a stop signal, or 0
    urgent: int  # whether it lacks its batch, or cannot wait for the optimiser step to stop
    save: int  # whether a checkpoint is due by its clock
    diverged: int  # whether it has seen a loss that is not finite
    activity: int  # the highest of the ranks' `Store.activity`
    checksum: int  # of the plans
    samples: dict[str, np.ndarray]  # the global batch, by source
    bad: list[BadSample]
    ending: BaseException | None = None  # what all raise, once they have saved


class Stopping:
    def __init__(self) -> None:
        self.deadline = self._since = math.inf
        self._timeout: float = STOP_TIMEOUT

    def start_clock(self, policy: Policy) -> None:
        self.deadline = heartbeat.own.deadline = signals.deadline_in(policy.max_seconds)
        self._timeout = policy.stop_timeout or STOP_TIMEOUT

    def cannot_wait(self) -> bool:
        """A stop waits for a batch, or for the optimiser step, while most of its time is left for the save."""
        if signals.requested(self.deadline):
            self._since = min(self._since, time.monotonic())
        return time.monotonic() - self._since > self._timeout / 4

    def agree(self, trainer: "ExactTrainer", loader: Loader, step: Step) -> Agreement:
        """`step` has been loaded, and is about to be taken."""
        options, checkpointer = trainer.options, trainer.checkpointer
        own = {
            "signal": signals.requested(self.deadline),
            "urgent": self.cannot_wait() or step.error is not None,
        }
        own |= checkpointer.news() if checkpointer else {"save": 0, "diverged": 0, "activity": 0}
        agreed = _of_all(trainer.ranks, step, own)
        if checkpointer:
            checkpointer.follow(
                agreed.activity, agreed.diverged, agreed.checksum if loader.training else None
            )
        # While gradients accumulate, a signal waits if it can. Otherwise each rank's have to be saved.
        may_stop = not (loader.training and checkpointer) or checkpointer.is_between_steps()
        if problem := bad_samples.judge(
            agreed.bad, loader, options.state.replaced, options.policy.max_bad_share
        ):
            agreed.ending = UserError(problem)
        elif agreed.signal and (may_stop or agreed.urgent):
            agreed.ending = Stopped(agreed.signal)
        elif agreed.urgent:
            agreed.ending = step.error or PeerFailed("Another rank could not load its batch.")
        return agreed


def _of_all(ranks: Ranks, step: Step, own: dict[str, int]) -> Agreement:
    if ranks.world_size == 1 and not step.later:
        return Agreement(**own, checksum=step.checksum, samples=step.indices, bad=step.bad)  # type: ignore[arg-type]
    # One array carries everything, reduced by maximum. Since max(-x) = -min(x), the checksum and its negative
    # show whether any two differ. Each rank fills in the indices of its own rows, and -1 for the others'.
    flags = [*own.values(), bool(step.bad), step.checksum, -step.checksum]
    slots = []
    for name, rows in step.rows.items():
        slots.append(np.full(rows.total, -1))
        for turn in step.turns:
            if not (part := turn.rows[name]).padding:
                slots[-1][part.start : part.stop] = turn.indices[name]
    agreed = ranks.all_reduce_max(np.concatenate([flags, *slots], dtype=np.int64))
    *values, any_bad, highest, lowest = agreed[: len(flags)].tolist()
    if highest != -lowest:
        raise UserError(
            "The ranks planned different batches. A sampler must not depend on the rank or on an unseeded "
            "generator of its own: seed it, or let it use the global generators."
        )
    parts = np.split(agreed[len(flags) :], np.cumsum([len(slot) for slot in slots], dtype=int)[:-1])
    samples = step.indices if not slots else dict(zip(step.rows, parts, strict=True))
    bad_by_rank = ranks.all_gather(step.bad) if any_bad else []
    bad = list(dict.fromkeys(sample for theirs in bad_by_rank for sample in theirs))
    return Agreement(**dict(zip(own, values, strict=True)), checksum=highest, samples=samples, bad=bad)
