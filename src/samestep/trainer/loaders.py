"""The loops read the user's loaders through ours. Hooks go on finding the user's own in `trainer.train_dataloader`."""

import copy
from collections.abc import Callable, Iterator, Sized
from contextlib import suppress
from dataclasses import dataclass
from fractions import Fraction
from functools import partial
from importlib import import_module
from typing import TYPE_CHECKING, Any

from lightning_fabric.utilities.data import _set_sampler_epoch
from torch.utils.data import DataLoader

from samestep.data.dataloaders import (
    ConcatLoader,
    Conversion,
    convert,
    global_seed,
    is_plain,
    is_plainly_distributed,
    own_sampler,
    shards_by_rank,
)
from samestep.data.loader import Loader
from samestep.data.per_device import made_for_each
from samestep.data.source import is_stream, leaves, mapped
from samestep.errors import UserError
from samestep.strategy.strategy import require_a_device_each
from samestep.system import heartbeat
from samestep.system.devices import world
from samestep.system.devices.seeding import reseed
from samestep.system.hooks import mixed, wrapped
from samestep.system.lightnings import is_a, package_of
from samestep.trainer import internals

if TYPE_CHECKING:
    from samestep.trainer.trainer import ExactTrainer

Nested = Any  # a loader, or dicts and lists of them


class Loaders:
    """Ours, for one call of `fit`, `validate`, `test` or `predict`. An evaluation's may be a list."""

    def __init__(self, trainer: "ExactTrainer") -> None:
        self.trainer = trainer
        self.train: Loader | None = None
        self.val: Loader | list[Loader] | None = None
        self.test: Loader | list[Loader] | None = None
        self.predict: Loader | list[Loader] | None = None
        self._scale: Fraction | int = 0  # see `Conversion`. It is known once there are training loaders

    def set_up(self, loop: Any, kind: str, lightnings: Callable[[], None]) -> bool:
        """Run the loop's own `setup_data`, in which Lightning sees only lengths. Returns whether it made loaders."""
        given: list[Nested] = []
        hook, checkpointer = loop._data_source.dataloader, self.trainer.checkpointer

        def make() -> None:
            given.append(self._make(kind, hook))

        def lengths(request: Callable[[object], Nested], source: object) -> Nested:
            if source is not loop._data_source:  # the hook runs another Trainer
                return request(source)
            checkpointer.fit_state.making_loaders(kind, make) if checkpointer else make()
            return mapped(getattr(self, kind), lambda _, loader: _Length(loader))

        # Lightning's own request patches `DataLoader` for the hook, and leaves it so after an error.
        module = {"train": "fit_loop", "predict": "prediction_loop"}.get(kind, "evaluation_loop")
        with wrapped(
            import_module(f"{package_of(self.trainer)}.loops.{module}"), "_request_dataloader", lengths
        ):
            lightnings()
        if given:
            loop._combined_loader, loop._data_fetcher = (
                self._shown(kind, given[0], loop._combined_loader),
                None,
            )
        return bool(given)

    def tell_samplers(self, loop: Any, epoch: int) -> None:
        for loader in loop._combined_loader.flattened:
            _set_sampler_epoch(loader, epoch)

    def seed_after_training(self) -> None:
        """For the hooks that follow a batch, at a validation or an epoch's end."""
        if self.train:
            self.train.end_step()
            reseed(*self.train.key, "after", self.trainer.options.earlier_steps + self.trainer.global_step)

    def close(self, *kinds: str) -> None:
        for kind in kinds or ("train", "val", "test", "predict"):
            for _, loader in leaves(getattr(self, kind) or []):
                loader.close()

    def _make(self, kind: str, hook: Callable[[], Nested]) -> Nested:
        """Returns what the hook has, for the rank's first turn."""
        heartbeat.rest()
        self.close(kind)
        groups, training = self.trainer.strategy.between.groups, kind == "train"
        if self.trainer.options.state.sets_up_by_ranks or self.trainer.options.has_own_loaders:
            with world.showing_the_real():
                by_turn, reading = dict.fromkeys(groups.devices.turns, hook()), ""
        else:
            by_turn, reading = made_for_each(groups, hook)
        ours = given = next(iter(by_turn.values()))
        if self.trainer.options.has_own_loaders:
            if groups.read_in_setup:
                require_a_device_each(groups, warns=training)
        else:
            convert_all = self._for_training if training else self._for_evaluation
            ours = convert_all(dict(by_turn), self._differ_by_device(_flat(by_turn), reading, training))
        for _, loader in leaves(ours):
            loader.cannot_wait = self.trainer.options.stopping.cannot_wait
        setattr(self, kind, ours)
        return given

    def _for_training(self, by_turn: dict[int, Nested], differ: bool) -> Loader:
        sizes = [getattr(each, "batch_size", None) for each in _flat(by_turn)]
        self._scale = self._scale or self._scale_of(sizes)
        self.trainer.options.state.devices.batch_sizes = [size and int(size * self._scale) for size in sizes]
        return self._converted(by_turn, differ, training=True)

    def _for_evaluation(self, by_turn: dict[int, Nested], differ: bool) -> Loader | list[Loader]:
        for turn, loaders in by_turn.items():
            if is_a(loaders, "utilities.CombinedLoader") and internals.mode_of(loaders) == "sequential":
                by_turn[turn] = loaders.iterables
        if not isinstance(next(iter(by_turn.values())), dict | list | tuple):
            return self._converted(by_turn, differ, training=False)
        alike = zip(*([each for _, each in leaves(loaders)] for loaders in by_turn.values()), strict=True)
        return [
            self._converted(dict(zip(by_turn, each, strict=True)), differ, training=False) for each in alike
        ]

    def _differ_by_device(self, flat: list[Any], reading: str, training: bool) -> bool:
        """`reading` is a line of the hook that has read the rank, if any has."""
        groups, state = self.trainer.strategy.between.groups, self.trainer.options.state
        if groups.devices.count == 1 or all(map(_is_divided_anew, flat)):
            return False
        if groups.read_in_setup:
            require_a_device_each(groups, warns=training)
        if any(not is_plain(each) or is_stream(each.dataset) for each in flat):
            if reading or groups.read_in_setup:
                raise UserError(
                    f"A stream was made by code that reads its rank, at {reading or groups.read_in_setup}. Each "
                    "virtual device reads its own lane of it, and would miss samples. Make it whole on every rank."
                )
            return False
        if any(shards_by_rank(own_sampler(each)) for each in flat):  # one made outside the hook is dealt anew
            return bool(reading)
        is_cut = internals.splits_batches(self.trainer) or (state.sets_up_by_ranks and state.devices.fixed)
        return bool(reading or groups.read_in_setup) or not is_cut

    def _scale_of(self, sizes: list[int | None]) -> Fraction | int:
        """A script may divide a global batch size by its real devices, outside any hook."""
        state, ranks = self.trainer.options.state, self.trainer.ranks.world_size
        record = state.devices
        if not record.ranks:
            record.batch_sizes = record.batch_sizes or sizes
            record.ranks = record.count if state.sets_up_by_ranks else ranks
        now, then = (
            [size and size * count for size in each]
            for each, count in ((sizes, ranks), (record.batch_sizes, record.ranks))
        )
        return Fraction(ranks, record.ranks) if sizes != record.batch_sizes and now == then else 1

    def _converted(self, by_turn: dict[int, Nested], differ: bool, training: bool) -> Loader:
        trainer, options, cuts = self.trainer, self.trainer.options, internals.splits_batches(self.trainer)
        how = Conversion(
            options.devices,
            trainer.ranks,
            cuts,
            seed=global_seed() if options.seed is None else options.seed,
            training=training,
            cuts_again=cuts and options.state.cuts_parts_again,
            pads=options.state.pads_epochs,
            scale=self._scale or 1,
            model=trainer.lightning_module if options.state.reads_in_place else None,
        )
        loaders, mode, inner = _unpacked(by_turn[options.devices.turns[0]])
        own = {turn: _unpacked(each)[0] for turn, each in by_turn.items()} if differ else {}
        with world.showing_the_real():
            loader = convert(loaders, how, mode, inner, own)
        loader.repeat_first_epoch = bool(trainer.overfit_batches)
        return loader

    def _shown(self, kind: str, given: Nested, combined: Any) -> Any:
        """A `CombinedLoader` of the user's loaders, in place of the one of their lengths."""
        mode, ours = internals.mode_of(combined), getattr(self, kind)
        if is_a(given, "utilities.CombinedLoader"):
            given, mode = given.iterables, internals.mode_of(given)
        if self.trainer.options.has_own_loaders:
            return type(combined)(given, mode)
        is_zipped = isinstance(ours, Loader) and isinstance(given, dict | list | tuple)
        lengths = iter(ours.combination.sources if is_zipped else [each for _, each in leaves(ours)])
        shown = mapped(given, lambda _, each: _with_length(each, next(lengths)))
        # Lightning's advice on them, such as to use more workers.
        connector = import_module(f"{package_of(self.trainer)}.trainer.connectors.data_connector")
        stage = "train" if kind == "train" else "validate" if kind == "val" else kind
        for _, each in leaves(given):
            if isinstance(each, DataLoader):
                check = partial(connector._process_dataloader, self.trainer, self.trainer.state.fn)
                check(connector.RunningStage(stage), copy.copy(each))
        return type(combined)(shown, mode)


