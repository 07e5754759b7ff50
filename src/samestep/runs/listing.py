"""samestep-runs: lists runs with their scores and the settings in which they differ, and compares them."""

import argparse
import operator
import os
import re
import sys
from collections.abc import Callable, Iterator
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

from samestep.errors import RunError, UserError
from samestep.reporting import console
from samestep.runs import layers, table_command
from samestep.runs.entries import (
    LABELS,
    Entry,
    as_typed,
    comparable,
    differing_settings,
    entries_in,
    gaps_in,
    known,
)
from samestep.runs.later_scores import without_label
from samestep.runs.outputs import Output
from samestep.system import failures, terminal, urls
from samestep.system.files import write_csv

Row = dict[str, Any]

_ABOUT = ("run", "date", "status", "steps")
_ORDERS = {"<": operator.lt, "<=": operator.le, ">": operator.gt, ">=": operator.ge}
_EXAMPLES = """examples:
  samestep-runs --where status=finished --where 'optimizer.lr<0.01' --sort val/loss --top 5
  samestep-runs outputs/sweep-0123456789 --csv runs.csv
  samestep-runs --rows model --columns optimizer.lr --baseline STID --table results.tex
  samestep-runs outputs/first outputs/second
  samestep-runs outputs/first outputs/second --layers
  samestep-runs before/layers.jsonl after/layers.jsonl"""


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        "samestep-runs",
        description="List runs, with the settings in which they differ. Named runs are also compared on a page.",
        epilog=_EXAMPLES,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    add = parser.add_argument
    add(
        "folders",
        nargs="*",
        metavar="FOLDER",
        help="a run or a folder of runs, also as a URL (default: outputs). Or two reports of replay.py train=true",
    )
    add(
        "--where",
        action="append",
        default=[],
        metavar="TEST",
        help="KEY=VALUE, where * is any text; or !=, <, <=, >, >=",
    )
    add("--sort", metavar="KEY", help="run, date, status, steps, a score or a setting; the lowest first")
    add("--reverse", action="store_true", help="the highest first")
    add("--top", type=int, metavar="N", help="only the first N")
    add("--csv", type=Path, metavar="FILE", help="write the list, with every score")
    add("--html", type=Path, metavar="FILE", help="write the page that compares the listed runs")
    add(
        "--layers",
        action="store_true",
        help="train two runs' steps again, to find the layer in which they part",
    )
    add(
        "--replay-with",
        action="append",
        default=[],
        metavar="ARGUMENT",
        help="under --layers, one for replay.py, as in --replay-with=trainer.accelerator=cpu",
    )
    table_command.add_options(parser)
    return parser


def main() -> None:
    terminal.forgive()
    sys.path.append(os.getcwd())  # where a run finds the user's code
    try:
        with failures.explained():
            asked = _parser().parse_intermixed_args()
            if any(each.endswith(".jsonl") or os.path.isfile(each) for each in asked.folders):
                layers.compare_reports(asked.folders)
            else:
                _list(asked)
    except RunError as error:
        print(f"error: {error}", file=sys.stderr)
        sys.exit(error.exit_code)


def _list(asked: argparse.Namespace) -> None:
    outputs = os.environ.get("SAMESTEP_OUTPUTS", "outputs")
    entries = _chosen(_named(asked.folders or [outputs], must_exist=bool(asked.folders)), asked)
    gaps = [gap for each in asked.folders or [outputs] for gap in gaps_in(urls.local_path(each))]
    if any(getattr(asked, option) for option in table_command.OPTIONS):
        return table_command.tabulate(list(entries.values()), gaps, asked)
    for gap in gaps:
        print(f"warning: {gap}.", file=sys.stderr)
    if asked.layers and len(entries) != 2:
        raise UserError(f"--layers compares two runs, and these are {len(entries)}. Name the folders of two.")
    if asked.replay_with and not asked.layers:
        raise UserError(f"--replay-with={asked.replay_with[0]} is for --layers. Add that, or leave it out.")
    keys = differing_settings(list(entries.values()))
    table = [
        {key: values[key] for key in _ABOUT}
        | entry.scores
        | {key: as_typed(entry.settings.get(key)) for key in keys}
        for name, entry in entries.items()
        for values in [_values(name, entry)]
    ]
    scores = list(dict.fromkeys(name for entry in entries.values() for name in entry.scores))
    best_by = {str(entry.best.get("metric")).partition("/")[2] for entry in entries.values()}
    main = [
        name for name in scores if without_label(name).partition("/")[2] in best_by or name == asked.sort
    ] or scores[:2]
    console.table(
        f"Runs in {', '.join(asked.folders or [outputs])}",
        [*_ABOUT, *main, "settings"],
        (
            [
                *map(row.get, (*_ABOUT, *main)),
                " ".join(_briefly(key, str(row[key])) for key in keys if row[key]),
            ]
            for row in table
        ),
    )
    if asked.csv:
        with Output(asked.csv, "--csv").replaced() as new:
            write_csv(new / asked.csv.name, [*_ABOUT, *scores, *keys], table)
        print(f"Table: {asked.csv}")
    if entries and (asked.html or asked.layers or len(asked.folders) > 1):
        from samestep.runs import comparison  # only now, as it takes matplotlib

        page = (
            asked.html or Path("outputs" if urls.is_url(outputs) else outputs, "comparison.html").expanduser()
        )
        partings = comparison.write(page, entries, table)
        if len(partings) <= 10:
            for one, other, finding, _ in partings:
                print(f"{one} and {other}: {finding}")
        print(f"Page: {page}")
        if asked.layers and partings[0].step is not None:
            print(layers.where_they_part(list(entries.values()), partings[0].step, asked.replay_with))


