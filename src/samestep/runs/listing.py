"""List the runs with their status, progress and best metric: python -m samestep.runs.listing [FOLDER]"""

import os
import sys
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

from samestep import leases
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
        with suppress(OSError):  # another user's folder
            if leases.is_held(folder):
                status = "running"
            elif status == "running":  # it was killed, and could not say so
                status = "interrupted"
        progress = "/".join(
            str(result[key]) for key in ("step", "total_steps") if result.get(key) is not None
        )
        best = result.get("best") or {}
        yield [folder.relative_to(outputs), status, progress, best.get("metric"), best.get("score")]


def main() -> None:
    root = Path(sys.argv[1] if sys.argv[1:] else os.environ.get("SAMESTEP_OUTPUTS", "outputs"))
    console.table(f"Runs in {root}", ["run", "status", "steps", "best by", "score"], rows(root))


if __name__ == "__main__":
    main()
