"""What a list of runs knows of each, from a disk or from a bucket. It needs no torch."""

import difflib
import math
import re
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from datetime import UTC, datetime
from functools import cache
from pathlib import Path
from typing import Any

from samestep.errors import UserError
from samestep.remote import storage
from samestep.reporting.summary import swept_settings
from samestep.runs import later_scores
from samestep.runs.code import code_digest
from samestep.runs.elsewhere import DEPTH
from samestep.runs.folder import RunFolder
from samestep.runs.later_scores import LaterScores
from samestep.runs.sweep_files import all_records, is_unfinished
from samestep.system import leases, urls
from samestep.system.nodes import targets

LABELS = ("name", "variant")  # in result.json. They serve as settings do
EARLIEST = datetime.min.replace(tzinfo=UTC)  # for a run whose start is not known
_COMMANDS = "provenance/commands.txt"
_code_now = cache(code_digest)


@dataclass
class Entry:
    folder: Path
    result: dict[str, Any]
    settings: dict[str, Any]  # its identity
    started: datetime | None
    is_held: bool | None  # None if that cannot be told
    code: str = ""  # the digest of its source files
    later: list[LaterScores] = field(default_factory=list)  # from eval.py
    other_variants: list[str] = field(default_factory=list)  # of its sweep, that have the same settings

    @property
    def status(self) -> str:
        status = "pruned" if self.result.get("pruned") else self.result.get("status", "unreadable")
        if self.is_held is False and status == "running":  # it was killed, and could not say so
            return "interrupted"
        return "running" if self.is_held else status

    @property
    def is_out_of_date(self) -> bool:
        """Whether its command would train it anew for a change of code. Only that command reads the data."""
        is_federated = any(key.startswith("federation.") for key in self.settings)
        return self.code != _code_now(frozenset(targets(self.settings)), is_federated)

    @property
    def progress(self) -> str:
        return "/".join(
            str(self.result[key]) for key in ("step", "total_steps") if self.result.get(key) is not None
        )

    @property
    def best(self) -> dict[str, Any]:
        return self.result.get("best") or {}

    @property
    def criterion(self) -> tuple[str, str | None]:
        """`best.metric` without its split, and `best.mode`. A run may have them and choose no checkpoint."""
        metric = self.best.get("metric") or f"val/{self.settings.get('best.metric')}"
        return metric.partition("/")[2], self.best.get("mode") or self.settings.get("best.mode")

    @property
    def scores(self) -> dict[str, float]:
        """An unfinished run has only its best validation so far."""
        so_far = {self.best["metric"]: self.best.get("score")} if "metric" in self.best else {}
        scores = so_far | self.result.get("metrics", {})
        names = dict.fromkeys(name for each in self.later for name in each.by_name)
        return scores | {name: later.by_name[name] for name in names if (later := self.later_for(name))}

    def later_for(self, score: str) -> LaterScores | None:
        """What this score is from, unless that is the run itself. Today's code comes first, and then the newest."""
        found = [each for each in self.later if score in each.by_name]
        # An accepted edit may have changed how the score is computed.
        has_it = score in self.result.get("metrics", {}) and "accepted_edits" not in self.result
        if not found or (has_it and not self.is_out_of_date):
            return None
        return sorted(found, key=is_by_todays_code)[-1]


def is_by_todays_code(scores: LaterScores) -> bool:
    return scores.code == _code_now(frozenset(scores.targets), False)


def entries_in(folder: Path) -> list[Entry]:
    """The run in this folder, or else those in it and in its sweeps, the oldest first.

    A sweep also has the runs that its jobs have found elsewhere.
    """
    found = {entry.folder.resolve(): entry for entry in _within(folder)}
    for sweep in [*_sweeps_in(folder, found), folder]:
        _follow_records(sweep, found, adds=sweep is folder)
    return sorted(found.values(), key=lambda entry: entry.started or EARLIEST)


def gaps_in(folder: Path) -> list[str]:
    """What this sweep lacks, or else the latest sweep in this folder."""
    sweep = folder if all_records(folder) else [folder, *_sweeps_in(folder, ())][-1]
    gaps = ["it has not reached its end, and may have further jobs"] if is_unfinished(sweep) else []
    records = [record for record in all_records(sweep).values() if "checkpoint" not in record]
    for record, own in zip(records, swept_settings([each["overrides"] for each in records]), strict=True):
        job = " ".join([f"job {record['job']}", *(f"{key}={value}" for key, value in own.items())])
        if record["status"] == "failed":
            gaps.append(f"{job} has failed")
        elif record.get("folder") and not any(map(_has_a_run, _places(sweep, record["folder"]))):
            gaps.append(f"the run of {job} is gone")
    return [f"In {sweep.name}, {gap}" for gap in gaps]


