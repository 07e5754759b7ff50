"""A model from a checkpoint alone, for eval.py and its like. It may be a stranger's, so it may not run code."""

import logging
import re
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from pytorch_lightning import LightningModule

from samestep.config.build import sharding
from samestep.config.build.data import read_data
from samestep.config.build.model import Description, build_layers, build_model, load_weights
from samestep.config.fields import parse
from samestep.config.job import Job
from samestep.config.settings import LOCATIONS, EvalSettings
from samestep.errors import UserError
from samestep.remote.siblings import newest_sibling
from samestep.remote.storage import fetch
from samestep.resume import migrations, store
from samestep.resume.loading import read_model
from samestep.resume.state import KEY, Checkpoint, TrainingState
from samestep.state import foreign_objects
from samestep.state.attributes import Saved, restore_model
from samestep.strategy.record import DeviceRecord
from samestep.system.credentials import HIDDEN
from samestep.system.devices.ranks import Ranks
from samestep.system.lightnings import has_hook
from samestep.system.nodes import Config, flattened, merged, targets
from samestep.system.urls import shown
from samestep.task import Task

log = logging.getLogger(__name__)

_NAMING_CODE = ("model", "dataset", "sampler", "optimizer", "optimizers", "scheduler", "callbacks", "trainer")
_OF_THE_MACHINE = ("accelerator", "devices", "num_nodes", "max_time", "enable_progress_bar")


def named_checkpoint(job: Job) -> Path:
    if not (path := parse(EvalSettings, job.cfg).checkpoint):
        raise UserError("Name a run's folder or a file with checkpoint=.")
    return path


def checkpoint_in(path: Path, name: str) -> Path:
    """`path` itself, or if that is a run's folder, the checkpoint of this name of the newest run that it stands for."""
    if path.suffix != ".ckpt":
        fetch(path / "run.json")
    if not (path / "run.json").is_file():
        return path
    if (newest := newest_sibling(path)) != path:
        log.info(
            f"{shown(path)} was trained anew, so this takes {shown(newest)}. For the earlier one, name its file."
        )
    return newest / "checkpoints" / f"{name}.ckpt"


def restore(
    job: Job, in_a_run: str = "best", with_samplers: bool = False, reads_data: bool = True
) -> tuple[Job, Any, Description, TrainingState]:
    """The job, completed from its checkpoint, with that checkpoint's model, description and state.

    `in_a_run` names the checkpoint to take from a run's folder.
    """
    given_path = named_checkpoint(job)
    if (path := checkpoint_in(given_path, in_a_run)) != given_path:
        job = job.changed(checkpoint=shown(path))
    migrations.refuse_false(job.cfg.get("virtual_devices"))
    checkpoint = read_model(Ranks.world(), path, sharding.mesh_of(job))
    saved, state = Description.of(checkpoint), TrainingState.of(checkpoint)
    if saved.clients:
        raise UserError(
            f"{path} holds only the shared weights of a federated study. Each client has a whole model: "
            "name one such as clients/0/best.ckpt in the study's folder."
        )
    job = with_settings_of(job, saved, state)
    if not saved.config:
        return job, _from_foreign_weights(job, path, checkpoint), saved, state

    job = _with_stored_config(job, path, saved, with_samplers)
    require_trusted(job, [job.cfg[key] for key in ("model", "dataset", "sampler")], path)
    require_no_hidden({key: job.cfg[key] for key in ("model", *(["dataset"] if reads_data else []))}, path)
    model, _ = build_model(job, saved.facts, saved.facts_in_kwargs)
    sharding.shard(job, model)
    fill(model, checkpoint, path)
    return job, model, saved, state


def with_settings_of(job: Job, saved: Description, state: TrainingState) -> Job:
    """The seed, the batches and the precision of the run, where the command line names none."""
    given = job.settings
    stored = saved.config or {"seed": 0, "loader": {"batch_size": 64}, "trainer": {"precision": "32-true"}}
    lanes = job.cfg["loader"].get("lanes_per_device") or stored["loader"].get("lanes_per_device", 1)
    batch_size = given.loader.batch_size or stored["loader"]["batch_size"]
    job = job.changed(
        seed=stored["seed"] if given.seed is None else given.seed,  # a reader may split its data by it
        loader={"batch_size": batch_size, "lanes_per_device": lanes},
        trainer={"precision": given.trainer.precision or stored["trainer"]["precision"]},
    )
    sharding.check(job, [])
    return _with_virtual_devices(job, stored, state.devices, given.loader.batch_size)


