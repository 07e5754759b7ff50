"""What a model collects over all turns: its torchmetrics objects, and the lists and dicts that it fills."""

from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import Any, Self, TypeVar

import torch
from torch import Tensor, nn
from torchmetrics import Metric

from samestep.strategy import internals
from samestep.strategy.parts import MOST_ENTRIES, TORCHS_OWN
from samestep.system.devices.lockstep import Lockstep, running
from samestep.system.devices.rows import current
from samestep.system.hooks import replaced, wrapped

T = TypeVar("T")
Sums = dict[tuple[int, str], Tensor]  # by the number of a metric, and the name of its state


class Collected:
    """All that as it is now, to undo a turn that does not count."""

    def __init__(self, layers: list[nn.Module]) -> None:
        metrics = [layer for layer in layers if isinstance(layer, Metric)]
        self._metrics = [
            (each, {name: _copied(value) for name, value in vars(each).items()}) for each in metrics
        ]
        attributes = [
            value for layer in layers for name, value in vars(layer).items() if name not in TORCHS_OWN
        ]
        self._dicts = [
            (each, dict(each)) for each in attributes if isinstance(each, dict) and len(each) < MOST_ENTRIES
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


def _copied(value: object) -> object:
    """A metric adds to its tensors and lists in place."""
    return value.clone() if isinstance(value, Tensor) else value.copy() if type(value) is list else value


class MetricSums:
    """torchmetrics' sums of floats, which would round by how the turns are dealt. Use it around a step.

    Each turn adds to zero. Rank zero then adds up all virtual devices' in order, and the others keep their zero.
    """

    def __init__(self, metrics: list[Metric], step: Lockstep, before_acting: Callable[[str], None]) -> None:
        self.metrics, self.step, self._before_acting = metrics, step, before_acting
        self.by_turn: dict[int, tuple[Sums, list[Any]]] = {}  # with each metric's value on the turn's batch
        self._cleanup, self._is_inside = ExitStack(), False  # of a metric's own method
        self._outcomes: dict[int, object] = {}  # by meeting

    def __enter__(self) -> Self:
        self._totals = self._take()
        for metric in self.metrics:
            self._cleanup.enter_context(replaced(metric, "distributed_available_fn", self._is_among_ranks))
            self._cleanup.enter_context(wrapped(metric, "compute", partial(self._compute, metric)))
            self._cleanup.enter_context(wrapped(metric, "reset", partial(self._reset, metric)))
            self._cleanup.enter_context(wrapped(metric, "forward", self._forward))
        return self

    def __exit__(self, *_: object) -> None:
        self._cleanup.close()
        self._put(self._totals)
        for metric in self.metrics:
            internals.forget_result(metric)

    def _is_among_ranks(self) -> bool:
        return not running() and self.step.devices.ranks.world_size > 1

    def _take(self) -> Sums:
        """The sums so far, which start again from zero."""
        sums = {}
        for number, metric in enumerate(self.metrics):
            for name in internals.float_sums(metric):
                sums[number, name] = getattr(metric, name)
                setattr(metric, name, torch.zeros_like(sums[number, name]))
        return sums

    def _put(self, sums: Sums) -> None:
        for (number, name), value in sums.items():
            setattr(self.metrics[number], name, value)

    def enter(self, turn: int) -> None:
        sums, values = self.by_turn.pop(turn, ({}, []))
        self._put(sums)
        for metric, value in zip(self.metrics, values, strict=False):
            internals.set_step_value(metric, value)

    def leave(self, turn: int) -> None:
        self.by_turn[turn] = self._take(), [internals.step_value(metric) for metric in self.metrics]

    def of(self, turn: int) -> Sums:
        return self.by_turn[turn][0]

    def finish(self, by_device: list[Sums]) -> None:
        if self.step.devices.ranks.rank == 0:
            for sums in by_device:
                for key, value in sums.items():
                    self._totals[key] = self._totals[key] + value if key in self._totals else value

    @torch.compiler.disable
    def _forward(self, forward: Callable[..., T], *args: Any, **kwargs: Any) -> T:
        """It resets the metric for the value of one batch, and then puts the states back."""
        with replaced(self, "_is_inside", True):
            return forward(*args, **kwargs)

    @torch.compiler.disable
    def _compute(self, metric: Metric, compute: Callable[[], object]) -> object:
        internals.forget_result(metric)
        is_shared = running() and internals.would_synchronise(metric)
        return self._once(metric, "compute", compute) if is_shared else compute()

    @torch.compiler.disable
    def _reset(self, metric: Metric, reset: Callable[[], None]) -> None:
        if self._is_inside or not running():
            return reset()
        if internals.would_synchronise(metric):
            return self._once(metric, "reset", reset)
        self._totals = {key: each for key, each in self._totals.items() if self.metrics[key[0]] is not metric}
        reset()

    def _once(self, metric: Metric, name: str, method: Callable[[], Any]) -> Any:
        """Within a step, that is a collective. The rank's first turn does it for all."""
        step, what = self.step, f"{type(metric).__name__}.{name}"
        own, meeting, rows = self._take(), step.passed[step.turn], current()
        by_device = step.meet(what, own if rows and not rows.padding else {})
        if meeting not in self._outcomes:
            self._before_acting(what)
            self.finish(by_device)
            self._put(self._totals)
            internals.forget_result(metric)
            with step.outside():
                self._outcomes[meeting] = method()
            self._totals = self._take()
        return self._outcomes[meeting]
