"""Put a question to a checkpoint, through its task's `answer` method."""

import inspect
from pathlib import Path
from typing import Any

import torch

from samestep.data.ranks import Ranks
from samestep.errors import UserError
from samestep.run import devices, saved, sources
from samestep.run.job import Job, Result
from samestep.run.session import weights_sha256


def run(job: Job) -> Result:
    if Ranks.world().count > 1:
        raise UserError(
            f"Prediction runs on one device. Leave trainer.devices={job.cfg['trainer']['devices']} out."
        )
    model, cfg = saved.restore(job), job.cfg
    answer = getattr(model, "answer", None)
    if answer is None:
        raise UserError(f"{type(model).__name__} has no answer() method, which is what predict.py calls.")
    offered: dict[str, Any] = {
        "data": lambda **changes: sources.read_alone(cfg["dataset"] | changes),
        "dataset": cfg["dataset"],
        "cache": Path(cfg["paths"]["cache"], "answers", weights_sha256(model.state_dict())[:16]),
    }
    parameters = inspect.signature(answer).parameters
    known = [name for name in parameters if name not in offered]
    keys = list(cfg)
    asked = {key: cfg[key] for key in keys[keys.index("checkpoint") + 1 :] if cfg[key] is not None}
    for key in asked.keys() - known - {"model", "dataset"}:
        raise UserError(f"{key}= means nothing to {job.chosen('model')}, which takes {', '.join(known)}.")
    for name in known:
        if name not in asked and parameters[name].default is inspect.Parameter.empty:
            raise UserError(f"{job.chosen('model')} needs {name}=... to predict.")
    model.eval().to(devices.accelerator(cfg["trainer"]))
    with torch.no_grad():
        answer(**{name: value for name, value in (asked | offered).items() if name in parameters})
    return {"status": "finished", "metrics": {}}
