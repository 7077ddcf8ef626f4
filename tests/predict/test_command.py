import csv
import json
import os
import sys
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import av
import numpy as np
import pytest
import torch
from PIL import Image
from torch import nn
from typer.testing import CliRunner

import tipi
from tipi.cli import app
from tipi.common.errors import TipiError
from tipi.models import Preprocessing, Pretrained

COLOURS = ("red", "green, lime", "=blue")
PREPROCESSING = Preprocessing((8, 8), (0.5,) * 3, (0.25,) * 3)
TRUTH = np.arange(12) % 3
NOISE = np.random.default_rng(0).integers(0, 100, (12, 8, 8, 3))
PIXELS = (NOISE + 150 * np.eye(3)[TRUTH][:, None, None]).astype(np.uint8)


def brightest_channel():
    module = nn.Sequential(nn.BatchNorm2d(3), nn.AdaptiveAvgPool2d(1), nn.Flatten())
    return Pretrained(module, PREPROCESSING, COLOURS)


@pytest.fixture(autouse=True)
def workplace(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.setitem(sys.modules, "colours", SimpleNamespace(model=brightest_channel))


def save(names):
    for name, pixels in zip(names, PIXELS, strict=False):
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(pixels).save(name)
    return names


def record(name, colours):
    with av.open(name, "w") as container:
        stream = container.add_stream("ffv1", rate=5, width=8, height=8, pix_fmt="bgr0")
        for pixels in PIXELS[colours]:
            container.mux(stream.encode(av.VideoFrame.from_ndarray(pixels)))
        container.mux(stream.encode())


def predict(*arguments, model="colours:model"):
    arguments = ["predict", model, "--device", "cpu", *arguments]
    return CliRunner().invoke(app, arguments, catch_exceptions=False)


def rows(result):
    return [json.loads(line) for line in result.stdout.splitlines()]


def names(result):
    return [row["input"] for row in rows(result)]


def test_source_data_is_what_the_drift_is_measured_from():
    save([f"clean/{i}.png" for i in range(12)])
    np.save("in.npy", np.tile(PIXELS, (3, 1, 1, 1)))
    assert "drift 0.0" not in predict("in.npy").stderr
    assert "drift 0.0" in predict("in.npy", "--source-data", "clean").stderr
    with pytest.raises(TipiError, match="does not use source_data"):
        predict("in.npy", "--source-data", "clean", "--method", "tent")
    Path("clean/3.png").write_text("not an image")
    with pytest.raises(TipiError, match=r"--source-data: .*3\.png"):
        predict("in.npy", "--source-data", "clean")


def test_rows_are_what_the_library_answers():
    files = save([f"in/frame{i}.png" for i in range(12)])
    result = predict("in", "--batch-size", "5", "--seed", "3", "--preset", "cifar10")
    normalization = (PREPROCESSING.mean, PREPROCESSING.std)
    adapter = tipi.adapt(
        brightest_channel().module, preset="cifar10", seed=3, normalization=normalization
    )
    logits = torch.cat([adapter(x) for x in PREPROCESSING.tensor(PIXELS).split(5)])
    confidences, classes = logits.softmax(1).max(1)
    assert result.exit_code == 0
    assert rows(result) == [
        {"input": f, "class_index": c, "label": COLOURS[c], "confidence": pytest.approx(p, 1e-5)}
        for f, c, p in zip(files, classes.tolist(), confidences.tolist(), strict=True)
    ]
    assert "12 images" in result.stderr
    assert "accuracy" not in result.stderr


def test_labels_are_scored_and_change_no_prediction():
    files = save([f"in/{i}.png" for i in range(12)])
    Path("l.csv").write_text("".join(f"{file},red\n" for file in files[:4]))
    result = predict("in", "--labels", "l.csv")
    assert "50.0% adapted, 50.0% unadapted, on 4 labelled" in result.stderr
    assert rows(result) == rows(predict("in"))


def test_each_accuracy_is_its_own_models():
    tinted = PIXELS // 4 + np.array([150, 0, 0], np.uint8)
    np.savez_compressed("a.npz", images=tinted, labels=TRUTH)
    result = predict("a.npz", "--method", "bn")
    assert "100.0% adapted, 33.3% unadapted, on 12 labelled" in result.stderr
    assert "balanced accuracy 100.0% adapted, 33.3% unadapted" in result.stderr
    assert "100.0%      0.0%         4         2  =blue" in result.stderr
    assert names(result) == [f"a.npz#{i}" for i in range(12)]
    np.save("a.npy", tinted)
    np.save("l.npy", TRUTH)
    result = predict("a.npy", "--labels", "l.npy", "--method", "bn", "--shuffle")
    assert "100.0% adapted, 33.3% unadapted" in result.stderr


def test_a_model_that_finds_no_defect_is_shown_up():
    names = ("good", "[red]scratch\n\x1b[2J", "dent")
    sys.modules["colours"].model = lambda: replace(brightest_channel(), labels=names)
    np.savez("a.npz", images=PIXELS[[0] * 20], labels=[0] * 19 + [1])
    assert predict("a.npz", "--method", "source").stderr.splitlines()[-6:] == [
        "accuracy 95.0% adapted, 95.0% unadapted, on 20 labelled images",
        "balanced accuracy 50.0% adapted, 50.0% unadapted, over 2 of 3 classes",
        "recall by class, worst first:",
        "  adapted unadapted    images     class",
        "     0.0%      0.0%         1         1  [red]scratch \\x1b[2J",
        "   100.0%    100.0%        19         0  good",
    ]


def test_class_folders_are_shuffled_by_the_seed():
    files = sorted(save([f"in/{('Red', 'lime', '2')[c]}/{i:02}.png" for i, c in enumerate(TRUTH)]))
    result = predict("in")
    assert "100.0% unadapted, on 12" in result.stderr
    assert sorted(names(result)) == files
    assert names(result) == names(predict("in")) != names(predict("in", "--seed", "1"))
    assert names(predict("in", "--no-shuffle")) == sorted(files, key=str.lower) != names(result)


@pytest.mark.parametrize("folders", [("day2", "day10"), ("2023", "2024"), ("1", "2")])
def test_other_subfolders_are_shuffled_and_give_no_accuracy(folders):
    files = save([f"in/{folder}/{i}.png" for folder in folders for i in range(4)])
    result = predict("in")
    assert (result.exit_code, names(predict("in", "--no-shuffle"))) == (0, files)
    assert names(result) == names(predict(*files)) != files
    assert "unadapted" not in result.stderr


def test_an_unreadable_image_is_named_and_changes_nothing_else():
    save([f"in/{i}.png" for i in range(6)])
    clean = predict("in", "--batch-size", "4")
    Path("in/2 [bad].jpg").write_text("<html>")
    result = predict("in", "--batch-size", "4")
    assert (result.exit_code, rows(result)) == (1, rows(clean))
    assert "2 [bad].jpg" in result.stderr


def test_csv_cells_stay_text():
    predict(*save(["=1+1.png", 'é, "b".png', "@c.png"]), "--out", "new/out.CSV")
    table = list(csv.DictReader(Path("new/out.CSV").read_text("utf-8").splitlines()))
    assert [row["input"] for row in table] == ["'=1+1.png", 'é, "b".png', "'@c.png"]
    assert [row["label"] for row in table] == ["red", "green, lime", "'=blue"]


@pytest.mark.skipif(sys.platform != "linux", reason="other systems refuse such names")
def test_names_that_are_not_utf8():
    files = save([os.fsdecode(b"in/caf\xe9.png")])
    assert names(predict("in")) == files
    predict("in", "--out", "out.csv")
    assert "in/caf\\udce9.png" in Path("out.csv").read_text("utf-8")


def test_no_crop_sees_the_edges():
    wide = np.full((8, 32, 3), (255, 0, 0), np.uint8)
    wide[:, 10:22] = (0, 255, 0)
    Image.fromarray(wide).save("a.png")
    assert rows(predict("a.png", "--method", "source"))[0]["class_index"] == 1
    assert rows(predict("a.png", "--method", "source", "--no-crop"))[0]["class_index"] == 0


def test_existing_files_are_kept():
    save(["in/a.png"])
    Path("bad.png").touch()
    for name in ("in/labels.csv", "out.csv"):
        Path(name).write_text("a.png,0\n")
    with pytest.raises(TipiError, match="--overwrite"):
        predict("in", "--out", "out.csv")
    with pytest.raises(TipiError, match="true labels"):
        predict("in", "--out", "in/../in/labels.csv", "--overwrite")
    with pytest.raises(TipiError, match="one of the inputs"):
        predict("in", "--labels", "out.csv", "--out", "out.csv", "--overwrite")
    assert predict("bad.png", "--out", "out.csv", "--overwrite").exit_code == 1
    assert Path("out.csv").read_text() == Path("in/labels.csv").read_text() == "a.png,0\n"
    predict("in", "--out", "out.csv", "--overwrite")
    assert Path("out.csv").read_text().startswith("input,class_index,label,confidence\n")


def test_labels_asked_for_must_be_classes():
    save(["a.png"])
    Path("l.csv").write_text("a.png,purple\n")
    with pytest.raises(TipiError, match=r"l\.csv.*purple"):
        predict("a.png", "--labels", "l.csv")


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("missing", "missing does not exist"),
        ("empty", "no images"),
        ("a.png --batch-size 0", "batch-size"),
        ("a.png --seed -1", "seed"),
        ("a.png --device gpu", "gpu"),
        ("a.png --device cuda:99", "cuda:99"),
        ("a.png --device meta", "meta"),
        ("a.png --method tnet", "tnet"),
        ("a.png --preset cifar", "cifar"),
        ("a.png --out a.xlsx", "jsonl"),
        ("a.png --labels l.csv", "l.csv"),
        ("a.png --labels a.npy", "give a CSV"),
        ("a.npy --labels a.png", "give a .npy"),
        (". --out labels.csv", "true labels"),
    ],
)
def test_mistakes_are_caught_before_the_model_loads(arguments, cause):
    save(["a.png"])
    Path("empty").mkdir()
    np.save("a.npy", PIXELS)
    with pytest.raises(TipiError, match=cause):
        predict(*arguments.split(), model="no_such:model")


