"""An exported model: a folder with `model.safetensors`, and the `config.yaml` from which the model is built."""

import shutil
from collections.abc import Collection
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
import yaml
from safetensors import SafetensorError
from safetensors.torch import load_file, save_file

from samestep.config.build.model import Description
from samestep.errors import UserError
from samestep.remote.storage import fetch
from samestep.resume import archives
from samestep.resume.state import Checkpoint
from samestep.resume.store import weights_sha256
from samestep.system.files import atomic_write, write_text
from samestep.system.urls import shown

CONFIG, WEIGHTS = "config.yaml", "model.safetensors"
STATE = "state.ckpt"  # only for a model that has more than its weights
FORMAT, WITHOUT_BASE = 1, 2  # the second leaves the weights of its `base` to the constructor


def write(
    folder: Path,
    weights: dict[str, Any],
    base: Collection[str],
    state: Checkpoint,
    saved: Description,
    about: dict[str, Any],
) -> None:
    """Of the weights that `base` names, it writes only a hash."""
    for name in (name for name, value in weights.items() if not torch.is_tensor(value)):
        raise UserError(
            f"The model's {name} is no tensor, and safetensors holds nothing else. Keep it in a buffer."
        )
    config = {"samestep_export": FORMAT, "model": saved.config["model"], "facts": saved.facts}
    config |= {
        "facts_in_kwargs": saved.facts_in_kwargs,
        "weights_sha256": weights_sha256(weights),
        "has_state": bool(state),
    }
    if base:
        of_base = {name: weights[name] for name in base}
        weights = {name: value for name, value in weights.items() if name not in base}
        config |= {"samestep_export": WITHOUT_BASE, "base_sha256": weights_sha256(of_base)}
        config |= {"adapter_sha256": weights_sha256(weights)}
    try:
        text = yaml.safe_dump(config | about, sort_keys=False, allow_unicode=True)
    except yaml.YAMLError as error:
        raise UserError(f"The data set's facts must be numbers, text, lists and dicts: {error}") from error
    write_text(folder / CONFIG, text)
    if state:
        archives.write(folder / STATE, state)
    # safetensors refuses two names for the same memory, so tied weights stand twice.
    tensors = {
        name: value.detach().clone(memory_format=torch.contiguous_format) for name, value in weights.items()
    }
    metadata = {archives.BASE: config["base_sha256"]} if base else {"format": "pt"}
    with atomic_write(folder / WEIGHTS) as file:
        save_file(tensors, file.name, metadata)
    make_readable(folder / WEIGHTS, folder)


def make_readable(file: Path, folder: Path) -> None:
    """safetensors writes a file for its owner alone. Give it the permissions of the export's config."""
    with suppress(OSError):  # some file systems have no permissions
        shutil.copymode(folder / CONFIG, file)


def is_export(folder: Path) -> bool:
    if folder.suffix != ".ckpt":
        fetch(folder / WEIGHTS)
    return (folder / WEIGHTS).is_file()


def config_in(folder: Path) -> dict[str, Any]:
    """It is empty if there is none that can be read."""
    fetch(folder / CONFIG)
    with suppress(OSError, TypeError, ValueError, yaml.YAMLError):
        return dict(yaml.safe_load((folder / CONFIG).read_bytes()))
    return {}


def read(folder: Path) -> tuple[Checkpoint, Description]:
    config = config_in(folder)
    kinds = {
        "samestep_export": int,
        "model": dict,
        "facts": dict,
        "facts_in_kwargs": bool,
        "weights_sha256": str,
    }
    if not all(isinstance(config.get(key), kind) for key, kind in kinds.items()):
        raise UserError(
            f"{shown(folder / CONFIG)} is missing, damaged or not from export.py. Export the checkpoint again. A "
            "Hugging Face folder opens with from_pretrained."
        )
    if config["samestep_export"] > WITHOUT_BASE:
        raise UserError(f"{shown(folder)} is from a later samestep. Upgrade this one.")
    with suppress(SafetensorError):
        weights = load_file(folder / WEIGHTS)
        if weights_sha256(weights) == config.get("adapter_sha256", config["weights_sha256"]):
            state = archives.read(folder / STATE) if config.get("has_state") else {}
            saved = Description({"model": config["model"]}, {}, config["facts"], config["facts_in_kwargs"])
            base = {archives.BASE: config["base_sha256"]} if "base_sha256" in config else {}
            return state | {"state_dict": weights} | base, saved
    raise UserError(
        f"{shown(folder / WEIGHTS)} is damaged, or is not the file that {CONFIG} describes. Export again."
    )
