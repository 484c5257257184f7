"""Makes tensors into a version that nodes can fetch, whole or as a patch of the one before."""

import numpy as np

from sunfed.protocol.model_card import Precision
from sunfed.storage.blobs import Blobs
from sunfed.tensors import codec, deltas
from sunfed.tensors.codec import CLASSES, Tensors
from sunfed.tensors.sketch import Sketch
from sunfed_coordinator.state.progress import Aggregate
from sunfed_coordinator.state.versions import Patch, Version, worth_keeping

LARGE_LAYER_VALUES = 1 << 16
SHORTCUT_STEPS = 12  # of one bit a weight, which weigh about as much as their exact sum


def read(blobs: Blobs, digest: str) -> Tensors:
    return codec.decode(blobs.read(digest))


def read_statistics(blobs: Blobs, digest: str, job: Aggregate) -> Sketch:
    """A node that is away cannot follow a class's new name, so its statistics are renamed here."""
    return Sketch.unpack(read(blobs, digest), job.card.features).renamed(job.trial.classes)


def write(blobs: Blobs, arrays: Tensors) -> str:
    """Write what no node fetches."""
    return blobs.put(codec.encode(arrays, compress=False)).digest


def publish(blobs: Blobs, exact: Tensors, before: Version | None = None, precision: Precision = "exact") -> Version:
    """If its patch is rounded, the published model is only near `exact`, and the next patch makes up the difference."""
    published, patches = exact, tuple[Patch, ...]()
    if before:
        old = read(blobs, before.whole.digest)
        if precision != "exact":  # a layer that is new would travel in full
            exact = exact | {
                name: np.multiply(*deltas.on_int8_grid(exact[name]))
                for name in exact.keys() - old.keys()
                if exact[name].ndim == 2
            }
        patch = deltas.make_patch(old, exact, precision)
        published = deltas.apply_patch(old, patch) if precision != "exact" else exact
        patches = (*before.patches, Patch(base=before.model, blob=blobs.put(codec.encode(patch))))
    whole = blobs.put(codec.encode(published))
    return Version(
        model=codec.fingerprint(published),
        whole=whole,
        exact=whole.digest if exact is published else write(blobs, exact),
        classes=tuple(codec.unpack_names(published[CLASSES])) if CLASSES in published else (),
        patches=worth_keeping(patches, whole),
    )


def publish_pretrained(blobs: Blobs, backbone: Tensors, int8: bool) -> Version:
    """With `int8` its large layers are rounded for good, which halves every node's first download."""
    if not int8:
        return publish(blobs, backbone)
    packed = dict(backbone)
    for name, tensor in backbone.items():
        if tensor.dtype == np.float32 and tensor.ndim in (2, 4) and tensor.size >= LARGE_LAYER_VALUES:
            packed[name], packed[f"{name}@scale"] = deltas.on_int8_grid(tensor)
    whole = blobs.put(data := codec.SCALED_HEADER + codec.encode(packed))
    return Version(model=codec.fingerprint(codec.decode(data)), whole=whole, exact=whole.digest, classes=())


def with_shortcut(blobs: Blobs, version: Version, start: Version) -> Version:
    """Add one exact patch from `start`, once the steps since then have grown many."""
    since = [patch.base for patch in version.patches]
    if start.model in since[-SHORTCUT_STEPS:]:
        return version
    patch = deltas.make_patch(read(blobs, start.whole.digest), read(blobs, version.whole.digest), "exact")
    return version.changed(shortcut=Patch(base=start.model, blob=blobs.put(codec.encode(patch))))
