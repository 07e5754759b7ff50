"""Several readings for each sensor, such as the passengers in and out of a station."""

import logging
import re
from dataclasses import replace
from pathlib import Path

import numpy as np

from samestep.errors import UserError
from samestep.tasks.traffic.readers.table import listing
from samestep.tasks.traffic.series import Series

log = logging.getLogger(__name__)

SEPARATOR = r"(?: *[_./-] *| +)"  # between a sensor and its channel


def grouped(series: Series, channels: list[str], path: Path) -> Series:
    """From columns such as `north_in`: each sensor's channels in a row. Columns of other channels are left out."""
    pattern = re.compile(rf"(?:(.*?){SEPARATOR})?({'|'.join(map(re.escape, channels))})")
    places: dict[str, dict[str, int]] = {}
    for column, name in enumerate(series.sensors):
        if not (match := pattern.fullmatch(name)):
            continue
        own = places.setdefault(match[1] or "", {})
        if match[2] in own:
            raise UserError(f"{path} has the channel {match[2]!r} of {match[1]!r} twice. Rename one.")
        own[match[2]] = column
    if not places:
        raise UserError(
            f"No column of {path} ends in one of dataset.channels={channels}, as north_{channels[0]} would. "
            f"It has {listing(series.sensors)}."
        )
    for sensor, own in places.items():
        if absent := [channel for channel in channels if channel not in own]:
            raise UserError(f"{path} lacks the channel {absent[0]!r} of {sensor!r}. Add it, even if empty.")
    strangers = [
        name
        for name in series.sensors
        if not pattern.fullmatch(name) and re.sub(rf"{SEPARATOR}[^_ ./-]*$", "", name) not in places
    ]
    if strangers:
        log.warning(
            f"{path}: left out {listing(strangers)}, as they end in none of dataset.channels={channels}."
        )
    chosen = series.select([own[channel] for own in places.values() for channel in channels])
    names = [f"{sensor}_{channel}" if sensor else channel for sensor in places for channel in channels]
    return replace(chosen, sensors=names, channels=tuple(channels))


def side_by_side(by_channel: dict[str, Series], path: Path) -> Series:
    """The measures of a long file, each of which was read alone, as the columns of a wide one."""
    first, *others = by_channel.values()
    if not all(each.clock.equals(first.clock) for each in others):
        raise UserError(f"In {path}, the channels {listing(list(by_channel))} cover different times.")
    names = [
        name if name == channel else f"{name}_{channel}"
        for channel, each in by_channel.items()
        for name in each.sensors
    ]
    return replace(first, values=np.hstack([each.values for each in by_channel.values()]), sensors=names)
