import pytest

from machines.world import miniature


@pytest.fixture(autouse=True)
def _miniature():
    with miniature():
        yield
