"""Sensor noise, drawn for each colour channel separately."""

import numpy as np
from numpy.random import Generator

from tipi.data.corruptions.filters import truncate
from tipi.data.corruptions.level import Level
from tipi.data.dataset import Pixels


def gaussian_noise(pixels: Pixels, level: Level, rng: Generator) -> Pixels:
    sigma = level.pick(cifar=(0.04, 0.06, 0.08, 0.09, 0.1), imagenet=(0.08, 0.12, 0.18, 0.26, 0.38))
    return truncate(pixels + 255 * sigma * rng.standard_normal(pixels.shape, np.float32))


def shot_noise(pixels: Pixels, level: Level, rng: Generator) -> Pixels:
    photons = level.pick(cifar=(500, 250, 100, 75, 50), imagenet=(60, 25, 12, 5, 3))
    return truncate(rng.poisson(pixels * (photons / 255)) * (255 / photons))


def impulse_noise(pixels: Pixels, level: Level, rng: Generator) -> Pixels:
    share = level.pick(
        cifar=(0.01, 0.02, 0.03, 0.05, 0.07), imagenet=(0.03, 0.06, 0.09, 0.17, 0.27)
    )
    draws = rng.random(pixels.shape, np.float32)
    result = pixels.copy()
    result[draws < share] = 0
    result[draws < share / 2] = 255
    return result
