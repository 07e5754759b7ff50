"""The private parts of torch that sharding needs. `tests/fsdp` fails if they change."""

from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode as TorchDispatchMode


def is_view(tensor: Tensor) -> bool:
    return tensor._is_view()
