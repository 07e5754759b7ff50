import itertools

import h5py
import numpy as np
import pandas as pd
import pytest
from harness import job

from samestep.config.build.data import read_dataset
from samestep.errors import UserError
from samestep.tasks.traffic.datasets import roads, traffic_file
from samestep.tasks.traffic.series import Series
from samestep.tasks.traffic.windows import Protocol, cut

VALUES = np.random.default_rng(0).uniform(1, 70, (123, 4))
VALUES[::7, 1], VALUES[::11, 2] = 0, np.nan


def data_of(values, **protocol):
    series = Series.regular(values, list("abcd"), pd.Timestamp("2024-03-01 23:00"), pd.Timedelta("5min"))
    return cut(series, Protocol(**protocol), "flow.csv")


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_windows_hold_the_rows_bit_for_bit_and_share_one_array(dtype):
    values = VALUES.astype(dtype)
    data = data_of(values)
    assert [len(split) for split in (data.train, data.val, data.test)] == [70, 10, 20]
    for first, split in ((0, data.train), (70, data.val), (80, data.test)):
        assert split.series.values is values
        batch = split.load_batch(np.array([9, 0]))
        for row, start in enumerate((first + 9, first)):
            labels = values[start + 12 : start + 24]
            assert batch["inputs"][row].numpy().tobytes() == values[start : start + 12].tobytes()
            assert batch["targets"][row].numpy().tobytes() == labels.tobytes()
            assert batch["valid"][row].tolist() == (labels > 0).tolist()
            assert batch["slots"][row].tolist() == [(276 + start + step) % 288 for step in range(24)]
            assert batch["weekdays"][row].tolist() == [4 + (start + step >= 12) for step in range(24)]


def test_the_scaler_sees_the_training_inputs_and_nothing_else():
    expected = {"mean": np.nanmean(VALUES[:81]), "std": np.nanstd(VALUES[:81])}
    assert data_of(VALUES).notes["scaler"] == pytest.approx(expected, rel=1e-14)
    later = np.concatenate([VALUES[:81], VALUES[81:] * 100])
    assert data_of(later).facts == data_of(VALUES).facts
    assert data_of(later).fingerprint != data_of(VALUES).fingerprint


def test_a_client_has_its_own_scaler():
    part = data_of(VALUES).train.subset([3, 0])
    assert part.train.members == ["d", "a"]
    assert part.notes["scaler"]["mean"] == pytest.approx(VALUES[:81, [0, 3]].mean())
    assert part.fingerprint == data_of(VALUES, only=["d", "a"]).fingerprint


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: data_of(VALUES[:26]), "too short for dataset.split.*26 rows.*3 windows"),
        (lambda: data_of(VALUES[:5]), "5 rows.*0 windows"),
        (lambda: data_of(VALUES, split=[70, 10, 20]), "dataset.split"),
        (lambda: data_of(VALUES, input_steps=0), "dataset.input_steps"),
        (lambda: data_of(VALUES, only=["a", "e"]), "dataset.only lists 'e'"),
        (lambda: data_of(VALUES * np.nan), "no reading in its training rows"),
        (lambda: roads(timezone="UTC"), "dataset.timezone is not a setting"),
        (lambda: traffic_file(), "dataset.path=FILE"),
        (lambda: traffic_file("absent.csv"), "dataset.path: there is no file"),
        (
            lambda: read_dataset(job("dataset=pems04").cfg["dataset"]),
            r"no PEMS04\.npz in /.*STSGCN.*dataset\.root",
        ),
    ],
)
def test_mistakes(make, message):
    with pytest.raises(UserError, match=message):
        make()


@pytest.mark.parametrize(
    ("name", "file", "rows", "first", "windows"),
    [
        ("pems03", "PEMS03/PEMS03.npz", 26208, "2018-09-01", [15711, 5237, 5237]),
        ("pems04", "PEMS04/pems04.npz", 16992, "2018-01-01", [10181, 3394, 3394]),
        ("pems07", "PEMS07.npz", 28224, "2017-05-01", [16921, 5640, 5640]),
        ("pems08", "PEMS08.npz", 17856, "2016-07-01", [10700, 3567, 3566]),
        ("metr_la", "metr-la.h5", 34272, "2012-03-01", [23974, 3425, 6850]),
        ("pems_bay", "bay/pems-bay.h5", 52116, "2017-01-01", [36465, 5209, 10419]),
    ],
)
def test_the_benchmarks_have_the_standard_windows(name, file, rows, first, windows, tmp_path, caplog):
    """On files of the published layout and length, with two sensors."""
    (path := tmp_path / file).parent.mkdir(exist_ok=True)
    values = np.arange(2.0 * rows).reshape(rows, 2)
    zone = "America/Los_Angeles" if name == "pems_bay" else None  # its clock skips an hour in March
    clock = pd.date_range(first, periods=rows, freq="5min", tz=zone).tz_localize(None)
    if path.suffix == ".npz":
        np.savez(path, data=np.stack([values, -values, -values], axis=-1))
    else:
        with h5py.File(path, "w") as h5:
            frame = h5.create_group("speed" if zone else "df")
            frame["axis0"] = frame["block0_items"] = (
                [400001, 400017] if zone else np.array([b"7738", b"7675"])
            )
            frame["axis1"], frame["block0_values"] = clock.as_unit("ns").asi8, values
    data = read_dataset(job(f"dataset={name}", f"dataset.root={tmp_path}").cfg["dataset"])
    assert list(data.notes["windows"].values()) == windows
    last = data.test.load_batch(np.array([windows[2] - 1]))
    assert last["targets"][0].tolist() == values[-12:].tolist()
    assert (last["slots"][0, -1], last["weekdays"][0, -1]) == (287, clock[-1].weekday())
    assert "cannot be compared with published" in caplog.text


@pytest.mark.parametrize("more", [{}, {"fold": 1, "folds": 3}, {"split": [0.8, 0, 0.2]}], ids=str)
def test_a_users_splits_share_no_target_row_and_keep_the_test_windows(more, tmp_path):
    np.savez(tmp_path / "flow.npz", data=np.random.default_rng(0).poisson(1, (4000, 2)))
    settings = {"start": "2024-01-01", "interval": "5min", "output_steps": 96, **more}
    own, usual = (traffic_file(str(tmp_path / "flow.npz"), **settings, overlap=each) for each in (None, True))

    def shared(data):
        rows = [split.rows(12, 108) for split in (data.train, data.val, data.test) if split]
        return [(earlier & later).sum() for earlier, later in itertools.pairwise(rows)]

    assert set(shared(usual)) == {95} and set(shared(own)) == {0}
    assert own.test.starts.tolist() == usual.test.starts.tolist() and len(own.train) == len(usual.train) - 95
    assert own.test.load_batch(np.arange(9))["valid"].all() and own.fingerprint != usual.fingerprint
