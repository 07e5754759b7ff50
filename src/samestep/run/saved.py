"""A model from a checkpoint alone. The checkpoint may be a stranger's, so it may not choose what code runs."""

import re
from pathlib import Path
from typing import Any

from samestep.errors import UserError
from samestep.resume import store
from samestep.resume.store import KEY
from samestep.run import build, sources
from samestep.run.identity import LOCATIONS
from samestep.run.job import Config, Job, targets
from samestep.task import Task


def restore(job: Job) -> Task:
    """Build the checkpoint's model, and fill in from it what the command line left out of `job.cfg`."""
    cfg, path = job.cfg, Path(str(job.cfg["checkpoint"])).expanduser()
    checkpoint = store.read(path)
    about = (checkpoint.get(KEY) or {}).get("run") or {}
    if "clients" in about:
        raise UserError(
            f"{path} holds only the shared weights of a federated study. Each client has a whole model: "
            "name one such as clients/0/best.ckpt in the study's folder."
        )
    saved = about.get("config") or {}
    for group, key, default in (("loader", "batch_size", 64), ("trainer", "precision", "32-true")):
        if cfg[group][key] is None:
            cfg[group][key] = saved.get(group, {}).get(key, default)
    if cfg["seed"] is None:  # a reader may split its data by it
        cfg["seed"] = saved.get("seed", 0)

    if not saved:  # weights from another code base
        if not job.choices.get("dataset"):
            raise UserError(
                f"{path} was not written by a samestep run, so it names no model. Add dataset= and model=."
            )
        model = build.model(job, sources.read(cfg).facts)
        unfilled = build.load_weights(model, path, checkpoint)
        if needed := [name for name in unfilled if not name.startswith(model.training_only)]:
            raise UserError(
                f"{path} leaves {len(needed)} tensors of {job.chosen('model')} at random, such as {needed[0]}. "
                "Choose the model= and sizes that it was trained with."
            )
        return model

    for override in job.overrides:
        if override.startswith("model=") and override != f"model={about['choices'].get('model')}":
            raise UserError(f"{path} holds its own model, so {override} has no effect. Leave it out.")
    changed = {
        re.split(r"[.=]", override)[1]
        for override in (o.lstrip("+") for o in job.overrides)
        if override.startswith("model.")
    }
    cfg["model"] = saved["model"] | {key: cfg["model"][key] for key in changed}
    job.choices["model"] = about["choices"].get("model")
    if not job.choices.get("dataset"):
        job.trained_on = None if cfg.get("dataset") else about.get("settings", {}).get("data")
        stored = _here(saved["dataset"], saved["paths"], cfg["paths"])
        cfg["dataset"] = _changed(stored, cfg.get("dataset") or {})
        job.choices["dataset"] = about["choices"].get("dataset")
    trusted = _trusted(job)
    for name in targets({key: cfg[key] for key in ("model", "dataset")}) - trusted:
        raise UserError(
            f"{path} asks to run {name!r}, which no model, data set or experiment config here names. If the code is "
            "yours, pass its configs with --config-dir."
        )
    model = build.model(job, about["facts"])
    try:
        model.load_state_dict(checkpoint["state_dict"])
    except RuntimeError as error:
        raise UserError(f"{path} does not fit the model as the code now builds it: {error}") from error
    return model


def _trusted(job: Job) -> set[str]:
    texts = [override.replace("=", ": ", 1) for override in job.overrides]
    for folder in job.config_dirs:
        for group in ("model", "dataset", "experiment"):
            texts += [file.read_text(errors="replace") for file in Path(folder, group).rglob("*.yaml")]
    return {name for text in texts for name in re.findall(r"_target_: *[\"']?([\w.]+)", text)}


def _here(node: Any, theirs: Config, ours: Config, key: str = "") -> Any:
    """A stored data set config for this machine: its own cache, its own data folder if need be, no sampler."""
    if isinstance(node, dict):
        kept = {name: value for name, value in node.items() if not (name == "sampler" and "_target_" in node)}
        return {name: _here(value, theirs, ours, name) for name, value in kept.items()}
    if isinstance(node, list):
        return [_here(value, theirs, ours, key) for value in node]
    if isinstance(node, str) and key in LOCATIONS:
        if key == "cache":
            return ours["cache"]
        for name in ("cache", "data"):
            if Path(node).is_relative_to(theirs[name]) and not Path(node).exists():
                return str(Path(ours[name], Path(node).relative_to(theirs[name])))
    return node


def _changed(stored: Config, changes: Config) -> Config:
    """A stored config is resolved, so the sources no longer follow the keys beside them, such as `root`."""
    if "sources" in stored:
        stored = stored | {"sources": _following(stored["sources"], stored, changes)}
    return _merged(stored, changes)


def _following(node: Any, old: Config, new: Config) -> Any:
    if isinstance(node, list):
        return [_following(entry, old, new) for entry in node]
    if not isinstance(node, dict):
        return node
    return {k: new[k] if k in new and old.get(k) == v else _following(v, old, new) for k, v in node.items()}


def _merged(base: Any, changes: Any) -> Any:
    if isinstance(base, dict) and isinstance(changes, dict):
        return base | {key: _merged(base.get(key), value) for key, value in changes.items()}
    return changes
