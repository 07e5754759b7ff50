"""Before each batch, one all-reduce tells all ranks whether to stop or to save, and that their plans are the same.

During a fit, a signal's handler only notes it (`system/signals.py`), and `signals.requested` returns that. Once the
loop has saved and raised `Stopped`, the command or the script's `fit` exits with 128 + the signal's number.

A stop saves first. If its time allows, it then goes on for the steps that the resume will be checked by.
"""

import math
import time
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NoReturn

import numpy as np

from samestep.data.fetch import BadSample
from samestep.data.loader import Loader
from samestep.data.step import Step
from samestep.errors import PeerFailed, Stopped, UserError
from samestep.system import heartbeat, signals, terminal
from samestep.system.devices.ranks import Ranks
from samestep.system.watchdog import STOP_TIMEOUT
from samestep.trainer import bad_samples
from samestep.trainer.after_stop import AfterStop, open_for_writing
from samestep.trainer.check import Check
from samestep.trainer.checkpointer import Checkpointer, Policy

if TYPE_CHECKING:
    from samestep.trainer.trainer import ExactTrainer


_NO_TIME = "they would take over a third of stop_timeout"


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
        self.deadline = math.inf
        self.has_stopped: Stopped | None = None  # once it has saved, and goes on only for the record
        self._timeout: float = STOP_TIMEOUT
        self._until = math.inf  # for how long a stop may go on before it saves, or after that
        self._agreed_at, self._pace = (
            math.inf,
            0.0,
        )  # when the latest batch began, and what the one before took

    def start_clock(self, policy: Policy) -> None:
        self.deadline = heartbeat.own.deadline = signals.deadline_in(policy.max_seconds)
        self._timeout = policy.stop_timeout or STOP_TIMEOUT

    def cannot_wait(self, seconds: float = 0) -> bool:
        """A stop waits for a batch, or for the optimiser step, while most of its time is left for the save."""
        if signals.requested(self.deadline) and not self.has_stopped:
            self._until = min(self._until, signals.requested_since(self.deadline) + self._timeout / 4)
        return time.monotonic() + seconds > self._until

    def end(self, trainer: "ExactTrainer", agreed: Agreement) -> None:
        """Save, and raise the agreed ending. This returns only to take the steps for the record."""
        assert agreed.ending
        checkpointer, began = trainer.checkpointer, time.monotonic()
        if self.has_stopped or not checkpointer:
            raise self.has_stopped or agreed.ending
        checkpointer.save_to_stop(agreed.checksum if trainer.training else None)
        check = checkpointer.check
        if not isinstance(agreed.ending, Stopped) or check.expected or not check.to_record:
            raise agreed.ending
        # As for the watchdog, the save's own time does not count.
        waited = max(0, began - signals.requested_since(self.deadline))
        self._until, self.has_stopped = time.monotonic() - waited + self._timeout / 3, agreed.ending
        if reason := self._why_not_to_go_on(trainer, checkpointer, bool(agreed.urgent)):
            self._give_up(trainer, reason)
        self._agreed_at = time.monotonic()
        self._after = AfterStop(trainer, agreed.ending, self._until + self._timeout / 12)
        checkpointer.go_on_within(self._after.leaving_nothing())

    def _why_not_to_go_on(self, trainer: "ExactTrainer", checkpointer: Checkpointer, is_urgent: bool) -> str:
        ranks, uploads = trainer.ranks, checkpointer.store.uploads
        if terminal.is_interactive():
            return "the model stays as it was at the stop"
        if path := max(ranks.all_gather(open_for_writing(trainer))):
            return f"they could write to {path}"
        patience = signals.deadline_in(checkpointer.policy.upload_patience / 3)
        if uploads and not uploads.starts_by(ranks, min(patience, self._until)):
            return "the upload comes first"
        return _NO_TIME if is_urgent or any(ranks.all_gather(self.cannot_wait(self._pace))) else ""

    def _give_up(self, trainer: "ExactTrainer", reason: str) -> NoReturn:
        if trainer.ranks.rank == 0 and trainer.options.say:
            trainer.options.say(f"The next steps are not put on record for the resume's check, as {reason}.")
        assert self.has_stopped
        raise self.has_stopped

    def record(self, trainer: "ExactTrainer", check: Check, outputs: Any, ends_step: bool) -> None:
        """Pass a batch's result to the check. After a stop, end as soon as its record is complete."""
        if self.has_stopped and self._after.has_read_old_files():
            self._give_up(trainer, "they read a file that only the real run would have written")
        check.after_batch(outputs, ends_step)
        if self.has_stopped and not check.to_record:
            raise self.has_stopped

    def agree(
        self, trainer: "ExactTrainer", loader: Loader, step: Step, batches_left: float = 1
    ) -> Agreement:
        """`step` has been loaded, and is about to be taken. A validation says how many batches it has left."""
        options, checkpointer = trainer.options, trainer.checkpointer
        self._agreed_at, self._pace = (now := time.monotonic()), max(0, now - self._agreed_at)
        if self.has_stopped:
            return self._agree_after_stop(trainer, step, batches_left)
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

    def _agree_after_stop(self, trainer: "ExactTrainer", step: Step, batches_left: float) -> Agreement:
        # A pass's first two batches say nothing of its pace, as they wait for its hooks and workers.
        needed = self._pace * (batches_left if batches_left < math.inf else 1) if step.batch > 1 else 0
        has_failed = bool(step.error) or any(sample.substitute is None for sample in step.bad)
        own = dict.fromkeys(("signal", "save", "diverged", "activity"), 0)
        agreed = _of_all(trainer.ranks, step, own | {"urgent": self.cannot_wait(needed) or has_failed})
        if agreed.urgent:
            self._give_up(trainer, "a batch cannot be loaded" if has_failed or agreed.bad else _NO_TIME)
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
