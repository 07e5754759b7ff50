"""The layouts in which cities publish their counts, with made-up numbers."""

import re

import numpy as np
import pandas as pd
import pytest
from harness import job

from samestep.errors import UserError
from samestep.runs.identity import counted
from samestep.system import earlier_defaults
from samestep.tasks.traffic.datasets import traffic_file
from samestep.tasks.traffic.readers.layout import read_series
from samestep.tasks.traffic.readers.options import Options

HOURS = pd.date_range("2022-05-12 01:00", periods=72, freq="h")
QUARTERS = pd.date_range("2022-05-12 22:00", periods=72, freq="15min")
COUNTS = np.random.default_rng(0).integers(0, 400, 72).tolist()


def table(header, row, times=HOURS, counts=COUNTS):
    """`row` is a template of the time `t`, the count `n`, the row's number `i` and the hour from 1 to 24."""
    lines = []
    for i, (t, n) in enumerate(zip(times, counts, strict=True)):
        before = t - pd.Timedelta("1h")
        names = {"day": before, "to24": before.hour + 1, "hhmm": 100 * t.hour + t.minute}
        names["serial"] = t.toordinal() - 693_594  # as spreadsheets count days
        lines.append(row.format(t=t, n=n, i=i, later=t + pd.Timedelta("1h"), **names))
    return "\n".join([header, *lines]) + "\n"


def assert_counts(series, times=HOURS, counts=COUNTS):
    assert series.sensors == ["Bikes"]
    assert list(series.clock) == list(times)
    assert series.values[:, 0].tolist() == counts
    assert series.joined.all()


@pytest.mark.parametrize("rows", [1440, 24, 12])
def test_a_date_and_an_hour(rows, read):
    times, counts = pd.date_range("2022-05-01", periods=rows, freq="h"), list(range(50, 50 + rows))
    for name in ("Hour", "Time"):
        text = table(f"Date,{name},Bikes", "{t:%F},{t.hour},{n}", times, counts)
        assert_counts(read(text), times, counts)


FOUND = [
    ("Date,Hour", "{day:%F},{to24}", HOURS),
    ("Date,Time", "{day:%F},{to24}:00", HOURS),
    ("time", "{day:%F} {to24}", HOURS),
    ("time", "{day:%Y%m%d}{to24:02}", HOURS),
    ("Date,hr", "{t:%Y%m%d},{t.hour}", HOURS),
    ("Year,Month,Day,Hour", "{t.year}.0,{t.month}.0,{t.day}.0,{t.hour}.0", HOURS),
    ("Date,Hour", "{serial},{t.hour}", HOURS),
    ("Datum,Stunde", "{t:%d.%m.%Y},{t:%H}", HOURS),
    ("Date,Hour", "{t:%m/%d/%Y} 12:00:00 AM,{t.hour}", HOURS),
    ("Date,Hour", "{t:%F},{t:%I %p}", HOURS),
    ("Date,Heure", "{t:%F},{t.hour}h", HOURS),
    ("Year,Month,Day,Hour", "{day.year},{day.month},{day.day},{to24}", HOURS),
    ("Year,Month,Mdate,Day,Time", "{t:%Y,%B,%d,%A},{t.hour}", HOURS),
    ("time,Year,Month,Day,Hour,Weekday", "{t},{t:%Y,%m,%d,%H,%a}", HOURS),
    ("OBJECTID,time", "{i}7,{t}", HOURS),
    ("Yr,M,D,HH,MM", "{t:%y},{t.month},{t.day},{t.hour},{t.minute}", QUARTERS),
    ("minute,hour,day,month,year", "{t:%M,%H,%d,%m,%Y}", QUARTERS),
    ("Year,Month,Day,Time", "{t:%Y,%m,%d,%H:%M}", QUARTERS),
    ("Date,Hour,Minute,Second", "{t:%F},{t.hour},{t.minute},0", QUARTERS),
    ("Date,Time", "{t:%F},{hhmm}", QUARTERS),
    ("Date,Time", "{t:%F,%H%M%S}", QUARTERS),
    ("datum,uhrzeit_start", "{t:%Y.%m.%d,%H.%M}", QUARTERS),
    *(
        ("time", f"{{t:{form}}}", QUARTERS)
        for form in (
            "%d/%m/%Y %H.%M",
            "%d/%m/%y %H.%M.%S",
            "%m/%d/%Y %I.%M %p",
            "%F %Hh%M",
            "%F_%H-%M-%S",
            "%F %H-%M",
            "%d.%m.%Y_%H:%M",
            "%F-%H.%M.%S",
            "%Y%m%d_%H%M",
            "%d.%m.%Y %H.%M Uhr",
        )
    ),
]


