"""Which run is this? The settings that affect the result say so, never the clock."""

import hashlib
import json
import sys
import sysconfig
from dataclasses import dataclass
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

RAISABLE = ("trainer.max_epochs", "trainer.max_steps")


def neutral(key: str) -> bool:
    return any(key == name or key.startswith(f"{name}.") for name in NEUTRAL)


def is_location(key: str) -> bool:
    return key.startswith("dataset.") and key.rpartition(".")[2] in LOCATIONS


@dataclass
class Identity:
    settings: dict[str, Any]
    code: str
    revision: str  # of the inputs that may change under a run

    @classmethod
    def of(
        cls, cfg: Config, fingerprint: str | None, size: Any, revision: str, batch_factor: int = 1
    ) -> "Identity":
        """`size` stands in for the data where its reader gives no `fingerprint`."""
        # Nulls are left out, so that a setting added later, and null by default, does not orphan older runs.
        settings = {
            key: value
            for key, value in flattened(cfg)
            if value is not None and not neutral(key) and not (fingerprint and is_location(key))
        }
        if batch_factor > 1:
            settings |= {
                key: value * batch_factor for key, value in settings.items() if key.endswith(".batch_size")
            }
        if isinstance(
            cfg["dataset"].get("sources"), dict
        ):  # dicts compare without order, and `concat` has one
            settings["order of sources"] = [
                key for key in settings if key.endswith("._target_") and ".sources." in key
            ]
        settings["data"] = fingerprint or f"sizes {size}"
        if cfg["init_from"] and Path(cfg["init_from"]).is_file():
            with Path(cfg["init_from"]).open("rb") as file:
                revision += hashlib.file_digest(file, "sha256").hexdigest()
        return cls(json.loads(json.dumps(settings)), _code_digest(targets(settings)), revision)

    @property
    def digest(self) -> str:
        return short_digest(self.settings)

    def differences(self, earlier: dict[str, Any]) -> list[str]:
        """Why a run with the `earlier` settings cannot go on with these. A longer run can."""
        return [
            f"{key}: {earlier.get(key)} -> {self.settings.get(key)}"
            for key in sorted(earlier.keys() | self.settings.keys())
            if earlier.get(key) != self.settings.get(key)
            and not (key in RAISABLE and _limit(self.settings.get(key)) >= _limit(earlier.get(key)))
        ]


def _limit(value: int | None) -> float:
    return float("inf") if value is None or value == -1 else value


def short_digest(value: Any) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:10]


def _code_digest(used: set[str]) -> str:
    """A digest of samestep and of the user's own code behind the config's targets."""
    libraries = {sysconfig.get_path(name) for name in ("purelib", "platlib", "stdlib")}
    files: set[Path] = set()
    for name in sorted({"samestep", *(target.partition(".")[0] for target in used)}):
        module = sys.modules.get(name)
        places = [*getattr(module, "__path__", []), getattr(module, "__file__", None)]
        place = next((Path(place) for place in places if place), None)
        if place is None or (name != "samestep" and any(map(place.is_relative_to, libraries))):
            continue
        if place.is_dir():
            files.update(place.rglob("*.py"))
        else:  # a single module, with those beside it that it has imported
            loaded = (
                getattr(m, "__dict__", {}).get("__file__")
                for key, m in list(sys.modules.items())
                if "main__" not in key
            )
            files.update(Path(file) for file in loaded if file and Path(file).parent == place.parent)
    return short_digest(
        sorted(hashlib.sha256(file.read_bytes()).hexdigest() for file in files if file.is_file())
    )
