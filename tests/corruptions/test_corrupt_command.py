import numpy as np
import pytest
from PIL import Image
from typer.testing import CliRunner

from tipi.cli import app
from tipi.common.errors import TipiError
from tipi.data.arrays import read_arrays
from tipi.data.corruptions import CORRUPTIONS, copies, corrupted
from tipi.data.images import list_images, read_image
from tipi.data.labels import labels_for

IMAGES = np.random.default_rng(0).integers(0, 256, (4, 12, 16, 3), np.uint8)
FOG = ("--corruption", "fog", "--severity", "2")


def run(source, out, *options):
    return CliRunner().invoke(app, ["corrupt", str(source), "--out", str(out), *options])


def folder(root, *names):
    for name, pixels in zip(names, IMAGES, strict=False):
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(pixels).save(root / name)
    return root


def labelled(root):
    files = list_images(root)
    names = [file.relative_to(root).as_posix() for file in files]
    return dict(zip(names, labels_for(files, root), strict=True))


def contents(root):
    return {path: path.read_bytes() for path in root.rglob("*") if path.is_file()}


def test_a_folder_keeps_its_classes_and_gets_the_librarys_pixels(tmp_path):
    source = folder(tmp_path / "in", "cat/2.bmp", "cat/10.png", "dog/café x.TIFF", "dog/z/1.png")
    assert run(source, tmp_path / "out", *FOG, "--seed", "7").exit_code == 0
    copy = tmp_path / "out/fog/2"
    assert labelled(copy) == {
        "cat/2.png": "cat",
        "cat/10.png": "cat",
        "dog/café x.png": "dog",
        "dog/z/1.png": "dog",
    }
    pixels = [read_image(file) for file in list_images(copy)]
    assert np.array_equal(pixels, corrupted(IMAGES, "fog", 2, seed=7))


def test_labels_follow_files_whose_names_would_collide(tmp_path):
    source = folder(tmp_path / "in", "a.jpg", "a.png", "=x/b.png", "unlabelled.png")
    (source / "labels.csv").write_text("\ufefffile;label\r\na.jpg;1\r\na.png;2\r\nb.png;x, y\r\n")
    assert run(source, tmp_path / "out", *FOG).exit_code == 0
    assert labelled(tmp_path / "out/fog/2") == {
        "a.jpg.png": "1",
        "a.png.png": "2",
        "=x/b.png.png": "x, y",
        "unlabelled.png.png": None,
    }
    assert "\n=" not in (tmp_path / "out/fog/2/labels.csv").read_text()


def test_an_unreadable_image_is_named_and_the_rest_are_written(tmp_path):
    source = folder(tmp_path / "in", "sub/a.png", "b.png")
    (source / "a.png").write_text("not an image")
    (source / "labels.csv").write_text("a.png,0\nb.png,1\n")
    result = run(source, tmp_path / "out", *FOG)
    assert result.exit_code == 1
    assert f"failed: {source / 'a.png'}" in result.output
    assert labelled(tmp_path / "out/fog/2") == {"b.png": "1", "sub/a.png": None}


def test_the_default_is_everything_and_size_makes_squares(tmp_path):
    assert run(folder(tmp_path / "in", "a.png"), tmp_path / "out", "--size", "8").exit_code == 0
    files = list((tmp_path / "out").rglob("*.png"))
    assert set(files) == {tmp_path / f"out/{n}/{s}/a.png" for n in CORRUPTIONS for s in "12345"}
    assert {read_image(file).shape for file in files} == {(8, 8, 3)}


def test_a_camera_fault_is_added_to_all_by_name(tmp_path):
    options = ["--corruption", "all", "--corruption", "low_light", "--severity", "1"]
    assert run(folder(tmp_path / "in", "a.png"), tmp_path / "out", *options).exit_code == 0
    assert {path.name for path in (tmp_path / "out").iterdir()} == {*CORRUPTIONS, "low_light"}


def test_earlier_copies_inside_the_input_are_not_read(tmp_path):
    source = folder(tmp_path, "a.png", "first/mine.png")
    for out in (source / "first", source / "second", source):
        assert run(source, out, *FOG).exit_code == 0
        assert list_images(out / "fog/2") == [out / "fog/2/a.png", out / "fog/2/first/mine.png"]
    assert run(source / "fog/2", source / "twice", *FOG).exit_code == 0


def test_nothing_is_overwritten(tmp_path):
    source = folder(tmp_path / "fog/2", "a.png")
    before = contents(tmp_path)
    result = run(source, tmp_path, "--corruption", "snow", *FOG)
    assert "already exists" in str(result.exception)
    assert contents(tmp_path) == before


