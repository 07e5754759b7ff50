"""What a hook may do to a plain weight, and what would go wrong without any error for a sharded one."""

from collections.abc import Callable
from functools import cache
from typing import Any, TypeVar

from torch import Tensor
from torch.distributed.tensor import DTensor

from samestep.errors import UserError
from samestep.system import dtensors

T = TypeVar("T")


@cache
def guard_sharded_tensors() -> None:
    sharded: Any = DTensor
    sharded.data = property(vars(Tensor.__base__)["data"].__get__, _set_data)
    for name in ("item", "__float__", "__int__", "__bool__"):
        setattr(sharded, name, _of_whole_tensors(getattr(DTensor, name)))


def _set_data(tensor: Tensor, value: Tensor) -> None:
    """torch would keep the old values. `weight.data -= step` comes here too, and has changed them already."""
    if (
        not dtensors.is_sharded(value)
        or dtensors.local(value).data_ptr() != dtensors.local(tensor).data_ptr()
    ):
        raise UserError(
            "Under trainer.fsdp, `weight.data = value` would have no effect. Write `weight.data.copy_(value)`."
        )


def _of_whole_tensors(to_number: Callable[[DTensor], T]) -> Callable[[DTensor], T]:
    def checked(tensor: DTensor) -> T:
        if not all(placement.is_replicate() for placement in tensor.placements):
            raise UserError(
                "Under trainer.fsdp, this number, such as a weight's sum or norm, is only of one rank's rows. Let "
                "every rank call full_tensor() on it first."
            )
        return to_number(tensor)

    return checked
