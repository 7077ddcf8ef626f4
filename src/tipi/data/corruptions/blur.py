"""Blur from the lens, from frosted glass and from movement."""

from functools import cache

import numpy as np
from numpy.random import Generator
from scipy import fft, ndimage

from tipi.data.corruptions.filters import Floats, streak, truncate, zoom
from tipi.data.corruptions.level import Level
from tipi.data.dataset import Pixels


def defocus_blur(pixels: Pixels, level: Level, rng: Generator) -> Pixels:
    radius, softness = level.pick(
        cifar=((0.3, 0.4), (0.4, 0.5), (0.5, 0.6), (1, 0.2), (1.5, 0.1)),
        imagenet=((3, 0.1), (4, 0.5), (6, 0.5), (8, 0.5), (10, 0.5)),
    )
    kernel = _disk(radius, softness)
    reach = len(kernel) // 2
    planes = np.pad(pixels.transpose(2, 0, 1), ((0, 0), (reach, reach), (reach, reach)), "reflect")
    height, width = planes.shape[1:]
    shape = fft.next_fast_len(height, real=True), fft.next_fast_len(width, real=True)
    spectrum = fft.rfft2(planes.astype(np.float32), shape) * fft.rfft2(kernel, shape)
    blurred = fft.irfft2(spectrum, shape)[:, 2 * reach : height, 2 * reach : width]
    return truncate(blurred.transpose(1, 2, 0))


@cache
def _disk(radius: float, softness: float) -> Floats:
    """Radii 8 and 10 touch the mirrored border, so those kernels brighten by 1%, as published."""
    steps = np.arange(-max(radius, 8), max(radius, 8) + 1)
    disk = (steps[:, None] ** 2 + steps**2 <= radius**2).astype(np.float32)
    kernel: Floats = ndimage.gaussian_filter(
        disk / disk.sum(), softness, mode="mirror", radius=1 if radius <= 8 else 2
    )
    return kernel


def glass_blur(pixels: Pixels, level: Level, rng: Generator) -> Pixels:
    sigma, reach, rounds = level.pick(
        cifar=((0.05, 1, 1), (0.25, 1, 1), (0.4, 1, 1), (0.25, 1, 2), (0.4, 1, 2)),
        imagenet=((0.7, 1, 2), (0.9, 2, 1), (1, 2, 3), (1.1, 3, 2), (1.5, 4, 2)),
    )
    pixels = _soften(pixels, sigma)
    for _ in range(rounds):
        pixels = _scatter(pixels, reach, rng)
    return _soften(pixels, sigma)


def _soften(pixels: Pixels, sigma: float) -> Pixels:
    return truncate(
        ndimage.gaussian_filter(pixels, (sigma, sigma, 0), output=np.float32, mode="nearest")
    )


def _scatter(pixels: Pixels, reach: int, rng: Generator) -> Pixels:
    """From the last pixel to the first, overwrite each with a random neighbour.

    The original means to swap the two, but swapping numpy views only copies one way.
    """
    height, width = pixels.shape[:2]
    place = np.arange(height * width)
    source = place.copy()
    inner = source.reshape(height, width)[reach + 1 :, reach + 1 :]
    inner = inner[: max(height - 2 * reach, 0), : max(width - 2 * reach, 0)]
    down, across = rng.integers(-reach, reach, (2, *inner.shape))
    inner += down * width + across
    # A later neighbour has been overwritten already, so follow each such chain to its end.
    end = np.maximum(source, place)
    while not np.array_equal(further := end[end], end):
        end = further
    return pixels.reshape(-1, 3).take(source[end], 0).reshape(pixels.shape)


def motion_blur(pixels: Pixels, level: Level, rng: Generator) -> Pixels:
    radius, sigma = level.pick(
        cifar=((6, 1), (6, 1.5), (6, 2), (8, 2), (9, 2.5)),
        imagenet=((10, 3), (15, 5), (15, 8), (15, 12), (20, 15)),
    )
    return streak(pixels, radius, sigma, rng.uniform(-45, 45))


def zoom_blur(pixels: Pixels, level: Level, rng: Generator) -> Pixels:
    stop, step = level.pick(
        cifar=((1.06, 0.01), (1.11, 0.01), (1.16, 0.01), (1.21, 0.01), (1.26, 0.01)),
        imagenet=((1.11, 0.01), (1.16, 0.01), (1.21, 0.02), (1.26, 0.02), (1.31, 0.03)),
    )
    factors = np.arange(1, stop, step)  # rounding lets 1.06 and 1.11 in, as in the original
    planes = np.ascontiguousarray(pixels.transpose(2, 0, 1), np.float32)
    total = planes.copy()
    for factor in factors:
        total += zoom(planes, float(factor))
    return truncate(total.transpose(1, 2, 0) / (len(factors) + 1))
