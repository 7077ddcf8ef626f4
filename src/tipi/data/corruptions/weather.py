"""Snow, frost, fog and daylight."""

import numpy as np
from numpy.random import Generator

from tipi.data.corruptions.filters import Floats, streak, truncate, zoom
from tipi.data.corruptions.ice import frosted_pane
from tipi.data.corruptions.level import Level
from tipi.data.dataset import Pixels

LUMA = np.array([0.299, 0.587, 0.114], np.float32)


def snow(pixels: Pixels, level: Level, rng: Generator) -> Pixels:
    mean, spread, flake_size, threshold, radius, sigma, kept = level.pick(
        cifar=(
            (0.1, 0.2, 1, 0.6, 8, 3, 0.95),
            (0.1, 0.2, 1, 0.5, 10, 4, 0.9),
            (0.15, 0.3, 1.75, 0.55, 10, 4, 0.9),
            (0.25, 0.3, 2.25, 0.6, 12, 6, 0.85),
            (0.3, 0.3, 1.25, 0.65, 14, 12, 0.8),
        ),
        imagenet=(
            (0.1, 0.3, 3, 0.5, 10, 4, 0.8),
            (0.2, 0.3, 2, 0.5, 12, 4, 0.7),
            (0.55, 0.3, 4, 0.9, 12, 8, 0.7),
            (0.55, 0.3, 4.5, 0.85, 12, 8, 0.65),
            (0.55, 0.3, 2.5, 0.85, 12, 12, 0.55),
        ),
    )
    field = zoom(rng.normal(mean, spread, pixels.shape[:2]), flake_size)
    field[field < threshold] = 0
    flakes = streak(truncate(255 * field)[..., None], radius, sigma, rng.uniform(-135, -45))
    image = pixels.astype(np.float32)
    whitened = np.maximum(image, 1.5 * (image @ LUMA)[..., None] + 127.5)
    return truncate(kept * image + (1 - kept) * whitened + flakes + flakes[::-1, ::-1])


def frost(pixels: Pixels, level: Level, rng: Generator) -> Pixels:
    kept, added = level.pick(
        cifar=((1, 0.2), (1, 0.3), (0.9, 0.4), (0.85, 0.4), (0.75, 0.45)),
        imagenet=((1, 0.4), (0.8, 0.6), (0.7, 0.7), (0.65, 0.7), (0.6, 0.75)),
    )
    # The CIFAR program shrinks its photographs fivefold without smoothing them.
    pane = frosted_pane(*pixels.shape[:2], stride=1 if level.large else 5, rng=rng)
    return truncate(np.float32(kept) * pixels + np.float32(added) * pane)


def fog(pixels: Pixels, level: Level, rng: Generator) -> Pixels:
    density, decay = level.pick(
        cifar=((0.2, 3), (0.5, 3), (0.75, 2.5), (1, 2), (1.5, 1.75)),
        imagenet=((1.5, 2), (2, 2), (2.5, 1.7), (2.5, 1.5), (3, 1.4)),
    )
    height, width = pixels.shape[:2]
    brightest = int(pixels.max()) / 255
    cloud = 255 * density * _plasma(height, width, decay, rng)
    return truncate((pixels + cloud[..., None]) * (brightest / (brightest + density)))


def _plasma(height: int, width: int, decay: float, rng: Generator) -> Floats:
    """A diamond-square fractal within [0, 1], cut from a torus of power-of-two squares."""
    side = max(2, 1 << (min(height, width) - 1).bit_length())
    grid = np.zeros((-(-height // side), -(-width // side)), np.float32)
    roughness = 1.0
    for _ in range(side.bit_length() - 1):
        jitter = rng.uniform(-roughness, roughness, (3, *grid.shape))
        across, down = grid + np.roll(grid, -1, 1), grid + np.roll(grid, -1, 0)
        centres = (across + np.roll(across, -1, 0)) / 4 + jitter[0]
        finer = np.empty((2 * grid.shape[0], 2 * grid.shape[1]), np.float32)
        finer[::2, ::2] = grid
        finer[1::2, 1::2] = centres
        finer[::2, 1::2] = (across + centres + np.roll(centres, 1, 0)) / 4 + jitter[1]
        finer[1::2, ::2] = (down + centres + np.roll(centres, 1, 1)) / 4 + jitter[2]
        grid = finer
        roughness /= decay**2  # the original multiplies by its amplitude twice
    cloud: Floats = (grid[:height, :width] - grid.min()) / np.ptp(grid)
    return cloud


def brightness(pixels: Pixels, level: Level, rng: Generator) -> Pixels:
    """Raise the value of HSV, which scales a pixel's channels alike and turns black to grey."""
    lift = level.pick(cifar=(0.05, 0.1, 0.15, 0.2, 0.3), imagenet=(0.1, 0.2, 0.3, 0.4, 0.5))
    image = pixels.astype(np.float32)
    value = np.maximum(np.maximum(image[..., :1], image[..., 1:2]), image[..., 2:])
    colour = np.divide(image, value, out=np.ones_like(image), where=value > 0)
    return truncate(colour * np.minimum(value + 255 * lift, 255))
