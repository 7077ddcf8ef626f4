"""Distortions from processing and storage."""

from io import BytesIO

import numpy as np
from numpy.random import Generator
from PIL import Image
from scipy import ndimage

from tipi.data.corruptions.filters import Floats, smooth, truncate
from tipi.data.corruptions.level import Level
from tipi.data.dataset import Pixels


def contrast(pixels: Pixels, level: Level, rng: Generator) -> Pixels:
    kept = level.pick(cifar=(0.75, 0.5, 0.4, 0.3, 0.15), imagenet=(0.4, 0.3, 0.2, 0.1, 0.05))
    means = pixels.mean(0).mean(0)
    return truncate(kept * pixels + (1 - kept) * means)


def elastic_transform(pixels: Pixels, level: Level, rng: Generator) -> Pixels:
    """A random affine map, then a smooth random displacement of every pixel."""
    shares = level.pick(
        cifar=(
            (0, 0, 0.08),
            (0.05, 0.2, 0.07),
            (0.08, 0.06, 0.06),
            (0.1, 0.04, 0.05),
            (0.1, 0.03, 0.03),
        ),
        imagenet=(
            (2, 0.7, 0.1),
            (2, 0.08, 0.2),
            (0.05, 0.01, 0.02),
            (0.07, 0.01, 0.02),
            (0.12, 0.01, 0.02),
        ),
    )
    # ImageNet-C was made with 244 where 224 was meant.
    unit, intended_side = (244, 224) if level.large else (32, 32)
    strength, sigma, jolt = (unit * share for share in shares)
    grid = np.indices(pixels.shape[:2], np.float64)
    # The jolt grows with the triangle that it moves, or it would fold small images over.
    places = _random_affine(grid, jolt * level.side / intended_side, rng)
    planes = _sample(pixels.transpose(2, 0, 1), places, "mirror")
    if strength:
        shifts = strength * smooth(rng.uniform(-1, 1, grid.shape), sigma)
        planes = _sample(planes, grid + shifts, "reflect")
    return truncate(planes.transpose(1, 2, 0))


def _random_affine(grid: Floats, jolt: float, rng: Generator) -> Floats:
    """Where each pixel comes from when three corners of a central square move by up to `jolt`."""
    size = np.array(grid.shape[1:])
    corners = size // 2 + max(size.min() // 3, 1) * np.array([[1, 1], [-1, 1], [-1, -1]])
    moved = corners + rng.uniform(-jolt, jolt, (3, 2))
    back = np.linalg.solve(np.column_stack([moved, np.ones(3)]), corners)[..., None, None]
    places: Floats = back[0] * grid[0] + back[1] * grid[1] + back[2]
    return places


def _sample(planes: Floats | Pixels, places: Floats, border: str) -> Floats:
    return np.stack(
        [ndimage.map_coordinates(p, places, np.float32, order=1, mode=border) for p in planes]
    )


def pixelate(pixels: Pixels, level: Level, rng: Generator) -> Pixels:
    scale = level.pick(cifar=(0.95, 0.9, 0.85, 0.75, 0.65), imagenet=(0.6, 0.5, 0.4, 0.3, 0.25))
    image = Image.fromarray(pixels)
    coarse = max(int(image.width * scale), 1), max(int(image.height * scale), 1)
    return np.array(
        image.resize(coarse, Image.Resampling.BOX).resize(image.size, Image.Resampling.BOX)
    )


def jpeg_compression(pixels: Pixels, level: Level, rng: Generator) -> Pixels:
    quality = level.pick(cifar=(80, 65, 58, 50, 40), imagenet=(25, 18, 15, 10, 7))
    encoded = BytesIO()
    Image.fromarray(pixels).save(encoded, "JPEG", quality=quality)
    return np.array(Image.open(encoded))