@pytest.mark.parametrize(("header", "row", "times"), FOUND, ids=[f"{h} {r}" for h, r, _ in FOUND])
def test_a_time_is_found_however_it_is_split_and_spelt(header, row, times, read):
    assert_counts(read(table(header + ",Bikes", row + ",{n}", times)), times)


STATED = [  # the header, a row, and the settings that its message names
    ("Date,Slot", "{t:%F},{t.hour}", {"time_columns": ["Date", "Slot"]}),
    ("vuosi,kk,pv,klo", "{day:%Y,%m,%d},{to24}", {"time_columns": ["vuosi", "kk", "pv", "klo"]}),
    ("when", "{t:%Y年%m月%d日%H時}", {"time_format": "%Y年%m月%d日%H時"}),
    ("time", "{t:%d/%b/%Y:%H:%M:%S} +0200", {"time_format": "%d/%b/%Y:%H:%M:%S %z"}),
    ("time", "{t:%a %b %d %H:%M} -0700 {t:%Y}", {"time_format": "%a %b %d %H:%M %z %Y"}),
    ("time", "{t:%y-%m-%d %H:%M}", {"time_format": "%y-%m-%d %H:%M"}),
    ("time", "{t:%F %H:%M} PDT", {"time_format": "%Y-%m-%d %H:%M*"}),
    ("Date,Time", "{t:%F,%H:%M} - {later:%H:%M}", {"time_format": "%Y-%m-%d %H:%M*"}),
    ("Date,Hour", "{t:%F,%H}-{later:%H}", {"time_format": "%Y-%m-%d %H*"}),
    ("Date,Hour", "{t:%F},{t.hour}-{later.hour}", {"time_format": "%Y-%m-%d %H*"}),
    ("a,b,c", "{day:%Y,%j},{to24}", {"time_columns": ["a", "b", "c"], "time_format": "%Y %j %H"}),
    ("a,b", "{t:%Y#%j},{hhmm}", {"time_columns": ["a", "b"], "time_format": "%Y#%j %H%M"}),
]


@pytest.mark.parametrize(("header", "row", "settings"), STATED, ids=[row for _, row, _ in STATED])
def test_any_other_time_can_be_stated(header, row, settings, read):
    text = table(header + ",Bikes", row + ",{n}")
    with pytest.raises(UserError, match=f"dataset.{next(iter(settings))}") as error:
        read(text)
    assert not re.search("duplicates|delete", str(error.value))
    assert_counts(read(text, **settings))


def test_stated_offsets_run_through_a_clock_change(read):
    times = pd.date_range("2022-10-29", periods=72, freq="h", tz="Europe/Berlin")
    series = read(table("time,Bikes", "{t:%d/%b/%Y:%H %z},{n}", times), time_format="%d/%b/%Y:%H %z")
    assert_counts(series, times.tz_localize(None))
    assert series.end == times[-1]


