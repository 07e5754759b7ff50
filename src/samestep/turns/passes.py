"""Backward in each turn, and the ranks' decision whether a step needs another pass.

`elastic/exchange.py` says why it may, and `elastic/ordered_sum.py` how the gradients are added.
"""

import logging
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from pytorch_lightning import Trainer
from torch import Tensor

from samestep.data.loader import Loader, Step
from samestep.elastic import messages
from samestep.elastic.exchange import Exchange
from samestep.elastic.ordered_sum import OrderedSum, Spare
from samestep.errors import UserError

if TYPE_CHECKING:
    from samestep.sharding.fsdp import Sharded
    from samestep.sharding.sums import ShardedSum

log = logging.getLogger(__name__)

NONDETERMINISM = 0.02  # relative. How far kernels that add in a varying order may move a value of 16 bits.


@dataclass
class Habits:
    """What earlier steps have shown of the model. None of it changes a result that could be repeated."""

    compiled: bool = False  # the compiler handles tensors in ways that `FirstMean` would take for a use
    overlap: bool = True  # whether gradients may be sent while backward is running
    tolerance: float = 0.0  # within which a second pass must repeat the first
    spare: Spare = field(default_factory=dict)


@dataclass
class _Report:
    """What a rank tells the others of a pass."""

    calls: bool = False  # whether it called `mean` or `gather`
    guessed: bool = False  # whether it had to guess their results
    one_mean: bool = True  # whether every loss was one `mean`
    late: bool = False  # see `OrderedSum`, as for the next
    is_sparse: dict[int, bool] = field(default_factory=dict)


