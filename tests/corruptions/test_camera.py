import numpy as np
import pytest

from tipi.data.corruptions import CAMERA_FAULTS, SEVERITIES, corrupted
from tipi.data.corruptions.catalogue import corrupt_nth

LEVELS = np.arange(256) / 255
LIGHT = np.where(LEVELS <= 0.04045, LEVELS / 12.92, ((LEVELS + 0.055) / 1.055) ** 2.4)


def grey(value, height=8, width=8):
    return np.full((height, width, 3), value, np.uint8)


def light(pixels, name, severity, seed=0):
    return LIGHT[corrupt_nth(pixels, 0, name, severity, seed)]


@pytest.mark.parametrize("name", CAMERA_FAULTS)
@pytest.mark.parametrize("side", [32, 96])
def test_each_severity_is_further_from_the_image(name, side):
    pixels = np.random.default_rng(0).integers(0, 256, (side, side, 3), np.uint8)
    errors = [np.abs(corrupted([pixels], name, s) - pixels.astype(int)).mean() for s in SEVERITIES]
    assert np.diff([0, *errors]).min() > 1


@pytest.mark.parametrize(("height", "electrons"), [(32, 500), (96, 125)])
@pytest.mark.parametrize("value", [90, 230])
def test_low_light_has_shot_noise_and_read_noise(height, electrons, value):
    # Six stops less light, and three stops of gain.
    counted = light(grey(value, height, 500), "low_light", 3) * 8 * electrons
    expected = LIGHT[value] * electrons
    assert counted.mean() == pytest.approx(expected, rel=0.01)
    assert counted.var() == pytest.approx(expected + 2**2, rel=0.04)


def test_a_stream_has_one_colour_cast_and_fresh_noise():
    stream = [grey(100)] * 20
    assert len(np.unique(corrupted(stream, "colour_cast", 3), axis=0)) == 1
    assert len(np.unique(corrupted(stream, "low_light", 3), axis=0)) == 20


def test_the_seed_picks_a_hue_that_severity_deepens():
    warm = set()
    for seed in range(10):
        mild, strong = (light(grey(120), "colour_cast", s, seed)[0, 0] for s in (1, 2))
        assert np.log2(strong / strong[1]) == pytest.approx(2 * np.log2(mild / mild[1]), abs=0.08)
        assert strong @ (0.2126, 0.7152, 0.0722) == pytest.approx(LIGHT[120], rel=0.02)
        warm.add(bool(mild[0] > mild[2]))
    assert warm == {True, False}


def test_overexposure_multiplies_light_and_clips_each_channel():
    pixels = np.array([[[0, 100, 200]]], np.uint8)
    assert light(pixels, "overexposure", 3)[0, 0] == pytest.approx([0, 4 * LIGHT[100], 1], rel=0.01)


@pytest.mark.parametrize("shape", [(61, 81), (301, 201)])
def test_a_vignette_is_round_and_as_deep_at_any_size(shape):
    kept = light(grey(255, *shape), "vignette", 1)[..., 0]
    y, x = shape[0] // 2, shape[1] // 2
    assert kept[y, x] == 1
    assert kept[y + 30, x] == kept[y, x - 30] < 1
    assert kept[[0, 0, -1, -1], [0, -1, 0, -1]] == pytest.approx(1 / 8, rel=0.06)
