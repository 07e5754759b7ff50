"""A checkpoint in memory."""

from dataclasses import dataclass
from typing import Any

from pytorch_lightning import Trainer

from samestep.resume.state import Checkpoint, TrainingState
from samestep.resume.values import copied
from samestep.system.lightnings import acting_callbacks, has_hook

_EARLY_HOOKS = ["start", "model_eval", "epoch_start", "batch_start", "batch_end"]


@dataclass
class Snapshot:
    """It shares the weights and optimiser state, so it holds until the next step."""

    lightning: Checkpoint
    state: TrainingState

    def outlast_validation(self, trainer: Trainer) -> None:
        """Copy what a validation could change. A hook may swap the weights for their average."""
        owners = [trainer.lightning_module, *acting_callbacks(trainer)]
        memo: dict[Any, Any] = {}
        if any(has_hook(owner, f"on_validation_{hook}") for owner in owners for hook in _EARLY_HOOKS):
            self.lightning = copied(self.lightning, memo)
            self.state.weights = copied(self.state.weights, memo)
        self.state.by_rank = copied(self.state.by_rank, memo)

    def take_modes(self, earlier: "Snapshot") -> None:
        """For one that was taken in a validation, when all layers are in eval mode."""
        own, before = self.state.by_rank["attributes"][0], earlier.state.by_rank["attributes"][0]
        for path in own:
            if path.endswith(".training"):
                own[path] = before.get(path, {"value": True, "in place": False})
