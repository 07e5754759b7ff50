import os
import pickle
import subprocess
import sys

import h5py
import numpy as np
import pandas as pd
import pytest

from samestep.errors import UserError
from samestep.tasks.traffic.datasets import traffic_file
from samestep.tasks.traffic.readers.layout import read_series
from samestep.tasks.traffic.readers.options import Options
from samestep.tasks.traffic.series import calendar

TIMES = pd.date_range("2024-03-12 22:00", periods=60, freq="5min", name="time")
VALUES = np.random.default_rng(0).uniform(5, 2500, (60, 3)).round(2)
VALUES[4, 1] = np.nan
FRAME = pd.DataFrame(VALUES, TIMES, ["a", "b", "c"])
LONG = FRAME.reset_index().melt("time", var_name="sensor")
CLEAN = FRAME.to_csv()
UNTIMED = {"start": "2024-03-12T22:00", "interval": "5min"}
PACIFIC = "America/Los_Angeles"


def assert_clean(series, sensors=("a", "b", "c")):
    np.testing.assert_array_equal(series.values, VALUES)
    assert series.sensors == list(sensors)
    assert list(series.clock) == list(TIMES)
    assert series.interval == pd.Timedelta("5min")
    assert series.joined.all()


def with_line(text, number, line, replace=False):
    lines = text.splitlines()
    lines[number - 1 : number - 1 + replace] = [line]
    return "\n".join(lines) + "\n"


def timed(times):
    return pd.DataFrame({"time": times, "a": np.arange(len(times)) + 0.5}).to_csv(index=False)


def write_fixed_h5(path, group, times, sensors, values):
    """pandas' "fixed" layout, as in the METR-LA and PEMS-BAY files."""
    with h5py.File(path, "w") as file:
        frame = file.create_group(group)
        frame["axis0"] = frame["block0_items"] = sensors
        frame["axis1"], frame["block0_values"] = times.as_unit("ns").asi8, values


GROUPED = FRAME.map(lambda value: f"{value:,.2f}")
SPELLINGS = {
    "clean": CLEAN,
    "semicolons": FRAME.to_csv(sep=";", decimal=","),
    "quoted decimal commas": FRAME.to_csv(decimal=","),
    "tabs": FRAME.to_csv(sep="\t"),
    "byte-order mark": CLEAN.encode("utf-8-sig"),
    "utf-16": FRAME.to_csv(sep="\t", lineterminator="\r\n").encode("utf-16"),
    "old Mac": CLEAN.replace("\n", "\r"),
    "title rows": ("Zählstelle 7,,,\nExported,2024-05-01 10:00\n\n" + CLEAN).encode("cp1252"),
    "sep line": "sep=;\n" + FRAME.to_csv(sep=";"),
    "empty rows": with_line(with_line(CLEAN, 9, ",,,"), 20, "") + "\n,,,\n",
    "empty columns": "".join(f",{line},,\n" for line in CLEAN.splitlines()),
    "spaces": CLEAN.replace(",", " , "),
    "shuffled": FRAME.sample(frac=1, random_state=0).to_csv(),
    "equal duplicates": CLEAN + FRAME[:9].to_csv(),
    "NA": FRAME.to_csv(na_rep="NA"),
    "thousands": GROUPED.to_csv(),
    "German thousands": GROUPED.to_csv(sep=";").translate(str.maketrans(".,", ",.")),
    "index column": FRAME.reset_index().to_csv(),
    "unnamed time": FRAME.rename_axis(None).to_csv(),
    "time last": FRAME.assign(when=TIMES).to_csv(index=False),
    "date and time apart": FRAME.set_index([TIMES.date, TIMES.time]).rename_axis(["Day", "Hour"]).to_csv(),
    "unix seconds": FRAME.set_axis(pd.Index(TIMES.as_unit("s").asi8, name="timestamp")).to_csv(),
    "spreadsheet days": FRAME.set_axis((TIMES - pd.Timestamp("1899-12-30")) / pd.Timedelta("1D")).to_csv(),
    "bare midnight": CLEAN.replace("2024-03-13 00:00:00", "2024-03-13"),
    "24:00": CLEAN.replace("2024-03-13 00:00:00", "2024-03-12 24:00:00"),
    "long": LONG.to_csv(index=False),
    "long, shuffled": LONG.sample(frac=1, random_state=0).to_csv(index=False),
    "long, absent rows": LONG.dropna().rename(columns={"sensor": "where"}).to_csv(index=False),
    **{
        form: FRAME.to_csv(date_format=form)
        for form in (
            "%d/%m/%Y %H:%M",
            "%m/%d/%y %I:%M %p",
            "%d.%m.%Y %H:%M:%S",
            "%Y/%m/%d %H:%M",
            "%Y-%m-%dT%H:%M:%SZ",
            "%Y-%m-%d %H:%M:%S.%f-07:00",
            "%Y%m%d%H%M",
            "%d-%b-%Y %H:%M",
            "%a, %B %d, %Y %H:%M",
        )
    },
}


