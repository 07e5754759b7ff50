"""Several channels for each sensor, holidays, and HZMetro's protocol."""

import numpy as np
import pandas as pd
import pytest
import torch
from harness import assert_identical, job, predict

from samestep.config.build.data import read_data
from samestep.errors import UserError
from samestep.federated.study import agreed_settings, settings_of
from samestep.tasks.traffic.baselines import SeasonalAverage
from samestep.tasks.traffic.datasets import traffic_file
from samestep.tasks.traffic.stid import STID

TIMES = pd.date_range("2024-12-23", periods=14 * 24, freq="h", name="time")  # from a Monday
VALUES = np.random.default_rng(0).integers(1, 99, (len(TIMES), 3, 2)).astype(float)
NAMES = [f"{sensor}_{channel}" for sensor in ("a", "b", "c_in") for channel in ("in", "out")]
WIDE = pd.DataFrame(VALUES.reshape(len(TIMES), -1), TIMES, NAMES)
SHORT = {"input_steps": 4, "output_steps": 4}


@pytest.fixture
def file(tmp_path):
    WIDE.to_csv(tmp_path / "wide.csv")
    return tmp_path / "wide.csv"


def test_every_layout_gives_the_same_series(file, tmp_path):
    by_channel = WIDE[NAMES[1::2] + NAMES[::2]].assign(a_speed=1).rename(columns={"b_in": "b in"})
    by_channel.to_parquet(tmp_path / "by_channel.parquet")
    long = {"time": TIMES.repeat(3), "sensor": ["a", "b", "c_in"] * len(TIMES)}
    long = pd.DataFrame(long | {"out": VALUES[..., 1].ravel(), "in": VALUES[..., 0].ravel()})
    long.to_csv(tmp_path / "long.csv", index=False)
    for path in (file, tmp_path / "by_channel.parquet", tmp_path / "long.csv"):
        train = traffic_file(path, channels=["in", "out"]).train
        assert train.series.sensors == NAMES and train.members == ["a", "b", "c_in"]
        np.testing.assert_array_equal(train.series.values, WIDE)
    np.savez(tmp_path / "array.npz", data=VALUES, time=TIMES.to_numpy())
    series = traffic_file(tmp_path / "array.npz", channels=[1, 0]).train.series
    np.testing.assert_array_equal(series.values, VALUES[..., ::-1].reshape(len(TIMES), -1))


def test_a_sensor_whose_channels_are_spelt_otherwise_is_named(tmp_path, caplog):
    spelt = {"a_in": "a - in", "a_out": "a - out", "b_in": "b_In", "b_out": "b_Out"}
    WIDE.rename(columns=spelt).assign(a_speed=1).to_csv(file := tmp_path / "wide.csv")
    assert traffic_file(file, channels=["in", "out"]).train.members == ["a", "c_in"]
    assert "b_In" in caplog.text and "a_speed" not in caplog.text


def test_a_sensors_name_may_end_in_a_separator(tmp_path):
    names = {
        f"{old}_{channel}": f"{new}_{channel}"
        for old, new in (("b", "a-"), ("c_in", "St."))
        for channel in ("in", "out")
    }
    WIDE.rename(columns=names).to_csv(file := tmp_path / "wide.csv")
    assert traffic_file(file, channels=["in", "out"]).train.members == ["a", "a-", "St."]


def test_a_column_of_remarks_is_left_out(tmp_path, caplog):
    WIDE.assign(weather="rain").to_csv(file := tmp_path / "wide.csv")
    np.testing.assert_array_equal(traffic_file(file, channels=["in", "out"]).train.series.values, WIDE)
    assert "left out 'weather'" in caplog.text


@pytest.mark.slow
def test_sites_must_agree_on_the_order_of_their_channels():
    def terms(channels, path):
        site = job(
            "dataset=traffic_file",
            "federation=fedavg",
            f"dataset.channels={channels}",
            f"dataset.path={path}",
        )
        return agreed_settings(site, settings_of(site))

    assert terms("[out,in]", "north.csv") != terms("[in,out]", "north.csv") == terms("[in,out]", "south.csv")


def test_a_forecast_into_the_night_warns(tmp_path, caplog, train):
    WIDE.between_time("06:00", "20:00").to_csv(file := tmp_path / "days.csv")
    data = ("dataset=traffic_file", f"dataset.path={file}", "dataset.input_steps=4", "dataset.output_steps=4")
    for last, warns in ((16, False), (20, True)):
        WIDE[last - 3 : last + 1].to_csv(recent := tmp_path / "recent.csv")
        predict(*data, "model=seasonal", f"input={recent}", f"output={tmp_path}/next.csv")
        assert ("no row at 21:00" in caplog.text) == warns
    with pytest.raises(UserError, match="Add dataset=NAME"):
        predict("model=seasonal", f"input={file}")