def test_stated_columns_show_the_header_or_count_from_zero(read):
    text = table("y,m,d,h,7", "{t:%Y,%m,%d,%H},{n}")
    assert read(text, time_columns=list("ymdh")).sensors == ["7"]
    series = read(text.partition("\n")[2], time_columns=[0, 1, 2, 3])
    assert (list(series.clock), series.values[:, 0].tolist()) == (list(HOURS), COUNTS)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"time_columns": "Date"}, "time_columns=Date must be a list"),
        ({"time_columns": ["Day"]}, "time_columns: .* no columns named 'Day'.*'Date', 'Hour'"),
        ({"time_format": "%d.%m.%Y %H"}, "line 2: '2022-05-12 1' does not fit.*'31.03.2012 18'"),
        ({"time_format": "%H:%M"}, "time_format='%H:%M'.*lacks the year"),
        ({"time_format": "YYYY-MM-DD"}, "time_format='YYYY-MM-DD'.*strftime"),
        ({"time_format": "%Y-%m-%d %H %p"}, "%I and %p"),
        ({"time_format": "%Y-%m-%d %H:%m"}, "%M the minute"),
        ({"time_format": "%Y-%m-%d %Q"}, "time_format=.*'Q'"),
        ({"resample": 15}, "resample=15 .*unit"),
        ({"resample": "7min"}, "resample=7min must divide a day"),
    ],
)
def test_a_wrong_setting_is_named(settings, message, read):
    with pytest.raises(UserError, match=message):
        read(table("Date,Hour,Bikes", "{t:%F},{t.hour},{n}"), **settings)


@pytest.mark.parametrize("hour", ["", "25", "6.5"])
def test_a_wrong_hour_is_named(hour, read):
    text = table("Date,Hour,Bikes", "{t:%F},{t.hour},{n}") + f"2022-05-20,{hour},3\n"
    with pytest.raises(UserError, match=r"line 74.*not a date"):
        read(text)


def test_split_times_in_parquet(tmp_path):
    columns = {"Date": HOURS.normalize(), "Hour": HOURS.hour.astype(float), "Bikes": COUNTS}
    pd.DataFrame({"ID": np.arange(72) * 7, **columns}).to_parquet(tmp_path / "flow.parquet")
    assert_counts(read_series(tmp_path / "flow.parquet", Options()))


def test_sensors_that_are_named_like_parts_of_a_time_stay_sensors(read):
    days = pd.date_range("2022-05-01", periods=72)
    assert read(table("date,h,day,night", "{t:%F},3,4,{n}", days)).sensors == ["h", "day", "night"]
    assert read(table("Date,Hour,min,max", "{t:%F,%H},5,{n}")).sensors == ["min", "max"]
    assert read(table("date,route,time", "{t:%F},A,12", days) + "2022-05-01,B,9\n" * 72).sensors == ["A", "B"]


def test_an_hour_beside_full_times_is_not_added_to_them(read):
    rows = [
        f"{t},{t.hour},s{k},{k}"
        for t in pd.date_range("2022-05-01", periods=3, freq="5min")
        for k in range(210)
    ]
    series = read("\n".join(["time,hour,sensor,flow", *rows]))
    assert (series.values.shape, series.interval) == ((3, 210), pd.Timedelta("5min"))


@pytest.mark.parametrize(
    ("first", "last", "form"),
    [
        ("2001-01-01", "2015-02-01", "%m/%d/%y"),
        ("1999-12-01", "2000-02-01", "%d.%m.%y"),
        ("1967-11-01", "1970-02-01", "%d/%m/%y"),
        ("1968-11-01", "1969-02-01", "%y,%m,%d"),
    ],
)
def test_two_digit_years_over_any_span(first, last, form, read):
    days = pd.date_range(first, last)
    header = "Yr,Month,Day,Bikes" if "," in form else "Date,Bikes"
    text = "\n".join([header, *(days.strftime(form) + ",1")])
    assert_counts(read(text), days, [1] * len(days))


