"""Reading a CSV of PEMS08's size, 17,856 x 170, and a whole STID epoch on it: 168 batches of 64 windows.

The BasicTS row needs BasicTS. It pins old libraries, so give it a folder of its own on PYTHONPATH:
pip install --no-deps --target DIR basicts easy-torch easydict setproctitle einops scipy
"""

import contextlib
import io
import logging
import tempfile
import time
from collections.abc import Callable, Iterator
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import jobs
import numpy as np
import pandas as pd
import torch
from measure import Row, race
from torch import Tensor, nn
from torch.utils.data import DataLoader, Dataset

from samestep.config.build.data import read_dataset
from samestep.data.splits import Data
from samestep.tasks.traffic.readers.layout import read_series
from samestep.tasks.traffic.readers.options import Options
from samestep.tasks.traffic.roads import simulate
from samestep.tasks.traffic.series import Series
from samestep.tasks.traffic.stid import STID

DAYS, SENSORS, BATCH, STEPS = 62, 170, 64, 168
SETTINGS = ("experiment=stid_pems08", "dataset.root=.", "trainer.max_epochs=1")


def rows() -> Iterator[Row]:
    series = simulate(SENSORS, DAYS, seed=0)
    with tempfile.TemporaryDirectory() as name, contextlib.chdir(name):
        yield from reading(series)
        np.savez("PEMS08.npz", data=series.values[:, :, None])
        data = read_dataset(jobs.job(*SETTINGS).cfg["dataset"])
        _check_same_work(data)
        baselines = {"a plain loop with 1 x 1 convolutions": partial(plain_epoch, data)}
        if find_spec("basicts"):
            baselines["BasicTS"] = partial(basicts_epoch, data)
        steps: dict[Callable[[], int], int] = {}
        epochs = (our_epoch, *baselines.values())
        runners = [lambda epoch=epoch: steps.update({epoch: epoch()}) for epoch in epochs]
        ours, *others = race(*runners, rounds=3)
        # BasicTS leaves out a run's last step.
        assert [steps[epoch] for epoch in epochs] == [STEPS, STEPS, STEPS - 1][: len(epochs)], steps
    for baseline, seconds in zip(baselines, others, strict=True):
        yield Row(f"STID epoch on {288 * DAYS:,} x {SENSORS}, against {baseline}", ours, seconds, 1 / 1.3)


def reading(series: Series) -> Iterator[Row]:
    """pandas is told the layout. Ours finds it, and checks every row and time."""
    wide = pd.DataFrame(series.values, series.clock.rename("time"), series.sensors)
    wide.to_csv("wide.csv")
    wide.iloc[:, :54].reset_index().melt("time", var_name="sensor").to_csv("long.csv", index=False)
    read_csv = partial(pd.read_csv, index_col="time", parse_dates=True)
    baselines = {
        "wide": lambda: read_csv("wide.csv"),
        "long": lambda: read_csv("long.csv").pivot(columns="sensor", values="value"),
    }
    for layout, usual in baselines.items():
        ours = partial(read_series, Path(f"{layout}.csv"), Options())
        np.testing.assert_array_equal((read := ours()).values, usual()[read.sensors])
        times = race(ours, usual, clock=time.process_time)
        yield Row(f"a {layout} CSV of {read.values.size:,} readings, against pandas", *times, None, "CPU s")


def our_epoch() -> int:
    return jobs.run(*SETTINGS)["step"]


class Samples(Dataset[tuple[Tensor, Tensor]]):
    """Slices of a prepared [time, sensor, (scaled value, time of day, weekday)] array."""

    def __init__(self, data: Data) -> None:
        train, scaler = data.train, data.notes["scaler"]
        self.size, self.labels = len(train), torch.tensor(train.series.values)
        scaled = (train.series.values - scaler["mean"]) / scaler["std"]
        channels = np.broadcast_arrays(scaled, train.slots[:, None] / 288, train.weekdays[:, None] / 7)
        self.features = torch.tensor(np.stack(channels, axis=-1), dtype=torch.float32)

    def __len__(self) -> int:
        return self.size

    def __getitem__(self, index: int) -> tuple[Tensor, Tensor]:
        return self.features[index : index + 12], self.labels[index + 12 : index + 24]


