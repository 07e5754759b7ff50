"""What a run's bits depend on beyond its settings. A checkpoint keeps it, so that a resume can say if it differs."""

import logging
import platform
import re
from contextlib import suppress
from pathlib import Path

import numpy as np
import pytorch_lightning as pl
import torch

from samestep.system.devices.ranks import Ranks

log = logging.getLogger(__name__)


def described(device: torch.device, precision: str, ranks: Ranks) -> dict[str, str]:
    """On all ranks."""
    own = {
        "torch": torch.__version__,
        "Lightning": pl.__version__,
        "NumPy": np.__version__,
        "precision": precision,
    }
    if device.type == "cuda":
        own["device"] = torch.cuda.get_device_name(device)
        with suppress(RuntimeError):  # of one that does not fit torch, which a model may never use
            own["cuDNN"] = str(torch.backends.cudnn.version())
    else:
        own["device"] = _processor() if device.type == "cpu" else device.type
    everyones = ranks.all_gather(own)
    machine = {key: " and ".join(sorted({str(each.get(key)) for each in everyones})) for key in own}
    unlike = [f"{key} {machine[key]}" for key in own if machine[key] != own[key]]
    if unlike and ranks.rank == 0:
        log.warning(f"The ranks have {', '.join(unlike)}, so the bits may depend on which rank lies where.")
    return machine


def changes(earlier: dict[str, str], now: dict[str, str]) -> list[str]:
    return [f"{key} {earlier[key]} -> {now[key]}" for key in now if earlier.get(key, now[key]) != now[key]]


def warn_of_changes(earlier: dict[str, str], now: dict[str, str]) -> None:
    if changed := changes(earlier, now):
        log.warning(
            f"The run goes on with other hardware or libraries ({'; '.join(changed)}). It trains on the same "
            "batches, but its bits may differ from those of a run that had stayed."
        )


def processor_model() -> str:
    """Some kernels also go by the sizes of its caches."""
    return _of_the_processor("model name") or platform.machine()


def _processor() -> str:
    """Kernels are chosen by the vendor and by the vector instructions."""
    vendor = _of_the_processor("vendor_id") or platform.machine()
    return f"CPU ({vendor}, {torch.backends.cpu.get_cpu_capability()})"


def _of_the_processor(entry: str) -> str:
    with suppress(OSError):
        if found := re.search(rf"{entry}\s*: (.+)", Path("/proc/cpuinfo").read_text()):
            return found[1].strip()
    return ""
