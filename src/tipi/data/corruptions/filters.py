"""Image operations that several corruptions share. Values run from 0 to 255."""

import math
from functools import lru_cache
from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy import fft

from tipi.data.dataset import Indices, Pixels

Floats = NDArray[np.floating[Any]]


def truncate(image: Floats | Pixels) -> Pixels:
    """Round down, as the published data were; the margin keeps 99.99999 from becoming 99."""
    pixels: Pixels = np.clip(image + np.float32(1e-3), 0, 255).astype(np.uint8)
    return pixels


def streak(pixels: Pixels, radius: int, sigma: float, degrees: float) -> Pixels:
    """ImageMagick's motion blur: half a Gaussian, 2 * radius + 1 whole-pixel steps one way."""
    height, width = pixels.shape[:2]
    reach = 2 * radius
    steps = np.arange(reach + 1)
    weights = np.exp(-(steps**2) / (2 * sigma**2))
    weights = (weights / weights.sum()).astype(np.float32)
    tops = reach + np.ceil(steps * math.sin(math.radians(degrees)) - 0.5).astype(int)
    lefts = reach + np.ceil(steps * math.cos(math.radians(degrees)) - 0.5).astype(int)
    padded = np.pad(pixels, ((reach, reach), (reach, reach), (0, 0)), "edge").astype(np.float32)
    total = np.zeros(pixels.shape, np.float32)
    for weight, top, left in zip(weights, tops, lefts, strict=True):
        total += weight * padded[top : top + height, left : left + width]
    return truncate(total + 0.5)


def zoom(planes: Floats, factor: float) -> Floats:
    """Magnify the centre of the last two axes bilinearly, keeping their size."""
    above, below, share = _zoom_taps(planes.shape[-2], factor)
    rows = planes.take(above, -2)
    rows += (planes.take(below, -2) - rows) * share[:, None]
    left, right, share = _zoom_taps(planes.shape[-1], factor)
    result = rows.take(left, -1)
    result += (rows.take(right, -1) - result) * share
    return result


@lru_cache(maxsize=256)
def _zoom_taps(size: int, factor: float) -> tuple[Indices, Indices, Floats]:
    """Crop, stretch corner to corner and trim, each rounded as the original does."""
    crop = math.ceil(size / factor)
    stretched = round(crop * factor)
    places = np.linspace(0, crop - 1, stretched)[(stretched - size) // 2 :][:size]
    share, before = np.modf(places + (size - crop) // 2)
    first = before.astype(np.intp)
    return first, np.minimum(first + 1, size - 1), share.astype(np.float32)


def smooth(planes: Floats, sigma: float) -> Floats:
    """Gaussian blur of the last two axes, cut at 3 sigma, with reflected borders.

    In the cosine basis this is a product, so a sigma of 170 costs no more than a sigma of 1.
    """
    height, width = planes.shape[-2:]
    spectrum = fft.dctn(planes, axes=(-2, -1))
    spectrum *= _gains(height, sigma)[:, None] * _gains(width, sigma)
    result: Floats = fft.idctn(spectrum, axes=(-2, -1))
    return result


@lru_cache(maxsize=32)
def _gains(size: int, sigma: float) -> Floats:
    radius = int(3 * sigma + 0.5)
    steps = np.arange(-radius, radius + 1)
    weights = np.exp(-(steps**2) / (2 * sigma**2))
    period = np.bincount(steps % (2 * size), weights / weights.sum(), 2 * size)
    return np.fft.rfft(period).real[:size]