def test_a_week_of_each_year_is_not_taken_for_a_year_first(read):
    days = [pd.Timestamp(year, 5, day) for year in range(2005, 2020) for day in range(10, 17)]
    assert list(read("\n".join(["Date,Bikes", *(f"{day:%d/%m/%y},1" for day in days)])).clock) == days


@pytest.mark.parametrize("ending", ["\n", ""])
def test_cells_that_rows_leave_out_are_missing(ending, read, caplog):
    days = pd.date_range("2012-01-01", periods=72)
    closed = [7 if row in (30, 31) else np.nan for row in range(72)]
    tails = {30: ";7", 31: ";7", 40: ";"}
    rows = [f"{day:%d/%m/%Y};{COUNTS[row]}{tails.get(row, '')}" for row, day in enumerate(days)]
    text = "\n".join(["Date;Bridge;Closed street", *rows]) + ending
    series = read(text)
    assert (series.sensors, list(series.clock)) == (["Bridge", "Closed street"], list(days))
    np.testing.assert_array_equal(series.values, np.transpose([COUNTS, closed]))
    assert "69 rows, such as line 2, end early" in caplog.text
    with pytest.raises(UserError, match="line 74 has 1 cells"):
        read(text.strip() + "\n13/03/2012")


def test_one_short_row_is_damage(read):
    text = table("time,a,b", "{t},{n},1")
    with pytest.raises(UserError, match="line 2 has 2 cells"):
        read(text.replace(",1\n", "\n", 1))


@pytest.mark.parametrize("by", ["Junction", "DateTime"])
@pytest.mark.parametrize("ids", ["{DateTime:%Y%m%d%H}{Junction}", "r{row}", "{row}"])
def test_an_id_of_rows_is_no_sensor(by, ids, read):
    values = np.random.default_rng(0).integers(5, 90, (240, 4))
    times = pd.date_range("2015-11-01", periods=240, freq="h", name="DateTime")
    rows = (
        pd.DataFrame(values, times, [1, 2, 3, 4]).reset_index().melt("DateTime", None, "Junction", "Vehicles")
    )
    rows = rows.sort_values(by, kind="stable")
    rows["ID"] = [ids.format(row=row, **cells) for row, cells in enumerate(rows.to_dict("records"))]
    with pytest.raises(UserError, match=r"720 of its 960 rows.*dataset\.sensor_column.*'Junction'") as error:
        read(rows.to_csv(index=False))
    assert "duplicates" not in str(error.value)
    series = read(rows.to_csv(index=False), sensor_column="Junction")
    assert (series.sensors, series.values.tolist()) == (["1", "2", "3", "4"], values.tolist())
    assert read(rows.rename(columns={"Junction": "Site"}).to_csv(index=False)).digest() == series.digest()


def test_ids_of_more_sensors_than_first_rows_are_sensors(read):
    rows = [f"{time},{3 * k},{k}" for time in HOURS[:2] for k in range(300)]
    assert read("\n".join(["time,id,flow", *rows])).values.tolist() == [list(range(300))] * 2


def test_a_sensor_named_by_two_columns(read):
    text = table("time,station,direction,count", "{t},7,N,{n}\n{t},7,S,500")
    with pytest.raises(
        UserError, match=r"72 of its 144 rows.*columns of their ids in dataset\.sensor_column"
    ):
        read(text)
    series = read(text, sensor_column=["station", "direction"])
    assert (series.sensors, series.values.tolist()) == (["7 N", "7 S"], [[n, 500] for n in COUNTS])


@pytest.mark.parametrize(
    ("text", "settings", "warning"),
    [
        (
            table("Date,Slot,a", "{t:%F,%H},{n}"),
            {"duplicates": "first"},
            "duplicates=first drops.*68 of its 72",
        ),
        (table("Date,Slot,a", "{t:%F,%H},{n}"), {"resample": "1D"}, "resample=1D averages.*68 of its 72"),
        (table("time,a", "{t},{n}"), {"resample": "15min"}, "resample=15min: most intervals"),
        (table("time,a,b,c", "{t},{n},0,0"), {"missing": [0]}, r"missing=\[0\], most readings"),
    ],
    ids=["duplicates", "averages", "finer", "missing"],
)
def test_losing_much_of_a_file_is_a_warning(text, settings, warning, read, caplog):
    read(table("time,a", "{t},{n}") + f"{HOURS[0]},999\n", duplicates="first", missing=[0])
    assert not caplog.text
    read(text, **settings)
    assert re.search(warning, caplog.text)


