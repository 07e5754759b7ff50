"""All that the runs of earlier releases need. Other code knows only today's format. Nothing here imports torch.

Format 1 had no virtual devices. Its runs, and those of format 2 under `virtual_devices=false`, drew one stream of
random numbers for all devices. Under `null`, `nn.Dropout` drew its masks by row. All go on with the same batches and
today's random numbers.
"""

import logging
import re
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any, TypeVar

import yaml

from samestep.errors import UserError
from samestep.system.credentials import without_secrets
from samestep.system.earlier_defaults import VERSION
from samestep.system.nodes import Config, flattened, observers, targets

T = TypeVar("T")

log = logging.getLogger(__name__)

Saved = dict[str, Any]  # a checkpoint's entry "samestep"

OTHER_NOISE = "dropout and other noise come from other random numbers than before"

_OF_THE_WATCH = ("watched", "dependence", "unbatched", "time_first", "obstacle")  # entries of "devices"

UNCOUNTED_CALLBACKS = [
    f"callbacks.{name}" for name in ("learning_rate", "model_summary", "throughput", "probe")
]
"""Format 1 left any callback of these names out of a run's identity. The name of a sweep's folder still does."""

_ADDED_ARGUMENTS = {
    r"samestep\.tasks\..*_file": (
        *("time_columns", "time_format", "resample", "overlap", "allow_negative"),
        *("channels", "holidays"),
    ),
    r"samestep\.tasks\.language\.data\.(text_files|python_docs)": ("end_token",),
}
"""By a pattern for a shipped reader's `_target_`, the keys that its YAML file has gained."""

CHANGED_DEFAULTS = {"dataset.mask_zeros": "dataset._target_", "best.mode": "best.metric"}
"""Settings that a stored run keeps, unless the command names them or has changed the one on which they depend."""

# How the main file of an output without a receipt begins, and the files that were written with it.
_OUTPUTS = {
    rb"samestep_export:": ["model.safetensors"],
    rb'\{\n  "replay of":': ["batches.pt"],
    rb'\{\n  "status": "finished",\n  "checkpoint":': ["report.html"],
    rb"job,.*status,world_size,step,samples_per_second": ["seeds.csv", "folds.csv", "summary.png"],
    rb"run,date,status,steps|(?s:.*)<title>Runs compared</title>": [],
}


# Checkpoints.


def training_state(saved: Saved) -> Saved:
    """In today's format. `saved` stays as it is."""
    had_shared_noise, had_row_dropout = _had_shared_noise(saved), _had_row_dropout(saved)
    if saved.get("format") == 1:
        saved = _from_format_1(saved)
    devices = _without(saved.get("devices", {}), "format_1", "finds_unused", *_OF_THE_WATCH)
    threads = [each for name, each in saved.get("machine", {}).items() if name.startswith("threads")]
    devices.setdefault("threads", int(threads[0]) if threads and threads[0].isdecimal() else 0)
    saved = saved | {"devices": devices, "study": saved.get("study") and _without(saved["study"], "format_1")}
    saved.setdefault("cuts_parts_again", True)
    saved.setdefault("sets_up_by_ranks", True)
    saved.setdefault("reads_in_place", False)
    saved.setdefault("streams_as_earlier", True)
    if isinstance(settings := saved.get("run", {}).get("settings"), dict) and "config" in saved["run"]:
        saved["run"] = saved["run"] | {"settings": without_secrets(settings)}
    if (had_shared_noise or had_row_dropout) and saved.get("position"):
        counts = [devices["count"]] * 2
        change = {"step": saved["position"]["step"], "virtual_devices": counts, "causes": [OTHER_NOISE]}
        devices["changes"] = [*devices.get("changes", []), change]
        saved["pads_epochs"] = saved.get("pads_epochs", True) and not had_shared_noise
    return saved


def _from_format_1(saved: Saved) -> Saved:
    run, row, position = saved.get("run", {}), saved.get("row"), saved.get("position")
    count = len(saved.get("logged") or [])
    if {"config", "choices", "facts"} <= run.keys():  # and not a script's hyperparameters
        run = run | {"facts_in_kwargs": False}
        if run.get("settings"):
            run["settings"] = _settings_of_format_1(run["settings"], run["config"])
        if run["config"].get("trainer", {}).get("use_distributed_sampler") is False:
            count = 1
    history = position and {"rows": [row] if row else [], "step": row["step"] if row else position["step"]}
    return saved | {"run": run, "history": history, "devices": {"count": count}}


def _had_shared_noise(saved: Saved, virtual_devices: object = None) -> bool:
    if "format_1" in (study := saved.get("study") or {}):  # of `false`, only a study's command knew
        return study["format_1"] or virtual_devices is False
    return saved.get("format") == 1 or saved.get("devices", {}).get("format_1", False)


