"""The layer, gradient or update in which two runs part, or two reports of a step. It needs no torch."""

import subprocess
import sys
import tempfile
from bisect import bisect_left
from functools import cache
from pathlib import Path

from samestep.errors import RunError, UserError
from samestep.remote.storage import fetch
from samestep.runs.entries import Entry
from samestep.system import urls
from samestep.verification.report import NAME, Report

_REPLAY = [sys.executable, "-c", "from samestep.commands.cli import replay; replay()"]


def compare_reports(names: list[str]) -> None:
    """Raises `RunError` if any bit differs."""
    if len(names) != 2:
        raise UserError(f"{' '.join(names)}: name either folders of runs, or two reports such as {NAME}.")
    for name in names:
        urls.check("The report", name)
        fetch(urls.local_path(name))
    one, other = (Report.read(urls.local_path(name)) for name in names)
    steps, machines = ([report.about[key] for report in (one, other)] for key in ("step", "machine"))
    if steps[0] != steps[1]:
        raise UserError(
            f"The reports are of the steps {steps[0]} and {steps[1]}. Make both with the same step=."
        )
    if difference := one.difference(other):
        unlike = [key for key in machines[0] if machines[0][key] != machines[1].get(key)]
        lines = [
            f"They were made with {key} {machines[0][key]} and {machines[1].get(key)}." for key in unlike
        ]
        raise RunError("\n".join([difference, *lines]))
    print(f"The reports agree in every bit of step {steps[0]}.")


def where_they_part(runs: list[Entry], step: int, arguments: list[str]) -> str:
    """`step` is the first whose loss differs. The weights may have parted before that."""

    @cache
    def reports(step: int) -> list[Report]:
        print(f"Training step {step} of both again ...", flush=True)
        return [_replayed(run.folder, step, arguments) for run in runs]

    def begin_unlike(step: int) -> bool:
        one, other = reports(step)
        return one.start != other.start

    first = min(step, max((run.result.get("parent") or {}).get("step", 0) for run in runs))
    if step > first and begin_unlike(step):
        step -= 1  # as it usually is
        if step > first and begin_unlike(step):
            step = first + bisect_left(range(first + 1, step), True, key=begin_unlike)
    one, other = reports(step)
    lines = [
        f"{each.about['run']}: {each.about['verdict']}" for each in (one, other) if each.about["differs"]
    ]
    if difference := one.difference(other):
        return "\n".join([*lines, difference])
    if not lines:
        return f"Step {step} is the same in both, so they part after it, as in a hook at the epoch's end."
    return "\n".join(
        [
            *lines,
            f"Here step {step} is the same in both, so they part by their code, their data or their machines. Make a "
            "report with each of those, by replay.py train=true, and compare the two.",
        ]
    )


def _replayed(run: Path, step: int, arguments: list[str]) -> Report:
    """Each in a process of its own, as one run's code may leave state that changes the other's."""
    with tempfile.TemporaryDirectory() as folder:
        # A file, since a folder would stand for its newest sibling.
        own = [
            f"checkpoint={urls.shown(run)}/checkpoints/last.ckpt",
            f"step={step}",
            "train=true",
            f"output={folder}",
        ]
        done = subprocess.run(
            [*_REPLAY, *own, *arguments], stdin=subprocess.DEVNULL, capture_output=True, text=True
        )
        if Path(folder, NAME).exists():
            return Report.read(Path(folder, NAME))
    kind = UserError if done.returncode == UserError.exit_code else RunError
    said = done.stderr.rpartition("\nerror: ")[2].removeprefix("error: ").strip()
    raise kind(
        f"Step {step} of {urls.shown(run)} cannot be trained again: {said}\n"
        "To give replay.py an argument, add --replay-with=ARGUMENT."
    )
