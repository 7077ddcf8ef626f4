import struct
import zlib

import numpy as np
import pytest
from PIL import Image, ImageOps

from tipi.common.errors import TipiError
from tipi.data.images import list_images, read_image
from tipi.models import Preprocessing

RGB = np.random.default_rng(0).integers(0, 256, (6, 9, 3), dtype=np.uint8)
GREY = RGB[..., 0]


def png(width, height, depth, rows):
    """An RGB PNG, at sizes and depths that Pillow does not write."""
    header = struct.pack(">IIBBBBB", width, height, depth, 2, 0, 0, 0)
    chunks = (b"IHDR" + header, b"IDAT" + zlib.compress(rows), b"IEND")
    return b"\x89PNG\r\n\x1a\n" + b"".join(
        struct.pack(">I", len(c) - 4) + c + struct.pack(">I", zlib.crc32(c)) for c in chunks
    )


@pytest.mark.parametrize(
    ("name", "mode"),
    [("a.PNG", "RGB"), ("a.png", "RGBA"), ("a.tif", "CMYK"), ("a.webp", "RGB"), ("a.bmp", "RGB")],
)
def test_colour_modes_give_the_same_pixels(tmp_path, name, mode):
    Image.fromarray(RGB).convert(mode).save(tmp_path / name, lossless=True)
    assert np.array_equal(read_image(tmp_path / name), RGB)


@pytest.mark.parametrize(
    ("name", "values"),
    [
        ("a.png", GREY),
        ("a.png", GREY.astype(np.uint16) * 257),
        ("a.pgm", GREY.astype(np.uint16) * 257),
        ("a.tif", (GREY.astype(np.uint16) * 257).astype(">u2")),
        ("a.tif", GREY.astype(np.int32)),
        ("a.tif", GREY.astype(np.float32) / 255),
    ],
)
def test_grey_depths_give_the_same_pixels(tmp_path, name, values):
    Image.fromarray(values).save(tmp_path / name)
    assert np.array_equal(read_image(tmp_path / name), np.dstack([GREY] * 3))


def test_sixteen_bit_colour(tmp_path):
    rows = b"".join(b"\0" + (row.astype(int) * 257).astype(">u2").tobytes() for row in RGB)
    (tmp_path / "a.png").write_bytes(png(9, 6, 16, rows))
    assert np.array_equal(read_image(tmp_path / "a.png"), RGB)


def test_transparency_is_white_whatever_colour_it_hides(tmp_path):
    palette = Image.fromarray(np.array([[0, 1]], np.uint8))
    palette.putpalette([255, 0, 0, 0, 0, 255])
    palette.save(tmp_path / "p.png", transparency=0)
    Image.fromarray(np.array([[[9, 9, 9, 0], [0, 0, 255, 255]]], np.uint8)).save(tmp_path / "a.png")
    for name in ("p.png", "a.png"):
        assert read_image(tmp_path / name).tolist() == [[[255, 255, 255], [0, 0, 255]]]


@pytest.mark.parametrize("orientation", range(1, 9))
@pytest.mark.parametrize("name", ["a.png", "a.tif", "a.webp"])
def test_exif_orientations(tmp_path, name, orientation):
    image = Image.fromarray(GREY)
    image.getexif()[0x0112] = orientation
    image.save(tmp_path / name, exif=image.getexif(), lossless=True)
    assert np.array_equal(read_image(tmp_path / name)[..., 0], ImageOps.exif_transpose(image))


def test_a_mistyped_exif_tag_is_harmless(tmp_path):
    tags = struct.pack("<HHII", 0x112, 3, 1, 6) + struct.pack("<HHI4s", 0x11A, 2, 4, b"abc")
    exif = b"Exif\0\0II*\0" + struct.pack("<IH", 8, 2) + tags + bytes(4)
    Image.fromarray(np.rot90(RGB)).save(tmp_path / "a.png", exif=exif)
    assert np.array_equal(read_image(tmp_path / "a.png"), RGB)


@pytest.mark.parametrize("keep", [0, 0.3, 0.9])
def test_a_truncated_file_is_named(tmp_path, keep):
    path = tmp_path / "cut.jpg"
    Image.fromarray(np.tile(RGB, (9, 9, 1))).save(path)
    path.write_bytes(path.read_bytes()[: int(path.stat().st_size * keep)])
    with pytest.raises(TipiError, match=r"cut\.jpg"):
        read_image(path)


@pytest.mark.parametrize("side", [9000, 60000])
def test_the_pixel_limit_is_checked_from_the_header(tmp_path, side):
    (tmp_path / "huge.png").write_bytes(png(side, side, 8, b""))
    with pytest.raises(TipiError, match=r"huge\.png.*80,000,000"):
        read_image(tmp_path / "huge.png")


def test_listing_is_in_natural_order_without_litter(tmp_path):
    wanted = ["day2/frame2.JPG", "day2/Frame10.png", "day10/é 1.webp"]
    litter = [".DS_Store", "day2/._frame2.JPG", "__MACOSX/a.jpg", ".cache/a.png", "Thumbs.db"]
    for name in wanted + litter:
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).touch()
    (tmp_path / "day2" / "loop").symlink_to(tmp_path)
    assert list_images(tmp_path) == [tmp_path / name for name in wanted]


def test_a_large_jpeg_is_decoded_small_and_fits_the_same(tmp_path):
    coarse = np.random.default_rng(0).integers(0, 256, (9, 12, 3), np.uint8)
    Image.fromarray(coarse).resize((1200, 900)).save(path := tmp_path / "photo.jpg")
    fit = Preprocessing((64, 64), (0.5,) * 3, (0.25,) * 3)
    small, whole = read_image(path, fit.enough), read_image(path)
    assert (small.shape, whole.shape) == ((225, 300, 3), (900, 1200, 3))
    assert np.abs(fit.fit(small).astype(int) - fit.fit(whole)).mean() < 1.5
