import json
import re
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from typer.testing import CliRunner

import tipi
from tipi.cli import app
from tipi.common.errors import TipiError
from tipi.data.dataset import Dataset
from tipi.models import Preprocessing, Training, fingerprint, folder, load_model, train
from tipi.models.starting_point import starting_point
from tipi.models.training import logits, split

PLAIN = Preprocessing((8, 8), (0.5,) * 3, (0.5,) * 3)
TINY_VIT = Path(__file__).parent / "version-1" / "timm"


def colours(classes=("red", "green", "blue"), each=11):
    """Noise in which the label's channel is bright."""
    labels = np.repeat(np.arange(len(classes)), each)
    images = np.random.default_rng(0).integers(0, 100, (len(labels), 8, 8, 3), np.uint8)
    images[np.arange(len(labels)), ..., labels] += 150
    return Dataset(images, labels, "colours", classes)


def small_net():
    torch.manual_seed(0)
    nn = torch.nn
    layers = nn.Flatten(), nn.Linear(192, 8), nn.BatchNorm1d(8), nn.Dropout(0.1), nn.Linear(8, 3)
    return nn.Sequential(*layers)


def command(*arguments):
    return CliRunner().invoke(app, ["train", *map(str, arguments)], catch_exceptions=False)


def predict(model, images):
    batch = np.stack([model.preprocessing.fit(image) for image in images])
    with torch.no_grad():
        return logits(model.module.eval(), model.preprocessing.tensor(batch))


@pytest.fixture
def photos(tmp_path):
    data = colours(("red", "grün"), each=10)
    for index, (image, label) in enumerate(zip(data.images, data.labels, strict=True)):
        path = tmp_path / "photos" / data.classes[label] / f"{index}.png"
        path.parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(image).save(path)
    return tmp_path / "photos"


def test_the_default_method_finds_a_summary_until_the_weights_change(photos, tmp_path):
    command("cifar10-resnet20", photos, "--epochs", 1, "--size", 8, "--out", tmp_path / "m")
    module = load_model(tmp_path / "m").module
    assert tipi.adapt(module).initial_state.summary.moments.any()
    module.bn1.running_var *= 2
    assert not tipi.adapt(module).initial_state.summary.moments.numel()
    (tmp_path / "m" / folder.SUMMARY).write_text("cut off")
    with pytest.raises(TipiError, match=f"{folder.SUMMARY} is damaged"):
        load_model(tmp_path / "m")


def test_a_plain_module_learns_repeatably():
    prints = []
    for seed in (0, 0, 1):
        module = small_net()
        torch.manual_seed(len(prints))
        state = torch.get_rng_state()
        # Of 33 images 30 are trained on, which leaves one over.
        history = train(module, colours(), PLAIN, Training(batch_size=29, seed=seed, rate=0.05))
        assert history[-1].accuracy == 1
        assert not module.training
        assert torch.equal(torch.get_rng_state(), state)
        prints.append(fingerprint(module))
    assert prints[0] == prints[1] != prints[2]


def test_held_out_images_are_never_trained_on_and_nothing_is_mirrored():
    images = np.zeros((20, 8, 8, 3), np.uint8)
    images[:, :, :4] = np.arange(1, 21).reshape(-1, 1, 1, 1)  # its number, in the left half
    seen = {True: [], False: []}
    module = small_net()
    module.register_forward_pre_hook(lambda m, args: seen[m.training].extend(args[0][:, 0, 0]))
    raw = Preprocessing((8, 8), (0,) * 3, (1 / 255,) * 3)
    train(module, Dataset(images, np.arange(20) % 2, ""), raw, Training(epochs=3, held_out=0.2))
    learned, held = ({round(float(row[0])) for row in seen[mode]} for mode in (True, False))
    assert (len(learned), len(held), learned | held) == (16, 4, set(range(1, 21)))

    seen[True].clear()
    train(module, Dataset(images, np.arange(20) % 2, ""), raw, Training(epochs=1, flip=True))
    assert {bool(row[0]) for row in seen[True]} == {True, False}


