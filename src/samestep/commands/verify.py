"""`debug=verify`: does this config keep the promise? Run it briefly in several ways, and compare."""

import json
import math
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from samestep.commands.probe import Probe
from samestep.config.job import Job, Result
from samestep.errors import RunError, Stopped, UserError
from samestep.launch.local import device_count, launch

STEPS, STOP_AFTER = 4, 1
ROUNDING = 1e-7  # relative, at precision 64

Sketches = dict[str, list[float]]


@dataclass
class Trial:
    ranks: list[list[dict[str, Any]]]  # what the probe wrote, by rank and step
    metrics: dict[str, float]


def verify(job: Job) -> Result:
    fixed = bool(job.settings.virtual_devices)
    if job.settings.federation or (job.settings.loader.per_device and not fixed):
        raise UserError(
            "debug=verify checks central training with a global batch. Drop federation= and loader.per_device."
        )
    with tempfile.TemporaryDirectory() as scratch:
        reference = _trial(job, Path(scratch, "uninterrupted"))
        if len(reference.ranks[0]) <= STOP_AFTER + 1:
            raise UserError(f"debug=verify needs a model that trains for at least {STOP_AFTER + 2} steps.")
        resumed = _trial(job, Path(scratch, "stopped and resumed"), stop=True)
        findings = {"Stopped and resumed": _compare(reference, resumed, 0)}
        try:
            device_count(replace(job.settings.trainer, devices=2))
        except UserError:  # a single GPU
            job = job.changed(trainer={"accelerator": "cpu"})
            reference = _trial(job, Path(scratch, "on the CPU"))
        on_two = _trial(job, Path(scratch, "on two devices"), devices=2)
        findings["On two devices"] = _compare(reference, on_two, 0 if fixed else ROUNDING)
    for name, finding in findings.items():
        print(f"{name}: {finding or 'the same.'}")
    if any(findings.values()):
        raise RunError("The promise does not hold for this config.")
    print("The promise holds for this config.")
    return {"status": "finished", "metrics": {}}


def _trial(job: Job, folder: Path, devices: int = 1, stop: bool = False) -> Trial:
    print(f"Running {STEPS} steps {folder.name} ...", flush=True)
    given = job.settings.trainer
    trainer: dict[str, Any] = {"devices": devices, "use_distributed_sampler": True}
    trainer |= {"max_steps": STEPS, "max_epochs": max(STEPS, given.max_epochs or 0), "max_time": None}
    trainer |= {"precision": "32-true" if given.accelerator == "mps" else 64, "deterministic": "warn"}
    trainer |= {"limit_val_batches": 2, "limit_test_batches": 2, "enable_progress_bar": False}
    job = job.changed(logger=None, verify=False, trainer=trainer, resume={"policy": "auto", "path": None})
    job = replace(job.changed(run={"dir": str(folder), "report": False}), sweep_folder=None, quiet=True)
    files = [folder / f"probe-{rank}.jsonl" for rank in range(devices)]
    if stop:
        try:
            launch(replace(job, probes=[Probe(files, STOP_AFTER)]), fork=True)
        except Stopped:
            if not files[0].exists():  # the user's signal, not the probe's
                raise
    metrics = launch(replace(job, probes=[Probe(files)]), fork=True)["metrics"]
    lines = [file.read_text().splitlines() if file.exists() else [] for file in files]
    return Trial([list(map(json.loads, own)) for own in lines], metrics)


def _compare(reference: Trial, other: Trial, tolerance: float) -> str:
    """The first difference and its likely cause, or nothing."""
    split = len(other.ranks) > 1
    for expected, *ranks in zip(reference.ranks[0], *other.ranks, strict=False):
        rows = {name: sums for rank in ranks for name, sums in rank["rows"].items()}
        if row := next(_differing(expected["rows"], rows, tolerance), None):
            return (
                f"the data differs first at step {expected['step']}, in {row}.\n  Likely cause: the data set "
                "draws from a private generator. Use the global ones in __getitem__, or rows.uniform in load_batch."
            )
        # Adam turns the rounding in a gradient of zero into whole steps, so across devices weights do not count.
        for kind in ("loss", "gradient") if split else ("loss", "gradient", "weights"):
            if name := next(_differing(expected[kind], ranks[0][kind], tolerance), None):
                where = "the loss" if kind == "loss" else f"the {kind} of {name}"
                tensor = next(_differing(expected["gradient"], ranks[0]["gradient"], tolerance), None)
                if kind == "loss" and tensor:
                    where += f", then the gradient of {tensor}"
                causes = (
                    _device_causes(expected["causes"] + ranks[0]["causes"], tolerance)
                    if split
                    else [_HIDDEN_STATE]
                )
                finding = f"differs first at step {expected['step']}, in {where}."
                return "\n  Likely cause: ".join([finding, *causes])
    if len(other.ranks[0]) != len(reference.ranks[0]):
        return f"it ran {len(other.ranks[0])} steps, not {len(reference.ranks[0])}.\n  Likely cause: {_HIDDEN_STATE}"
    for name, value in reference.metrics.items():
        if next(_differing({name: [value]}, {name: [other.metrics[name]]}, tolerance), None):
            return (
                f"training agrees, but {name} is {other.metrics[name]}, not {value}.\n  Likely cause: evaluate() "
                "draws random numbers, or a row's result depends on the other rows."
            )
    return ""


def _differing(expected: Sketches, actual: Sketches, tolerance: float) -> Iterator[str]:
    """The names whose numbers differ by more than `tolerance` times the largest expected number."""
    finite = [abs(value) for values in expected.values() for value in values if math.isfinite(value)]
    allowed = tolerance * max(finite, default=0)
    for name, values in expected.items():
        gaps = [abs(a - b) for a, b in zip(values, actual.get(name, []), strict=False)]
        if len(actual.get(name, [])) != len(values) or any(gap > allowed for gap in gaps):
            yield name


_HIDDEN_STATE = (
    "the model has a private generator, or state that is no parameter or buffer. Draw from the global generators, "
    "and keep state in register_buffer."
)


def _device_causes(seen: list[str], tolerance: float) -> list[str]:
    if not tolerance:  # the virtual devices are fixed
        return [
            "the model has a private generator, or its step changes state that is no buffer or attribute."
        ]
    causes = [f"{cause}." for cause in dict.fromkeys(seen)] or [
        "a row's result depends on its device's other rows."
    ]
    return [*causes[:-1], f"{causes[-1]}\n  Set virtual_devices=N, and the device count no longer matters."]
