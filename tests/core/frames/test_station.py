"""Events, counts and pictures for labelling, under a model whose features are a picture's mean colour."""

import io
import os
import shutil
from collections import Counter
from contextlib import closing
from pathlib import Path

import numpy as np
import pytest
from PIL import ExifTags, Image

from sunfed.frames.judging import ServedModel
from sunfed.frames.pictures import SENT_PX, File
from sunfed.frames.station import Station
from sunfed.runtime.inputs import InputSpec
from sunfed.storage.frame_log import FrameLog
from sunfed.tensors import head
from sunfed.tensors.codec import CLASSES, pack_names

NOON_S = 1_800_000_000 // 3600 * 3600
COLOURS = {"red": (200, 40, 40), "green": (40, 200, 40), "blue": (40, 40, 200)}


def model(*classes):
    centres = np.array([COLOURS[name] for name in classes], np.float32)
    centres /= np.linalg.norm(centres, axis=1, keepdims=True)
    weights = {head.WEIGHT: 10 * centres, head.BIAS: np.zeros(len(classes), np.float32), CLASSES: pack_names(classes)}
    weights |= {head.CENTRES: centres, head.LEAST_COSINE: np.full(len(classes), 0.8, np.float32)}
    spec = InputSpec((3, 16, 16), (0, 0, 0), (1, 1, 1))
    return ServedModel(" ".join(classes), "generation", spec, lambda inputs: inputs.mean(axis=(2, 3)), weights)


@pytest.fixture
def log(tmp_path):
    with closing(FrameLog(tmp_path / "frames.sqlite")) as log:
        yield log