def test_a_class_that_is_never_found_halves_the_balanced_accuracy(tmp_path):
    labels = np.repeat([0, 1, 2], [76, 4, 1])  # The last is too rare to hold any out.
    np.savez(tmp_path / "a.npz", images=np.zeros((81, 8, 8, 3), np.uint8), labels=labels)
    options = ["--epochs", 3, "--batch-size", 16, "--rate", 0.03, "--held-out", 0.25]
    result = command(TINY_VIT, tmp_path / "a.npz", "--out", tmp_path / "out", *options)
    assert "held-out accuracy 95.0%" in result.output
    assert "held-out balanced accuracy 50.0%, over 2 of 3 classes" in result.output
    assert re.search(r" 0\.0% +1 +1\b.*\n +100\.0% +19 +0\b", result.output)
    record = json.loads((tmp_path / "out/tipi.json").read_text())["training"]
    assert (record["recall"], record["history"][-1]["balanced_accuracy"]) == ({"0": 1, "1": 0}, 0.5)


def test_with_nothing_held_out_nothing_is_scored(photos, tmp_path):
    result = command(TINY_VIT, photos, "--out", tmp_path / "out", "--epochs", 1, "--held-out", 0)
    assert "not measured" in result.output
    assert "%" not in result.output


def test_every_class_keeps_an_image_to_train_on():
    labels = np.array([0, 1, 1, 2, 2, 2])
    learned, _ = split(labels, 0.9, np.random.default_rng(0))
    assert labels[learned].tolist() == [0, 1, 2]


def test_divergence_is_an_error():
    with pytest.raises(TipiError, match="diverged"):
        train(small_net(), colours(), PLAIN, Training(rate=1e30))


def test_labels_past_the_last_class_are_refused_with_a_remedy_that_works():
    data = Dataset(colours().images, 1 + colours().labels, "")
    with pytest.raises(TipiError, match=r"label 3 but the model has 3 classes.*named\(\)"):
        train(small_net(), data, PLAIN)
    assert train(small_net(), data.named(), PLAIN, Training(rate=0.05))[-1].accuracy == 1


def test_the_manuals_examples_run(photos, timm_folder, tmp_path, monkeypatch):
    page = (Path(__file__).parents[2] / "docs/models.md").read_text("utf-8")
    loading, factory, training = re.findall(r"```python\n(.*?)```", page, re.DOTALL)
    monkeypatch.chdir(tmp_path)
    timm_folder[0].rename("resnet18.tv_in1k")  # a folder wins over a name, so no hub is asked
    names = {"image": colours().images[0]}
    exec(loading, names)
    assert names["logits"].shape == (1, 3)

    net = "PartsNet = lambda: nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(3, 3))"
    Path("parts.py").write_text(f"from torch import nn\n{net}\n{factory}")
    for old, new in (("red", "nut"), ("grün", "washer")):
        (photos / old).rename(photos / new)
    shutil.copytree(photos / "nut", photos / "bolt")
    monkeypatch.syspath_prepend(tmp_path)
    exec(training, names)
    assert names["dataset"].classes == names["model"].labels
    loaded = load_model("parts:build", "parts.pt")
    assert fingerprint(loaded.module) == fingerprint(names["model"].module)


def test_the_command_writes_a_model_that_knows_its_classes(photos, tmp_path):
    out = tmp_path / "new" / "model"
    result = command("cifar10-resnet20", photos, "--out", out, "--size", 8, "--epochs", 8)
    assert "held-out accuracy 100.0%" in result.output
    model = load_model(str(out))
    data = colours(("red", "grün"), each=2)
    names = [model.labels[index] for index in predict(model, data.images).argmax(1)]
    assert names == ["red", "red", "grün", "grün"]
    assert json.loads((out / "tipi.json").read_text())["training"]["settings"]["epochs"] == 8
    assert list(out.parent.iterdir()) == [out]

    with pytest.raises(TipiError, match="already exists"):
        command("cifar10-resnet20", photos, "--out", out)
    assert fingerprint(load_model(str(out)).module) == fingerprint(model.module)

    retuned, _ = starting_point(str(out), colours(), weights=None, size=None, seed=0)
    assert predict(retuned, data.images).shape == (4, 3)


