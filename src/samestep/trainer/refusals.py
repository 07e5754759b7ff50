"""What a script may ask of Lightning, and our Trainer cannot give. It says so before training."""

import logging
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from types import TracebackType
from typing import Any

import pytorch_lightning as pl

from samestep.errors import RunError, UserError
from samestep.system.lightnings import is_a
from samestep.trainer import internals

log = logging.getLogger(__name__)

_SHARDED = ("FSDPStrategy", "DeepSpeedStrategy", "ModelParallelStrategy")


def check_arguments(trainer: Any, model: Any) -> None:
    if not (is_a(trainer, "Trainer") and is_a(getattr(model, "_orig_mod", model), "LightningModule")):
        raise UserError(
            f"samestep.fit takes a Trainer and a LightningModule, and got a {type(trainer).__name__} and a "
            f"{type(model).__name__}. Call it as samestep.fit(trainer, model, ...)."
        )


def check_trainer(trainer: Any) -> None:
    version = pl.__version__ if isinstance(trainer, pl.Trainer) else sys.modules["lightning"].__version__
    if version.split(".")[:2] != pl.__version__.split(".")[:2]:
        raise UserError(
            f"The script uses lightning {version}, and samestep knows the loops of {pl.__version__}. "
            f"Run: pip install lightning=={pl.__version__}"
        )
    check_callbacks(trainer.callbacks)
    strategy = trainer.strategy
    spawns = internals.start_method(trainer) in ("spawn", "forkserver")
    if spawns or is_a(strategy, *(f"strategies.{name}" for name in _SHARDED)):
        raise UserError(
            f"samestep cannot resume a {type(strategy).__name__} that "
            f"{'pickles' if spawns else 'shards'} the model. Use strategy='ddp'."
        )
    if not trainer.is_global_zero:
        return
    if trainer._val_check_time_interval is not None:
        log.warning("val_check_interval is a time, so validations and all that they steer will not repeat.")


def check_callbacks(callbacks: list[Any]) -> None:
    for callback in callbacks:
        if is_a(callback, "callbacks.BatchSizeFinder", "callbacks.LearningRateFinder"):
            raise UserError(
                f"{type(callback).__name__} would search again after each stop, and may find another value. Run "
                "Lightning's Tuner once, and write its result into the script or the config."
            )


@contextmanager
def shown_plainly() -> Iterator[None]:
    try:
        yield
    except RunError as error:
        _show_without_traceback(error)
        raise


def _show_without_traceback(error: RunError) -> None:
    """If the script does not catch this error, it ends with the message alone."""
    earlier = sys.excepthook

    def hook(kind: type[BaseException], value: BaseException, traceback: TracebackType | None) -> None:
        if value is not error:
            return earlier(kind, value, traceback)
        print(f"error: {error}", file=sys.stderr)
        if not hasattr(sys, "ps1"):  # an interactive prompt goes on
            raise SystemExit(error.exit_code)

    sys.excepthook = hook
