"""Putting a question to a checkpoint, through its task's `answer` method."""

import inspect
import re
from contextlib import nullcontext
from pathlib import Path
from typing import Any

import torch

from samestep.config.build import devices
from samestep.config.build.data import read_dataset
from samestep.config.build.pretrained import pretrained
from samestep.config.build.saved import restore
from samestep.config.job import Job, Result
from samestep.data.splits import Data
from samestep.errors import UserError
from samestep.resume.store import weights_sha256
from samestep.runs.contents import require_same_inputs
from samestep.runs.outputs import Output
from samestep.system.devices.ranks import Ranks
from samestep.system.hooks import overrides
from samestep.task import Task


def predict(job: Job) -> Result:
    """Call `answer` with the keys that conf/predict.yaml and the command line add to eval.py's."""
    if Ranks.world().world_size > 1:
        raise UserError(
            f"Prediction runs on one device. Leave trainer.devices={job.settings.trainer.devices} out."
        )
    job, model, saved, _ = restore(job, reads_data=False) if job.cfg["checkpoint"] else pretrained(job)
    require_same_inputs(job, saved)
    if not overrides(model, Task, "answer"):
        raise UserError(f"{type(model).__name__} has no answer() method, which is what predict.py calls.")
    dataset = job.cfg.get("dataset") or {}
    offered: dict[str, Any] = {
        "data": lambda **changes: read_dataset(dataset | changes) if dataset else Data(None),
        "dataset": dataset,
        "cache": job.settings.paths.cache / "answers" / weights_sha256(model.state_dict())[:16],
    }
    parameters, keys = inspect.signature(model.answer).parameters, list(job.cfg)
    known = [name for name in parameters if name not in offered]
    asked = {key: job.cfg[key] for key in keys[keys.index("checkpoint") + 1 :] if job.cfg[key] is not None}
    for key in asked.keys() - known - {"model", "dataset"}:
        raise UserError(f"{key}= means nothing to {job.chosen('model')}, which takes {', '.join(known)}.")
    for name in known:
        if name not in asked and parameters[name].default is inspect.Parameter.empty:
            raise UserError(f"{job.chosen('model')} needs {name}=... to predict.")
    for key, _, text in (override.partition("=") for override in job.overrides):
        if key in known and key in asked and not isinstance(asked[key], str) and _takes_text(parameters[key]):
            asked[key] = text  # Hydra has read the words "007" as a number
    model.eval().to(devices.accelerator(job.settings.trainer))
    output = asked.get("output", parameters["output"].default) if "output" in known else None
    guard = (
        Output(Path(output).expanduser(), "output").written_in_place()
        if isinstance(output, str | Path)
        else nullcontext()
    )
    with torch.no_grad(), guard, job.under_its_defaults():
        model.answer(**{name: value for name, value in (asked | offered).items() if name in parameters})
    return {"status": "finished", "metrics": {}}


def _takes_text(parameter: inspect.Parameter) -> bool:
    return isinstance(parameter.default, str) or bool(re.search(r"^str\b|'str'", str(parameter.annotation)))
