"""A paper's table from any runs. A cell holds the runs that differ only in their seed and their fold."""

import math
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from samestep.config.direction import mode_of
from samestep.errors import UserError
from samestep.reporting.console import why_inexact
from samestep.runs.entries import Entry, as_typed, comparable, differing_settings

REPEATS = ("dataset.fold", "seed")
RESAMPLES = 10_000

Labels = tuple[str, ...]  # a value for each of some keys


@dataclass
class Cell:
    """`scores` are by fold and seed. `flaws` say why they are not all that they should be."""

    scores: dict[Labels, float] = field(default_factory=dict)
    flaws: list[str] = field(default_factory=list)
    is_best: bool = False
    difference: tuple[float, float, float] | None = None  # from the baseline: its mean, and a 95 % interval

    @property
    def values(self) -> np.ndarray:
        return _independent(self.scores)

    @property
    def mean(self) -> float | None:
        return float(self.values.mean()) if self.scores else None

    @property
    def deviation(self) -> float | None:
        return float(self.values.std(ddof=1)) if len(self.values) > 1 else None


class Table:
    """`cells` are by their row, their column and their score. `ignored` settings may differ with the seed."""

    def __init__(
        self,
        entries: list[Entry],
        row_keys: Sequence[str],
        column_keys: Sequence[str],
        scores: Sequence[str],
        ignored: Sequence[str] = (),
    ) -> None:
        self.row_keys, self.column_keys, self.scores = row_keys, column_keys, scores
        classes = [
            value for each in entries for key, value in each.settings.items() if key.endswith("_target_")
        ]
        names = Counter(each.rpartition(".")[2] for each in set(classes))
        short = {each: name for each in classes if names[name := each.rpartition(".")[2]] == 1}
        by_place: dict[tuple[Labels, Labels], list[Entry]] = defaultdict(list)
        for entry in entries:
            row, column = (
                tuple(short.get(each, each) for each in _labels(entry, keys))
                for keys in (row_keys, column_keys)
            )
            by_place[row, column].append(entry)
        self.rows, self.columns = (_ordered(place[axis] for place in by_place) for axis in (0, 1))
        repeats = _ordered(_labels(entry, REPEATS) for entry in entries)
        self.cells: dict[tuple[Labels, Labels, str], Cell] = {}
        for row in self.rows:
            for column in self.columns:
                runs = _one_for_each_repeat(by_place[row, column], ignored)
                self.cells |= {(row, column, score): _cell(runs, repeats, score) for score in scores}
        for score in scores:
            self._mark_the_best(score, _mode(score, entries))

    def _mark_the_best(self, score: str, mode: str | None) -> None:
        """In each column, among the cells that have no flaw."""
        for column in self.columns:
            cells = [cell for row in self.rows if not (cell := self.cells[row, column, score]).flaws]
            if mode and len(cells) > 1:
                best = (min if mode == "min" else max)(cell.values.mean() for cell in cells)
                for cell in cells:
                    cell.is_best = cell.mean == best

    def compare_with(self, baseline: str) -> None:
        """Each cell with that of its column in this row. Their runs are paired by fold and seed."""
        named = [row for row in self.rows if _is_named(row, baseline)]
        if len(named) != 1:
            choices = "; ".join(map(",".join, self.rows))
            raise UserError(f"--baseline {baseline} must be one of the rows: {choices}.")
        for (row, column, score), cell in self.cells.items():
            theirs = self.cells[named[0], column, score].scores
            if row != named[0] and cell.scores.keys() == theirs.keys() and len(cell.values) > 1:
                differences = _independent({key: cell.scores[key] - theirs[key] for key in theirs})
                means = (
                    np.random.default_rng(0).choice(differences, (RESAMPLES, len(differences))).mean(axis=1)
                )
                low, high = np.quantile(means, [0.025, 0.975]).tolist()
                cell.difference = float(differences.mean()), low, high


def setting_for(key: str, entries: list[Entry]) -> str:
    """A group such as `model` stands for its class."""
    return f"{key}._target_" if any(f"{key}._target_" in entry.settings for entry in entries) else key


def _labels(entry: Entry, keys: Sequence[str]) -> Labels:
    values: dict[str, Any] = entry.settings | {"name": entry.result.get("name")}
    return tuple(as_typed(values.get(key)) for key in keys)


def _ordered(labels: Iterable[Labels]) -> list[Labels]:
    return sorted(set(labels), key=lambda each: [comparable(text) for text in each])


def _is_named(row: Labels, name: str) -> bool:
    """As it is shown, or with another spelling of its numbers."""
    return name == ",".join(row) or list(map(comparable, name.split(","))) == list(map(comparable, row))


def _one_for_each_repeat(entries: list[Entry], ignored: Sequence[str]) -> dict[Labels, Entry]:
    """Of a run that was trained anew, the newest. `entries` are in the order of their starts."""
    by_repeat = defaultdict(list)
    for entry in entries:
        by_repeat[_labels(entry, REPEATS)].append(entry)
    keys = [key for key in differing_settings(entries) if key not in (*REPEATS, "data", *ignored)]
    keys += [key for same in by_repeat.values() for key in differing_settings(same) if key != "data"]
    if keys:
        values = sorted({as_typed(entry.settings.get(keys[0])) or "null" for entry in entries})
        raise UserError(
            f"One cell would mix runs with {keys[0]}={' and '.join(values[:3])}. Add that key to --rows or --columns, "
            "or choose a value by --where. If it only follows the seed or the fold, pass it to --ignore."
        )
    return {repeat: same[-1] for repeat, same in by_repeat.items()}


def _cell(runs: dict[Labels, Entry], repeats: list[Labels], score: str) -> Cell:
    """`repeats` are those of the whole table."""
    cell, by_flaw = Cell(), defaultdict(list)
    for repeat in repeats:
        run, name = (
            runs.get(repeat),
            " ".join(f"{key}={each}" for key, each in zip(REPEATS, repeat, strict=True) if each),
        )
        if not run or run.status != "finished":
            by_flaw[run.status if run else "missing"].append(name)
        elif not math.isfinite(value := run.scores.get(score, math.nan)):
            by_flaw[f"without a finite {score}"].append(name)
        else:
            cell.scores[repeat] = value
            if why_inexact(run.result):
                by_flaw["inexact"].append(name)
            if run.is_out_of_date:
                by_flaw["trained with other code than there is now"].append(name)
    cell.flaws = [f"{flaw}: {', '.join(names)}" for flaw, names in by_flaw.items()]
    data_by_fold = {(fold, run.settings.get("data")) for (fold, _), run in runs.items()}
    if len(data_by_fold) > len(dict(data_by_fold)):
        cell.flaws.append("its seeds had different data")
    return cell


def _independent(scores: dict[Labels, float]) -> np.ndarray:
    """Where there are several folds, each counts once, with its mean over the seeds."""
    by_fold = defaultdict(list)
    for (fold, _), value in scores.items():
        by_fold[fold].append(value)
    return np.array([*map(np.mean, by_fold.values())] if len(by_fold) > 1 else [*scores.values()])


def _mode(score: str, entries: list[Entry]) -> str | None:
    """As the runs have chosen their best checkpoints, or else as its name tells."""
    name = score.partition("/")[2]
    modes = {each.best["mode"] for each in entries if str(each.best.get("metric")).partition("/")[2] == name}
    return modes.pop() if len(modes) == 1 else mode_of(score)
