import numpy as np
import pytest

from sunfed.config.task import TaskSettings, WorkerConfig
from sunfed.data import neighbours
from sunfed.data.dataset import Arrays
from sunfed.data.sample_index import TRAIN, VALIDATION, SampleIndex
from sunfed.data.tasks import open_task


def assert_events_are_whole(samples, events, least_groups):
    assert len(set(zip(events, samples.groups, strict=True))) == len(set(events))
    assert len(set(zip(events, samples.splits, strict=True))) == len(set(events))
    assert len(set(samples.groups)) >= least_groups
    assert set(samples.labels[samples.splits == VALIDATION]) == set(samples.labels)


def samples_of(data):
    rows = np.arange(len(data.labels))
    return SampleIndex().extended(data, rows, (0.1, 0.1)).samples(data, rows)


@pytest.mark.parametrize("shuffled", [False, True])
@pytest.mark.parametrize("frame_s", [None, 1, 60])
def test_a_burst_or_time_lapse_stays_on_one_side_whatever_its_names_and_times(camera, frame_s, shuffled):
    names = camera.random.permutation(240) if shuffled else np.arange(240)
    for event in range(24):
        scene = camera.scene()
        for frame in range(10):
            time_s = frame_s and 600 * event + frame_s * frame
            camera.save("abc"[event // 8], camera.frame(scene), event, time_s, f"{names[10 * event + frame]:03}")
    assert_events_are_whole(*camera.scan()[1:], least_groups=22)


def test_a_long_time_lapse_of_changing_scenes_is_cut_between_them(camera):
    for event in range(6):
        scene = camera.scene()
        for frame in range(90):
            camera.save("ab"[event // 3], camera.frame(scene), event, 60 * (90 * event + frame))
    assert_events_are_whole(*camera.scan()[1:], least_groups=6)


@pytest.mark.parametrize("classes", [1, 3])
@pytest.mark.parametrize("gap_s", [0.05, 1])
def test_different_files_that_were_copied_together_are_not_a_burst(camera, classes, gap_s):
    for number in range(180):
        camera.save("abc"[number * classes // 180], camera.frame(camera.scene()), number, gap_s * number)
    _, samples, _ = camera.scan()
    assert len(set(samples.groups)) >= 165 and np.bincount(samples.splits).tolist() == [144, 18, 18]


@pytest.mark.parametrize("timed", [False, True])
def test_a_class_of_one_burst_is_all_kept_for_training(camera, timed):
    for event in range(9):
        scene = camera.scene()
        for frame in range(24):
            camera.save(f"species-{event}", camera.frame(scene, 2), event, 3600 * event + frame if timed else None)
    _, samples, _ = camera.scan()
    assert len(set(samples.groups)) == 9 and not samples.splits.any()


@pytest.mark.parametrize("name", ["{event:03}_{frame:03}", "clip {event:02} ({frame})", "{event:02}{frame}"])
def test_a_track_whose_ends_look_different_is_followed_by_its_names(camera, name):
    for event in range(24):
        scene = camera.scene(64)
        for frame in range(10):
            pixels = camera.frame(scene[:, 2 * frame :], 0)
            camera.save("ab"[event // 12], pixels, event, name=name.format(event=event, frame=frame))
    assert_events_are_whole(*camera.scan()[1:], least_groups=18)


def test_a_series_of_names_holds_an_odd_frame_but_does_not_join_unrelated_pictures(camera):
    for event in range(12):
        scene = camera.scene()
        for frame in range(8):
            camera.save("a", camera.frame(scene if frame else camera.scene()), event, name=f"{event:02}_{frame}")
            camera.save("b", camera.frame(camera.scene()), 100 + 8 * event + frame, name=f"{event:02}_{frame}")
    assert_events_are_whole(*camera.scan()[1:], least_groups=104)


@pytest.mark.parametrize("cameras", [1, 4])
@pytest.mark.parametrize("timed", [False, True])
def test_a_fixed_cameras_background_does_not_join_its_pictures(camera, cameras, timed):
    backgrounds = [camera.scene() for _ in range(cameras)]
    for number in range(240):
        scene, label = backgrounds[number % 80 * cameras // 80].copy(), number // 80
        if label or not timed:  # only their times tell empty frames from copies
            top, left = camera.random.integers(8, 32, 2)
            scene[top : top + 8, left : left + 8] = camera.random.integers(256, size=3)
        camera.save("abc"[label], camera.frame(scene, 0), number, 7200 * number if timed else None)
    _, samples, events = camera.scan()
    assert_events_are_whole(samples, events, least_groups=190)
    assert np.bincount(samples.groups).max() <= 8


def test_a_held_out_sample_of_an_old_index_goes_to_training_if_it_is_a_near_copy(camera):
    for event in range(40):
        scene = camera.scene()
        for _ in range(2 if event < 10 else 1):
            camera.save("a", camera.frame(scene, 0), event)
    index, _, events = camera.scan()
    splits = (np.arange(50) % 3).astype(np.int8)
    old = SampleIndex.unpack({"stamps": index.stamps, "keys": index.keys, "times_s": index.times_s, "splits": splits})
    opened = old.samples(camera.data(), np.arange(50))
    assert opened.splits.tolist() == splits.tolist() and len(set(opened.groups)) == 50
    index, samples, _ = camera.scan(old)
    assert samples.splits.tolist() == np.where(np.isin(events, events[splits == TRAIN]), TRAIN, splits).tolist()
    assert len(set(samples.groups)) == 40 and index.extended(camera.data(), np.arange(50), (0.1, 0.1)) is index


@pytest.mark.parametrize(
    ("sizes", "counts"), [([1, 1], [1, 1]), ([30, 6], [30, 6]), ([8] * 3, [16, 8]), ([20] + [1] * 80, [80, 10, 10])]
)
def test_a_class_of_several_groups_is_trained_and_validated_on_different_ones(camera, sizes, counts):
    for event, size in enumerate(sizes):
        scene = camera.scene()
        for frame in range(size):
            camera.save("a", camera.frame(scene), event, 3600 * event + frame)
    assert np.bincount(camera.scan()[1].splits).tolist() == counts


@pytest.mark.parametrize("name", ["digits", "urban"])
def test_a_table_is_independent_samples_and_a_flood_of_its_near_copies_is_few(name):
    data = open_task(WorkerConfig(task=TaskSettings(name=name), folder="")).load("train")
    assert len(set(samples_of(data).groups)) >= 0.99 * len(data.labels)
    sources = np.arange(600) % 12
    flood = data.inputs[sources] + np.random.default_rng(0).normal(0, 0.05, (600, data.inputs.shape[1]))
    assert samples_of(Arrays(data.classes, data.labels[sources], flood)).groups.tolist() == sources.tolist()


def test_near_copies_of_large_arrays_are_found():
    random, sources = np.random.default_rng(0), np.arange(300) % 20
    inputs = random.random((20, 3, 15, 15))[sources] + random.normal(0, 0.02, (300, 3, 15, 15))
    assert samples_of(Arrays("ab", sources % 2, inputs)).groups.tolist() == sources.tolist()


@pytest.mark.parametrize("features", [2, 20])
def test_a_feature_with_a_large_unit_does_not_make_near_copies(features):
    labels = np.arange(400) % 2
    inputs = np.random.default_rng(0).normal(size=(400, features))
    inputs[:, 0] += 1000 * labels
    assert len(set(samples_of(Arrays("ab", labels, inputs)).groups)) >= 380


def test_the_search_finds_near_copies_among_many_leaves():
    random = np.random.default_rng(0)
    points = np.tile(random.normal(size=(3000, 30)), (2, 1)) + random.normal(0, 0.05, (6000, 30))
    one, other = neighbours.search(points.astype(np.float32), np.zeros(6000, int), 1).pairs
    assert (other - one == 3000).all() and len(one) >= 2970
