"""All that passes between the server and a client."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor

Tensors = dict[str, Tensor]


@dataclass
class Message:
    """A request names a method of `Client` in `info["do"]`. A reply with an `info["error"]` is a failure."""

    info: dict[str, Any]  # what JSON can hold
    tensors: Tensors = field(default_factory=dict)  # shared weights, or sums of errors


Transport = Callable[[dict[int, Message]], dict[int, Message]]
"""Takes a request for each of some clients, and gives a reply for each."""
