"""What a step in turns must know of the model. Finding it takes longer than checking that it still holds."""

import operator
from itertools import chain, compress
from typing import Any

from pytorch_lightning import Trainer

from samestep.strategy import internals
from samestep.strategy.gradients import parameters_of
from samestep.strategy.parts import Parts, is_writable, values_of
from samestep.system.digests import SCALARS


class Inventory:
    """`options` are those of `Parts`."""

    def __init__(self, trainer: Trainer, options: dict[str, bool]) -> None:
        self.trainer, self.options = trainer, options
        self.parts, self.parameters = self.find_parts(), parameters_of(trainer)
        self.layers = list(trainer.lightning_module.modules())
        containers = [*self.parts.holders.values(), *self.parts.containers.values()]
        containers += [each for layer in self.parts.layers for each in internals.registries_of(layer)]
        containers += [group["params"] for group in self._groups()]
        self._containers = list({id(each): each for each in containers}.values())
        self._dicts = [each for each in self._containers if isinstance(each, dict)]
        self._outline_then, self._entries_then = self._outline(), self._entries()
        self._values_then = list(values_of(self._dicts))

    def find_parts(self) -> Parts:
        return Parts(self.trainer.lightning_module, self.trainer.optimizers, **self.options)

    def still_holds(self, options: dict[str, bool]) -> bool:
        """Whether all the dicts and lists that it was read from hold the same objects. Numbers and text may differ."""
        if options != self.options or self._outline() != self._outline_then:
            return False
        if not all(map(operator.is_, self._entries(), self._entries_then)):
            return False
        then, now = self._values_then, list(values_of(self._dicts))
        changed = compress(zip(then, now, strict=True), map(operator.is_not, then, now))
        return all(isinstance(old, SCALARS) and isinstance(new, SCALARS) for old, new in changed)

    def _groups(self) -> list[dict[str, Any]]:
        return [group for optimizer in self.trainer.optimizers for group in optimizer.param_groups]

    def _outline(self) -> list[Any]:
        sizes = map(len, [*self._containers, *self.parts.too_long])
        traits = [(each.requires_grad, is_writable(each)) for each in self.parts.all_tensors]
        return [*map(id, self._groups()), *sizes, *traits]

    def _entries(self) -> list[object]:
        """The dicts' keys and the lists' entries."""
        return list(chain.from_iterable(self._containers))
