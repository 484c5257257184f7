"""Differences of one bit a weight, and the first backbone in INT8."""

from contextlib import suppress

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays

from sunfed.errors import PeerError
from sunfed.tensors import codec, deltas

seeded = settings(derandomize=True, deadline=None, max_examples=60)


@st.composite
def matrices(draw):
    """Matrices and kernels whose rows differ in size by up to a million."""
    shape = draw(arrays.array_shapes(min_dims=2, max_dims=4, max_side=7))
    random = np.random.default_rng(draw(st.integers(0, 2**32)))
    return (random.normal(size=shape).T * 10 ** random.uniform(-6, 0, shape[0])).T.astype(np.float32)


def rows(tensor):
    return tensor.reshape(len(tensor), -1)


def send(delta, residual):
    """Return what arrives, and the sender's new residual."""
    model = {"w": np.zeros_like(delta)}
    update, residual = deltas.make_update(model, {"w": delta}, {}, "sign", residual)
    return next(deltas.read_update(codec.decode(codec.encode(update)), model)).values, residual


@seeded
@given(matrices())
def test_signs_arrive_with_each_rows_mean_size_and_the_rest_is_owed(delta):
    arrived, residual = send(delta, {})
    assert np.array_equal(np.sign(arrived), np.sign(delta))
    ratios = np.abs(rows(arrived)) / np.abs(rows(delta)).mean(axis=1, keepdims=True)
    assert ratios.min() > 0.707 and ratios.max() < 1.415
    assert np.array_equal(residual["w"], delta - arrived)


def test_a_row_that_did_not_move_stays_put():
    arrived, _ = send(np.array([[0, 0, 0], [1, -1, 1]], np.float32), {})
    assert arrived.tolist() == [[0, 0, 0], [1, -1, 1]]


@seeded
@given(matrices())
def test_error_feedback_delivers_a_steady_change_with_a_bounded_lag(delta):
    total, residual = np.zeros(delta.shape), {}
    for _ in range(100):
        arrived, residual = send(delta, residual)
        total += arrived
    np.testing.assert_allclose(total + residual["w"], 100 * delta, atol=1e-3 * np.abs(delta).max())
    assert np.linalg.norm(total - 100 * delta) < 0.15 * np.linalg.norm(100 * delta)


@seeded
@given(matrices())
def test_repeated_patches_close_in_on_the_exact_model(exact):
    published, distances = {"w": np.zeros_like(exact)}, [np.linalg.norm(exact)]
    for _ in range(60):
        patch = codec.decode(codec.encode(deltas.make_patch(published, {"w": exact}, "sign")))
        published = deltas.apply_patch(published, patch)
        distances.append(np.linalg.norm(exact - published["w"]))
    assert np.diff(distances).max() <= 1e-6 * distances[0]  # no patch makes it worse, but for float32's rounding
    assert distances[-1] < 0.05 * distances[0]


def test_a_weight_takes_one_bit_on_the_wire_both_ways_and_biases_stay_exact():
    random = np.random.default_rng(0)
    shapes = {"w": (128, 128, 3, 3), "b": (128,)}
    old, new = ({name: random.standard_normal(shapes[name], np.float32) for name in shapes} for _ in range(2))
    update, patch = deltas.make_update(old, new, {}, "sign", {})[0], deltas.make_patch(old, new, "sign")
    assert all(1 <= 8 * len(codec.encode(sent)) / old["w"].size < 1.1 for sent in (update, patch))
    assert np.array_equal(update["b"], new["b"] - old["b"])
    assert np.array_equal(deltas.apply_patch(old, patch)["b"], new["b"])


@pytest.mark.parametrize(
    "damage",
    [
        {"w": np.zeros(1, np.uint8)},
        {"w": np.zeros(3, np.uint8)},
        {"w": np.zeros((2, 1), np.uint8)},
        {"w": np.zeros(2, np.int8)},
        {"w": np.zeros((3, 5), np.float32)},
        {"w@step": None},
        {"w@step": np.ones(3, np.float32)},
        {"w@step": np.ones((1, 1), np.float32)},
        {"w@step": np.ones((3, 5), np.float32)},
        {"w@step": np.ones((3, 1), np.float64)},
        {"w@step": np.full((3, 1), np.nan, np.float32)},
        {"w@step": np.full((3, 1), np.inf, np.float32)},
        {"w@kept0": np.array([0, 1], np.int32)},
        {"count": np.zeros(1, np.uint8), "count@step": np.ones((), np.float32)},
    ],
)
def test_an_ill_shaped_update_is_refused(damage):
    model = {"w": np.zeros((3, 5), np.float32), "count": np.array(4)}
    update = deltas.make_update(model, {"w": model["w"] + 1}, {}, "sign", {})[0]
    assert len(list(deltas.read_update(update, model))) == 1
    with pytest.raises(PeerError):
        list(deltas.read_update({name: it for name, it in (update | damage).items() if it is not None}, model))


def scaled(**tensors):
    return codec.SCALED_HEADER + codec.encode({name.replace("_", "@"): it for name, it in tensors.items()})


@seeded
@given(matrices())
def test_a_scaled_model_opens_as_floats_within_half_a_step(weight):
    values, scale = deltas.on_int8_grid(weight)
    model = codec.decode(scaled(w=values, w_scale=scale, b=weight))
    assert model.keys() == {"w", "b"} and model["w"].dtype == np.float32
    assert np.array_equal(model["b"], weight)
    assert (np.abs(rows(model["w"] - weight)).max(axis=1) <= np.abs(rows(weight)).max(axis=1) / 127).all()


@seeded
@given(matrices(), st.data())
def test_a_damaged_blob_of_signs_or_scaled_values_raises_nothing_but_peer_error(weight, data):
    model, (values, scale) = {"w": np.zeros_like(weight)}, deltas.on_int8_grid(weight)
    signs = codec.encode(deltas.make_update(model, {"w": weight}, {}, "sign", {})[0])
    for whole in (signs, scaled(w=values, w_scale=scale)):
        at = data.draw(st.integers(0, len(whole) - 1))
        with pytest.raises(PeerError):
            codec.decode(whole[:at])
        flipped = whole[:at] + bytes([whole[at] ^ data.draw(st.integers(1, 255))]) + whole[at + 1 :]
        with suppress(PeerError), np.errstate(all="ignore"):
            for change in deltas.read_update(codec.decode(flipped), model):
                assert change.values.shape == weight.shape and np.isfinite(change.values).all()


@pytest.mark.parametrize(
    "blob",
    [
        scaled(w_scale=np.ones((3, 1), np.float32)),
        scaled(w=np.ones((3, 5), np.int8), w_scale=np.ones((4, 1), np.float32)),
        scaled(w=np.ones((3, 5), np.int8), w_scale=np.ones((9, 3, 5), np.float32)),
        codec.SCALED_HEADER + scaled(w=np.ones(3, np.int8)),
    ],
    ids=["no values", "other rows", "more axes", "nested"],
)
def test_an_ill_shaped_scaled_model_is_refused(blob):
    with pytest.raises(PeerError):
        codec.decode(blob)
