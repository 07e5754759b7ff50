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
from samestep.runs.entries import LABELS, Entry, as_typed, comparable, differing_settings, is_by_todays_code
from samestep.runs.later_scores import without_label

REPEATS = ("dataset.fold", "seed")
RESAMPLES = 10_000
RESCORED = "trained with other code than there is now, but scored with this"

Labels = tuple[str, ...]  # a value for each of some keys


@dataclass
class Cell:
    """`scores` are by fold and seed. `flaws` say why they are not all that they should be, and for which runs."""

    scores: dict[Labels, float] = field(default_factory=dict)
    flaws: dict[str, list[str]] = field(default_factory=dict)
    is_best: bool = False
    difference: tuple[float, float, float] | None = None  # from the baseline: its mean, and a 95 % interval

    @property
    def note(self) -> str:
        return "; ".join(f"{flaw}: {', '.join(runs)}" if runs else flaw for flaw, runs in self.flaws.items())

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
        self.gaps: list[str] = []  # what its sweeps lack, which may be whole rows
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
        axes = (*row_keys, *column_keys)
        repeats = _ordered(_repeat(entry, axes) for entry in entries)
        runs = {
            (row, column): _one_for_each_repeat(by_place[row, column], axes, ignored)
            for row in self.rows
            for column in self.columns
        }
        self.cells = {
            (*place, score): _cell(runs[place], repeats, score) for place in runs for score in scores
        }
        for score in scores:
            if "data" not in axes:
                self._note_other_data(score, runs)
            self._mark_the_best(score, _mode(score, entries))

    def _note_other_data(self, score: str, runs: dict[tuple[Labels, Labels], dict[Labels, Entry]]) -> None:
        """Runs with the same settings for their data must have read the same."""
        alike: dict[str, list[tuple[Cell, object]]] = defaultdict(list)
        for place, by_repeat in runs.items():
            for repeat in (cell := self.cells[*place, score]).scores:
                run, later = by_repeat[repeat], by_repeat[repeat].later_for(score)
                named = {
                    key: value
                    for key, value in run.settings.items()
                    if key.startswith(("dataset.", "best.split"))
                }
                data = later.data if later and without_label(score) != score else run.settings.get("data")
                alike[repr(sorted(named.items()))].append((cell, data))
        for pairs in alike.values():
            if len({data for _, data in pairs}) > 1:
                for cell, _ in pairs:
                    cell.flaws["the data differs between runs with the same dataset settings"] = []

    def _mark_the_best(self, score: str, mode: str | None) -> None:
        """In each column, among the cells whose scores are whole, exact and from today's code."""
        for column in self.columns:
            cells = [self.cells[row, column, score] for row in self.rows]
            cells = [cell for cell in cells if cell.flaws.keys() <= {RESCORED}]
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
    values: dict[str, Any] = {key: entry.result.get(key) for key in LABELS} | entry.settings
    return tuple(as_typed(values.get(key)) or "null" for key in keys)


def _repeat(entry: Entry, axes: Sequence[str]) -> Labels:
    """Its fold and seed, but for one that has rows or columns of its own."""
    return tuple("" if key in axes else as_typed(entry.settings.get(key)) for key in REPEATS)


def _ordered(labels: Iterable[Labels]) -> list[Labels]:
    return sorted(set(labels), key=lambda each: ([comparable(text) for text in each], each))


def _is_named(row: Labels, name: str) -> bool:
    """As it is shown, or with another spelling of its numbers."""
    return name == ",".join(row) or list(map(comparable, name.split(","))) == list(map(comparable, row))


def _one_for_each_repeat(
    entries: list[Entry], axes: Sequence[str], ignored: Sequence[str]
) -> dict[Labels, Entry]:
    """Of several, the newest of today's code, or else the newest. `entries` are in the order of their starts."""
    by_repeat = defaultdict(list)
    for entry in entries:
        by_repeat[_repeat(entry, axes)].append(entry)
    keys = [key for key in differing_settings(entries) if key not in (*REPEATS, "data", *ignored)]
    keys += [key for same in by_repeat.values() for key in differing_settings(same)]
    if keys:
        values = sorted({as_typed(entry.settings.get(keys[0])) or "null" for entry in entries})
        raise UserError(
            f"One cell would mix runs with {keys[0]}={' and '.join(values[:3])}. Add that key to --rows or --columns, "
            "or choose a value by --where. If it only follows the seed or the fold, pass it to --ignore."
        )
    return {
        repeat: min(reversed(same), key=lambda run: run.is_out_of_date) for repeat, same in by_repeat.items()
    }


def _cell(runs: dict[Labels, Entry], repeats: list[Labels], score: str) -> Cell:
    """`repeats` are those of the whole table."""
    cell = Cell()
    for repeat in repeats:
        if not (run := runs.get(repeat)) or run.status != "finished":
            flaws = [run.status if run else "missing"]
        elif (value := run.scores.get(score)) is None or not math.isfinite(value):
            flaws = [f"without a finite {score}"]
        else:
            cell.scores[repeat], flaws = value, _flaws_of(run, score)
        name = " ".join(f"{key}={each}" for key, each in zip(REPEATS, repeat, strict=True) if each)
        for flaw in flaws:
            cell.flaws.setdefault(flaw, []).extend([name] if name else [])
    if len({runs[repeat].result.get("virtual_devices") for repeat in cell.scores}) > 1:
        cell.flaws["its runs have different numbers of virtual devices"] = []
    return cell


def _flaws_of(run: Entry, score: str) -> list[str]:
    flaws, later = ["inexact"] if why_inexact(run.result) else [], run.later_for(score)
    is_rescored = later and is_by_todays_code(later)
    if run.is_out_of_date:
        flaws.append(RESCORED if is_rescored else "trained with other code than there is now")
    if not is_rescored and (later or "accepted_edits" in run.result):
        flaws.append("scored with other code than there is now")
    if later and later.warning:
        flaws.append("scored on data that may hold training samples")
    return flaws


def _independent(scores: dict[Labels, float]) -> np.ndarray:
    """Where there are several folds, each counts once, with its mean over the seeds."""
    by_fold = defaultdict(list)
    for (fold, _), value in scores.items():
        by_fold[fold].append(value)
    return np.array([*map(np.mean, by_fold.values())] if len(by_fold) > 1 else [*scores.values()])


def _mode(score: str, entries: list[Entry]) -> str | None:
    """As the runs have chosen their best checkpoints, or else as its name tells."""
    name = without_label(score).partition("/")[2]
    modes = {mode for metric, mode in (each.criterion for each in entries) if metric == name and mode}
    return modes.pop() if len(modes) == 1 else mode_of(score)
