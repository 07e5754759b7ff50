"""`debug=verify`: does this config keep the promise? Run it briefly in several ways, and compare."""

import copy
import json
import math
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from samestep.errors import RunError, Stopped, UserError
from samestep.run import launch
from samestep.run.job import Job, Result

STEPS, STOP_AFTER = 4, 1
ROUNDING = 1e-7  # relative, at precision 64


@dataclass
class Trial:
    ranks: list[list[dict[str, Any]]]  # what the probe wrote, by rank and step
    metrics: dict[str, float]


def verify(job: Job) -> Result:
    if job.cfg.get("federation") or job.cfg["loader"]["per_device"]:
        raise UserError(
            "debug=verify checks central training with a global batch. Drop federation= and loader.per_device."
        )
    with tempfile.TemporaryDirectory() as scratch:
        trials = _Trials(job, Path(scratch))
        reference = trials.run("uninterrupted")
        if len(reference.ranks[0]) <= STOP_AFTER + 1:
            raise UserError(f"debug=verify needs a model that trains for at least {STOP_AFTER + 2} steps.")
        findings = {
            "Stopped and resumed": _compare(reference, trials.run("stopped and resumed", stop=True), 0)
        }
        try:
            launch.device_count(job.cfg["trainer"] | {"devices": 2})
        except UserError:  # a single GPU
            trials.accelerator = "cpu"
            reference = trials.run("on the CPU")
        findings["On two devices"] = _compare(reference, trials.run("on two devices", devices=2), ROUNDING)
    for name, finding in findings.items():
        print(f"{name}: {finding or 'the same.'}")
    if any(findings.values()):
        raise RunError("The promise does not hold for this config.")
    print("The promise holds for this config.")
    return {"status": "finished", "metrics": {}}


class _Trials:
    def __init__(self, job: Job, scratch: Path) -> None:
        self.job, self.scratch, self.accelerator = job, scratch, job.cfg["trainer"]["accelerator"]

    def run(self, name: str, devices: int = 1, stop: bool = False) -> Trial:
        print(f"Running {STEPS} steps {name} ...", flush=True)
        cfg, record = copy.deepcopy(self.job.cfg), self.scratch / f"{name}.probe"
        probe: dict[str, Any] = {"_target_": "samestep.run.probe.Probe", "file": str(record)}
        cfg |= {"logger": None, "verify": False, "callbacks": (cfg.get("callbacks") or {}) | {"probe": probe}}
        cfg["run"] |= {"dir": str(self.scratch / name), "report": False}
        cfg["resume"] |= {"policy": "auto", "path": None}
        cfg["trainer"] |= {
            "accelerator": self.accelerator,
            "devices": devices,
            "use_distributed_sampler": True,
        }
        cfg["trainer"] |= {
            "max_steps": STEPS,
            "max_epochs": max(STEPS, cfg["trainer"]["max_epochs"] or 0),
            "max_time": None,
        }
        cfg["trainer"] |= {
            "precision": "32-true" if self.accelerator == "mps" else 64,
            "deterministic": "warn",
        }
        cfg["trainer"] |= {"limit_val_batches": 2, "limit_test_batches": 2, "enable_progress_bar": False}
        job = replace(self.job, cfg=cfg, sweep=None, quiet=True)
        if stop:
            probe["stop_after"] = STOP_AFTER
            try:
                launch.launch(job)
            except Stopped:
                if not Path(f"{record}.0").exists():  # the user's signal, not the probe's
                    raise
            probe["stop_after"] = None
        metrics = launch.launch(job)["metrics"]
        files = [Path(f"{record}.{rank}") for rank in range(devices)]
        return Trial(
            [list(map(json.loads, file.read_text().splitlines())) if file.exists() else [] for file in files],
            metrics,
        )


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
        # Adam makes steps of the rounding in a gradient that is truly zero, so across devices gradients decide.
        for kind in ("loss", "gradient") if split else ("loss", "gradient", "weights"):
            ours, theirs = (
                line[kind] if kind != "loss" else {"": line[kind]} for line in (expected, ranks[0])
            )
            if (name := next(_differing(ours, theirs, tolerance), None)) is not None:
                tensor = name or next(_differing(expected["gradient"], ranks[0]["gradient"], tolerance), None)
                where = (
                    f"the {kind} of {name}"
                    if name
                    else "the loss" + (f", then the gradient of {tensor}" if tensor else "")
                )
                causes = _device_causes(ranks, tolerance) if split else [_HIDDEN_STATE]
                return f"differs first at step {expected['step']}, in {where}." + "".join(
                    f"\n  Likely cause: {c}" for c in causes
                )
    if len(other.ranks[0]) != len(reference.ranks[0]):
        return f"it ran {len(other.ranks[0])} steps, not {len(reference.ranks[0])}.\n  Likely cause: {_HIDDEN_STATE}"
    for name, value in reference.metrics.items():
        if next(_differing({name: [value]}, {name: [other.metrics[name]]}, tolerance), None):
            return (
                f"training agrees, but {name} is {other.metrics[name]}, not {value}.\n  Likely cause: evaluate() "
                "draws random numbers, or a row's result depends on the other rows."
            )
    return ""


def _differing(
    expected: dict[str, list[float]], actual: dict[str, list[float]], tolerance: float
) -> Iterator[str]:
    scale = max(
        (abs(value) for values in expected.values() for value in values if math.isfinite(value)), default=0
    )
    for name, values in expected.items():
        others = actual.get(name, [])
        if len(others) != len(values) or any(
            abs(a - b) > tolerance * scale for a, b in zip(values, others, strict=True)
        ):
            yield name


_HIDDEN_STATE = (
    "the model has a private generator, or state that is no parameter or buffer. Draw from the global generators, "
    "and keep state in register_buffer."
)


def _device_causes(ranks: list[dict[str, Any]], tolerance: float) -> list[str]:
    causes = [f"{name}: {cause}." for name, cause in list(ranks[0]["layers"].items())[:3]]
    if any(_differing({"loss": ranks[0]["loss"]}, {"loss": ranks[1]["loss"]}, tolerance)):
        causes.append(
            "the devices' losses differ, so this is a mean over the local batch. Use samestep.mean."
        )
    return causes or [
        "random numbers drawn per device (F.dropout, torch.randn_like, a private generator), or rows compared "
        "within a device. Use nn.Dropout, samestep.randn_like and samestep.gather."
    ]
