from importlib.resources import files

import pytest

from sunfed_emulator import api
from sunfed_emulator.summary import caveats

BOTH_KINDS = pytest.mark.parametrize("task", ["digits", "none"])
SHORT = {"transport": "memory", "days": 2, "fleet.nodes": 2}


@BOTH_KINDS
def test_joules_are_called_measured_only_as_far_as_they_are(tmp_path, task):
    assumed = (files("sunfed_data") / "profiles" / "orin-nano.toml").read_text(encoding="utf-8")
    (tmp_path / "board.toml").write_text(assumed.replace('source = "assumed"', 'source = "measured"'), encoding="utf-8")
    settings = SHORT | {"task.name": task, "fleet.profile": [tmp_path / "board.toml", "orin-nano"]}
    assert "the assumed and measured cost table" in caveats(api.emulate("demo", tmp_path / "run", settings))[0]


@BOTH_KINDS
@pytest.mark.parametrize(("start", "notes"), [("01-10", 1), ("07-10", 0)])
def test_frost_is_named_once_when_it_stops_the_charging(tmp_path, task, start, notes):
    settings = SHORT | {"task.name": task, "solar": {"latitude_deg": 55, "start": start}}
    assert sum("took no charge" in note for note in caveats(api.emulate("demo", tmp_path, settings))) == notes
