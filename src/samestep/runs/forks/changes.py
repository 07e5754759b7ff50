"""The settings in which a fork differs from its parent."""

import copy
from dataclasses import dataclass, replace
from typing import Any

from samestep.config.build.model import Description
from samestep.config.job import Job
from samestep.errors import UserError
from samestep.runs.identity import UNSET, Identity, changed_settings
from samestep.system.nodes import targets


@dataclass(frozen=True)
class Change:
    key: str
    old: Any  # or UNSET, and likewise
    new: Any

    @property
    def group(self) -> str:
        return self.key.partition(".")[0]

    def __str__(self) -> str:
        return f"{self.key}: {self.old} -> {self.new}"

    def undone_in(self, job: Job) -> Job:
        """The job with the parent's value of this one setting."""
        cfg = copy.deepcopy(job.cfg)
        node: Any = cfg
        *parents, name = self.key.split(".")
        try:
            for part in parents:
                node = node[int(part) if isinstance(node, list) else part]
            if self.old == UNSET:
                del node[int(name) if isinstance(node, list) else name]
            else:
                node[int(name) if isinstance(node, list) else name] = self.old
        except (LookupError, TypeError, ValueError):
            raise CannotApply(self, "it changes the config's form, and not only a value") from None
        if targets(cfg) != targets(job.cfg):  # a checkpoint may be a stranger's, and must not choose any code
            raise CannotApply(self, "it names other code")
        return replace(job, cfg=cfg)


class CannotApply(UserError):
    def __init__(self, change: Change, reason: str) -> None:
        super().__init__(change, reason)

    def __str__(self) -> str:
        return f"{self.args[0]}, but {self.args[1]}."


def changes_since(parent: Description, identity: Identity) -> list[Change]:
    changed = changed_settings(_comparable(parent.settings or {}), _comparable(identity.settings))
    return [Change(key, old, new) for key, (old, new) in changed.items()]


def _comparable(settings: dict[str, Any]) -> dict[str, Any]:
    """Without the parent's own parent, and with any list of skipped ranges as one value."""
    own = {key: value for key, value in settings.items() if not key.startswith("resume.")}
    if skipped := [value for key, value in settings.items() if key.startswith("resume.skip_steps")]:
        own["resume.skip_steps"] = skipped if len(skipped) > 1 else skipped[0]
    return own
