"""`metrics.csv` and `trace.jsonl`, in which each step stands once, however often the run was resumed."""

import csv
import io
import json
import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, TextIO

from pytorch_lightning.loggers import Logger

from samestep.files import atomic_write
from samestep.resume.losses import Trained

Row = dict[str, Any]


class Journal(Logger):
    """A row per optimiser step, counted from 0, with the validation that followed it.

    As a Lightning logger it also receives whatever is passed to `self.log`. Every `every` steps it hands the
    training losses on to the `others`.
    """

    name, version = "journal", 0

    def __init__(
        self, folder: Path, trace: bool = True, others: Sequence[Logger] = (), every: int = 1
    ) -> None:
        super().__init__()
        self.metrics_path, self.trace_path = folder / "metrics.csv", folder / "trace.jsonl"
        self.tracing, self.others, self.every = trace, others, every
        self.step = 0  # the row that logged values go to
        self._rows: dict[int, Row] = {}  # not yet written: a step's validation is still to come
        self._window: list[Trained] = []
        self._columns = ["step", "epoch"]
        self._metrics: TextIO | None = None
        self._trace: TextIO | None = None

    def open(self, epoch: int = 0, batch: int = 0, latest: Row | None = None) -> None:
        """Go back to a checkpoint's place, whose `latest` row may still grow. Later lines will come again."""
        self._rows = {latest["step"]: dict(latest)} if latest else {}
        self.step = latest["step"] if latest else 0
        self._rewrite(row for row in read_rows(self.metrics_path) if int(row["step"]) < self.step)
        if self.trace_path.exists():
            os.truncate(self.trace_path, sum(map(len, _lines_before(self.trace_path, epoch, batch))))
        if self.tracing:
            self._trace = self.trace_path.open("a", buffering=1)

    def record(self, trained: Trained, ends_step: bool) -> None:
        if self._trace:
            line = {"step": trained.step, "epoch": trained.epoch, "batch": trained.batch}
            samples = {name: indices.tolist() for name, indices in trained.samples.items()}
            self._trace.write(
                json.dumps({**line, "loss": trained.terms.get("loss"), "samples": samples}) + "\n"
            )
        self._window.append(trained)
        if ends_step:
            window, self._window = self._window, []
            values = {"lr": trained.rate}
            for name in trained.terms:
                terms = [each.terms[name] for each in window if name in each.terms]
                values[f"train/{name}"] = sum(terms) / len(terms)
            self._row(trained.step).update(values, epoch=trained.epoch)
            self.write_rows(before=trained.step)
            if trained.step % self.every == 0:
                for logger in self.others:
                    logger.log_metrics({**values, "epoch": trained.epoch}, trained.step)

    def latest(self, step: int) -> Row | None:
        return dict(self._rows[step]) if step in self._rows else None

    def sync(self) -> None:
        for file in (self._metrics, self._trace):
            if file:
                file.flush()
                os.fsync(file.fileno())

    def close(self) -> None:
        if self._metrics:
            self._rows = {step: row for step, row in self._rows.items() if "epoch" in row}  # whole steps only
            self.write_rows(before=float("inf"))
            self.sync()
        for file in (self._metrics, self._trace):
            if file:
                file.close()
        self._metrics = self._trace = None

    def write_rows(self, before: float) -> None:
        for step in sorted(step for step in self._rows if step < before):
            row = self._rows.pop(step)
            if not row.keys() <= set(self._columns):
                self._columns += [name for name in row if name not in self._columns]
                self.sync()
                self._rewrite(read_rows(self.metrics_path))
            assert self._metrics
            csv.writer(self._metrics).writerow([row.get(name, "") for name in self._columns])
            self._metrics.flush()

    def log_metrics(self, metrics: Mapping[str, float], step: int | None = None) -> None:
        if self._metrics:
            self._row(self.step).update({name: value for name, value in metrics.items() if name != "epoch"})

    def log_hyperparams(self, params: Any, *args: Any, **kwargs: Any) -> None:
        """They are in `config.yaml`."""

    def _row(self, step: int) -> Row:
        return self._rows.setdefault(step, {"step": step})

    def _rewrite(self, rows: Iterable[Row]) -> None:
        if self.metrics_path.exists():
            with self.metrics_path.open(newline="") as old:
                header = next(csv.reader(old), [])
            self._columns = list(dict.fromkeys(header + self._columns))
        with atomic_write(self.metrics_path) as file:
            text = io.TextIOWrapper(file, newline="", write_through=True)
            writer = csv.DictWriter(text, self._columns)
            writer.writeheader()
            writer.writerows(rows)
            text.detach()
        if self._metrics:
            self._metrics.close()
        self._metrics = self.metrics_path.open("a", newline="")


def read_rows(path: Path) -> Iterator[Row]:
    """The rows of a `metrics.csv`, up to one that a kill cut short."""
    if path.exists():
        with path.open(newline="") as file:
            yield from csv.DictReader(line for line in file if line.endswith("\n") and "\0" not in line)


def _lines_before(path: Path, epoch: int, batch: int) -> Iterator[bytes]:
    with path.open("rb") as file:
        for line in file:
            try:  # the place comes first, and the samples need not be parsed
                place = json.loads(line[: line.index(b', "loss"')] + b"}")
            except ValueError:
                return
            if not line.endswith(b"\n") or (place["epoch"], place["batch"]) >= (epoch, batch):
                return
            yield line
