"""From the `model` group to a module, and the description from which a checkpoint can build it again."""

import logging
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
from pytorch_lightning import LightningModule

from samestep.config.build import meta, sharding
from samestep.config.build.optimizer import configure_optimizers
from samestep.config.instantiate import Instantiate, MissingArgument, blaming_config
from samestep.config.job import Job
from samestep.config.settings import is_location
from samestep.errors import UserError
from samestep.resume import store
from samestep.resume.archives import BASE
from samestep.resume.state import Checkpoint, TrainingState
from samestep.strategy.internals import allow_more_compilations
from samestep.system.devices import world
from samestep.system.devices.seeding import reseed
from samestep.system.hooks import warn_of_near_misses
from samestep.system.lightnings import is_a
from samestep.system.nodes import Config
from samestep.task import Task

log = logging.getLogger(__name__)

MOST_COMPILED_SHAPES = 64


@dataclass
class Description:
    """What a checkpoint says of its run: enough to build the model again, and to find the data from anywhere."""

    config: Config = field(default_factory=dict)
    choices: dict[str, Any] = field(default_factory=dict)
    facts: dict[str, Any] = field(default_factory=dict)  # those that the model took
    facts_in_kwargs: bool = True  # whether a target that takes `**kwargs` gets them
    id: str | None = None  # of the run
    settings: dict[str, Any] | None = None  # its identity
    inputs: dict[str, Any] | None = None  # the rest of its run.json, from which that can be written again
    clients: int | None = None  # only in a federated server's checkpoint, which holds no whole model

    @classmethod
    def of(cls, checkpoint: Checkpoint) -> "Description":
        saved = TrainingState.of(checkpoint).run
        return cls(**{name: saved[name] for name in vars(cls()) if name in saved})

    @property
    def about(self) -> dict[str, Any]:
        """What it holds of its run's run.json."""
        return {"settings": self.settings} | (self.inputs or {})

    def as_dict(self) -> dict[str, Any]:
        return store.plain({name: value for name, value in vars(self).items() if value is not None})


def build_model(job: Job, facts: dict[str, Any], facts_in_kwargs: bool = True) -> tuple[Any, Description]:
    node, instantiate = job.cfg["model"], Instantiate(facts, facts_in_kwargs)
    reseed(job.settings.seed, "model")
    try:
        with blaming_config("model", node), job.under_its_defaults(), sharding.building(job), world.hidden():
            model = instantiate("model", node)
            if isinstance(model, Task):
                meta.give_memory(model)
    except MissingArgument as error:
        if not job.cfg.get("dataset"):
            raise UserError(f"{job.chosen('model')} needs a data set: {error} Add dataset=NAME.") from error
        raise UserError(
            f"{job.chosen('model')} does not fit {job.chosen('dataset')}: {error} The data set gives "
            f"{', '.join(facts) or 'nothing'}.\nChoose a model of the data set's task, or leave model= out."
        ) from error
    if not is_a(model, "LightningModule"):
        raise UserError(
            f"model._target_={node['_target_']} must give a samestep.Task or any LightningModule."
        )
    if str(job.settings.trainer.precision).startswith("64"):
        model.double()  # ahead of Lightning, so that loaded weights keep their digits
    if isinstance(model, Task):
        _equip(job, model)
    return model, Description(_absolute(job.shareable_cfg), job.choices, instantiate.taken, facts_in_kwargs)


def _equip(job: Job, model: Task) -> None:
    warn_of_near_misses(model, Task)
    if job.trains and job.settings.trainer.activation_checkpointing:
        from samestep.config.build.activations import recompute_activations

        recompute_activations(model)
    if job.settings.compile:
        # Left alone, the compiler would draw other random numbers than the same code does uncompiled.
        compiled = partial(torch.compile, options={"fallback_random": True})
        if job.settings.trainer.is_deterministic:
            # After a second shape, it would go over to a kernel for all shapes, which rounds in another way. The
            # bits would then depend on which shapes a process has seen.
            allow_more_compilations(MOST_COMPILED_SHAPES)
            compiled = partial(compiled, dynamic=False)
        model.wrap_loss(compiled)
    model.optimizers_for = partial(configure_optimizers, replace(job, probes=()))  # callbacks copy the model


def learns(model: LightningModule) -> bool:
    """False for a task without parameters, which is only scored."""
    return not isinstance(model, Task) or any(parameter.requires_grad for parameter in model.parameters())


def build_layers(model: LightningModule, names: Iterable[str]) -> None:
    """Outside a fit, give it the tensors of these names if it makes them only in a hook."""
    model.configure_model()
    if not (isinstance(model, Task) or set(names) <= model.state_dict().keys()):
        with suppress(
            AttributeError, RuntimeError
        ):  # it asks for the Trainer. Loading then says what is missing
            model.setup("fit")


def base_of(model: LightningModule, checkpoint: Checkpoint, path: Path | str) -> dict[str, Any]:
    """The model's own weights that an adapter's export has left out. They must be those that it was trained on."""
    if BASE not in checkpoint:
        return {}
    base = {name: each for name, each in model.state_dict().items() if name not in checkpoint["state_dict"]}
    if store.weights_sha256(base) != checkpoint[BASE]:
        raise UserError(
            f"{path} holds only an adapter, and the constructor now gives another base model or other layers than it "
            "was trained with. Restore those, or export the checkpoint again, with with_base=true."
        )
    return base


def load_weights(model: LightningModule, path: Path, checkpoint: Checkpoint) -> list[str]:
    """Returns the names of the model's tensors that the file did not fill."""
    build_layers(model, weights := store.weights_in(checkpoint))
    load = model.load_weights if isinstance(model, Task) else partial(Task.load_weights, model)  # type: ignore[arg-type]
    if problems := load(weights | base_of(model, checkpoint, path)):
        log.warning("Not every tensor of %s has a place in the model:\n  %s", path, "\n  ".join(problems))
    own = model.state_dict()
    return [name for line in problems if (name := line.partition(":")[0]) in own]


def _absolute(node: Any, key: str = "") -> Any:
    """A config with its paths made absolute."""
    if isinstance(node, dict):
        return {name: _absolute(value, f"{key}.{name}".lstrip(".")) for name, value in node.items()}
    if isinstance(node, list):
        return [_absolute(value, key) for value in node]
    is_path = isinstance(node, str) and "://" not in node and (key.startswith("paths.") or is_location(key))
    return str(Path(node).expanduser().absolute()) if is_path else node