def test_class_folders_given_one_by_one_are_shuffled_and_scored():
    save([f"in/{('2', 'lime', 'red')[2 - c]}/{i}.png" for i, c in enumerate(TRUTH)])
    np.save("a.npy", PIXELS)
    result = predict("in/2", "in/lime", "in/red", "a.npy")
    assert names(result) == names(predict("in")) + [f"a.npy#{i}" for i in range(12)]
    assert "100.0% unadapted, on 12" in result.stderr


def test_corrupted_copies_are_read_only_when_named():
    files = save(["in/a.png", "in/b.png"])
    options = ["--corruption", "fog", "--severity", "1", "--severity", "2"]
    CliRunner().invoke(app, ["corrupt", "in", "--out", "in/drifted", *options])
    assert names(predict("in")) == files
    with pytest.raises(TipiError, match=r"give one of them: in/drifted/fog/2$"):
        predict("in/drifted/fog")
    result = predict("in/drifted/fog/1", "in/drifted/fog/2")
    assert len(rows(result)) == 4
    assert "accuracy" not in result.stderr


@pytest.mark.parametrize("table", [b"id,name\n0,red\n", b"caf\xe9.png,red\n"])
def test_a_table_that_was_not_asked_for_and_does_not_fit_is_set_aside(table):
    files = save(["in/a.png"])
    Path("in/labels.csv").write_bytes(table)
    result = predict("in")
    assert (result.exit_code, names(result)) == (0, files)
    assert "no accuracy from in/labels.csv" in result.stderr
    with pytest.raises(TipiError, match=r"labels\.csv"):
        predict("in", "--labels", "in/labels.csv")


