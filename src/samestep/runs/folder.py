"""A run's folder, and the JSON files in it."""

import json
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from samestep.config.job import Job, Result
from samestep.errors import UserError
from samestep.files import write_json


@dataclass
class RunFolder:
    path: Path
    id: str = ""
    finished: bool = False
    start: Path | None = None  # the checkpoint to continue

    def read(self, name: str) -> dict[str, Any]:
        """A JSON file of the run, or an empty dict if it is not there."""
        try:
            return dict(json.loads((self.path / name).read_text()))
        except (FileNotFoundError, NotADirectoryError):
            return {}
        except (ValueError, TypeError) as error:
            raise UserError(
                f"{self.path / name} is damaged ({error}). Restore it, or use resume=never."
            ) from error

    def update_result(self, **changes: Any) -> Result:
        result = self.read("result.json") | changes | {"folder": str(self.path)}
        write_json(self.path / "result.json", result)
        return result


def path_for(job: Job, name: str) -> Path:
    """`run.dir`, or else `name` among the outputs. Each job of a sweep has a folder of its own."""
    if job.sweep_folder:
        return (job.settings.run.dir or job.sweep_folder) / f"{job.number}-{name}"
    return job.settings.run.dir or job.settings.paths.outputs / name


def label_of(job: Job) -> str:
    """The job's name, as far as it can be part of a folder's."""
    return re.sub(r"[^A-Za-z0-9_.+=-]+", "_", job.name)[:100]
