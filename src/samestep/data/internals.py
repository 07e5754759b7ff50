"""All use of torch's private parts. `tests/data/test_internals.py` fails when they change."""

from collections import OrderedDict
from typing import Any


def shut_down_workers(loader: Any) -> None:
    """End a DataLoader's persistent workers now, rather than when it is garbage-collected."""
    if loader._iterator is not None:
        loader._iterator._shutdown_workers()


def copy_layer_versions(state_dict: Any, copy: OrderedDict[Any, Any]) -> None:
    """A state dict carries each layer's version as an attribute, by which BatchNorm and others read it."""
    if hasattr(state_dict, "_metadata"):
        copy._metadata = state_dict._metadata  # type: ignore[attr-defined]
