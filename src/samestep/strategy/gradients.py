"""The backward passes of a step's turns, up to the mean gradient that DDP would give every device."""

from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from pytorch_lightning import Trainer
from torch import Tensor

from samestep.system.devices.ordered_sum import OrderedSum, Spare
from samestep.system.devices.virtual import VirtualDevices

if TYPE_CHECKING:
    from samestep.fsdp.sharded import Sharded


@dataclass
class Expected:
    """What the earlier steps' backward passes were like. It lets gradients set out early, and changes no bit."""

    overlap: bool = True
    parameters: set[int] = field(default_factory=set)  # by their numbers
    meetings: int = 0  # the most that a step has had
    spare: Spare = field(default_factory=dict)


@dataclass
class Use:
    """What a rank tells the others of its sum: see `OrderedSum`."""

    is_sparse: dict[int, bool]
    late: bool


def parameters_of(trainer: Trainer) -> list[Tensor]:
    """The model's, and any others that its optimisers have."""
    groups = [group for optimizer in trainer.optimizers for group in optimizer.param_groups]
    optimized = [parameter for group in groups for parameter in group["params"]]
    return list(dict.fromkeys([*trainer.lightning_module.parameters(), *optimized]))


class Gradients:
    """One sum. Call `add` in each of the rank's turns, and give `result` every device's `use`."""

    def __init__(
        self,
        trainer: Trainer,
        parameters: list[Tensor],
        devices: VirtualDevices,
        expected: Expected,
        sharded: "Sharded | None" = None,
    ) -> None:
        self.trainer, self.parameters, self.devices, self.expected = trainer, parameters, devices, expected
        self._overlaps = expected.overlap and not sharded and devices.ranks.world_size > 1
        numbers = {n for n in expected.parameters if n < len(parameters) and self._overlaps}
        self._overlaps &= bool(numbers)
        self._sharded = sharded.new_sum(parameters, devices) if sharded else None
        self._sum = OrderedSum(parameters, devices, expected.spare, numbers)

    def add(
        self, turn: int, loss: object, weight: float, meetings: Callable[[], int], *args: Any, **kwargs: Any
    ) -> None:
        """Run backward on the loss, if it is one. `meetings()` counts those that the turn has passed."""
        precision, model = self.trainer.precision_plugin, self.trainer.lightning_module

        def backward(loss: Tensor) -> None:
            precision.backward(loss, model, self.trainer.optimizers[0], *args, **kwargs)

        if isinstance(loss, Tensor):
            loss = (loss if weight == 1 else loss * weight) / self.devices.count
            loss = loss / self.trainer.accumulate_grad_batches
            loss = scaler.scale(loss) if (scaler := getattr(precision, "scaler", None)) else loss
        if self._sharded:
            return self._sharded.add(backward, loss if isinstance(loss, Tensor) else None, turn)
        if isinstance(loss, Tensor):
            sends = self._overlaps and turn == self.devices.turns[-1] < self.devices.count
            with (
                self._sum.overlapping(lambda: meetings() >= self.expected.meetings)
                if sends
                else nullcontext()
            ):
                backward(loss)
        self._sum.add(turn)

    def before_meeting(self, number: int) -> None:
        """After the expected ones, a rank may have begun to send. All must, to keep one order, and do so again."""
        if self._overlaps and number >= self.expected.meetings:
            self._sum.send_the_rest()
            self._sum.late = True

    @property
    def is_under_way(self) -> bool:
        """Then this rank cannot begin the step again without the others."""
        return self._sum.late

    def use(self, turn: int) -> Use | None:
        """After `add`. The rank's last virtual device speaks for all its others."""
        if turn not in self.devices.own[-1:] and self.devices.own:
            return None
        if self._sharded:
            return Use(dict(self._sharded.is_sparse), late=False)
        self._sum.send_the_rest()
        return Use(self._sum.is_sparse, self._sum.late)

    def result(self, uses: list[Use | None], meetings: int = 0) -> list[tuple[Tensor, Tensor]]:
        """Each parameter that was used, with its gradient."""
        is_sparse = {number: sparse for use in uses if use for number, sparse in use.is_sparse.items()}
        if self._sharded:
            return self._sharded.result(is_sparse)
        expected, late = self.expected, any(use.late for use in uses if use)
        expected.overlap &= not late or meetings > expected.meetings
        expected.meetings = max(expected.meetings, meetings)
        trained = {
            n for n in expected.parameters if n < len(self.parameters) and self.parameters[n].requires_grad
        }
        expected.parameters = trained | is_sparse.keys()
        return self._sum.result(is_sparse, late)


def accumulate(gradients: list[tuple[Tensor, Tensor]]) -> None:
    for parameter, gradient in gradients:
        parameter.grad = gradient if parameter.grad is None else parameter.grad.add_(gradient)