@pytest.mark.parametrize("name", ["in", "in.npz"])
def test_a_failed_run_leaves_no_files(tmp_path, monkeypatch, name):
    def fill_disk(pixels, index, *_):
        if index == 2:
            raise OSError("disk full")
        return pixels

    folder(tmp_path / "in", "a.png", "b.png", "c.png", "d.png")
    np.savez(tmp_path / "in.npz", images=IMAGES)
    monkeypatch.setattr(copies, "corrupt_nth", fill_disk)
    assert str(run(tmp_path / name, tmp_path / "out", *FOG).exception) == "disk full"
    assert not contents(tmp_path / "out")


def test_an_npz_keeps_its_labels(tmp_path):
    np.savez(tmp_path / "in.npz", images=IMAGES, labels=[3, 1, 4, 1])
    options = (*FOG, "--severity", "5", "--severity", "2")
    assert run(tmp_path / "in.npz", tmp_path / "out", *options).exit_code == 0
    for severity in (2, 5):
        with np.load(tmp_path / f"out/fog/{severity}.npz") as copy:
            assert np.array_equal(copy["images"], corrupted(IMAGES, "fog", severity))
            assert copy["labels"].tolist() == [3, 1, 4, 1]


def test_an_npy_stays_an_npy(tmp_path):
    np.save(tmp_path / "in.npy", IMAGES.transpose(0, 3, 1, 2))
    assert run(tmp_path / "in.npy", tmp_path, *FOG).exit_code == 0
    assert np.array_equal(np.load(tmp_path / "fog/2.npy"), corrupted(IMAGES, "fog", 2))


def test_a_bad_row_of_an_array_is_dropped_with_its_label(tmp_path):
    values = IMAGES / 255
    values[1, 0, 0] = np.nan
    np.savez(tmp_path / "in.npz", images=values, labels=[3, 1, 4, 5])
    result = run(tmp_path / "in.npz", tmp_path, *FOG)
    assert result.exit_code == 1
    assert "in.npz#1" in result.output
    images, labels = read_arrays(tmp_path / "fog/2.npz")
    assert labels.tolist() == [3, 4, 5]
    assert np.array_equal(images[1], corrupted(IMAGES, "fog", 2)[2])


@pytest.mark.parametrize(
    ("source", "options", "message"),
    [
        ("in", ("--corruption", "../mist"), "unknown corruption"),
        ("in", ("--severity", "6"), "no severity 6"),
        ("in", ("--seed", "-1"), "negative"),
        ("in", ("--size", "0"), "1 or more"),
        ("in", ("--size", "100000"), "limit"),
        ("in/a.png", (), "not a folder"),
        ("missing", (), "does not exist"),
        ("empty", (), "holds no"),
    ],
)
def test_mistakes_are_refused_before_anything_is_written(tmp_path, source, options, message):
    folder(tmp_path / "in", "a.png")
    (tmp_path / "empty").mkdir()
    error = run(tmp_path / source, tmp_path / "out", *options).exception
    assert isinstance(error, TipiError)
    assert message in str(error)
    assert not (tmp_path / "out").exists()


def test_y_is_kept_as_the_labels_and_other_arrays_are_named(tmp_path):
    np.savez(tmp_path / "in.npz", x=IMAGES, y=[3, 1, 4, 1], cameras=[0, 0, 1, 1])
    assert "not copied: cameras;" in run(tmp_path / "in.npz", tmp_path, *FOG).stderr
    assert read_arrays(tmp_path / "fog/2.npz")[1].tolist() == [3, 1, 4, 1]


def test_labels_stay_text_and_are_read_back(tmp_path):
    source = folder(tmp_path / "in", "a.jpg", "b.png", "c.png")
    (source / "labels.csv").write_text("a.jpg,=1+1\nb.png,''@x\nc.png,'tis\n")
    run(source, tmp_path / "out", *FOG)
    written = (tmp_path / "out/fog/2/labels.csv").read_text()
    assert written == "file,label\na.png,'=1+1\nb.png,''@x\nc.png,'tis\n"
    assert labelled(tmp_path / "out/fog/2") == {"a.png": "=1+1", "b.png": "'@x", "c.png": "'tis"}


def test_each_page_is_copied_at_the_stated_depth(tmp_path):
    grey = IMAGES[:2, ..., 0]
    first, second = map(Image.fromarray, np.rint(grey * (1023 / 255)).astype(np.uint16))
    first.save(tmp_path / "a.tif", append_images=[second])
    (tmp_path / "labels.csv").write_text("a.tif,7\n")
    assert run(tmp_path, tmp_path / "out", *FOG, "--bit-depth", "10").exit_code == 0
    assert labelled(tmp_path / "out/fog/2") == {"a#0.png": "7", "a#1.png": "7"}
    pixels = [read_image(file) for file in list_images(tmp_path / "out/fog/2")]
    assert np.array_equal(pixels, corrupted(grey[..., None].repeat(3, 3), "fog", 2))
