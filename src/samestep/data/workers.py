"""A loader's worker processes: torch's DataLoader, made to outlast stop signals and to leave none behind."""

import atexit
import errno
import multiprocessing
import multiprocessing.util
import os
import sys
import tempfile
import warnings
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from lightning_utilities.core.apply_func import apply_to_collection
from torch.utils.data import DataLoader, Dataset

from samestep.data import internals
from samestep.errors import RunError
from samestep.system import failures, signals
from samestep.system.files import folder_for_sockets
from samestep.system.hooks import replaced


@dataclass
class Loading:
    """Loads `dataset[key]` for each key, in this process or in `Workers`."""

    dataset: Dataset[Any]
    start: Callable[[int], None]
    while_waiting: Callable[[], None]
    num_workers: int
    pin_memory: bool
    persistent: bool  # whether the workers stay from one `load` to the next
    options: dict[str, Any]  # further arguments of torch's DataLoader
    _workers: "Workers | None" = None

    def load(self, keys: Iterator[Any]) -> Iterator[Any]:
        dataset = _Pinnable(self.dataset) if self.pin_memory else self.dataset
        if not self.num_workers:
            loaded = (dataset[key] for key in keys)
            # A copy from unpinned memory waits for the device.
            return map(internals.pinned, loaded) if self.pin_memory else loaded
        if self._workers is None or not self.persistent:
            self.close()
            options = {"num_workers": self.num_workers, "pin_memory": self.pin_memory} | self.options
            self._workers = Workers(dataset, self.start, self.while_waiting, **options)
        return self._workers.load(keys)

    def close(self, at_once: bool = False) -> None:
        if self._workers is not None:
            self._workers.close(at_once)
        self._workers = None


@dataclass
class _Pinnable(Dataset[Any]):
    dataset: Dataset[Any]

    def __getitem__(self, key: Any) -> Any:
        about, data = self.dataset[key]
        return about, _pinnable(data)


def _pinnable(batches: Any) -> Any:
    """Pinning copies a tensor with its strides, and so fails on one whose elements share memory, as after `expand`."""

    def overlaps(tensor: torch.Tensor) -> bool:
        is_plain = tensor.layout == torch.strided and not tensor.is_nested
        return is_plain and any(
            size > 1 and not stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True)
        )

    found: list[bool] = []
    apply_to_collection(batches, torch.Tensor, lambda each: found.append(overlaps(each)), allow_frozen=True)
    if not any(found):
        return batches
    return apply_to_collection(
        batches, torch.Tensor, lambda each: each.contiguous() if overlaps(each) else each, allow_frozen=True
    )


class _Sampler:
    """A DataLoader's sampler cannot be swapped between passes, but its `keys` can."""

    keys: Iterator[Any]

    def __iter__(self) -> Iterator[Any]:
        return self.keys


class Workers:
    """They return `dataset[key]` for each key. `start(worker)` runs in each of them.

    While none delivers, `while_waiting` is called about once a second. It may raise, to give up.
    """

    def __init__(
        self,
        dataset: Dataset[Any],
        start: Callable[[int], None],
        while_waiting: Callable[[], None],
        **options: Any,
    ) -> None:
        self._sampler, self._while_waiting = _Sampler(), while_waiting
        options.setdefault("multiprocessing_context", "fork" if sys.platform == "linux" else "spawn")
        with warnings.catch_warnings(
            action="ignore"
        ):  # of more workers than cores, which is the user's choice
            self._loader = DataLoader(
                dataset,
                batch_size=None,
                sampler=self._sampler,
                collate_fn=_in_shared_memory,
                persistent_workers=True,
                worker_init_fn=partial(_start, start, os.getpid()),
                generator=torch.Generator(),
                **options,
            )
        self._are_running = False

    def load(self, keys: Iterator[Any]) -> Iterator[Any]:
        self._sampler.keys = keys
        if self._are_running:
            return iter(self._loader)
        _choose_folder_for_sockets()
        atexit.register(self.close)
        with signals.blocked(), warnings.catch_warnings(action="ignore"):
            try:
                loaded = iter(self._loader)
            except OSError as error:  # its queues' locks lie there too
                if error.errno == errno.ENOSPC and not error.filename:
                    internals.forget_half_made_iterator(error)
                    raise RunError(failures.SHARED_MEMORY_IS_FULL) from error
                raise
        self._are_running = True
        internals.supervise_waits(loaded, self._while_waiting)
        return loaded

    def close(self, at_once: bool = False) -> None:
        """No stop signal ends them, since they block those."""
        internals.shut_down_workers(self._loader, at_once)
        atexit.unregister(self.close)


def _choose_folder_for_sockets() -> None:
    """Tensors are handed over through a socket, in a folder that multiprocessing makes once and workers inherit."""
    with replaced(tempfile, "tempdir", folder_for_sockets()):
        multiprocessing.util.get_temp_dir()


def _in_shared_memory(value: Any) -> Any:
    """The queue would move them there in a thread, whose failure loses the batch and leaves the rank waiting."""
    if isinstance(value, torch.Tensor) and value.layout == torch.strided and not value.is_nested:
        value.share_memory_()
    elif isinstance(value, Mapping | list | tuple):
        for part in value.values() if isinstance(value, Mapping) else value:
            _in_shared_memory(part)
    return value


def _start(start: Callable[[int], None], parent_pid: int, worker: int) -> None:
    is_servers_child = multiprocessing.get_start_method() == "forkserver"
    signals.exit_with_parent(os.getppid() if is_servers_child else parent_pid)
    start(worker)
