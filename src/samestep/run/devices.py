"""Which devices `trainer.accelerator` and `trainer.devices` mean on this machine."""

import torch

from samestep.errors import UserError
from samestep.run.job import Config

MAX_CPU_RANKS = 256


def accelerator(trainer: Config) -> str:
    asked = trainer["accelerator"]
    if asked == "auto":
        return "cuda" if torch.cuda.device_count() else "cpu"
    return "cuda" if asked == "gpu" else str(asked)


def count(trainer: Config) -> int:
    """The number of ranks on this node."""
    kind, asked = accelerator(trainer), trainer["devices"]
    present = {"cuda": torch.cuda.device_count, "mps": torch.mps.device_count, "cpu": lambda: MAX_CPU_RANKS}[
        kind
    ]()
    if asked in ("auto", -1):
        asked = 1 if kind == "cpu" else max(1, present)
    if kind == "cpu" and (isinstance(asked, list) or asked > present):
        raise UserError(f"trainer.devices={asked} on the CPU must be a number of ranks, at most {present}.")
    if (max(asked) + 1 if isinstance(asked, list) else asked) > present:
        fewer = f"Lower trainer.devices to {present}, or use" if present else "Use"
        raise UserError(
            f"trainer.accelerator={trainer['accelerator']} with trainer.devices={trainer['devices']} asks for more "
            f"GPUs than the {present} that this machine has. {fewer} trainer.accelerator=cpu."
        )
    return len(asked) if isinstance(asked, list) else int(asked)


def precision(trainer: Config) -> str | int:
    """Lightning's precision, or for `mixed` the best one that the device has."""
    if trainer["precision"] != "mixed":
        return trainer["precision"]
    if accelerator(trainer) != "cuda":
        return "32-true"
    return "bf16-mixed" if torch.cuda.is_bf16_supported(including_emulation=False) else "16-mixed"
