"""Once a stop has saved, it takes the steps that the resume will be checked by. They leave nothing else behind."""

import logging
import os
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from io import IOBase
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import TYPE_CHECKING, Any

import numpy as np
from pytorch_lightning.loggers.logger import DummyLogger

from samestep.errors import Stopped
from samestep.state.slots import Slots
from samestep.system import signals
from samestep.system.hooks import mixed_in, replaced
from samestep.system.lightnings import acting_callbacks, is_a
from samestep.system.redirection import writing_to

if TYPE_CHECKING:
    from samestep.trainer.trainer import ExactTrainer


log = logging.getLogger(__name__)


def open_for_writing(trainer: "ExactTrainer") -> str:
    """An attribute that holds such a file, whose writes cannot be thrown away, or nothing. A data set only reads."""
    for path, slot in Slots(trainer).by_path.items():
        value = slot.value
        if slot.of_data or value is sys.stdout or value is sys.stderr:
            continue
        is_file = isinstance(value, IOBase | np.memmap) or type(value).__module__.startswith("h5py")
        mode = str(getattr(value, "mode", "")) if is_file and not getattr(value, "closed", False) else ""
        if set(mode) & set("wax+"):
            return path
    return ""


class AfterStop:
    """Within its block, nothing is logged, shown or saved. That ends with `stop`, at the latest by the `deadline`."""

    def __init__(self, trainer: "ExactTrainer", stop: Stopped, deadline: float) -> None:
        self.trainer, self.stop, self.deadline = trainer, stop, deadline
        self._unsaved: set[str] = set()  # the files that Lightning would have saved or removed

    @contextmanager
    def leaving_nothing(self) -> Iterator[None]:
        trainer = self.trainer
        bar: Any = trainer.progress_bar_callback
        if is_a(bar, "callbacks.RichProgressBar"):  # its thread fails once the bar is not among the callbacks
            bar.on_exception(trainer, trainer.lightning_module, self.stop)
        with ExitStack() as stack:
            for logger in trainer.loggers:
                stack.enter_context(mixed_in(logger, _Muted))
            stack.enter_context(replaced(trainer, "callbacks", acting_callbacks(trainer)))
            # Not the Trainer's method, so that a ModelCheckpoint still calls its hooks.
            stack.enter_context(replaced(trainer.strategy, "save_checkpoint", self._skip_save))
            stack.enter_context(
                replaced(trainer.strategy, "remove_checkpoint", partial(self._skip_save, None))
            )
            self._uses = stack.enter_context(writing_to(Path(stack.enter_context(TemporaryDirectory()))))
            try:
                with signals.raising_at(self.deadline, self.stop):
                    yield
            except Exception as error:  # the resume will meet it again, and show it in full
                log.warning(
                    f"A step after the stop has failed with {error!r}. The checkpoint is from before it."
                )
                raise self.stop from None

    def has_read_old_files(self) -> bool:
        """Whether a rank has read a file that another has changed, or Lightning would have. On all ranks."""
        opened, unsaved = self._uses.opened, set(map(os.path.realpath, self._unsaved))
        for changed in self.trainer.ranks.all_gather(self._uses.changed):
            unsaved |= changed - self._uses.changed
        return any(self.trainer.ranks.all_gather(bool(opened & unsaved)))

    def _skip_save(self, checkpoint: object, filepath: str | Path, *args: object, **kwargs: object) -> None:
        self._unsaved.add(os.fspath(filepath))


def _nothing(*args: Any, **kwargs: Any) -> None:
    pass


class _Muted:
    """A logger keeps its type, since the user's code may ask for that."""

    log_metrics = log_hyperparams = log_graph = save = after_save_checkpoint = _nothing

    @property
    def experiment(self) -> Any:
        return DummyLogger().experiment
