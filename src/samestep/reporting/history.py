"""`metrics.csv` and `trace.jsonl`, in which each step stands once, however often the run was resumed."""

import csv
import io
import json
import logging
import math
import os
import shutil
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import takewhile
from pathlib import Path
from typing import Any, TextIO

import numpy as np
from pytorch_lightning.loggers import Logger
from pytorch_lightning.loggers.logger import DummyLogger

from samestep.reporting import salvage
from samestep.system.files import atomic_write, held, require_to_hold, set_aside

log = logging.getLogger(__name__)

Row = dict[str, Any]


@dataclass
class TrainedBatch:
    step: int
    epoch: int
    batch: int
    samples: dict[str, np.ndarray]  # the indices of the global batch, by source
    lr: float
    terms: dict[str, float] = field(default_factory=dict)  # "loss", and whatever else `Task.loss` returned
    logged: dict[str, float] = field(default_factory=dict)  # by `self.log`
    ends_step: bool = True  # or else gradients are accumulating
    traced: dict[str, Any] = field(default_factory=dict)  # where there is a stream: see `Step.traced`

    def named_samples(self) -> dict[str, Any]:
        return self.traced or {name: indices.tolist() for name, indices in self.samples.items()}

    def trace_line(self) -> dict[str, Any]:
        loss = self.terms.get("loss")
        line = {"step": self.step, "epoch": self.epoch, "batch": self.batch}
        # JSON has no NaN.
        return line | {"loss": loss if math.isfinite(loss or 0) else None, "samples": self.named_samples()}


