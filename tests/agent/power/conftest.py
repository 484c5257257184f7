from contextlib import closing

import pytest

from support.fake_devices import Pty


@pytest.fixture
def pty(tmp_path):
    with closing(Pty(tmp_path / "ttyUSB0")) as device:
        yield device
