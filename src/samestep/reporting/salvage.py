"""Reads what is left of `metrics.csv` and `trace.jsonl` after a bad disk, an editor or a spreadsheet."""

import csv
import json
import logging
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from samestep.system.charsets import encoding_of
from samestep.system.files import atomic_write, held, set_aside, write_csv

log = logging.getLogger(__name__)

_TRACE_LINE = re.compile(rb'\{"step": \d+, "epoch": (\d+), "batch": (\d+), "loss": [^\0\r]*\}\}\n')
_START = 16  # bytes. They tell UTF-16, which damage further on would rule out
_DECIMAL_COMMA = re.compile(r"[+-]?\d+,\d+([eE][+-]?\d+)?")


def mend_metrics(path: Path, before: int, columns: Sequence[str]) -> None:
    """Make the rows of the steps `before` this one as samestep writes them. `columns` replace a lost header.

    What comes later is about to be written again, and a kill often leaves a part of a line there.
    """
    if before == 0:
        if path.exists() and not _is_clean(path, 0):
            log.warning("%s is damaged, and is kept as %s.", path, set_aside(path).name)
        return
    if not path.exists():
        log.warning("%s is missing. It begins anew at step %d.", path, before)
    elif not _is_clean(path, before):
        columns, rows = _salvaged_rows(path, columns)
        kept = [rows[step] for step in sorted(rows) if step < before]
        _warn(path, f"{len(kept)} of the {before} steps so far")
        write_csv(path, columns, kept)


def _is_clean(path: Path, before: int) -> bool:
    with path.open(newline="", encoding="utf-8") as file, suppress(UnicodeError, csv.Error):
        is_whole = re.compile(r'(?!.*"[+-]?\d+,\d)[^\0]*\n').fullmatch  # and has no decimal comma in quotes
        lines = csv.reader(line if is_whole(line) else "" for line in file)
        header, last = next(lines, []), -1
        if header[:2] != ["step", "epoch"] or "" in header:
            return False
        steps = (
            int(cells[0]) if len(cells) == len(header) and cells[0].isdecimal() else None for cells in lines
        )
        for step in steps:
            if step is None or step >= before:
                break
            if step <= last:
                return False
            last = step
        return last == before - 1 and all(step is None or step >= before for step in steps)
    return False


def _salvaged_rows(path: Path, columns: Sequence[str]) -> tuple[Sequence[str], dict[int, dict[str, str]]]:
    """The columns, and the rows by step."""
    lines, separator = _text(path).splitlines(keepends=True), ","
    for number, line in enumerate(lines[:2]):  # Excel may put "sep=;" first
        for candidate in ",;\t":
            if "\0" not in line and {"step", "epoch"} <= set(names := _cells(line, candidate)):
                columns, separator, lines = names, candidate, lines[number + 1 :]
    width = max(number for number, name in enumerate(columns, 1) if name)  # a spreadsheet may add empty ones
    rows: dict[int, dict[str, str]] = {}
    for line in lines:
        # A live run goes on with commas. After NULs, a line may have lost its start.
        for own in dict.fromkeys((separator, ",")):
            cells = _cells(line.rpartition("\0")[2], own)
            cells = [cell.replace(",", ".") if _DECIMAL_COMMA.fullmatch(cell) else cell for cell in cells]
            row = dict(zip(columns, cells, strict=False))
            is_whole = (
                line.endswith(("\n", "\r")) and "\0" not in line
            )  # though it may lack its empty last cells
            if len(cells) >= (2 if is_whole else width) and (
                step := re.fullmatch(r"(\d+)(\.0*)?", row.get("step", ""))
            ):
                if "\0" not in line or int(step[1]) > max(rows, default=-1):
                    rows.setdefault(int(step[1]), row | {"step": step[1]})
                break
    return list(dict.fromkeys(["step", "epoch", *filter(None, columns)])), rows


def _cells(line: str, separator: str) -> list[str]:
    try:
        return [cell.strip() for cell in next(csv.reader([line], delimiter=separator), [])]
    except csv.Error:
        return []


def _text(path: Path) -> str:
    data = path.read_bytes()
    encoding = encoding_of(data[:_START])
    return data.decode(encoding if encoding == "utf-16" else encoding_of(data), errors="replace")


def cut_trace(path: Path, position: tuple[int, int]) -> None:
    """Keep every good line from before this (epoch, batch)."""
    if not path.exists():
        return
    length = 0
    with path.open("rb") as file:
        for line in file:  # only the start of each is parsed, since its samples may be many
            if not (found := _TRACE_LINE.fullmatch(line)):
                break
            if (int(found[1]), int(found[2])) >= position:
                return _truncate(path, length)
            length += len(line)
        else:
            return
    good = [line for at, line in _salvaged_lines(path) if at < position]
    is_cut_short = not line.endswith(b"\n") and b'{"step": '.startswith(line.rstrip(b"\0")[:9])  # by a kill
    if is_cut_short and sum(map(len, good)) == length:
        return _truncate(path, length)
    _warn(path, f"{len(good)} lines")
    with atomic_write(path) as mended:
        mended.writelines(good)


def _truncate(path: Path, length: int) -> None:
    with held(path.open("r+b")) as file:
        file.truncate(length)


def trace_lines(path: Path, step: int | None = None) -> Iterator[dict[str, Any]]:
    """The whole lines of a trace, or those of one step."""
    if not path.exists():
        return
    with path.open("rb") as file:
        start = file.read(_START)
    with path.open(encoding=encoding_of(start), errors="replace") as text:
        for line in text:
            if step is None or f'"step": {step},' in line:
                with suppress(ValueError, TypeError):
                    if {"step", "epoch", "batch", "loss", "samples"} <= (
                        entry := dict(json.loads(line))
                    ).keys():
                        yield entry


def metric_rows(path: Path) -> list[dict[str, str]]:
    """The whole rows of a `metrics.csv`, however it was saved. The file stays as it is."""
    rows = _salvaged_rows(path, ["step", "epoch"])[1] if path.exists() else {}
    return [rows[step] for step in sorted(rows)]


def _salvaged_lines(path: Path) -> Iterator[tuple[tuple[int, int], bytes]]:
    for piece in re.split(r"[\0\r\n]+", _text(path)):
        with suppress(ValueError, KeyError, TypeError):
            entry = json.loads(piece)
            yield (int(entry["epoch"]), int(entry["batch"])), json.dumps(entry).encode() + b"\n"


def _warn(path: Path, kept: str) -> None:
    aside = set_aside(path, copy=True)
    log.warning(
        f"{path} is damaged, or was saved by another program. {kept} are kept, and all is in {aside.name}."
    )
