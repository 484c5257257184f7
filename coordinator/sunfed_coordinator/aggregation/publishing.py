"""Makes tensors into a version that nodes can fetch, whole or as a patch of the one before."""

from sunfed.storage.blobs import Blobs
from sunfed.tensors import codec, deltas
from sunfed.tensors.codec import CLASSES, Tensors
from sunfed_coordinator.state.versions import Patch, Version, worth_keeping


def read(blobs: Blobs, digest: str) -> Tensors:
    return codec.decode(blobs.read(digest))


def write(blobs: Blobs, arrays: Tensors) -> str:
    """Write what no node fetches."""
    return blobs.put(codec.encode(arrays, compress=False)).digest


def publish(blobs: Blobs, exact: Tensors, before: Version | None = None, int8: bool = False) -> Version:
    """With `int8` the published model is only near `exact`, and the next patch makes up the difference."""
    published, patches = exact, tuple[Patch, ...]()
    if before:
        old = read(blobs, before.whole.digest)
        patch = deltas.make_patch(old, exact, int8)
        published = deltas.apply_patch(old, patch) if int8 else exact
        patches = (*before.patches, Patch(base=before.model, blob=blobs.put(codec.encode(patch))))
    whole = blobs.put(codec.encode(published))
    return Version(
        model=codec.fingerprint(published),
        whole=whole,
        exact=whole.digest if exact is published else write(blobs, exact),
        classes=tuple(codec.unpack_names(published[CLASSES])) if CLASSES in published else (),
        patches=worth_keeping(patches, whole),
    )
