"""A published model, and the patches that lead to it."""

from collections.abc import Collection

from sunfed.protocol.jobs import Held
from sunfed.protocol.model_card import Route
from sunfed.records import Blob, Record

MAX_PATCHES = 64


class Patch(Record):
    base: str  # the fingerprint that it applies to
    blob: Blob


class Version(Record):
    model: str  # fingerprint
    whole: Blob
    exact: str  # the blob of the unrounded model; what a patch's rounding left out goes into the next one
    classes: tuple[str, ...]
    patches: tuple[Patch, ...] = ()  # oldest first, and together smaller than `whole`

    def route(self, held: Collection[str]) -> Route:
        """The fewest bytes that bring a node holding `held` to this version."""
        if self.model in held:
            return Route(model=self.model, base=self.model, blobs=())
        for start in reversed(range(len(self.patches))):
            if (base := self.patches[start].base) in held:
                return Route(model=self.model, base=base, blobs=tuple(patch.blob for patch in self.patches[start:]))
        return Route(model=self.model, base=None, blobs=(self.whole,))

    def held(self) -> Held:
        return Held(model=self.model, blob=self.whole.digest)

    def alone(self) -> "Version":
        """The same model, keeping no blob but its own."""
        return self.changed(exact=self.whole.digest, patches=())

    def blobs(self) -> set[str]:
        return {self.whole.digest, self.exact, *(patch.blob.digest for patch in self.patches)}


def worth_keeping(patches: tuple[Patch, ...], whole: Blob) -> tuple[Patch, ...]:
    patches = patches[-MAX_PATCHES:]
    while sum(patch.blob.size_bytes for patch in patches) >= whole.size_bytes:
        patches = patches[1:]
    return patches
