"""`debug=verify`: does this config keep the promise? `verification/` has the trials."""

from dataclasses import replace
from functools import partial
from typing import Any

from samestep.build import devices
from samestep.config.job import Job, Result
from samestep.errors import UserError
from samestep.launch.fork import run_forked
from samestep.launch.local import device_count, launch
from samestep.verification.probe import Orders, Probe
from samestep.verification.trials import Subject, run_trials, short_epochs


def verify(job: Job) -> Result:
    settings, trainer = job.settings, job.settings.trainer
    if settings.federation:
        raise UserError("debug=verify checks central training. Drop federation=.")
    options = short_epochs(
        trainer.accumulate_grad_batches, trainer.val_check_interval, trainer.check_val_every_n_epoch
    )
    on_gpu = run_forked(partial(devices.accelerator, trainer), [{}]) == "cuda"
    fixed = bool(settings.virtual_devices)
    subject = Subject(
        partial(_start, job, options), options["limit_train_batches"], fixed, settings.compile, on_gpu
    )
    if settings.loader.per_device and not fixed:
        subject.not_covered.append("other device counts, since loader.per_device makes them other runs")
    else:
        subject.for_two = {} if fixed else {"precision": 64}
        try:
            device_count(replace(trainer, devices=2))
        except UserError:  # a single GPU
            subject.for_two["on_cpu"] = True
    run_trials(subject)
    return {"status": "finished", "metrics": {}}


def _start(
    job: Job, options: dict[str, Any], orders: Orders, devices: int, on_cpu: bool = False, **changes: Any
) -> dict[str, float]:
    given = job.settings.trainer
    trainer = options | changes | {"devices": devices, "use_distributed_sampler": True, "max_time": None}
    trainer |= {
        f"limit_{split}_batches": 2
        for split in ("val", "test")
        if getattr(given, f"limit_{split}_batches") != 0
    }
    trainer |= {"enable_progress_bar": False} | ({"accelerator": "cpu"} if on_cpu else {})
    anew = {"policy": "auto", "path": None, "fork": None, "skip_steps": None}
    job = job.changed(logger=None, verify=False, trainer=trainer, resume=anew)
    savers = {
        name: {"dirpath": None}
        for name, node in (job.settings.callbacks or {}).items()
        if node and "dirpath" in node
    }
    job = job.changed(
        run={"dir": str(orders.folder), "report": False}, **{"callbacks": savers} if savers else {}
    )
    job = replace(job, sweep_folder=None, quiet=True, probes=[Probe(orders)])
    return launch(job, fork=True)["metrics"]
