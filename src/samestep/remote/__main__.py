"""Copy a run from its bucket to a folder: python -m samestep.remote URL FOLDER"""

import sys
from pathlib import Path

from samestep.errors import RunError, UserError
from samestep.remote import fetching, manifest
from samestep.remote.bucket import Bucket
from samestep.system import failures, urls


def copy_run(url: str, folder: Path) -> None:
    urls.check("The first argument", url)
    if not (urls.is_url(url) and (found := manifest.newest(bucket := Bucket(urls.local_path(url))))):
        raise UserError(
            f"{url} is no run in a bucket. `python -m samestep.runs.listing URL` lists those that are."
        )
    if folder.exists() and any(folder.iterdir()):
        raise UserError(f"{folder} is not empty. Name a new folder.")
    for name, entry in found.files.items():
        if not fetching.download(bucket, entry, folder / name) and not name.endswith(".damaged"):
            raise RunError(
                f"{url}/{name} is damaged, or the run has replaced it since. Try again in a new folder."
            )


if __name__ == "__main__":
    try:
        if len(sys.argv) != 3:
            raise UserError(__doc__)
        with failures.explained():
            copy_run(sys.argv[1], Path(sys.argv[2]))
    except RunError as error:
        print(f"error: {error}", file=sys.stderr)
        sys.exit(error.exit_code)