class KeepsSamplers:
    def _prepare_dataloader(self, dataloader: object, **_: object) -> object:
        """Lightning would put a `DistributedSampler` in it."""
        return dataloader


@dataclass
class _Length:
    """All that Lightning's `setup_data` gets of a loader. It would begin to read a stream."""

    loader: Loader

    def __len__(self) -> int:
        return 0 if self.loader.is_empty else len(self.loader)

    def __iter__(self) -> Iterator[Any]:
        return iter(())


class _Shortened:
    steps: Sized

    def __len__(self) -> int:
        return len(self.steps)


def _with_length(loader: Any, ours: Any) -> Any:
    """Under DDP, a loader's length is one device's. So if that differs, hooks get a copy that has it."""
    if not isinstance(loader, DataLoader) or is_stream(loader.dataset):
        return loader
    with suppress(TypeError):  # a sampler need not have a length
        if len(loader) != len(ours):
            loader = copy.copy(loader)
            loader.__class__, vars(loader)["steps"] = mixed(_Shortened, type(loader)), ours
    return loader


def _flat(by_turn: dict[int, Any]) -> list[Any]:
    """The DataLoaders of the rank's first turn."""
    return [each for _, each in leaves(_unpacked(next(iter(by_turn.values())))[0])]


def _is_divided_anew(loader: Any) -> bool:
    """Whether it takes its rank's part in a way that we undo."""
    if not is_plain(loader):
        return False
    if not is_stream(loader.dataset):
        return is_plainly_distributed(loader)
    from samestep.streams.copies import keeps_its_rank

    return keeps_its_rank(loader.dataset)


def _unpacked(loaders: Any) -> tuple[Any, str, str]:
    """Plain nested DataLoaders, with the `mode` and `inner` of a `Combination`."""
    if isinstance(loaders, ConcatLoader):
        return loaders.loaders, "concat", loaders.mode
    if is_a(loaders, "utilities.CombinedLoader"):
        return loaders.iterables, internals.mode_of(loaders), "min_size"
    return loaders, "max_size_cycle", "min_size"  # what nested loaders mean to Lightning