def _had_row_dropout(saved: Saved) -> bool:
    """A study has no record of its layers."""
    devices, layers = saved.get("devices", {}), (saved.get("structure") or {}).get("layers", {})
    has_dropout = saved.get("study") or any(str(kind).endswith("Dropout") for kind in layers.values())
    return "watched" in devices and not devices["fixed"] and bool(has_dropout)


def warn_of_other_noise(saved: Saved, virtual_devices: object = None) -> None:
    """When training goes on from this checkpoint, under a command that says `virtual_devices`."""
    if _had_shared_noise(saved, virtual_devices) or _had_row_dropout(saved):
        log.warning(
            f"This run is from an earlier samestep. It goes on with the same batches, but {OTHER_NOISE}. So it "
            "will not end at the weights that it would have."
        )


def with_a_device_per_rank(saved: Saved, devices: Any) -> None:
    """For a script without sampler replacement. Each rank followed its own loader, and they counted as one device."""
    if devices.count < saved.get("world_size", 1):
        devices.count, saved["checksum"] = saved["world_size"], None
        saved["by_rank"] = _without(saved["by_rank"], "plans")


def type_name(hyperparameter: object) -> str:
    """All that format 1 kept of a script's hyperparameter that is an object."""
    return type(hyperparameter).__name__


def _without(entries: Mapping[str, T], *names: str) -> dict[str, T]:
    return {name: value for name, value in entries.items() if name not in names}


# Settings, and the names of folders.


def run_json(about: dict[str, Any], folder: Path) -> dict[str, Any]:
    """What the run.json in `folder` says, with its settings as they count today."""
    if about.get("format") == 1:
        with suppress(OSError, ValueError, yaml.YAMLError):
            if isinstance(config := yaml.safe_load((folder / "config.yaml").read_bytes()), dict):
                about = about | {"settings": _settings_of_format_1(about["settings"], config)}
    return about and about | {"settings": without_secrets(about["settings"])}


def defaults_of(config: Config) -> dict[str, Any]:
    """Of a stored config. `earlier_defaults.py` has the switch, and `runs/earlier.py` finds such runs."""
    is_earliest = config.get("earlier_defaults", True)
    version = 1 if is_earliest else config.get("defaults_version", 1)
    return {"earlier_defaults": is_earliest, "defaults_version": version}


def has_earlier_defaults(config: Config) -> bool:
    return defaults_of(config) != {"earlier_defaults": False, "defaults_version": VERSION}


def _settings_of_format_1(settings: dict[str, object], config: Config) -> dict[str, object]:
    """Completed from the run's config by the callbacks that were left out."""
    counted = {
        name: node
        for name, node in (config.get("callbacks") or {}).items()
        if f"callbacks.{name}" in UNCOUNTED_CALLBACKS
        and name not in observers(config)
        and targets(node) != {"samestep.run.progress.Throughput"}  # the preset, by its path then
    }
    return dict(flattened({"callbacks": counted})) | settings


def settings_in_earlier_names(settings: dict[str, object]) -> dict[str, object]:
    """Those whose digest has named this run's folder, if it began in format 1."""
    left_out = tuple(f"{key}." for key in UNCOUNTED_CALLBACKS)
    return {key: value for key, value in settings.items() if not f"{key}.".startswith(left_out)}


def as_counted(config: Config) -> Config:
    """A config as its identity takes it."""
    return without_added_arguments(config | {"virtual_devices": config.get("virtual_devices") or None})


def without_added_arguments(node: Any) -> Any:
    """A config without the null arguments that a shipped reader has gained, so that its digests stay the same."""
    if isinstance(node, list):
        return [without_added_arguments(entry) for entry in node]
    if not isinstance(node, Mapping):
        return node
    target = str(node.get("_target_"))
    added = [
        name for pattern, names in _ADDED_ARGUMENTS.items() if re.fullmatch(pattern, target) for name in names
    ]
    unset = [name for name in added if node.get(name) is None]
    return {key: without_added_arguments(value) for key, value in _without(node, *unset).items()}


def earlier_revision(revision: str) -> str:
    """Image sets once knew only their files' sizes. The digest of the contents follows those, after a "+"."""
    return re.sub(r"\+[0-9a-f]{16}", "", revision)


def refuse_false(virtual_devices: object, sweep: Path | None = None) -> None:
    """For anything new. The command of a stored run or sweep may still say false, which there means null."""
    if virtual_devices is not False:
        return
    configs = sweep.glob("*/config.yaml") if sweep else ()
    if not any(b"\nvirtual_devices: false\n" in config.read_bytes() for config in configs):
        raise UserError("virtual_devices=false only continues an unfinished run. Leave it out.")


# Other commands' files.


def files_of_an_output(name: str, start: bytes) -> list[str]:
    """Those that an earlier release has written, if the file of this name is from one. It left no receipts."""
    return next(([name, *others] for mark, others in _OUTPUTS.items() if re.match(mark, start)), [])
