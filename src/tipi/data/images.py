"""Image files: finding them, and reading them as upright 8-bit RGB."""

import re
import unicodedata
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import IO

import numpy as np
from PIL import ExifTags, Image, UnidentifiedImageError

from tipi.common.errors import TipiError
from tipi.data.dataset import Pixels
from tipi.data.levels import to_bytes, white_level

MAX_PIXELS = 80_000_000
_FORMATS = ("JPEG", "PNG", "WEBP", "TIFF", "BMP", "GIF", "PPM", "AVIF", "JPEG2000")
# HEIC cannot be read. It is listed so that a phone's photos are reported, not passed over.
SUFFIXES = (
    *(".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".webp", ".tif", ".tiff", ".bmp", ".gif"),
    *(".ppm", ".pgm", ".pbm", ".pnm", ".avif", ".jp2", ".heic", ".heif"),
)
COPY_MARK = ".tipi-corrupt"
"""An empty file in each folder of corrupted copies, which is then read only if asked for."""
_LITTER = (".", "__MACOSX", "@eaDir", "$RECYCLE.BIN")
_TOO_LARGE = f"larger than the limit of {MAX_PIXELS:,} pixels; scale it down"


def read_image(path: Path, least: int | None = None) -> Pixels:
    # Given a name, Pillow maps an uncompressed TIFF, and scrambles it if it is rotated.
    return decode_image(lambda: path.open("rb"), str(path), least)


def decode_image(opener: Callable[[], IO[bytes]], name: str, least: int | None = None) -> Pixels:
    """The picture as a viewer shows it: upright, and on white where it is transparent.

    A large JPEG decodes several times faster if it may shrink, to `least` pixels a side or more.
    """
    try:
        with opener() as file, Image.open(file, formats=_FORMATS) as image:
            check_size(*image.size)
            image.draft(None, (least, least) if least else None)
            pixels = to_rgb(image)
            return _upright(pixels, image.getexif().get(ExifTags.Base.Orientation, 1))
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


def to_rgb(image: Image.Image) -> Pixels:
    if image.mode.startswith(("I", "F")):  # Pillow's own conversion would clip these at 255.
        values = np.asarray(image)
        sixteen_bits = image.mode.startswith("I;16") or (image.format, image.mode) == ("PPM", "I")
        image = Image.fromarray(to_bytes(values, 65535 if sixteen_bits else white_level(values)))
    if image.has_transparency_data:
        paper = Image.new("RGBA", image.size, "white")
        image = Image.alpha_composite(paper, image.convert("RGBA"))
    return np.array(image if image.mode == "RGB" else image.convert("RGB"))


def list_images(folder: Path) -> list[Path]:
    """Every image at any depth, in natural order (`frame2` before `frame10`)."""
    if files := list(_walk(folder, frozenset())):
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
        elif path.suffix.lower() in SUFFIXES:
            yield path


def natural_order(path: Path) -> tuple[list[str | int], str]:
    """A sort key for a file's name that is the same on every machine."""
    pieces = re.split(r"([0-9]+)", unicodedata.normalize("NFC", path.name).casefold())
    return [int(piece) if odd % 2 else piece for odd, piece in enumerate(pieces)], path.name
