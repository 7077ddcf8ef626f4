import numpy as np
import pytest
import torch
from PIL import Image
from timm.data import create_transform

from tipi.common.errors import TipiError
from tipi.models import Preprocessing, from_timm
from tipi.models.image_processors import as_preprocessing

HALVES = (0.5, 0.5, 0.5)
SHAPES = [(75, 100), (101, 66), (85, 128), (40, 40), (13, 22)]


def noise(shape):
    return np.random.default_rng(0).integers(0, 256, (*shape, 3), np.uint8)


def assert_matches(preprocessing, reference):
    """On noise, a crop that is one pixel off differs by tens of levels."""
    for pixels in map(noise, SHAPES):
        ours = preprocessing.tensor(preprocessing.fit(pixels)[None])[0]
        theirs = reference(Image.fromarray(pixels))
        assert ours.shape == theirs.shape
        assert (ours - theirs).abs().mean() * max(preprocessing.std) * 255 < 0.5


@pytest.mark.parametrize("size", [(32, 32), (24, 40)])
@pytest.mark.parametrize("crop_mode", ["center", "squash", "border"])
@pytest.mark.parametrize(("crop_pct", "interpolation"), [(0.875, "bilinear"), (1.0, "bicubic")])
def test_matches_timm(size, crop_mode, crop_pct, interpolation):
    module = torch.nn.Identity()
    module.pretrained_cfg = {
        "input_size": (3, *size),
        "mean": (0.4, 0.5, 0.6),
        "std": (0.2, 0.25, 0.3),
        "crop_pct": crop_pct,
        "crop_mode": crop_mode,
        "interpolation": interpolation,
    }
    preprocessing = from_timm.describe(module).preprocessing
    assert_matches(preprocessing, create_transform(**module.pretrained_cfg))


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("ViT", {"size": 32}),
        ("DeiT", {"size": 36, "crop_size": 32}),
        ("ConvNext", {"size": {"shortest_edge": 32}}),
        ("ConvNext", {"size": {"shortest_edge": 384}}),
        ("CLIP", {"size": 32, "crop_size": 32}),
        ("EfficientNet", {"size": 32, "include_top": True, "rescale_offset": True}),
        ("MobileViT", {"size": 36, "crop_size": 32}),
        ("MobileViT", {"size": 28, "crop_size": 32}),  # padded
        ("Levit", {}),
        ("Levit", {"size": {"height": 40, "width": 50}, "crop_size": 32}),
        ("PoolFormer", {"size": {"shortest_edge": 400}, "crop_size": 400}),
        ("PoolFormer", {"size": {"height": 32, "width": 32}, "crop_size": 32}),
        ("Siglip", {}),
        ("DeiT", {"size": 257, "crop_size": 224}),
    ],
)
def test_matches_transformers(name, options):
    import transformers

    processor = getattr(transformers, f"{name}ImageProcessor")(**options)
    assert_matches(
        as_preprocessing(processor),
        lambda image: processor(image, return_tensors="pt").pixel_values[0],
    )


@pytest.mark.parametrize("name", ["Perceiver", "PPLCNet"])
def test_processors_that_round_in_their_own_way_match_within_a_pixel(name):
    import transformers

    processor = getattr(transformers, f"{name}ImageProcessor")()
    preprocessing = as_preprocessing(processor)
    blurred = Image.fromarray(noise((4, 5))).resize((500, 375), Image.BILINEAR)
    ours = preprocessing.tensor(preprocessing.fit(np.array(blurred))[None])
    theirs = processor(blurred, return_tensors="pt").pixel_values
    assert (ours - theirs).abs().mean() * max(preprocessing.std) * 255 < 1


@pytest.mark.parametrize(
    ("name", "options", "cause"),
    [
        ("ViT", {"do_resize": False}, "depends on the image"),
        ("TextNet", {"size": {"shortest_edge": 64}}, "depends on the image"),
        ("DeiT", {"do_resize": False, "crop_size": 32}, "does more than"),
        ("Siglip2", {}, "spatial_shapes"),
        ("ImageGPT", {"size": 8, "clusters": [[0, 0, 0], [1, 1, 1]]}, "input_ids"),
        ("ImageGPT", {}, "Clusters must be provided"),
    ],
)
def test_a_processor_that_cannot_be_reproduced_gets_one_line(name, options, cause):
    import transformers

    with pytest.raises(TipiError, match=f"^tipi cannot reproduce what {name}.*{cause}.*factory.*$"):
        as_preprocessing(getattr(transformers, f"{name}ImageProcessor")(**options))


def test_an_image_at_size_is_not_cropped_again():
    pixels = noise((32, 32))
    assert np.array_equal(Preprocessing([32, 32], HALVES, HALVES, (40, 40)).fit(pixels), pixels)


def test_without_crop_the_whole_image_is_stretched():
    pixels = noise((20, 50))
    fitted = Preprocessing((8, 12), HALVES, HALVES, (16, 24)).fit(pixels, crop=False)
    assert np.array_equal(fitted, Image.fromarray(pixels).resize((12, 8), Image.BILINEAR))


def test_a_long_thin_image_is_not_scaled_whole():
    pixels = np.full((1, 1_000_000, 3), 7, np.uint8)  # 150 GB if it were
    assert (Preprocessing((224, 224), HALVES, HALVES).fit(pixels) == 7).all()


def test_one_mean_gives_grey():
    pixels = noise((8, 8))
    x = Preprocessing((8, 8), (0.0,), (1 / 255,)).tensor(pixels[None])
    assert x.shape == (1, 1, 8, 8)
    assert np.allclose(x[0, 0], Image.fromarray(pixels).convert("L"), atol=0.51)


@pytest.mark.parametrize(
    "change",
    [{"size": 32}, {"mean": 0.5}, {"std": (1, 0, 1)}, {"crop_mode": "x"}, {"interpolation": "x"}],
)
def test_bad_settings_are_named(change):
    with pytest.raises(TipiError, match=next(iter(change))):
        Preprocessing(**{"size": (8, 8), "mean": HALVES, "std": HALVES} | change)