class History(Logger):
    """Writes a row of metrics per optimiser step, counted from 0, with the validation that followed it.

    As a Lightning logger it also receives whatever is passed to `self.log`. Every `every` steps it passes the
    training losses on to the `trackers`. Without a `folder` it writes nothing, as on all ranks but zero.
    """

    name, version, is_machinery = "history", 0, True

    def __init__(
        self, folder: Path | None = None, trace: bool = True, trackers: Sequence[Logger] = (), every: int = 1
    ) -> None:
        super().__init__()
        self.folder, self.tracing, self.trackers, self.every = folder, trace, trackers, every
        self.step = 0  # the row that logged values go to
        self.latest_loss: float | None = None
        self._rows: dict[int, Row] = {}  # not yet written: a step's validation is still to come
        self.stepwise: set[str] = set()  # the names that `record` gets, and Lightning repeats now and then
        self._accumulated: list[Row] = []  # the values of the batches of the step under way
        self._columns = ["step", "epoch"]
        self._written = 0  # the step after the last one in the file
        self._metrics: TextIO | None = None
        self._trace: TextIO | None = None

    def open(self, epoch: int = 0, batch: int = 0, unwritten: dict[str, Any] | None = None) -> None:
        """Cut both files back to a checkpoint's position, since later steps will be trained again."""
        if self.folder is None:
            return
        self._metrics_path, trace_path = self.folder / "metrics.csv", self.folder / "trace.jsonl"
        unwritten = unwritten or {"rows": [], "step": 0}
        self._rows = {row["step"]: dict(row) for row in unwritten["rows"]}
        self.step, self._accumulated = unwritten["step"], list(unwritten.get("accumulated", []))
        first = min(
            *self._rows, self.step, unwritten.get("written", self.step)
        )  # a batch may take several steps
        self._rewrite(first, unwritten.get("columns", self._columns))
        salvage.cut_trace(trace_path, (epoch, batch))
        if self.tracing:
            self._trace = held(trace_path.open("a+", buffering=1))

    def record(self, trained: TrainedBatch) -> None:
        if not self._metrics:
            return
        self.latest_loss = trained.terms.get("loss")
        if self._trace:
            self._trace.write(json.dumps(trained.trace_line()) + "\n")
        terms = {f"train/{name}": value for name, value in trained.terms.items()}
        self._accumulated.append(terms | trained.logged)
        if trained.ends_step:
            batches, self._accumulated = self._accumulated, []
            values = {"lr": trained.lr}
            for name in dict.fromkeys(name for batch in batches for name in batch):
                own = [batch[name] for batch in batches if name in batch]
                values[name] = sum(own) / len(own)
            self._row(trained.step).update(values, epoch=trained.epoch, step=trained.step)
            self._write_rows(before=trained.step)
            if trained.step % self.every == 0:
                # Lightning itself gives them what `self.log` has.
                news = {name: value for name, value in values.items() if name not in self.stepwise}
                for tracker in self.trackers:
                    tracker.log_metrics({**news, "epoch": trained.epoch}, trained.step)

    def unwritten(self) -> dict[str, Any]:
        """What a checkpoint must keep, for `open`."""
        rows = [dict(row) for row in self._rows.values()]
        accumulated, columns = list(self._accumulated), list(self._columns)
        place = {"step": self.step, "written": self._written}
        return place | {"rows": rows, "accumulated": accumulated, "columns": columns}

    def sync(self) -> None:
        """Put what has been written on the disk. A checkpoint must never be ahead of its history."""
        self._metrics, self._trace = (file and _synced(file) for file in (self._metrics, self._trace))

    def close(self) -> None:
        if self._metrics:
            self._rows = {step: row for step, row in self._rows.items() if "epoch" in row}  # whole steps only
            self._write_rows(before=float("inf"))
            self.sync()
            salvage.mend_metrics(self._metrics_path, self._written, self._columns)  # if it was saved in place
        for file in (self._metrics, self._trace):
            if file:
                file.close()
        self._metrics = self._trace = None

    def _write_rows(self, before: float) -> None:
        for step in sorted(step for step in self._rows if step < before):
            row = self._rows.pop(step)
            if not row.keys() <= set(self._columns):
                self.sync()
                self._rewrite(self._written, self._columns, list(row))
            assert self._metrics
            csv.writer(self._metrics).writerow([row.get(name, "") for name in self._columns])
            self._metrics.flush()
            self._written = step + 1

    def log_metrics(self, metrics: Mapping[str, float], step: int | None = None) -> None:
        if self._metrics:
            known = {"epoch", *self.stepwise}
            self._row(self.step).update({name: value for name, value in metrics.items() if name not in known})

    @property
    def experiment(self) -> Any:
        """It takes any call. Without a tracker, this is what a module's `self.logger.experiment` finds."""
        return DummyLogger().experiment

    def log_hyperparams(self, params: Any, *args: Any, **kwargs: Any) -> None:
        """Lightning requires this method. The settings are in `config.yaml` already."""

    def _row(self, step: int) -> Row:
        return self._rows.setdefault(step, {"step": step})

    def _rewrite(self, before: int, columns: Sequence[str], more: Sequence[str] = ()) -> None:
        """Keep the rows of the steps `before` this one, which have these `columns`, and make room for `more`."""
        path = self._metrics_path
        salvage.mend_metrics(path, before, columns)
        if path.exists():
            with path.open(newline="", encoding="utf-8", errors="replace") as old:
                columns = next(csv.reader(old))
        self._columns, self._written = list(dict.fromkeys([*columns, *more])), before
        with atomic_write(path) as file:
            text = io.TextIOWrapper(file, "utf-8", newline="", write_through=True)
            writer = csv.DictWriter(text, self._columns)
            writer.writeheader()
            writer.writerows(takewhile(lambda row: int(row["step"]) < before, read_rows(path)))
            text.detach()
        replaced, self._metrics = self._metrics, held(path.open("a+", newline="", encoding="utf-8"))
        if replaced:
            replaced.close()


def read_rows(path: Path) -> Iterator[Row]:
    """The whole rows of a `metrics.csv`."""
    if path.exists():
        with path.open(newline="", encoding="utf-8", errors="replace") as file:
            for row in csv.DictReader(line for line in file if line.endswith("\n") and "\0" not in line):
                if None not in (*row, *row.values()) and row.get("step", "").isdecimal():
                    yield row


def _synced(file: TextIO) -> TextIO:
    """The file on the disk. If a program has deleted or replaced it during the run, ours takes its name again."""
    file.flush()
    path, kept = Path(file.name), ""
    require_to_hold(path)
    with suppress(FileNotFoundError):
        if os.path.samestat(os.fstat(file.fileno()), path.stat()):
            os.fsync(file.fileno())
            return file
        kept = f", and the other file is kept as {set_aside(path).name}"
    log.warning(f"{path} was deleted or replaced during the run. It is written again{kept}.")
    with atomic_write(path) as copy:
        file.seek(0)
        shutil.copyfileobj(file.buffer, copy)
    reopened = held(path.open("a+", buffering=1, newline="", encoding="utf-8"))
    file.close()
    return reopened
