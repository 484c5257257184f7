"""FedAvg in NumPy, where each weight is averaged over the nodes that held it."""

from collections.abc import Iterable, Sequence

import numpy as np

from sunfed import deltas, tensors
from sunfed.blobs import Blobs
from sunfed.errors import PeerError
from sunfed.records import Blob
from sunfed.tensors import CLASSES, HEAD_BIAS, HEAD_WEIGHT, Tensors
from sunfed_coordinator.versions import Patch, Revise, Revised, Version, worth_keeping


class Average:
    """Takes one update at a time, so memory does not grow with the number of nodes."""

    def __init__(self, model: Tensors) -> None:
        self._model = model
        self._sums: Tensors = {}
        self._whole_weights: dict[str, float] = {}
        self._pruned_weights: Tensors = {}

    def add(self, update: Tensors, weight: float) -> None:
        """Add all of an update or, with PeerError, none of it."""
        for name, values, where in list(deltas.read_update(update, self._model)):
            shape = self._model[name].shape
            if name not in self._sums:
                self._sums[name] = np.zeros(shape, np.result_type(values.dtype, np.float32))
            self._sums[name][where] += weight * values
            if where is ...:
                self._whole_weights[name] = self._whole_weights.get(name, 0.0) + weight
            else:
                self._pruned_weights.setdefault(name, np.zeros(shape, np.float32))[where] += weight

    def deltas(self) -> Tensors:
        means = {}
        for name, total in self._sums.items():
            weights = self._whole_weights.get(name, 0.0) + self._pruned_weights.get(name, 0.0)
            mean = np.divide(total, weights, out=np.zeros_like(total), where=weights > 0)
            dtype = self._model[name].dtype
            means[name] = np.asarray(mean if dtype.kind == "f" else np.rint(mean), dtype)
        return means


def with_classes(model: Tensors, classes: Iterable[str]) -> Tensors:
    """Append a row of zeros for each class that the model lacks."""
    known = tensors.unpack_names(model[CLASSES])
    new = sorted(set(classes) - set(known))
    if not new:
        return model
    rows = {name: np.zeros((len(new), *model[name].shape[1:]), np.float32) for name in (HEAD_WEIGHT, HEAD_BIAS)}
    grown = {name: np.concatenate([model[name], zeros]) for name, zeros in rows.items()}
    return model | grown | {CLASSES: tensors.pack_names(known + new)}


def revise(job: Revise, blobs: Blobs) -> Revised:
    base = job.base
    exact = tensors.decode(blobs.read(base.digest if isinstance(base, Blob) else base.exact))
    average, refused = Average(exact), {}
    for part in sorted(job.parts, key=lambda part: part.node):  # float sums depend on their order
        try:
            average.add(tensors.decode(blobs.read(part.update)), part.weight)
        except (PeerError, FileNotFoundError) as error:
            refused[part.node] = str(error)[:500]
    revised = exact | {name: np.asarray(exact[name] + delta) for name, delta in average.deltas().items()}
    revised = with_classes(revised, job.classes)
    if isinstance(base, Blob):
        return Revised(version=_version(revised, revised, (), blobs), refused=refused)
    old = exact if base.exact == base.whole.digest else tensors.decode(blobs.read(base.whole.digest))
    patch = deltas.make_patch(old, revised, job.int8)
    patches = (*base.patches, Patch(base=base.model, blob=blobs.put(tensors.encode(patch))))
    published = deltas.apply_patch(old, patch) if job.int8 else revised
    return Revised(version=_version(published, revised, patches, blobs), refused=refused)


def _version(published: Tensors, exact: Tensors, patches: Sequence[Patch], blobs: Blobs) -> Version:
    whole = blobs.put(tensors.encode(published))
    return Version(
        model=tensors.fingerprint(published),
        whole=whole,
        exact=whole.digest if exact is published else blobs.put(tensors.encode(exact)).digest,
        classes=tuple(tensors.unpack_names(published[CLASSES])),
        patches=worth_keeping(tuple(patches), whole),
    )
