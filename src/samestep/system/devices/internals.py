"""The private parts of torch that virtual devices need. `tests/strategy/test_lockstep.py` fails if they change."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch._C import _distributed_c10d as c10d


@contextmanager
def registered(group: dist.ProcessGroup, backend: str, like: dist.ProcessGroup | None) -> Iterator[None]:
    """Make it known to torch. `new_group` will use the store of the real group `like`, if one is given."""
    world: Any = dist.distributed_c10d._world
    world.pg_map[group] = world.pg_map[like] if like else (backend, None)
    world.pg_group_ranks[group] = {rank: rank for rank in range(group.size())}
    c10d._register_process_group(group.group_name, group)  # compiled code finds it by its name
    try:
        yield
    finally:
        world.pg_map.pop(group, None)
        world.pg_group_ranks.pop(group, None)
        c10d._unregister_process_group(group.group_name)


def finished_work(result: list[Tensor]) -> dist.Work:
    future: torch.futures.Future[list[Tensor]] = torch.futures.Future()
    future.set_result(result)
    return c10d._create_work_from_future(future)
