"""Finds code that loads a sample differently each time."""

import sys
from types import FrameType
from typing import Any

from samestep.data.fetch import fetch
from samestep.data.source import leaves
from samestep.system.digests import digest, is_library


def unrepeatable_loading(trainer: Any) -> str:
    """The innermost function that returns something else when a batch is loaded a second time, or nothing."""
    for _, loader in leaves([trainer.loaders.train, trainer.loaders.val or []]):
        if loader.combination.is_streamed:
            continue
        step = next(loader.steps(0))
        for source in [each for each in loader.combination.sources if each.name in step.rows]:
            indices = step.keys.get(source.name, step.indices[source.name])
            # The first load may fill a cache. A transform that acts by chance needs a few tries to show.
            _, first, *others = (_returns(source, indices, step.rows[source.name]) for _ in range(6))
            for other in others:
                for (name, one), (_, two) in zip(first, other, strict=False):
                    if one != two:
                        return name
    return ""


def _returns(*arguments: Any) -> list[tuple[str, int]]:
    """Each transform, data set method and function of the user's that returns during a load, with a checksum."""
    found = []

    def note(frame: FrameType, event: str, value: object) -> None:
        code, module = frame.f_code, frame.f_globals.get("__name__", "")
        if event != "return" or value is None or (module.startswith("samestep.") and ".tasks." not in module):
            return
        is_users = not is_library(module) and "<" not in code.co_filename
        if is_users or code.co_name in ("__call__", "forward", "__getitem__"):
            owner = frame.f_locals.get("self")
            name = code.co_qualname if owner is None else f"{type(owner).__name__}.{code.co_name}"
            found.append(
                (
                    name,
                    digest(value, other=lambda each: each.tobytes() if hasattr(each, "getpixel") else None),
                )
            )

    sys.setprofile(note)
    try:
        fetch(*arguments, replace=False)  # type: ignore[misc]
    finally:
        sys.setprofile(None)
    return found
