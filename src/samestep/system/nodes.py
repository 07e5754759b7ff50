"""A config as plain dicts and lists: Hydra has composed it, and nothing is left to resolve."""

from collections.abc import Iterator, Mapping
from typing import Any

Config = dict[str, Any]


def merged(base: Any, changes: Any) -> Any:
    """`base` with `changes` merged into it at any depth. A list's entries are changed by their index."""
    if isinstance(base, dict) and isinstance(changes, dict):
        return base | {key: merged(base.get(key), value) for key, value in changes.items()}
    if isinstance(base, list) and isinstance(changes, dict):
        by_index = {str(index): entry for index, entry in enumerate(base)}
        return list(merged(by_index, changes).values()) if changes.keys() <= by_index.keys() else changes
    return changes


def flattened(node: object, prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Each value of a config with its dotted key. A list is one value unless it holds dicts or lists."""
    if isinstance(node, list | tuple) and any(isinstance(entry, Mapping | list | tuple) for entry in node):
        node = dict(enumerate(node))
    if isinstance(node, Mapping):
        for key, value in node.items():
            yield from flattened(value, f"{prefix}.{key}" if prefix else str(key))
    else:
        yield prefix, node


def targets(node: object) -> set[str]:
    """Every `_target_` within a config."""
    return {str(value) for key, value in flattened(node) if key.rpartition(".")[2] == "_target_"}


_OBSERVERS = {
    "learning_rate": "pytorch_lightning.callbacks.LearningRateMonitor",
    "model_summary": "pytorch_lightning.callbacks.RichModelSummary",
    "throughput": "samestep.reporting.progress.Throughput",
}


def observers(cfg: Config) -> set[str]:
    """The names of a config's callbacks that are presets which only log. They are no part of its identity."""
    nodes = {name: node for name, node in (cfg.get("callbacks") or {}).items() if name in _OBSERVERS}
    return {name for name, node in nodes.items() if not node or targets(node) <= {_OBSERVERS[name]}}