@pytest.mark.parametrize("name", SPELLINGS)
def test_a_csv_as_people_save_it_reads_like_a_clean_one(name, read):
    series = read(SPELLINGS[name])
    assert_clean(series)
    assert series.digest() == read(CLEAN).digest()


@pytest.mark.parametrize("name", SPELLINGS)
def test_a_csv_of_many_blocks_reads_alike(name, read, monkeypatch):
    monkeypatch.setattr("samestep.tasks.traffic.readers.text.BLOCK_CELLS", 16)
    assert_clean(read(SPELLINGS[name]))


@pytest.mark.parametrize(
    "line", ["", ",,,", "time,a,b,c", '"2024-03-12 22:00\n",' + CLEAN.split("\n")[1][20:]]
)
def test_lines_keep_their_numbers_after_a_block_that_is_not_plain(line, read, monkeypatch):
    monkeypatch.setattr("samestep.tasks.traffic.readers.text.BLOCK_CELLS", 16)
    text = with_line(CLEAN, 30, line)
    assert_clean(read(text))
    with pytest.raises(UserError, match=f"line {len(text.splitlines()) + 1}, column 'b': 'ERR'"):
        read(text + "2024-03-13 03:00:00,1,ERR,3\n")


@pytest.mark.parametrize("header", [["a", "b", "c"], ["773869", "767541", "767542"], ["0", "1", "2"], False])
def test_without_timestamps_the_settings_give_the_time(header, read):
    text = "Speeds in March\n" + FRAME.to_csv(index=False, header=header)
    assert_clean(read(text, **UNTIMED), header or "012")


EARLY_MARCH = timed(pd.date_range("2024-03-01", periods=30, freq="2h").strftime("%d/%m/%Y %H:%M"))
BARE = FRAME.to_csv(index=False)
WRONG = {  # the file, its settings, the message, and the settings that it asks for
    "either day first": (EARLY_MARCH, {}, "line 2.*01/03/2024.*dataset.day_first", {"day_first": True}),
    "wrong day first": (SPELLINGS["%d/%m/%Y %H:%M"], {"day_first": False}, "line 26.*day_first=false", {}),
    "both orders": (timed(["13/03/2024 10:00", "03/13/2024 10:05"]), {}, "line 3.*month-first", None),
    "conflict": (
        CLEAN + "2024-03-12 22:05:00,1,2,3\n",
        {},
        "line 62.*of line 3.*dataset.duplicates",
        {"duplicates": "first"},
    ),
    "text": (
        "Title\n\n" + CLEAN.replace(",,", ",ERR,"),
        {},
        "line 8, column 'b': 'ERR'.*dataset.missing.*dataset.columns",
        {"missing": ["ERR"]},
    ),
    "remarks": (FRAME.assign(note="ok").to_csv(), {}, "line 2, column 'note'", {"columns": ["a", "b"]}),
    "infinite": (CLEAN.replace(",,", ",inf,"), {}, "line 6.*dataset.missing", {"missing": [float("inf")]}),
    "either mark": (
        "time;a\n2024-03-12 10:00;987\n2024-03-12 10:05;1.234\n",
        {},
        "line 3.*1.234.*dataset.decimal",
        {"decimal": "comma"},
    ),
    "both marks": ("time;a\n2024-03-12 10:00;9,5\n2024-03-12 10:05;1.25\n", {}, "line 3.*1.25", None),
    "cut short": (CLEAN[:-12], {}, "line 61 has 3 cells", None),
    "total": (CLEAN + "Total,1,2,3\n", {}, "line 62: 'Total' is not a date", None),
    "no such day": (CLEAN + "2024-02-30 10:00,1,2,3\n", {}, "line 62.*not a date", None),
    "zone name": (timed(["2024-03-12 10:00 PDT", "2024-03-12 10:05 PDT"]), {}, "line 2.*time zone", None),
    "irregular": (CLEAN + "2024-03-12 22:07:00,1,2,3\n", {}, "line 62.*2min after line 3", None),
    "other interval": (CLEAN, {"interval": "1min"}, "dataset.interval=1min.*5min apart", {}),
    "bare interval": (BARE, {**UNTIMED, "interval": 5}, "dataset.interval=5 .*unit", UNTIMED),
    "ambiguous start": (BARE, {**UNTIMED, "start": "01/03/2012"}, "dataset.start", UNTIMED),
    "no time": (BARE, {}, "dataset.start.*dataset.interval", UNTIMED),
    "empty row": (
        with_line(BARE, 5, ",,"),
        UNTIMED,
        "line 5 is empty.*dataset.empty_rows",
        {**UNTIMED, "empty_rows": "skip"},
    ),
    "header or not": ("31,12,25\n" + "30,14,22\n" * 5, UNTIMED, "line 1.*sensor ids or readings", None),
    "one name twice": (CLEAN.replace(",b,", ",a,"), {}, "2 columns named 'a'", {"columns": ["c"]}),
    "unknown column": (CLEAN, {"columns": ["d"]}, "dataset.columns.*'d'.*'a', 'b', 'c'", {}),
    "several measures": (LONG.assign(speed=1.5).to_csv(), {}, "'value', 'speed'", {"columns": ["value"]}),
    "no shared times": (
        FRAME[["a", "c"]].rename(columns={"a": "site"}).to_csv(),
        {},
        "hardly ever share a time.*dataset.columns",
        {"columns": ["site", "c"]},
    ),
    "minutes": (timed([0, 5, 10]), UNTIMED, "line 2.*dataset.columns", {**UNTIMED, "columns": ["a"]}),
    "unknown zone": (CLEAN, {"timezone": "Pacific"}, "dataset.timezone=Pacific", {}),
    "empty": ("", {}, "is empty", None),
    "header only": ("time,a,b\n", {}, "no rows", None),
    "binary": (b"PK\3\4\0\0", {}, "not CSV text", None),
    "endless line": ("1," * 6_000_000, {}, "10,000,000 characters", None),
}


