import pytest

from simulation.world import miniature


@pytest.fixture(autouse=True)
def _miniature():
    with miniature():
        yield
