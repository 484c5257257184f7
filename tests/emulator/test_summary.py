from importlib.resources import files

import pytest

from sunfed.protocol.history import Round
from sunfed_emulator import api
from sunfed_emulator.fleet.results import rounds_to_target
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


def test_rounds_for_new_labels_do_not_count_towards_the_target():
    same = {"offers": 0, "invited": 0, "updates": 0, "adopted": True, "by_class": {}, "score": None}
    works = ("labels", "statistics", "labels", "head", "labels")
    rounds = [Round(number=at, work=work, accuracy=at / 10, **same) for at, work in enumerate(works, 1)]
    assert [rounds_to_target(rounds, target) for target in (0.1, 0.4, 0.9)] == [0, 2, None]
