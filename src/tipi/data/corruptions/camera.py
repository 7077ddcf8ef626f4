"""Faults of a camera. They act on the light that reaches the sensor, before sRGB's curve."""

import numpy as np
from numpy.random import Generator

from tipi.data.corruptions.filters import Floats, truncate
from tipi.data.corruptions.level import Level
from tipi.data.dataset import Pixels

_READ_NOISE = 2.0
"""The standard deviation that reading a pixel adds, in electrons."""
_LUMINANCE = np.array([0.2126, 0.7152, 0.0722])
_WARM = np.array([1, 0, -1]) / np.sqrt(2)
_GREEN = np.array([-1, 2, -1]) / np.sqrt(6)


def low_light(pixels: Pixels, level: Level, rng: Generator) -> Pixels:
    """Fewer photons, with shot and read noise. The camera's gain makes up for half the stops."""
    stops = (3, 4.5, 6, 7, 8)[level.severity - 1]
    # A pixel of a small image stands for many of the sensor's, and has all their electrons.
    white = (8_000 if level.large else 32_000) / 2**stops
    electrons = rng.poisson(white * _to_linear(pixels)) + rng.normal(0, _READ_NOISE, pixels.shape)
    return _to_srgb(electrons / white / 2 ** (stops / 2))


def colour_cast(pixels: Pixels, level: Level, rng: Generator) -> Pixels:
    """A wrong white balance: too warm or too cool, with some tint of green or magenta."""
    stops = (1, 2, 3, 4, 5)[level.severity - 1]
    side, tint = rng.choice((-1, 1)), rng.uniform(-np.pi / 6, np.pi / 6)
    gains = 2 ** (stops * (side * np.cos(tint) * _WARM + np.sin(tint) * _GREEN))
    # Automatic exposure keeps grey as bright as it was.
    return _to_srgb(_to_linear(pixels) * (gains / (gains @ _LUMINANCE)).astype(np.float32))


def overexposure(pixels: Pixels, level: Level, rng: Generator) -> Pixels:
    """More light than the sensor holds. Each channel clips by itself."""
    stops = (1, 1.5, 2, 2.5, 3)[level.severity - 1]
    return _to_srgb(_to_linear(pixels) * 2**stops)


def vignette(pixels: Pixels, level: Level, rng: Generator) -> Pixels:
    """Light falls with the fourth power of the cosine of its angle to the lens's axis."""
    corner_stops = (3, 5, 6, 7, 8)[level.severity - 1]
    height, width = pixels.shape[:2]
    down, across = (np.arange(n, dtype=np.float32) - (n - 1) / 2 for n in (height, width))
    radius_squared = 4 * (down[:, None] ** 2 + across**2) / (height**2 + width**2)
    tangent_squared = (2 ** (corner_stops / 2) - 1) * radius_squared
    return _to_srgb(_to_linear(pixels) / (1 + tangent_squared[..., None]) ** 2)


def _to_linear(pixels: Pixels) -> Floats:
    """Light from 0 to 1, by the curve of IEC 61966-2-1."""
    values = np.arange(256, dtype=np.float32) / 255
    return np.where(values <= 0.04045, values / 12.92, ((values + 0.055) / 1.055) ** 2.4)[pixels]


def _to_srgb(light: Floats) -> Pixels:
    light = light.clip(0, 1)
    values = np.where(light <= 0.0031308, 12.92 * light, 1.055 * light ** (1 / 2.4) - 0.055)
    return truncate(255 * values + 0.5)
