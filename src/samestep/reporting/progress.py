"""The progress bar: one for the whole run, which a resumed run picks up where it was."""

import io
import logging
import math
import sys
import time
from typing import Any

from pytorch_lightning import Callback, LightningModule, Trainer
from tqdm import tqdm

from samestep.reporting.history import History

log = logging.getLogger(__name__)


class _Lines(io.TextIOBase):
    """For a log file, where each redraw of the bar needs a line of its own."""

    def write(self, text: str) -> int:
        if text.strip():
            print(text.strip(), file=sys.stderr)
        return len(text)


def total_steps(trainer: Trainer) -> int | None:
    """None if only a stream's end will tell."""
    steps = trainer.estimated_stepping_batches
    return int(steps) if 0 <= steps < math.inf else None


class Progress(Callback):
    only_observes = True

    def __init__(self, history: History, first_step: int, metric: str) -> None:
        self.history, self.first_step, self.metric = history, first_step, metric
        self.bar: Any = None
        self.scoring: Any = None
        self.samples, self.seconds, self.since = 0, 0.0, 0.0  # of training, in this start

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        file, pause = (sys.stderr, 0.2) if sys.stderr.isatty() else (_Lines(), 60)
        total = total_steps(trainer)
        options = {"unit": "step", "file": file, "mininterval": pause, "maxinterval": pause}
        self.bar = tqdm(desc="train", total=total, initial=self.first_step, **options)
        self.since = time.perf_counter()

    def on_train_batch_end(self, trainer: Trainer, *_: object) -> None:
        speeds = self._speeds(trainer)
        if (loss := self.history.latest_loss) is not None:
            news = [f"epoch {trainer.current_epoch}", f"loss {loss:.4g}", *speeds]
            self.bar.set_postfix_str(", ".join(news), refresh=False)
        self.bar.update(trainer.global_step - self.bar.n)

    def _speeds(self, trainer: Any) -> list[str]:
        units = getattr(trainer.lightning_module, "units_per_sample", {})
        self.samples += sum(trainer.loaders.train.step.rows_by_device.values()) if units else 0
        self.seconds += time.perf_counter() - self.since
        self.since = time.perf_counter()
        return [f"{self.samples * count / self.seconds:,.0f} {unit}/s" for unit, count in units.items()]

    def on_validation_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        batches = trainer.num_test_batches if trainer.testing else trainer.num_val_batches
        name = "test" if trainer.testing else "validate"
        self.scoring = tqdm(total=sum(batches), desc=name, unit="batch", leave=False, delay=1, disable=None)

    def on_validation_batch_end(self, *_: object, **__: object) -> None:
        self.scoring.update()

    def on_validation_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self.scoring.close()
        self.since = time.perf_counter()
        if not trainer.testing and (score := trainer.callback_metrics.get(self.metric)) is not None:
            log.info(f"epoch {trainer.current_epoch}, step {trainer.global_step}: {self.metric} {score:.4f}")

    on_test_start = on_validation_start
    on_test_batch_end = on_validation_batch_end
    on_test_end = on_validation_end

    def on_train_end(self, *_: object, **__: object) -> None:
        for bar in (self.scoring, self.bar):
            if bar is not None:
                bar.close()

    on_exception = on_train_end


class Throughput(Callback):
    """Logs the samples per second of the global batches, every `log_every_n_steps` batches."""

    only_observes = True

    def on_train_epoch_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self.samples, self.batches, self.since = 0, 0, time.perf_counter()

    on_validation_end = on_train_epoch_start

    def on_train_batch_end(self, trainer: Trainer, pl_module: LightningModule, *_: object) -> None:
        self.samples += sum(rows.total for rows in trainer.loaders.train.step.rows.values())  # type: ignore[attr-defined]
        self.batches += 1
        if self.batches == min(trainer.log_every_n_steps, trainer.num_training_batches):  # type: ignore[attr-defined]
            rate = self.samples / (time.perf_counter() - self.since)
            for logger in trainer.loggers:
                logger.log_metrics({"time/samples_per_second": rate}, max(0, trainer.global_step - 1))
            self.on_train_epoch_start(trainer, pl_module)
