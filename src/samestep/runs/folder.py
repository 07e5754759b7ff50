"""A run's folder, and the JSON files in it."""

import json
import logging
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from samestep.config.job import Job, Result
from samestep.errors import Displaced
from samestep.system import leases
from samestep.system.files import set_aside, write_json
from samestep.system.urls import shown

log = logging.getLogger(__name__)

_NEEDED: dict[str, dict[str, type]] = {  # the entries without which a file counts as damaged
    "run.json": {"format": int, "id": str, "settings": dict, "code": str, "revision": str},
    "result.json": {"status": str, "step": int, "metrics": dict},
}


@dataclass
class RunFolder:
    path: Path
    about: dict[str, Any] = field(default_factory=dict)  # what its run.json says
    token: str = ""  # of its lease
    finished: bool = False
    start: Path | None = None  # the checkpoint to continue

    @property
    def id(self) -> str:
        return self.about["id"]

    def read(self, name: str) -> dict[str, Any]:
        """A JSON file of the run, or an empty dict if it is not there or is damaged."""
        try:
            found = dict(json.loads((self.path / name).read_bytes()))
        except (FileNotFoundError, NotADirectoryError, ValueError, TypeError):
            return {}
        is_whole = all(isinstance(found.get(key), kind) for key, kind in _NEEDED.get(name, {}).items())
        return found if is_whole else {}

    def set_aside_if_damaged(self, name: str) -> None:
        if (self.path / name).exists() and not self.read(name):
            kept = set_aside(self.path / name)
            log.warning("%s is damaged. It is kept as %s, and written anew.", self.path / name, kept.name)

    def update_result(self, **changes: object) -> Result:
        with self.changing_result() as result:
            result |= changes
        return result

    @contextmanager
    def changing_result(self) -> Iterator[Result]:
        """While rank zero saves, another rank may record its error, and a watchdog the end of the job."""
        with leases.turn(self.path / ".result", duration=5):
            self.set_aside_if_damaged("result.json")
            result = self.read("result.json") or {"status": "running", "step": 0, "epoch": 0, "metrics": {}}
            yield result
            result["folder"] = shown(self.path)
            write_json(self.path / "result.json", result)


def note_interruption(folder: Path, cause: str = "") -> None:
    """The run is no longer running. A rank that has recorded how it ended knows better."""
    run = RunFolder(folder)
    with suppress(OSError, Displaced):  # a full disk must not hide the error that it caused
        if run.read("result.json").get("status") in ("running", "interrupted"):
            with run.changing_result() as result:
                if result["status"] != "failed":
                    result |= {"status": "interrupted", "error": cause or result.get("error")}


def path_for(job: Job, name: str) -> Path:
    """`run.dir`, or else `name` among the outputs. Each job of a sweep has a folder of its own."""
    if job.sweep_folder:
        return (job.settings.run.dir or job.sweep_folder) / f"{job.number}-{name}"
    return job.settings.run.dir or job.settings.paths.outputs / name


def label_of(job: Job) -> str:
    """The job's name, as far as it can be part of a folder's."""
    return re.sub(r"[^A-Za-z0-9_.+=-]+", "_", job.name)[:100]
