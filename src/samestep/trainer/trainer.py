"""What makes one of Lightning's Trainers ours: its strategy and its loops get our methods for as long as they run.

Lightning has two packages, and users have subclasses of their own. So each of our classes is a mixin, and `_parts`
lists them all. Everything else, such as plugins, loggers and the launch of the ranks, stays Lightning's.
"""

from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import pytorch_lightning as pl
import torch
from pytorch_lightning.loggers.logger import DummyLogger, Logger
from pytorch_lightning.trainer.connectors.logger_connector.result import _ResultCollection

from samestep.errors import Stopped
from samestep.resume.loading import read
from samestep.resume.state import KEY, Checkpoint, TrainingState
from samestep.strategy.fetching import takes_iterator
from samestep.strategy.strategy import InLockstep, StepOptions
from samestep.system.devices import world
from samestep.system.devices.ranks import Ranks
from samestep.system.devices.virtual import VirtualDevices
from samestep.system.hooks import mixed_in, replaced, wrapped
from samestep.system.urls import local_path
from samestep.trainer.checkpointer import Checkpointer, Policy
from samestep.trainer.evaluation_loop import EvaluationLoop
from samestep.trainer.fit_loop import CountsBatches, EpochLoop, FitLoop, SkipsSteps
from samestep.trainer.loaders import KeepsSamplers, Loaders
from samestep.trainer.prediction_loop import PredictionLoop
from samestep.trainer.stopping import Stopping

_Trainer = pl.Trainer if TYPE_CHECKING else object


@dataclass
class Options(StepOptions):
    """What our Trainer needs beyond Lightning's arguments. A command fills it in. For a script, see `script.py`."""

    devices: VirtualDevices = VirtualDevices()
    policy: Policy = field(default_factory=Policy)
    state: TrainingState = field(default_factory=TrainingState)
    checkpointer: Checkpointer | None = None  # without one, a fit saves nothing
    stopping: Stopping = field(default_factory=Stopping)
    has_own_loaders: bool = True  # whether the datamodule is ours, and gives `Loader`s
    seed: int | None = None  # of the order of plain DataLoaders. By default that of `seed_everything`
    # By these a resume tells what has changed: see `conditions.py`.
    targets: Collection[str] = ()  # the config's classes and functions
    settings: dict[str, str] = field(default_factory=dict)  # those of a script that count as its code
    overridden: Sequence[str] = ()  # a script's choices that are not the run's, and have been accepted
    rounding: dict[str, object] = field(
        default_factory=dict
    )  # those of a command that may change the rounding
    # A federated client's fit counts from 0 in each round. These came before it.
    earlier_epochs: int = 0
    earlier_steps: int = 0
    # Under manual optimisation, a `Task` counts each batch as one step, and has its schedulers stepped for it.
    counts_batches: bool = False
    step_schedulers: Callable[[pl.Trainer, str], None] | None = None

    def fitting(self, trainer: Any) -> AbstractContextManager[None]:
        """Around a whole fit, with the launch of its ranks."""
        return nullcontext()

    def start(self, trainer: "ExactTrainer", ckpt_path: str | None) -> None:
        """Once the ranks have started, and before the user's `setup`. After this, all fields have their values."""

    def after_setup(self, trainer: "ExactTrainer") -> None:
        """Of a fit that saves, once it has its optimisers."""