def test_rows_that_gaps_keep_out_of_windows_are_a_warning(tmp_path, caplog):
    times = [*QUARTERS, *pd.date_range("2022-06-01", periods=100, freq="h")]
    (path := tmp_path / "flow.csv").write_text(table("time,a", "{t},{n}", times, range(172)))
    traffic_file(str(path), interval="15min", overlap=True)
    assert re.search(r"100 of the 172 rows .* in no window.*dataset\.resample", caplog.text)


def means_by_hand(rows, minutes):
    """Of (time, sensor, value), by the interval's start and the sensor."""
    groups = {}
    for time, sensor, value in rows:
        start = time.replace(minute=time.minute // minutes * minutes, second=0)
        groups.setdefault((start, sensor), []).append(value)
    return {key: sum(values) / len(values) for key, values in groups.items()}


@pytest.mark.parametrize("sensors", ["a", "abc"])
def test_irregular_times_are_resampled_as_the_message_advises(sensors, read):
    rng, rows = np.random.default_rng(0), []
    for sensor in sensors:
        times = HOURS[0] + pd.to_timedelta(rng.integers(60, 460, 72).cumsum(), unit="s")
        rows += [(time, sensor, count) for time, count in zip(times, COUNTS, strict=True)]
    frame = pd.DataFrame(rows, columns=["time", "sensor", "a"]).sample(frac=1, random_state=0)
    text = (frame.drop(columns="sensor") if sensors == "a" else frame).to_csv(index=False)
    with pytest.raises(UserError, match=r"set dataset\.resample=5min\.$"):
        read(text)
    series = read(text, resample="5min")
    found = pd.DataFrame(series.values, series.clock, series.sensors).stack().dropna().to_dict()
    assert found == means_by_hand(rows, 5)
    assert series.joined.all() and series.interval == pd.Timedelta("5min")


def test_resampling_fills_short_holes_and_keeps_long_ones_as_gaps(read):
    kept = [0, 7, 8, 16, 17]
    text = table("time,a", "{t},{n}", HOURS[kept], kept) + f"{HOURS[17]},17\n{HOURS[17]},20\n"
    series = read(text, resample="1h")
    np.testing.assert_array_equal(series.values[:, 0], [0, *[np.nan] * 6, 7, 8, 16, 18.5])
    assert list(series.clock) == [*HOURS[:9], *HOURS[16:18]]
    assert np.flatnonzero(~series.joined).tolist() == [8]


@pytest.mark.parametrize("zone", [None, "Europe/Berlin"])
def test_resampling_follows_the_local_clock(zone, read):
    times = pd.date_range("2022-10-29", periods=146, freq="30min", tz="Europe/Berlin")
    text = table("time,a", "{t},{n}", times, range(146))
    hourly, daily = (read(text, resample=interval, timezone=zone) for interval in ("1h", "1D"))
    assert hourly.values[:, 0].tolist() == [row + 0.5 for row in range(0, 146, 2)]
    assert list(hourly.clock) == list(times[::2].tz_localize(None)) and hourly.end == times[-2]
    assert daily.values[:, 0].tolist() == [23.5, 72.5, 121.5]
    assert hourly.joined.all() and daily.joined.all()


def test_a_file_without_timestamps_is_resampled(tmp_path):
    (path := tmp_path / "flow.csv").write_text("a\n" + "".join(f"{n}\n" for n in range(1, 200)))
    series = traffic_file(
        str(path), start="2022-05-01T00:05", interval="5min", resample="10min", overlap=True
    ).train.series
    assert series.values[:, 0].tolist() == [1, *(n + 0.5 for n in range(2, 200, 2))]
    assert (series.clock[0], series.has_timestamps) == (pd.Timestamp("2022-05-01"), False)


def test_the_settings_need_no_plus_and_count_only_when_set():
    stated = {"time_columns": ["Date", "Hour"], "time_format": "%d.%m.%Y %H", "resample": "2h"}
    typed = "dataset.time_columns=[Date,Hour]", "dataset.time_format='%d.%m.%Y %H'", "dataset.resample=2h"
    plain, changed = (job("dataset=traffic_file", *more).cfg for more in ((), typed))
    assert counted(changed) == counted(plain) | {f"dataset.{key}": value for key, value in stated.items()}
    assert counted(plain).keys().isdisjoint(f"dataset.{key}" for key in stated)
    assert "dataset.resample" in counted({"dataset": {"_target_": "mine.read", "resample": None}})


def daily(names):
    days = pd.date_range("2021-03-01", periods=30)
    return "\n".join([",".join(["Date", *names]), *(f"{day:%F}" + ",7" * len(names) for day in days)])


def hourly(cells):
    rows = zip(HOURS, [*cells, *range(99)], strict=False)
    return "\n".join(["time,a", *(f"{time},{cell}" for time, cell in rows)])


@pytest.mark.parametrize(
    "names",
    [
        [f"{hour}:00" for hour in range(6, 22)],
        ["7am", "8 AM"],
        [f"V{number:02}" for number in range(96)],
        [f"vol_{hour}_{hour + 1}" for hour in range(24)],
        [f"{hour:02}{minute:02}" for hour in range(24) for minute in (0, 30)],
        [*map(str, range(1, 49)), "Total"],
    ],
    ids=lambda names: names[0],
)
def test_a_column_for_each_time_of_day_is_no_sensor(names, read):
    with pytest.raises(UserError, match=r"a column for each time of day.*dataset\.interval=1D"):
        read(daily(names))
    assert read(daily(names), interval="1D").values.shape == (30, len(names))


@pytest.mark.parametrize(
    "names",
    [
        [str(400001 + 13 * number) for number in range(24)],
        [f"Station {3 + 7 * number}" for number in range(48)],
        [str(number) for number in range(1, 31)],
    ],
    ids=lambda names: names[0],
)
def test_numbered_sensors_with_a_reading_a_day_are_read(names, read):
    assert list(read(daily(names)).sensors) == names


@pytest.mark.parametrize(
    ("cells", "given", "markers"),
    [
        ([-1], [], [-1]),
        ([-999.0, -1], [], [-1, -999]),
        ([-999, -1], [-1], [-1, -999]),
        (["ERR", -1], ["ERR"], ["ERR", -1]),
        ([-999.9, -999.9], [], [-999.9]),
    ],
)
def test_a_negative_marker_is_no_reading(cells, given, markers, read):
    with pytest.raises(UserError, match=re.escape(f"'dataset.missing=[{','.join(map(str, markers))}]'")):
        read(hourly(cells), missing=given)
    assert np.isnan(read(hourly(cells), missing=markers).values).sum() == len(cells)
    values = read(hourly(cells), missing=given, allow_negative=True).values
    assert np.nanmin(values) == pytest.approx(markers[-1])


@pytest.mark.parametrize("text", [hourly([-1]), daily(["6:00", "7:00"])], ids=["marker", "times of day"])
def test_a_stored_run_reads_its_file_as_before(text, read):
    with earlier_defaults.applied(False, version=1):
        read(text)


def test_readings_that_can_be_negative_are_read(read):
    text = "\n".join(["time,a", *(f"{time},{number - 5}" for number, time in enumerate(HOURS))])
    assert read(text).values.min() == -5
