"""Image folders, read from disk a batch at a time."""

import calendar
import contextlib
import io
import logging
import os
import time
from collections.abc import Callable
from pathlib import Path
from typing import TypeVar

import numpy as np
from PIL import ExifTags, Image, ImageOps

from sunfed.config.cost_table import DECODED_BYTES
from sunfed.config.task import IMAGE_SUFFIXES
from sunfed.data import signatures
from sunfed.data.dataset import UNREADABLE, Dataset, Identities, Inputs, key_of
from sunfed.errors import DataUnavailable, InputError

logger = logging.getLogger(__name__)
T = TypeVar("T")

SIZED_PICTURES = 32  # whose headers are read to tell the mean size
SIGNATURE_SOURCE_PX = 64


def class_folders(split: Path) -> list[Path]:
    try:
        paths = sorted(path for path in split.iterdir() if _is_visible(path.name)) if split.is_dir() else []
        for link in (path for path in paths if path.is_symlink() and not path.suffix):
            link.stat()  # it may lead to a disk that is not mounted
        return [path for path in paths if path.is_dir()]
    except OSError as error:
        raise _unlisted(error) from error


def decode(path: str | io.BytesIO, image_px: int | None) -> np.ndarray:
    """Return upright RGB. Large images shrink to `image_px` here; small ones grow later, as a batch of tensors."""
    with Image.open(path) as file:
        return shrunk(upright(file, image_px), image_px)


def shrunk(image: Image.Image, image_px: int | None) -> np.ndarray:
    if image_px and max(image.size) > image_px:
        image = image.resize((image_px, image_px), Image.Resampling.BILINEAR)
    return np.asarray(image)


def upright(file: Image.Image, least_px: int | None) -> Image.Image:
    """Return RGB, perhaps smaller than the file has it but with no side under `least_px`."""
    if least_px:
        file.draft(None, (least_px, least_px))  # JPEG can decode at a fraction of its size
    ImageOps.exif_transpose(file, in_place=True)
    if file.mode.startswith("I"):  # Pillow would clip 16-bit grey at 255
        file = Image.fromarray((np.asarray(file).clip(0, 65535) >> 8).astype(np.uint8))
    elif file.mode == "P":  # a palette's transparency converts only by way of RGBA
        file = file.convert("RGBA")
    return file if file.mode == "RGB" else file.convert("RGB")


def camera_time_s(content: bytes) -> float | None:
    """When the camera says that it took a picture. It names no zone, so this reads its clock as UTC."""
    with contextlib.suppress(Exception), Image.open(io.BytesIO(content)) as image:  # as for any damaged file
        if "exif" in image.info:  # without it, asking would decode a whole PNG
            exif = image.getexif()
            taken = exif.get_ifd(ExifTags.IFD.Exif).get(ExifTags.Base.DateTimeOriginal) or exif[ExifTags.Base.DateTime]
            return calendar.timegm(time.strptime(taken, "%Y:%m:%d %H:%M:%S"))
    return None


class ImageReader:
    """Names each unreadable file once, however often its folder is listed."""

    def __init__(self) -> None:
        self.named: set[str] = set()

    def attempt(self, path: str, read: Callable[[str], T]) -> T | None:
        try:
            return read(path)
        except Exception as error:  # Pillow's decoders raise many unrelated types on damaged files
            if path not in self.named:
                self.named.add(path)
                logger.warning("Skipping %s: it cannot be read as an image (%s). Replace or delete it", path, error)
            return None