class ExactTrainer(_Trainer):  # type: ignore[misc,valid-type]
    options: Options

    # These last for one call of `fit`, `validate`, `test` or `predict`.
    cleanup: ExitStack
    loaders: Loaders
    ranks: Ranks  # the real ones
    checkpointer: Checkpointer | None
    _given_path: str | None  # `ckpt_path`
    _is_repeating = False
    loggers: list[Logger]

    def _parts(self) -> list[tuple[object, type]]:
        epoch_loop = self.fit_loop.epoch_loop
        parts: list[tuple[object, type]] = [
            (self.strategy, InLockstep),
            (self.fit_loop, FitLoop),
            (epoch_loop, EpochLoop),
            (epoch_loop.automatic_optimization, SkipsSteps),
            (epoch_loop.val_loop, EvaluationLoop),
            (self.validate_loop, EvaluationLoop),
            (self.test_loop, EvaluationLoop),
            (self._data_connector, KeepsSamplers),
            (self._signal_connector, _LeavesSignals),
        ]
        if not takes_iterator(self.lightning_module.predict_step):
            parts.append((self.predict_loop, PredictionLoop))
        if self.options.counts_batches:
            parts.append((epoch_loop.manual_optimization, CountsBatches))
        return parts

    # Lightning calls these, in this order.

    def _fit_impl(self, *args: Any, **kwargs: Any) -> None:
        with (
            nullcontext()
            if is_a_search(self)
            else mixed_in(self._checkpoint_connector, _PrefersOurCheckpoint)
        ):
            super()._fit_impl(*args, **kwargs)

    def _run(self, model: pl.LightningModule, ckpt_path: Any = None, weights_only: bool | None = None) -> Any:
        if is_a_search(self):
            return super()._run(model, ckpt_path, weights_only)
        for loop in (self.fit_loop.epoch_loop, self.fit_loop.epoch_loop.val_loop):
            loop._results.clear()  # Lightning would refuse a name that was logged under another strategy
        with ExitStack() as cleanup:
            for part, mixin in self._parts():
                cleanup.enter_context(mixed_in(part, mixin))
            own = {
                "cleanup": cleanup,
                "loaders": Loaders(self),
                "checkpointer": None,
                "_given_path": ckpt_path,
            }
            of_strategy = {"trainer": self, "between": None, "loader": None, "batches": None}
            for owner, attributes in ((self, own), (self.strategy, of_strategy)):
                for name, value in attributes.items():
                    cleanup.enter_context(replaced(owner, name, value))
            if ckpt_path:
                cleanup.enter_context(wrapped(self.strategy, "load_checkpoint", _with_all_tensors))
            cleanup.callback(self.loaders.close)
            try:
                return super()._run(model, ckpt_path, weights_only)
            except Stopped:
                # Lightning takes a stopped rank's exit code for a failure, and would kill rank zero amid its upload.
                getattr(self.strategy.launcher, "procs", []).clear()
                raise

    def choose_devices(self) -> VirtualDevices:
        """The strategy asks once it has started the ranks."""
        self.ranks = Ranks(self.global_rank, self.world_size)
        self.options.start(self, self._given_path)
        if self.state.fn == "fit" and self.options.checkpointer:
            self.checkpointer = self.options.checkpointer
            self.checkpointer.attach(self)
        return self.options.devices

    def after_setup(self) -> None:
        """The strategy has placed the model and made the optimisers. `on_fit_start` comes next."""
        if self.checkpointer:
            self.options.after_setup(self)
            self.checkpointer.fit_state.before_fit_start()

    def _run_stage(self) -> Any:
        """For a fit, that is the sanity check and then `FitLoop.run`."""
        if not (checkpointer := self.checkpointer):
            return super()._run_stage()
        with checkpointer.opened():
            return super()._run_stage()

    def without_gradients(self, inference_mode: bool) -> AbstractContextManager[object]:
        """For an evaluation. A tensor that is made in inference mode does not tell whether a turn has changed it."""
        is_alone = self.options.devices.is_single and self.ranks.world_size == 1
        return torch.inference_mode() if inference_mode and is_alone else torch.no_grad()

    # A hook that a resume calls again logs nothing, and saves no checkpoint.

    @contextmanager
    def repeating(self, hook: str) -> Iterator[None]:
        loggers, self.loggers, self._is_repeating = self.loggers, [DummyLogger() for _ in self.loggers], True
        self.lightning_module._current_fx_name = hook  # by which `self.log` takes its defaults
        try:
            yield
        finally:
            self.loggers, self._is_repeating, self.lightning_module._current_fx_name = loggers, False, None

    @property
    def _results(self) -> _ResultCollection | None:
        return _ResultCollection(training=True) if self._is_repeating else super()._results

    def save_checkpoint(self, *args: Any, **kwargs: Any) -> None:
        if not self._is_repeating:
            super().save_checkpoint(*args, **kwargs)

    # To the user's code, the virtual devices seem to be those of one machine.

    @property
    def num_devices(self) -> int:
        return super().num_devices if world.is_real() else self.world_size

    @property
    def num_nodes(self) -> int:
        return super().num_nodes if world.is_real() else 1

    @property
    def local_rank(self) -> int:
        return self.global_rank if self._is_on_one_machine() else super().local_rank

    @property
    def node_rank(self) -> int:
        return 0 if self._is_on_one_machine() else super().node_rank

    def _is_on_one_machine(self) -> bool:
        """Where it can, `setup` keeps the real machines, so that it may copy data to each."""
        if world.is_real() or not isinstance(self.strategy, InLockstep):
            return False
        return self.strategy.in_step or not self.options.devices.are_the_ranks


def is_a_search(trainer: pl.Trainer) -> bool:
    """Whether Lightning's `Tuner` has called `fit`. That trains nothing, and stays Lightning's own."""
    return any(getattr(each, "_early_exit", False) for each in trainer.callbacks)  # type: ignore[attr-defined]


def _with_all_tensors(load: Callable[..., Checkpoint], path: Any, *args: Any, **kwargs: Any) -> Checkpoint:
    """A `ckpt_path` may be an index, whose tensors lie in a folder beside it."""
    checkpoint = load(path, *args, **kwargs)
    return read(local_path(path)) if "shards" in checkpoint.get(KEY, {}) else checkpoint


class _LeavesSignals:
    def register_signal_handlers(self) -> None:
        """Lightning's handler of SIGTERM runs a collective, which hangs. See `signals.py` for ours."""


class _PrefersOurCheckpoint:
    """A fit starts from `ckpt_path` only for as long as it has no checkpoint of its own."""

    trainer: ExactTrainer

    def _parse_ckpt_path(self, state_fn: str, ckpt_path: Any, **options: bool) -> Any:
        """Without one, Lightning would look for what `OnExceptionCheckpoint` or its SLURM handler has saved."""
        return ckpt_path and super()._parse_ckpt_path(state_fn, ckpt_path, **options)  # type: ignore[misc]

    def resume_start(self, checkpoint_path: Any = None, weights_only: bool | None = None) -> None:
        has_own = self.trainer.checkpointer and self.trainer.checkpointer.start
        super().resume_start(None if has_own else checkpoint_path, weights_only)  # type: ignore[misc]
