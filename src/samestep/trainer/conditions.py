"""What a start's bits depend on beyond its checkpoint: the user's code, and what excuses a difference."""

from typing import TYPE_CHECKING

import torch
from pytorch_lightning import Trainer

from samestep.resume import machine
from samestep.resume.internals import is_compiled
from samestep.resume.state import TrainingState
from samestep.state.code import Code, edits

if TYPE_CHECKING:
    from samestep.trainer.trainer import ExactTrainer


class Conditions:
    """Make it on all ranks, before anything is restored. Rank zero's count for all."""

    def __init__(self, trainer: "ExactTrainer", hardware: dict[str, str]) -> None:
        self.code, self.rounding = trainer.ranks.on_rank_zero(lambda: _described(trainer))
        self.rounding |= hardware
        self._is_strict = self.rounding["deterministic"] == "True"
        sources = trainer.loaders.train.combination.sources if trainer.loaders.train is not None else []
        self.has_finished = has_finished(trainer.options.state, trainer)
        self.is_live = any(getattr(source.dataset, "is_live", False) for source in sources)

    def note_in(self, state: TrainingState) -> None:
        state.code, state.rounding = self.code, self.rounding

    def edits_since(self, state: TrainingState) -> list[str]:
        """An earlier release's checkpoint does not tell."""
        is_upgraded = state.rounding.get("samestep") != self.rounding["samestep"]
        return edits(state.code, self.code, is_upgraded) if state.rounding else []

    def excuses_since(self, state: TrainingState) -> list[str]:
        changes = machine.changes(state.rounding, self.rounding)
        return changes if self._is_strict else [*changes, "kernels that are not deterministic"]


def has_finished(state: TrainingState, trainer: Trainer) -> bool:
    """Whether a checkpoint leaves this Trainer nothing to train."""
    if not (at := state.position):
        return False
    epochs = -1 if trainer.max_epochs is None else trainer.max_epochs
    return state.stopping or 0 <= trainer.max_steps <= at.step or 0 <= epochs <= at.epoch


def _described(trainer: "ExactTrainer") -> tuple[dict[str, str], dict[str, str]]:
    options, code = trainer.options, Code(trainer, trainer.options.targets)
    groups = [group for optimizer in trainer.optimizers for group in optimizer.param_groups]
    rounding = {
        "processor": machine.processor_model(),
        "deterministic": options.deterministic and not torch.is_deterministic_algorithms_warn_only_enabled(),
        "compile": any(is_compiled(layer) for layer in trainer.lightning_module.modules()),
        "fused": any(group.get("fused") for group in groups),
        "max_epochs": trainer.max_epochs,  # the schedule may follow these two
        "max_steps": trainer.max_steps,
    }
    described = {name: str(value) for name, value in (rounding | options.rounding).items()}
    return code.own | options.settings, code.libraries | described
