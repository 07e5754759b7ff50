"""List the runs with their status, progress and best metric: python -m samestep.runs.listing [FOLDER]"""

import os
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from samestep.reporting import console
from samestep.runs.folder import RunFolder


def rows(outputs: Path) -> Iterator[list[Any]]:
    found = [path for pattern in ("*/run.json", "*/*/run.json") for path in outputs.glob(pattern)]
    for folder in (path.parent for path in sorted(found, key=lambda path: path.stat().st_mtime)):
        try:
            result = RunFolder(folder).read("result.json")
        except OSError:
            result = {}
        status = result.get("status", "unreadable")
        if is_live := _live(folder):
            status = "running"
        elif is_live is not None and status == "running":  # it was killed, and could not say so
            status = "interrupted"
        progress = "/".join(str(result[key]) for key in ("step", "total_steps") if key in result)
        best = result.get("best") or {}
        yield [folder.relative_to(outputs), status, progress, best.get("metric"), best.get("score")]


def _live(folder: Path) -> bool | None:
    try:
        with FileLock(folder / ".lock", timeout=0):
            return False
    except Timeout:
        return True
    except OSError:  # another user's folder
        return None


def main() -> None:
    root = Path(sys.argv[1] if sys.argv[1:] else os.environ.get("SAMESTEP_OUTPUTS", "outputs"))
    console.table(f"Runs in {root}", ["run", "status", "steps", "best by", "score"], rows(root))


if __name__ == "__main__":
    main()
