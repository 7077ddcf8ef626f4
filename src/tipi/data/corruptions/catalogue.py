"""The corruptions by name, and the random numbers that each image gets."""

import numpy as np
from numpy.random import Generator

from tipi.common.errors import TipiError
from tipi.data.corruptions import blur, camera, digital, noise, weather
from tipi.data.corruptions.level import SEVERITIES, Level
from tipi.data.dataset import Images, Pixels

_COMMON = {
    function.__name__: function
    for function in (
        noise.gaussian_noise,
        noise.shot_noise,
        noise.impulse_noise,
        blur.defocus_blur,
        blur.glass_blur,
        blur.motion_blur,
        blur.zoom_blur,
        weather.snow,
        weather.frost,
        weather.fog,
        weather.brightness,
        digital.contrast,
        digital.elastic_transform,
        digital.pixelate,
        digital.jpeg_compression,
    )
}
_CAMERA = {
    function.__name__: function
    for function in (camera.low_light, camera.colour_cast, camera.overexposure, camera.vignette)
}
_FUNCTIONS = _COMMON | _CAMERA
CORRUPTIONS = tuple(_COMMON)
CAMERA_FAULTS = tuple(_CAMERA)
_NAMES = tuple(_FUNCTIONS)
"""A name's place here seeds its random numbers, so new names go at the end."""


def check(name: str, severity: int, seed: int = 0) -> None:
    if name not in _NAMES:
        raise TipiError(f"unknown corruption {name!r}; choose from {', '.join(_NAMES)}")
    if severity not in SEVERITIES:
        raise TipiError(f"there is no severity {severity!r}; choose from 1 to 5")
    if seed < 0:
        raise TipiError(f"the seed {seed} is negative; choose 0 or more")


def corrupt(pixels: Pixels, name: str, severity: int, rng: Generator) -> Pixels:
    """A corrupted copy of one RGB image. Its size decides between the two sets of constants."""
    check(name, severity)
    if pixels.dtype != np.uint8 or pixels.shape[2:] != (3,) or not pixels.size:
        raise TipiError(
            f"cannot corrupt {pixels.dtype} pixels of shape {pixels.shape}; "
            "give one uint8 image of shape (height, width, 3)"
        )
    level = Level(severity, min(pixels.shape[:2]))
    return np.ascontiguousarray(_FUNCTIONS[name](pixels, level, rng))


def corrupt_nth(pixels: Pixels, index: int, name: str, severity: int, seed: int) -> Pixels:
    """Corrupt image `index` of a set, with random numbers that no other image affects."""
    check(name, severity, seed)
    # One camera has one white balance, so the seed alone picks the hue of a whole set.
    place = () if name == "colour_cast" else (severity, index)
    key = np.random.SeedSequence(seed, spawn_key=(_NAMES.index(name), *place))
    return corrupt(pixels, name, severity, np.random.default_rng(key))


def corrupted(images: Images, name: str, severity: int, *, seed: int = 0) -> Pixels:
    """Images of one size, corrupted, as an array of shape (N, H, W, 3)."""
    return np.stack([corrupt_nth(images[i], i, name, severity, seed) for i in range(len(images))])
