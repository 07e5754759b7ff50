"""What a forward pass may change in a model, kept so that the next turn can start from the same state."""

from typing import Any, TypeGuard

import numpy as np
import torch
from torch import Tensor, nn
from torchmetrics import Metric

from samestep.elastic import messages
from samestep.elastic.ranks import Ranks
from samestep.turns import internals

_SENDABLE = (type(None), bool, int, float, str, np.generic, np.ndarray, Tensor)


class ModelState:
    """The buffers and attributes that each device would have for itself under DDP, as they are now."""

    def __init__(self, layers: list[nn.Module], frozen: list[Tensor]) -> None:
        layers = [layer for layer in layers if not isinstance(layer, Metric)]
        self._buffers = [internals.buffers_of(layer) for layer in layers]
        self._dicts = [(live, dict(live)) for live in (*self._buffers, *map(vars, layers))]
        self._frozen = [each for each in frozen if _writable(each)]
        buffers = dict.fromkeys(each for own in self._buffers for each in own.values() if _writable(each))
        self._tensors = [*self._frozen, *buffers]
        self._values = [torch.empty_like(each) for each in self._tensors]
        internals.copy_all(self._values, self._tensors)

    def restore(self) -> None:
        for live, kept in self._dicts:
            live.update(kept)
            for name in live.keys() - kept.keys():
                del live[name]
        internals.copy_all(self._tensors, self._values)

    def follow_rank_zero(self, ranks: Ranks, device: torch.device) -> None:
        """Give all ranks what has changed on rank zero since, which is the work of the first virtual device."""
        own = self._assigned()
        message = (own, self._changed_in_place()) if ranks.rank == 0 else ({}, {})
        assigned, changed = messages.broadcast(ranks, message, device)
        if ranks.rank == 0:
            return
        for number, name in own:
            live, kept = self._dicts[number]
            live[name] = kept.get(name, live[name])
        internals.copy_all(
            self._tensors, [changed.get(number, old) for number, old in enumerate(self._values)]
        )
        for (number, name), (value, on_cpu) in assigned.items():
            if isinstance(value, Tensor):
                value = value.to("cpu" if on_cpu else device, copy=True)
            self._dicts[number][0][name] = value

    def _assigned(self) -> dict[tuple[int, str], tuple[Any, bool]]:
        """The numbers and tensors that have been assigned, each with whether it is on the CPU."""
        found = {}
        for number, (live, kept) in enumerate(self._dicts):
            for name, value in live.items():
                is_new = name not in kept or value is not kept[name]
                if (
                    is_new
                    and isinstance(value, _SENDABLE)
                    and getattr(value, "layout", torch.strided) == torch.strided
                ):
                    found[number, name] = value, getattr(value, "is_cpu", True)
        return found

    def _changed_in_place(self) -> dict[int, Tensor]:
        """All buffers, as in DDP. Frozen parameters may be large, so they are compared first."""
        differing = [(now != old).any() for now, old in zip(self._frozen, self._values, strict=False)]
        differs = torch.stack(differing).tolist() if differing else []
        return {
            number: each
            for number, each in enumerate(self._tensors)
            if number >= len(differs) or differs[number]
        }


def teacher_of(model: nn.Module) -> list[Tensor]:
    """The frozen parameters, if they might be a moving average that the step updates, as in MoCo and BYOL.

    Far more of them than are trained are a backbone, which is not worth a copy.
    """
    frozen: list[Tensor] = [each for each in model.parameters() if not each.requires_grad]
    trained = sum(each.numel() for each in model.parameters() if each.requires_grad)
    return frozen if sum(each.numel() for each in frozen) <= 2 * trained else []


def _writable(tensor: Tensor | None) -> TypeGuard[Tensor]:
    """Sparse and expanded tensors are not, and so the model does not change them in place either."""
    if tensor is None or tensor.layout != torch.strided or tensor.is_inference():
        return False
    return all(stride or size <= 1 for stride, size in zip(tensor.stride(), tensor.shape, strict=True))
