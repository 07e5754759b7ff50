"""`eval.py output=FILE`: each sample's outputs go to a file, batch by batch."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

from pytorch_lightning import Callback

from samestep.data.per_sample import count_of
from samestep.errors import UserError
from samestep.reporting.sample_file import SUFFIXES, Write, writing_rows
from samestep.runs.outputs import Output
from samestep.system.devices.ranks import Ranks
from samestep.system.urls import shown
from samestep.task import Evaluated, Task


class _WritesSamples(Callback):
    only_observes = True

    write: Write  # on rank zero
    count = 0

    def on_test_batch_end(self, trainer: Any, *_: Any, **__: Any) -> None:
        sets = trainer.lightning_module.gather_evaluated("test" if trainer.testing else "val")
        Ranks.world().on_all(lambda: self._write(sets))

    on_validation_batch_end = on_test_batch_end

    def _write(self, sets: list[Evaluated]) -> None:
        rows = []
        for each in sets:
            of_set = {"set": each.name.partition("/")[2]} if "/" in each.name else {}
            for indices, outputs in each.parts:
                is_whole = count_of(outputs) == len(indices)  # or collate has left some out
                for row, values in enumerate(zip(*outputs.values(), strict=True)):
                    index = int(indices[row]) if is_whole else None
                    rows.append(of_set | {"index": index} | dict(zip(outputs, values, strict=True)))
        if rows:
            self.write(rows)
            self.count += len(rows)


@contextmanager
def writing_samples(trainer: Any, task: object, path: Path) -> Iterator[None]:
    """Around an evaluation, on all ranks. The file appears only once it is whole."""
    if path.suffix not in SUFFIXES:
        raise UserError(f"output={shown(path)} must end in {' or '.join(SUFFIXES)}.")
    if not isinstance(task, Task):
        raise UserError(
            f"output= takes what a Task's evaluate() gives, and {type(task).__name__} is no Task."
        )
    ranks, writer, output = Ranks.world(), _WritesSamples(), Output(path, "output")
    trainer.callbacks.append(writer)

    def begin() -> None:
        output.require_free()
        writer.write = stack.enter_context(writing_rows(stack.enter_context(output.replaced()) / path.name))

    def end() -> None:
        if not writer.count:
            raise UserError(
                f"output={shown(path)} would be empty, as {type(task).__name__}.evaluate() has given nothing."
            )
        stack.close()
        print(f"Wrote {writer.count} samples to {shown(path)}")

    with ExitStack() as stack:
        ranks.on_rank_zero(begin)
        yield
        ranks.on_rank_zero(end)
