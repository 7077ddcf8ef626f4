import sys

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
    def interrupt(*_):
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
