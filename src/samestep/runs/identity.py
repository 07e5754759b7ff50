"""A run's identity: the settings that affect its result. Their hash names its folder, so a command finds it."""

import hashlib
import json
import math
import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from samestep.config.fields import declared_keys, parse
from samestep.config.nodes import Config, flattened, targets
from samestep.config.settings import Settings, is_location, observers
from samestep.remote.fetching import fetch
from samestep.resume import migrations
from samestep.runs.code import source_files

NEUTRAL = tuple(key for key, each in declared_keys(Settings) if each.metadata["identity"] == "never")
"""The settings and groups that change the result by rounding at most. config/settings.py declares them."""

UNSET = "unset"

RAISABLE = ("trainer.max_epochs", "trainer.max_steps")

# Under these keys are a constructor's arguments, for which null is a value like any other.
_ARGUMENTS = ("model.", "dataset.", "optimizer.", "optimizers.", "scheduler.", "sampler.", "callbacks.")


def neutral(key: str, groups: Sequence[str] = NEUTRAL) -> bool:
    """Whether `key` is one of `groups`, or lies within one."""
    return any(key == name or key.startswith(f"{name}.") for name in groups)


def counted(cfg: Config, declared: type = Settings) -> dict[str, Any]:
    """The values of `cfg` that are part of an identity, by dotted key, as the dataclass `declared` says."""
    identity = {key: each.metadata["identity"] for key, each in declared_keys(declared)}
    defaults = {key: each.default for key, each in declared_keys(declared) if identity[key] == "if changed"}
    never = [key for key in identity if identity[key] == "never"]
    never += [f"callbacks.{name}" for name in observers(cfg)]
    found = {}
    for key, value in flattened(migrations.as_counted(cfg)):
        unset = value is None and not key.startswith(_ARGUMENTS)
        at_default = key in defaults and value == defaults[key]
        if not (unset or at_default or neutral(key, never)):
            found[key] = value
    return found


def identifying_settings(
    cfg: Config, fingerprint: str | None, size: Any, batch_factor: int = 1
) -> dict[str, Any]:
    """`size` stands in for the data where its reader gives no `fingerprint`."""
    settings = {
        key: value * batch_factor if value and key.endswith(".batch_size") else value
        for key, value in counted(cfg).items()
        if not (fingerprint and is_location(key))
    }
    if "sources" in cfg["dataset"]:  # dicts compare without order, but `concat` has one
        settings["order of sources"] = [key for key in settings if re.search(r"sources\..*_target_$", key)]
    settings["data"] = fingerprint or f"sizes {size}"
    return json.loads(json.dumps(settings))  # as they will be read back from run.json


@dataclass
class Identity:
    """Only `settings` decides which run this is. A change in the rest makes a finished run out of date."""

    settings: dict[str, Any]
    code: str  # a digest of the source files
    revision: str  # see `Data.revision`
    initial_weights: (
        str | None
    )  # a digest of the file in `resume.fork` or `init_from`; None also if that is gone

    @classmethod
    def of(
        cls,
        cfg: Config,
        fingerprint: str | None,
        size: Any,
        revision: str,
        batch_factor: int = 1,
        reads_weights: bool = True,
    ) -> "Identity":
        settings, weights = identifying_settings(cfg, fingerprint, size, batch_factor), None
        given = parse(Settings, cfg)
        if path := (given.resume.fork or given.init_from) if reads_weights else None:
            fetch(path)
        if path and path.is_file():
            with path.open("rb") as file:
                weights = hashlib.file_digest(file, "sha256").hexdigest()
        files = source_files(targets(settings) | ({"samestep.federated"} if cfg.get("federation") else set()))
        code = short_digest(sorted(hashlib.sha256(file.read_bytes()).hexdigest() for file in files))
        return cls(settings, code, revision, weights)

    @property
    def digest(self) -> str:
        return short_digest(self.settings)

    def differences(self, earlier: dict[str, Any]) -> list[str]:
        """Why a run with the `earlier` settings cannot go on with these. Raising its limits is allowed."""
        return [
            f"{key}: {old} -> {new}"
            for key, (old, new) in changed_settings(earlier, self.settings).items()
            if not (key in RAISABLE and _limit(str(new)) >= _limit(str(old)))
        ]

    def changes(self, about: dict[str, Any]) -> str:
        """What has changed, in words, since the run whose run.json is `about` was started."""
        changed = ["source code"] if about["code"] != self.code else []
        revisions = (self.revision, migrations.earlier_revision(self.revision))
        if about["revision"] not in revisions or self.initial_weights not in (
            None,
            about.get("initial_weights"),
        ):
            changed.append("input files")
        return " and ".join(changed)


def changed_settings(old: dict[str, Any], new: dict[str, Any]) -> dict[str, tuple[Any, Any]]:
    """The old and the new value of each that differs, or `UNSET` in its place."""
    pairs = {key: (old.get(key, UNSET), new.get(key, UNSET)) for key in sorted(old.keys() | new.keys())}
    # As text, since to Lightning 1 is one batch and 1.0 is all of them.
    return {key: pair for key, pair in pairs.items() if str(pair[0]) != str(pair[1])}


def _limit(value: str) -> float:
    return math.inf if value in (UNSET, "-1") else int(value)


def short_digest(value: Any) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:10]
