import csv
import json
import shutil

import numpy as np
import pandas as pd
import pytest
import torch
from harness import assert_equivalent, assert_identical, evaluate, predict

from samestep.errors import UserError

# 41 training windows: batches of 10 end with a single row.
SMALL = ("dataset=roads", "dataset.sensors=4", "dataset.days=1", "dataset.split=[0.155,0.045,0.8]")
SHORT = (*SMALL, "loader.batch_size=10", "trainer.max_epochs=2", "trainer.limit_test_batches=2")
NAMES = ["=1+1", "$x_{$", "<b>&", "d", "e"]


@pytest.fixture
def flow(tmp_path):
    """Counts with zeros and holes, up to half an hour before a clock change."""
    rng = np.random.default_rng(0)
    values = rng.poisson(3, (150, 5)) + rng.choice([0, 0.1], (150, 5))
    values[rng.random(values.shape) < 0.05] = np.nan
    values[100:, 4] = np.where(np.arange(50) < 2, 1, 0)  # a sensor that has failed for all of the test
    values[0] = 1
    frame = pd.DataFrame(values, pd.date_range(end="2024-03-10 01:25", periods=150, freq="5min"), NAMES)
    frame.to_csv(tmp_path / "flow.csv")
    return frame, ("dataset=traffic_file", f"dataset.path={tmp_path / 'flow.csv'}")


def last_value_scores(frame, mask_zeros=False):
    starts = np.arange(102, 127)
    labels = np.stack([frame.to_numpy()[start + 12 : start + 24] for start in starts])
    errors = np.abs(frame.ffill().to_numpy()[starts + 11, None] - labels)
    expected = {}
    for suffix, steps in {"": slice(None), "_3": 2, "_6": 5, "_12": 11}.items():
        error, label = errors[:, steps], labels[:, steps]
        counted = error[label > 0 if mask_zeros else label >= 0]
        expected |= {f"test/mae{suffix}": counted.mean(), f"test/rmse{suffix}": np.sqrt(np.mean(counted**2))}
        expected[f"test/mape{suffix}"] = 100 * np.mean(error[label > 0] / label[label > 0])
    return expected


@pytest.mark.slow
@pytest.mark.parametrize(
    "setting",
    [
        "loader.batch_size=1",
        "loader.batch_size=7",
        "loader.batch_size=8 trainer.devices=3",
        "dataset.mask_zeros=true",
        "federation=fedavg federation.clients=2",
        "federation=local federation.clients=5",
    ],
)
def test_metrics_do_not_depend_on_batches_devices_or_clients(setting, train, flow):
    result = train(*flow[1], "model=last_value", *setting.split()).result
    expected = last_value_scores(flow[0], "mask_zeros" in setting)
    assert {name: result["metrics"][name] for name in expected} == pytest.approx(expected, rel=1e-13)
    assert ("0 or missing" in result["notes"]["mask"]) == ("mask_zeros" in setting)


@pytest.mark.parametrize(
    ("model", "devices"),
    [
        ("stid", 3),
        *(pytest.param(*case, marks=pytest.mark.slow) for case in [("stid", 2), ("stid", 4)]),
        *(pytest.param(model, 3, marks=pytest.mark.slow) for model in ("agcrn", "ddgcrn")),
    ],
)
def test_the_device_count_changes_only_rounding(model, devices, train):
    settings = (*SHORT, f"model={model}", "trainer.precision=64", *["model.dropout=0"] * (model != "agcrn"))
    reference = train(*settings)
    assert len(reference.trace[4]["samples"]["train"]) == 1
    assert_equivalent(
        train(*settings, f"trainer.devices={devices}", "loader.num_workers=1", "resume=never"), reference
    )


@pytest.mark.slow
@pytest.mark.parametrize("model", ["stid", "agcrn", "ddgcrn"])
def test_a_resumed_run_is_the_same(model, train, tmp_path):
    settings = (*SHORT, f"model={model}", *(["model.units=8"] if model != "stid" else []))
    train(*settings, dir=tmp_path / "run", stop_at="train after 7")
    assert_identical(train(*settings, dir=tmp_path / "run"), train(*settings))


@pytest.mark.slow
@pytest.mark.parametrize("model", ["stid", "historical_average"])
def test_eval_needs_only_the_checkpoint(model, train, flow, tmp_path):
    run = train(*flow[1], f"model={model}", "trainer.max_epochs=1")
    checkpoint = f"checkpoint={shutil.copy(run.path(), tmp_path / 'alone.ckpt')}"
    expected = {name: value for name, value in run.result["metrics"].items() if name.startswith("test/")}
    assert evaluate(checkpoint)["metrics"] == expected

    # Other training rows would give another scaler, but the model keeps its own.
    flow[0].iloc[:80] *= 10
    flow[0].to_csv(tmp_path / "other.csv")
    assert evaluate(checkpoint, f"dataset.path={tmp_path / 'other.csv'}")["metrics"] == expected
    flow[0][NAMES[::-1]].to_csv(tmp_path / "other.csv")
    with pytest.raises(UserError, match="'e' in place of '=1"):
        evaluate(checkpoint, f"dataset.path={tmp_path / 'other.csv'}")


