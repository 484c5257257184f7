"""Reading the coordinator's own pictures, and a worker's view of classes that were renamed."""

import shutil

import pytest
from PIL import Image

from sunfed.config.classes import ClassSettings
from sunfed.config.review import Origin
from sunfed.config.task import TaskSettings, WorkerConfig
from sunfed.data.dataset import key_of
from sunfed.errors import DataUnavailable
from sunfed.learning.jobs.runner import JobRunner
from sunfed.protocol.jobs import Labels, ReadLabels, ScanData
from sunfed.storage.blobs import Blobs
from sunfed_coordinator.aggregation.publishing import publish, publish_pretrained
from support.served_models import CPU
from support.tiny_models import write_images


@pytest.fixture
def desk(pictures, shared_engine, tmp_path):
    it, blobs = pictures(), Blobs(tmp_path / "blobs")
    root = write_images(tmp_path / "data", train=4, test=0, classes=("red", "green", "blue"), seed=3)
    task = TaskSettings(name="folder", data=str(root))
    runner = JobRunner(WorkerConfig(task=task, compute=CPU.changed(precision="float32"), folder=str(tmp_path)), blobs)
    runner.context.engine = shared_engine
    backbone = publish_pretrained(blobs, it.job[2](), int8=False).held()
    adopted = publish(blobs, {name: values for name, values in it.model.items() if not name.startswith("backbone.")})

    def read(before=None, **classes):
        job = ReadLabels(card=it.card, backbone=backbone, adopted=(backbone, adopted.held()), before=before or Labels())
        return runner.run(job.changed(classes=ClassSettings(**classes)))

    return root, read, runner


def sent(root, colour, to, reason="random"):
    """Make a picture of this colour into one that a node has sent."""
    path = min((root / "train" / colour).glob("3-*"))
    (root / to).mkdir(parents=True, exist_ok=True)
    return path.rename(
        root / to / Origin("north_1", "20270101T000000Z", reason).file_name(key_of(path.read_bytes()), ".png")
    ).name


def test_the_folders_are_the_truth_and_random_pictures_score_their_site(desk):
    root, read, runner = desk
    first = read().labels
    assert first.by_class == {"red": 4, "green": 4, "blue": 4} and read(first).labels == first
    sent(root, "red", "train/red")
    sent(root, "green", "train/red")  # a mistake of the model's, as far as the folders go
    sent(root, "green", "train/owl")  # too rare to be kept for the score
    waiting = sent(root, "blue", "review/north_1", "unsure")
    result = read(first)
    assert result.labels.by_class == {"red": 3, "green": 2, "blue": 3, "owl": 1}
    assert result.guesses == {waiting: "blue"} and result.labels.content != first.content
    assert result.labels.spot_checks == {"north_1": {"red": (2, 1)}}

    merged = {"rename": {"green": "blue"}, "drop": ["owl"]}
    assert read(result.labels, **merged).labels.by_class == {"red": 3, "blue": 5}
    scanned = runner.run(ScanData(classes=ClassSettings(**merged)))
    assert (set(scanned.classes), scanned.samples) == ({"red", "blue"}, 10)

    shutil.rmtree(root / "train")
    with pytest.raises(DataUnavailable, match="Mount its disk"):
        read(first)
    (root / "train").mkdir()
    assert read(first).labels.statistics is None


def test_a_second_look_of_a_class_lowers_its_limit_and_a_lone_oddity_does_not(desk):
    root, read, _ = desk
    write_images(root, train=12, test=0, classes=("red",), seed=4)
    usual = read().labels.least_cosines.get("red", 1)
    odd = root / "train/blue/3-0000.png"
    odd = odd.rename(root / "train/red/odd.png")
    assert read().labels.least_cosines.get("red", 1) == pytest.approx(usual, abs=0.03)
    Image.open(odd).point(lambda value: value + 1).save(odd.with_name("odd-too.png"))
    assert read().labels.least_cosines["red"] < min(usual, 1) - 0.05
