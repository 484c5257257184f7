import pytest

import tiny_models
from sunfed.errors import InputError
from sunfed.learning.splitting import split
from sunfed.task import TaskSettings


def test_each_image_goes_to_one_board_and_the_test_images_to_the_coordinator(tmp_path):
    data = tiny_models.write_images(tmp_path / "data", train=6, test=2)
    task = TaskSettings(name="folder", data=str(data))
    assert [summary for _, summary in split(task, 2, 0, tmp_path / "out")] == [
        "12 images of 2 classes",
        "12 images of 2 classes",
        "8 images of 4 classes",
    ]
    copies = sorted(path.parts[-3:] for path in (tmp_path / "out").glob("*/*/*/*"))
    assert copies == sorted(path.parts[-3:] for path in data.glob("*/*/*"))
    with pytest.raises(InputError, match="already holds files"):
        list(split(task, 2, 0, tmp_path / "out"))
