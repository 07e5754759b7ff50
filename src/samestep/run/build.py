"""From the `model`, `optimizer`, `scheduler` and `trainer` groups to a model and a `Trainer`."""

import logging
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any

import torch
from pytorch_lightning import Callback, Trainer
from pytorch_lightning.loggers import Logger
from pytorch_lightning.plugins.environments import LightningEnvironment, TorchElasticEnvironment
from pytorch_lightning.strategies import DDPStrategy
from pytorch_lightning.utilities.exceptions import MisconfigurationException
from torch.optim.lr_scheduler import ReduceLROnPlateau

from samestep.data.keys import reseed
from samestep.data.ranks import Ranks
from samestep.errors import UserError
from samestep.resume import store
from samestep.run import devices
from samestep.run.create import Unmet, create, explaining
from samestep.run.job import Config, Job
from samestep.task import Task

log = logging.getLogger(__name__)


def model(job: Job, facts: dict[str, Any]) -> Task:
    cfg = job.cfg
    reseed(cfg["seed"], "model")
    try:
        with explaining("model", cfg["model"]):
            task = create("model", cfg["model"], facts)
    except Unmet as error:
        raise UserError(
            f"{job.chosen('model')} does not fit {job.chosen('dataset')}: {error} The data set gives "
            f"{', '.join(facts) or 'nothing'}.\nChoose a model of the data set's task, or leave model= out."
        ) from error
    if not isinstance(task, Task):
        raise UserError(f"model._target_={cfg['model']['_target_']} must be a subclass of samestep.Task.")
    if str(cfg["trainer"]["precision"]).startswith("64"):
        task.double()  # ahead of Lightning, so that loaded weights keep their digits
    if cfg["compile"]:
        # Left alone, the compiler would draw other random numbers than the same code does uncompiled.
        task.loss = torch.compile(task.loss, options={"fallback_random": True})  # type: ignore[method-assign]
    task.optimizers_for = partial(_optimizers, cfg)
    return task


def load_weights(task: Task, path: Path, checkpoint: store.Checkpoint) -> list[str]:
    """Returns the names of the model's tensors that the file did not fill."""
    if unplaced := task.load_weights(store.weights_in(checkpoint)):
        log.warning("Not every tensor of %s has a place in the model:\n  %s", path, "\n  ".join(unplaced))
    own = task.state_dict()
    return [name for line in unplaced if (name := line.partition(":")[0]) in own]


def optimizer(cfg: Config, task: Task) -> torch.optim.Optimizer:
    node = dict(cfg["optimizer"])
    if node.get("fused") == "auto":
        node["fused"] = fusable(cfg)
    with explaining("optimizer", node):
        groups = task.parameter_groups(node.get("lr", 0), node.get("weight_decay", 0))
        return create("optimizer", node, {"params": groups})


def fusable(cfg: Config) -> bool:
    """Lightning cannot clip the gradients of a fused optimiser under mixed precision."""
    trainer = cfg["trainer"]
    clips_mixed = trainer["gradient_clip_val"] and "mixed" in str(devices.precision(trainer))
    return devices.accelerator(trainer) != "mps" and not clips_mixed


def scheduler(cfg: Config, optimizer: torch.optim.Optimizer, steps_per_epoch: int) -> dict[str, Any] | None:
    """Lightning's description of the schedule. It spans `max_epochs`; `max_steps` only cuts it short."""
    node, limits = dict(cfg.get("scheduler") or {}), cfg["trainer"]
    if not node:
        return None
    interval = node.pop("interval", "epoch")
    if interval not in ("epoch", "step"):
        raise UserError(f"scheduler.interval={interval!r} must be epoch or step.")
    by_epochs = limits["max_epochs"] not in (None, -1)
    steps = limits["max_epochs"] * steps_per_epoch if by_epochs else limits["max_steps"]
    per_epoch = steps_per_epoch if interval == "step" else 1
    offered = {
        "optimizer": optimizer,
        "per_epoch": per_epoch,
        "length": -(-steps * per_epoch // steps_per_epoch),
    }
    with explaining("scheduler", node):
        described = {"scheduler": create("scheduler", node, offered), "interval": interval}
    if isinstance(described["scheduler"], ReduceLROnPlateau):
        described |= {
            "monitor": f"val/{cfg['best']['metric']}",
            "frequency": limits["check_val_every_n_epoch"] or 1,
        }
    return described


def batches_per_epoch(cfg: Config, planned: int) -> int:
    key = "overfit_batches" if cfg["trainer"]["overfit_batches"] else "limit_train_batches"
    limit = cfg["trainer"][key]
    batches = (
        planned if limit is None else int(planned * limit) if type(limit) is float and limit <= 1 else limit
    )
    if batches < 1:
        raise UserError(f"trainer.{key}={limit} leaves none of the {planned} batches. Raise it.")
    return int(min(planned, batches))


def _optimizers(cfg: Config, task: Task) -> Any:
    made = optimizer(cfg, task)
    batches = batches_per_epoch(cfg, len(task.trainer.datamodule.train))  # type: ignore[attr-defined]
    described = scheduler(cfg, made, -(-batches // cfg["trainer"]["accumulate_grad_batches"]))
    return {"optimizer": made, "lr_scheduler": described} if described else made


def trainer(
    cfg: Config,
    folder: Path | None = None,
    callbacks: Sequence[Callback] = (),
    loggers: Sequence[Logger] = (),
    alone: bool = False,  # without the other ranks, as a federated client trains
) -> Trainer:
    options = {key: value for key, value in cfg["trainer"].items() if key != "max_time"}
    options |= {"accelerator": devices.accelerator(options), "precision": devices.precision(options)}
    options |= {"enable_progress_bar": False, "enable_checkpointing": False, "enable_autolog_hparams": False}
    options |= {"enable_model_summary": False, "default_root_dir": folder}
    options["max_epochs"] = -1 if options["max_epochs"] is None else options["max_epochs"]
    # Naming the environment keeps Lightning from starting ranks of its own, and from its SLURM handling.
    several = Ranks.world().count > 1 and not alone
    options["plugins"] = [TorchElasticEnvironment() if several else LightningEnvironment()]
    options["strategy"] = DDPStrategy(gradient_as_bucket_view=True) if several else "auto"
    try:
        return Trainer(**options, callbacks=list(callbacks), logger=list(loggers) or False)
    except (MisconfigurationException, TypeError, ValueError) as error:
        raise UserError(f"Lightning refuses a trainer.* setting: {error}") from error
