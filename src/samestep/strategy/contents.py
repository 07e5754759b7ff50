"""A model's short lists and dicts, while its turns wait for each other.

They collect from every turn. But a turn may read its entries again, as it does the features that a forward hook has
stored. So it takes them aside while it waits, and they join the others' at its end.
"""

import logging
import operator
from typing import Any

from torch import Tensor

log = logging.getLogger(__name__)


class Contents:
    """`containers` are by their paths. `warned` has those that a warning has named."""

    def __init__(self, containers: dict[str, Any], warned: set[str]) -> None:
        self.containers, self.warned = containers, warned
        self.at_start = self.now()

    def now(self) -> list[Any]:
        return [dict(each) if isinstance(each, dict) else list(each) for each in self.containers.values()]

    def put(self, contents: list[Any]) -> None:
        for live, wanted in zip(self.containers.values(), contents, strict=True):
            if isinstance(live, list):
                live[:] = wanted
            elif list(live) != list(wanted) or not all(map(operator.is_, live.values(), wanted.values())):
                live.clear()
                live.update(wanted)

    def go_on_with(self, own: list[Any]) -> None:
        """Put back a turn's. Where it has not changed an entry, it adds to the total that earlier turns have left."""
        for path, start, earlier, its in zip(self.containers, self.at_start, self.now(), own, strict=True):
            if isinstance(its, list) and not len(its) == len(earlier) == len(start):
                continue
            start, before = _entries(start), _entries(its)
            for key, value in _entries(earlier).items():
                if value is start.get(key) or getattr(value, "requires_grad", False):
                    continue
                if before.get(key) is start.get(key):
                    its[key] = value
                elif _is_a_number(before.get(key)) and path not in self.warned:
                    self.warned.add(path)
                    log.warning(
                        f"Each turn changes {path}[{key!r}] before a collective, and only the last one's change is "
                        "kept. If it is a total, add to it after the collective, or use a torchmetrics object."
                    )
        self.put(own)

    def add_to(self, earlier: list[Any]) -> None:
        """At the end of a turn that has waited."""
        self.put([_joined(*each) for each in zip(self.at_start, earlier, self.now(), strict=True)])


def _entries(container: Any) -> dict[Any, Any]:
    return dict(container if isinstance(container, dict) else enumerate(container))


def _is_a_number(value: object) -> bool:
    if isinstance(value, Tensor):
        return value.ndim == 0 and not value.requires_grad
    return isinstance(value, int | float)


def _joined(start: Any, earlier: Any, own: Any) -> Any:
    if isinstance(own, list):
        has_only_added = len(own) >= len(start) and all(map(operator.is_, start, own))
        return earlier + own[len(start) :] if has_only_added else own
    joined = {key: value for key, value in earlier.items() if key in own or key not in start}
    for key, value in own.items():
        theirs: Any = joined.get(key)
        is_new_to_both = key not in start and theirs is not value and type(theirs) is type(value)
        if is_new_to_both and isinstance(value, list):  # as in a defaultdict
            theirs.extend(value)
        elif is_new_to_both and isinstance(value, dict):
            theirs.update(_joined({}, theirs, value))
        elif key not in start or value is not start[key]:
            joined[key] = value
    return joined
