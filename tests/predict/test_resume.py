"""`tipi predict --state`."""

import csv
import json
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from safetensors.torch import load_file
from typer.testing import CliRunner

import tipi
from tipi.cli import app
from tipi.common.errors import TipiError
from tipi.core import storage
from tipi.predict import journal
from tipi.predict.predictor import Predictor

PIXELS = np.random.default_rng(0).integers(0, 256, (40, 8, 8, 3), dtype=np.uint8)
FACTORY = """
from zoo import convnet
from tipi.models import Preprocessing, Pretrained

def model():
    return Pretrained(convnet(), Preprocessing((8, 8), (0.5,) * 3, (0.25,) * 3))
"""


@pytest.fixture(autouse=True)
def workplace(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    Path("resumed.py").write_text(FACTORY)
    np.save("a.npy", PIXELS)


def arguments(line):
    return ["predict", "resumed:model", "--device", "cpu", "--batch-size", "4", *line.split()]


def predict(line):
    return CliRunner().invoke(app, arguments(line), catch_exceptions=False)


def interrupted(line, *, after, saving=True):
    """Press Ctrl-C when the adapter has learned from one more batch than was written."""
    rows = Predictor.rows

    def some(*args):
        for count, batch in enumerate(rows(*args)):
            if count == after:
                raise KeyboardInterrupt
            yield batch

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Predictor, "rows", some)
        patch.setattr(journal, "SECONDS_BETWEEN_SAVES", 0 if saving else 1e9)
        assert predict(line).exit_code == 130


def names(out):
    with Path(out).open(encoding="utf-8", newline="") as file:
        rows = csv.DictReader(file) if out.endswith("csv") else map(json.loads, file)
        return [row["input"] for row in rows]


def samples(state="s"):
    return storage.read(state).changes.status.samples


def photos(names):
    for name, pixels in zip(names, PIXELS, strict=False):
        Path(name).parent.mkdir(exist_ok=True)
        Image.fromarray(pixels).save(name)
    return names


@pytest.mark.parametrize("out", ["o.jsonl", "o.csv"])
def test_a_run_in_pieces_equals_a_whole_one(out):
    predict(f"a.npy --shuffle --out plain-{out}")
    predict(f"a.npy --shuffle --out whole-{out} --state whole --exact")
    line = f"a.npy --shuffle --out {out} --state s --exact"
    interrupted(line, after=0)
    interrupted(line, after=2, saving=False)
    assert (len(names(out)), samples()) == (8, 0)
    interrupted(line, after=1)  # while it catches up
    interrupted(line, after=3)
    assert (len(names(out)), samples()) == (12, 12)
    interrupted(line, after=2, saving=False)
    assert "which has 20 rows" in predict(line).stderr
    for _ in range(2):
        assert Path(out).read_bytes() == Path(f"plain-{out}").read_bytes()
        torch.testing.assert_close(load_file("s"), load_file("whole"), rtol=0, atol=0)
        assert samples() == 40
        assert predict(line).exit_code == 0


@pytest.mark.parametrize("out", ["o.jsonl", "o.csv"])
def test_a_file_that_ends_anywhere_is_completed(out):
    files = ["=1+1.png", 'é,"b".png', "=1+1.png"]
    if sys.platform == "linux":
        files += ["two\nlines\r.png", os.fsdecode(b"caf\xe9.png")]
    command = [*arguments(f"--out {out} --state s --method source"), *photos(files)]
    with pytest.MonkeyPatch.context() as patch:
        write, saves = storage.write, []
        patch.setattr(storage, "write", lambda *args: saves.append(args))
        CliRunner().invoke(app, command, catch_exceptions=False)
    whole = Path(out).read_bytes()
    ends = [index + 1 for index, byte in enumerate(whole) if byte == ord("\n")]
    for length in (0, 9, *ends, *(end - 3 for end in ends)):
        write(*saves[0])
        Path(out).write_bytes(whole[:length])
        CliRunner().invoke(app, command, catch_exceptions=False)
        assert Path(out).read_bytes() == whole


# Saves after the third batch only, then waits in the sixth for the test to kill it.
STALLING = """
import sys, types
from tipi.cli import main
from tipi.predict import journal, predictor

rows, clock = predictor.Predictor.rows, [0]
journal.time = types.SimpleNamespace(monotonic=lambda: clock[0])

def stalling(*args):
    for count, batch in enumerate(rows(*args), 1):
        clock[0] += 100 * (count == 3)
        if count == 6:
            print("stalled", flush=True)
            sys.stdin.read()
        yield batch

predictor.Predictor.rows = stalling
main()
"""


