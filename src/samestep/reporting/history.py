"""`metrics.csv` and `trace.jsonl`, in which each step stands once, however often the run was resumed."""

import csv
import io
import json
import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TextIO

import numpy as np
from pytorch_lightning.loggers import Logger

from samestep.files import atomic_write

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


class History(Logger):
    """Writes a row of metrics per optimiser step, counted from 0, with the validation that followed it.

    As a Lightning logger it also receives whatever is passed to `self.log`. Every `every` steps it passes the
    training losses on to the `trackers`. Without a `folder` it writes nothing, as on all ranks but zero.
    """

    name, version = "history", 0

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
        first = min(self._rows, default=self.step)
        self._rewrite(old for old in read_rows(self._metrics_path) if int(old["step"]) < first)
        if trace_path.exists():
            os.truncate(trace_path, sum(map(len, _lines_before(trace_path, epoch, batch))))
        if self.tracing:
            self._trace = trace_path.open("a", buffering=1)

    def record(self, trained: TrainedBatch) -> None:
        if not self._metrics:
            return
        self.latest_loss = trained.terms.get("loss")
        if self._trace:
            line = {"step": trained.step, "epoch": trained.epoch, "batch": trained.batch}
            samples = {name: indices.tolist() for name, indices in trained.samples.items()}
            self._trace.write(json.dumps({**line, "loss": self.latest_loss, "samples": samples}) + "\n")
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
        return {"rows": rows, "step": self.step, "accumulated": list(self._accumulated)}

    def sync(self) -> None:
        """Put what has been written on the disk. A checkpoint must never be ahead of its history."""
        for file in (self._metrics, self._trace):
            if file:
                file.flush()
                os.fsync(file.fileno())

    def close(self) -> None:
        if self._metrics:
            self._rows = {step: row for step, row in self._rows.items() if "epoch" in row}  # whole steps only
            self._write_rows(before=float("inf"))
            self.sync()
        for file in (self._metrics, self._trace):
            if file:
                file.close()
        self._metrics = self._trace = None

    def _write_rows(self, before: float) -> None:
        for step in sorted(step for step in self._rows if step < before):
            row = self._rows.pop(step)
            if not row.keys() <= set(self._columns):
                self._columns += [name for name in row if name not in self._columns]
                self.sync()
                self._rewrite(read_rows(self._metrics_path))
            assert self._metrics
            csv.writer(self._metrics).writerow([row.get(name, "") for name in self._columns])
            self._metrics.flush()

    def log_metrics(self, metrics: Mapping[str, float], step: int | None = None) -> None:
        if self._metrics:
            known = {"epoch", *self.stepwise}
            self._row(self.step).update({name: value for name, value in metrics.items() if name not in known})

    def log_hyperparams(self, params: Any, *args: Any, **kwargs: Any) -> None:
        """Lightning requires this method. The settings are in `config.yaml` already."""

    def _row(self, step: int) -> Row:
        return self._rows.setdefault(step, {"step": step})

    def _rewrite(self, rows: Iterable[Row]) -> None:
        if self._metrics_path.exists():
            with self._metrics_path.open(newline="") as old:
                header = next(csv.reader(old), [])
            self._columns = list(dict.fromkeys(header + self._columns))
        with atomic_write(self._metrics_path) as file:
            text = io.TextIOWrapper(file, newline="", write_through=True)
            writer = csv.DictWriter(text, self._columns)
            writer.writeheader()
            writer.writerows(rows)
            text.detach()
        if self._metrics:
            self._metrics.close()
        self._metrics = self._metrics_path.open("a", newline="")


def read_rows(path: Path) -> Iterator[Row]:
    """The rows of a `metrics.csv`, up to one that a kill cut short."""
    if path.exists():
        with path.open(newline="") as file:
            yield from csv.DictReader(line for line in file if line.endswith("\n") and "\0" not in line)


def _lines_before(path: Path, epoch: int, batch: int) -> Iterator[bytes]:
    with path.open("rb") as file:
        for line in file:
            try:  # only the start of the line, since its samples may be many
                position = json.loads(line[: line.index(b', "loss"')] + b"}")
            except ValueError:
                return
            if not line.endswith(b"\n") or (position["epoch"], position["batch"]) >= (epoch, batch):
                return
            yield line
