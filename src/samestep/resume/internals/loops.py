"""Lightning's loops, their counters and their loaders.

Lightning's own restart guesses from its counters what has been done, and so drops validations and plateau
steps. Here its loops never learn that they resume: they begin an ordinary epoch and are moved forward in it.
"""

import math
import sys
from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack
from dataclasses import asdict, fields
from typing import Any

from pytorch_lightning import Trainer
from pytorch_lightning.trainer.connectors.data_connector import _parse_num_batches
from pytorch_lightning.trainer.states import RunningStage

from samestep.data.loader import Loader
from samestep.hooks import Wrapped, replaced, wrapped
from samestep.resume.position import Phase, Position


def take_over(trainer: Trainer) -> None:
    """Switch off what would break an exact stop."""
    # Its SIGTERM handler runs a collective, which hangs; its check of that flag waits for the device each step.
    trainer._signal_connector.register_signal_handlers = lambda: None  # type: ignore[method-assign]
    trainer.fit_loop.epoch_loop._broadcast_sigterm_tensor = lambda: None  # type: ignore[method-assign]
    _fetch_no_batch_ahead(trainer.fit_loop, "setup_data")
    for loop in (trainer.fit_loop.epoch_loop.val_loop, trainer.test_loop, trainer.predict_loop):
        _fetch_no_batch_ahead(loop, "reset")


def _fetch_no_batch_ahead(loop: Any, method: str) -> None:
    """Lightning would, from a loader without a length. Ours act on the batch that they yield, and know the last."""

    def select(lightnings: Callable[..., Any], *args: Any) -> Any:
        fetcher = lightnings(*args)
        if any(isinstance(loader, Loader) for loader in loop._combined_loader.flattened):
            fetcher.prefetch_batches = 0
        return fetcher

    def run(lightnings: Callable[[], None]) -> None:
        with wrapped(sys.modules[type(loop).__module__], "_select_data_fetcher", select):
            lightnings()

    if method not in vars(loop):
        setattr(loop, method, Wrapped(loop, method, run))


def around(trainer: Trainer, part: str, wrapper: Callable[..., Any]) -> AbstractContextManager[None]:
    """Within the block, Lightning calls `wrapper(run, *args)` for this part of a fit. No hook is around them."""
    fit, epoch = trainer.fit_loop, trainer.fit_loop.epoch_loop
    owner, name = {
        "train start": (fit, "on_run_start"),  # with all `on_train_start` hooks
        "train end": (fit, "on_run_end"),
        "train loaders": (fit, "setup_data"),
        "val loaders": (epoch.val_loop, "setup_data"),
        "epoch": (epoch, "on_run_start"),  # after all `on_train_epoch_start` hooks
        "epoch end": (fit, "on_advance_end"),
        "batch end": (trainer._logger_connector, "update_train_step_metrics"),  # after all its hooks
        "validation": (epoch.val_loop, "run"),
        "validation end": (epoch.val_loop, "on_run_end"),  # with the last two hooks of a validation
    }[part]
    return wrapped(owner, name, wrapper)


def counters(trainer: Trainer) -> dict[str, int]:
    loop = trainer.fit_loop.epoch_loop
    return {
        "epoch": trainer.current_epoch,
        "batch": loop.batch_progress.current.ready,
        "step": trainer.global_step,
        "batches_in_all": loop.total_batch_idx + 1,
        "logger_step": loop._batches_that_stepped,
    }


def position(trainer: Trainer, epoch: int, batch: int, phase: Phase) -> Position:
    return Position(phase=phase, **counters(trainer) | {"epoch": epoch, "batch": batch})


def set_counters(trainer: Trainer, values: dict[str, int]) -> None:
    fit, loop = trainer.fit_loop, trainer.fit_loop.epoch_loop
    steps: Any = loop.automatic_optimization.optim_progress.optimizer.step
    if not trainer.lightning_module.automatic_optimization:
        steps = loop.manual_optimization.optim_step_progress
    trackers = [
        (fit.epoch_progress.total, "epoch"),
        (fit.epoch_progress.current, "epoch"),
        (steps.total, "step"),
    ]
    trackers += [(loop.batch_progress.current, "batch"), (loop.batch_progress.total, "batches_in_all")]
    for tracker, name in trackers:
        for field in fields(tracker):
            setattr(tracker, field.name, values[name])
    loop._batches_that_stepped = values["logger_step"]


