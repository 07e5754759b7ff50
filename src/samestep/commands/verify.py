"""`debug=verify`: does this config keep the promise? `verification/` has the trials."""

from dataclasses import replace
from functools import partial
from typing import Any

from samestep.commands.launch.local import device_count, launch
from samestep.config.job import Job, Result
from samestep.errors import UserError
from samestep.verification.probe import Orders
from samestep.verification.trials import Subject, run_trials, short_epochs


def verify(job: Job) -> Result:
    settings, trainer = job.settings, job.settings.trainer
    if settings.federation:
        raise UserError("debug=verify checks central training. Drop federation=.")
    options = short_epochs(
        trainer.accumulate_grad_batches, trainer.val_check_interval, trainer.check_val_every_n_epoch
    )
    count = settings.virtual_devices or device_count(trainer) * trainer.num_nodes
    subject = Subject(partial(_start, job, options), options["limit_train_batches"], count, settings.compile)
    try:
        device_count(replace(trainer, devices=2))
    except UserError:
        subject.has_one_gpu = True
    run_trials(subject)
    return {"status": "finished", "metrics": {}}


def _start(
    job: Job, options: dict[str, Any], orders: Orders, devices: int, on_cpu: bool = False
) -> dict[str, float]:
    given = job.settings.trainer
    trainer = options | {
        "devices": devices,
        "num_nodes": 1,
        "use_distributed_sampler": True,
        "max_time": None,
    }
    trainer |= {
        f"limit_{split}_batches": 2
        for split in ("val", "test")
        if getattr(given, f"limit_{split}_batches") != 0
    }
    trainer |= {"enable_progress_bar": False} | ({"accelerator": "cpu"} if on_cpu else {})
    anew = {"policy": "auto", "path": None, "fork": None, "skip_steps": None}
    job = job.changed(
        logger=None, verify=False, virtual_devices=orders.virtual_devices, trainer=trainer, resume=anew
    )
    savers = {
        name: {"dirpath": None}
        for name, node in (job.settings.callbacks or {}).items()
        if node and "dirpath" in node
    }
    job = job.changed(
        run={"dir": str(orders.folder), "report": False}, **{"callbacks": savers} if savers else {}
    )
    job = replace(job, sweep_folder=None, quiet=True, probes=[orders.probe()])
    return launch(job, fork=True)["metrics"]
