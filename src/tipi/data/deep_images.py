"""Image files with more than 8 bits a sample, brought to 8 bits by their true depth."""

import sys
from collections.abc import Callable
from contextlib import AbstractContextManager

import numpy as np
from PIL import ExifTags, Image
from PIL.ImageFile import ImageFile
from PIL.PngImagePlugin import ChunkStream
from PIL.TiffImagePlugin import TiffImageFile

from tipi.common.errors import TipiError
from tipi.data.dataset import Pixels
from tipi.data.levels import deep_white_level, to_bytes, white_level

_OTHER_BYTE = {"B": "L", "L": "B", "N": "B" if sys.byteorder == "little" else "L"}
_DEPTH_BY_MAXIMUM = {(1 << bits) - 1: bits for bits in (10, 12, 14)}


def to_eight_bits(
    image: ImageFile, reopen: Callable[[], AbstractContextManager[ImageFile]], bit_depth: int | None
) -> Image.Image:
    """`image` must not be loaded yet. `reopen` gives another like it."""
    _read_pnm_as_stored(image)
    colour = _has_deep_colour(image)
    if not colour and not image.mode.startswith(("I", "F")):
        return image
    bit_depth, significant = _bit_depth(image, bit_depth), _significant_bits(image)
    values = np.asarray(image)
    if colour:
        # Pillow keeps the high byte of each sample. That is too little unless all 16 are in use.
        white = deep_white_level(int(values[..., :3].max()) << 8, bit_depth, significant)
        if white == 65535:
            return image
        with reopen() as again:
            pixels = to_bytes(values.astype(np.uint16) << 8 | _low_bytes(again), white)
        return Image.frombytes(image.mode, image.size, pixels.tobytes())
    if image.mode.startswith("I;16") or (image.format, image.mode) == ("PPM", "I"):
        white = deep_white_level(int(values.max()), bit_depth, significant)
    else:
        white = white_level(values, bit_depth)
    pixels = to_bytes(values, white)
    # Pillow heeds a TIFF's "white is zero" at 8 bits only.
    inverted = _tag(image, ExifTags.Base.PhotometricInterpretation) == 0
    return Image.fromarray(~pixels if inverted else pixels)


def _read_pnm_as_stored(image: ImageFile) -> None:
    """Pillow would round a 16-bit colour PNM to 8 bits, which loses its high and low bytes."""
    if _maxval(image) == 65535 and image.mode == "RGB" and image.tile[0].codec_name == "ppm":
        image.tile = [image.tile[0]._replace(codec_name="raw", args="RGB;16B")]


def _has_deep_colour(image: ImageFile) -> bool:
    if image.mode not in ("RGB", "RGBA", "CMYK"):
        return False
    if image.format in ("PNG", "PPM"):
        return _maxval(image) == 65535 or any(";16" in str(tile.args) for tile in image.tile)
    return _tag(image, ExifTags.Base.BitsPerSample) == 16


def _bit_depth(image: ImageFile, stated: int | None) -> int | None:
    """The depth of the values that Pillow gives, if the file or the user says."""
    if (_maxval(image) or 65535) < 65535:
        return 16  # Pillow scales them up.
    if _tag(image, ExifTags.Base.BitsPerSample) == 12:
        return 12
    # Some programs write the brightest pixel's value here, which must not become white.
    return stated or _DEPTH_BY_MAXIMUM.get(_tag(image, ExifTags.Base.MaxSampleValue) or 0)


def _tag(image: ImageFile, tag: int) -> int | None:
    """A TIFF's tag, or its largest entry if it has one for each channel."""
    if isinstance(image, TiffImageFile) and tag in image.tag_v2:
        return int(np.max(image.tag_v2[tag]))
    return None


def _maxval(image: ImageFile) -> int | None:
    """A PNM file's white, where Pillow scales by it."""
    if image.format == "PPM" and image.tile[0].codec_name != "raw":
        args = image.tile[0].args
        return int(args[-1]) if isinstance(args, tuple) else None
    return None


def _significant_bits(image: ImageFile) -> int:
    """A PNG's sBIT chunk, which Pillow passes over.

    It is the depth that the samples had before they were scaled to the full range, as the PNG
    specification requires. It is no reason to scale them again.
    """
    if image.format != "PNG" or image.fp is None:
        return 16
    file, position = image.fp, image.fp.tell()
    file.seek(8)  # past the signature
    chunks = ChunkStream(file)
    while (chunk := chunks.read())[0] not in (b"sBIT", b"IDAT"):
        file.seek(chunk[1] + chunk[2] + 4)  # past its data and its checksum
    bits = file.read(1)[0] if chunk[0] == b"sBIT" else 16
    file.seek(position)
    return bits


def _low_bytes(image: ImageFile) -> Pixels:
    """Told that the byte order is the opposite, Pillow keeps the other byte of each sample."""
    _read_pnm_as_stored(image)
    for index, tile in enumerate(image.tile):
        rawmode, *others = tile.args if isinstance(tile.args, tuple) else (tile.args,)
        bands, _, order = str(rawmode).partition(";16")
        # In these, Pillow chooses the byte itself, or mixes it with other values.
        planes = (
            tile.codec_name == "libtiff" and _tag(image, ExifTags.Base.PlanarConfiguration) == 2
        )
        blended = bands in ("LA", "RGBa") or (image.format == "PNG" and image.tell() > 0)
        if order not in _OTHER_BYTE or planes or blended:
            raise TipiError("this layout is read only at 8 or 16 bits; save it as a plain RGB PNG")
        image.tile[index] = tile._replace(args=(f"{bands};16{_OTHER_BYTE[order]}", *others))
    return np.asarray(image)
