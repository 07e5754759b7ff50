"""From the options of `samestep-runs` to a table."""

import argparse
import re
from dataclasses import replace
from pathlib import Path
from typing import Any

from samestep.errors import UserError
from samestep.runs.entries import EARLIEST, LABELS, Entry, differing_settings, known
from samestep.runs.outputs import Output

OPTIONS = ("rows", "columns", "scores", "ignore", "baseline", "table")


def add_options(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("a table, with each cell's mean over seeds or folds").add_argument
    keys: dict[str, Any] = {
        "type": re.compile(", *").split,
        "action": "extend",
        "default": [],
        "metavar": "KEYS",
    }
    add(
        "--rows",
        **keys,
        help="settings, groups such as model, name or variant (default: all else that differs)",
    )
    add("--columns", **keys, help="likewise")
    add("--scores", **keys, help="such as test/mae,test/rmse (default: the test's of best.metric)")
    add("--ignore", **keys, help="settings that follow the seed or the fold, as init_from may")
    add("--baseline", metavar="ROW", help="give each cell's paired difference from this row")
    add("--digits", type=int, choices=range(10), default=3, metavar="N", help="after the point (default: 3)")
    add("--table", type=Path, metavar="FILE", help="write it as .md, .tex or .csv")


def tabulate(entries: list[Entry], gaps: list[str], asked: argparse.Namespace) -> None:
    from samestep.runs import table, table_files  # only now, as they take NumPy

    if asked.table and asked.table.suffix not in table_files.SUFFIXES:
        raise UserError(f"--table {asked.table} must end in one of {', '.join(table_files.SUFFIXES)}.")
    for option in ("csv", "html", "layers", "top"):
        if getattr(asked, option):
            raise UserError(
                f"--{option} is for the list of runs. Leave it out of a table, which --table FILE writes."
            )
    entries = sorted((each for each in entries if each.settings), key=lambda each: each.started or EARLIEST)
    names = [*dict.fromkeys(name for each in entries if each.status == "finished" for name in each.scores)]
    if not names:
        raise UserError(
            "None of these runs has finished with a score, so there is no table. Check the folder and --where."
        )
    best_by = {f"test/{entry.criterion[0]}" for entry in entries}
    tested = [name for name in names if name.startswith("test/")]
    scores = [known(name, names) for name in dict.fromkeys(asked.scores)]
    scores = scores or [name for name in tested if name in best_by] or (tested or names)[:1]
    settings = {*LABELS, *(key for entry in entries for key in entry.settings)}
    rows, columns, ignored = (
        [known(table.setting_for(key, entries), settings) for key in dict.fromkeys(keys)]
        for keys in (asked.rows, asked.columns, asked.ignore)
    )
    if both := set(rows) & set(columns):
        raise UserError(f"{min(both)} is in both --rows and --columns. Leave it out of one.")
    others = [
        key for key in differing_settings(entries) if key not in (*columns, *ignored, *table.REPEATS, "data")
    ]
    if "variant" in (*rows, *columns):
        entries += [
            replace(each, result=each.result | {"variant": name})
            for each in entries
            for name in each.other_variants
        ]
    made = table.Table(entries, rows or others or ["name"], columns, scores, ignored)
    made.gaps = gaps
    if asked.baseline:
        made.compare_with(asked.baseline)
    print(table_files.markdown(made, asked.digits), end="")
    if asked.table:
        with Output(asked.table, "--table").replaced() as new:
            table_files.write(made, new / asked.table.name, asked.digits)
        print(f"\nTable: {asked.table}")