@pytest.mark.parametrize("name", WRONG)
def test_a_doubtful_file_gets_a_message_whose_advice_works(name, read):
    content, options, message, advised = WRONG[name]
    with pytest.raises(UserError, match=message):
        read(content, **options)
    if advised is not None:
        assert len(read(content, **advised).values) > 1


def test_settings_settle_what_is_open(read):
    assert read(EARLY_MARCH, day_first=True).clock[-1] == pd.Timestamp("2024-03-03 10:00")
    assert read(WRONG["either mark"][0], decimal="comma").values.tolist() == [[987], [1234]]
    assert read(WRONG["either mark"][0], decimal="point").values.tolist() == [[987], [1.234]]
    assert_clean(read(WRONG["conflict"][0], duplicates="first"))
    assert read(WRONG["conflict"][0], duplicates="last").values[1].tolist() == [1, 2, 3]
    assert_clean(read(FRAME.fillna(-1).to_csv(), missing=[-1]))
    assert_clean(read(WRONG["empty row"][0], **UNTIMED, empty_rows="skip"))
    filled = read(WRONG["empty row"][0], **UNTIMED, empty_rows="missing")
    np.testing.assert_array_equal(filled.values, np.insert(VALUES, 3, np.nan, axis=0))
    numbered = LONG.replace({"sensor": {"a": 9, "b": 10, "c": 11}}).rename(columns={"sensor": "loop"})
    assert_clean(read(numbered.to_csv(index=False), sensor_column="loop"), ["9", "10", "11"])
    assert_clean(read(numbered.to_csv(index=False), columns=["time", "loop", "value"]), ["9", "10", "11"])


