"""`tipi predict --state`."""

import csv
import json
import os
import shutil
import subprocess
import sys
from contextlib import ExitStack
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
from torch import nn
from zoo import convnet
from tipi.models import Preprocessing, Pretrained

def model():
    return Pretrained(convnet(), Preprocessing((8, 8), (0.5,) * 3, (0.25,) * 3))

def plain():
    module = nn.Sequential(nn.BatchNorm2d(3), nn.AdaptiveAvgPool2d(1), nn.Flatten())
    return Pretrained(module, model().preprocessing)
"""


@pytest.fixture(autouse=True)
def workplace(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    Path("resumed.py").write_text(FACTORY)
    np.save("a.npy", PIXELS)


def arguments(line, model="resumed:model"):
    return ["predict", model, "--device", "cpu", "--batch-size", "4", *line.split()]


def predict(line, **options):
    return CliRunner().invoke(app, arguments(line, **options), catch_exceptions=False)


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
    return tipi.Adapter.header(state)["status"]["samples"]


def photos(names, start=0):
    for name, pixels in zip(names, PIXELS[start:], strict=False):
        Path(name).parent.mkdir(parents=True, exist_ok=True)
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
        "PYTHONPATH": os.pathsep.join(str(Path(f).parents[1]) for f in (__file__, tipi.__file__)),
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
                predict("a.npy --out other.jsonl --state s --method tipi")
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
    Path("in/d.png").touch()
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
        "tipi.predict.loop.adapt", lambda m, how, **k: methods.append(how) or adapt(m, how, **k)
    )
    assert "drift" in predict("a.npy --method tent").stderr
    assert "source" not in methods
    np.save("l.npy", np.zeros(40, int))
    predict("a.npy --labels l.npy")
    assert methods.count("source") == 1


def test_other_images_under_the_same_names_get_rows(monkeypatch):
    for start, day in enumerate(map(Path("day").absolute().joinpath, "12")):
        photos([day / "photos/a.png", day / "photos/b.png"], start)
        monkeypatch.chdir(day)
        monkeypatch.syspath_prepend(day.parents[1])
        for _ in range(2):
            predict("photos --out ../c.csv --state ../s")
    assert names("../c.csv") == ["photos/a.png", "photos/b.png"] * 2


def test_a_replaced_file_gets_new_rows_and_a_rewritten_one_does_not():
    line = "in b.npy --out o.csv --state s"
    for start, count in ((0, 3), (0, 3), (5, 6), (0, 9)):
        photos(["in/a.png"], start)
        np.save("b.npy", PIXELS[start : start + 2])
        predict(line)
        assert names("o.csv") == ["in/a.png", "b.npy#0", "b.npy#1"] * (count // 3)


def test_a_folder_is_answered_once_by_any_name_and_a_copy_of_a_file_is_not_that_file(monkeypatch):
    photos(["flat/a.png"])
    predict("flat --out o.csv --state s")
    shutil.copy("flat/a.png", "flat/b.png")
    monkeypatch.syspath_prepend(Path.cwd())
    monkeypatch.chdir("flat")
    for spelling in ("../flat", ".", Path.cwd()):
        predict(f"{spelling} --out ../o.csv --state ../s")
    assert names("../o.csv") == ["flat/a.png", "../flat/b.png"]


def test_a_project_goes_on_after_it_is_moved(monkeypatch):
    line = f"in {Path('a.npy').absolute()} --out runs/o.csv --state s"
    photos(["here/in/a.png"])
    monkeypatch.syspath_prepend(Path.cwd())
    monkeypatch.chdir("here")
    predict(line)
    monkeypatch.chdir(shutil.copytree(".", "../far/away"))
    predict(line)
    assert len(names("runs/o.csv")) == samples() == 41
    Path("runs/o.csv.tipi-inputs").unlink()
    with pytest.raises(TipiError, match=r"o\.csv\.tipi-inputs is missing"):
        predict(line)


def test_the_state_does_not_grow_with_the_rows():
    np.save("b.npy", PIXELS[:10])
    for name in "ab":
        predict(f"{name}.npy --out {name}.csv --state {name} --method source")
    assert Path("a").stat().st_size - Path("b").stat().st_size <= 16


@pytest.mark.parametrize("first", ["", "--state s"])
@pytest.mark.parametrize("second", ["", "--state t"])
def test_a_second_run_on_one_file_is_refused(monkeypatch, first, second):
    rows = Predictor.rows

    def meanwhile(*args):
        monkeypatch.setattr(Predictor, "rows", rows)
        with pytest.raises(TipiError, match="another run"):
            predict(f"a.npy --out {Path('o.csv').absolute()} {second}")
        yield from rows(*args)

    monkeypatch.setattr(Predictor, "rows", meanwhile)
    predict(f"a.npy --out o.csv {first} --method source")
    assert len(names("o.csv")) == 40


@pytest.mark.parametrize("other", ["", "--state t"])
def test_another_runs_rows_are_not_taken_for_unsaved_ones(other):
    line = "a.npy --out o.csv --state s --method source"
    interrupted(line, after=2, saving=False)
    predict(f"a.npy --out o.csv --method bn --overwrite {other}")
    with pytest.raises(TipiError, match="has changed"):
        predict(line)


@pytest.mark.parametrize("state", ["", "--state s"])
@pytest.mark.parametrize("room", [0, 1500])
def test_overwriting_on_a_full_disk_keeps_the_old_rows(state, room):
    resource = pytest.importorskip("resource")
    line = f"a.npy --out o.jsonl --method source {state}"
    predict(line)
    before, limits = Path("o.jsonl").read_bytes(), resource.getrlimit(resource.RLIMIT_FSIZE)
    with pytest.raises(OSError, match="too large"), ExitStack() as stack:
        stack.callback(resource.setrlimit, resource.RLIMIT_FSIZE, limits)
        resource.setrlimit(resource.RLIMIT_FSIZE, (room, limits[1]))
        predict(f"{line} --overwrite --shuffle")
    assert Path("o.jsonl").read_bytes() == before
    if state:
        assert "which has 40 rows" in predict(line).stderr


def test_an_interrupted_overwrite_leaves_the_old_rows_to_be_continued():
    line = "a.npy --out o.jsonl --state s --method source"
    interrupted(line, after=2)
    interrupted(f"{line} --overwrite --shuffle", after=3)
    predict(line)
    assert names("o.jsonl") == [f"a.npy#{index}" for index in range(40)]
    predict(f"{line} --overwrite --shuffle")
    assert "which has 40 rows" in predict(line).stderr


def test_the_files_of_the_first_release_are_continued():
    shutil.copytree(Path(__file__).with_name("version-1"), ".", dirs_exist_ok=True)
    np.save("few.npy", PIXELS[:2])
    photos(["=in/a.png", "=in/b.png", "=in/c.png"])
    line = "=in few.npy --method bn --state state.safetensors --out"
    for out in ("o.csv", "o.jsonl"):
        before = Path(out).read_bytes()
        predict(f"{line} {out}", model="resumed:plain")
        assert Path(out).read_bytes().startswith(before)
        assert [Path(name).name for name in names(out)[4:]] == ["c.png"]
    photos(["=in/a.png"], 7)
    predict(f"{line} o.csv", model="resumed:plain")
    assert names("o.csv")[5:] == ["'=in/a.png"]
    assert samples("state.safetensors") == 8 + 3
