"""From the `trainer` and `callbacks` groups to Lightning's `Trainer`."""

from collections.abc import Sequence
from dataclasses import replace
from importlib import import_module
from pathlib import Path
from typing import Any

import torch
from pytorch_lightning import Callback, LightningModule
from pytorch_lightning.loggers import Logger
from pytorch_lightning.utilities.exceptions import MisconfigurationException

from samestep.config.build import devices
from samestep.config.build.optimizer import step_schedulers
from samestep.config.instantiate import blaming_config, instantiate
from samestep.config.job import Job
from samestep.errors import UserError
from samestep.system.devices.ranks import Ranks
from samestep.system.hooks import overrides
from samestep.system.lightnings import PACKAGES, is_a, package_of
from samestep.system.nodes import targets
from samestep.task import Task
from samestep.trainer.checkpointer import Policy
from samestep.trainer.refusals import check_callbacks
from samestep.trainer.script import Trainer, trainer_class
from samestep.trainer.trainer import Options

# A run has its own version of each of these.
_OFF = ("enable_progress_bar", "enable_checkpointing", "enable_autolog_hparams", "enable_model_summary")
_OURS = ("find_unused_parameters", "tf32", "fsdp", "activation_checkpointing")  # no arguments of the Trainer
_WITH_CODE = ("dataset", "model", "sampler", "optimizer", "optimizers", "scheduler")


def build_trainer(
    job: Job,
    model: LightningModule,
    options: Options,
    callbacks: Sequence[Callback] = (),
    loggers: Sequence[Logger] = (),
    folder: Path | None = None,
    alone: bool = False,  # without the other ranks, as a federated client trains
) -> Trainer:
    """`options` needs only what the config does not say."""
    settings, package = job.settings.trainer, str(package_of(model))
    lightning, environments = import_module(package), import_module(f"{package}.plugins.environments")
    given = {key: value for key, value in job.cfg["trainer"].items() if key not in _OURS}
    arguments: dict[str, Any] = {"inference_mode": False} | given | dict.fromkeys(_OFF, False)
    arguments |= {"accelerator": devices.accelerator(settings), "precision": devices.precision(settings)}
    arguments |= {"max_time": None, "default_root_dir": folder, "deterministic": settings.deterministic}
    arguments["use_distributed_sampler"] = options.devices.split
    arguments["max_epochs"] = -1 if settings.max_epochs is None else settings.max_epochs

    # Naming the environment keeps Lightning from starting ranks of its own, and from its SLURM handling.
    distributed = Ranks.world().world_size > 1 and not alone
    environment = environments.TorchElasticEnvironment if distributed else environments.LightningEnvironment
    arguments["plugins"] = [environment(), *_plugins(job)]
    if any(is_a(each, "plugins.Precision") for each in arguments["plugins"]):
        del arguments["precision"]
    ddp: dict[str, Any] = {}
    if distributed and arguments["accelerator"] == "cuda" and devices.sees_only_its_own():
        ddp["parallel_devices"], arguments["devices"] = [torch.device("cuda", 0)] * devices.count(settings), 1
    arguments["strategy"] = lightning.strategies.DDPStrategy(**ddp) if distributed else "auto"
    if isinstance(model, Task) and model.sharded:
        from samestep.fsdp.strategy import ShardedStrategy

        arguments["strategy"] = ShardedStrategy(model.sharded, settings.is_deterministic, **ddp)
    try:
        trainer = trainer_class(package)(**arguments, logger=False)
    except (lightning.utilities.exceptions.MisconfigurationException, TypeError, ValueError) as error:
        raise UserError(f"Lightning refuses a trainer.* setting: {error}") from error

    # Only now, since Lightning's constructor refuses ours if the model is from its other package.
    savers = [each for each in callbacks if is_a(each, "callbacks.Checkpoint")]
    trainer.callbacks = [*(each for each in callbacks if each not in savers), *savers]
    trainer.loggers = list(loggers)
    for saver in savers:
        if is_a(saver, "callbacks.ModelCheckpoint") and saver.dirpath is None and folder:  # type: ignore[attr-defined]
            saver.dirpath = str(folder.resolve() / "model_checkpoints")  # type: ignore[attr-defined]

    trainer.options = options
    options.deterministic, options.seed = settings.is_deterministic, job.settings.seed
    if not options.has_own_loaders:  # plain loaders have their own way to give each device every row
        options.devices = replace(options.devices, split=True)
    options.policy, options.targets = _policy(job), targets([job.cfg.get(key) for key in _WITH_CODE])
    options.rounding = {
        key: getattr(settings, key) for key in ("fsdp", "activation_checkpointing", "benchmark")
    }
    options.rounding["compile"] = job.settings.compile
    if alone:
        options.say = None
    else:
        options.skip_steps = job.settings.resume.skip_steps or ()
    if isinstance(model, Task) and not model.automatic_optimization:
        options.counts_batches = True
        if not (alone or overrides(model, Task, "configure_optimizers")):
            options.step_schedulers = step_schedulers
    return trainer


def _plugins(job: Job) -> list[Any]:
    nodes = job.cfg["trainer"].get("plugins") or []
    return [instantiate("trainer.plugins", node) for node in (nodes if isinstance(nodes, list) else [nodes])]


def _policy(job: Job) -> Policy:
    settings = job.settings
    return Policy(
        mid_epoch=settings.resume.policy != "epoch",
        every_n_steps=settings.resume.every_n_steps,
        every_n_seconds=settings.resume.every_n_seconds,
        max_seconds=settings.trainer.max_time if job.trains and not settings.federation else None,
        max_bad_share=settings.loader.max_bad_share,
        stop_timeout=settings.resume.stop_timeout,
        background=settings.resume.background,
        keep_every_n_steps=settings.resume.keep_every_n_steps,
        keep_best=settings.best.keep,
        accept_changes=settings.resume.accept_changes,
    )


def build_callbacks(job: Job, package: str | None = None) -> list[Callback]:
    """Any of Lightning's come from the model's `package`, whichever the config names."""
    nodes = job.settings.callbacks or {}
    callbacks = []
    for key, node in ((f"callbacks.{name}", node) for name, node in nodes.items() if node):
        with blaming_config(key, node, MisconfigurationException):
            callbacks.append(instantiate(key, _from(package, node)))
    check_callbacks(callbacks)
    return [*callbacks, *job.probes]


def _from(package: str | None, node: Any) -> Any:
    name = node.get("_target_", "") if isinstance(node, dict) else ""
    for named in PACKAGES:
        if package and name.startswith(f"{named}."):
            return node | {"_target_": package + name.removeprefix(named)}
    return node
