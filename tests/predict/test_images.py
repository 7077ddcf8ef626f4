import io
import struct
import zlib

import numpy as np
import pytest
from PIL import Image, ImageCms, ImageOps

from tipi.common.errors import TipiError
from tipi.data.images import decode_image, list_images, read_image
from tipi.data.pages import list_pages
from tipi.models import Preprocessing

RGB = np.random.default_rng(0).integers(0, 256, (6, 9, 3), dtype=np.uint8)
GREY = RGB[..., 0]


def png(width, height, depth, rows, *others):
    """An RGB PNG, at sizes and depths that Pillow does not write."""
    header = struct.pack(">IIBBBBB", width, height, depth, 2, 0, 0, 0)
    chunks = (b"IHDR" + header, *others, b"IDAT" + zlib.compress(rows), b"IEND")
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


def at_depth(pixels, bits):
    return np.rint(pixels * ((2**bits - 1) / 255)).astype(np.uint16)


def deep_png(values, *others):
    rows = b"".join(b"\0" + row.astype(">u2").tobytes() for row in values)
    return png(9, 6, 16, rows, *others)


def tiff(data, bits, *, channels=3, order="<", deflate=False, tags=()):
    """At depths that Pillow does not write."""
    data = zlib.compress(data) if deflate else data
    entries = {256: 9, 257: 6, 258: bits, 259: 8 if deflate else 1, 262: 2 if channels == 3 else 1}
    entries |= {273: 8, 277: channels, 278: 6, 279: len(data), **dict(tags)}
    table = [struct.pack(f"{order}HHIHH", t, 3, 1, v, 0) for t, v in sorted(entries.items())]
    start = struct.pack(f"{order}2sHI", b"II" if order == "<" else b"MM", 42, 8 + len(data))
    return b"".join([start, data, struct.pack(f"{order}H", len(table)), *table, bytes(4)])


def saved(values, format, **options):
    Image.fromarray(values).save(file := io.BytesIO(), format, **options)
    return file.getvalue()


def decode(file, **options):
    return decode_image(lambda: io.BytesIO(file), "the file", **options)


GREY_RGB = np.dstack([GREY] * 3)
DEEP_FILES = {
    "grey PNG": lambda v: saved(v[..., 0], "PNG"),
    "grey TIFF": lambda v: saved(v[..., 0], "TIFF", compression="tiff_lzw"),
    "grey PNM": lambda v: saved(v[..., 0], "PPM"),
    "colour PNG": deep_png,
    "colour TIFF": lambda v: tiff(v.astype("<u2").tobytes(), 16),
    "big-endian TIFF": lambda v: tiff(v.astype(">u2").tobytes(), 16, order=">"),
    "deflated TIFF": lambda v: tiff(v.astype(">u2").tobytes(), 16, order=">", deflate=True),
    "colour PNM": lambda v: b"P6 9 6 65535\n" + v.astype(">u2").tobytes(),
}


