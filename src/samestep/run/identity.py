"""Which run is this? The settings that affect the result say so, never the clock."""

import hashlib
import json
import re
import sys
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from samestep.run.job import Config, flattened, targets

_OF_TRAINER = (
    "accelerator devices num_nodes use_distributed_sampler max_time log_every_n_steps enable_progress_bar profiler "
    "detect_anomaly deterministic benchmark num_sanity_val_steps"
)
NEUTRAL = (
    *("run", "resume", "paths", "logger", "tags", "compile", "verify", "hydra", "optimizer.fused"),
    *("loader.num_workers", "loader.per_device", "loader.on_bad_sample", "loader.max_bad_share"),
    *("callbacks.learning_rate", "callbacks.model_summary", "callbacks.throughput", "callbacks.probe"),
    *(f"trainer.{key}" for key in _OF_TRAINER.split()),
)
"""Settings that change the result by rounding at most."""

LOCATIONS = ("root", "path", "cache")
"""A data set's keys for where it lies. They do not count where a fingerprint says what it is."""

_ARGUMENTS = ("model.", "dataset.", "optimizer.", "scheduler.", "sampler.", "callbacks.")

RAISABLE = ("trainer.max_epochs", "trainer.max_steps")


def neutral(key: str) -> bool:
    return any(key == name or key.startswith(f"{name}.") for name in NEUTRAL)


def is_location(key: str) -> bool:
    return key.startswith("dataset.") and key.rpartition(".")[2] in LOCATIONS


@dataclass
class Identity:
    settings: dict[str, Any]
    code: str
    revision: str  # of the data, as far as it may be mended under a run
    initial_weights: str | None  # None also if the `init_from` file is gone, which a begun run need not mind

    @classmethod
    def of(
        cls, cfg: Config, fingerprint: str | None, size: Any, revision: str, batch_factor: int = 1
    ) -> "Identity":
        """`size` stands in for the data where its reader gives no `fingerprint`."""
        settings = {}
        for key, value in flattened(cfg):
            # A core setting that is added later, and is null by default, must not orphan older runs.
            unset = value is None and not key.startswith(_ARGUMENTS)
            if not (unset or neutral(key) or (fingerprint and is_location(key))):
                settings[key] = value * batch_factor if value and key.endswith(".batch_size") else value
        if "sources" in cfg["dataset"]:  # dicts compare without order, and `concat` has one
            settings["order of sources"] = [
                key for key in settings if re.search(r"sources\..*_target_$", key)
            ]
        settings["data"] = fingerprint or f"sizes {size}"
        weights = None
        if cfg["init_from"] and (path := Path(cfg["init_from"]).expanduser()).is_file():
            with path.open("rb") as file:
                weights = hashlib.file_digest(file, "sha256").hexdigest()
        return cls(json.loads(json.dumps(settings)), _code_digest(targets(settings)), revision, weights)

    @property
    def digest(self) -> str:
        return short_digest(self.settings)

    def differences(self, earlier: dict[str, Any]) -> list[str]:
        """Why a run with the `earlier` settings cannot go on with these. A longer run can."""
        found = []
        for key in sorted(earlier.keys() | self.settings.keys()):
            # As text, since to Lightning 1 is one batch and 1.0 is all of them.
            old, new = (str(settings.get(key, "unset")) for settings in (earlier, self.settings))
            if old != new and not (key in RAISABLE and _limit(new) >= _limit(old)):
                found.append(f"{key}: {old} -> {new}")
        return found

    def changes(self, about: dict[str, Any]) -> str:
        """What has changed under a run with the same settings, in words."""
        weights = self.initial_weights not in (None, about["initial_weights"])
        changed = {
            "source code": about["code"] != self.code,
            "input files": about["revision"] != self.revision or weights,
        }
        return " and ".join(name for name in changed if changed[name])


def _limit(value: str) -> float:
    return float("inf") if value in ("unset", "-1") else int(value)


def short_digest(value: Any) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:10]


def _code_digest(used: set[str]) -> str:
    """A digest of samestep, of the user's code behind the config's targets, and of what that imports."""
    sources = [file.read_bytes() for file in Path(__file__).parents[1].rglob("*.py")]
    pending, seen = {target.partition(".")[0] for target in used}, {"samestep"}
    while pending := pending - seen:
        seen.add(name := pending.pop())
        for file in _own_files(name):
            sources.append(file.read_bytes())
            pending |= set(
                re.findall(r"^\s*(?:from|import) +(\w+)", sources[-1].decode(errors="ignore"), re.M)
            )
    return short_digest(sorted(hashlib.sha256(source).hexdigest() for source in sources))


def _own_files(name: str) -> list[Path]:
    """The files of a top-level module or package, unless it is an installed library."""
    try:
        spec = None if name in sys.stdlib_module_names else find_spec(name)
    except (ImportError, ValueError):
        spec = None
    places = map(Path, spec.submodule_search_locations or [spec.origin or ""]) if spec else []
    own = [
        place for place in places if place.name and not {"site-packages", "dist-packages"} & set(place.parts)
    ]
    return [
        file
        for place in own
        for file in ([place] if place.is_file() else place.rglob("*.py"))
        if file.is_file()
    ]
