import re

import numpy as np
import pytest
from matplotlib.figure import Figure
from PIL import Image
from typer.testing import CliRunner

from tipi.cli import app
from tipi.common.errors import TipiError
from tipi.data.datasets import open_dataset
from tipi.demo import digits as demo
from tipi.demo.picture import CREATOR, DEFAULT_PICTURE, is_ours


def run(*arguments):
    """The table's figures, as a row for each method."""
    result = CliRunner().invoke(app, ["demo", *arguments], catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return np.array(re.findall(r"([\d.]+)%", result.stdout), float).reshape(len(demo.METHODS), -1)


def test_ours_gains_under_drift_and_keeps_clean_accuracy(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    unadapted, tent, ours = run()
    assert unadapted[0] > 93
    assert ours[0] > unadapted[0] - 3
    assert (ours[1:] > unadapted[1:] + 10).all()
    assert ours[-1] > tent[-1] + 5
    assert tent[-1] > unadapted[-1]  # the rival works
    with Image.open(tmp_path / "tipi-demo.png") as picture:
        colours = {colour for _, colour in picture.convert("RGB").getcolors(2**24)}
    assert {(0xE6, 0x9F, 0x00), (0x00, 0x72, 0xB2)} <= colours


def test_the_table_holds_what_was_measured_with_the_options_given(tmp_path, monkeypatch):
    def compare(*, seed, batch_size):
        assert (seed, batch_size) == (7, 33)
        stream = np.arange(len(demo.STRETCHES) * demo.STRETCH)
        return {name: stream < demo.STRETCH * (row + 0.5) for row, name in enumerate("abc")}

    monkeypatch.setattr(demo, "compare", compare)
    out = tmp_path / "new" / "picture.SVG"
    figures = run("--seed", "7", "--batch-size", "33", "--out", str(out))
    assert figures.tolist() == [[50, 0, 0, 0, 12.5], [100, 50, 0, 0, 37.5], [100, 100, 50, 0, 62.5]]
    assert "<svg" in out.read_text()


@pytest.fixture
def no_training(monkeypatch):
    hits = np.ones(len(demo.STRETCHES) * demo.STRETCH, bool)
    monkeypatch.setattr(demo, "compare", lambda **_: dict.fromkeys("abc", hits))


@pytest.mark.usefixtures("no_training")
@pytest.mark.parametrize("suffix", ["png", "svg", "pdf"])
def test_the_demo_replaces_its_own_picture_and_no_other_unless_told_to(tmp_path, suffix):
    out = tmp_path / f"mine.{suffix}"
    Figure().savefig(out)
    mine = out.read_bytes()
    with pytest.raises(TipiError, match="already exists"):
        run("--out", str(out))
    assert out.read_bytes() == mine
    run("--out", str(out), "--overwrite")
    assert out.read_bytes() != mine
    assert is_ours(out)


@pytest.mark.usefixtures("no_training")
def test_the_first_releases_picture_is_replaced(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Figure().savefig(DEFAULT_PICTURE)
    assert not is_ours(DEFAULT_PICTURE)
    Figure(figsize=(9, 4.5), dpi=150).savefig(DEFAULT_PICTURE)
    run()
    assert CREATOR.encode() in DEFAULT_PICTURE.read_bytes()


def test_the_stream_is_seeded_and_starts_with_untouched_unseen_digits():
    pixels, labels = demo.drifting_stream(1)
    np.testing.assert_array_equal(pixels, demo.drifting_stream(1)[0])
    assert not np.array_equal(labels, demo.drifting_stream(2)[1])
    test = open_dataset("digits", split="test")
    truth = {image.tobytes(): label for image, label in zip(test.images, test.labels, strict=True)}
    found = [truth.get(image.tobytes()) for image in pixels]
    assert found[: demo.STRETCH] == labels[: demo.STRETCH].tolist()
    assert set(found[demo.STRETCH :]) == {None}


@pytest.mark.parametrize("option", [("--batch-size", "0"), ("--seed", "-1")])
def test_numbers_out_of_range_are_refused(option):
    assert CliRunner().invoke(app, ["demo", *option]).exit_code == 2


def test_a_file_that_is_no_picture_is_refused_at_once(tmp_path):
    with pytest.raises(TipiError, match=r"end its name with \.png"):
        run("--out", str(tmp_path / "notes.txt"))