@pytest.fixture
def shoot(tmp_path):
    """Frames of one `scene` are near-copies, and those of different ones are unrelated."""
    random = np.random.default_rng(0)

    def shoot(colour, after_s, scene=None, camera="a", side_px=16, **saving):
        pattern = np.random.default_rng(scene or random.integers(1 << 30)).uniform(0.4, 1.2, (4, 4, 1))
        pixels = np.kron(pattern, np.ones((side_px // 4, side_px // 4, 1))) * COLOURS[colour]
        (path := tmp_path / camera / f"{random.integers(1 << 30)}.jpg").parent.mkdir(exist_ok=True)
        Image.fromarray((pixels + random.normal(0, 2, pixels.shape)).clip(0, 255).astype(np.uint8)).save(path, **saving)
        os.utime(path, (0, NOON_S + after_s))
        return File.read(str(path), NOON_S + 1e6)

    return shoot


def counted(log, files=(), served=None, room_bytes=1e6):
    station, served = Station(log, 10, room_bytes), served or model("red", "green")
    station.judge_again(served)
    assert all(prediction.label for prediction in station.add(served, files))
    return {hour_s - NOON_S: by_class for hour_s, by_class in log.counts_after(0).hours}


def test_a_burst_counts_once_in_any_order_and_however_often_it_is_entered(log, shoot):
    burst = [shoot("red", at_s, scene=1) for at_s in (0, 1, 2, 3, 4)]
    others = [shoot("red", 600, scene=1), shoot("red", 2, scene=1, camera="b"), shoot("green", 3600)]
    for file in [burst[3], *others, *burst, *burst]:
        found = counted(log, [file])
    assert found == {0: {"red": 3}, 3600: {"green": 1}}


def test_unrelated_pictures_that_are_copied_in_at_once_are_not_a_burst(log, shoot):
    assert counted(log, [shoot("red", at / 1000) for at in range(20)]) == {0: {"red": 20}}


def test_an_animal_in_one_frame_of_its_burst_is_counted(log, shoot):
    counted(log, [shoot("green", 60 * minute) for minute in range(30)])
    burst = [shoot(colour, 3600 + at_s, scene=1) for at_s, colour in enumerate(["green", "red", "green"])]
    assert counted(log, [it._replace(camera_s=it.taken_s) for it in burst])[3600] == {"red": 1}


def test_a_visit_in_a_time_lapse_is_an_event_of_its_own(log, shoot):
    frames = [shoot("red" if 40 <= at < 46 else "green", 5 * at, scene=1) for at in range(80)]
    assert counted(log, frames)[0]["red"] == 1


def test_a_new_head_replaces_the_counts_of_only_the_hours_that_it_changes(log, shoot):
    assert counted(log, [shoot("blue", 0), shoot("red", 3600)]) == {0: {"unknown": 1}, 3600: {"red": 1}}
    sent = log.counts_after(0).upto
    assert counted(log, served=model("red", "green", "blue")) == {0: {"blue": 1}, 3600: {"red": 1}}
    assert log.counts_after(sent).hours == ((NOON_S, {"blue": 1}),)


def test_counts_outlast_the_features_that_make_room(log, shoot, monkeypatch):
    monkeypatch.setattr("sunfed.frames.station.SLAB", 4)
    for at in range(10):
        counted(log, [shoot("blue", 60 * at)], room_bytes=1)
    assert counted(log, served=model("red", "blue")) == {0: {"unknown": 6, "blue": 4}}


def picked(log, count, served=None):
    sent = log.last_number("pictures")
    Station(log, 10, 1e6).pick(served or model("red", "green"), count, sent)
    return [log.picture_after(number)[1] for number in range(sent, log.last_number("pictures"))]


def test_a_stranger_is_asked_about_first_and_never_two_frames_of_one_burst(log, shoot):
    bursts = ["red"] * 12 + ["green"] * 6 + ["blue"] * 2
    counted(log, [shoot(colour, 60 * at + it, scene=at + 1) for at, colour in enumerate(bursts) for it in range(3)])
    first = picked(log, 5)
    assert (first[0].reason, bursts[int(first[0].taken_s - NOON_S) // 60]) == ("unlike", "blue")
    every = first + picked(log, 100)
    assert Counter(int(it.taken_s - NOON_S) // 60 for it in every) == Counter(range(len(bursts)))
    assert not log.has_unasked()


def test_the_random_pictures_do_not_depend_on_what_the_model_found_hard(tmp_path, shoot):
    files, drawn = [shoot(list(COLOURS)[at % 3], 60 * at) for at in range(60)], []
    for served in model("red", "green"), model("blue", "green"):
        with closing(FrameLog(tmp_path / served.model)) as log:
            counted(log, files, served)
            drawn.append({it.key for it in picked(log, 60, served) if it.reason == "random"})
    assert drawn[0] == drawn[1] != set()


def test_a_picture_leaves_small_upright_and_without_its_metadata(log, shoot):
    exif = Image.Exif()
    exif[ExifTags.Base.Model] = "secret camera"
    counted(log, [shoot("red", 0, side_px=1200, exif=exif, comment="secret place", icc_profile=b"secret profile")])
    (picture,) = picked(log, 1)
    assert b"secret" not in picture.data and Image.open(io.BytesIO(picture.data)).size == (SENT_PX, SENT_PX)


def test_a_file_that_has_taken_a_frames_name_is_not_sent_for_it(log, shoot):
    counted(log, [frame := shoot("red", 0)])
    os.replace(shoot("green", 60).path, frame.path)  # noqa: PTH105
    assert picked(log, 1) == []


@pytest.mark.parametrize("rotate", [shutil.move, shutil.copyfile])
def test_a_frame_that_a_script_puts_elsewhere_is_counted_once_and_can_be_sent(log, shoot, tmp_path, rotate):
    counted(log, [frame := shoot("red", 0)])
    (tmp_path / "old").mkdir()
    moved = rotate(frame.path, tmp_path / "old" / Path(frame.path).name)
    Path(frame.path).unlink(missing_ok=True)
    assert picked(log, 1) == []
    assert counted(log, [File.read(str(moved), NOON_S + 1e6)]) == {0: {"red": 1}}
    assert log.has_unasked() and len(picked(log, 1)) == 1


def test_a_frame_that_is_moved_after_its_features_have_gone_is_counted_once(log, shoot, monkeypatch):
    monkeypatch.setattr("sunfed.frames.station.SLAB", 2)
    frames = [shoot("red", 60 * at) for at in range(10)]
    counted(log, frames, room_bytes=1)
    assert counted(log, [it._replace(path=f"{it.path}.1.jpg") for it in frames], room_bytes=1) == {0: {"red": 10}}


def test_near_copies_are_one_event_even_if_the_model_tells_them_apart(log, shoot):
    served, features = model("red", "green"), np.array(list(COLOURS.values()), np.float32)
    served = served._replace(forward=lambda _: features)
    found = counted(log, [shoot("red", at / 1000, scene=1) for at in range(3)], served)
    assert sum(found[0].values()) == 1


def test_a_time_lapse_of_one_scene_is_an_event_every_half_hour(log, shoot):
    frame = shoot("green", 0)
    frames = [frame._replace(taken_s=NOON_S + at_s, path=f"{at_s}.jpg") for at_s in range(0, 3700, 10)]
    assert counted(log, frames) == {0: {"green": 2}, 3600: {"green": 1}}


def test_the_work_for_a_frame_does_not_grow_with_the_log(log, shoot, monkeypatch):
    monkeypatch.setattr("sunfed.storage.frame_log.MOST_VOTES", 10)
    frame, work = shoot("green", 0), []
    for start in 0, 200:
        frames = [frame._replace(taken_s=NOON_S + at / 100, path=f"{at}.jpg") for at in range(start, start + 200)]
        counted(log, frames[:-1])
        steps = []
        log._db.set_progress_handler(lambda steps=steps: steps.append(1), 1)
        counted(log, frames[-1:])
        log._db.set_progress_handler(None, 1)
        work.append(len(steps))
    assert work[0] == work[1]


def test_a_clock_that_was_never_set_gives_way_to_one_that_was(shoot):
    assert File.read(shoot("red", 5).path, now_s=30).taken_s == NOON_S + 5
    exif = Image.Exif()
    exif[ExifTags.Base.DateTime] = "2027:01:15 08:00:00"
    path = shoot("red", 20 - NOON_S, exif=exif).path
    assert File.read(path, now_s=30).taken_s == File.read(path, NOON_S + 1e6).taken_s == 1_800_000_000
