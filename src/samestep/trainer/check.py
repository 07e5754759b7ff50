"""A resume checks itself. Training is deterministic, so that works whatever the cause of a fault is.

The two optimiser steps after each checkpoint go on record, with checksums of their batches, losses and weights. A
resume takes the same steps, and compares. Until they have passed, it overwrites no checkpoint.
"""

import logging
from collections import Counter
from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, Any

from samestep.data.loader import Loader
from samestep.errors import UserError
from samestep.resume import record
from samestep.resume.record import Trained
from samestep.resume.store import Store
from samestep.resume.values import copied
from samestep.state import checksums
from samestep.state.all_state import all_state
from samestep.state.differences import OWN_STATE, differing, suspects
from samestep.state.internals import loops
from samestep.state.slots import Slots
from samestep.system.hooks import wrapped
from samestep.trainer.conditions import Conditions

if TYPE_CHECKING:
    from samestep.trainer.trainer import ExactTrainer

log = logging.getLogger(__name__)

STEPS = 2


class Check:
    """Call its methods on all ranks, but for `write`."""

    def __init__(self, trainer: "ExactTrainer", store: Store) -> None:
        self.trainer, self.store, self.ranks = trainer, store, trainer.ranks
        self.policy, self.state = trainer.options.policy, trainer.options.state
        self.expected: list[Trained] = []  # what a resume has yet to repeat
        self.to_record = 0  # optimiser steps
        self.notes_state = False  # before the next batch. That takes time, so only a stop asks for it
        self.held: list[Callable[[], None]] = []  # saves that wait for the check
        self._record: list[Trained] = []
        self._written: list[Trained] = []
        self._latest_save = 0  # its batches
        self._is_on = False
        self._batch: Trained | None = None
        self._state_at_start: tuple[dict[str, int], dict[str, int]] | None = None  # on record, and now

    def begin(self, conditions: Conditions, is_resume: bool) -> None:
        """Once the fit is restored. A fork is no resume."""
        self._conditions, at = conditions, self.state.position
        self._is_on = self.policy.checks and not conditions.is_live
        self._written = self.ranks.on_rank_zero(lambda: record.read(self.store.folder))
        if not (is_resume and at):
            return conditions.note_in(self.state)
        self._latest_save = at.batches_in_all
        self._record = [each for each in self._written if each.number < at.batches_in_all]
        for each in self._written[len(self._record) :] if self._is_on else []:
            is_next = each.number == at.batches_in_all + len(self.expected)
            if is_next and sum(earlier.ends_step for earlier in self.expected) < STEPS:
                self.expected.append(each)
        self._record += self.expected  # any later ones followed a checkpoint that is lost

        self._edits, self._excuses = conditions.edits_since(self.state), conditions.excuses_since(self.state)
        self._resume: dict[str, Any] = {"step": at.step, "world_size": self.ranks.world_size, "checked": 0}
        overridden = self.trainer.options.overridden
        self._resume |= {"changed": [*self._edits, *self._excuses, *overridden], "differs": None}
        self._resume["accepted"] = bool(overridden)
        self._resume |= {"differs": "a live stream"} if conditions.is_live else {}
        self.state.resumes = [*self.state.resumes, self._resume]
        if not self.expected:
            self._conclude()
        elif self._edits:  # those of a ModelCheckpoint wait too
            for name in ("save_checkpoint", "remove_checkpoint"):
                self.trainer.cleanup.enter_context(wrapped(self.trainer.strategy, name, self._once_checked))

    @property
    def doubts_the_code(self) -> bool:
        """Then not even a stop saves."""
        return bool(self.expected and self._edits)

    def _once_checked(self, method: Callable[..., None], *args: Any, **kwargs: Any) -> None:
        if self.expected:
            self.held.append(partial(method, *copied(args), **kwargs))
        else:
            method(*args, **kwargs)

    def before_save(self, batches_in_all: int) -> None:
        """Of `last.ckpt`. The record keeps what follows that and the one before."""
        self._record = [each for each in self._record if each.number >= self._latest_save]
        self._latest_save, self.to_record = batches_in_all, STEPS if self._is_on else 0
        if not all(each in self._record for each in self._written if each.number >= batches_in_all):
            self.ranks.on_rank_zero(self.write)  # they would seem to follow this checkpoint
            self._written = list(self._record)

    def before_batch(self, loader: Loader | None) -> None:
        """Before any hook has seen it. There is no `loader` for a step that fetches its own."""
        if not (self.expected or self.to_record):
            return
        counters = loops.counters(self.trainer)
        self._batch = batch = Trained(counters["batches_in_all"], counters["step"])
        if loader is not None:
            loaded = checksums.batches_of(loader)
            batch.data = {str(device): checksums.of_value(each) for device, each in loaded.items()}
        if self.ranks.rank == 0 and self.expected and not self._state_at_start:
            self._state_at_start = self.expected[0].state, all_state(self.trainer)
        if self.ranks.rank == 0 and self.notes_state:
            batch.state, self.notes_state = all_state(self.trainer), False

    def after_batch(self, outputs: dict[str, Any] | None, ends_step: bool) -> None:
        """Before the hooks that end it, which may write files."""
        if not (batch := self._batch):
            return
        loss = (outputs or {}).get("terms", outputs or {}).get("loss")
        batch.loss, batch.ends_step = "" if loss is None else repr(float(loss)), ends_step
        if ends_step:
            batch.weights = checksums.of_weights(self.trainer, only_shards=self.ranks.rank > 0)
        self._batch, batch = None, _joined(self.ranks.all_gather(batch))
        is_repeated = bool(self.expected) and self._compare(batch)
        if self.to_record and not is_repeated:
            self._record.append(batch)
        if self.to_record and ends_step:
            self.to_record -= 1
            if not self.to_record and not self.trainer.options.stopping.has_stopped:
                self.ranks.on_rank_zero(self.write)
                self._written = list(self._record)
                self.store.offer_upload()

    def write(self) -> None:
        """On rank zero."""
        if self._record != self._written:
            record.write(self.store.folder, self._record)

    def write_the_rest(self) -> None:
        """When a fit ends in any way. A resume that was refused has recorded nothing."""
        if self.ranks.rank == 0 and not all(each in self._written for each in self._record):
            self.write()

    def end(self) -> None:
        """Training may end before all has been repeated, as under a lower limit."""
        if self.expected:
            self._conclude()

    def release(self) -> None:
        while self.held:
            self.held.pop(0)()

    def _compare(self, batch: Trained) -> bool:
        """Whether it is as on record. Other data alone is no difference: a batch may hold a time or a path."""
        expected = self.expected[0]
        weights = list(differing(expected.weights, batch.weights))
        if expected.loss == batch.loss and not weights:
            self._resume["checked"] += self.expected.pop(0).ends_step
            if not self.expected:
                self._conclude()
            return True
        losses = f"is {batch.loss}, and was {expected.loss}"
        if expected.data != batch.data:
            what, where = "batch", "The batch differs, so look at the data set and its transforms."
        elif expected.loss != batch.loss:
            what, where = "loss", f"The batch is the same, but the loss {losses}. So look at the model."
        else:
            what = "update"
            where = f"The batch and the loss are the same, but not the new {_some(weights)}. So look at the "
            where += "backward pass, the optimiser and its schedule, or at what writes to a buffer."
        self._conclude(f"the {what} of step {batch.step}", where)
        return False

    def _conclude(self, difference: str = "", where: str = "") -> None:
        """Go on, or refuse to."""
        resume = self._resume
        is_unproven = bool(self._edits) and (bool(difference) or not resume["checked"])
        if self.policy.checks and (is_unproven or (difference and not self._excuses)):
            if not self.policy.accept_changes:
                raise UserError(self.ranks.on_rank_zero(lambda: self._refusal(difference, where)))
            resume["accepted"] = True
        if difference:
            resume["differs"] = difference
        if self.ranks.rank == 0 and self.policy.checks:
            self._tell(difference)
        self._record = [each for each in self._record if each not in self.expected]
        self.expected, self._state_at_start = [], None
        self._conditions.note_in(self.state)
        self.release()

    def _tell(self, difference: str) -> None:
        resume, say = self._resume, self.trainer.options.say or log.debug
        steps = "the first step" if resume["checked"] == 1 else f"the first {resume['checked']} steps"
        passed = f"The resume is checked: {steps} gave the bits that are on record."
        if difference or resume["accepted"]:
            changes = f" These have changed: {', '.join(resume['changed'])}." if resume["changed"] else ""
            found = f"The resume differs in {difference}." if difference else "The changes are accepted."
            log.warning(f"{found}{changes} The run goes on, and is marked as inexact.")
        elif self._edits:
            log.warning(
                f"{passed} What the edit of {_some(self._edits)} does later, or to a score, is not known."
            )
        elif resume["checked"]:
            say(passed)
        elif not self._conditions.has_finished:
            say("No later step is on record, so this resume is not checked.")

    def _refusal(self, difference: str, where: str) -> str:
        way_out = f"go on all the same with {self.policy.accept_key}, which marks the run as inexact."
        edited = f"The code has changed since the checkpoint, in {_some(self._edits)}."
        restore = f"Restore it, start anew {self.policy.how_anew}, or {way_out}"
        if not difference:
            return f"{edited} No later step is on record, by which to tell whether that matters.\n{restore}"
        found = (
            f"This resume does not repeat the run: it differs in {difference}. No checkpoint was overwritten."
        )
        if self._edits:
            return f"{found}\n{where}\n{edited} {restore}"
        likely = self._likely_state()
        cause = (
            f"State was probably lost at the stop: {_some(likely)}."
            if likely
            else "Some state was lost at the stop."
        )
        return f"{found}\n{where}\n{cause} {OWN_STATE} Then start anew {self.policy.how_anew}. Or {way_out}"

    def _likely_state(self) -> list[str]:
        """What was not the same at the stop, and what these steps have changed although it is not saved."""
        assert self._state_at_start and self.trainer.checkpointer
        on_record, before = self._state_at_start
        saved = self.trainer.checkpointer.fit_state.attributes.capture(Slots(self.trainer))
        changing = [path for path in suspects(before, all_state(self.trainer)) if path not in saved]
        lost = suspects(on_record, before)
        return [path for path in lost if path in changing] or lost or changing


def _joined(by_rank: list[Trained]) -> Trained:
    """Rank zero's, with the other ranks' batches and shards."""
    whole, sums = by_rank[0], Counter[str]()
    for each in by_rank:
        whole.data = each.data | whole.data
        sums.update(each.weights)
    whole.weights = {name: total % 2**32 for name, total in sums.items()}
    return whole


def _some(names: list[str]) -> str:
    return ", ".join(names[:3]) + (f" and {len(names) - 3} more" if len(names) > 3 else "")