class ImageFolder(Dataset):
    def __init__(self, split: Path, reader: ImageReader) -> None:
        files = {folder.name: found for folder in class_folders(split) if (found := image_files(folder))}
        if not files:
            raise InputError(
                f"task.data: there are no images in {split}. Put them in one folder for each class, "
                f"such as {split / 'fox'}, as {', '.join(IMAGE_SUFFIXES)} files"
            )
        counts = [len(found) for found in files.values()]
        super().__init__(list(files), np.repeat(np.arange(len(files), dtype=np.int64), counts))
        self.paths = [path for found in files.values() for path in found]
        self.reader = reader
        self._cache: dict[tuple[int, int | None], np.ndarray | None] = {}
        self._cached_bytes = 0
        self._sizes: dict[int, tuple[int, int] | None] = {}
        count = len(self.paths)  # an emulator identifies each file to deal it, and again for its node
        self._known = Identities(
            np.zeros(count, np.uint64), np.full(count, np.nan), np.zeros((count, signatures.PICTURE_BYTES), np.uint8)
        )

    def usable(self, rows: np.ndarray) -> np.ndarray:
        return rows[np.array([bool(self.reader.attempt(self.paths[row], _size_in_header)) for row in rows], bool)]

    def picture_pixels(self, rows: np.ndarray) -> int:
        spread = rows[:: max(1, len(rows) // SIZED_PICTURES)].tolist()
        for row in set(spread) - self._sizes.keys():
            self._sizes[row] = self.reader.attempt(self.paths[row], _size_in_header)
        pixels = [size[0] * size[1] for row in spread if (size := self._sizes[row])]
        return sum(pixels) // max(1, len(pixels))

    def read(self, rows: np.ndarray, image_px: int | None) -> tuple[np.ndarray, Inputs]:
        images = {row: image for row in rows.tolist() if (image := self._image(row, image_px)) is not None}
        return np.array(list(images), np.int64), list(images.values())

    def identify(self, rows: np.ndarray) -> Identities:
        for row in rows[self._known.keys[rows] == UNREADABLE].tolist():
            if found := self.reader.attempt(self.paths[row], _identity):
                self._known.keys[row], self._known.times_s[row], self._known.signatures[row] = found
        return Identities(*(column[rows] for column in self._known))

    def series(self, rows: np.ndarray) -> np.ndarray:
        numbers: dict[str, int] = {}
        stems = (self.paths[row].rpartition(".")[0].rstrip("0123456789)") for row in rows.tolist())
        return np.array([numbers.setdefault(stem, len(numbers)) for stem in stems], np.int64)

    def describe(self, row: int) -> str:
        return self.paths[row]

    def _stamp(self, rows: np.ndarray) -> None:
        for row in rows.tolist():
            if status := self.reader.attempt(self.paths[row], os.stat):
                marks = f" {status.st_size} {status.st_mtime_ns} {status.st_ctime_ns}".encode()
                self._stamps[row] = key_of(os.fsencode(self.paths[row]) + marks)

    def _image(self, row: int, image_px: int | None) -> np.ndarray | None:
        if (row, image_px) in self._cache:
            return self._cache[row, image_px]
        image = self.reader.attempt(self.paths[row], lambda path: decode(path, image_px))
        size_bytes = 0 if image is None else image.nbytes
        # Nothing is evicted: every pass visits every image, so replacing entries would gain no hits.
        if self._cached_bytes + size_bytes <= DECODED_BYTES:
            self._cache[row, image_px] = image
            self._cached_bytes += size_bytes
        return image


def image_files(folder: Path) -> list[str]:
    found: list[str] = []
    for parent, children, names in os.walk(folder, onerror=_refuse_unless_deleted):
        children[:] = filter(_is_visible, children)
        visible = filter(_is_visible, names)
        found += [f"{parent}{os.sep}{name}" for name in visible if name.lower().endswith(IMAGE_SUFFIXES)]
    return sorted(found)


def _is_visible(name: str) -> bool:
    return not name.startswith(".") and name != "lost+found"  # at the top of a disk, and closed to all but root


def _refuse_unless_deleted(error: OSError) -> None:
    """Skipping a folder would take its images out of the fleet's statistics."""
    if not isinstance(error, FileNotFoundError):
        raise _unlisted(error) from error


def _unlisted(error: OSError) -> InputError:
    return DataUnavailable(f"{error.filename}: {error.strerror}. Check its disk, and that this user may read it")


def _identity(path: str) -> tuple[int, float, np.ndarray]:
    """The camera's time survives copying, and the file's own does not, so it comes first."""
    with open(path, "rb") as file:  # noqa: PTH123
        content, time_s = file.read(), os.fstat(file.fileno()).st_mtime
    time_s = camera_time_s(content) or time_s
    return key_of(content), time_s, signatures.of_picture(decode(io.BytesIO(content), SIGNATURE_SOURCE_PX))


def _size_in_header(path: str) -> tuple[int, int]:
    with Image.open(path) as image:
        return image.size
