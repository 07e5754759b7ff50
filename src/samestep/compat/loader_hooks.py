"""During a fit, a script's `train_dataloader` and `val_dataloader` give our loaders in place of its own."""

import logging
from collections.abc import Callable
from dataclasses import dataclass, field
from fractions import Fraction
from typing import Any

from samestep import pulse
from samestep.compat.loaders import (
    ConcatLoader,
    Conversion,
    convert,
    is_plainly_distributed,
    own_sampler,
    shards_by_rank,
)
from samestep.compat.per_device import made_for_each
from samestep.data.loader import Loader
from samestep.data.source import is_stream, leaves
from samestep.elastic import world
from samestep.errors import UserError
from samestep.lightnings import is_a
from samestep.resume.callback import ExactResume
from samestep.resume.internals import trainers
from samestep.streams.copies import keeps_its_rank
from samestep.turns.strategy import require_a_device_each

log = logging.getLogger(__name__)


@dataclass
class LoaderHooks:
    """`make()` is the script's own hook."""

    trainer: Any
    resume: ExactResume
    _scale: Fraction | int = 0  # see `Conversion`. It is known once there are training loaders
    _in_use: list[Loader] = field(default_factory=list)

    def for_training(self, make: Callable[[], Any], _: Any) -> Loader:
        by_turn, is_by_rank = self._made(make, training=True)
        sizes = [getattr(each, "batch_size", None) for each in _flat(by_turn)]
        self._scale = self._scale or self._scale_of(sizes)
        self.resume.state.devices.batch_sizes = [size and int(size * self._scale) for size in sizes]
        return self._converted(by_turn, is_by_rank, training=True)

    def for_validation(self, make: Callable[[], Any], _: Any) -> Loader | list[Loader]:
        by_turn, is_by_rank = self._made(make, training=False)
        for turn, loaders in by_turn.items():
            if is_a(loaders, "utilities.CombinedLoader") and trainers.mode_of(loaders) == "sequential":
                by_turn[turn] = loaders.iterables
        if not isinstance(next(iter(by_turn.values())), dict | list | tuple):
            return self._converted(by_turn, is_by_rank, training=False)
        alike = zip(*([each for _, each in leaves(loaders)] for loaders in by_turn.values()), strict=True)
        return [
            self._converted(dict(zip(by_turn, each, strict=True)), is_by_rank, training=False)
            for each in alike
        ]

    def close(self, training: bool | None = None) -> None:
        for loader in [each for each in self._in_use if training in (None, each.training)]:
            self._in_use.remove(loader)
            loader.close()

    def _made(self, make: Callable[[], Any], training: bool) -> tuple[dict[int, Any], bool]:
        """The script's loaders by turn, and whether they may differ between the virtual devices."""
        pulse.rest()
        self.close(training)
        groups, state = self.trainer.strategy.between.groups, self.resume.state
        if state.sets_up_by_ranks:
            with world.showing_the_real():
                by_turn, reading = dict.fromkeys(groups.devices.turns, make()), ""
        else:
            by_turn, reading = made_for_each(groups, make)
        flat = _flat(by_turn)
        if groups.devices.count == 1 or all(map(_is_divided_anew, flat)):
            return by_turn, False
        if groups.read_in_setup:
            require_a_device_each(groups, warns=training)
        if any(is_stream(getattr(each, "dataset", None)) for each in flat):
            if reading or groups.read_in_setup:
                raise UserError(
                    f"A stream was made by code that reads its rank, at {reading or groups.read_in_setup}. Each "
                    "virtual device reads its own lane of it, and would miss samples. Make it whole on every rank."
                )
            return by_turn, False
        if any(shards_by_rank(own_sampler(each)) for each in flat):  # one made outside the hook is dealt anew
            return by_turn, bool(reading)
        is_cut = trainers.splits_batches(self.trainer) or (state.sets_up_by_ranks and state.devices.fixed)
        return by_turn, bool(reading or groups.read_in_setup) or not is_cut

    def _scale_of(self, sizes: list[int | None]) -> Fraction | int:
        """A script may divide a global batch size by its real devices, outside any hook."""
        state, ranks = self.resume.state, self.resume.ranks.world_size
        record = state.devices
        if not record.ranks:
            record.batch_sizes = record.batch_sizes or sizes
            record.ranks = record.count if state.sets_up_by_ranks else ranks
        now, then = (
            [size and size * count for size in each]
            for each, count in ((sizes, ranks), (record.batch_sizes, record.ranks))
        )
        return Fraction(ranks, record.ranks) if sizes != record.batch_sizes and now == then else 1

    def _converted(self, by_turn: dict[int, Any], is_by_rank: bool, training: bool) -> Loader:
        state, cuts = self.resume.state, trainers.splits_batches(self.trainer)
        devices = self.trainer.strategy.between.groups.devices
        how = Conversion(
            devices,
            self.resume.ranks,
            cuts,
            cuts and state.cuts_parts_again,
            state.pads_epochs,
            self._scale or 1,
        )
        loaders, mode, inner = _unpacked(by_turn[devices.turns[0]])
        own = {turn: _unpacked(each)[0] for turn, each in by_turn.items()} if is_by_rank else {}
        with world.showing_the_real():
            loader = convert(loaders, how, self.resume, mode, inner, training, own)
        if self.trainer.overfit_batches:
            loader.overfit()
        self._in_use.append(loader)
        return loader


def _flat(by_turn: dict[int, Any]) -> list[Any]:
    """The DataLoaders of the rank's first turn."""
    return [each for _, each in leaves(_unpacked(next(iter(by_turn.values())))[0])]


def _is_divided_anew(loader: Any) -> bool:
    """Whether it takes its rank's part in a way that we undo."""
    dataset = getattr(loader, "dataset", None)
    return keeps_its_rank(dataset) if is_stream(dataset) else is_plainly_distributed(loader)


def _unpacked(loaders: Any) -> tuple[Any, str, str]:
    """Plain nested DataLoaders, with the `mode` and `inner` of a `Combination`."""
    if isinstance(loaders, ConcatLoader):
        return loaders.loaders, "concat", loaders.mode
    if is_a(loaders, "utilities.CombinedLoader"):
        return loaders.iterables, trainers.mode_of(loaders), "min_size"
    return loaders, "max_size_cycle", "min_size"  # what nested loaders mean to Lightning
