"""A run's identity: the settings that affect its result. Their hash names its folder, so a command finds it."""

import hashlib
import json
import logging
import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from samestep.config.fields import declared_keys, parse
from samestep.config.settings import Settings, is_location
from samestep.errors import RunError
from samestep.remote.storage import fetch
from samestep.resume import migrations
from samestep.runs.code import source_digests
from samestep.system.checksums import short_digest
from samestep.system.credentials import without_secrets
from samestep.system.nodes import Config, flattened, observers, targets
from samestep.system.urls import shown

log = logging.getLogger(__name__)

NEUTRAL = tuple(key for key, each in declared_keys(Settings) if each.metadata["identity"] == "never")
"""The settings and groups that change the result by rounding at most. config/settings.py declares them."""

UNSET = "unset"

RAISABLE = ("trainer.max_epochs", "trainer.max_steps")

# Under these keys are a constructor's arguments, for which null is a value like any other.
ARGUMENTS = ("model.", "dataset.", "optimizer.", "optimizers.", "scheduler.", "sampler.", "callbacks.")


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
        unset = value is None and not key.startswith(ARGUMENTS)
        at_default = key in defaults and value == defaults[key]
        if not (unset or at_default or neutral(key, never)):
            found[key] = value
    return without_secrets(found)


def placeless(settings: dict[str, object]) -> dict[str, object]:
    return {key: value for key, value in settings.items() if not is_location(key)}