class Passes:
    """Those of one step. In training, `backward(loss)` is Lightning's."""

    def __init__(
        self, trainer: Trainer, loader: Loader, habits: Habits, backward: Callable[[Tensor], None] | None
    ) -> None:
        self.trainer, self.devices, self.habits, self.backward = trainer, loader.devices, habits, backward
        rows = loader.step.rows_by_device
        self.rows, self.last = sum(rows.values()), loader.step.turns[-1]
        shares = {index: own / self.rows for index, own in rows.items()}
        self.exchange = Exchange(self.devices, shares, trainer.strategy.root_device)
        self.scaler = getattr(trainer.precision_plugin, "scaler", None)
        self.sharded = sharding_of(trainer, loader)
        self.parameters = _trained(trainer) if backward else []
        self.gradients: list[tuple[Tensor, Tensor]] = []  # each parameter that was used, with its sum
        self._accumulated = [parameter.grad for parameter in self.parameters]
        self._number = 0

    def begin(self) -> None:
        self._number += 1
        # Gradients that are being accumulated may still lie in the spare memory.
        spare = self.habits.spare if all(each is None for each in self._accumulated) else {}
        self._sum: OrderedSum | ShardedSum = (
            self.sharded.new_sum(self.parameters)
            if self.sharded
            else OrderedSum(self.parameters, self.devices, spare)
        )
        self._report, self.gradients = _Report(), []
        for parameter in self.parameters:
            parameter.grad = None
        # A sum's gradient is larger than a mean's, and would overflow at the loss scale that suits the mean.
        self.exchange.begin_pass(shortcut=bool(self.backward) and not (self.habits.compiled or self.scaler))

    def begin_turn(self, step: Step) -> Exchange:
        self.exchange.begin_turn(step.device)
        return self.exchange

    def end_turn(self, step: Step, output: Any) -> None:
        self._report.calls |= self.exchange.calls > 0
        self._report.guessed |= self.exchange.guessed
        if self.backward:
            self._go_back(step, output.get("loss") if isinstance(output, Mapping) else output, self.backward)
        self.exchange.end_turn()

    def _go_back(self, step: Step, loss: Any, backward: Callable[[Tensor], None]) -> None:
        """Run backward on this turn's loss, unless it rests on a guess, and add the gradients to the sum."""
        exchange, weight = self.exchange, step.weight
        total = exchange.sum_behind(loss)
        one_mean = total is not None or weight == 0
        if exchange.live and exchange.calls:
            one_mean = all(messages.agree_on(self.devices.ranks, "the loss", one_mean))
        self._report.one_mean &= one_mean
        is_usable = isinstance(loss, Tensor) and not (exchange.guessed and not one_mean)
        # A placeholder goes back only to take part in the others' exchanges.
        is_needed = is_usable and bool(weight or (exchange.awaited and not one_mean))
        if not self._sum.goes_back(is_needed, isinstance(loss, Tensor)):
            return
        if total is not None and one_mean:
            loss, weight = total / self.rows, int(weight > 0)
        else:
            # The weight goes on the gradients and not on the loss. So devices that compute the same global loss
            # get the very same gradient for it, and need no third pass.
            loss = loss / self.devices.count
        loss = loss / self.trainer.accumulate_grad_batches
        loss, weight = self.scaler.scale(loss) if self.scaler else loss, weight if is_needed else 0
        overlaps = self.habits.overlap and not self._report.guessed

        def may_send() -> bool:
            return overlaps and (one_mean or not exchange.awaited)

        self._sum.add(backward, loss, step.device, weight, step is self.last, may_send)

    def end(self) -> bool:
        """Returns whether this pass is the step's last, which is the same on all ranks. Then `gradients` are set."""
        own = self._report
        own.late, own.is_sparse = self._sum.late, self._sum.is_sparse
        if not own.guessed:  # others may have begun to send, and a GPU could wait for this rank to join them
            self._sum.send_the_rest()
        reports = messages.agree_on(self.devices.ranks, f"the end of pass {self._number}, {_state(own)}", own)
        one_mean = bool(self.backward) and own.calls and all(report.one_mean for report in reports)
        if one_mean or not own.guessed:
            is_sparse = {number: sparse for report in reports for number, sparse in report.is_sparse.items()}
            self.gradients = self._sum.result(is_sparse)
        if any(report.late for report in reports):
            self.habits.overlap = False
            return False
        if one_mean:
            factor = self.rows / self.exchange.end_shortcut()
            for _, gradient in self.gradients:
                gradient.mul_(factor)
        elif own.calls and not self.exchange.live and not self._confirmed():
            return False
        for parameter, earlier in zip(self.parameters, self._accumulated, strict=True):
            parameter.grad = earlier
        return True

    def _confirmed(self) -> bool:
        """Whether the pass has found the values that it assumed."""
        # Each pass settles at least one more call or its gradient. After that, only chance can differ.
        if self._number <= 2 * len(self.exchange.parts) + 2:
            return self.exchange.end_pass(self.habits.tolerance)
        if not self.exchange.end_pass(NONDETERMINISM):
            raise UserError(
                "What the model gives to samestep.mean or gather changes each time that a turn is run again, so "
                "it has a generator or other state of its own. Draw from the global generators and keep state "
                "in buffers, or use a device for each virtual one."
            )
        self.habits.tolerance = NONDETERMINISM
        log.warning("The model does not quite repeat its results. On a GPU, set deterministic=true for that.")
        return True


def sharding_of(trainer: Trainer, loader: Loader) -> "Sharded | None":
    return trainer.strategy.sharded if loader.devices.sharded else None  # type: ignore[attr-defined]


def _state(report: _Report) -> str:
    """All ranks must be in the same one."""
    return "having guessed" if report.guessed else "with calls" if report.calls else "without calls"


def _trained(trainer: Trainer) -> list[Tensor]:
    """The parameters that need gradients: the model's, and any others that its optimiser has."""
    optimized = [parameter for group in trainer.optimizers[0].param_groups for parameter in group["params"]]
    parameters = dict.fromkeys([*trainer.lightning_module.parameters(), *optimized])
    return [parameter for parameter in parameters if parameter.requires_grad]
