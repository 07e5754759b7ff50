"""All use of private parts of torch and Hugging Face. `tests/streams/test_internals.py` fails when they change."""

import sys
from contextlib import AbstractContextManager
from typing import Any

from torch.utils.data._utils import worker

from samestep.system.hooks import replaced


def as_worker(info: object) -> AbstractContextManager[None]:
    """Within the block, `get_worker_info()` returns this."""
    return replaced(worker, "_worker_info", info)


def is_split_by_node(dataset: object) -> bool:
    return (
        _is_hugging_faces(dataset) and getattr(dataset, "_distributed", None) is not None
    ) or _is_litdatas(dataset)


def undo_split_by_node(dataset: Any) -> None:
    """Hugging Face's `split_dataset_by_node`, and the ranks that litData has noted when it was made."""
    if _is_litdatas(dataset):
        dataset.distributed_env = type(dataset.distributed_env)(1, 0, 1)
    elif is_split_by_node(dataset):
        dataset._distributed = None


def _is_litdatas(value: object) -> bool:
    return type(getattr(value, "__dict__", {}).get("distributed_env")).__module__.startswith("litdata.")


def calling_package() -> str:
    """The one whose code has called the caller."""
    return sys._getframe(2).f_globals.get("__name__", "").partition(".")[0]


def has_shuffle_buffer(dataset: object) -> bool:
    """No `state_dict` of Hugging Face's has that buffer."""
    return "BufferShuffledExamplesIterable" in _hugging_faces_parts(dataset)


def takes_or_skips(dataset: object) -> bool:
    return bool({"TakeExamplesIterable", "SkipExamplesIterable"} & _hugging_faces_parts(dataset))


def _hugging_faces_parts(dataset: object) -> set[str]:
    """The names of the steps in any of its streams that `dataset` is or holds."""
    holders = [dataset, *getattr(dataset, "__dict__", {}).values()]
    holders += [each for holder in holders if isinstance(holder, list | tuple) for each in holder[:100]]
    parts = [
        each._ex_iterable for each in holders if _is_hugging_faces(each) and hasattr(each, "_ex_iterable")
    ]
    for part in parts:  # the list grows by each part's own
        parts += [part.ex_iterable] if hasattr(part, "ex_iterable") else getattr(part, "ex_iterables", [])
    return {type(part).__name__ for part in parts}


def _is_hugging_faces(value: object) -> bool:
    return type(value).__module__.startswith("datasets.")
