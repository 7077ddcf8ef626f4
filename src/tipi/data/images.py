"""Image files: finding them, and reading them as upright 8-bit RGB."""

import re
import unicodedata
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import IO

import numpy as np
from PIL import ExifTags, Image, UnidentifiedImageError
from PIL.ImageFile import ImageFile

from tipi.common.errors import TipiError
from tipi.common.special_files import open_regular
from tipi.data.colour_profiles import to_srgb
from tipi.data.dataset import Pixels
from tipi.data.deep_images import to_eight_bits
from tipi.data.pages import JPEG_SUFFIXES, Page, open_image, page_numbers, turned_to

MAX_PIXELS = 80_000_000
SUFFIXES = (
    *JPEG_SUFFIXES,
    *(".png", ".apng", ".webp", ".tif", ".tiff", ".bmp", ".gif"),
    *(".ppm", ".pgm", ".pbm", ".pnm", ".avif", ".jp2", ".heic", ".heif", ".hif"),
)
COPY_MARK = ".tipi-corrupt"
"""An empty file in each folder of corrupted copies, which is then read only if asked for."""
_LITTER = (".", "__MACOSX", "@eaDir", "$RECYCLE.BIN")
_NOT_INPUTS = ("labels.csv", "thumbs.db", "desktop.ini")
_TOO_LARGE = f"larger than the limit of {MAX_PIXELS:,} pixels; scale it down"


def read_image(
    path: Path, least: int | None = None, *, page: int | None = None, bit_depth: int | None = None
) -> Pixels:
    """As `decode_image`. A file of several pages needs `page`, a number from `list_pages`."""
    opener = partial(open_regular, path)
    if page is None:
        return decode_image(opener, str(path), least, bit_depth=bit_depth)
    with _decoding(str(Page(path, page))), turned_to(path, page) as image:
        return _as_shown(image, opener, bit_depth)


def decode_image(
    opener: Callable[[], IO[bytes]],
    name: str,
    least: int | None = None,
    *,
    bit_depth: int | None = None,
) -> Pixels:
    """The picture as a viewer shows it: upright, in sRGB, and on white where it is transparent.

    A large JPEG decodes several times faster if it may shrink, to `least` pixels a side or more.
    `bit_depth` is how many bits are in use in a 16-bit file that does not say.
    """
    with _decoding(name), opener() as file, open_image(file) as image:
        check_size(*image.size)
        if len(numbers := page_numbers(image)) > 1:
            raise TipiError(
                f"is a {image.format} file of {len(numbers)} pages or frames, where one picture "
                "is expected; save each as an image of its own"
            )
        image.seek(numbers[0])
        if least and image.format in ("JPEG", "MPO"):
            image.draft(None, (least, least))
        return _as_shown(image, opener, bit_depth)


def _as_shown(image: ImageFile, opener: Callable[[], IO[bytes]], bit_depth: int | None) -> Pixels:
    @contextmanager
    def reopen() -> Iterator[ImageFile]:
        with opener() as file, open_image(file) as again:
            again.seek(image.tell())
            yield again

    check_size(*image.size)
    pixels = to_rgb(to_eight_bits(image, reopen, bit_depth), image.info.get("icc_profile"))
    # The TIFF and HEIF decoders turn the picture themselves, and by now have cleared this tag.
    return _upright(pixels, image.getexif().get(ExifTags.Base.Orientation, 1))


@contextmanager
def _decoding(name: str) -> Iterator[None]:
    try:
        yield
    except Image.DecompressionBombError as error:
        raise TipiError(f"{name}: {_TOO_LARGE}") from error
    except UnidentifiedImageError as error:
        raise TipiError(f"{name}: not a readable image; save it as JPEG or PNG") from error
    except TipiError as error:
        raise TipiError(f"{name}: {error}") from error
    except Exception as error:  # Pillow's decoders raise many types on damaged files.
        raise TipiError(f"{name}: cannot be read ({error}); replace or remove it") from error


def _upright(pixels: Pixels, orientation: int) -> Pixels:
    """Pillow's `exif_transpose` also rewrites the tags, and fails on any that a camera mistyped."""
    if orientation in (2, 4, 5, 7):
        pixels = pixels[:, ::-1]
    turns = {3: 2, 4: 2, 5: 1, 6: 3, 7: 3, 8: 1}.get(orientation, 0)
    return np.ascontiguousarray(np.rot90(pixels, turns))


def check_size(width: int, height: int) -> None:
    if width * height > MAX_PIXELS:
        raise TipiError(f"{width}x{height} is {_TOO_LARGE}")


def to_rgb(image: Image.Image, profile: bytes | None = None) -> Pixels:
    image = to_srgb(image, profile)
    if image.mode == "RGBA":
        paper = Image.new("RGBA", image.size, "white")
        image = Image.alpha_composite(paper, image).convert("RGB")
    return np.array(image)


def quiet(note: str) -> None:
    """For a caller that has nobody to tell."""


def list_images(folder: Path, note: Callable[[str], None] = quiet) -> list[Path]:
    """Every image at any depth, in natural order (`frame2` before `frame10`).

    `note` hears of the other files.
    """
    files: list[Path] = []
    others: list[Path] = []
    for path in _walk(folder, frozenset()):
        (files if path.suffix.lower() in SUFFIXES else others).append(path)
    if others:
        kinds = Counter(path.suffix.lower() or "without an extension" for path in others)
        counts = ", ".join(f"{count} {kind}" for kind, count in kinds.most_common(5))
        note(
            f"{folder}: skipped {len(others)} of {len(files) + len(others)} files, which are not "
            f"images ({counts}), such as {others[0]}; videos and arrays are read only by name"
        )
    if files:
        return files
    if mark := max(folder.glob(f"*/**/{COPY_MARK}"), default=None):
        raise TipiError(f"{folder} holds sets of corrupted copies; give one of them: {mark.parent}")
    raise TipiError(f"{folder} holds no images; give a folder of JPEG, PNG or similar files")


def _walk(folder: Path, above: frozenset[Path]) -> Iterator[Path]:
    if folder.resolve() in above:  # A link back to a parent.
        return
    for path in sorted(folder.iterdir(), key=natural_order):
        if path.name.startswith(_LITTER):
            continue
        if path.is_dir():
            if not (path / COPY_MARK).exists():
                yield from _walk(path, above | {folder.resolve()})
        elif path.name.lower() not in _NOT_INPUTS:
            yield path


def natural_order(path: Path) -> tuple[list[str | int], str]:
    """A sort key for a file's name that is the same on every machine."""
    pieces = re.split(r"([0-9]+)", unicodedata.normalize("NFC", path.name).casefold())
    return [int(piece) if odd % 2 else piece for odd, piece in enumerate(pieces)], path.name
