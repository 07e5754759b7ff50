"""The `_target_`s of the traffic data sets. `settings` are the fields of `Protocol` and of `Options`."""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import fields, replace
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
import pandas as pd

from samestep.data.splits import Data
from samestep.errors import UserError
from samestep.system import earlier_defaults
from samestep.tasks.traffic.readers.layout import read_series
from samestep.tasks.traffic.readers.options import Options
from samestep.tasks.traffic.roads import simulate
from samestep.tasks.traffic.series import Series, spell
from samestep.tasks.traffic.windows import Protocol, cut

log = logging.getLogger(__name__)
T = TypeVar("T", Options, Protocol)


def roads(sensors: int = 24, days: int = 14, seed: int = 0, **settings: Any) -> Data:
    for key, value, least in (("sensors", sensors, 1), ("days", days, 1), ("seed", seed, 0)):
        if type(value) is not int or value < least:
            raise UserError(f"dataset.{key}={value} must be a whole number, {least} or more.")
    return cut(simulate(sensors, days, seed), _settings(settings, Protocol)[0], f"dataset.days={days}")


def traffic_file(path: str | None = None, **settings: Any) -> Data:
    if path is None:
        raise UserError("dataset=traffic_file needs dataset.path=FILE: a CSV, Parquet, .npz or .h5 file.")
    # A benchmark defines its mask and its overlap. In anybody's own file, they would flatter the scores.
    unset = [key for key in ("mask_zeros", "overlap") if settings.get(key) is None]
    protocol, options = _settings(settings | dict.fromkeys(unset, earlier_defaults.apply()))
    series = _read(Path(str(path)).expanduser(), options)
    data = cut(series, protocol, str(path))
    _warn_of_unused_rows(series, protocol, str(path))
    return data


def benchmark(
    root: str,
    names: Sequence[str],
    shape: Sequence[int],
    source: str,
    path: str | None = None,
    **settings: Any,
) -> Data:
    """A published file, found at `path`, or by one of its `names` in `root` or in a folder below that."""
    protocol, options = _settings(settings)
    file = Path(str(path)).expanduser() if path else _find(Path(str(root)).expanduser(), names, source)
    series = _read(file, options, published_rows=shape[0])
    if list(series.values.shape) != list(shape):
        log.warning(
            f"{file} gives {list(series.values.shape)} readings, but the published {names[0]} has "
            f"{list(shape)}. Results cannot be compared with published ones."
        )
    return cut(series, protocol, str(file))


def _read(path: Path, options: Options, published_rows: int | None = None) -> Series:
    if not path.is_file():
        raise UserError(f"dataset.path: there is no file {path.absolute()}.")
    series = read_series(path, options)
    start = options.parsed_start()
    if start is not None and _first_stamp(start, options) != series.clock[0]:
        raise UserError(
            f"dataset.start={options.start} does not fit {path}, whose times begin at {series.clock[0]}. "
            "Set dataset.start=null."
        )
    if len(series.values) == published_rows:
        # The one jump in these files is the hour that PEMS-BAY's clock skips in March, when no time passed.
        return replace(series, joined=np.ones_like(series.joined))
    if gaps := np.sum(~series.joined):
        first = series.clock[int(np.argmin(series.joined))]
        log.info(f"No window reaches across the gaps in {path}: {gaps} in all, the first after {first}.")
    return series


def _first_stamp(start: pd.Timestamp, options: Options) -> pd.Timestamp:
    clock, interval = start.tz_localize(None), options.parsed_resample()
    return clock if interval is None else clock.floor(interval)


def _warn_of_unused_rows(series: Series, protocol: Protocol, source: str) -> None:
    stretches = np.diff([-1, *np.flatnonzero(~series.joined), len(series.joined)])
    if 2 * (unused := stretches[stretches < protocol.length].sum()) > len(series.values):
        log.warning(
            f"{unused:,} of the {len(series.values):,} rows of {source} are in no window, as the gaps "
            f"between them leave fewer than {protocol.length} steps of {spell(series.interval)}. If its "
            "times are irregular, set dataset.resample to a longer interval."
        )


def _find(root: Path, names: Sequence[str], source: str) -> Path:
    wanted = {name.lower() for name in names}
    for pattern in ("*", "*/*"):
        found = sorted(path for path in root.glob(pattern) if path.name.lower() in wanted)
        if len(found) > 1:
            raise UserError(f"Both {found[0]} and {found[1]} fit. Choose one with dataset.path=FILE.")
        if found:
            return found[0]
    raise UserError(
        f"There is no {names[0]} in {root.absolute()} or in a folder directly below it. It is published "
        f"with {source}. Put it there, or set dataset.root=FOLDER or dataset.path=FILE."
    )


def pick(kind: type[T], settings: Mapping[str, Any]) -> T:
    return kind(**{field.name: settings[field.name] for field in fields(kind) if field.name in settings})


def _settings(settings: Mapping[str, Any], *kinds: type) -> tuple[Protocol, Options]:
    known = [field.name for kind in kinds or (Protocol, Options) for field in fields(kind)]
    if unknown := sorted(set(settings) - set(known)):
        raise UserError(f"dataset.{unknown[0]} is not a setting of this data set. Known: {', '.join(known)}.")
    return pick(Protocol, settings), pick(Options, settings)
