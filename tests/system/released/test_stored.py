"""What a release stored must open in every later one.

Each archive is an emulated run of two nodes, made by the release in its name and interrupted after three rounds. It
holds that release's settings, blobs, history, and the state of a coordinator and of nodes. Add one for each release.
"""

import csv
import shutil
from pathlib import Path

import pytest

from sunfed.protocol.history import Round
from sunfed.storage.store import Store
from sunfed_coordinator.saved_model import load_adopted
from sunfed_emulator import api


@pytest.mark.parametrize("archive", sorted(Path(__file__).parent.glob("run-*.zip")), ids=lambda path: path.stem)
def test_a_run_of_an_earlier_release_opens_and_goes_on(tmp_path, archive):
    shutil.unpack_archive(archive, tmp_path)
    before = [row.record for row in Store(tmp_path, read_only=True).history(Round)]
    assert len(before) == 3 and load_adopted(tmp_path)[0].task == "urban"
    summary = api.emulate(tmp_path / "settings.toml", tmp_path)
    with (tmp_path / "rounds.csv").open() as file:
        rounds = [(int(row["round"]), row["work"]) for row in csv.DictReader(file)]
    assert rounds[:3] == [(row.number, row.work) for row in before]
    assert [number for number, _ in rounds] == list(range(1, summary["rounds"] + 1))
    assert summary["accuracy"] > max(0.8, before[-1].accuracy)
