"""Which default process group `torch.distributed` shows: the real ranks', or to the user's code another."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import torch.distributed as dist
from lightning_utilities.core.rank_zero import rank_zero_only

_beneath: list[tuple[Any, int]] = []  # the group and Lightning's rank before each `showing` that is open


def real_group() -> Any:
    """None in a process that has no other ranks."""
    return _beneath[0][0] if _beneath else dist.group.WORLD


def is_real() -> bool:
    return not _beneath or dist.group.WORLD is _beneath[0][0]


def shown_rank() -> int:
    """The one that `rank_zero_only` goes by."""
    return getattr(rank_zero_only, "rank", 0)


def show(group: dist.ProcessGroup | None, rank: int) -> None:
    """Within `showing`, go over to another."""
    dist.group.WORLD, rank_zero_only.rank = group, rank  # type: ignore[attr-defined]


@contextmanager
def showing(group: dist.ProcessGroup | None, rank: int) -> Iterator[None]:
    """With None, the block seems to run on a single device."""
    _beneath.append((dist.group.WORLD, shown_rank()))
    show(group, rank)
    try:
        yield
    finally:
        show(*_beneath.pop())


def showing_the_real() -> AbstractContextManager[None]:
    return showing(*_beneath[0]) if _beneath else showing(dist.group.WORLD, shown_rank())


def hidden() -> AbstractContextManager[None]:
    """For code that stock Lightning would run without a group. It cannot then keep the real one."""
    return showing(None, shown_rank())
