"""The report's figures. Their margins and titles have fixed places, as finding those doubles the time to draw."""

from collections.abc import Callable

import numpy as np
from matplotlib.dates import AutoDateLocator, ConciseDateFormatter
from matplotlib.figure import Figure
from torch import Tensor

from samestep.tasks.traffic.metrics import pooled
from samestep.tasks.traffic.series import slots_per_day, spell
from samestep.tasks.traffic.windows import Batch, Windows


def forecasts(forecast: Callable[[Batch], Tensor], windows: Windows, scored: int) -> Figure:
    """The first day of test windows, for four sensors from the calmest to the most variable."""
    series, protocol = windows.series, windows.protocol
    shown = np.arange(min(scored, int(np.clip(slots_per_day(series.interval), 48, 288))))
    starts = windows.starts[shown]
    values = series.values[starts[0] : starts[-1] + protocol.length]
    truth = np.ma.masked_array(values, ~protocol.valid(values), dtype=np.float64)
    ranked = np.argsort(truth.std(axis=0).filled(-1), kind="stable")[truth.mask.all(axis=0).sum() :]
    ranked = ranked if len(ranked) else np.arange(1)
    sensors = ranked[np.unique(np.linspace(0, len(ranked) - 1, 4).round().astype(int))]
    parts = np.array_split(shown, -(-len(shown) // 16))
    predicted = np.concatenate([forecast(windows.load_batch(part)).numpy()[:, :, sensors] for part in parts])
    clock = series.clock[starts[0] : starts[-1] + protocol.length].to_numpy()
    truth[1:][~series.joined[starts[0] : starts[0] + len(truth) - 1]] = np.ma.masked  # no line across a gap

    height = 0.8 + 1.7 * len(sensors)
    figure = Figure(figsize=(9, height))
    figure.subplots_adjust(left=0.08, right=0.97, bottom=0.5 / height, top=1 - 0.6 / height, hspace=0.26)
    axes = figure.subplots(len(sensors), sharex=True, squeeze=False)[:, 0]
    for place, (plot, sensor) in enumerate(zip(axes, sensors, strict=True)):
        plot.plot(clock, truth[:, sensor], color="0.25", linewidth=1, label="truth")
        for step in sorted({min(3, protocol.output_steps), protocol.output_steps}):
            line = np.full(len(clock), np.nan)
            line[starts - starts[0] + protocol.input_steps + step - 1] = predicted[:, step - 1, place]
            plot.plot(clock, line, linewidth=1.2, label=f"forecast {spell(step * series.interval)} before")
        plot.set_title(f"sensor {series.sensors[sensor][:60]}", y=1, fontsize=10, parse_math=False)
    axes[-1].xaxis.set_major_formatter(ConciseDateFormatter(AutoDateLocator()))
    figure.legend(*axes[0].get_legend_handles_labels(), loc="upper right", ncols=3, frameon=False)
    return figure


def horizons(sums: dict[str, Tensor], windows: Windows) -> Figure:
    steps = np.arange(1, windows.protocol.output_steps + 1)
    by_step = [pooled(sums, slice(step - 1, step)) for step in steps]
    minutes = steps * windows.series.interval.total_seconds() / 60
    figure = Figure(figsize=(9, 2.8))
    figure.subplots_adjust(left=0.08, right=0.98, bottom=0.17, top=0.89, wspace=0.3)
    titles = {"mae": "MAE", "rmse": "RMSE", "mape": "MAPE, %"}
    for plot, (name, title) in zip(figure.subplots(1, 3), titles.items(), strict=True):
        plot.plot(minutes, [metrics.get(name, np.nan) for metrics in by_step], marker="o", markersize=4)
        plot.set_title(title, y=1)
        plot.set(xlabel="minutes ahead", ylim=(0, 1.08 * plot.get_ylim()[1]))
        plot.locator_params(nbins=4)
        plot.grid(alpha=0.3)
    return figure