def as_trained(job: Job, path: Path, saved: Description) -> Job:
    """A job that trains with the whole stored config, but for this machine's paths and what the command line sets."""
    job = _with_stored_config(job, path, saved, with_samplers=True)
    own = {key: job.cfg[key] for key in ("model", "dataset", "paths", "earlier_defaults", "defaults_version")}
    of_this_machine = {key: job.cfg["trainer"][key] for key in _OF_THE_MACHINE}
    unwatched = {"logger": None, "best": {"pruner": None}, "run": {"validation_pictures": False}}
    cfg = merged(saved.config | own, unwatched | {"trainer": of_this_machine})
    for override in job.overrides:
        keys = override.lstrip("+").partition("=")[0].split(".")
        if keys[0] not in job.cfg:
            raise UserError(
                f"The settings come from {shown(path)}, so {override} has no effect. Leave it out."
            )
        if keys[0] in saved.config and keys[0] not in (*own, "logger") and keys != ["trainer"]:
            cfg = merged(cfg, _only(job.cfg, keys))
    built = {key: cfg.get(key) for key in _NAMING_CODE}
    require_trusted(job, built, path)
    require_no_hidden(built, path)
    return replace(job, cfg=cfg, trains=True)


def require_trusted(job: Job, config: object, path: Path) -> None:
    for name in sorted(targets(config) - trusted_targets(job.config_dirs, job.overrides)):
        raise UserError(
            f"{path} asks to run {name!r}, which no config here names. If the code is yours, pass its configs with "
            "--config-dir, or name that _target_ on the command line."
        )


def require_no_hidden(config: Config, path: Path | str) -> None:
    for key, value in flattened(config):
        if HIDDEN in str(value):
            raise UserError(f"{key} held a secret, which {path} does not keep. Give {key} again.")


def of_the_model(state: TrainingState) -> Saved:
    """The attributes that training has changed in the model, as this rank had them. Metrics start from nothing."""
    parts, ranks = state.by_rank.get("attributes", [{}]), Ranks.world()
    saved = parts[ranks.rank % len(parts) if ranks.world_size == state.world_size else 0]
    metrics = tuple({f"{path.rpartition('.')[0]}." for path, entry in saved.items() if "reduced by" in entry})
    every_tasks = tuple(f"model.{name}" for name in ("scores", "outputs", "_evaluated", "_warned_of"))
    return {
        path: entry
        for path, entry in saved.items()
        if path.startswith("model.")
        and not (path.startswith(metrics) or path in every_tasks or path.endswith(".training"))
    }


def fill(
    model: LightningModule, checkpoint: Checkpoint, path: Path | str, strict: bool | None = None
) -> None:
    """Load the weights as Lightning does, with `on_load_checkpoint` and `strict_loading`, and then the attributes."""

    def fill_anew() -> Checkpoint:
        model.on_save_checkpoint(
            new := {"state_dict": model.state_dict(), "hyper_parameters": dict(model.hparams)}
        )
        return store.plain(new)

    if KEY in checkpoint and has_hook(model, "on_load_checkpoint"):  # an export may have only the weights
        try:
            model.on_load_checkpoint(foreign_objects.with_objects(checkpoint, fill_anew, or_fail=False))
        except (KeyError, RuntimeError) as error:
            if not re.search("not attached to a `Trainer`|optimizer_states|callbacks", str(error)):
                raise
            log.warning(
                f"on_load_checkpoint needs a fit, and there is none here, so it has ended early: {error}"
            )
    build_layers(model, checkpoint["state_dict"])
    try:
        result = model.load_state_dict(
            checkpoint["state_dict"], model.strict_loading if strict is None else strict
        )
    except RuntimeError as error:
        raise UserError(f"{path} does not fit the model as the code now builds it: {error}") from error
    if missing := result and result.missing_keys:
        log.warning(
            f"{path} lacks {len(missing)} tensors, such as {missing[0]}. They are as the constructor made them."
        )
    restore_model(model, of_the_model(TrainingState.of(checkpoint)))


def _with_virtual_devices(job: Job, stored: Config, devices: DeviceRecord, batch_size: int | None) -> Job:
    """Cut the batches as the run did, so that they fit in the same memory and give the same scores."""
    if job.settings.virtual_devices is None and (devices.fixed or devices.count > 1):
        job = job.changed(virtual_devices=devices.count)
    if job.settings.virtual_devices and not batch_size and stored["loader"].get("per_device"):
        job = job.changed(loader={"per_device": True})
    return job


