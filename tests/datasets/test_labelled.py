import os
import shutil

import numpy as np
import pytest
from PIL import Image

from tipi.common.errors import TipiError
from tipi.data.datasets import open_dataset


def fill(folder, *names):
    for level, name in enumerate(names):
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        Image.new("L", (5, 4), level).save(folder / name)
    return str(folder)


def levels(dataset):
    return [dataset.images[index].max() for index in range(len(dataset.images))]


def test_class_folders(tmp_path):
    data = open_dataset(fill(tmp_path, "dog/1.png", "cat/10.png", "cat/2.PNG", ".trash/3.png"))
    assert data.classes == ("cat", "dog")
    assert (data.labels.tolist(), levels(data)) == ([0, 0, 1], [2, 1, 0])
    assert data.images[0].shape == (4, 5, 3)


def test_numbered_folders_are_class_indices(tmp_path):
    data = open_dataset(fill(tmp_path, "10/a.png", "02/a.png"))
    assert (data.classes, data.labels.tolist(), levels(data)) == (None, [2, 10], [1, 0])


@pytest.mark.parametrize(("first", "second"), [("7", "3"), ("7.0", "3.0"), ("7", "03")])
def test_a_table_of_numbers(tmp_path, first, second):
    source = fill(tmp_path, "a.png", "b.png")
    (tmp_path / "labels.csv").write_text(f"file,label\nb.png,{second}\na.png,{first}\n")
    data = open_dataset(source)
    assert (data.classes, data.labels.tolist()) == (None, [7, 3])


def test_one_class_spelt_two_ways_stays_one_class(tmp_path):
    source = fill(tmp_path, "a.png", "b.png", "c.png")
    (tmp_path / "labels.csv").write_text("file,label\na.png,Cat\nb.png,dog\nc.png,cat\n")
    data = open_dataset(source)
    assert (data.classes, data.labels.tolist()) == (("Cat", "dog"), [0, 1, 0])


def test_an_array_file(tmp_path):
    path, images = tmp_path / "set.npz", np.arange(2, dtype=np.uint8).repeat(25).reshape(2, 5, 5, 1)
    seen = set()
    for pixels, labels in ((images, [4, 1]), (images, [4, 2]), (images[::-1], [4, 2])):
        np.savez(path, images=pixels, labels=labels)
        data = open_dataset(str(path))
        assert (data.labels.tolist(), levels(data)) == (labels, pixels[:, 0, 0, 0].tolist())
        seen.add(data.fingerprint)
    assert len(seen) == 3
    np.savez(path, images=images)
    with pytest.raises(TipiError, match="has no labels"):
        open_dataset(str(path))


def test_the_fingerprint_follows_the_contents_alone(tmp_path):
    source = fill(tmp_path / "set", "cat/a.bmp", "dog/b.bmp")
    first = open_dataset(source).fingerprint
    copy = shutil.copytree(source, tmp_path / "copy", copy_function=shutil.copy)
    assert open_dataset(str(copy)).fingerprint == first

    (copy / "dog").rename(copy / "fox")
    assert open_dataset(str(copy)).fingerprint != first

    image = tmp_path / "set/cat/a.bmp"
    before = image.stat()
    while image.stat().st_ctime_ns == before.st_ctime_ns:  # file clocks tick coarsely
        Image.new("L", (5, 4), 99).save(image)
    os.utime(image, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert image.stat().st_size == before.st_size
    assert open_dataset(source).fingerprint != first


def test_unchanged_files_are_not_hashed_again(tmp_path, monkeypatch):
    source = fill(tmp_path, "cat/a.png")
    first = open_dataset(source).fingerprint
    monkeypatch.delattr("hashlib.file_digest")
    assert open_dataset(source).fingerprint == first


@pytest.mark.parametrize(
    ("names", "options", "message"),
    [
        ((), {}, "holds no images"),
        (("a.png",), {}, "has no labels"),
        (("cat/a.png", "stray.png"), {}, "stray.png has no label"),
        (("cat/a.png",), {"split": "train"}, "has no splits"),
        (("train/cat/a.png", "val/cat/a.png"), {}, "give one of them"),
    ],
)
def test_mistakes_are_named(tmp_path, names, options, message):
    with pytest.raises(TipiError, match=message):
        open_dataset(fill(tmp_path, *names), **options)


def test_a_folder_named_like_an_official_set_is_never_mistaken_for_it(tmp_path, monkeypatch):
    fill(tmp_path, "digits/1/a.png")
    monkeypatch.chdir(tmp_path)
    with pytest.raises(TipiError, match="both"):
        open_dataset("digits")
    assert len(open_dataset("./digits")) == 1


@pytest.mark.parametrize("name", ["set", "set.npz"])
def test_a_stated_bit_depth_scales_the_images_and_enters_the_fingerprint(tmp_path, name):
    values = np.full((5, 5), 1023, np.uint16)
    np.savez(tmp_path / "set.npz", images=values[None], labels=[0])
    (tmp_path / "set/cat").mkdir(parents=True)
    Image.fromarray(values).save(tmp_path / "set/cat/a.png")
    ten, twelve = (open_dataset(str(tmp_path / name), bit_depth=bits) for bits in (10, 12))
    assert (levels(ten), levels(twelve)) == ([255], [64])
    assert ten.fingerprint != twelve.fingerprint
    with pytest.raises(TipiError, match="from 8 to 16"):
        open_dataset(str(tmp_path / name), bit_depth=4095)


def test_each_page_is_an_image_of_its_files_class(tmp_path):
    source = fill(tmp_path, "cat/a.tif", "dog/b.png")
    first, second = (Image.new("L", (5, 4), level) for level in (7, 8))
    first.save(tmp_path / "cat/a.tif", append_images=[second])
    data = open_dataset(source)
    assert (data.labels.tolist(), levels(data)) == ([0, 0, 1], [7, 8, 1])
