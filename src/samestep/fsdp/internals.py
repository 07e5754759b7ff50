"""The private parts of torch that sharding needs. `tests/fsdp` fails if they change."""

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor
from torch.optim.optimizer import _foreach_supported_types as known_to_optimizers
from torch.utils._foreach_utils import _foreach_supported_types as known_to_clipping


def is_view(tensor: Tensor) -> bool:
    return tensor._is_view()


class Swappable(Tensor):
    """It computes like a plain parameter. It has a DTensor's slots, so `swap_tensors` can exchange the two."""

    __slots__ = DTensor.__slots__
    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    def __new__(cls, values: Tensor, requires_grad: bool) -> "Swappable":
        return Tensor._make_subclass(cls, values, requires_grad)


# Or torch would choose other kernels for it on a GPU.
known_to_optimizers.append(Swappable)
known_to_clipping.append(Swappable)  # type: ignore[arg-type]
