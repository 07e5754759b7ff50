"""torchmetrics gathers a list entry by entry, and so needs as many entries on each rank.

Lightning repeats samples to make it so. Here each counts once, so the ranks' lists may differ in length.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from itertools import zip_longest
from typing import Any

import torch
from pytorch_lightning.utilities import move_data_to_device
from torchmetrics import Metric
from torchmetrics.utilities.data import dim_zero_cat

from samestep.strategy import internals
from samestep.system.devices.ranks import Ranks

_NONE = object()


@contextmanager
def gathering_uneven_lists() -> Iterator[None]:
    """For every metric, wherever it is kept and whenever it is made."""
    their_sync = Metric.sync

    def sync(metric: Metric, *args: Any, **kwargs: Any) -> None:
        with internals.gathering_by(metric, partial(_gather, metric)):
            their_sync(metric, *args, **kwargs)

    Metric.sync = sync  # type: ignore[method-assign,assignment]
    try:
        yield
    finally:
        Metric.sync = their_sync  # type: ignore[method-assign]


def _gather(metric: Metric, their_gather: Callable[..., None], *args: Any, **kwargs: Any) -> None:
    ranks, reductions = Ranks.world(), internals.reductions(metric)
    states = {name: getattr(metric, name) for name in reductions}
    lengths = tuple(len(state) for state in states.values() if isinstance(state, list))
    is_of_all_ranks = metric.process_group is None and kwargs.get("process_group") is None
    if not (lengths and is_of_all_ranks) or len(set(ranks.all_gather(lengths))) == 1:
        return their_gather(*args, **kwargs)
    by_rank = move_data_to_device(ranks.all_gather(move_data_to_device(states, "cpu")), metric.device)
    for name, reduce in reductions.items():
        parts = [each[name] for each in by_rank]
        if not isinstance(states[name], list):
            joined = torch.cat(parts) if reduce is dim_zero_cat and parts[0].ndim else torch.stack(parts)
            setattr(metric, name, joined if reduce in (None, dim_zero_cat) else reduce(joined))
            continue
        if reduce is not dim_zero_cat:  # in the order that torchmetrics gives them
            parts = [
                [entry for entry in entries if entry is not _NONE]
                for entries in zip_longest(*parts, fillvalue=_NONE)
            ]
        entries = [entry for part in parts for entry in part]
        setattr(metric, name, reduce(entries) if reduce and entries else entries)