def identifying_settings(
    cfg: Config, fingerprint: str | None, size: object, batch_factor: int = 1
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
class Contents:
    """Digests of a run's data and other inputs, by the name of each part. `contents.py` takes them."""

    place: str = ""  # of the settings that say where the data lies
    splits: str = ""
    data: dict[str, str] = field(default_factory=dict)
    rough: dict[str, str] = field(default_factory=dict)  # data that another machine may compute otherwise
    inputs: dict[str, str] = field(default_factory=dict)
    keys: dict[str, str] = field(default_factory=dict)  # by set: see `samples.some_keys`
    trained_on: list[int] = field(default_factory=list)  # the keys of some training samples
    origins: list[list[str]] = field(default_factory=list)  # see `contents.origin_of`

    @classmethod
    def of(cls, about: Mapping[str, Any] | None) -> "Contents | None":
        """From what a run.json says. An earlier release's has none."""
        stored = (about or {}).get("contents")
        return cls(**{name: stored[name] for name in vars(cls()) if name in stored}) if stored else None

    def changes(self, earlier: "Contents | None", *kinds: str) -> list[str]:
        """The names of the parts of these kinds that differ. One that is gone or new cannot be compared.

        A folder that has gained or lost files counts as rough: the run may have put them there itself.
        """
        if not earlier:
            return []
        names = [
            name
            for kind in kinds
            for name, digest in getattr(self, kind).items()
            if getattr(earlier, kind).get(name, digest) != digest
        ]
        parts = dict.fromkeys(name.partition(" (")[0] for name in names)
        return [part for part in parts if "rough" in kinds or f"{part} (listing)" not in names]

    @property
    def unread(self) -> set[str]:
        """The places that count by their names, since nothing tells what they hold."""
        return {name.removesuffix(" (name)") for name in self.data if name.endswith(" (name)")}


@dataclass
class Identity:
    """`settings` decides which run this is, and the `contents` do for data in another place.

    A change in the rest makes a finished run out of date.
    """

    settings: dict[str, Any]
    code: str  # a digest of the source files
    revision: str  # see `Data.revision`
    # A digest of the file in `init_from`, or None if that is gone. `claim` takes that of `resume.fork` if it counts.
    initial_weights: str | None
    contents: Contents = field(default_factory=Contents)  # on rank zero
    sources: dict[str, str] = field(default_factory=dict)  # the parts of `code`, by module

    @classmethod
    def of(
        cls,
        cfg: Config,
        fingerprint: str | None,
        size: object,
        revision: str,
        batch_factor: int = 1,
        reads_weights: bool = True,
        contents: Contents | None = None,
    ) -> "Identity":
        settings, weights = identifying_settings(cfg, fingerprint, size, batch_factor), None
        given = parse(Settings, cfg)
        if reads_weights and given.init_from and not given.resume.fork:
            weights = digest_of_weights(given.init_from, is_needed=False)
        sources = source_digests(targets(settings), is_federated=bool(cfg.get("federation")))
        return cls(settings, short_digest(sources), revision, weights, contents or Contents(), sources)

    @property
    def digest(self) -> str:
        return short_digest(self.settings)

    @property
    def placeless_digest(self) -> str:
        return short_digest(placeless(self.settings))

    def differences(self, about: Mapping[str, Any]) -> list[str]:
        """Why the run whose run.json is `about` is another. Its limits may be raised, and its data moved."""
        earlier, now = about.get("settings") or {}, self.settings
        if Contents.of(about):
            earlier, now = placeless(earlier), placeless(now)
        found = [
            f"{key}: {old} -> {new}"
            for key, (old, new) in changed_settings(earlier, now).items()
            if not (key in RAISABLE and _limit(str(new)) >= _limit(str(old)))
        ]
        if parts := self.other_data_elsewhere(about):
            found.append(f"data: it lies elsewhere, and differs in {', '.join(parts)}")
        return found

    def other_data_elsewhere(self, about: Mapping[str, Any]) -> list[str]:
        """If that run's data lies in another place and no setting tells the two apart, the parts that do."""
        theirs, ours = Contents.of(about), self.contents
        if not theirs or theirs.place == ours.place or about["settings"]["data"] != self.settings["data"]:
            return []
        return ours.changes(theirs, "data", "rough") or sorted(ours.unread ^ theirs.unread)

    def changed_data(self, about: Mapping[str, Any], *also: str) -> list[str]:
        """The parts that have changed since the run whose run.json is `about` was last started."""
        is_revised = about["revision"] not in (self.revision, migrations.earlier_revision(self.revision))
        return [
            *(["the data's files"] if is_revised else []),
            *self.contents.changes(Contents.of(about), "data", *also),
        ]

    def changed_inputs(self, about: Mapping[str, Any]) -> list[str]:
        """Likewise, the other settings that name a file or a run."""
        has_other_weights = self.initial_weights not in (None, about.get("initial_weights"))
        key = "resume.fork" if "resume.fork" in self.settings else "init_from"
        return [*([key] if has_other_weights else []), *self.contents.changes(Contents.of(about), "inputs")]

    def edits(self, about: Mapping[str, Any]) -> list[str]:
        """Likewise, the modules. An earlier release's run does not tell."""
        return list(changed_settings(about["sources"], dict(self.sources))) if about.get("sources") else []

    def changes(self, about: Mapping[str, Any], accepted: Sequence[str] | None = None) -> str:
        """All that in words. `accepted` are the modules and packages whose edits do not count."""
        edits = self.edits(about)
        changed = ["source code"] if about["code"] != self.code and not edits else []
        if edits := [module for module in edits if not neutral(module, accepted or ())]:
            changed.append(f"source code ({', '.join(edits)})")
        if parts := [*self.changed_data(about, "rough", "inputs"), *self.changed_inputs(about)]:
            changed.append(f"input files ({', '.join(dict.fromkeys(parts))})")
        return " and ".join(changed)


def digest_of_weights(path: Path, is_needed: bool) -> str | None:
    """None if the file is gone. A run that has begun can also do without one whose bucket is out of reach."""
    try:
        fetch(path)
    except RunError as error:
        if is_needed:
            raise
        log.warning(f"Cannot tell whether {shown(path)} has changed. {error}")
        return None
    if not path.is_file():
        return None
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def changed_settings(old: dict[str, object], new: dict[str, object]) -> dict[str, tuple[object, object]]:
    """The old and the new value of each that differs, or `UNSET` in its place."""
    pairs = {key: (old.get(key, UNSET), new.get(key, UNSET)) for key in sorted(old.keys() | new.keys())}
    # As text, since to Lightning 1 is one batch and 1.0 is all of them.
    return {key: pair for key, pair in pairs.items() if str(pair[0]) != str(pair[1])}


def _limit(value: str) -> float:
    return math.inf if value in (UNSET, "-1") else int(value)
