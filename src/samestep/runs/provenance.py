"""What a run was made from: the config, the command, the commit and the packages."""

import shlex
import subprocess
from datetime import UTC, datetime
from functools import cache
from importlib.metadata import distributions
from pathlib import Path

import yaml

from samestep.config.job import Job
from samestep.system.credentials import hidden_in
from samestep.system.files import write_text


def record(job: Job, folder: Path, code: str) -> None:
    """Replace `config.yaml`, and add this start to `provenance/`."""
    write_text(folder / "config.yaml", yaml.safe_dump(job.shareable_cfg, sort_keys=False, allow_unicode=True))
    kept = folder / "provenance"
    kept.mkdir(exist_ok=True)
    with (kept / "commands.txt").open("a", errors="backslashreplace") as file:
        file.write(f"# {datetime.now(UTC):%Y-%m-%d %H:%M:%S} UTC, code {code}\n{shlex.join(job.command)}\n")
    for name, text in ((f"git-{code}.diff", _git), (f"packages-{code}.txt", packages)):
        if not (kept / name).exists():
            write_text(kept / name, hidden_in(text()))


def has_started(job: Job, folder: Path) -> bool:
    """Whether this very command has started the run in `folder`."""
    file = folder / "provenance/commands.txt"
    commands = file.read_text(errors="replace").splitlines() if file.is_file() else []
    return bool(job.command) and shlex.join(each for each in job.command if each != "--dry-run") in commands


def _git() -> str:
    def ask(*arguments: str) -> str:
        output = subprocess.check_output(["git", *arguments], stderr=subprocess.DEVNULL)
        return output.decode(errors="replace")

    try:
        return f"commit {ask('rev-parse', 'HEAD')}{ask('status', '--short')}\n{ask('diff', '--no-ext-diff', 'HEAD')}"
    except (OSError, subprocess.CalledProcessError):
        return "The working directory is not in a git repository with a commit.\n"


@cache
def packages() -> str:
    found = (package.metadata for package in distributions())
    return "".join(sorted({f"{package['Name']}=={package['Version']}\n" for package in found}, key=str.lower))
