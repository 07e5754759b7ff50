"""All use of torch's private parts. `tests/data/test_internals.py` fails when they change."""

from collections import OrderedDict
from typing import Any

from torch.utils.data import get_worker_info
from torch.utils.data._utils import pin_memory


def shut_down_workers(loader: Any) -> None:
    """End a DataLoader's persistent workers now, rather than when it is garbage-collected."""
    if loader._iterator is not None:
        loader._iterator._shutdown_workers()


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
