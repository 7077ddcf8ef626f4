import os
import sys
from pathlib import Path

import pytest
from PIL import Image

from tipi.cli import main


@pytest.fixture
def tipi(tmp_path, monkeypatch, capsys):
    def run(line):
        monkeypatch.setattr(sys, "argv", ["tipi", *line.split()])
        with pytest.raises(SystemExit) as stop:
            main()
        return stop.value.code or 0, *capsys.readouterr()

    monkeypatch.chdir(tmp_path)
    Image.new("RGB", (8, 8)).save("a.png")
    return run


@pytest.mark.parametrize(
    ("line", "cause", "remedy"),
    [
        ("predict x", "Missing argument", "predict --help"),
        ("predict x y --batch-size two", "'--batch-size'", "predict --help"),
        ("predict x y --out", "--out", "--help"),
        ("train a b --epoch 3", "No such option", "--epochs"),
        ("predcit", "No such command", "--help"),
        ("predict cifar10-resnet20 a.png --weights no.pt", "no.pt", "check the path"),
        ("bench no.toml --out out", "no.toml", "check the path"),
    ],
)
def test_a_mistake_gets_one_line(tipi, line, cause, remedy):
    status, out, err = tipi(line)
    assert (status, out, err.count("\n")) == (2, "", 1)
    assert cause in err
    assert remedy in err


@pytest.mark.parametrize("line", ["", "--help", "train --help"])
def test_help(tipi, line):
    status, out, err = tipi(line)
    assert (status, err) == (0, "")
    assert "Usage" in out


def test_ctrl_c_is_quiet(tipi, monkeypatch):
    def interrupt(*_, **__):
        raise KeyboardInterrupt

    monkeypatch.setattr("tipi.predict.inputs.open_inputs", interrupt)
    assert tipi("predict x a.png") == (130, "", "")


def test_a_huge_image_fails_with_our_message_alone(tipi, monkeypatch, recwarn):
    monkeypatch.setattr("PIL.Image.MAX_IMAGE_PIXELS", 50)
    monkeypatch.setattr("tipi.data.images.MAX_PIXELS", 40)
    Image.new("RGB", (4, 4)).save("b.png")
    status, _, err = tipi("corrupt . --out out --corruption contrast --severity 1")
    assert (status, recwarn.list) == (1, [])
    assert "scale it down" in err


@pytest.mark.skipif(os.name != "posix", reason="other systems refuse such names")
@pytest.mark.parametrize("source", [".", "\x1b[2J\x9b\u202e"])
def test_escape_codes_are_spelt_out(tipi, source):
    Path("\x1b[2J\x9b\u202e.png").touch()
    _, _, err = tipi(f"corrupt {source} --out out --corruption contrast --severity 1")
    assert ("failed: " if source == "." else "error: ") + r"\x1b[2J\x9b\u202e" in err
    assert all(line.isprintable() for line in err.split("\n"))


@pytest.mark.skipif(os.name != "posix", reason="needs named pipes")
@pytest.mark.parametrize(
    ("pipe", "line"),
    [
        ("p.png", "corrupt . --out out --corruption contrast --severity 1"),
        ("labels.csv", "corrupt . --out out"),
        ("p.npz", "corrupt p.npz --out out"),
        ("p.npy", "predict x p.npy"),
        ("p.mp4", "predict x p.mp4"),
        ("p.csv", "predict x a.png --labels p.csv"),
        ("p.csv", "predict x a.png --out p.csv --overwrite"),
        ("p", "predict x a.png --out o.csv --state p"),
        ("in/cat/p.png", "train cifar10-resnet20 in --out out"),
    ],
)
def test_a_pipe_is_named_and_not_waited_for(tipi, pipe, line):
    Path(pipe).parent.mkdir(parents=True, exist_ok=True)
    os.mkfifo(pipe)
    status, _, err = tipi(line)
    assert status in (1, 2)
    assert err.count(f"{pipe}: not a regular file") == 1


@pytest.mark.parametrize(
    "command", ["predict no_such:model in", "train no_such:model in", "corrupt in --corruption fog"]
)
def test_what_is_passed_over_is_counted(tipi, command):
    Path("in").mkdir()
    Path("a.png").rename("in/a.png")
    for name in ("b.mp4", "c.MP4", "notes.txt", ".DS_Store", "Thumbs.db"):
        Path("in", name).touch()
    Path("in/labels.csv").write_text("file,label\na.png,0\nb.png,1\n")
    _, _, err = tipi(f"{command} --out o.csv")
    assert "skipped 3 of 4 files, which are not images (2 .mp4, 1 .txt)" in err
    assert "1 of 2 rows name none of the images, such as 'b.png' on line 3" in err
