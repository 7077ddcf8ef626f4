"""Model folders. Those in `version-1` came from the released `tipi train`: never rewrite them."""

import json
from dataclasses import asdict
from pathlib import Path

import numpy as np
import pytest

from tipi.common.errors import TipiError
from tipi.models import Pretrained, builtin, folder, load_model
from tipi.models.training import logits

VERSION_1 = Path(__file__).parent / "version-1"


@pytest.mark.parametrize("library", ["timm", "transformers"])
def test_a_version_1_folder_opens_whole(library):
    model = load_model(VERSION_1 / library)
    record = json.loads((VERSION_1 / library / "tipi.json").read_text())
    assert json.loads(json.dumps(asdict(model.preprocessing))) == record["preprocessing"]
    assert (model.labels, model.task) == (("blue", "green", "red"), "classification")

    pixels = (np.arange(20 * 30 * 3) % 251).astype(np.uint8).reshape(20, 30, 3)
    ours = logits(model.module, model.preprocessing.tensor(model.preprocessing.fit(pixels)[None]))
    released = json.loads((VERSION_1 / "logits.json").read_text())[library]
    assert ours[0].tolist() == pytest.approx(released, abs=1e-4)


def test_a_folder_does_not_keep_the_problem_type_from_before_its_training():
    config = json.loads((VERSION_1 / "transformers" / "config.json").read_text())
    assert config["problem_type"] == "multi_label_classification"
    module = load_model(VERSION_1 / "transformers").module
    assert module.config.problem_type == "single_label_classification"


@pytest.mark.parametrize(
    ("change", "message"),
    [({"format": 2}, "format 2.*upgrade"), ({"preprocessing": {}}, "damaged")],
)
def test_newer_and_damaged_folders_are_refused(tmp_path, change, message):
    record = json.loads((VERSION_1 / "timm" / "tipi.json").read_text())
    (tmp_path / "tipi.json").write_text(json.dumps(record | change))
    with pytest.raises(TipiError, match=message):
        load_model(str(tmp_path))


def test_a_folders_weights_keep_its_labels_and_preprocessing(tmp_path):
    module = builtin.untrained("cifar10-resnet20", 10).module
    digits = Pretrained(module, builtin.UNNORMALISED, tuple("0123456789"))
    folder.save(digits, tmp_path / "digits", {})
    model = load_model("cifar10-resnet20", tmp_path / "digits" / "model.safetensors")
    assert (model.labels, model.preprocessing) == (digits.labels, digits.preprocessing)


@pytest.mark.parametrize("library", ["tipi", "timm", "transformers"])
@pytest.mark.parametrize("room", [0, 2000])
def test_a_failed_write_gets_one_line_and_leaves_nothing(tmp_path, library, room):
    resource = pytest.importorskip("resource")
    is_builtin = library == "tipi"
    model = (
        builtin.untrained("cifar10-resnet20", 2) if is_builtin else load_model(VERSION_1 / library)
    )
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (room, limits[1]))  # as good as a full disk
    try:
        with pytest.raises(TipiError) as error:
            folder.save(model, tmp_path / "out", {})
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    # transformers writes its configuration first.
    file = "" if (library, room) == ("transformers", 0) else "model.safetensors"
    assert str(error.value).startswith(f"cannot write {tmp_path / 'out' / file} (")
    assert "\n" not in str(error.value)
    assert not any(tmp_path.iterdir())