@pytest.mark.parametrize("others", [{"labels": np.eye(3)[TRUTH]}, {"targets": TRUTH}])
def test_arrays_that_give_no_labels_are_mentioned(others):
    np.savez("a.npz", images=PIXELS, **others)
    result = predict("a.npz")
    assert len(rows(result)) == 12
    assert f"no accuracy from a.npz: {next(iter(others))}" in result.stderr


def test_a_bare_name_is_not_given_to_the_first_of_two_folders():
    save(["day1/a.png", "day2/a.png"])
    Path("l.csv").write_text("a.png,red\n")
    with pytest.raises(TipiError, match="fits both"):
        predict("day1", "day2", "--labels", "l.csv")


def test_each_page_has_a_row_and_its_files_label():
    save(["in/b.png"])
    first, *others = map(Image.fromarray, PIXELS[:3])
    first.save("in/a.tif", append_images=others)
    Path("in/labels.csv").write_text("a.tif,red\nb.png,red\n")
    result = predict("in", "--method", "source")
    assert names(result) == ["in/a.tif#0", "in/a.tif#1", "in/a.tif#2", "in/b.png"]
    assert [row["class_index"] for row in rows(result)] == [0, 1, 2, 0]
    assert "50.0% unadapted, on 4" in result.stderr


def test_videos_are_scored_on_their_labelled_frames():
    record("a.mkv", [0, 0, 1, 1, 2, 2])  # Matroska declares no number of frames.
    record("b.avi", [2, 2, 0])
    Path("l.csv").write_text("file,start,end,label\na,0,1,red\na,4,8,2\nb,1,2,red\n")
    arguments = "a.mkv", "b.avi", "--method", "source", "--batch-size", "4"
    result = predict(*arguments, "--labels", "l.csv")
    assert (result.exit_code, rows(result)) == (0, rows(predict(*arguments)))
    assert "4 of 6 frames of a.mkv from l.csv, and for 3 past its end" in result.stderr
    assert "2 of 3 frames of b.avi from l.csv\n" in result.stderr
    assert "83.3% unadapted, on 6 labelled" in result.stderr
    assert "87.5% unadapted, over 2 of 3 classes" in result.stderr


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("a.mkv --labels l.csv", "'purple' is not a class"),
        ("a.mkv --labels a.npy", "give a CSV of frames"),
        ("a.mkv a.npy --labels l.csv", "one kind of input"),
    ],
)
def test_labels_that_cannot_apply_stop_the_command(arguments, cause):
    record("a.mkv", [0])
    np.save("a.npy", PIXELS)
    Path("l.csv").write_text("frame,label\n0,purple\n")
    with pytest.raises(TipiError, match=cause):
        predict(*arguments.split())


