"""Which devices and precision the `trainer` settings mean on this machine."""

import os
import re

import torch

from samestep.config.settings import TrainerSettings
from samestep.errors import UserError
from samestep.system.devices.ranks import Ranks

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
    if kind == "cuda" and isinstance(asked, int) and sees_only_its_own():
        return asked
    if (max(asked) + 1 if isinstance(asked, list) else asked) > present:
        fewer = f"Lower trainer.devices to {present}, or use" if present else "Use"
        raise UserError(
            f"trainer.accelerator={trainer.accelerator} with trainer.devices={trainer.devices} asks for more "
            f"GPUs than the {present} that this machine has. {fewer} trainer.accelerator=cpu."
        )
    return len(asked) if isinstance(asked, list) else asked


def sees_only_its_own() -> bool:
    """Whether this is one of several ranks on a node that each see a single GPU, as under `--gpus-per-task=1`."""
    return int(os.environ.get("LOCAL_WORLD_SIZE", 1)) > 1 and torch.cuda.device_count() == 1


def take(trainer: TrainerSettings, ranks: Ranks) -> None:
    """Make this rank's GPU the current one, if it has any, and check that the installed torch can use it."""
    number = count(trainer)
    gpus = trainer.devices if isinstance(trainer.devices, list) else range(number)
    if accelerator(trainer) != "cuda":
        return
    local_rank = int(os.environ["LOCAL_RANK"]) if ranks.world_size > 1 else 0
    try:
        torch.cuda.set_device(0 if sees_only_its_own() else gpus[local_rank])
        major, minor = torch.cuda.get_device_capability()
    except RuntimeError as error:
        if "driver" not in str(error):
            raise
        raise _other_wheel(
            f"The NVIDIA driver is too old for this torch ({str(error).splitlines()[0]})"
        ) from None
    oldest = min((int(re.sub(r"\D", "", name)) for name in torch.cuda.get_arch_list()), default=0)
    if torch.version.cuda and 10 * major + minor < oldest:  # ROCm numbers its GPUs in another way
        gpu = torch.cuda.get_device_name()
        raise _other_wheel(f"The {gpu} is sm_{major}{minor}, and this torch needs sm_{oldest} or later")


def _other_wheel(problem: str) -> UserError:
    return UserError(
        f"{problem}. The build for CUDA 12.6 runs on sm_50 to sm_90, with driver 525 or later. Install it with\n"
        "  rm -r .venv && make setup TORCH_INDEX=https://download.pytorch.org/whl/cu126\n"
        "A later GPU needs driver 580. Or use trainer.accelerator=cpu."
    )


def require_alike(trainer: TrainerSettings, ranks: Ranks) -> None:
    """Once the ranks have met. Those with a loss scale and those without would average unlike gradients."""
    is_shared = accelerator(trainer) == "cuda" and sees_only_its_own()
    own = str(torch.cuda.get_device_properties(0).uuid) if is_shared else ranks.rank
    precisions, gpus = zip(*ranks.all_gather((precision(trainer), own)), strict=True)
    if len(set(gpus)) < len(gpus):
        raise UserError(
            "Several ranks have the same GPU. Start one for each GPU, or use trainer.accelerator=cpu."
        )
    if len(set(precisions)) > 1:
        other = next(number for number, each in enumerate(precisions) if each != precisions[0])
        raise UserError(
            f"trainer.precision={trainer.precision} means {precisions[0]} on rank 0 and {precisions[other]} on rank "
            f"{other}. Set trainer.precision=16-mixed, which every GPU has, or ask for GPUs of one kind."
        )


def precision(trainer: TrainerSettings) -> str | int | None:
    """Lightning's precision, or for `mixed` the best one that the device has."""
    if trainer.precision != "mixed":
        return trainer.precision
    if accelerator(trainer) != "cuda":
        return "32-true"
    return "bf16-mixed" if torch.cuda.is_bf16_supported(including_emulation=False) else "16-mixed"
