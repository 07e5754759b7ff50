"""What the loops share: one pass over a loader, and the call of a hook."""

from typing import Any, Self

from pytorch_lightning import Trainer
from pytorch_lightning.profilers import Profiler
from pytorch_lightning.trainer import call

from samestep.data.loader import Loaded, Loader, Place
from samestep.data.step import Step


class Fetcher:
    """One pass of at most `limit` batches. A step that takes `dataloader_iter` gets this object."""

    def __init__(self, loader: Loader, start: Place, limit: float, number: int = 0) -> None:
        self.loader, self.limit, self.number = loader, limit, number
        self.fetched, self.cursors = start.batch, start.cursors
        self.length = None if loader.combination.is_streamed else int(limit)  # a stream's is known at its end
        self.latest: tuple[Any, int] = None, 0  # the batch that was taken last, and its index
        self._loading, self._ahead = loader.load(start), list[Loaded]()

    @property
    def done(self) -> bool:
        return self.fetched >= (self.limit if self.length is None else self.length)

    def peek(self, profiler: Profiler, name: str) -> Step | None:
        """Load the next batch, and say what it is."""
        with profiler.profile(f"{name}_next"):
            return self._load()

    def _load(self) -> Step | None:
        self.loader.end_step()
        if not (self._ahead or self.done) and (loaded := next(self._loading, None)):
            self._ahead.append(loaded)
        return self._ahead[0][0] if self._ahead else None

    def __next__(self) -> tuple[Any, int, int]:
        """Make the next batch the loader's current one. Returns it, its index, and the loader's number."""
        if not (step := self._load()):
            raise StopIteration
        if step.error:
            raise step.error
        self.loader.hold(*self._ahead.pop())
        self.latest = self.loader.batches[0], self.fetched
        self.fetched, self.cursors = self.fetched + 1, step.cursors
        if step.is_last or self.done:
            self.length = self.fetched
        return *self.latest, self.number

    def __iter__(self) -> Self:
        return self

    __enter__ = __iter__

    def __exit__(self, *_: object) -> None:
        self._loading.close()
        self.loader.end_step()


def call_hooks(trainer: Trainer, name: str, *args: Any, of_strategy: bool = False) -> Any:
    """The callbacks' and then the model's, whose result this returns."""
    call._call_callback_hooks(trainer, name, *args)
    result = call._call_lightning_module_hook(trainer, name, *args)
    if of_strategy:
        call._call_strategy_hook(trainer, name, *args)
    return result