def test_a_stated_bit_depth_gives_the_rows_of_the_8_bit_images():
    deep = np.rint(PIXELS * (4095 / 255)).astype(np.uint16)
    answers = []
    for values, options in ((PIXELS, ()), (deep, ("--bit-depth", "12"))):
        np.save("a.npy", values)
        Image.fromarray(values[0, ..., 0]).save("a.png")
        answers.append(rows(predict("a.npy", "a.png", *options)))
    assert len(answers[0]) == 13
    assert answers[0] == answers[1]


def test_options_reach_the_method():
    save([f"in/{i}.png" for i in range(12)])
    options = "--method tent --batch-size 4 --option rate=0.5 --option optimizer=adam"
    adapter = tipi.adapt(brightest_channel().module, "tent", rate=0.5, optimizer="adam")
    logits = torch.cat([adapter(x) for x in PREPROCESSING.tensor(PIXELS).split(4)])
    confidences = [row["confidence"] for row in rows(predict("in", *options.split()))]
    assert confidences == pytest.approx(logits.softmax(1).amax(1).tolist(), 1e-5)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--option rate", "KEY=VALUE"),
        ("--option effort=1 --option effort=0", "given twice"),
        ("--option speed=1", "no option speed"),
        ("--option effort=high", "effort must be a number"),
        ("--method colours:model", "not a method"),
    ],
)
def test_a_wrong_method_or_option_is_named(options, message):
    with pytest.raises(TipiError, match=message):
        predict(*save(["a.png"]), *options.split())


def test_the_remedy_for_a_model_without_norm_layers_works():
    module = nn.Sequential(
        nn.Conv2d(3, 4, 1), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(4, 3)
    )
    sys.modules["colours"].model = lambda: Pretrained(module, PREPROCESSING)
    files = save([f"{i}.png" for i in range(12)])
    with pytest.raises(TipiError, match="--option parameters=features"):
        predict(*files, "--method", "tent")
    assert "1 update" in predict(*files, "--method=tent", "--option=parameters=features").stderr


def test_a_users_method_answers():
    save([f"in/{i}.png" for i in range(12)])
    result = predict("in", "--method", "own_method:Rolled", "--option", "places=-1")
    assert [row["class_index"] for row in rows(result)] == ((TRUTH - 1) % 3).tolist()


def test_a_multilabel_model_gets_a_sigmoid():
    model = replace(brightest_channel(), task="multilabel")
    sys.modules["colours"].model = lambda: model
    save([f"in/{i}.png" for i in range(12)])
    expected = model.module.eval()(PREPROCESSING.tensor(PIXELS)).sigmoid().amax(1)
    confidences = [row["confidence"] for row in rows(predict("in", "--method", "source"))]
    assert confidences == pytest.approx(expected.tolist(), 1e-5)


def test_a_regression_model_is_given_no_classes():
    sys.modules["colours"].model = lambda: replace(brightest_channel(), task="regression")
    with pytest.raises(TipiError, match="regression"):
        predict(*save(["a.png"]))
