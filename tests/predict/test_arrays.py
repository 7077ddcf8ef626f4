import tracemalloc

import numpy as np
import pytest

from tipi.common.errors import TipiError
from tipi.data.arrays import read_arrays

RGB = np.random.default_rng(0).integers(0, 256, (5, 6, 9, 3), dtype=np.uint8)
RGB[0] = RGB[0] % 2  # On its own, this image would pass for 0..1.


def read(tmp_path, values, **options):
    np.save(tmp_path / "a.npy", values)
    images, _ = read_arrays(tmp_path / "a.npy", **options)
    return np.stack([images[i] for i in range(len(images))])


@pytest.mark.parametrize(
    "values",
    [
        RGB,
        RGB.transpose(0, 3, 1, 2),
        np.asfortranarray(RGB),
        RGB / 255,
        (RGB / 255).astype(np.float16),
        RGB.astype(np.float32),
        RGB.astype(np.int64),
        RGB.astype(np.uint16) * 257,
        np.concatenate([RGB, np.full((5, 6, 9, 1), 255, np.uint8)], axis=3),
    ],
)
def test_layouts_and_ranges_give_the_same_pixels(tmp_path, values):
    assert np.array_equal(read(tmp_path, values), RGB)


@pytest.mark.parametrize("values", [RGB[..., 0], RGB[..., :1], RGB[:, None, ..., 0]])
def test_grey(tmp_path, values):
    assert np.array_equal(read(tmp_path, values), RGB[..., :1].repeat(3, axis=3))


def test_one_image(tmp_path):
    assert np.array_equal(read(tmp_path, RGB[1]), RGB[1:2])


@pytest.mark.parametrize(
    ("values", "cause"),
    [
        (RGB / 128 - 1, "normalisation"),
        (RGB / 16, "neither"),
        (RGB[:3, ..., 0], "channels"),
        (RGB[:, :3], "channels"),
        (RGB.reshape(5, -1), "channels"),
        (RGB[:0], "no pixels"),
        (np.array([{}, {}]), "plain numbers"),
    ],
)
def test_what_is_ambiguous_is_refused(tmp_path, values, cause):
    with pytest.raises(TipiError, match=cause):
        read(tmp_path, values)


def test_a_nan_spoils_only_its_own_image(tmp_path):
    values = RGB / 255
    values[2, 0, 0] = np.nan
    np.save(tmp_path / "a.npy", values)
    images, _ = read_arrays(tmp_path / "a.npy")
    assert np.array_equal(images[3], RGB[3])
    with pytest.raises(TipiError, match=r"a\.npy#2"):
        images[2]


def test_archives(tmp_path):
    path = tmp_path / "a.npz"
    np.savez(path, RGB, labels=np.arange(5.0)[:, None])
    images, labels = read_arrays(path)
    assert np.array_equal(images[4], RGB[4])
    assert labels.tolist() == [0, 1, 2, 3, 4]
    for arrays, cause in [
        ({"x_train": RGB, "x_test": RGB}, "x_train"),
        ({"images": RGB, "labels": np.arange(4)}, "one per image"),
        ({"images": RGB, "labels": np.arange(5) / 2}, "whole"),
    ]:
        np.savez(path, **arrays)
        with pytest.raises(TipiError, match=cause):
            read_arrays(path)
    path.write_bytes(path.read_bytes()[:200])
    with pytest.raises(TipiError, match="damaged"):
        read_arrays(path)


def test_a_compressed_archive_is_never_loaded_whole(tmp_path):
    values = np.ones((400, 100, 100, 3), np.float32)
    np.savez_compressed(tmp_path / "a.npz", images=values)
    tracemalloc.start()
    try:
        images, _ = read_arrays(tmp_path / "a.npz")
        assert images[399].min() == 255
        assert tracemalloc.get_traced_memory()[1] < values.nbytes / 3
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize(("dtype", "bits"), [("u2", 8), ("u2", 10), (">u2", 14), ("i4", 12)])
def test_fewer_bits_than_the_type_holds_must_be_stated(tmp_path, dtype, bits):
    values = np.rint(RGB * ((2**bits - 1) / 255)).astype(dtype)
    with pytest.raises(TipiError, match=r"a\.npy.*--bit-depth"):
        read(tmp_path, values)
    assert np.array_equal(read(tmp_path, values, bit_depth=bits), RGB)
    assert np.array_equal(read(tmp_path, values[:1], bit_depth=bits), RGB[:1])
