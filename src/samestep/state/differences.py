"""Compares the checksums of two trainings, for a resume, a verification and a replay. It needs no torch."""

import re
from collections.abc import Iterator, Mapping

OWN_STATE = "Keep it in an attribute, as plain data or as an object with state_dict and load_state_dict."

# Clocks and a rank's evaluated rows differ anyway, and so may the folder of a ModelCheckpoint.
_INNOCENT = re.compile(r"time$|^model._evaluated|^ModelCheckpoint.*(path|_fs|best_k_models|_saved)")


def differing(expected: Mapping[str, object], actual: Mapping[str, object]) -> Iterator[str]:
    """The names whose values differ. As text, by which one NaN equals another."""
    return (name for name in {**expected, **actual} if repr(expected.get(name)) != repr(actual.get(name)))


def suspects(expected: dict[str, int], actual: dict[str, int]) -> list[str]:
    """The paths at which two results of `all_state` differ."""
    return [path for path in differing(expected, actual) if path in expected and not _INNOCENT.search(path)]
