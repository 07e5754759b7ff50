"""Which devices and precision the `trainer` settings mean on this machine."""

import torch

from samestep.config.settings import TrainerSettings
from samestep.errors import UserError

MAX_CPU_RANKS = 256


def accelerator(trainer: TrainerSettings) -> str:
    if trainer.accelerator == "auto":
        return "cuda" if torch.cuda.device_count() else "cpu"
    return "cuda" if trainer.accelerator == "gpu" else trainer.accelerator


def count(trainer: TrainerSettings) -> int:
    """The number of ranks on this node."""
    kind, asked = accelerator(trainer), trainer.devices
    present = MAX_CPU_RANKS if kind == "cpu" else (torch.cuda if kind == "cuda" else torch.mps).device_count()
    if isinstance(asked, str) or asked == -1:  # auto
        asked = 1 if kind == "cpu" else max(1, present)
    if kind == "cpu" and (isinstance(asked, list) or asked > present):
        raise UserError(f"trainer.devices={asked} on the CPU must be a number of ranks, at most {present}.")
    if (max(asked) + 1 if isinstance(asked, list) else asked) > present:
        fewer = f"Lower trainer.devices to {present}, or use" if present else "Use"
        raise UserError(
            f"trainer.accelerator={trainer.accelerator} with trainer.devices={trainer.devices} asks for more "
            f"GPUs than the {present} that this machine has. {fewer} trainer.accelerator=cpu."
        )
    return len(asked) if isinstance(asked, list) else asked


def precision(trainer: TrainerSettings) -> str | int | None:
    """Lightning's precision, or for `mixed` the best one that the device has."""
    if trainer.precision != "mixed":
        return trainer.precision
    if accelerator(trainer) != "cuda":
        return "32-true"
    return "bf16-mixed" if torch.cuda.is_bf16_supported(including_emulation=False) else "16-mixed"
