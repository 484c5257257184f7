from contextlib import closing

import pytest

from power.fakes import Pty


@pytest.fixture
def pty(tmp_path):
    with closing(Pty(tmp_path / "ttyUSB0")) as device:
        yield device