@pytest.mark.parametrize("fixture", ["timm_folder", "transformers_folder"])
def test_new_classes_get_a_new_head_and_the_folder_stands_alone(request, tmp_path, fixture):
    source, original = request.getfixturevalue(fixture)
    model, data = starting_point(str(source), colours(("a", "b")), weights=None, size=16, seed=0)
    before, after = original.state_dict(), model.module.state_dict()
    changed = {key for key in before if not torch.equal(before[key], after[key])}
    assert changed in ({"fc.weight", "fc.bias"}, {"classifier.weight", "classifier.bias"})

    train(model.module, data, model.preprocessing, Training(epochs=1))
    expected = predict(model, data.images)
    folder.save(model, tmp_path / "out", {})
    shutil.rmtree(source)
    loaded = load_model(str(tmp_path / "out"))
    assert (loaded.labels, loaded.preprocessing) == (("a", "b"), model.preprocessing)
    torch.testing.assert_close(predict(loaded, data.images), expected)


@pytest.mark.parametrize(
    ("classes", "keeps_head", "labels", "first"),
    [
        (("Blue", "green", "red"), True, ("red", "green", "blue"), 2),
        (("cat", "green", "red"), False, ("cat", "green", "red"), 0),
        (None, True, None, 0),
    ],
)
def test_as_many_classes_as_before(timm_folder, classes, keeps_head, labels, first):
    source, original = timm_folder
    data = Dataset(colours().images, colours().labels, "", classes)
    model, data = starting_point(str(source), data, weights=None, size=None, seed=1)
    assert (fingerprint(model.module) == fingerprint(original)) == keeps_head
    assert (model.labels, data.labels[0]) == (labels, first)


@pytest.mark.parametrize(
    ("model", "options", "message"),
    [
        ("cifar10-resnet20", ["--epochs", 0], "epochs is 0"),
        ("cifar10-resnet20", ["--held-out", 10], "held_out is 10"),
        ("cifar10-resnet20", ["--size", 99999], "1 to 2048"),
        ("cifar10-resnet20", ["--device", "nowhere"], "nowhere"),
        (TINY_VIT, ["--size", 12], "cannot take images of 12"),
        ("own_models:make", [], "from Python"),
    ],
)
def test_mistakes_leave_nothing_behind(photos, tmp_path, model, options, message):
    with pytest.raises(TipiError, match=message):
        command(model, photos, "--out", tmp_path / "out", *options)
    assert list(tmp_path.iterdir()) == [photos]


def test_numbers_with_gaps_become_class_names():
    data = Dataset(colours().images, 2019 + colours().labels, "")
    model, data = starting_point("cifar10-resnet20", data, weights=None, size=8, seed=0)
    assert model.labels == ("2019", "2020", "2021")
    assert data.labels.tolist() == colours().labels.tolist()
    assert predict(model, data.images[:1]).shape == (1, 3)


def test_every_unreadable_image_is_named_before_training(photos, tmp_path):
    for name in ("a.png", "b.png"):
        (photos / "red" / name).touch()
    with pytest.raises(TipiError, match=r"(?s)2 of 22 images.*a\.png.*b\.png"):
        command("cifar10-resnet20", photos, "--out", tmp_path / "out")


@pytest.mark.parametrize("problem_type", ["multi_label_classification", "regression"])
@pytest.mark.parametrize("labels", [("grün", "red"), ("a", "b", "c")])  # the same head, and a new
def test_whatever_is_trained_becomes_a_classifier(
    save_transformers, photos, tmp_path, problem_type, labels
):
    save_transformers(tmp_path / "hf", problem_type=problem_type, id2label=dict(enumerate(labels)))
    command(tmp_path / "hf", photos, "--out", tmp_path / "out", "--epochs", 1)
    assert load_model(tmp_path / "out").task == "classification"
    config = json.loads((tmp_path / "out" / "config.json").read_text())
    assert config["problem_type"] == "single_label_classification"