def test_predict_writes_the_next_hour(train, flow, tmp_path):
    frame, settings = flow
    run = train(*settings, "trainer.max_epochs=1", "dataset.timezone=America/Los_Angeles")
    files = f"checkpoint={run.path()}", f"input={tmp_path / 'recent.csv'}", f"output={tmp_path / 'next.csv'}"

    def forecast(recent):
        recent.to_csv(tmp_path / "recent.csv", sep=";", decimal=",")
        predict(*files)
        return pd.read_csv(tmp_path / "next.csv", index_col="time")

    written = forecast(frame[-12:][NAMES[::-1]].assign(extra=1.5))
    assert list(written.columns) == ["'=1+1", *NAMES[1:]]
    assert list(written.index[[0, 5, 6, 11]]) == [
        f"2024-03-10 {time}"
        for time in ("01:30:00-08:00", "01:55:00-08:00", "03:00:00-07:00", "03:25:00-07:00")
    ]
    # Forecasts from each test window's inputs give the run's test score.
    errors = [
        (forecast(frame[: start + 12]).to_numpy() - frame[start + 12 : start + 24])
        for start in range(102, 127)
    ]
    assert np.nanmean(np.abs(errors)) == pytest.approx(run.result["metrics"]["test/mae"], rel=1e-6)

    for recent, message in [
        (frame[NAMES[:4]], "lacks the model's sensors 'e'"),
        (frame.drop(frame.index[-5]), "ends with 4 consecutive rows"),
        (frame[::3], "every 5min.*every 15min"),
    ]:
        with pytest.raises(UserError, match=message):
            forecast(recent)
    with pytest.raises(UserError, match="would replace its input"):
        predict(files[0], f"input={tmp_path / 'next.csv'}", files[2])


@pytest.mark.slow
def test_predict_takes_a_few_negative_readings(train, flow, tmp_path):
    run = train(*flow[1], "model=last_value")
    flow[0].tail(12).assign(d=-2).to_csv(tmp_path / "now.csv")
    predict(f"checkpoint={run.path()}", f"input={tmp_path / 'now.csv'}", f"output={tmp_path / 'next.csv'}")
    assert set(pd.read_csv(tmp_path / "next.csv")["d"]) == {-2}


@pytest.mark.slow
def test_predict_never_borrows_the_training_files_start(train, flow, tmp_path):
    for name, rows in {"old": flow[0], "new": flow[0][-20:]}.items():
        rows.to_csv(tmp_path / f"{name}.csv", index=False)
    untimed = f"dataset.path={tmp_path / 'old.csv'}", "dataset.start=2024-01-01", "dataset.interval=5min"
    run = train("dataset=traffic_file", *untimed, "model=last_value")
    common = f"checkpoint={run.path()}", f"output={tmp_path / 'next.csv'}"
    with pytest.raises(UserError, match="where the training file began"):
        predict(*common, f"input={tmp_path / 'new.csv'}")
    predict(*common)  # the end of its own data
    assert "2024-01-01 12:30:00" in (tmp_path / "next.csv").read_text()
    for name, more, first in (
        ("old", [], "2024-01-01 12:30"),
        ("new", ["dataset.start=2024-02-01"], "2024-02-01 01:40"),
    ):
        predict(*common, f"input={tmp_path / name}.csv", *more)
        time, *values = list(csv.reader((tmp_path / "next.csv").read_text().splitlines()))[1]
        assert (time, list(map(float, values))) == (f"{first}:00", flow[0].ffill().iloc[-1].tolist())


@pytest.mark.slow
def test_the_report_has_forecasts_and_errors_by_horizon(train, flow):
    page = (train(*flow[1], "model=last_value", "run.report=true").dir / "report.html").read_text()
    assert 'alt="Forecasts against truth"' in page and 'alt="Error by horizon"' in page


@pytest.mark.slow
@pytest.mark.parametrize("model", ["stid", "agcrn", "ddgcrn"])
def test_one_client_is_central_training_and_equal_clients_share_no_sensor_table(model, train):
    settings = (*SHORT, f"model={model}", *(["model.units=8"] if model != "stid" else []))
    study = (*settings, "federation=fedavg", "federation.rounds=2")
    assert (
        train(*study, "federation.clients=1").result["weights_sha256"]
        == train(*settings).result["weights_sha256"]
    )

    run = train(*study, "federation.clients=2")
    first, second = (torch.load(run.dir / f"clients/{client}/last.ckpt")["state_dict"] for client in range(2))
    assert [name for name in first if not torch.equal(first[name], second[name])] == ["sensor_table"]
    assert first.keys() - run.weights.keys() == {"sensor_table"}
    own = json.loads((run.dir / "clients/1/client.json").read_text())
    assert own["members"] == ["road1-3", "road1-4"] and "scaler" not in run.result["notes"]
    scored = evaluate(f"checkpoint={run.dir / 'clients/1/best.ckpt'}", "trainer.limit_test_batches=2")
    assert scored["metrics"]["test/mae"] == pytest.approx(
        run.result["clients"][1]["metrics"]["test/mae"], rel=1e-12
    )


