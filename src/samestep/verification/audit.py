"""Checks the steps that are trained again against what the run has recorded of them."""

import json
import logging
import re
from pathlib import Path
from typing import Any

from samestep.reporting import salvage
from samestep.reporting.history import History, TrainedBatch
from samestep.state import checksums
from samestep.state.differences import differing

log = logging.getLogger(__name__)


class Audit(History):
    """A history that writes nothing, and compares each batch with the trace. `error` is the run's, if it has failed."""

    def __init__(self, trace: Path, first: int, last: int, error: str) -> None:
        super().__init__()
        lines = (line for line in salvage.trace_lines(trace) if first <= line["step"] <= last)
        self._expected = {(line["epoch"], line["batch"]): line for line in lines}
        # The trace ends before a loss that is not finite.
        lost, broken = (
            re.search(rf"{words} step (\d+)", error) for words in (r"loss is \S+ at", "not finite after")
        )
        self._lost_at, self._broken_at = (int(found[1]) if found else None for found in (lost, broken))
        self.agreeing: list[int] = []  # the step of each batch, up to the first difference
        self.difference = ""
        self.eager_step: int | None = None  # of a compiled run. Its loss rounds in another way

    def record(self, trained: TrainedBatch) -> None:
        self.latest_loss, step = trained.terms.get("loss"), trained.step
        now = json.loads(json.dumps(trained.trace_line()))
        if not (then := self._expected.pop((trained.epoch, trained.batch), None)):
            if trained.ends_step and step == self._lost_at and now["loss"] is not None:
                self._differ(step, f"the loss is {now['loss']}, and the run's was not finite")
        elif (then["step"], then["samples"]) != (step, now["samples"]):
            self._differ(step, "the batch holds other samples than the trace says")
        elif step == self.eager_step:
            pass
        elif then["loss"] != now["loss"]:
            self._differ(
                step, f"the loss is {now['loss']}, and the trace has {then['loss']}, on the same samples"
            )
        elif not self.difference:
            self.agreeing.append(step)

    def compare_weights(self, name: str, step: int, saved: dict[str, Any], now: dict[str, Any]) -> None:
        """Of the run's checkpoint of this name, whose place the replay has reached."""
        if self.eager_step is not None and step > self.eager_step:
            return
        theirs, ours = (
            {key: checksums.of_value(value) for key, value in each.items()} for each in (saved, now)
        )
        if key := next(differing(theirs, ours), None):
            self._differ(step - 1, f"{key} is then not as in {name}")
        else:
            log.info(f"After {step} steps, the weights are those of {name}.")

    def end(self, step: int, lost: bool, broken: bool) -> None:
        """After the last step: whether its loss is not finite, and whether any weight is."""
        if lost and any(line["step"] == step for line in self._expected.values()):
            self._differ(step, "the loss is not finite, and the run's was")
        elif (lost and step == self._lost_at) or (broken and step == self._broken_at):
            self.agreeing += [] if self.difference else [step]
        elif step == self._broken_at:
            self._differ(step, "the weights are finite, and the run's were not")

    def verdict(self, step: int) -> str:
        if self.difference:
            return f"The run is NOT reproduced. {self.difference}"
        steps = sorted(set(self.agreeing))
        if not steps:
            said = "No step could be checked against the run."
        else:
            span = f"steps {steps[0]} to {steps[-1]}" if steps[1:] else f"step {steps[0]}"
            said = f"The run is reproduced: it had the same samples and losses in {span}."
        if step == self.eager_step and step not in steps:
            return f"{said} Step {step} ran uncompiled, so its loss is not compared."
        return said if step in steps else f"{said} Its trace.jsonl lacks step {step}."

    def _differ(self, step: int, how: str) -> None:
        if not self.difference:
            self.difference = f"It differs first at step {step}: {how}."
            log.warning(f"Step {step} differs from the run's.")
