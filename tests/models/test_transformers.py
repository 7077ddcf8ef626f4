import numpy as np
import pytest
import torch
import transformers
from PIL import Image

from tipi.common.errors import TipiError
from tipi.models import fingerprint, folder, load_model

PIXELS = np.random.default_rng(0).integers(0, 256, (30, 40, 3), np.uint8)
SCORES = {
    "classification": lambda logits: logits.softmax(0),
    "multilabel": torch.sigmoid,
    "regression": lambda logits: logits,
}


@torch.no_grad()
def logits(model):
    x = model.preprocessing.tensor(model.preprocessing.fit(PIXELS)[None])
    return model.module(x).logits[0]


@pytest.mark.parametrize(
    ("problem_type", "outputs", "task"),
    [
        (None, 3, "classification"),
        (None, 1, "multilabel"),
        ("single_label_classification", 3, "classification"),
        ("multi_label_classification", 3, "multilabel"),
        ("regression", 3, "regression"),
        ("regression", 1, "regression"),
    ],
)
def test_the_task_is_the_pipelines(save_transformers, tmp_path, problem_type, outputs, task):
    labels = dict(enumerate("abc"[:outputs]))
    save_transformers(tmp_path / "hf", problem_type=problem_type, id2label=labels)
    model = load_model(tmp_path / "hf")
    assert model.task == task
    pipeline = transformers.pipeline("image-classification", str(tmp_path / "hf"), device="cpu")
    theirs = {each["label"]: each["score"] for each in pipeline(Image.fromarray(PIXELS))}
    ours = dict(zip(model.labels, SCORES[task](logits(model)).tolist(), strict=True))
    assert ours == pytest.approx(theirs, abs=1e-3)

    folder.save(model, tmp_path / "saved", {})
    assert load_model(tmp_path / "saved").task == task


def test_a_timm_model_that_transformers_saved_keeps_its_task(timm_folder, tmp_path):
    transformers.AutoModelForImageClassification.from_pretrained(
        timm_folder[0], problem_type="multi_label_classification"
    ).save_pretrained(tmp_path / "hf")
    model = load_model(tmp_path / "hf")
    assert (model.task, fingerprint(model.module)) == ("multilabel", fingerprint(timm_folder[1]))


@pytest.mark.parametrize("kind", ["vit", "swin"])
def test_weights_load_with_the_keys_on_disk_or_in_memory(save_transformers, tmp_path, kind):
    save_transformers(tmp_path / "base", kind)
    folder.save(load_model(tmp_path / "base"), tmp_path / "trained", {})
    tuned = save_transformers(tmp_path / "tuned", kind, seed=1)
    on_disk = (tmp_path / "tuned" / "model.safetensors").rename(tmp_path / "tuned.safetensors")
    state = {f"module.{key}": value for key, value in tuned.state_dict().items()}
    torch.save({"state_dict": state}, tmp_path / "tuned.pt")
    for name in ("base", "trained"):
        for weights in (on_disk, tmp_path / "tuned.pt"):
            assert fingerprint(load_model(tmp_path / name, weights).module) == fingerprint(tuned)


def test_weights_beside_their_configuration_keep_their_classes(save_transformers, tmp_path):
    save_transformers(tmp_path / "base")
    options = {"id2label": {0: "wet", 1: "dark"}, "problem_type": "multi_label_classification"}
    tuned = save_transformers(tmp_path / "tuned", seed=1, **options)
    model = load_model(tmp_path / "base", tmp_path / "tuned" / "model.safetensors")
    assert (model.labels, model.task) == (("wet", "dark"), "multilabel")
    assert fingerprint(model.module) == fingerprint(tuned)


@pytest.mark.parametrize(
    ("options", "message"),
    [({"kind": "swin"}, "missing: "), ({"id2label": {0: "a"}}, "wrong shape: classifier")],
)
def test_weights_of_another_model_are_refused(save_transformers, tmp_path, options, message):
    save_transformers(tmp_path / "base")
    save_transformers(tmp_path / "other", **options)
    weights = (tmp_path / "other" / "model.safetensors").rename(tmp_path / "other.safetensors")
    with pytest.raises(TipiError, match=rf"other\.safetensors do not fit.*{message}"):
        load_model(tmp_path / "base", weights)


def test_a_model_of_grey_images(save_transformers, tmp_path):
    statistics = {"image_mean": [0.3], "image_std": [0.2]}
    module = save_transformers(tmp_path, num_channels=1, processor=statistics)
    processor = transformers.AutoImageProcessor.from_pretrained(tmp_path)
    theirs = module(**processor(Image.fromarray(PIXELS).convert("L"), return_tensors="pt")).logits
    torch.testing.assert_close(logits(load_model(tmp_path)), theirs[0], atol=1e-3, rtol=0)


def test_a_processor_of_another_size_is_refused_at_once(save_transformers, tmp_path):
    save_transformers(tmp_path, processor={"size": 24})
    with pytest.raises(TipiError, match=r"cannot take images of shape \(3, 24, 24\)"):
        load_model(tmp_path)
