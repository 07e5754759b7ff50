"""predict.py checkpoint=... input=FILE: the steps that follow a file's last rows."""

import csv
import io
import logging
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
from torch import Tensor

from samestep.errors import RunError, UserError
from samestep.system.files import csv_text, write_text
from samestep.tasks.traffic.network import Network
from samestep.tasks.traffic.readers.layout import read_series
from samestep.tasks.traffic.readers.options import Options
from samestep.tasks.traffic.readers.table import listing
from samestep.tasks.traffic.series import Series, calendar
from samestep.tasks.traffic.windows import Batch, Protocol, Windows

log = logging.getLogger(__name__)


def read_recent(path: Path, options: Options, network: Network) -> Series:
    """`options` are those of the training data, so a file of the same kind needs none of its own."""
    series = read_series(path, options, is_dataset=False)
    places = {name: column for column, name in enumerate(series.sensors)}
    if absent := [name for name in network.sensors if name not in places]:
        raise UserError(
            f"{path} lacks the model's sensors {listing(absent)}. It has {listing(series.sensors)}."
        )
    series = series.select([places[name] for name in network.sensors])
    series.refuse_start_of(network.origin)
    return series


def next_steps(
    model: Callable[[Batch], Tensor],
    network: Network,
    series: Series,
    source: str,
    holidays: Sequence[str] | None = None,
) -> pd.DataFrame:
    network.check_interval(series.interval)
    steps, inputs = network.input_steps, series.values[-network.input_steps :]
    unbroken = len(series.values) - int(max(np.flatnonzero(~series.joined) + 1, default=0))
    if unbroken < steps:
        raise UserError(
            f"{source} ends with {unbroken} consecutive rows, from {series.clock[-unbroken]}, but the model "
            f"reads {steps}. Add rows; those of a gap may have empty cells."
        )
    if silent := [series.sensors[column] for column in np.flatnonzero(np.isnan(inputs).all(axis=0))]:
        log.warning(f"The last {steps} rows have no reading of {listing(silent)}; expect a poor forecast.")
    times = pd.date_range(series.end, periods=network.output_steps + 1, freq=series.interval)[1:]
    slots, _ = calendar(times.tz_localize(None), series.interval)
    if (unseen := times[np.isin(slots, network.unseen_slots)]).size:
        log.warning(
            f"Training had no row at {unseen[0]:%H:%M} of any day; expect a poor forecast for such times."
        )
    window = replace(
        series,
        values=np.concatenate([inputs, np.full((len(times), inputs.shape[1]), np.nan, np.float32)]),
        clock=pd.DatetimeIndex(series.clock[-steps:].append(times.tz_localize(None))),
    )
    first, protocol = np.array([0]), Protocol(input_steps=steps, output_steps=len(times), holidays=holidays)
    forecast = model(Windows(window, first, protocol).load_batch(first))[0]
    if not forecast.isfinite().all():
        raise RunError(f"The model forecast NaN or infinity. Check the scale of the readings in {source}.")
    return pd.DataFrame(forecast.numpy(), times, series.sensors)


def write_forecast(forecast: pd.DataFrame, path: Path, channels: int) -> None:
    text = io.StringIO()
    writer = csv.writer(text, lineterminator="\n")
    writer.writerow(["time", *map(csv_text, forecast.columns)])
    writer.writerows([time, *(f"{value:.7g}" for value in row)] for time, *row in forecast.itertuples())
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        write_text(path, text.getvalue())
    except OSError as error:
        raise UserError(f"Cannot write output={path}: {error.strerror}.") from None
    shown = forecast.rename(columns=lambda name: repr(name)[1:-1])  # with control characters spelled out
    print(shown.to_string(max_cols=8, float_format="{:.2f}".format))
    print(f"Wrote {len(forecast)} steps for {len(forecast.columns) // channels} sensors to {path}")
