"""What a model collects over all turns: its torchmetrics objects, and the lists and dicts that it fills."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torchmetrics import Metric

from samestep.hooks import replaced
from samestep.turns import internals

_TORCHS_OWN = {*vars(nn.Module()), "_hparams", "_hparams_initial"}


class Collected:
    """All that as it is now, to undo a pass that does not count."""

    def __init__(self, layers: list[nn.Module]) -> None:
        metrics = [layer for layer in layers if isinstance(layer, Metric)]
        self._metrics = [
            (each, {name: _copied(value) for name, value in vars(each).items()}) for each in metrics
        ]
        attributes = [
            value for layer in layers for name, value in vars(layer).items() if name not in _TORCHS_OWN
        ]
        self._dicts = [
            (each, dict(each)) for each in attributes if isinstance(each, dict) and len(each) < 1000
        ]
        attributes += [value for _, kept in self._dicts for value in kept.values()]
        self._lists = [(each, len(each)) for each in attributes if type(each) is list]

    def restore(self, only_metrics: bool = False) -> None:
        for metric, kept in self._metrics:
            vars(metric).update({name: _copied(value) for name, value in kept.items()})
        if only_metrics:
            return
        for live, kept in self._dicts:
            live.clear()
            live.update(kept)
        for values, length in self._lists:
            del values[length:]


def _copied(value: Any) -> Any:
    """A metric adds to its tensors and lists in place."""
    return value.clone() if isinstance(value, Tensor) else value.copy() if type(value) is list else value


class MetricSums:
    """torchmetrics' sums of floats, which would round by how the turns are dealt.

    Each turn adds to zero. Rank zero then adds up all virtual devices' in order, and the others keep their zero.
    """

    def __init__(self, layers: list[nn.Module]) -> None:
        self.layers = layers
        self._before = self.take()

    def take(self) -> dict[tuple[int, str], Tensor]:
        """The sums so far, which start again from zero."""
        sums = {}
        for number, layer in enumerate(self.layers):
            for name in internals.float_sums(layer) if isinstance(layer, Metric) else ():
                sums[number, name] = getattr(layer, name)
                setattr(layer, name, torch.zeros_like(sums[number, name]))
        return sums

    def finish(self, by_device: list[dict[tuple[int, str], Tensor]], rank: int) -> None:
        totals = dict(self._before)
        for sums in by_device if rank == 0 else ():
            totals |= {key: totals[key] + value if key in totals else value for key, value in sums.items()}
        for (number, name), total in totals.items():
            setattr(self.layers[number], name, total)


@contextmanager
def unsynchronised(layers: list[nn.Module]) -> Iterator[None]:
    """A metric that is computed within a turn must not wait for other ranks, which may have fewer turns."""
    metrics = [layer for layer in layers if isinstance(layer, Metric)]
    with ExitStack() as stack:
        for metric in metrics:
            stack.enter_context(replaced(metric, "distributed_available_fn", lambda: False))
        yield
    for metric in metrics:
        internals.forget_result(metric)
