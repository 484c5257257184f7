"""Each format, written from one known day at a site in UTC-5, must give that day back."""

import csv
import json
import os
import re
from datetime import datetime, timedelta
from pathlib import Path

import numpy as np
import pytest

from sunfed_emulator.solar import ReaderSettings
from sunfed_emulator.solar.trace import describe, read_trace
from support.solar_files import DAY_W, DAY_WH, hours, read, table

AIR_C = 21.5
HOUR = timedelta(hours=1)
ROWS = hours(3)
UTC = [(at + 5 * HOUR, w) for at, w in ROWS]


def tmy2():
    rows = (f" {at:%y%m%d}{at.hour + 1:02}{0:08}{w:04}{'?':0<46}0215A7" for at, w in ROWS)
    return "\n".join([" 12844 WEST PALM BEACH        FL  -5 N 26 41 W  80  6     6", *rows])


def tmy3():
    header = '1,"A, B",NC,-5.0,36.1,-79.9,273\nDate (MM/DD/YYYY),Time (HH:MM),GHI (W/m^2),GHI source,Dry-bulb (C)'
    return table(((f"{at:%m/%d/%Y}", f"{at.hour + 1:02}:00", w, 1, AIR_C) for at, w in ROWS), header)


def epw(rows=ROWS, comment="", minute=60):
    header = f"LOCATION,A,-,-,-,-,36.1,-79.9,-5.0,273\nCOMMENTS 2,{comment}\nDATA PERIODS,1,1,Data,Sunday, 1/ 1,12/31"
    cells = ((at.year, at.month, at.day, at.hour + 1, minute, "?", AIR_C, *[0] * 6, w, 0) for at, w in rows)
    return table(cells, header)


def nsrdb():
    header = (
        "Source,Latitude,Longitude,Time Zone,Local Time Zone\nNSRDB,36.1,-60.5,0,-5\n"
        "Year,Month,Day,Hour,Minute,Clearsky GHI,GHI,Temperature"
    )
    return table(((at.year, at.month, at.day, at.hour, 30, 999, w, AIR_C) for at, w in UTC), header)


def pvgis():
    header = "Longitude (decimal degrees): -75.000\nIrradiance Time Offset (h): 0.5\nmonth,year\n6,2023\n"
    rows = ((f"{at:%Y%m%d:%H%M}", AIR_C, w, 3) for at, w in UTC)
    return table(rows, header + "time(UTC),T2m,G(h),Gd(h)") + "\nT2m: 2-m air temperature\nPVGIS (c) EU, 2001-2025"


def pvgis_components():
    rows = ((f"{at:%Y%m%d:%H}30", w / 2, w / 4, w / 4, AIR_C) for at, w in UTC)
    return table(rows, "Longitude (decimal degrees):\t-75.000\ntime,Gb(i),Gd(i),Gr(i),T2m")


def pvgis_json():
    rows = [{"time": f"{at:%Y%m%d:%H}30", "P": w, "G(i)": 1, "T2m": AIR_C} for at, w in UTC]
    inputs = {"location": {"longitude": -75}, "pv_module": {"peak_power": 2.0}}
    return json.dumps({"inputs": inputs, "outputs": {"hourly": rows}})


def pvwatts():
    header = "DC System Size (kW):,2,,,\nMonth,Day,Hour,Ambient Temperature (C),AC System Output (W)"
    return table([*((at.month, at.day, at.hour, AIR_C, w) for at, w in ROWS), ("Totals", "", "", 9, 9)], header)


def surfrad():
    ends = [(at + HOUR, w) for at, w in UTC]
    rows = (f" {at:%Y %j %m %d %H %M} 0.0 90.0 {w or -1.8} 0{' 0.0 0' * 14} {AIR_C} 0" for at, w in ends)
    return "\n".join([" Penn State", "   40.72  77.93 376 m version 1", *rows])


def open_meteo():
    header = (
        "latitude,longitude,utc_offset_seconds\n36.1,-75.2,0\n\ntime,temperature_2m (°F),shortwave_radiation (W/m²)"
    )
    return table(((f"{at + HOUR:%Y-%m-%dT%H:%M}", 70.7, w) for at, w in UTC), header)


