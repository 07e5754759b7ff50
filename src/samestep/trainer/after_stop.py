"""Once a stop has saved, it takes the steps that the resume will be checked by. They leave nothing else behind."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import TYPE_CHECKING, Any

from pytorch_lightning.loggers.logger import DummyLogger

from samestep.errors import Stopped
from samestep.system import signals
from samestep.system.hooks import mixed_in, replaced
from samestep.system.lightnings import acting_callbacks
from samestep.system.redirection import writing_to

if TYPE_CHECKING:
    from samestep.trainer.trainer import ExactTrainer


@contextmanager
def leaving_nothing(trainer: "ExactTrainer", stop: Stopped, deadline: float) -> Iterator[Path]:
    """Within the block, nothing is logged, shown or saved. It ends with `stop`, at the latest by the `deadline`.

    Files go below the folder that this yields, and only this rank sees them.
    """
    with ExitStack() as stack:
        for logger in trainer.loggers:
            stack.enter_context(mixed_in(logger, _Muted))
        stack.enter_context(replaced(trainer, "callbacks", acting_callbacks(trainer)))
        for name in ("save_checkpoint", "remove_checkpoint"):  # a ModelCheckpoint still calls its hooks
            stack.enter_context(replaced(trainer.strategy, name, _nothing))
        stack.enter_context(writing_to(scratch := Path(stack.enter_context(TemporaryDirectory()))))
        try:
            with signals.raising_at(deadline, stop):
                yield scratch
        except Exception:  # the resume will meet it again, and show it
            raise stop from None


def _nothing(*args: Any, **kwargs: Any) -> None:
    pass


class _Muted:
    """A logger keeps its type, since the user's code may ask for that."""

    log_metrics = log_hyperparams = log_graph = save = after_save_checkpoint = _nothing

    @property
    def experiment(self) -> Any:
        return DummyLogger().experiment