def _from_foreign_weights(job: Job, path: Path, checkpoint: Checkpoint) -> Task:
    if not job.choices.get("dataset"):
        raise UserError(
            f"{path} was not written by a samestep run and names no model. Add dataset= and model=."
        )
    model, _ = build_model(job, read_data(job).facts)
    sharding.shard(job, model)
    unfilled = load_weights(model, path, checkpoint)
    if needed := [name for name in unfilled if not name.startswith(getattr(model, "training_only", ()))]:
        raise UserError(
            f"{path} leaves {len(needed)} tensors of {job.chosen('model')} at random, such as {needed[0]}. "
            "Choose the model= and sizes that it was trained with."
        )
    return model


def _with_stored_config(job: Job, path: Path, saved: Description, with_samplers: bool) -> Job:
    """The stored model and data set, changed by the command line's `model.*` and `dataset.*` overrides."""
    model, dataset = saved.config["model"], job.cfg.get("dataset") or {}
    for override in job.overrides:
        if override.startswith("model=") and override != f"model={saved.choices.get('model')}":
            raise UserError(f"{path} holds its own model, so {override} has no effect. Leave it out.")
        group, *keys = override.lstrip("+").partition("=")[0].split(".")
        if group == "model" and keys:  # not all of job.cfg["model"]: dataset= brings a model of its own
            model = merged(model, _only(job.cfg["model"], keys))
    choices = job.choices | {"model": saved.choices.get("model")}
    defaults = migrations.defaults_of(saved.config)
    job = job.changed(
        defaults_version=defaults["defaults_version"]
    )  # other text too needs the model's tokens
    if not job.choices.get("dataset"):
        stored = saved.config["dataset"] if with_samplers else _without_samplers(saved.config["dataset"])
        stored = _on_this_machine(stored, saved.config["paths"], job.cfg["paths"])
        if "sources" in stored:
            stored["sources"] = _following(stored["sources"], stored, dataset)
        dataset, choices["dataset"] = merged(stored, dataset), saved.choices.get("dataset")
        job = job.changed(earlier_defaults=defaults["earlier_defaults"])
    sampler = (saved.config if with_samplers else job.cfg)["sampler"]
    return replace(
        job, cfg=job.cfg | {"model": model, "dataset": dataset, "sampler": sampler}, choices=choices
    )


def _only(node: Any, keys: list[str]) -> Any:
    """`node` with nothing but the value that `keys` lead to."""
    if not keys:
        return node
    return {keys[0]: _only(node[int(keys[0]) if isinstance(node, list) else keys[0]], keys[1:])}


def trusted_targets(config_dirs: Sequence[str | Path], overrides: Sequence[str] = ()) -> set[str]:
    """Those that the user's own configs or command line name."""
    texts = [override.replace("=", ": ", 1) for override in overrides]
    for folder in config_dirs:
        for group in (*_NAMING_CODE, "experiment", "project"):
            texts += [file.read_text(errors="replace") for file in Path(folder, group).rglob("*.yaml")]
    return {name for text in texts for name in re.findall(r"_target_: *[\"']?([\w.]+)", text)}


def _without_samplers(node: Any) -> Any:
    if isinstance(node, dict):
        kept = {name: value for name, value in node.items() if not (name == "sampler" and "_target_" in node)}
        return {name: _without_samplers(value) for name, value in kept.items()}
    return list(map(_without_samplers, node)) if isinstance(node, list) else node


def _on_this_machine(node: Any, their_paths: Config, paths: Config, key: str = "") -> Any:
    """A stored data set config with this machine's cache, and with its data folder if need be."""
    if isinstance(node, dict):
        return {name: _on_this_machine(value, their_paths, paths, name) for name, value in node.items()}
    if isinstance(node, list):
        return [_on_this_machine(value, their_paths, paths, key) for value in node]
    if isinstance(node, str) and key in LOCATIONS:
        if key == "cache":
            return paths["cache"]
        for name in ("cache", "data"):
            if Path(node).is_relative_to(their_paths[name]) and not Path(node).exists():
                return str(Path(paths[name], Path(node).relative_to(their_paths[name])))
    return node


def _following(node: Any, old: Config, new: Config) -> Any:
    """Pass a change of `dataset.root`, say, on to each source that has the same key with the same value.

    In the YAML such a source says `${dataset.root}`, but a stored config is resolved.
    """
    if isinstance(node, list):
        return [_following(entry, old, new) for entry in node]
    if not isinstance(node, dict):
        return node
    return {k: new[k] if k in new and old.get(k) == v else _following(v, old, new) for k, v in node.items()}
