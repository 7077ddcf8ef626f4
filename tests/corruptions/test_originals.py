"""Agreement with make_cifar_c.py and make_imagenet_c.py of hendrycks/robustness.

originals.json holds `measure` of those programs' output for `picture`, at each severity, after
`np.random.seed(severity)`. They ran with ImageMagick 7.1, OpenCV 5.1 and scikit-image 0.26.
"""

import json
from pathlib import Path

import numpy as np
import pytest

from tipi.data.corruptions import SEVERITIES, corrupt

ORIGINALS = json.loads(Path(__file__).with_name("originals.json").read_text())


def picture(side):
    """Coloured blocks with grain, black among them."""
    draws = np.random.RandomState(0)
    blocks = np.kron(draws.randint(-60, 256, (8, 8, 3)), np.ones((side // 8, side // 8, 1)))
    return np.clip(blocks + draws.randint(-30, 30, blocks.shape), 0, 240).astype(np.uint8)


def measure(result, clean):
    change = result.astype(float) - clean
    return change.mean(), change.std(), np.abs(np.diff(result.astype(float), axis=0)).mean()


@pytest.mark.parametrize("case", ORIGINALS)
def test_the_same_random_numbers_give_the_original_result(case):
    name, side = case.split()
    clean = picture(int(side))
    for severity, expected in zip(SEVERITIES, ORIGINALS[case], strict=True):
        result = corrupt(clean, name, severity, OriginalDraws(severity, name))
        # The originals round 99.99999 down, which costs flat regions a level here and there.
        assert measure(result, clean) == pytest.approx(expected, abs=0.3)


class OriginalDraws(np.random.RandomState):
    """The originals' stream of random numbers, in the arrangement that we ask for."""

    def __init__(self, seed, name):
        super().__init__(seed)
        self.x_first = name == "elastic_transform"

    def standard_normal(self, shape, dtype):
        return super().standard_normal(shape).astype(dtype)

    def uniform(self, low, high, shape=None):
        draws = super().uniform(low, high, shape)
        return np.flip(draws, shape.index(2)) if self.x_first else draws

    def integers(self, low, high, shape):
        return np.flip(self.randint(low, high, (*shape[1:], 2))).transpose(2, 0, 1)