def test_a_gap_shifts_no_slot_and_is_in_no_window(read):
    series = read(FRAME.drop(TIMES[20:23]).to_csv())
    slots, weekdays = calendar(series.clock, series.interval)
    assert slots.tolist() == [(time.hour * 60 + time.minute) // 5 for time in TIMES.delete(range(20, 23))]
    assert weekdays.tolist() == [1] * 21 + [2] * 36
    assert series.window_starts(18).tolist() == [0, 1, 2, *range(20, 40)]


def test_stamps_that_wander_by_seconds_keep_their_slots(read):
    wander = pd.to_timedelta(np.random.default_rng(0).integers(-4, 5, 60), unit="s")
    series = read(FRAME.set_axis(TIMES + wander).to_csv())
    assert series.interval == pd.Timedelta("5min") and series.joined.all()
    np.testing.assert_array_equal(calendar(series.clock, series.interval), calendar(TIMES, series.interval))


@pytest.mark.parametrize("night", ["2024-03-10", "2024-11-03"])
@pytest.mark.parametrize("spelling", ["offsets", "utc", "local", "local, newest first"])
def test_a_clock_change_is_no_gap_and_slots_follow_the_clock(night, spelling, read):
    times = pd.date_range(night, periods=48, freq="5min", tz=PACIFIC)
    written = {"offsets": times, "utc": times.tz_convert("UTC")}.get(spelling, times.tz_localize(None))
    header, *lines = timed(written).splitlines()
    text = "\n".join([header, *(lines[::-1] if "newest" in spelling else lines)])
    series = read(text, timezone=None if spelling == "offsets" else PACIFIC)
    assert series.values[:, 0].tolist() == [row + 0.5 for row in range(48)]
    assert series.joined.all()
    assert calendar(series.clock, series.interval)[0].tolist() == list(times.hour * 12 + times.minute // 5)
    assert series.end == times[-1] and series.end.utcoffset() == times[-1].utcoffset()


def test_without_a_zone_no_window_crosses_a_clock_change(read):
    spring, autumn = (
        timed(pd.date_range(night, periods=48, freq="5min", tz=PACIFIC).tz_localize(None))
        for night in ("2024-03-10", "2024-11-03")
    )
    with pytest.raises(UserError, match=r"line 26.*dataset\.timezone"):
        read(autumn)
    for series in (read(autumn, duplicates="first"), read(autumn, duplicates="last")):
        assert (np.diff(series.values[:, 0])[series.joined] == 1).all()
    assert np.flatnonzero(~read(spring).joined).tolist() == [23]


@pytest.mark.parametrize("form", ["parquet", "long parquet", "npz", "long npz", "h5", "plain h5"])
def test_binary_formats(form, tmp_path):
    path, names = tmp_path / f"flow.{form.split()[-1]}", np.array(["a", "b", "c"], "S")
    if form.endswith("parquet"):
        (LONG.sample(frac=1, random_state=0) if "long" in form else FRAME).to_parquet(path)
    elif form == "npz":
        np.savez(path, data=np.stack([VALUES, -VALUES], axis=-1), time=TIMES.to_numpy(), sensors=names)
    elif form == "long npz":
        np.savez(path, time=LONG["time"], sensor=LONG["sensor"].to_numpy("U1"), value=LONG["value"])
    elif form == "h5":
        write_fixed_h5(path, "df", TIMES[::-1], names, VALUES[::-1])
    else:
        with h5py.File(path, "w") as file:
            file["data"], file["timestamps"], file["sensors"] = VALUES, TIMES.as_unit("s").asi8, names
    assert_clean(read_series(path, Options()))


def test_columns_of_several_types_keep_their_order(tmp_path):
    write_fixed_h5(tmp_path / "flow.h5", "df", TIMES, np.array([b"b", b"c"]), VALUES[:, 1:])
    with h5py.File(tmp_path / "flow.h5", "a") as file:
        del file["df/axis0"]
        file["df/axis0"], file["df/block1_items"] = np.array([b"a", b"b", b"c"]), np.array([b"a"])
        file["df/block1_values"] = VALUES[:, :1]
    assert_clean(read_series(tmp_path / "flow.h5", Options()))


@pytest.mark.parametrize("suffix", ["parquet", "npz", "h5"])
def test_a_damaged_file_is_a_message(suffix, tmp_path):
    (path := tmp_path / f"flow.{suffix}").write_bytes(b"PK\3\4 and no more")
    with pytest.raises(UserError, match="Cannot read"):
        read_series(path, Options())


def test_nothing_is_unpickled(tmp_path):
    class MakesFolder:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    np.savez(tmp_path / "objects.npz", data=np.array([[MakesFolder()]]))
    (tmp_path / "pickle.npz").write_bytes(pickle.dumps(MakesFolder()))
    for name in ("objects.npz", "pickle.npz"):
        with pytest.raises(UserError, match="pickled"):
            read_series(tmp_path / name, Options(**UNTIMED))
    assert not (tmp_path / "ran").exists()


def test_scaled_values_are_refused(tmp_path):
    np.savez(tmp_path / "his.npz", data=VALUES, mean=1.0, std=2.0)
    with pytest.raises(UserError, match="already scaled"):
        read_series(tmp_path / "his.npz", Options(**UNTIMED))


def test_a_real_pems_export(shared):
    path = shared / "data/pems_lane/flow.csv"
    expected = pd.read_csv(path)
    data = traffic_file(str(path), overlap=True)
    series = data.train.series
    assert series.sensors == ["Lane 1 Flow (Veh/5 Minutes)"]
    assert series.values[:, 0].tolist() == expected.iloc[:, 1].tolist()
    assert list(series.clock) == list(pd.to_datetime(expected.iloc[:, 0], format="%d/%m/%Y %H:%M"))
    assert sum(data.notes["windows"].values()) == 27 * 288 - 11 * 23  # 27 days in 11 unbroken stretches


PEAK_MEMORY = """
import sys
from samestep.tasks.traffic.datasets import traffic_file

def peak():
    return next(int(line.split()[1]) * 1024 for line in open("/proc/self/status") if "VmHWM" in line)

before = peak()
data = traffic_file(sys.argv[1], start="2019-01-01", interval="15min")
print((peak() - before) / data.train.series.values.nbytes)
"""


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
@pytest.mark.parametrize(
    ("suffix", "rows"), [("npz", 35_040), ("h5", 35_040), ("parquet", 9000), ("csv", 3000)]
)
def test_a_large_series_loads_in_at_most_twice_its_size(suffix, rows, tmp_path):
    values = np.tile(np.random.default_rng(0).integers(1, 900, (120, 8600)).astype("f4"), (rows // 120, 1))
    times, path = pd.date_range("2019-01-01", periods=rows, freq="15min"), tmp_path / f"large.{suffix}"
    if suffix == "npz":
        np.savez(path, data=values[:, :, None])
    elif suffix == "h5":
        write_fixed_h5(path, "t", times[::-1], np.arange(8600), values)
    elif suffix == "parquet":
        pd.DataFrame(values, times, map(str, range(8600))).to_parquet(path)
    else:
        np.savetxt(path, values, "%d", ",", header=",".join(f"s{k}" for k in range(8600)), comments="")
    ratio = float(subprocess.check_output([sys.executable, "-c", PEAK_MEMORY, path]))
    path.unlink()
    print(f"{suffix}: {ratio:.2f} times its size")
    assert ratio <= 2


def test_text_among_a_long_files_readings_does_not_make_another_column_the_series(read):
    table = LONG.assign(value=LONG["value"].astype(object), lanes=3)
    table.loc[:6, "value"] = "offline"
    with pytest.raises(UserError, match="several columns"):
        read(table.to_csv(index=False))


@pytest.mark.parametrize(("delimiter", "mark"), [(";", ","), (",", ".")])
def test_marks_that_may_group_thousands_are_asked_about(delimiter, mark, read):
    cells = ["987", f"1{mark}234", f"1{mark}050"] * 20
    text = "".join(
        f"{time}{delimiter}{cell}\n" for time, cell in zip(["time", *TIMES], ["a", *cells], strict=True)
    )
    with pytest.raises(UserError, match=r"line 3.*dataset\.decimal"):
        read(text)
    assert read(text, decimal="point" if mark == "," else "comma").values[:3, 0].tolist() == [987, 1234, 1050]


def test_a_range_of_times_is_not_taken_for_an_offset(read):
    times = pd.date_range("2024-03-01 07:00", periods=20, freq="15min")
    ranges = [f"{time:%Y-%m-%d %H:%M}-{time + times.freq:%H:%M}" for time in times]
    with pytest.raises(UserError, match=r"line 2.*range of times"):
        read(pd.DataFrame({"time": ranges, "a": 1.5}).to_csv(index=False))


@pytest.mark.parametrize("name", ["index", "Unnamed: 0", "step"])
def test_an_index_with_a_hole_is_no_sensor_and_without_timestamps_is_refused(name, read):
    table = FRAME.reset_index().assign(**{name: np.delete(np.arange(61), 30)})
    assert_clean(read(table.to_csv(index=False)))
    with pytest.raises(UserError, match=r"line 32: the index .* from 29 to 31"):
        read(table.drop(columns="time").to_csv(index=False), **UNTIMED)


def test_a_dead_sensor_is_not_taken_for_a_column_of_ids(read):
    assert read(FRAME.assign(a=0).to_csv(), columns=["a", "b"]).sensors == ["a", "b"]


def test_a_second_header_of_ids_is_refused(read):
    with pytest.raises(UserError, match=r"line 2.*Keep one row of names"):
        read(with_line(FRAME.to_csv(index=False), 2, "773869,767541,767542"), **UNTIMED)