def _sweeps_in(folder: Path, runs: Iterable[Path]) -> list[Path]:
    """The one that was run last comes last."""
    records = {path.parent: path.stat().st_mtime for path in folder.resolve().glob("*/.jobs")}
    others = {run.parent for run in runs if run.parent.parent == folder.resolve()}  # such as a bucket's
    return sorted({*records, *others}, key=lambda sweep: records.get(sweep, 0))


def _follow_records(sweep: Path, found: dict[Path, Entry], adds: bool) -> None:
    """Give each run the names of its variants in this sweep. `adds` also takes in those that lie elsewhere."""
    names = defaultdict(list)
    for record in all_records(sweep).values():
        places = _places(sweep, record["folder"]) if record.get("folder") else []
        entries = (found.get(each.resolve()) or (_run_at(each) if adds else None) for each in places)
        if entry := next(filter(None, entries), None):
            found[entry.folder.resolve()] = entry
            if record.get("variant"):
                names[entry.folder].append(record["variant"])
                entry.result["variant"], *entry.other_variants = names[entry.folder]


def _places(sweep: Path, named: str) -> list[Path]:
    """A record's path is from where its command ran, and the outputs may have moved since."""
    path, outputs = urls.local_path(named), sweep.resolve().parent
    return [outputs / path.parent.name / path.name, sweep / path.name, outputs / path.name, path]


def _run_at(folder: Path) -> Entry | None:
    return next(_within(folder), None) if _has_a_run(folder) else None


def _has_a_run(folder: Path) -> bool:
    storage.fetch(folder / "run.json")
    return (folder / "run.json").is_file()


def _within(folder: Path) -> Iterator[Entry]:
    return _in_a_bucket(folder) if urls.url_of(folder) else _on_disk(folder)


def _on_disk(folder: Path) -> Iterator[Entry]:
    found = [*folder.glob("run.json")] or [
        path for depth in range(1, DEPTH + 1) for path in folder.glob("*/" * depth + "run.json")
    ]
    found = [
        path for path in found if not any(name.startswith(".") for name in path.relative_to(folder).parts)
    ]
    for path in sorted(found, key=lambda path: path.stat().st_mtime):
        is_held = None
        with suppress(OSError):
            is_held = leases.is_held(path.parent)
        yield _entry(path.parent, is_held)


def _in_a_bucket(folder: Path) -> Iterator[Entry]:
    for run, is_held in storage.runs_in(folder, ("run.json", "result.json", _COMMANDS, later_scores.FILE)):
        yield _entry(run, is_held)


def _entry(folder: Path, is_held: bool | None) -> Entry:
    run, entry = RunFolder(folder), Entry(folder, {}, {}, None, is_held)
    with suppress(OSError):  # another user's folder
        entry.result, about = run.read("result.json"), run.read("run.json")
        entry.settings, entry.code = about.get("settings", {}), about.get("code", "")
        entry.later = later_scores.read(folder)
    with suppress(OSError, ValueError):
        if first := re.search(rb"# (\d{4}-[\d :-]+) UTC", (folder / _COMMANDS).read_bytes()):
            entry.started = datetime.fromisoformat(first[1].decode()).replace(tzinfo=UTC)
    return entry


def differing_settings(entries: list[Entry]) -> list[str]:
    """Two runs with other models differ in `model._target_`. A key that only one model has then says nothing more."""
    known = [entry.settings for entry in entries if entry.settings]
    keys = dict.fromkeys(key for settings in known for key in settings)
    found = []
    for key in keys:
        kinds = [f"{key[: dot.start()]}._target_" for dot in re.finditer(r"\.", key)]
        kinds += ["dataset._target_"] if key in ("data", "order of sources") else []
        values: dict[str, set[str]] = {}
        for settings in known:
            kind = str([settings.get(each) for each in kinds if each != key])
            values.setdefault(kind, set()).add(repr(settings.get(key)))
        shared = {repr(settings[key]) for settings in known if key in settings and "." in key}
        if any(len(alike) > 1 for alike in (shared, *values.values())):
            found.append(key)
    return found


def known(key: str, keys: Collection[str]) -> str:
    if keys and key not in keys:
        close = [each for each in keys if later_scores.without_label(each) == key]
        close += difflib.get_close_matches(key, keys)
        ways = dict.fromkeys(close) or [
            "run, date, status, steps, a score, a setting that affects the result"
        ]
        raise UserError(f"No run has {key!r}. Try: {', '.join(ways)}.")
    return key


def comparable(value: Any) -> Any:
    """Numbers come before text, and `1e-3` is the number 0.001. None for no value."""
    if value is None or (isinstance(value, float) and math.isnan(value)):
        return None
    try:
        return 0, float(as_typed(value))
    except ValueError:
        return 1, as_typed(value)


def as_typed(value: object) -> str:
    """As on a command line."""
    if isinstance(value, list):
        return f"[{','.join(as_typed(each) or 'null' for each in value)}]"
    return "" if value is None else str(value).lower() if isinstance(value, bool) else str(value)
