"""One of Lightning's steps, taken in turns by this rank's virtual devices."""

import logging
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from itertools import count
from typing import Any

from lightning_utilities.core.apply_func import apply_to_collection
from pytorch_lightning import Trainer
from torch import Tensor

from samestep.data.loader import Step
from samestep.elastic import messages
from samestep.elastic.exchange import Exchange
from samestep.elastic.ordered_sum import OrderedSum
from samestep.errors import UserError
from samestep.turns.batches import Batches, copied
from samestep.turns.logs import Logs, mean_terms, terms_of, with_terms
from samestep.turns.model_state import Collected, MetricSums, ModelState, broadcast_buffers, teacher_of

log = logging.getLogger(__name__)

NONDETERMINISM = 0.02  # relative. How far kernels that add in a varying order may move a value of 16 bits.


@dataclass
class Habits:
    """What earlier steps have shown of the model. None of it changes a result that could be repeated."""

    compiled: bool = False  # the compiler handles tensors in ways that `FirstMean` would take for a use
    overlap: bool = True  # whether gradients may be sent while backward is running
    tolerance: float = 0.0  # within which a second pass must repeat the first


@dataclass
class _Report:
    """What a rank tells the others of a pass."""

    calls: bool = False  # whether it called `mean` or `gather`
    one_mean: bool = True  # whether every loss was one `mean`
    backward: bool = False
    late: bool = False  # see `OrderedSum`, as for `used`
    used: dict[int, bool] = field(default_factory=dict)


