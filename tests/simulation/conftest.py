import pytest

from simulation.harness.world import miniature


@pytest.fixture(autouse=True)
def _miniature():
    with miniature():
        yield
