"""predict.py checkpoint=... input=FILE: the steps that follow a file's last rows."""

import csv
import io
import logging
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from samestep.errors import RunError, UserError
from samestep.files import csv_text, write_text
from samestep.tasks.traffic.datasets import pick
from samestep.tasks.traffic.forecaster import Forecaster
from samestep.tasks.traffic.readers.layout import read_series
from samestep.tasks.traffic.readers.options import Options
from samestep.tasks.traffic.readers.table import listing
from samestep.tasks.traffic.series import Series
from samestep.tasks.traffic.windows import Protocol, Windows

log = logging.getLogger(__name__)


def write_forecast(
    model: Forecaster, settings: Mapping[str, Any], source: str | None, target: str | None
) -> None:
    """`settings` are those of the training data, so a file of the same kind needs none of its own."""
    if source is None:
        raise UserError("Name the file whose next readings to forecast: input=FILE.")
    path, output = Path(str(source)).expanduser(), Path(str(target or "forecast.csv")).expanduser()
    if output.exists() and path.exists() and output.samefile(path):
        raise UserError(f"The forecast would replace its input {path}. Choose another output=FILE.")
    options = pick(Options, settings)
    series = read_series(path, options)
    start, trained_start = series.origin().split(), model.network.origin.split()
    if not series.has_timestamps and start[0] == trained_start[0] and start != trained_start:
        raise UserError(
            f"{path} has no timestamps, and dataset.start={options.start} is where the training file began. "
            "Give the time of this file's first row, such as dataset.start=2012-03-08T06:00."
        )
    forecast = next_steps(model, series, str(path))
    text = io.StringIO()
    writer = csv.writer(text, lineterminator="\n")
    writer.writerow(["time", *map(csv_text, forecast.columns)])
    writer.writerows([time, *(f"{value:.7g}" for value in row)] for time, *row in forecast.itertuples())
    try:
        output.parent.mkdir(parents=True, exist_ok=True)
        write_text(output, text.getvalue())
    except OSError as error:
        raise UserError(f"Cannot write output={output}: {error.strerror}.") from None
    print(forecast.rename(columns=lambda name: repr(name)[1:-1]).round(2).to_string(max_cols=8))
    print(f"Wrote {len(forecast)} steps for {len(forecast.columns)} sensors to {output}")


def next_steps(model: Forecaster, series: Series, source: str) -> pd.DataFrame:
    network, steps = model.network, model.network.input_steps
    places = {name: column for column, name in enumerate(series.sensors)}
    if absent := [name for name in network.sensors if name not in places]:
        raise UserError(
            f"{source} lacks the model's sensors {listing(absent)}. It has {listing(series.sensors)}."
        )
    model.check_interval(series.interval)
    unbroken = len(series.values) - int(max(np.flatnonzero(~series.joined) + 1, default=0))
    if unbroken < steps:
        raise UserError(
            f"{source} ends with {unbroken} consecutive rows, from {series.clock[-unbroken]}, but the model "
            f"reads {steps}. Add rows; those of a gap may have empty cells."
        )
    inputs = series.values[-steps:, [places[name] for name in network.sensors]]
    if silent := [
        name for name, empty in zip(network.sensors, np.isnan(inputs).all(0), strict=True) if empty
    ]:
        log.warning(f"The last {steps} rows have no reading of {listing(silent)}; expect a poor forecast.")
    times = pd.date_range(series.end, periods=network.output_steps + 1, freq=series.interval)[1:]
    window = replace(
        series,
        values=np.concatenate([inputs, np.full((len(times), inputs.shape[1]), np.nan, np.float32)]),
        clock=pd.DatetimeIndex(series.clock[-steps:].append(times.tz_localize(None))),
    )
    protocol = Protocol(input_steps=steps, output_steps=len(times))
    first = np.array([0])
    forecast = model.forecast(Windows(window, first, protocol).load_batch(first))[0]
    if not forecast.isfinite().all():
        raise RunError(f"The model forecast NaN or infinity. Check the scale of the readings in {source}.")
    return pd.DataFrame(forecast.numpy(), times, network.sensors)
