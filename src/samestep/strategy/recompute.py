"""A turn that waits holds its activations. Where memory is short it drops them, and computes them again later."""

import weakref
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext

import torch
from torch import Tensor

from samestep.system import memory


class Saved:
    """A tensor that autograd keeps for the backward pass. `stage` counts the meetings before it."""

    def __init__(self, tensor: Tensor, stage: int) -> None:
        self.tensor: Tensor | None = tensor.detach()
        self.stage = stage


class Activations:
    """Those of one turn. `stage()` counts the meetings that it has passed, and `run_again(stage)` runs its forward
    pass once more, up to the meeting that ends this stage.
    """

    def __init__(self, stage: Callable[[], int], run_again: Callable[[int], None]) -> None:
        self.stage, self.run_again = stage, run_again
        self._saved: list[weakref.ref[Saved]] = []  # the graph owns them

    def noted(self) -> AbstractContextManager[None]:
        """Around the forward pass."""
        return torch.autograd.graph.saved_tensors_hooks(self._pack, self._unpack)

    def drop(self) -> None:
        for reference in self._saved:
            if saved := reference():
                saved.tensor = None

    def _pack(self, tensor: Tensor) -> Saved:
        self._saved.append(weakref.ref(saved := Saved(tensor, self.stage())))
        return saved

    def _unpack(self, wanted: Saved) -> Tensor:
        if wanted.tensor is None:
            in_order = iter(self._saved)

            def refill(tensor: Tensor) -> Tensor | None:
                if (saved := next(in_order)()) and saved.stage == wanted.stage:
                    saved.tensor = tensor.detach()
                return None if saved else tensor.detach()  # the forward pass itself may go back through it

            with torch.enable_grad(), torch.autograd.graph.saved_tensors_hooks(refill, lambda tensor: tensor):
                self.run_again(wanted.stage)
        assert wanted.tensor is not None
        return wanted.tensor


def noted(activations: Activations | None) -> AbstractContextManager[None]:
    return activations.noted() if activations else nullcontext()


def free_bytes(device: torch.device) -> int:
    if device.type != "cuda":
        return memory.available()
    cached = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
    return torch.cuda.mem_get_info(device)[0] + cached


def is_short(before: int, now: int, turns: int) -> bool:
    """Whether so many more turns will not fit, if one has taken the free memory from `before` down to `now`."""
    return (before - now) * (turns + 1) > 0.8 * now  # the backward pass needs room too
