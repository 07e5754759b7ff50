"""Once a stop has saved, it takes the steps that the resume will be checked by. They leave nothing else behind."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import TYPE_CHECKING, Any

from pytorch_lightning.loggers.logger import DummyLogger

from samestep.errors import Stopped
from samestep.system import signals
from samestep.system.hooks import mixed_in, replaced
from samestep.system.lightnings import acting_callbacks
from samestep.system.redirection import throwing_writes_away

if TYPE_CHECKING:
    from samestep.trainer.trainer import ExactTrainer


@contextmanager
def leaving_nothing(trainer: "ExactTrainer", stop: Stopped, deadline: float) -> Iterator[None]:
    """Within the block, nothing is logged, shown or saved. It ends with `stop`, at the latest by the `deadline`."""
    with ExitStack() as stack:
        for logger in trainer.loggers:
            stack.enter_context(mixed_in(logger, _Muted))
        stack.enter_context(replaced(trainer, "callbacks", acting_callbacks(trainer)))
        stack.enter_context(replaced(trainer, "save_checkpoint", _nothing))
        stack.enter_context(replaced(trainer.strategy, "remove_checkpoint", _nothing))
        stack.enter_context(throwing_writes_away())
        try:
            with signals.raising_at(deadline, stop):
                yield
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