@pytest.mark.parametrize("bits", [8, 10, 12, 14])
@pytest.mark.parametrize("kind", DEEP_FILES)
def test_fewer_bits_in_16_must_be_stated(kind, bits):
    write, pixels = DEEP_FILES[kind], GREY_RGB if "grey" in kind else RGB
    with pytest.raises(TipiError, match=rf"the file: .*below {2**bits}.*--bit-depth"):
        decode(write(at_depth(pixels, bits)))
    for frame in (pixels, pixels // 16):  # A dark frame stays dark.
        assert np.array_equal(decode(write(at_depth(frame, bits)), bit_depth=bits), frame)
    assert np.array_equal(decode(write(at_depth(pixels, 16))), pixels)
    with pytest.raises(TipiError, match="need 16 bits"):
        decode(write(at_depth(pixels, 16)), bit_depth=bits)


@pytest.mark.parametrize("pixels", [RGB, RGB // 8])
def test_a_declared_depth_is_used(pixels):
    values = at_depth(pixels, 12)
    grey = np.dstack([pixels[..., 0]] * 3)
    packed = b"".join(bytes.fromhex("".join(f"{v:03x}" for v in r) + "0") for r in values[..., 0])
    for file, expected in [
        (deep_png(at_depth(pixels, 16), b"sBIT\x0c\x0c\x0c"), pixels),
        (tiff(values.astype("<u2").tobytes(), 16, tags={281: 4095}), pixels),
        (saved(values[..., 0], "TIFF", tiffinfo={281: 4095}), grey),
        (tiff(packed, 12, channels=1), grey),
        (b"P6 9 6 4095\n" + values.astype(">u2").tobytes(), pixels),
        (b"P5 9 6 4095\n" + values[..., 0].astype(">u2").tobytes(), grey),
    ]:
        assert np.array_equal(decode(file), expected)


def test_a_doubtful_declaration_is_not_trusted():
    values = at_depth(RGB, 12)
    unscaled = deep_png(values, b"sBIT\x0c\x0c\x0c")
    brightest = saved(values[..., 0] // 3, "TIFF", tiffinfo={281: int(values.max() // 3)})
    for file in (unscaled, brightest):
        with pytest.raises(TipiError, match="--bit-depth"):
            decode(file)
    assert np.array_equal(decode(unscaled, bit_depth=12), RGB)


def test_a_16_bit_tiff_whose_white_is_zero():
    file = tiff(at_depth(~GREY, 16).astype("<u2").tobytes(), 16, channels=1, tags={262: 0})
    assert np.array_equal(decode(file), GREY_RGB)


@pytest.mark.parametrize("orientation", range(1, 9))
@pytest.mark.parametrize("name", ["a.heic", "a.avif"])
def test_a_phones_photo_is_turned_once(tmp_path, name, orientation):
    corners = np.array([[0, 80], [160, 240]], np.uint8)
    image = Image.fromarray(corners.repeat(16, 0).repeat(32, 1)).convert("RGB")
    image.getexif()[0x0112] = orientation
    image.save(tmp_path / name, exif=image.getexif().tobytes(), quality=95)
    upright = np.asarray(ImageOps.exif_transpose(image), int)
    assert np.abs(read_image(tmp_path / name) - upright).mean() < 3


@pytest.mark.parametrize("name", ["a.tif", "a.gif", "a.webp", "a.png", "a.heic", "a.avif"])
def test_every_page_is_read_in_any_order(tmp_path, name):
    first, *others = (Image.new("RGB", (16, 16), (level,) * 3) for level in (0, 60, 120, 180))
    first.save(path := tmp_path / name, save_all=True, append_images=others)
    assert list(map(str, list_pages([path]))) == [f"{path}#{number}" for number in range(4)]
    order = [1, 3, 0, 0, 2, 1]
    levels = [read_image(path, page=number).mean() for number in order]
    assert levels == pytest.approx([60 * number for number in order], abs=3)
    with pytest.raises(TipiError, match="4 pages"):
        read_image(path)


def save_pages(path, pages):
    (first, tags), *others = pages
    for image, own in others:
        image.encoderinfo = {"tiffinfo": own}
    first.save(path, tiffinfo=tags, append_images=[image for image, _ in others])


def test_pages_differ_in_size_depth_and_orientation(tmp_path):
    pages = [(RGB, {}), (at_depth(GREY[:4], 16), {}), (np.rot90(RGB), {274: 6}), (RGB, {})]
    save_pages(path := tmp_path / "a.tif", [(Image.fromarray(v), tags) for v, tags in pages])
    for number in (0, 1, 2, 3, 2, 1):
        assert np.array_equal(read_image(path, page=number), GREY_RGB[:4] if number == 1 else RGB)


def test_previews_and_thumbnails_are_not_pages(tmp_path):
    photo, small = Image.new("RGB", (9, 6), "white"), Image.new("RGB", (3, 2))
    photo.copy().save(tmp_path / "a.mpo", save_all=True, append_images=[small.copy()])
    save_pages(tmp_path / "a.tif", [(small, {254: 1}), (photo, {254: 0}), (small.copy(), {254: 1})])
    for path in (tmp_path / "a.mpo", tmp_path / "a.tif"):
        assert list_pages([path]) == [(path, None)]
        assert np.array_equal(read_image(path), photo)


@pytest.mark.parametrize("format", ["PNG", "TIFF", "WEBP"])
def test_a_colour_profile_is_applied(format):
    srgb = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    swapped = srgb.replace(b"rXYZ", b"....").replace(b"bXYZ", b"rXYZ").replace(b"....", b"bXYZ")
    pixels = np.dstack([RGB, np.full_like(GREY, 255)])
    pixels[0, 0, 3] = 0
    shown = np.where(pixels[..., 3:], RGB, 255)
    for profile, expected in ((srgb, shown), (b"damaged", shown), (swapped, shown[..., ::-1])):
        file = saved(pixels, format, icc_profile=profile, lossless=True)
        assert np.abs(decode(file).astype(int) - expected).max() <= (profile is swapped)
    assert np.array_equal(decode(saved(GREY, "PNG", icc_profile=swapped)), GREY_RGB)
