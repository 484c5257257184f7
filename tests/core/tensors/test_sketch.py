import numpy as np
import pytest

from sunfed.errors import PeerError
from sunfed.tensors import codec
from sunfed.tensors.moments import Moments
from sunfed.tensors.sketch import Sketch

NAMES = ("a", "b")


def moments_of(samples, width, factors=6):
    """A few strong factors over noise, in features whose scales span six orders of magnitude."""
    random, labels = np.random.default_rng(0), np.arange(samples) % 2
    shared = random.normal(size=(samples, factors)) @ random.normal(size=(factors, width))
    features = (shared + 0.3 * random.normal(size=(samples, width)) + labels[:, None]) * np.logspace(-3, 3, width)
    return Moments.of(features, labels, NAMES)


def covariance(sketch):
    return sketch.directions.T @ sketch.directions + np.diag(sketch.rest)


def test_it_comes_back_from_the_wire_as_it_left():
    sketch = Sketch.of(moments_of(400, 100), groups=np.array([7, 900]))
    back = Sketch.unpack(codec.decode(codec.encode(sketch.pack())), 100)
    assert (back.classes, back.counts.tolist(), back.groups.tolist()) == (NAMES, [200, 200], [7, 200])
    assert back.means == pytest.approx(sketch.means, rel=1e-6)
    deviation = np.sqrt(sketch.variance())
    assert np.abs((covariance(back) - covariance(sketch)) / np.outer(deviation, deviation)).max() < 2e-3
    assert back.weights().tolist() == [7 * 12, 200]


@pytest.mark.parametrize(("samples", "width"), [(32, 100), (400, 100), (4000, 20)])
def test_its_directions_never_claim_more_variance_than_there_is_and_its_diagonal_is_exact(samples, width):
    moments = moments_of(samples, width)
    sketch, exact = Sketch.of(moments), moments.scatter() / samples
    deviation = np.sqrt(exact.diagonal())
    left = (exact - sketch.directions.T @ sketch.directions) / np.outer(deviation, deviation)
    assert np.linalg.eigvalsh(left).min() > -1e-3
    assert sketch.variance() == pytest.approx(exact.diagonal(), rel=1e-3)


def test_its_directions_find_the_strong_factors():
    moments = moments_of(400, 100)
    sketch, exact = Sketch.of(moments), moments.scatter() / 400
    scale = np.outer(*[np.sqrt(exact.diagonal())] * 2)
    assert np.linalg.norm((covariance(sketch) - exact) / scale) < 0.02 * np.linalg.norm(exact / scale)


@pytest.mark.parametrize(("samples", "width", "rank"), [(31, 100, 0), (159, 100, 4), (4000, 100, 64), (2000, 20, 20)])
def test_each_direction_rests_on_32_samples_and_there_are_few(samples, width, rank):
    random = np.random.default_rng(0)
    sketch = Sketch.of(Moments.of(random.normal(size=(samples, width)), np.arange(samples) % 2, NAMES))
    assert len(sketch.directions) == rank


def test_drawn_features_have_its_means_and_covariance():
    sketch = Sketch.of(moments_of(400, 8, factors=2))
    drawn, deviation = sketch.draw(np.ones(20_000, int), np.random.default_rng(0)), np.sqrt(sketch.variance())
    assert np.abs((drawn.mean(axis=0) - sketch.means[1]) / deviation).max() < 0.03
    assert np.abs((np.cov(drawn.T) - covariance(sketch)) / np.outer(deviation, deviation)).max() < 0.04


def test_a_node_whose_data_is_all_gone_sends_empty_statistics():
    back = Sketch.unpack(codec.decode(codec.encode(Sketch.of(Moments.empty(5)).pack())), 5)
    assert back.classes == () and not back.variance().any()


@pytest.mark.parametrize(("name", "factor"), [("products", np.nan), ("sums", np.inf), ("counts", 0)])
def test_the_exact_sums_of_release_0_2_0_are_read_unless_they_are_spoilt(name, factor):
    moments = moments_of(400, 8)
    sent = moments.pack()
    assert Sketch.unpack(sent, 8).variance() == pytest.approx(Sketch.of(moments).variance(), rel=1e-3)
    with pytest.raises(PeerError, match="NaN, infinity or a count"):
        Sketch.unpack(sent | {name: sent[name] * factor}, 8)
