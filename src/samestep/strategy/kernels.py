"""Deterministic kernels, and the failures of a step that have to do with them or with how its batch is cut."""

import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch

from samestep.data.loader import Loader
from samestep.errors import RunError, UserError


@contextmanager
def explained(loader: Loader, key: str) -> Iterator[None]:
    """`key` is how the user switches deterministic kernels off."""
    try:
        yield
    except Exception as error:
        count, sizes = loader.devices.count, loader.step.rows_by_device.values()
        if isinstance(error, torch.OutOfMemoryError) or "can't allocate memory" in str(error):
            way_out = (
                f"Start a run with virtual_devices={2 * count} or more, which takes the same global batch in "
                "smaller turns. If your batch size counts per device, lower it by the same factor."
            )
            if max(sizes) == 1:
                way_out = "virtual_devices cannot cut a batch finer. Try mixed precision or activation checkpointing."
            raise RunError(
                f"The device ran out of memory with {max(sizes)} rows at a time. {way_out}\n{error}"
            ) from error
        if operation := re.match(r"(.+?) does not have a deterministic implementation", str(error)):
            raise UserError(
                f"torch has no deterministic form of {operation[1]}, so this run could not be repeated. Use another "
                f"operation, or give up the same bits with {key}."
            ) from error
        if "Expected more than 1 value per channel" in str(error) and count > 1:
            raise UserError(
                f"Batch {loader.step.batch} has {sum(sizes)} rows for {count} virtual devices, and BatchNorm needs "
                "two on each. Raise the batch size or lower virtual_devices. If it is the last batch, drop it with "
                "sampler.drop_last=true."
            ) from error
        if not isinstance(error, RunError) and (len(set(sizes)) > 1 or len(sizes) < count):
            error.add_note(
                f"This batch gives its {count} virtual devices from {min(sizes)} to {max(sizes)} rows, or none. If "
                "the model needs even shares, drop the last batch and choose a batch size that they divide."
            )
        raise


@contextmanager
def deterministic_kernels() -> Iterator[None]:
    """torch's strict mode, unless the user has asked it only to warn: then its attention kernels stay as they were."""
    was_on, warns = (
        torch.are_deterministic_algorithms_enabled(),
        torch.is_deterministic_algorithms_warn_only_enabled(),
    )
    settings: Any = torch.utils.deterministic
    fills, benchmarks = settings.fill_uninitialized_memory, torch.backends.cudnn.benchmark
    os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
    torch.use_deterministic_algorithms(True, warn_only=was_on and warns)
    settings.fill_uninitialized_memory = torch.backends.cudnn.benchmark = False
    try:
        yield
    finally:
        torch.use_deterministic_algorithms(was_on, warn_only=warns)
        settings.fill_uninitialized_memory, torch.backends.cudnn.benchmark = fills, benchmarks
