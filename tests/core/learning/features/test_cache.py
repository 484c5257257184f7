import numpy as np
import pytest

from sunfed.data.sample_index import Samples
from sunfed.learning.features.cache import FeatureCache
from sunfed.learning.features.source import FeatureSource

ROWS = np.arange(6)
KEYS = np.random.default_rng(0).integers(1 << 63, size=6, dtype=np.uint64)
FEATURES = np.random.default_rng(0).standard_normal((6, 2)).astype(np.float16)


def read_all(root, rows=ROWS):
    """Return the features as a new process gets them, and how many it had to compute."""
    source = FeatureSource(lambda rows: [(rows, FEATURES[rows].astype("f"))], FeatureCache(root, "g", 2, 1e6))
    found = np.full((len(rows), 2), np.nan)
    for at, features in source.slabs(Samples(rows, KEYS[rows], labels=rows, splits=rows, groups=rows)):
        found[at] = features
    return found.tolist(), source.computed


def test_no_flipped_bit_reaches_a_reader_and_only_its_segment_is_computed_again(tmp_path):
    read_all(tmp_path, ROWS[:2]), read_all(tmp_path)
    files = {path: path.read_bytes() for path in sorted(tmp_path.glob("g/*"))}
    first = min(files)
    for place in range(len(files[first])):
        for path in tmp_path.glob("g/*"):
            path.unlink()
        for path, data in files.items():
            path.write_bytes(data)
        damaged = bytearray(files[first])
        damaged[place] ^= 1 << place % 8
        first.write_bytes(damaged)
        found, computed = read_all(tmp_path)
        assert found == FEATURES.tolist() and computed in (1, 2)  # a damaged key costs only its own row
        assert read_all(tmp_path) == (FEATURES.tolist(), 0)


@pytest.mark.parametrize(("last", "computed"), [(FEATURES[-1, -1], 0), (np.nan, 6), (np.inf, 6)])
def test_a_segment_of_release_0_2_0_is_used_unless_a_value_is_not_finite(tmp_path, last, computed):
    stored = FEATURES.copy()
    stored[-1, -1] = last
    (tmp_path / "g").mkdir()
    (tmp_path / "g" / "00000001").write_bytes(b"SFF1" + KEYS.tobytes() + stored.tobytes())
    assert read_all(tmp_path) == (FEATURES.tolist(), computed)
