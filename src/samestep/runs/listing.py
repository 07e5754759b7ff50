"""List the runs with their status, progress and best metric: python -m samestep.runs.listing [FOLDER or URL]"""

import os
import sys
import tempfile
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

from samestep import leases
from samestep.errors import RunError
from samestep.remote import lease, manifest, urls
from samestep.remote.bucket import Bucket
from samestep.remote.fetching import download
from samestep.reporting import console
from samestep.runs.folder import RunFolder

# A run, its result, and whether it is held if that can be told.
Found = tuple[Path, dict[str, Any], bool | None]


def rows(outputs: Path) -> Iterator[list[Any]]:
    for folder, result, is_held in (_in_a_bucket if urls.url_of(outputs) else _on_disk)(outputs):
        status = result.get("status", "unreadable")
        if is_held:
            status = "running"
        elif is_held is False and status == "running":  # it was killed, and could not say so
            status = "interrupted"
        progress = "/".join(
            str(result[key]) for key in ("step", "total_steps") if result.get(key) is not None
        )
        best = result.get("best") or {}
        yield [folder.relative_to(outputs), status, progress, best.get("metric"), best.get("score")]


def _on_disk(outputs: Path) -> Iterator[Found]:
    found = [path for pattern in ("*/run.json", "*/*/run.json") for path in outputs.glob(pattern)]
    for folder in (path.parent for path in sorted(found, key=lambda path: path.stat().st_mtime)):
        result, is_held = {}, None
        with suppress(OSError):  # another user's folder
            result = RunFolder(folder).read("result.json")
        with suppress(OSError):
            is_held = leases.is_held(folder)
        yield folder, result, is_held


def _in_a_bucket(outputs: Path, depth: int = 2) -> Iterator[Found]:
    for bucket in (Bucket(outputs / name) for name in Bucket(outputs).folders()):
        if found := manifest.newest(bucket):
            with tempfile.TemporaryDirectory() as scratch:
                if entry := found.files.get("result.json"):
                    download(bucket, entry, Path(scratch, "result.json"))
                yield bucket.folder, RunFolder(Path(scratch)).read("result.json"), lease.is_held(bucket)
        elif depth > 1:  # a sweep
            yield from _in_a_bucket(bucket.folder, depth - 1)


def main() -> None:
    root = sys.argv[1] if sys.argv[1:] else os.environ.get("SAMESTEP_OUTPUTS", "outputs")
    try:
        urls.check("The folder", root)
        console.table(
            f"Runs in {root}", ["run", "status", "steps", "best by", "score"], rows(urls.local_path(root))
        )
    except RunError as error:
        print(f"error: {error}", file=sys.stderr)
        sys.exit(error.exit_code)


if __name__ == "__main__":
    main()
