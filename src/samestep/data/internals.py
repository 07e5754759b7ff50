"""All use of torch's private parts. `tests/data/test_internals.py` fails when they change."""

import math
import threading
import traceback
from collections import OrderedDict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from pytorch_lightning.overrides.distributed import UnrepeatedDistributedSampler
from torch.utils.data import get_worker_info
from torch.utils.data._utils import pin_memory, signal_handling
from torch.utils.data.dataloader import _MultiProcessingDataLoaderIter


def shut_down_workers(loader: Any, at_once: bool = False) -> None:
    """End a DataLoader's persistent workers now. Unless `at_once`, they have a second to finish their batches."""
    if (iterator := loader._iterator) is None or iterator._shutdown:
        return
    if iterator._worker_pids_set:  # or torch would raise when one is killed
        signal_handling._remove_worker_pids(id(iterator))
        iterator._worker_pids_set = False

    def kill() -> None:
        for worker in iterator._workers:
            worker.kill()

    # torch would wait five seconds for each, and then send a SIGTERM that they block.
    (timer := threading.Timer(0 if at_once else 1, kill)).start()
    try:
        iterator._shutdown_workers()
    finally:
        timer.cancel()


def forget_half_made_iterator(error: BaseException) -> None:
    """The one whose constructor has raised this error would print another when it is garbage-collected."""
    for frame, _ in traceback.walk_tb(error.__traceback__):
        if isinstance(iterator := frame.f_locals.get("self"), _MultiProcessingDataLoaderIter):
            iterator._shutdown = True


def supervise_waits(iterator: Any, while_waiting: Callable[[], None]) -> None:
    """Call `while_waiting` once in each second in which the workers of a DataLoader's iterator deliver nothing.

    A worker's death then raises only within such a wait. Left alone, torch raises it from a signal handler, in the
    middle of whatever the rank does: a save, which seems to have failed, or a sample, which seems to be bad.
    """
    try_get_data = iterator._try_get_data

    def _try_get_data(timeout: float = 1) -> Any:
        for _ in range(math.ceil(timeout)):
            with _raising_at_a_death(iterator):
                answer = try_get_data(min(timeout, 1))
            if answer[0]:
                break
            while_waiting()
        return answer

    iterator._try_get_data, iterator._worker_pids_set = _try_get_data, False
    signal_handling._remove_worker_pids(id(iterator))


@contextmanager
def _raising_at_a_death(iterator: Any) -> Iterator[None]:
    """A wait needs torch's handler, as the rest of a batch that a killed worker was sending never comes."""
    signal_handling._set_worker_pids(id(iterator), tuple(worker.pid for worker in iterator._workers))
    try:
        signal_handling._error_if_any_worker_fails()  # since the last wait
        for worker in iterator._workers:
            if not worker.is_alive():  # torch overlooks one that multiprocessing has reaped
                raise RuntimeError(f"DataLoader worker (pid {worker.pid}) exited unexpectedly")
        yield
    finally:
        signal_handling._remove_worker_pids(id(iterator))


def show_worker(dataset: Any) -> None:
    """In a worker process, make `get_worker_info().dataset` the user's data set."""
    if (info := get_worker_info()) is not None:
        object.__setattr__(info, "dataset", dataset)  # it is frozen


def pinned(batch: Any) -> Any:
    """As a DataLoader pins it, which includes objects with a `pin_memory` method."""
    return pin_memory.pin_memory(batch)


def copy_layer_versions(state_dict: Any, copy: OrderedDict[Any, Any]) -> None:
    """A state dict carries each layer's version as an attribute, by which BatchNorm and others read it."""
    if hasattr(state_dict, "_metadata"):
        copy._metadata = state_dict._metadata  # type: ignore[attr-defined]


def is_for_prediction(sampler: object) -> bool:
    """Whether Lightning has chosen this sampler for `Trainer.predict`, in which no sample may come twice."""
    return isinstance(sampler, UnrepeatedDistributedSampler)
