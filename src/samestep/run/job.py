"""A job: one command with its config composed and resolved, as plain values that a fresh process can take."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

Config = dict[str, Any]
Result = dict[str, Any]


@dataclass
class Job:
    action: str  # each rank calls `run(job)` of this module, which without a dot is one of `samestep.run`
    cfg: Config
    choices: dict[str, Any] = field(default_factory=dict)  # the option chosen from each group
    overrides: list[str] = field(default_factory=list)
    command: list[str] = field(default_factory=list)
    config_dirs: list[str] = field(default_factory=list)
    sweep: tuple[str, int] | None = None  # the sweep's folder, and this job's number in it
    quiet: bool = False
    trained_on: str | None = (
        None  # the fingerprint of the data, where that is taken from a checkpoint unchanged
    )

    @property
    def name(self) -> str:
        chosen = [str(self.choices[group]) for group in ("dataset", "model") if self.choices.get(group)]
        return str(self.cfg["run"]["name"] or self.choices.get("experiment") or "-".join(chosen) or "run")

    def chosen(self, group: str) -> str:
        """How to name a group's option in a message."""
        return f"{group}={self.choices[group]}" if self.choices.get(group) else group


def flattened(node: Any, prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Each value of a config with its dotted key. A list is one value unless it holds dicts."""
    if isinstance(node, list | tuple) and any(isinstance(entry, Mapping | list | tuple) for entry in node):
        node = dict(enumerate(node))
    if isinstance(node, Mapping):
        for key, value in node.items():
            yield from flattened(value, f"{prefix}.{key}" if prefix else str(key))
    else:
        yield prefix, node


def targets(node: Any) -> set[str]:
    return {str(value) for key, value in flattened(node) if key.rpartition(".")[2] == "_target_"}
