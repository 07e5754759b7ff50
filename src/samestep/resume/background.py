"""Writing a checkpoint while training goes on: a copy of the state, and a thread that writes it."""

import logging
import os
import threading
from collections.abc import Callable, Hashable
from concurrent.futures import Future
from typing import Literal, TypeVar

import torch
from torch import Tensor

from samestep.resume.values import memory_key, with_tensors
from samestep.system import dtensors, memory

log = logging.getLogger(__name__)

T = TypeVar("T")
Background = bool | Literal["auto"]


class Copies:
    """Memory on the CPU for one copy of the state. It is kept, since new memory takes longer to touch than to fill."""

    def __init__(self) -> None:
        self._tensors: dict[str, Tensor] = {}  # by their places in the state
        self._has_warned = False

    def of(self, state: T, background: Background) -> T | None:
        """A copy of `state`, which overwrites the last. None if it is not wanted, or for `auto` if it would not fit."""
        if background == "auto" and not self.has_room_for(state):
            if not self._has_warned:
                self._has_warned = True
                log.warning(
                    f"Training waits for each save, as a copy of the state would take {self._needed(state) / 1e9:.1f} "
                    f"GB of the {memory.available() / 1e9:.1f} that are free. resume.background=true makes the copy "
                    "all the same."
                )
            return None
        if not background:
            return None
        earlier, self._tensors, made = self._tensors, {}, dict[Hashable, Tensor]()

        def copy(place: str, tensor: Tensor) -> Tensor:
            if (key := memory_key(tensor)) not in made:
                if _fits(spare := earlier.pop(place, None), tensor):
                    dtensors.local(spare).copy_(dtensors.local(tensor).detach())
                else:
                    spare = tensor.detach().to("cpu", copy=True)
                assert spare is not None
                made[key] = self._tensors[place] = spare
            return made[key]

        return with_tensors(state, copy)

    def has_room_for(self, state: object) -> bool:
        """The copies of all the node's ranks may take half of its free memory."""
        return not (needed := self._needed(state)) or needed <= memory.available() / 2

    def _needed(self, state: object) -> int:
        sizes: dict[Hashable, int] = {}

        def note(place: str, tensor: Tensor) -> None:
            is_new = tensor.layout == torch.strided and not _fits(self._tensors.get(place), tensor)
            sizes.setdefault(memory_key(tensor), dtensors.local(tensor).nbytes if is_new else 0)
            sharded.append(dtensors.is_sharded(tensor))

        sharded: list[bool] = []
        with_tensors(state, note)
        return sum(sizes.values()) * (int(os.environ.get("LOCAL_WORLD_SIZE", 1)) if any(sharded) else 1)


def _fits(spare: Tensor | None, tensor: Tensor) -> bool:
    if spare is None or not spare.layout == tensor.layout == torch.strided or tensor.is_quantized:
        return False
    return (spare.shape, spare.dtype, spare.stride()) == (tensor.shape, tensor.dtype, tensor.stride())


def start(work: Callable[[], T], in_a_thread: bool, after: Future[T] | None = None) -> Future[T]:
    """Do `work` in a thread or else at once, as soon as `after` has succeeded. The future holds any failure."""
    future: Future[T] = Future()

    def run() -> None:
        try:
            if after:
                after.result()
            future.set_result(work())
        except BaseException as error:
            future.set_exception(error)
            if not isinstance(error, Exception):  # Ctrl-C must not wait until somebody asks for the result
                raise

    if in_a_thread:  # not an executor's, for which Python would wait at its exit even if the disk hangs
        threading.Thread(target=run, daemon=True).start()
    else:
        run()
    return future
