"""What the training data tells a traffic model about its road network. It is kept in the checkpoint."""

from collections.abc import Sequence
from dataclasses import dataclass

import pandas as pd

from samestep.errors import UserError
from samestep.tasks.traffic.series import spell


@dataclass(frozen=True)
class Network:
    sensors: list[str]  # with channels, each sensor's in a row
    interval: float  # seconds
    slots_per_day: int
    input_steps: int
    output_steps: int
    weekdays: list[int]  # those that training sees
    mean: float
    std: float
    origin: str
    channels: int = 1
    unseen_slots: Sequence[int] = ()  # times of day that no training window has, such as a metro's night

    @property
    def size(self) -> int:
        """The number of sensors."""
        return len(self.sensors) // self.channels

    def check_interval(self, interval: pd.Timedelta) -> None:
        if interval != (trained := pd.Timedelta(seconds=self.interval)):
            raise UserError(
                f"The model was trained on a reading every {spell(trained)}, and the data has one every "
                f"{spell(interval)}. Resample it, or check dataset.interval."
            )
