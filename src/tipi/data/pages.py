"""The pictures in an image file: usually one, or a TIFF's pages, or an animation's frames."""

import threading
import weakref
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, NamedTuple

from PIL import ExifTags, Image
from PIL.ImageFile import ImageFile
from PIL.TiffImagePlugin import TiffImageFile
from pillow_heif import register_heif_opener

from tipi.common.special_files import open_regular
from tipi.data.fingerprints import stamp

register_heif_opener()

JPEG_SUFFIXES = (".jpg", ".jpeg", ".jpe", ".jfif")
_FORMATS = ("JPEG", "PNG", "WEBP", "TIFF", "BMP", "GIF", "PPM", "AVIF", "HEIF", "JPEG2000")
_THUMBNAIL_OR_MASK = 0b101  # bits of a TIFF's NewSubfileType

_thread = threading.local()


class Page(NamedTuple):
    path: Path
    number: int | None = None
    """Its place in the file, from 0. None if the file holds no other."""

    def __str__(self) -> str:
        return str(self.path) if self.number is None else f"{self.path}#{self.number}"


def list_pages(files: Iterable[Path]) -> list[Page]:
    return [Page(path, number) for path in files for number in _numbers_in(path)]


def _numbers_in(path: Path) -> list[int] | list[None]:
    if path.suffix.lower() in JPEG_SUFFIXES:  # Most files are these, and need not be opened.
        return [None]
    try:
        with open_regular(path) as file, open_image(file) as image:
            numbers = page_numbers(image)
    except Exception:  # Pillow raises many types. Reading the file will report the same one.
        return [None]
    return numbers if len(numbers) > 1 else [None]


def open_image(file: IO[bytes]) -> ImageFile:
    # Given a name, Pillow maps an uncompressed TIFF, and scrambles it if it is rotated.
    return Image.open(file, formats=_FORMATS)


def page_numbers(image: ImageFile) -> list[int]:
    """Pillow's frames, without those that only stand in for another or go with it."""
    if image.format == "MPO":  # A JPEG with a preview, a depth map or the other eye's view.
        return [0]
    numbers = range(getattr(image, "n_frames", 1))
    if isinstance(image, TiffImageFile) and len(numbers) > 1:
        return [number for number in numbers if _is_page(image, number)] or [0]
    # An animated PNG may start with a still for viewers that cannot play it.
    return list(numbers[1:] if image.info.get("default_image") else numbers)


def _is_page(image: TiffImageFile, number: int) -> bool:
    image.seek(number)
    kind = image.tag_v2.get(ExifTags.Base.NewSubfileType, 0)
    return not kind & _THUMBNAIL_OR_MASK and image.tag_v2.get(ExifTags.Base.SubfileType) != 2


@contextmanager
def turned_to(path: Path, number: int) -> Iterator[ImageFile]:
    """The file at a page that is not loaded yet.

    Reaching a page means going through all before it, so each thread keeps its last file open.
    """
    version = path, stamp(path)
    kept, image = vars(_thread).pop("last", (None, None))
    if kept != version or image.tell() == number:
        file = open_regular(path)
        try:
            image = open_image(file)
        except BaseException:
            file.close()
            raise
        weakref.finalize(image, file.close)
    image.seek(number)
    yield image
    _thread.last = version, image  # Not after an error, which may have left it in any state.
