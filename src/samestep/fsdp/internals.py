"""The private part of torch that sharding needs. `tests/sharding` fails if it changes."""

from torch import Tensor


def is_view(tensor: Tensor) -> bool:
    return tensor._is_view()
