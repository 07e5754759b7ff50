"""A small simulated road network, for trying things out without a download."""

from dataclasses import replace

import numpy as np
import pandas as pd

from samestep.tasks.traffic.series import Series, calendar

SENSORS_PER_ROAD = 6


def simulate(sensors: int, days: int, seed: int) -> Series:
    """Speeds in mph: rush hours on workdays, jams that creep upstream, noise, and outages that read 0."""
    rng = np.random.default_rng(seed)
    interval, start = pd.Timedelta(minutes=5), pd.Timestamp("2024-01-01")
    slots, weekdays = calendar(pd.date_range(start, periods=days * 288, freq=interval), interval)
    hour, workday = slots[:, None] / 12, weekdays[:, None] < 5
    road, place = np.divmod(np.arange(sensors), SENSORS_PER_ROAD)

    def peak(at: float, width: float) -> np.ndarray:
        depth, shift = rng.uniform(0.1, 0.55, road[-1] + 1), rng.normal(0, 0.5, road[-1] + 1)
        return depth[road] * np.exp(-(((hour - at - shift[road] - place / 12) / width) ** 2))

    demand = np.where(workday, peak(8, 1.1) + peak(17.5, 1.5), peak(14, 3) / 2)
    demand *= rng.uniform(0.8, 1.2, (days, 1)).repeat(288, axis=0)
    incidents = (rng.random(demand.shape) < 0.001 + 0.01 * demand) * rng.uniform(0.2, 0.6, demand.shape)
    jams = np.zeros_like(demand)
    ahead, creep = np.arange(sensors) - 1, np.where(place > 0, 0.2, 0)
    for step in range(1, len(jams)):
        jams[step] = 0.78 * jams[step - 1] + creep * jams[step - 1][ahead] + incidents[step]
    speed = rng.uniform(55, 70, sensors) * (1 - np.minimum(demand + jams, 0.85))
    speed = np.maximum(speed + rng.normal(0, 1.2, speed.shape), 1).round(1)
    speed[(rng.random((days * 48, sensors)) < 0.003).repeat(6, axis=0)] = 0
    names = [f"road{number + 1}-{position + 1}" for number, position in zip(road, place, strict=True)]
    return replace(Series.regular(speed.astype(np.float32), names, start, interval), has_timestamps=True)
