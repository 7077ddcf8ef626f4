"""Colours brought to sRGB, which is what models are trained on."""

import io
from functools import lru_cache

import numpy as np
from PIL import Image, ImageCms

_MODES = {"RGB ": "RGB", "GRAY": "L", "CMYK": "CMYK"}


def to_srgb(image: Image.Image, profile: bytes | None) -> Image.Image:
    """`image`, whose colours are those of an ICC `profile`, in the mode RGB or RGBA."""
    transparent = image.has_transparency_data
    plain = _convert(image, "RGBA" if transparent else "RGB")
    transform = _transform(profile) if isinstance(profile, bytes) else None
    if transform is None:
        return plain
    # A program that changes the mode often leaves the old profile behind. Viewers ignore it.
    grey = image.mode in ("1", "L", "LA")
    if transform.input_mode != ("L" if grey else "CMYK" if image.mode == "CMYK" else "RGB"):
        return plain
    converted = transform.apply(_convert(plain if transparent else image, transform.input_mode))
    if transparent:
        converted.putalpha(plain.getchannel("A"))
    return converted


def _convert(image: Image.Image, mode: str) -> Image.Image:
    return image if image.mode == mode else image.convert(mode)


@lru_cache(maxsize=8)
def _transform(profile: bytes) -> ImageCms.ImageCmsTransform | None:
    """None for a damaged profile, which viewers ignore, and for one that is sRGB already."""
    try:
        source = ImageCms.ImageCmsProfile(io.BytesIO(profile))
        mode = _MODES[source.profile.xcolor_space]
        transform = ImageCms.buildTransform(source, ImageCms.createProfile("sRGB"), mode, "RGB")
    except OSError, KeyError, UnicodeDecodeError, ImageCms.PyCMSError:
        return None
    if mode == "RGB":
        colours = (np.indices((6, 6, 6), np.uint8) * 51).reshape(3, 1, -1).transpose(1, 2, 0)
        moved = np.asarray(transform.apply(Image.fromarray(colours)), int) - colours
        if np.abs(moved).max() <= 1:
            return None
    return transform