def _named(folders: list[str], must_exist: bool) -> dict[str, Entry]:
    """By their paths from the folder that holds them all."""
    found: dict[Path, Entry] = {}
    for given in folders:
        urls.check("The folder", given)
        entries = entries_in(folder := urls.local_path(given))
        if must_exist and not entries and (len(folders) > 1 or not (folder.is_dir() or urls.is_url(given))):
            raise UserError(f"There is no run in {given}. A run's folder has a run.json.")
        found |= {Path(os.path.abspath(entry.folder)): entry for entry in entries}
    places = [*map(os.path.abspath, map(urls.local_path, folders)), *(str(path.parent) for path in found)]
    return {str(path.relative_to(os.path.commonpath(places))): entry for path, entry in found.items()}


def _values(name: str, entry: Entry) -> Row:
    date = entry.started and f"{entry.started.astimezone():%Y-%m-%d %H:%M}"
    status = f"{entry.status}, inexact" if console.why_inexact(entry.result) else entry.status
    labels = {key: entry.result[key] for key in LABELS if key in entry.result}
    about = {"run": name, "date": date, "status": status, "steps": entry.progress}
    return labels | entry.settings | entry.scores | about


def _chosen(entries: dict[str, Entry], asked: argparse.Namespace) -> dict[str, Entry]:
    values = {
        name: _values(name, entry) | {"steps": entry.result.get("step")} for name, entry in entries.items()
    }
    keys, names = {key for row in values.values() for key in row}, list(entries)

    for text in asked.where:
        key, holds = _test(text)
        known(key, keys)
        names = [name for name in names if holds(values[name].get(key))]
    if asked.sort:
        key = known(asked.sort, keys)
        lacking = [name for name in names if comparable(values[name].get(key)) is None]
        having = [name for name in names if name not in lacking]
        names = (
            sorted(having, key=lambda name: comparable(values[name][key]), reverse=asked.reverse) + lacking
        )
    elif asked.reverse:
        names.reverse()
    if asked.top is not None and asked.top < 1:
        raise UserError(f"--top {asked.top} must be 1 or more.")
    return {name: entries[name] for name in names[: asked.top]}


def _test(text: str) -> tuple[str, Callable[[object], bool]]:
    if not (parts := re.fullmatch(r"\s*([^<>=!]+?)\s*(<=|>=|!=|==?|<|>)\s*(.*?)\s*", text)):
        raise UserError(
            f"--where {text} must be a key, one of = != < <= > >=, and a value. Quote it: 'seed<3'."
        )
    key, sign, wanted = parts.groups()

    def holds(value: object) -> bool:
        own, other = comparable(value), comparable(wanted)
        if sign in _ORDERS:
            return own is not None and own[0] == other[0] and _ORDERS[sign](own, other)
        shown = as_typed(value) or "null"
        return (own == other or shown == wanted or fnmatchcase(shown, wanted)) != (sign == "!=")

    return key, holds


def _briefly(key: str, text: str) -> str:
    """`data` is a fingerprint, of which the start tells two apart."""
    return f"{key}={text[:12] if key == 'data' and text.isalnum() else text}"


def rows(outputs: Path) -> Iterator[list[object]]:
    """For scripts: each run's path, status and steps, and the name and the score of its best validation."""
    for entry in entries_in(outputs):
        yield [
            Path(os.path.relpath(entry.folder, outputs)),
            entry.status,
            entry.progress,
            *map(entry.best.get, ("metric", "score")),
        ]


if __name__ == "__main__":
    main()