class ConvolutionalSTID(nn.Module):
    """STID as it is usually written, on [batch, channels, sensors, 1]. Its weights are those of `source`."""

    def __init__(self, source: STID) -> None:
        super().__init__()
        self.network = source.network
        self.embed, self.head = _convolution(source.embed), _convolution(source.head)
        self.blocks = nn.ModuleList(
            nn.Sequential(_convolution(first), nn.ReLU(), nn.Dropout(0.15), _convolution(second))
            for first, _, _, second in source.blocks
        )
        tables = source.sensor_table, source.slot_table, source.weekday_table
        self.sensors, self.slots, self.weekdays = (nn.Parameter(table.detach().clone()) for table in tables)

    def forward(self, features: Tensor) -> Tensor:
        batch, _, sensors, _ = features.shape
        slots = self.slots[(features[:, -1, :, 1] * 288).round().long()]
        weekdays = self.weekdays[(features[:, -1, :, 2] * 7).round().long()]
        identities = [table.mT[..., None] for table in (self.sensors.expand(batch, -1, -1), slots, weekdays)]
        inputs = features.permute(0, 3, 1, 2).reshape(batch, -1, sensors, 1)
        hidden = torch.cat([self.embed(inputs), *identities], dim=1)
        for block in self.blocks:
            hidden = hidden + block(hidden)
        return self.head(hidden)[..., 0] * self.network.std + self.network.mean

    def loss(self, features: Tensor, labels: Tensor) -> Tensor:
        valid = labels != 0
        return ((self(features) - labels).abs() * valid).sum() / valid.sum()


def _convolution(linear: nn.Linear) -> nn.Conv2d:
    layer = nn.Conv2d(linear.in_features, linear.out_features, 1)
    layer.load_state_dict({"weight": linear.weight[:, :, None, None], "bias": linear.bias})
    return layer


def plain_epoch(data: Data) -> int:
    model = ConvolutionalSTID(STID(**data.facts))
    optimizer = torch.optim.Adam(model.parameters(), lr=2e-3, weight_decay=1e-4)
    loader = DataLoader(Samples(data), BATCH, shuffle=True)
    for features, labels in loader:
        optimizer.zero_grad()
        model.loss(features, labels).backward()
        nn.utils.clip_grad_norm_(model.parameters(), 5)
        optimizer.step()
    return len(loader)


def _check_same_work(data: Data) -> None:
    ours = STID(**data.facts).eval()
    theirs = ConvolutionalSTID(ours).eval()
    losses = (
        ours.loss(data.train.load_batch(np.arange(8))),
        theirs.loss(*next(iter(DataLoader(Samples(data), 8)))),
    )
    torch.testing.assert_close(*losses)
    sum(losses).backward()
    torch.testing.assert_close(ours.sensor_table.grad, theirs.sensors.grad)


def basicts_epoch(data: Data) -> int:
    """BasicTS 1.1's own runner and STID, set to the published size. Its input layer has 12 of the 36 inputs."""
    from basicts import BasicTSLauncher
    from basicts.configs import BasicTSForecastingConfig
    from basicts.models import STID as theirs
    from basicts.runners.callback import BasicTSCallback, GradientClipping

    class Published(BasicTSCallback):
        steps = 0

        def on_train_start(self, runner: Any, **_: Any) -> None:
            ours = sum(parameter.numel() for parameter in STID(**data.facts).parameters())
            assert sum(parameter.numel() for parameter in runner.model.parameters()) == ours - 24 * 32
            for block in runner.model.encoder:
                block.dropout.p = 0.15

        def on_step_end(self, runner: Any, **_: Any) -> None:
            Published.steps += 1

    (folder := Path("datasets/roads")).mkdir(parents=True, exist_ok=True)
    train, length = data.train, len(data.train) + 23
    times = np.stack([train.slots / 288, train.weekdays / 7], axis=-1).astype(np.float32)
    for split, size in (("train", length), ("val", 24), ("test", 24)):  # one window: as good as no validation
        np.save(folder / f"{split}_data.npy", train.series.values[:size])
        np.save(folder / f"{split}_timestamps.npy", times[:size])
    tables = {"if_time_in_day": True, "if_day_in_week": True, "num_time_in_day": 288}
    config = BasicTSForecastingConfig(
        model=theirs.STID,
        model_config=theirs.STIDConfig(
            input_len=12, output_len=12, num_features=SENSORS, num_layers=3, **tables
        ),
        dataset_name="roads",
        input_len=12,
        output_len=12,
        use_timestamps=True,
        null_val=0.0,
        rescale=True,
        metrics=["MAE"],
        batch_size=BATCH,
        num_epochs=1,
        eval_after_train=False,
        ckpt_save_dir=tempfile.mkdtemp(dir="."),  # or it would resume
        optimizer_params={"lr": 2e-3, "weight_decay": 1e-4},
        callbacks=[GradientClipping(5), Published()],
    )
    logging.disable(logging.INFO)
    try:
        with contextlib.redirect_stderr(io.StringIO()):
            BasicTSLauncher.launch_training(config)
    finally:
        logging.disable(logging.NOTSET)
    return Published.steps
