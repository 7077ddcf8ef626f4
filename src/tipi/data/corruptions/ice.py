"""Drawn sheets of ice, in place of the five photographs that the original frost is cut from."""

from dataclasses import dataclass
from functools import cache

import numpy as np
from numpy.random import Generator
from PIL import Image, ImageDraw

from tipi.data.corruptions.filters import Floats, smooth, truncate
from tipi.data.dataset import Pixels

SIDE = 640
OVERSAMPLING = 2


@dataclass(frozen=True)
class Ice:
    """Colours and contrasts are fitted to one photograph, in levels of 255."""

    colour: tuple[int, int, int]
    contrast: float
    """The standard deviation that the crystals add."""
    haze: tuple[float, float, float]
    """The standard deviation of broad patches, for each channel."""
    skew: float
    """Positive for bright crystals on a dark ground."""
    crystals: int
    length: float
    thickness: int
    barbs: int = 0


GLAZE = Ice((76, 148, 164), 10, (23, 9, 8), 0.4, crystals=40000, length=14, thickness=3)
NEEDLES = Ice((198, 202, 211), 16, (12, 13, 14), -0.7, crystals=12000, length=36, thickness=8)
RIME = Ice((143, 158, 171), 22, (14, 14, 15), -0.1, crystals=70000, length=6, thickness=4)
FERNS = Ice((102, 113, 125), 30, (22, 21, 20), 0.3, crystals=3000, length=40, thickness=5, barbs=9)
KINDS = (GLAZE, NEEDLES, NEEDLES, RIME, FERNS)  # two of the photographs are the same


def frosted_pane(height: int, width: int, *, stride: int, rng: Generator) -> Pixels:
    """Every `stride`-th pixel of a random part of a random sheet, mirrored if it is too small."""
    sheet = _sheet(KINDS[rng.integers(len(KINDS))])[::stride, ::stride]
    top, left = (rng.integers(max(len(sheet) - size, 1)) for size in (height, width))
    pane = sheet[top : top + height, left : left + width]
    missing = (0, height - pane.shape[0]), (0, width - pane.shape[1]), (0, 0)
    return np.pad(pane, missing, "reflect")


@cache
def _sheet(ice: Ice) -> Pixels:
    rng = np.random.default_rng(ice.colour)
    crystals = _standardize(np.exp(ice.skew * _standardize(_draw_crystals(ice, rng))) / ice.skew)
    patches = [sigma**1.5 * smooth(rng.normal(size=(SIDE, SIDE)), sigma) for sigma in (5, 15, 45)]
    haze = _standardize(np.sum(patches, 0))
    return truncate(ice.colour + ice.contrast * crystals[..., None] + haze[..., None] * ice.haze)


def _draw_crystals(ice: Ice, rng: Generator) -> Floats:
    """Overlapping needles of random shades. Points are complex numbers, to turn them simply."""
    side = SIDE * OVERSAMPLING
    canvas = Image.new("L", (side, side), 128)
    pen = ImageDraw.Draw(canvas)
    count = ice.crystals
    lengths = OVERSAMPLING * ice.length * rng.uniform(0.3, 1.7, (count, 1))
    stems = lengths * np.exp(2j * np.pi * rng.random((count, 1)))
    roots = side * (rng.random((count, 1)) + 1j * rng.random((count, 1))) - stems / 2
    # Ice branches at 60 degrees, and the barbs shorten towards the tip.
    along = np.tile(np.linspace(0, 1, ice.barbs, endpoint=False), 2)
    turns = np.repeat(np.exp([1j * np.pi / 3, -1j * np.pi / 3]), ice.barbs)
    starts = roots + stems * np.append(0, along)
    ends = starts + stems * np.append(1, 0.35 * (1 - along) * turns)
    lines = np.stack([starts.real, starts.imag, ends.real, ends.imag], -1).round()
    shades = rng.integers(256, size=count).tolist()
    widths = rng.integers(2, ice.thickness + 1, count).tolist()
    for crystal, shade, width in zip(lines.tolist(), shades, widths, strict=True):
        for line in crystal:
            pen.line(line, shade, width)
    return np.asarray(canvas.reduce(OVERSAMPLING), np.float64)


def _standardize(field: Floats) -> Floats:
    result: Floats = (field - field.mean()) / field.std()
    return result
