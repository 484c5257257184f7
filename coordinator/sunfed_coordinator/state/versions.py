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
    shortcut: Patch | None = None  # from an older model straight to this one, for a node that has missed many

    def route(self, held: Collection[str]) -> Route:
        """The fewest bytes that bring a node holding `held` to this version."""
        if self.model in held:
            return Route(model=self.model, base=self.model, blobs=())
        chains = [self.patches[start:] for start, patch in enumerate(self.patches) if patch.base in held][-1:]
        if self.shortcut and self.shortcut.base in held:
            chains.append((self.shortcut,))
        if not chains:
            return Route(model=self.model, base=None, blobs=(self.whole,))
        chain = min(chains, key=lambda chain: sum(patch.blob.size_bytes for patch in chain))
        return Route(model=self.model, base=chain[0].base, blobs=tuple(patch.blob for patch in chain))

    def held(self) -> Held:
        return Held(model=self.model, blob=self.whole.digest)

    def alone(self) -> "Version":
        """The same model, keeping no blob but its own."""
        return self.changed(exact=self.whole.digest, patches=(), shortcut=None)

    def blobs(self) -> set[str]:
        return {
            self.whole.digest,
            self.exact,
            *(patch.blob.digest for patch in (*self.patches, self.shortcut) if patch),
        }


def worth_keeping(patches: tuple[Patch, ...], whole: Blob) -> tuple[Patch, ...]:
    patches = patches[-MAX_PATCHES:]
    while sum(patch.blob.size_bytes for patch in patches) >= whole.size_bytes:
        patches = patches[1:]
    return patches
