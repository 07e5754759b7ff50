"""One of Lightning's steps, taken in turns by this rank's virtual devices."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any

from lightning_utilities.core.apply_func import apply_to_collection
from pytorch_lightning import Trainer
from torch import Tensor

from samestep.data.loader import Step
from samestep.elastic import messages
from samestep.turns.batches import Batches
from samestep.turns.collected import Collected, MetricSums, unsynchronised
from samestep.turns.logs import Logs, mean_terms, terms_of, with_terms
from samestep.turns.model_state import ModelState, teacher_of
from samestep.turns.passes import Passes


@dataclass
class StepInTurns:
    """`forward(batch)` runs the model's step, within `precision()`. `passes` does what follows from its loss."""

    trainer: Trainer
    batches: Batches
    passes: Passes
    forward: Callable[[Any], Any]
    precision: Callable[[], AbstractContextManager[Any]]

    def __post_init__(self) -> None:
        self.model, self.loader = self.trainer.lightning_module, self.batches.loader
        self.ranks, self.device = self.loader.devices.ranks, self.trainer.strategy.root_device
        self.first, self.layers = self.loader.step, list(self.model.modules())
        self.training, self.logs = self.passes.backward is not None, Logs(self.layers, self.device)
        self.teacher = teacher_of(self.model) if self.training and not self.loader.devices.sharded else []
        # By virtual device: what its turn has logged, returned as its loss, and added to metrics.
        self._notes: dict[int, dict[str, Any]] = {}

    def run(self, first_batch: Any) -> Any:
        """Returns the output of the rank's first turn, with the loss of the whole batch."""
        with self.logs.captured(), unsynchronised(self.layers):
            self._metric_sums = MetricSums(self.layers)
            start, collected = ModelState(self.layers, self.teacher), Collected(self.layers)
            while not self._one_pass(first_batch, start):
                start.restore()
                collected.restore()
            if self.training and self.ranks.world_size > 1:
                start.follow_rank_zero(self.ranks, self.device)
        self.loader.begin_turn(self.first)

        rows = self.first.rows_by_device
        own = {index: notes for index, notes in self._notes.items() if index in rows}
        everyones = messages.all_gather(self.ranks, own, self.device, "the step's logs")
        self._metric_sums.finish([notes["sums"] for notes in everyones.values()], self.ranks.rank)
        with self.precision():
            self.logs.log({index: notes["logs"] for index, notes in everyones.items()}, rows)
        terms = mean_terms({index: notes["terms"] for index, notes in everyones.items()}, rows)
        return with_terms(self._output, terms)

    def _one_pass(self, first_batch: Any, start: ModelState) -> bool:
        """Returns whether it was the last that the step needs."""
        self.passes.begin()
        self.batches.evaluated.clear()
        after_first = None
        for step, loaded in zip(self.first.turns, self.loader.batches, strict=True):
            if self.training and step is not self.first:
                after_first = after_first or ModelState(self.layers, self.teacher)
                start.restore()
            self.loader.begin_turn(step)
            self._turn(step, self.batches.prepared(loaded, first_batch if step is self.first else None))
        if after_first:  # the model follows the first virtual device, as DDP's buffers follow rank zero
            after_first.restore()
        return self.passes.end()

    def _turn(self, step: Step, batch: Any) -> None:
        self.logs.calls = []
        self.loader.scope.exchange = self.passes.begin_turn(step)
        # As Lightning skips a script's step if the collate function returns None. A `Task` sees to that itself.
        is_skipped = self.training and step.emptied and self.loader.combination.is_one_dataloader
        before = None if step.weight else Collected(self.layers)
        output = None if is_skipped else self.forward(batch)
        self.passes.end_turn(step, output)
        if before:  # a placeholder counts for nothing
            before.restore()
        output = apply_to_collection(output, Tensor, lambda each: each.detach(), allow_frozen=True)
        is_scalar = isinstance(output, Tensor) and output.ndim == 0
        terms = terms_of(output) if self.training or is_scalar else {}
        self._notes[step.device] = {
            "logs": [*self.logs.calls],
            "terms": terms,
            "sums": self._metric_sums.take(),
        }
        if not (self.training or is_scalar or output is None):
            self.batches.keep_for_hooks(step, batch, output)
        if step is self.first:
            self._output = output