def move_to(trainer: Trainer, at: Position, length: int | None, on_arrival: Callable[[], None]) -> None:
    """Make the fit that is about to start go on from `at`, in an epoch that had this `epoch_length`.

    `on_arrival` runs once the epoch's start hooks have.
    """
    in_validation, once = at.phase in ("validation", "validated"), ExitStack()
    # At `max_steps` the epoch would not begin, and the last step's validation would be lost. So count one step too
    # few until it has begun.
    set_counters(trainer, asdict(at) | {"step": at.step - in_validation})

    def arrive(begin_epoch: Callable[[Any], None], fetcher: Any) -> None:
        once.close()
        loop = trainer.fit_loop.epoch_loop
        begin_epoch(fetcher)
        set_counters(trainer, asdict(at))
        fetcher.fetched = at.batch
        if at.batch and trainer.train_dataloader.combination.is_streamed:  # type: ignore[union-attr]
            follow_stream(trainer, at.batch, is_last=at.batch == length)
        fetcher.done = loop.batch_progress.is_last_batch = at.batch == fetcher.length
        on_arrival()
        if in_validation:  # do what follows the last batch: its validation, if that is not done, and so on
            loop._skip_next_val = at.phase == "validated"
            loop.on_advance_end(fetcher)

    once.enter_context(around(trainer, "epoch", arrive))


def count_a_batch_as_one_step(trainer: Trainer) -> None:
    """Under manual optimisation, Lightning counts each optimiser's steps."""
    loop: Any = trainer.fit_loop.epoch_loop.manual_optimization
    loop._on_before_step = loop._on_after_step = lambda: None
    on_run_end = loop.on_run_end

    def count() -> Any:
        loop.optim_step_progress.increment_ready()
        loop.optim_step_progress.increment_completed()
        return on_run_end()

    loop.on_run_end = count


def stepping_schedulers(trainer: Trainer) -> AbstractContextManager[None]:
    """Within the block, Lightning steps the schedulers under manual optimisation too."""

    def step(update: Callable[..., None], **options: Any) -> None:
        with replaced(trainer.lightning_module, "_automatic_optimization", True):
            update(**options)

    return wrapped(trainer.fit_loop.epoch_loop, "_update_learning_rates", step)


def skips_backward(trainer: Trainer) -> bool:
    """So it does in the epoch in which `StochasticWeightAveraging` renews BatchNorm's statistics."""
    return trainer.fit_loop._skip_backward


def loop_settings(trainer: Trainer) -> dict[str, str]:
    """Those that hooks are known to change."""
    names = [
        "accumulate_grad_batches",
        "gradient_clip_val",
        "max_epochs",
        "max_steps",
        "num_training_batches",
    ]
    names += ["limit_train_batches", "limit_val_batches", "check_val_every_n_epoch", "val_check_batch"]
    values = {name: getattr(trainer, name, None) for name in names} | {"backward": skips_backward(trainer)}
    return {f"trainer.{name}": str(value) for name, value in values.items()}


def _fetcher(trainer: Trainer) -> Any:
    return trainer.fit_loop._data_fetcher


def epoch_length(trainer: Trainer) -> int | None:
    """In batches, within `limit_train_batches`. With a stream, it is None until the last batch."""
    return _fetcher(trainer).length if _fetcher(trainer) else 0


def follow_length(trainer: Trainer, batches: int) -> None:
    """Lightning takes a loader's length once. It would cut a longer epoch short, and not validate a shorter one."""
    loop: Any = trainer.fit_loop
    limit = _parse_num_batches(RunningStage.TRAINING, batches, trainer.limit_train_batches)
    if [limit] != loop._combined_loader.limits:
        loop._combined_loader.limits, loop.max_batches = [limit], limit
        if isinstance(trainer.val_check_interval, float):
            trainer.val_check_batch = max(1, int(limit * trainer.val_check_interval))
        iter(loop._data_fetcher)


def begin_stream(trainer: Trainer) -> None:
    """An epoch that ends when `follow_stream` says so. Any length that Lightning has seen is an estimate."""
    loop: Any = trainer.fit_loop
    loop._data_fetcher.length, loop.max_batches = None, loop._combined_loader.limits[0]
    if isinstance(trainer.val_check_interval, float) and trainer.val_check_interval == 1:
        trainer.val_check_batch = math.inf  # which means after the last batch


def follow_stream(trainer: Trainer, batches: int, is_last: bool) -> None:
    """The loader has given so many batches in this epoch."""
    loop, limit = trainer.fit_loop, trainer.limit_train_batches
    is_limited = isinstance(limit, int) or limit < 1
    most = limit if isinstance(limit, int) else loop._combined_loader.limits[0]  # type: ignore[union-attr,index]
    if is_last or (is_limited and batches >= most):
        _fetcher(trainer).length = batches
    else:
        loop.max_batches = max(loop.max_batches, batches + 1)


def makes_loaders(trainer: Trainer, kind: str) -> bool:
    """Whether Lightning is about to ask for new ones. `kind` is "train" or "val"."""
    fit, val = trainer.fit_loop, trainer.fit_loop.epoch_loop.val_loop
    if kind == "train":
        return bool(fit._should_reload_train_dl)
    return val._combined_loader is None or val._should_reload_val_dl


def make_loaders(trainer: Trainer, kind: str) -> None:
    loop: Any = trainer.fit_loop if kind == "train" else trainer.fit_loop.epoch_loop.val_loop
    loop._combined_loader, trainer.validating = None, kind == "val"
    loop.setup_data()
    trainer.training = True