def test_a_killed_process_loses_and_repeats_nothing():
    line = "a.npy --out o.jsonl --state s --method tipi"
    environment = os.environ | {
        "PYTHONPATH": str(Path(__file__).parents[1]),
        "OMP_NUM_THREADS": "1",
    }
    with subprocess.Popen(
        [sys.executable, "-c", STALLING, *arguments(line)],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        env=environment,
    ) as process:
        try:
            assert process.stdout.readline().strip() == b"stalled"
            with pytest.raises(TipiError, match="another run"):
                predict(line)
        finally:
            process.kill()
    assert (len(names("o.jsonl")), samples()) == (20, 12)
    predict(line)
    assert Path("o.jsonl").read_text() == predict("a.npy --method tipi").stdout
    assert samples() == 40


def test_a_state_goes_on_to_new_inputs_and_back():
    np.save("b.npy", PIXELS[::-1])
    predict("a.npy --out a.jsonl --state s --exact")
    predict("b.npy --out b.jsonl --state s --exact")
    assert (
        Path("a.jsonl").read_text() + Path("b.jsonl").read_text() == predict("a.npy b.npy").stdout
    )
    predict("a.npy --out a.jsonl --state s")
    assert (len(names("a.jsonl")), samples()) == (40, 80)
    predict("a.npy --out a.jsonl --state s --overwrite")
    assert (len(names("a.jsonl")), samples()) == (40, 120)


def test_a_folder_that_has_changed_gets_rows_for_its_new_images():
    photos(["in/b.png", "in/d.png"])
    Path("in/c.png").write_text("still being copied")
    assert predict("in --out o.csv --state s").exit_code == 1
    photos(["in/a.png", "in/c.png"])
    Path("in/b.png").unlink()
    Path("in/d.png").write_text("not read again")
    assert predict(f"{Path('in').absolute()} --out o.csv --state s").exit_code == 0
    assert [Path(name).stem for name in names("o.csv")] == ["b", "d", "a", "c"]


def test_inputs_are_saved_only_when_asked():
    line = "a.npy --method roid --batch-size 1 --out o.jsonl --state s --overwrite"
    pixel_row = ((torch.tensor(PIXELS[-1, 0, :, 0]) / 255 - 0.5) / 0.25).numpy().tobytes()
    predict(line)
    assert not any(pixel_row in file.read_bytes() for file in Path().rglob("*") if file.is_file())
    predict(f"{line} --exact")
    assert pixel_row in Path("s").read_bytes()


def test_files_that_do_not_belong_together_are_refused_and_kept():
    predict("a.npy --out o.jsonl --state s --method tent")
    predict("a.npy --out other.jsonl")
    rows = Path("o.jsonl").read_text()

    def refused(line, cause):
        files = [Path(name) for name in ("s", "o.jsonl", "other.jsonl", "a.npy")]
        before = [file.read_bytes() for file in files]
        with pytest.raises(TipiError, match=cause):
            predict(f"a.npy {line}")
        assert [file.read_bytes() for file in files] == before

    refused("--out o.jsonl --state s --method sar --overwrite", "method tent")
    refused("--out o.jsonl --state new --method tent", "already exists")
    refused("--out other.jsonl --state s --method tent", "already exists")
    refused("--out new.jsonl --state a.npy", "not a saved state")
    refused("--out new.jsonl --state new.jsonl", "one of the inputs")
    refused("--out new.jsonl --state .", "is a folder")
    refused("--state s", "needs --out")
    refused("--exact", "give --state")
    for edited in (rows[:-200], rows.replace("#1", "#2"), f"{rows}my notes\n", ""):
        Path("o.jsonl").write_text(edited)
        refused("--out o.jsonl --state s --method tent", "has changed")


def test_the_unadapted_model_is_built_only_for_labels(monkeypatch):
    methods, adapt = [], tipi.adapt
    monkeypatch.setattr(
        tipi, "adapt", lambda m, how, **k: methods.append(how) or adapt(m, how, **k)
    )
    assert "drift" in predict("a.npy --method tent").stderr
    assert "source" not in methods
    np.save("l.npy", np.zeros(40, int))
    predict("a.npy --labels l.npy")
    assert methods.count("source") == 1