@dataclass
class StepInTurns:
    """`forward(batch)` runs the model's step. In training, `backward(loss)` is Lightning's."""

    trainer: Trainer
    batches: Batches
    habits: Habits
    forward: Callable[[Any], Any]
    backward: Callable[[Tensor], None] | None = None

    def __post_init__(self) -> None:
        self.model, self.loader = self.trainer.lightning_module, self.batches.loader
        self.devices, self.device = self.loader.devices, self.trainer.strategy.root_device
        self.first, self.layers = self.loader.step, list(self.model.modules())
        self.rows = self.first.rows_by_device
        self.shares = {index: rows / sum(self.rows.values()) for index, rows in self.rows.items()}
        self.exchange = Exchange(self.devices, self.shares, self.device)
        self.logs = Logs(self.layers, self.device)
        self.scaler = getattr(self.trainer.precision_plugin, "scaler", None)
        optimized = [
            p for each in self.trainer.optimizers for group in each.param_groups for p in group["params"]
        ]
        everything = dict.fromkeys([*self.model.parameters(), *optimized] if self.backward else [])
        self.parameters = [parameter for parameter in everything if parameter.requires_grad]
        self.gradients: list[tuple[Tensor, Tensor]] = []  # each parameter that was used, with its sum

    def run(self, first_batch: Any, precision: Callable[[], AbstractContextManager[Any]]) -> Any:
        """Returns the output of the rank's first turn, with the loss of the whole batch."""
        accumulated = [parameter.grad for parameter in self.parameters]
        self._prepared = {self.first.device: first_batch}
        with self.logs.captured():
            self._start = ModelState(self.layers, teacher_of(self.model) if self.backward else [])
            self._metric_sums = MetricSums(self.layers)
            collected = Collected(self.layers)
            for number in count(1):
                if self._settles(self._one_pass(), number):
                    break
                self._start.restore()
                collected.restore()
            if self.first.device not in self.rows:
                collected.restore(metrics_only=True)
        self.loader.begin_turn(self.first)
        for parameter, gradient in zip(self.parameters, accumulated, strict=True):
            parameter.grad = gradient
        if self.backward and self.devices.ranks.world_size > 1:
            broadcast_buffers(self.layers, self.devices.ranks, self.device)

        own = {index: notes for index, notes in self._notes.items() if index in self.rows}
        everyones = messages.all_gather(self.devices.ranks, own, self.device, "the step's logs")
        self._metric_sums.finish([notes["sums"] for notes in everyones.values()], self.devices.ranks.rank)
        with precision():
            self.logs.log({index: notes["logs"] for index, notes in everyones.items()}, self.rows)
        terms = mean_terms({index: notes["terms"] for index, notes in everyones.items()}, self.rows)
        return with_terms(self._output, terms) if self.backward else self._output

    def _one_pass(self) -> _Report:
        report, turns = _Report(), self.first.turns
        self._sum = OrderedSum(self.parameters, self.devices)
        self._notes: dict[
            int, dict[str, Any]
        ] = {}  # what each turn has logged, returned and added to metrics
        for parameter in self.parameters:
            parameter.grad = None
        # A sum's gradient is larger than a mean's, and would overflow at the loss scale that suits the mean.
        self.exchange.begin_pass(shortcut=bool(self.backward) and not (self.habits.compiled or self.scaler))
        after_first = None
        for step, batch in zip(turns, self.loader.batches, strict=True):
            if self.backward and step is not self.first:
                after_first = after_first or ModelState(self.layers, teacher_of(self.model))
                self._start.restore()
            self._turn(step, batch, report, is_last=step is turns[-1])
        if after_first:  # buffers follow the first virtual device, as DDP's follow rank zero
            after_first.restore()
        report.late, report.used = self._sum.late, self._sum.used
        return report

    def _turn(self, step: Step, loaded: Any, report: _Report, is_last: bool) -> None:
        index, exchange = step.device, self.exchange
        self.loader.begin_turn(step)
        batch = self._prepared[index] if index in self._prepared else self.batches.prepared(loaded)
        self.loader.scope.exchange = exchange
        self.logs.calls = []
        exchange.begin_turn(index)
        output = self.forward(copied(batch))
        if exchange.calls or self.device.type == "cpu":  # on a GPU, keep it only if another pass is likely
            self._prepared[index] = batch
        report.calls |= exchange.calls > 0
        if self.backward:
            self._go_back(output, report, is_last)
        output = apply_to_collection(output, Tensor, lambda each: each.detach(), allow_frozen=True)
        exchange.end_turn()
        terms = terms_of(output) if self.backward else {}
        self._notes[index] = {"logs": [*self.logs.calls], "terms": terms, "sums": self._metric_sums.take()}
        if step is self.first:
            self._output = output

    def _go_back(self, output: Any, report: _Report, is_last: bool) -> None:
        """Run backward on this turn's loss, unless it rests on a guess, and add the gradients to the sum."""
        exchange, index, ranks = self.exchange, self.exchange.index, self.devices.ranks
        loss, has_rows = output.get("loss") if isinstance(output, Mapping) else output, index in self.rows
        total = exchange.sum_behind(loss)
        one_mean = total is not None or not has_rows
        if exchange.live and exchange.calls:
            one_mean = all(messages.agree_on(ranks, "the loss", one_mean))
        report.one_mean &= one_mean
        if not isinstance(loss, Tensor) or (exchange.guessed and not one_mean):
            return
        if not has_rows and (one_mean or not exchange.awaited):
            return  # a placeholder goes back only to take part in the others' exchanges
        # The loss is divided alike on all devices, and a share of the rows that differs weighs the gradients
        # afterwards. So devices that compute the same global loss get the very same gradient for it.
        weight = self.rows.get(index, 0) * self.devices.count / sum(self.rows.values())
        if total is not None and one_mean:
            loss, weight = total / sum(self.rows.values()), 1
        else:
            loss = loss / self.devices.count
        loss = loss / self.trainer.accumulate_grad_batches
        overlap = is_last and has_rows and self.habits.overlap and ranks.world_size > 1
        assert self.backward
        with (
            self._sum.sending(index, weight, lambda: one_mean or not exchange.awaited)
            if overlap
            else nullcontext()
        ):
            self.backward(self.scaler.scale(loss) if self.scaler else loss)
        self._sum.take(index, weight)
        report.backward = True

    def _settles(self, own: _Report, number: int) -> bool:
        """Whether pass `number` is the step's last. All ranks give the same answer."""
        reports = messages.agree_on(self.devices.ranks, "the step's end", own)
        used = {number: sparse for report in reports for number, sparse in report.used.items()}
        sums = self._sum.result(used) if any(report.backward for report in reports) else {}
        self.gradients = [(self.parameters[number], total) for number, total in sums.items()]
        if any(report.late for report in reports):
            self.habits.overlap = False
            return False
        if not any(report.calls for report in reports):
            return True
        if self.backward and all(report.one_mean for report in reports):
            factor = sum(self.rows.values()) / self.exchange.end_shortcut()
            for _, total in self.gradients:
                total.mul_(factor)
            return True
        if self.exchange.live:
            return True
        # Each pass settles at least one more call or its gradient. After that, only chance can differ.
        exhausted = number > 2 * len(self.exchange.parts) + 2
        if exhausted:
            self.habits.tolerance = NONDETERMINISM
        if self.exchange.end_pass(self.habits.tolerance):
            if exhausted:
                log.warning(
                    "The model's kernels do not repeat their results. For the same bits, set deterministic=true."
                )
            return True
        if exhausted:
            raise UserError(
                "What the model gives to samestep.mean or gather changes each time that a turn is run again, so "
                "it has a generator or other state of its own. Draw from the global generators and keep state "
                "in buffers, or use a device for each virtual one."
            )
        self.gradients = []
        return False
