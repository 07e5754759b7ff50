"""A checkpoint in memory."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from lightning_utilities.core.apply_func import apply_to_collection
from pytorch_lightning import Trainer
from torch import Tensor

from samestep import dtensors
from samestep.lightnings import acting_callbacks, has_hook
from samestep.resume.state import Checkpoint, TrainingState
from samestep.resume.values import copied

_EARLY_HOOKS = ["start", "model_eval", "epoch_start", "batch_start", "batch_end"]


@dataclass
class Snapshot:
    """It shares the weights and optimiser state, so it holds until the next step."""

    lightning: Checkpoint
    state: TrainingState
    _sums: list[Tensor] = field(default_factory=list)

    def outlast_validation(self, trainer: Trainer) -> None:
        """Copy what a validation could change. A hook may swap the weights for their average."""
        owners = [trainer.lightning_module, *acting_callbacks(trainer)]
        memo: dict[Any, Any] = {}
        if any(has_hook(owner, f"on_validation_{hook}") for owner in owners for hook in _EARLY_HOOKS):
            self.lightning = copied(self.lightning, memo)
            self.state.weights = copied(self.state.weights, memo)
        self.state.by_rank = copied(self.state.by_rank, memo)
        self._sums = self._add_up()

    def is_untouched(self) -> bool:
        """Whether no hook has changed its tensors since `outlast_validation`."""
        return all(map(torch.equal, self._sums, self._add_up()))

    def _add_up(self) -> list[Tensor]:
        tensors: list[Tensor] = []
        apply_to_collection([self.lightning, self.state.weights], Tensor, tensors.append)
        return sums(tensors)

    def take_modes(self, earlier: "Snapshot") -> None:
        """For one that was taken in a validation, when all layers are in eval mode."""
        own, before = self.state.by_rank["attributes"][0], earlier.state.by_rank["attributes"][0]
        for path in own:
            if path.endswith(".training"):
                own[path] = before.get(path, {"value": True, "in place": False})


def sums(tensors: Sequence[Tensor]) -> list[Tensor]:
    """They show a change as well as copies would, and take no memory and no wait for the device."""
    dense = [
        dtensors.local(each).detach()
        for each in tensors
        if each.layout == torch.strided and not each.is_quantized
    ]
    as_bits = {
        1: torch.uint8,
        2: torch.int16,
        4: torch.int32,
    }  # whose sums are exact, also where they overflow
    bits = [each.reshape(-1).view(as_bits.get(each.element_size(), torch.int64)) for each in dense]
    return [each.sum(dtype=each.dtype) for each in bits]