def open_meteo_json():
    columns = {
        "time": [f"{at + HOUR:%Y-%m-%dT%H:%M}" for at, _ in ROWS],
        "shortwave_radiation": [w for _, w in ROWS],
        "temperature_2m": [AIR_C] * len(ROWS),
    }
    return json.dumps({"longitude": -75.2, "utc_offset_seconds": -18000, "hourly": columns})


def logger_json():
    rows = [{"date": f"{at + HOUR} EDT-0400", "value": w / 1000 or None, "air_c": AIR_C} for at, w in ROWS]
    rows[0]["date"] = f"{ROWS[0][0]} EST-0500"
    return json.dumps({"energy": {"unit": "kWh", "values": rows}}, indent=1)


GHI = "kWh/m2 GHI"
MADE = [
    (tmy2(), "TMY2", GHI),
    (tmy3(), "TMY3", GHI),
    (epw(), "EPW", GHI),
    (epw(minute=0), "EPW", GHI),
    (epw(UTC, "Irradiance Time Offset (h):-0.5"), "EPW from PVGIS", GHI),
    (nsrdb(), "NSRDB", GHI),
    (pvgis(), "PVGIS CSV", GHI),
    (pvgis_components(), "PVGIS CSV", "kWh/m2 plane of array"),
    (pvgis_json(), "PVGIS JSON", "Wh"),
    (pvwatts(), "PVWatts", "Wh"),
    (surfrad(), "SURFRAD", GHI),
    (open_meteo(), "Open-Meteo CSV", GHI),
    (open_meteo_json(), "Open-Meteo JSON", GHI),
    (logger_json(), "logger JSON", "Wh"),
]


def european(text):
    if text.startswith("{"):
        return text
    return re.sub(r"(?<=\d)\.(?=\d)", ",", text.replace(",", ";"))


def other_dates(text):
    text = re.sub(r"(\d{4})-(\d\d)-(\d\d)[T ]", r"\3.\2.\1 ", text)
    text = re.sub(r"\b(\d\d)/(\d\d)/(\d{4})", r"\3-\1-\2", text)
    return re.sub(r"(\d{4})(\d\d)(\d\d):(\d\d)(\d\d)", r"\1/\2/\3 \4:\5", text)


def blank_rows(text):
    return "\n".join(line + "\n" if index % 7 == 1 else line for index, line in enumerate(text.split("\n")))


RESAVED = {
    "as published": lambda text: text,
    "semicolons and decimal commas": european,
    "title": lambda text: f"Roof, 2nd export\n\n{text}",
    "blank rows": blank_rows,
    "dates": other_dates,
    "capitals": lambda text: text if text.startswith("{") else text.upper(),
    "Windows": lambda text: "\ufeff" + text.replace("\n", "\r\n"),
    "all at once": lambda text: "\ufeffRoof\r\n" + blank_rows(other_dates(european(text))).replace("\n", "\r\n"),
}


@pytest.mark.parametrize(("text", "name", "unit"), MADE, ids=[name for _, name, _ in MADE])
@pytest.mark.parametrize("resave", RESAVED.values(), ids=RESAVED)
def test_a_format_gives_local_hours(tmp_path, text, name, unit, resave):
    trace = read(tmp_path, resave(text))
    facts = describe(trace)
    assert (facts["format"], facts["unit"], facts["rows"], facts["step_minutes"]) == (name, unit, 72, 60)
    assert facts["first_day"].endswith("06-11")
    assert facts["gaps"] == []
    assert trace.total_wh == pytest.approx(3 * DAY_WH)
    np.testing.assert_allclose(trace.days.power, [DAY_W] * 3, atol=1e-6)
    np.testing.assert_allclose(trace.days.air_c, AIR_C)


@pytest.mark.parametrize("text", [pvwatts(), pvgis_json()], ids=["PVWatts", "PVGIS"])
def test_a_modelled_system_states_its_size(tmp_path, text):
    assert read(tmp_path, text).rated_w == 2000


@pytest.mark.parametrize(
    "text", [epw().replace(",800,", ",9999,", 1), surfrad().replace(" 800 0", " 800 1", 1)], ids=["EPW", "SURFRAD"]
)
def test_a_value_marked_as_missing_is_a_gap(tmp_path, text):
    assert describe(read(tmp_path, text))["gaps"] == [["2023-06-11 12:00", "2023-06-11 13:00"]]


