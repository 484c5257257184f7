"""The sun that a run gets, from a file or made up."""

import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from sunfed.config.loader import parse_overrides, validate
from sunfed.errors import InputError
from sunfed.units import DAY_S
from sunfed_emulator.hardware.replay import ReplaySettings
from sunfed_emulator.solar import SolarSettings, suns
from sunfed_emulator.solar.synthetic import clear_sky_w_m2
from support.solar_files import DAY_W, DAY_WH, hours, save, table


def daily_wh(sun):
    return np.reshape(sun.power_w, (-1, round(DAY_S / sun.step_s))).sum(axis=1) * sun.step_s / 3600


def from_file(folder, text, days, warmup_days=0, **settings):
    return suns(SolarSettings(trace=str(save(folder, text)), **settings), 1, days, warmup_days, 0)[0]


def used_days(folder, count, days, warmup_days, first="2023-01-01", **settings):
    """Day n of the file has n + 1 times the known day's energy."""
    text = table((at, w * (index // 24 + 1)) for index, (at, w) in enumerate(hours(count, first)))
    sun = from_file(folder, text, days, warmup_days, **settings)
    assert sun.begin_s == -warmup_days * DAY_S
    return [round(wh / DAY_WH) - 1 for wh in daily_wh(sun)]


def test_a_year_wraps_round(tmp_path):
    assert used_days(tmp_path, 365, 365, 30, start="01-01") == [*range(335, 365), *range(365), 0, 1]
    assert used_days(tmp_path, 365, 365, 1, start="06-01") == [*range(150, 365), *range(153)]


def test_a_year_and_a_bit_wraps_by_a_year(tmp_path):
    assert used_days(tmp_path, 400, 400, 2) == [363, 364, *range(400), 35, 36]


def test_a_trace_as_long_as_the_run_is_mirrored_beyond_its_ends(tmp_path):
    assert used_days(tmp_path, 4, 4, 2) == [1, 0, 0, 1, 2, 3, 3, 2]
    assert used_days(tmp_path, 1, 1, 3) == [0] * 6


@pytest.mark.parametrize(("count", "days", "start"), [(4, 5, None), (4, 4, "01-02"), (365, 366, None)])
def test_a_short_trace_needs_repeat(tmp_path, count, days, start):
    with pytest.raises(InputError, match=r"solar\.repeat"):
        used_days(tmp_path, count, days, 0, start=start)
    first = start is not None
    assert used_days(tmp_path, count, days, 0, start=start, repeat=True) == [
        (first + n) % count for n in range(days + 2)
    ]


def test_start(tmp_path):
    assert used_days(tmp_path, 400, 1, 0, start="2024-01-03")[0] == 367
    with pytest.raises(InputError, match=r"2023-01-01 to 2023-01-04.*solar\.start=2023-01-01"):
        used_days(tmp_path, 4, 1, 0, start="06-01")


@pytest.mark.parametrize(
    ("column", "settings", "expected_wh"),
    [
        ("solar_w", {}, DAY_WH),
        ("solar_w", {"daily_wh": 100}, 100),
        ("ghi", {"daily_wh": 100}, 100),
        ("ghi", {"panel_w": 50}, DAY_WH * 0.05),
        ("ghi", {}, 275),
    ],
)
def test_scale(tmp_path, column, settings, expected_wh):
    sun = from_file(tmp_path, table(hours(3), f"time,{column}"), 3, **settings)
    np.testing.assert_allclose(daily_wh(sun), expected_wh)
    assert any("61 W is assumed" in note for note in sun.notes) == (expected_wh == 275)


def test_what_cannot_be_scaled_is_refused(tmp_path):
    with pytest.raises(InputError, match=r"unknown size.*solar\.daily_wh"):
        from_file(tmp_path, table(hours(3)), 3, panel_w=50)
    with pytest.raises(InputError, match="no sunlight"):
        from_file(tmp_path, table((at, 0) for at, _ in hours(3)), 3, daily_wh=100)
    with pytest.raises(InputError, match="no whole day"):
        from_file(tmp_path, table(hours(0.5)), 1, repeat=True)


def test_a_scale_given_with_set_replaces_the_scenario_s():
    def load(table, *assignments):
        return validate(ReplaySettings, {"solar": table}, Path("a.toml"), parse_overrides(assignments)).solar

    assert load({"daily_wh": 275}, "solar.panel_w=60") == SolarSettings(panel_w=60)
    assert load({"panel_w": 60}, "solar.daily_wh=275") == SolarSettings(daily_wh=275)
    assert load({"daily_wh": 275, "start": "06-01"}, "solar.daily_wh=", "solar.start=") == SolarSettings()
    with pytest.raises(InputError, match="both"):
        load({"daily_wh": 275, "panel_w": 60})


def test_gaps_are_dark_only_on_request(tmp_path):
    text = table(row for index, row in enumerate(hours(3)) if index != 36)
    with pytest.raises(InputError, match=r"1 h .*2023-06-12 12:00.*solar\.gaps"):
        from_file(tmp_path, text, 3)
    assert from_file(tmp_path, text, 3, gaps="typical").power_w[36] == pytest.approx(DAY_W[12])
    assert from_file(tmp_path, text, 3, gaps="dark").power_w[36] == 0
    in_warm_up = from_file(tmp_path, text, 1, 1, start="06-13")
    assert in_warm_up.power_w[12] == pytest.approx(DAY_W[12])
    assert "filled from nearby days" in in_warm_up.notes[-1]


def test_air_follows_the_days(tmp_path):
    text = table(((at, w, at.day) for at, w in hours(3)), "time,solar_w,air_c")
    assert list(from_file(tmp_path, text, 1, 1, start="06-12").air_c)[12::24] == [11, 12, 13, 13]


def test_each_node_has_its_source(tmp_path):
    path = str(save(tmp_path, table(hours(3))))
    one, dark, made, same = suns(SolarSettings(trace=(path, "none", "synthetic", path)), 4, 3, 0, 0)
    assert one is same
    assert not any(dark.power_w)
    assert made.step_s == 600
    with pytest.raises(InputError, match="2 files for 3 nodes"):
        suns(SolarSettings(trace=(path, path)), 3, 3, 0, 0)


def test_a_file_is_read_without_heavy_imports(tmp_path):
    code = (
        "import sys; from sunfed_emulator.solar import *; suns(SolarSettings(trace=sys.argv[1]), 1, 3, 1, 0);"
        "sys.exit(bool({'pandas', 'pvlib'} & set(sys.modules)))"
    )
    subprocess.run([sys.executable, "-c", code, save(tmp_path, table(hours(3)))], check=True)


@pytest.mark.parametrize("cloudiness", [0, 0.3, 0.7])
def test_synthetic_sun_has_the_mean_asked_for(cloudiness):
    (sun,) = suns(SolarSettings(daily_wh=200, cloudiness=cloudiness), 1, 3650 - 2, 0, 0)
    assert daily_wh(sun).mean() == pytest.approx(200, rel=0.05 if cloudiness else 1e-6)
    assert min(sun.power_w) == 0


@pytest.mark.parametrize("latitude_deg", [50, -50])
def test_synthetic_seasons(latitude_deg):
    summer, winter = (
        suns(SolarSettings(start=start, latitude_deg=latitude_deg), 1, 30, 0, 0)[0]
        for start in ("06-05", "12-05")[:: 1 if latitude_deg > 0 else -1]
    )
    assert daily_wh(summer).mean() > 3 * daily_wh(winter).mean()
    assert np.mean(summer.air_c) > np.mean(winter.air_c) + 10


def test_clear_sky_at_the_equator_at_the_equinox():
    day = clear_sky_w_m2(np.array([80]), 0)[0]
    assert day.max() == pytest.approx(1098 * np.exp(-0.059), rel=1e-3)
    assert list(np.flatnonzero(day > 1)[[0, -1]]) == [36, 107]  # 06:00 to 18:00


def test_synthetic_weather_depends_on_seed_node_and_date_only():
    def fleet(start="06-01", nodes=2, seed=0):
        return [daily_wh(sun) for sun in suns(SolarSettings(start=start), nodes, 60, 0, seed)]

    first, second = fleet()
    np.testing.assert_array_equal(first, fleet(nodes=1)[0])
    np.testing.assert_allclose(first[20:], fleet("06-21")[0][:-20])
    assert not np.allclose(first, fleet(seed=1)[0])
    assert 0.4 < np.corrcoef(first, second)[0, 1] < 0.99