@pytest.fixture
def los_loop(shared):
    path = shared / "data/los_loop/los_speed.csv"
    times = "dataset.start=2012-03-01", "dataset.interval=5min"
    return "dataset=traffic_file", f"dataset.path={path}", *times, "dataset.overlap=true"


@pytest.mark.slow
@pytest.mark.parametrize(
    ("model", "expected"),
    [
        (
            "model=last_value",
            {"mae": 4.3876, "rmse": 8.3920, "mae_3": 3.5499, "mae_6": 4.3506, "mae_12": 5.7311},
        ),
        ("model=last_value model.period=12", {"mae": 5.7395, "rmse": 10.8296}),
        ("model=historical_average", {"mae": 5.3407, "rmse": 9.1538}),
    ],
)
def test_baselines_on_real_data(model, expected, train, los_loop):
    result = train(*los_loop, *model.split()).result
    assert {name: round(result["metrics"][f"test/{name}"], 4) for name in expected} == expected
    assert result["notes"]["scaler"] == pytest.approx({"mean": 59.3554, "std": 12.3327}, abs=5e-5)


@pytest.mark.slow
def test_stid_on_real_data(train, los_loop):
    assert train(*los_loop, "model=stid", "trainer.max_epochs=12").result["metrics"]["test/mae"] <= 3.70


@pytest.mark.slow
def test_eval_never_borrows_the_training_files_start(train, flow, tmp_path):
    for name, rows in (("march", flow[0]), ("april", flow[0][5:])):
        rows.fillna(1).to_csv(tmp_path / f"{name}.csv", index=False)
    untimed = (f"dataset.path={tmp_path}/march.csv", "dataset.start=2024-03-01", "dataset.interval=5min")
    april = (
        f"checkpoint={train('dataset=traffic_file', *untimed, 'model=last_value').path()}",
        f"dataset.path={tmp_path}/april.csv",
    )
    with pytest.raises(UserError, match="where the training file began"):
        evaluate(*april)
    assert evaluate(*april, "dataset.start=2024-04-01")["status"] == "finished"


@pytest.mark.slow
def test_predict_replaces_only_an_earlier_forecast(train, flow, tmp_path):
    run = train(*flow[1], "model=last_value")
    asked = (
        f"checkpoint={run.path()}",
        f"input={shutil.copy(tmp_path / 'flow.csv', tmp_path / 'today.csv')}",
    )
    measured = flow[0][-12:].rename_axis("time").to_csv()  # it has a forecast's header and length
    (tmp_path / "measured.csv").write_text(measured)
    for output in (tmp_path / "measured.csv", tmp_path / "flow.csv", run.path(), tmp_path):
        with pytest.raises(UserError, match=r"another output|output="):
            predict(*asked, f"output={output}")
    for _ in range(2):
        predict(*asked, f"output={tmp_path}/next.csv")
    assert (len(pd.read_csv(tmp_path / "next.csv")), len(pd.read_csv(tmp_path / "flow.csv"))) == (12, 150)
    assert (tmp_path / "measured.csv").read_text() == measured


def test_a_weekday_with_a_few_rows_is_not_seen(train, tmp_path):
    times = pd.date_range("2012-03-01 23:00", periods=24 * 8, freq="1h")
    pd.DataFrame({"a": 1.0 + times.hour}, times).to_csv(tmp_path / "week.csv")
    run = train(
        "dataset=traffic_file",
        f"dataset.path={tmp_path}/week.csv",
        "dataset.split=[0.75,0.05,0.2]",
        "dataset.overlap=true",
        "model=last_value",
    )
    assert run.checkpoint("last")["samestep"]["run"]["facts"]["network"]["weekdays"] == [0, 1, 2, 4, 5, 6]


@pytest.mark.parametrize(
    "mistake", ["model=agcrn model.layers=0", "model=ddgcrn model.embedding=null", "model.width=0"]
)
def test_a_wrong_size_is_named(mistake, train):
    with pytest.raises(UserError, match="must be a whole number from 1"):
        train(*SMALL, *mistake.split())


@pytest.mark.slow
@pytest.mark.parametrize("model", ["stid", "agcrn", "ddgcrn"])
def test_mixed_precision_is_close(model, train):
    settings = (*SHORT, f"model={model}", "trainer.max_steps=1")
    assert train(*settings, "trainer.precision=bf16-mixed").trace[0]["loss"] == pytest.approx(
        train(*settings).trace[0]["loss"], rel=0.02
    )