def test_quarter_hours_in_epw(tmp_path):
    lines = [line for minute in (15, 30, 45, 60) for line in epw(minute=minute).splitlines()[3:]]
    trace = read(tmp_path, "\n".join(epw([]).splitlines() + lines))
    np.testing.assert_allclose(trace.days.power, [np.repeat(DAY_W, 4)] * 3)


@pytest.mark.parametrize("splice", [timedelta(), 7 * HOUR], ids=["at midnight", "at midnight UTC"])
def test_months_from_different_years_make_one_year(tmp_path, splice):
    rows = [(at.replace(year=2012 - 4 * ((at + splice).month % 3)), w) for at, w in hours(365, "2001-01-01")]
    facts = describe(read(tmp_path, table(rows)))
    assert (facts["days"], facts["first_day"], facts["gaps"]) == (365, "01-01", [])


@pytest.mark.parametrize("leap_day", [True, False])
def test_a_leap_year_may_leave_out_its_leap_day(tmp_path, leap_day):
    rows = [row for row in hours(366, "2020-01-01") if leap_day or row[0].date() != datetime(2020, 2, 29).date()]
    facts = describe(read(tmp_path, table(rows)))
    assert (facts["days"], facts["gaps"]) == (365 + leap_day, [])


REAL = Path(os.environ.get("SUNFED_TEST_DATA", "unset"), "solar")
needs_real = pytest.mark.skipif(not REAL.is_dir(), reason="SUNFED_TEST_DATA is not set")
EXPECTED = list(csv.DictReader((REAL / "expected.csv").read_text().splitlines())) if REAL.is_dir() else []


@needs_real
@pytest.mark.parametrize("expected", EXPECTED, ids=lambda row: row["file"])
@pytest.mark.parametrize("resave", ["as published", "all at once"])
def test_real_files(tmp_path, expected, resave):
    facts = describe(read(tmp_path, RESAVED[resave]((REAL / expected["file"]).read_text())))
    for key in ("rows", "step_minutes", "missing", "unit"):
        assert str(facts[key]) == expected[key]
    assert facts["total"] == pytest.approx(float(expected["total"]), rel=1e-3)
    assert facts["gaps"] == []


@needs_real
@pytest.mark.parametrize(
    ("site", "raw", "first"),
    [
        ("phoenix", "psm3_phoenix_tmy.csv", 0),
        ("greensboro", "tmy3_greensboro.csv", 0),
        ("miami", "tmy2_miami.tm2", 0),
        ("brisbane", "nsrdb_himawari_brisbane_2013.csv", 0),
        ("jutland", "openmeteo_jutland_2023.csv", 1),
    ],
)
def test_real_files_match_their_local_time_conversions_hour_by_hour(site, raw, first):
    power_w = read_trace(REAL / f"site_{site}.csv", ReaderSettings()).days.power
    light = read_trace(REAL / raw, ReaderSettings()).days.power[first : first + 365]
    np.testing.assert_allclose(light * power_w.sum() / light.sum(), power_w, atol=0.001)


@needs_real
@pytest.mark.parametrize(
    ("name", "reader", "light", "air", "air_scale"),
    [
        ("tmy2_miami.tm2", "read_tmy2", "GHI", "DryBulb", 0.1),
        ("pvgis_tmy_piedmont.epw", "read_epw", "ghi", "temp_air", 1),
        ("surfrad_alamosa_2016-01-01.dat", "read_surfrad", "ghi", "temp_air", 1),
    ],
)
def test_fixed_columns_agree_with_pvlib(tmp_path, name, reader, light, air, air_scale):
    from pvlib import iotools

    from sunfed_emulator.solar.readings import read_rows
    from sunfed_emulator.solar.sheet import find_sheet

    path = tmp_path / name
    path.write_text("".join((REAL / name).read_text().splitlines(keepends=True)[:500]))
    theirs, _ = getattr(iotools, reader)(str(path))
    with path.open() as file:
        ours = read_rows(find_sheet(file), ReaderSettings())
    np.testing.assert_allclose(ours.values, theirs[light])
    np.testing.assert_allclose(ours.air_c, theirs[air] * air_scale)