def test_a_sensor_is_chosen_with_all_its_channels(file):
    chosen = traffic_file(file, channels=["in", "out"], only=["b"]).train.series
    part = traffic_file(file, channels=["in", "out"]).train.subset([1]).train.series
    assert chosen.sensors == part.sensors == ["b_in", "b_out"]
    np.testing.assert_array_equal([chosen.values, part.values], [VALUES[:, 1]] * 2)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"channels": ["up"]}, "ends in one of"),
        ({"channels": ["in", "up"]}, "lacks the channel 'up' of 'a'"),
        ({"channels": ["in", "in"]}, "twice"),
        ({"channels": "in"}, "must be a list"),
        ({"holidays": "2024-12-25"}, "must list dates"),
        ({"holidays": ["25.12.2024"]}, "must list dates"),
    ],
)
def test_mistakes(settings, message, file):
    with pytest.raises(UserError, match=message):
        traffic_file(file, **settings)


def test_a_sensors_forecast_comes_from_its_own_channels(file):
    data = traffic_file(file, channels=["in", "out"], **SHORT)
    batch = data.train.load_batch(np.array([0]))
    batch["inputs"].requires_grad_()
    STID(**data.facts).double().eval()(batch)[0, 2, 3].backward()  # of b_out
    assert batch["inputs"].grad[0].all(dim=0).tolist() == [False, False, True, True, False, False]


def test_the_seasonal_average_counts_a_holiday_with_the_weekend(file):
    data = traffic_file(file, holidays=["2024-12-25", "2025-01-03"], overlap=True, **SHORT)
    (model := SeasonalAverage(**data.facts).double()).initialize(data)
    is_free = (TIMES.day_of_week >= 5) | TIMES.strftime("%m-%d").isin(["12-25", "01-03"])
    keys = pd.MultiIndex.from_arrays([is_free, TIMES.hour])
    means = WIDE.set_axis(keys)[: len(data.train) + 7].groupby(level=[0, 1]).mean()
    forecast = model(data.test.load_batch(np.arange(len(data.test))))[:, 0]
    np.testing.assert_allclose(forecast, means.loc[keys[data.test.starts + 4]], rtol=1e-14)


@pytest.mark.parametrize(
    "model", ["stid", "gwnet", *(pytest.param(each, marks=pytest.mark.slow) for each in ("agcrn", "ddgcrn"))]
)
def test_a_model_resumes_scores_each_step_and_predicts_each_channel(model, file, train, tmp_path):
    settings = ("dataset=traffic_file", f"dataset.path={file}", "dataset.channels=[in,out]", f"model={model}")
    settings += (
        "dataset.input_steps=4",
        "dataset.output_steps=4",
        "trainer.max_epochs=1",
        "virtual_devices=2",
    )
    train(*settings, dir=tmp_path / "run", stop_at="train after 1")
    assert_identical(run := train(*settings, dir=tmp_path / "run"), train(*settings))
    by_step = [run.result["metrics"][f"test/mae_{step}"] for step in (1, 2, 3, 4)]
    assert np.mean(by_step) == pytest.approx(run.result["metrics"]["test/mae"], rel=1e-12)

    WIDE[NAMES[::-1]][-4:].to_csv(tmp_path / "recent.csv")
    forecasts = []
    for more in ([], [f"input={tmp_path}/recent.csv"], ["dataset.holidays=[2025-01-04]"]):
        predict(f"checkpoint={run.dir}", f"output={tmp_path}/next.csv", *more)
        forecasts.append(pd.read_csv(tmp_path / "next.csv", index_col="time"))
        assert list(forecasts[-1]) == NAMES and forecasts[-1].equals(forecasts[0])


def test_hzmetro_has_the_published_windows(shared):
    data = read_data(job("experiment=stid_hzmetro", f"dataset.path={shared}/data/hzmetro/hzmetro.csv"))
    assert (len(data.train), len(data.val), len(data.test), len(data.train.members)) == (1188, 132, 330, 80)
    days = [sorted({*each.series.clock[each.starts].day}) for each in (data.train, data.val, data.test)]
    assert days == [list(range(1, 19)), [19, 20], list(range(21, 26))]
    assert torch.equal(data.train.load_batch(np.array([0]))["weekdays"], torch.full((1, 8), 6))
