"""Differences between models: a node's update, and the patch that brings a node's copy up to date.

Only matrices and kernels are ever rounded to INT8. Biases, BatchNorm buffers and integers are small and stay exact.
Entries that describe a tensor are named `tensor@what`.
"""

from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np

from sunfed.errors import PeerError
from sunfed.tensors.codec import Tensors

Kept = Mapping[int, np.ndarray]  # axis -> the rising indices along it that pruning left


class Change(NamedTuple):
    """One tensor of an update: `values` belong at `where` in the full tensor."""

    name: str
    values: np.ndarray
    where: Any


def make_update(
    before: Tensors, after: Tensors, kept: Mapping[str, Kept], int8: bool, residual: Tensors
) -> tuple[Tensors, Tensors]:
    """Return the update for the tensors in `after`, and the residual: rounding error to send with the next one."""
    update: Tensors = {}
    residual = dict(residual)
    for name, trained in after.items():
        shape, axes = before[name].shape, kept.get(name, {})
        where = _index(shape, axes)
        delta = np.asarray(trained - before[name][where])
        update |= {f"{name}@kept{axis}": indices.astype(np.int32) for axis, indices in axes.items()}
        if int8 and _roundable(delta):
            owed = residual[name].copy() if _fits(residual, name, shape) else np.zeros(shape, np.float32)
            delta += owed[where]
            update |= _round(name, delta)
            owed[where] = delta - _values(update, name)
            residual[name] = owed
        else:
            update[name] = delta
    return update, residual


def read_update(update: Tensors, model: Tensors) -> Iterator[Change]:
    """Yield an update's changes, or raise PeerError if it does not fit the model."""
    for name in _names(update):
        if name not in model:
            raise PeerError(f"the model has no tensor {name!r}")
        shape = model[name].shape
        kept = {axis: update[f"{name}@kept{axis}"] for axis in range(len(shape)) if f"{name}@kept{axis}" in update}
        for axis, indices in kept.items():
            rising = indices.dtype == np.int32 and indices.ndim == 1 and (indices[1:] > indices[:-1]).all()
            if not (rising and indices.size and indices[0] >= 0 and indices[-1] < shape[axis]):
                raise PeerError(f"the kept indices of {name!r} do not rise within 0 to {shape[axis] - 1}")
        values = _values(update, name)
        expected = tuple(len(kept[axis]) if axis in kept else length for axis, length in enumerate(shape))
        if values.shape != expected or values.dtype != model[name].dtype or values.dtype == np.uint8:
            raise PeerError(f"{name!r} is {values.dtype} {values.shape}, not {model[name].dtype} {expected}")
        if not np.isfinite(values).all():
            raise PeerError(f"{name!r} holds NaN or infinity")
        yield Change(name, values, _index(shape, kept))


def make_patch(old: Tensors, new: Tensors, int8: bool) -> Tensors:
    """Return what turns `old` into `new` or, with `int8`, nearly so. Unchanged tensors are left out."""
    patch: Tensors = {f"{name}@gone": np.zeros(0, np.uint8) for name in old.keys() - new.keys()}
    for name, tensor in new.items():
        if not _fits(old, name, tensor.shape) or old[name].dtype != tensor.dtype:
            patch[name] = tensor
        elif int8 and _roundable(tensor):
            if (delta := tensor - old[name]).any():
                patch |= _round(name, delta)
        elif (flipped := _bits(tensor) ^ _bits(old[name])).any():
            patch[f"{name}@xor"] = flipped  # exact, and mostly zero bits
    return patch


def apply_patch(old: Tensors, patch: Tensors) -> Tensors:
    """Gives the same bits on every machine: one float32 product and one sum, both rounded as IEEE 754 says."""
    new = dict(old)
    for key, entry in patch.items():
        name, _, what = key.partition("@")
        if what == "gone":
            del new[name]
        elif what == "xor":
            new[name] = (_bits(old[name]) ^ entry).view(old[name].dtype).reshape(old[name].shape)
        elif not what:
            new[name] = old[name] + _values(patch, name) if f"{name}@scale" in patch else entry
    return new


def is_statistic(name: str) -> bool:
    """BatchNorm's buffers describe the data, so they take no momentum and count in no norm."""
    return name.endswith(("running_mean", "running_var", "num_batches_tracked"))


def _names(tensors: Tensors) -> list[str]:
    return sorted(name for name in tensors if "@" not in name)


def _fits(tensors: Tensors, name: str, shape: tuple[int, ...]) -> bool:
    return name in tensors and tensors[name].shape == shape


def _bits(tensor: np.ndarray) -> np.ndarray:
    return np.ascontiguousarray(tensor).reshape(-1).view(np.uint8)


def _index(shape: tuple[int, ...], kept: Kept) -> Any:
    if not kept:
        return ...
    return np.ix_(*(kept[axis] if axis in kept else np.arange(shape[axis]) for axis in range(max(kept) + 1)))


def _roundable(tensor: np.ndarray) -> bool:
    return tensor.ndim >= 2 and tensor.dtype == np.float32 and tensor.size > 0


def _round(name: str, delta: np.ndarray) -> Tensors:
    """Symmetric INT8 with a scale for each output channel."""
    scale = np.abs(delta).max(axis=tuple(range(1, delta.ndim)), keepdims=True) / np.float32(127)
    scale = np.maximum(scale, np.finfo(np.float32).tiny)
    return {name: np.rint(delta / scale).astype(np.int8), f"{name}@scale": scale}


def _values(tensors: Tensors, name: str) -> np.ndarray:
    values, scale = tensors[name], tensors.get(f"{name}@scale")
    if scale is None:
        return values
    if values.dtype != np.int8 or scale.shape != (*values.shape[:1], *[1] * (values.ndim - 1)):
        raise PeerError(f"the scale of {name!r} does not fit its values")
    return values.astype(np.float32) * scale
