"""Hyperparameters may be any objects. A checkpoint holds descriptions of them, and a resume compares those."""

from argparse import Namespace
from collections.abc import Callable, Mapping
from dataclasses import fields, is_dataclass
from enum import Enum
from typing import Any

import numpy as np
import torch

from samestep.resume import migrations
from samestep.resume.state import Checkpoint
from samestep.resume.store import plain
from samestep.system.credentials import hidden, without_secrets

_KEYS = ("hyper_parameters", "hparams_type", "datamodule_hyper_parameters", "datamodule_hparams_type")


def made_plain(checkpoint: Checkpoint) -> Checkpoint:
    return checkpoint | {key: hidden(described(checkpoint[key])) for key in _KEYS if key in checkpoint}


def described(value: Any, describe_object: Callable[[Any], Any] | None = None) -> Any:
    """Plain data as it is, and text for anything else."""
    value = plain(vars(value) if isinstance(value, Namespace) else value)
    if isinstance(value, Mapping):
        return {_key(key): described(entry, describe_object) for key, entry in value.items()}
    if isinstance(value, list | tuple):
        return [described(entry, describe_object) for entry in value]
    if value is None or type(value) in (bool, int, float, str):
        return value
    return (describe_object or _described_object)(value)


def _described_object(value: Any) -> Any:
    if isinstance(value, Enum | torch.dtype | range | complex | bytes):
        return str(value)
    if isinstance(value, set | frozenset):
        return sorted(map(described, value), key=repr)
    if is_dataclass(value) and not isinstance(value, type):
        return {field.name: described(getattr(value, field.name, None)) for field in fields(value)}
    if isinstance(value, np.ndarray | torch.Tensor):  # its last digits may depend on the machine
        return f"{type(value).__name__} {list(value.shape)}"
    return getattr(value, "__name__", None) or type(value).__name__


def _key(key: Any) -> Any:
    return key if type(key) in (int, str) else str(described(key))


def _on_any_devices(value: Any) -> Any:
    """Some libraries keep their Trainer's arguments among them. A model may have a `strategy` of its own."""

    def names_devices(key: object, entry: object) -> bool:
        if key == "strategy":
            return entry is None or str(entry).lower().startswith(("auto", "ddp", "single"))
        return key in ("accelerator", "devices", "devices_list", "num_nodes")

    if not isinstance(value, dict):
        return value
    return {key: _on_any_devices(entry) for key, entry in value.items() if not names_devices(key, entry)}


def changes(saved: dict[str, Any], hparams: Any) -> list[str]:
    """A phrase for each that is not as `saved`. As text, nan equals itself."""
    forms = (saved, described(hparams), described(hparams, migrations.type_name))
    saved, now, brief = (_on_any_devices(without_secrets(hidden(each))) for each in forms)
    return [
        f"{key}: {saved.get(key)} -> {new}"
        for key, new in now.items()
        if not any(each == saved.get(key) or repr(each) == repr(saved.get(key)) for each in (new, brief[key]))
    ]
