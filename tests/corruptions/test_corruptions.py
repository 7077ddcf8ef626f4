import numpy as np
import pytest
from scipy import ndimage

from tipi.common.errors import TipiError
from tipi.data.corruptions import CAMERA_FAULTS, CORRUPTIONS, corrupt, corrupted
from tipi.data.corruptions.filters import smooth

FIXED = {"defocus_blur", "zoom_blur", "brightness", "contrast", "pixelate", "jpeg_compression"}
FIXED |= {"overexposure", "vignette"}


def noise(*shape):
    return np.random.default_rng(0).integers(0, 256, (*shape, 3), np.uint8)


def run(pixels, name, severity=5, seed=0):
    return corrupt(pixels, name, severity, np.random.default_rng(seed))


def test_the_usual_order():
    assert " ".join(CORRUPTIONS) == (
        "gaussian_noise shot_noise impulse_noise defocus_blur glass_blur motion_blur zoom_blur "
        "snow frost fog brightness contrast elastic_transform pixelate jpeg_compression"
    )


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("name", CORRUPTIONS + CAMERA_FAULTS)
def test_any_shape_works_and_the_input_is_untouched(name):
    for shape in [(1, 1), (2, 3), (28, 28), (5, 700), (130, 86)]:
        for pixels in (noise(*shape)[::-1], np.zeros((*shape, 3), np.uint8)):
            pixels.flags.writeable = False
            result = run(pixels, name)
            assert (result.shape, result.dtype) == (pixels.shape, np.uint8)


@pytest.mark.parametrize("name", CORRUPTIONS + CAMERA_FAULTS)
def test_the_seed_decides(name):
    pixels = noise(32, 32)
    assert np.array_equal(run(pixels, name), run(pixels, name))
    assert np.array_equal(run(pixels, name), run(pixels, name, seed=1)) == (name in FIXED)


@pytest.mark.parametrize(("shape", "sigma"), [((84, 300), 0.04), ((300, 85), 0.08)])
def test_the_shorter_side_picks_the_constants(shape, sigma):
    result = run(np.full((*shape, 3), 128, np.uint8), "gaussian_noise", 1)
    assert result.std() == pytest.approx(255 * sigma, rel=0.02)


@pytest.mark.parametrize(
    ("shape", "shares"),
    [((32, 2000), (0.01, 0.02, 0.03, 0.05, 0.07)), ((224, 224), (0.03, 0.06, 0.09, 0.17, 0.27))],
)
def test_impulse_noise_is_half_salt_and_half_pepper(shape, shares):
    for severity, share in enumerate(shares, 1):
        result = run(np.full((*shape, 3), 128, np.uint8), "impulse_noise", severity)
        for value in (0, 255):
            assert (result == value).mean() == pytest.approx(share / 2, rel=0.1)


@pytest.mark.parametrize(("side", "added", "contrast"), [(32, 0.45, 22.3), (96, 0.75, 20.5)])
def test_frost_has_the_photographs_brightness_and_contrast(side, added, contrast):
    black = np.zeros((side, side, 3), np.uint8)
    panes = np.array([run(black, "frost", seed=seed) for seed in range(500)], np.float32) / added
    assert panes.mean((0, 1, 2)) == pytest.approx((143, 164, 176), rel=0.07)
    assert panes.mean(3).std((1, 2)).mean() == pytest.approx(contrast, rel=0.1)


@pytest.mark.parametrize("sigma", [0.96, 6.4, 170.8])
def test_smoothing_in_the_cosine_basis_is_a_gaussian_filter(sigma):
    field = np.random.default_rng(0).normal(size=(20, 33))
    expected = ndimage.gaussian_filter(field, sigma, mode="reflect", truncate=3)
    np.testing.assert_allclose(smooth(field, sigma), expected, atol=1e-12)


@pytest.mark.parametrize(
    ("pixels", "name", "severity", "message"),
    [
        (noise(4, 4), "mist", 1, "unknown corruption 'mist'.*fog"),
        (noise(4, 4), "fog", 0, "no severity 0"),
        (noise(4, 4) / 255, "fog", 1, "float64"),
        (noise(2, 4, 3), "fog", 1, "one uint8 image"),
    ],
)
def test_mistakes_are_named(pixels, name, severity, message):
    with pytest.raises(TipiError, match=message):
        run(pixels, name, severity)


def test_an_image_depends_on_its_index_and_not_on_the_others():
    images = noise(4, 8, 8)
    others = [images[2], images[2], images[2]]
    mine, theirs = (corrupted(each, "gaussian_noise", 3) for each in (images, others))
    assert np.array_equal(mine[2], theirs[2])
    assert not np.array_equal(theirs[1], theirs[2])
    assert not np.array_equal(mine[2], corrupted(images, "gaussian_noise", 3, seed=1)[2])


@pytest.mark.parametrize(("name", "place"), [("gaussian_noise", 0), ("elastic_transform", 12)])
def test_a_seed_keeps_its_meaning(name, place):
    images = noise(2, 8, 8)
    key = np.random.SeedSequence(7, spawn_key=(place, 3, 1))
    assert np.array_equal(corrupted(images, name, 3, seed=7)[1], run(images[1], name, 3, key))
