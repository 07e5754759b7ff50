"""From the `trainer` and `callbacks` groups to Lightning's `Trainer`."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from pytorch_lightning import Callback, Trainer
from pytorch_lightning.callbacks import Checkpoint, ModelCheckpoint
from pytorch_lightning.loggers import Logger
from pytorch_lightning.plugins.environments import LightningEnvironment, TorchElasticEnvironment
from pytorch_lightning.strategies import DDPStrategy
from pytorch_lightning.utilities.exceptions import MisconfigurationException

from samestep.build import devices
from samestep.compat.refusals import check_callbacks
from samestep.config.instantiate import blaming_config, instantiate
from samestep.config.job import Job
from samestep.elastic.ranks import Ranks
from samestep.elastic.virtual import VirtualDevices
from samestep.errors import UserError
from samestep.resume.internals import loops
from samestep.turns.strategy import Options, use_lockstep

# A run has its own version of each of these.
_OFF = ("enable_progress_bar", "enable_checkpointing", "enable_autolog_hparams", "enable_model_summary")
_OURS = ("find_unused_parameters", "tf32", "fsdp", "activation_checkpointing")  # no arguments of the Trainer


def build_trainer(
    job: Job,
    callbacks: Sequence[Callback] = (),
    loggers: Sequence[Logger] = (),
    folder: Path | None = None,
    alone: bool = False,  # without the other ranks, as a federated client trains
    sharded: Any = None,  # a model's `sharded`
    virtual: VirtualDevices = VirtualDevices(),
) -> Trainer:
    settings = job.settings.trainer
    options = job.cfg["trainer"] | dict.fromkeys(_OFF, False) | {"max_time": None, "default_root_dir": folder}
    options |= {"accelerator": devices.accelerator(settings), "precision": devices.precision(settings)}
    options["max_epochs"] = -1 if settings.max_epochs is None else settings.max_epochs
    # Naming the environment keeps Lightning from starting ranks of its own, and from its SLURM handling.
    distributed = Ranks.world().world_size > 1 and not alone
    options["plugins"] = [TorchElasticEnvironment() if distributed else LightningEnvironment()]
    options = {key: value for key, value in options.items() if key not in _OURS}
    options["deterministic"] = "warn" if settings.deterministic == "warn" else None  # the strategy sees to it
    ddp: dict[str, Any] = {}
    if distributed and options["accelerator"] == "cuda" and devices.sees_only_its_own():
        ddp["parallel_devices"], options["devices"] = [torch.device("cuda", 0)] * devices.count(settings), 1
    options["strategy"] = DDPStrategy(**ddp) if distributed else "auto"
    if sharded:
        from samestep.sharding.strategy import ShardedStrategy

        options["strategy"] = ShardedStrategy(sharded, settings.is_deterministic, **ddp)
    for saver in [each for each in callbacks if isinstance(each, Checkpoint)]:
        options["enable_checkpointing"] = True
        if isinstance(saver, ModelCheckpoint) and saver.dirpath is None and folder:
            saver.dirpath = str(folder.resolve() / "model_checkpoints")
    try:
        trainer = Trainer(**options, callbacks=list(callbacks), logger=list(loggers) or False)
    except (MisconfigurationException, TypeError, ValueError) as error:
        raise UserError(f"Lightning refuses a trainer.* setting: {error}") from error
    loops.count_a_batch_as_one_step(trainer)
    skip_steps = () if alone else job.settings.resume.skip_steps or ()
    lockstep = Options(lambda: virtual, settings.is_deterministic, skip_steps=skip_steps)
    use_lockstep(trainer, replace(lockstep, say=None) if alone else lockstep)
    return trainer


def build_callbacks(job: Job) -> list[Callback]:
    nodes = job.settings.callbacks or {}
    callbacks = []
    for key, node in ((f"callbacks.{name}", node) for name, node in nodes.items() if node):
        with blaming_config(key, node, MisconfigurationException):
            callbacks.append(instantiate(key, node))
    check_callbacks(callbacks)
    return [*callbacks, *job.probes]
