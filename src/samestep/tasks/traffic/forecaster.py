"""What all traffic models share. A new one writes `forward`: from a batch to a forecast in physical units."""

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

import pandas as pd
import torch
from torch import Tensor

from samestep.data.splits import Data
from samestep.errors import UserError
from samestep.system.devices.rows import mean
from samestep.task import Outputs, Task
from samestep.tasks.traffic import metrics, predict
from samestep.tasks.traffic.datasets import pick
from samestep.tasks.traffic.network import Network
from samestep.tasks.traffic.readers.options import Options
from samestep.tasks.traffic.windows import Batch, Windows

if TYPE_CHECKING:
    from matplotlib.figure import Figure


class Forecaster(Task):
    # For federation; see samestep/federated/interfaces.py.
    loss_metric = "mae"
    member_name = "sensor"
    agreed_dataset_keys = ("split", "mask_zeros", "input_steps", "output_steps", "channels")

    weekday_rows: Tensor

    def __init__(self, network: Mapping[str, Any]) -> None:
        super().__init__()
        self.network = Network(**network)
        self.register_buffer("weekday_rows", torch.tensor(weekday_rows(self.network.weekdays)), False)

    def setup(self, stage: str) -> None:
        if self.trainer.strategy.root_device.type == "mps":
            raise UserError("Traffic's metrics need float64, which MPS lacks. Use trainer=cpu.")

    def forward(self, batch: Batch) -> Tensor:
        """[windows, output steps, columns], from the batch's `inputs`, `slots` and `weekdays`.

        A column is a sensor, or one channel of it.
        """
        raise NotImplementedError

    def scaled(self, inputs: Tensor) -> Tensor:
        """Standardised, with the mean for a missing reading."""
        return ((inputs - self.network.mean) / self.network.std).nan_to_num().to(self.dtype)

    def unscaled(self, outputs: Tensor) -> Tensor:
        return outputs.to(self.dtype) * self.network.std + self.network.mean  # not in autocast's 16 bits

    def by_sensor(self, readings: Tensor) -> Tensor:
        """From [windows, steps, columns] to [windows, sensors, steps, channels]."""
        return readings.unflatten(2, (-1, self.network.channels)).transpose(1, 2)

    def in_columns(self, outputs: Tensor) -> Tensor:
        """From [windows, sensors, steps x channels] to [windows, steps, columns]."""
        return outputs.unflatten(2, (-1, self.network.channels)).transpose(1, 2).flatten(2)

    def loss(self, batch: Batch) -> Tensor:
        """Masked MAE in physical units."""
        forecast = self(batch)
        error = (forecast - batch["targets"].to(forecast.dtype).nan_to_num()).abs()
        return mean(error * batch["valid"], batch["valid"])

    def evaluate(self, batch: Batch) -> Outputs:
        if batch["targets"].element_size() < 4:
            raise UserError("trainer.precision rounds the labels to 16 bits. Use bf16-mixed, 32 or 64.")
        return metrics.error_sums(self(batch), batch["targets"], batch["valid"])

    def score(self, outputs: Outputs, dataset: Any) -> dict[str, float]:
        return self.score_sums(outputs)

    @staticmethod
    def score_sums(sums: Outputs) -> dict[str, float]:
        """Rows may be added up first, so a federated server can score without a model or any data."""
        return metrics.scores(sums)

    def check(self, data: Data) -> None:
        if "network" not in data.facts:
            raise UserError(f"{type(self).__name__} forecasts traffic. Choose a traffic data set.")
        trained, given = self.network, Network(**data.facts["network"])
        if given.sensors != trained.sensors:
            pairs = zip([*given.sensors, None], [*trained.sensors, None], strict=False)
            new, old = next(pair for pair in pairs if pair[0] != pair[1])
            channels = " Keep the run's dataset.channels." if trained.channels > 1 else ""
            raise UserError(
                f"The model was trained on {trained.size} sensors, and the data has {given.size}, with {new!r} in "
                f"place of {old!r}. List the sensors in dataset.only, in the order of training.{channels}"
            )
        trained.check_interval(pd.Timedelta(seconds=given.interval))
        data.train.series.refuse_start_of(trained.origin)
        for key in ("input_steps", "output_steps"):
            if getattr(given, key) != getattr(trained, key):
                raise UserError(f"The model needs dataset.{key}={getattr(trained, key)}.")

    def pictures(self, outputs: Outputs, dataset: Windows) -> dict[str, "Figure"]:
        from samestep.tasks.traffic import pictures  # matplotlib is slow to import

        return {
            "Forecasts against truth": pictures.forecasts(self.forecast, dataset, len(outputs["count"])),
            "Error by horizon": pictures.horizons(outputs, dataset),
        }

    def answer(
        self,
        data: Callable[[], Data],
        dataset: Mapping[str, Any],
        input: str | None = None,
        output: str = "forecast.csv",
    ) -> None:
        """Write the steps that follow the file `input`, or else the checkpoint's own data set."""
        source, target = input or dataset.get("path"), Path(str(output)).expanduser()
        if source and target.resolve() == Path(str(source)).expanduser().resolve():
            raise UserError(f"The forecast would replace its input {source}. Choose another output=FILE.")
        if target.suffix.lower() != ".csv" or target.is_dir():
            raise UserError(f"output={target} must name a .csv file.")
        if input is None:
            self.check(own := data())
            series = own.train.series
        else:
            series = predict.read_recent(Path(str(input)).expanduser(), pick(Options, dataset), self.network)
        named, holidays = source or "The data set", dataset.get("holidays")
        forecast = predict.next_steps(self.forecast, self.network, series, named, holidays)
        predict.write_forecast(forecast, target, self.network.channels)

    @torch.no_grad()
    def forecast(self, batch: Batch) -> Tensor:
        """`forward` for a batch on the CPU, outside a Trainer."""
        return self({name: values.to(self.device) for name, values in batch.items()}).cpu()


def require_sizes(**sizes: object) -> None:
    for name, size in sizes.items():
        if type(size) is not int or size < 1:
            raise UserError(f"model.{name}={size} must be a whole number from 1.")


def weekday_rows(seen: list[int]) -> list[int]:
    """For each weekday, the row of a weekday table that it uses.

    A row that training never reaches stays random. So unless training sees the whole week, days share rows.
    """
    return list(range(7)) if len(seen) == 7 else day_kinds(seen)


def day_kinds(seen: list[int]) -> list[int]:
    """Monday's row for workdays, and Saturday's for the weekend. If training sees only one kind, all have that."""
    workday, weekend = (0 if min(seen) < 5 else 5), (5 if max(seen) >= 5 else 0)
    return [workday] * 5 + [weekend] * 2
