import sys
from argparse import Namespace
from types import SimpleNamespace

import numpy as np
import pytest
import timm
import torch
from timm.models._hub import save_for_hf
from timm.utils import CheckpointSaver

from tipi.common.errors import TipiError
from tipi.models import fingerprint, folder, load_model


def as_factory(name, module, path, monkeypatch):
    monkeypatch.setitem(sys.modules, "own_timm", SimpleNamespace(build=lambda: module))
    monkeypatch.setattr(sys, "path", list(sys.path))
    return load_model("own_timm:build")


def as_weights(name, module, path, monkeypatch):
    torch.save({f"module.{key}": value for key, value in module.state_dict().items()}, path)
    return load_model(name, path)


def as_timm_folder(name, module, path, monkeypatch):
    save_for_hf(module, path, safe_serialization=True)
    return load_model(path)


def as_trained_folder(name, module, path, monkeypatch):
    folder.save(as_factory(name, module, path, monkeypatch), path, {})
    return load_model(path)


def best_checkpoint(path, module, ema=None, **args):
    optimizer = torch.optim.SGD(module.parameters())
    options = Namespace(model="any", **args)
    saver = CheckpointSaver(module, optimizer, options, ema, checkpoint_dir=str(path))
    saver.save_checkpoint(0, metric=1.0)
    return path / "model_best.pth.tar"


@pytest.mark.parametrize("through", [as_factory, as_weights, as_timm_folder, as_trained_folder])
@pytest.mark.parametrize(
    ("name", "options", "shape"),
    [
        ("test_vit", {"img_size": 96}, (3, 96, 96)),  # which takes any size
        ("test_vit3", {"img_size": 192, "in_chans": 1}, (1, 192, 192)),
        ("test_efficientnet", {"in_chans": 1}, (1, 160, 160)),
    ],
)
def test_the_input_is_the_built_models(tmp_path, monkeypatch, through, name, options, shape):
    module = timm.create_model(name, num_classes=3, **options).eval()
    model = through(name, module, tmp_path / "saved", monkeypatch)
    x = model.preprocessing.tensor(model.preprocessing.fit(np.ones((50, 70, 3), np.uint8))[None])
    assert x.shape[1:] == shape
    assert model.preprocessing.mean == pytest.approx(
        timm.data.resolve_input_data_config(module)["mean"]
    )
    torch.testing.assert_close(model.module(x), module(x))


def test_a_folder_may_state_another_size_for_a_model_that_takes_any(tmp_path):
    module = timm.create_model("test_vit", img_size=96)
    save_for_hf(module, tmp_path, safe_serialization=True, data_config={"img_size": 128})
    assert load_model(tmp_path).preprocessing.size == (128, 128)


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("test_vit", {"img_size": (32, 96)}, "wrong shape: pos_embed"),
        ("test_resnet", {"in_chans": 4}, "takes 4 channels"),
    ],
)
def test_weights_for_another_input_are_refused(tmp_path, name, options, message):
    with pytest.raises(TipiError, match=message):
        as_weights(name, timm.create_model(name, **options), tmp_path / "saved", None)


@pytest.mark.parametrize("has_ema", [False, True])
def test_a_training_checkpoint_gives_the_weights_that_timm_takes(tmp_path, has_ema):
    last, ema = (timm.create_model("test_resnet") for _ in range(2))
    path = best_checkpoint(tmp_path, last, ema if has_ema else None, mean=None, interpolation="")
    model = load_model("test_resnet", path)
    theirs = timm.create_model("test_resnet", checkpoint_path=path)
    assert fingerprint(model.module) == fingerprint(theirs) == fingerprint(ema if has_ema else last)
    assert (model.preprocessing.size, model.task) == ((160, 160), "classification")


@pytest.mark.parametrize(
    ("name", "options"), [("test_resnet", {}), ("test_vit", {"img_size": (32, 128)})]
)
def test_a_training_checkpoint_gives_what_its_shapes_cannot(tmp_path, name, options):
    module = timm.create_model(name, num_classes=3, global_pool="max", **options).eval()
    args = {"input_size": [3, 32, 128], "mean": [0.1], "gp": "max", "task": "multilabel"}
    model = load_model(name, best_checkpoint(tmp_path, module, **args))
    assert (model.preprocessing.size, model.preprocessing.mean) == ((32, 128), (0.1,) * 3)
    assert model.task == "multilabel"
    x = torch.randn(1, 3, 32, 128)
    torch.testing.assert_close(model.module(x), module(x))


def test_another_scripts_options_are_not_read_as_timms(tmp_path):
    state = timm.create_model("test_resnet").state_dict()
    torch.save({"model": state, "args": Namespace(input_size=224)}, tmp_path / "w.pth")
    assert load_model("test_resnet", tmp_path / "w.pth").preprocessing.size == (160, 160)


def test_a_training_checkpoint_gives_model_kwargs_but_no_file_to_load(tmp_path):
    module = timm.create_model("test_resnet", act_layer="gelu").eval()
    kwargs = {"act_layer": "gelu", "checkpoint_path": str(tmp_path / "absent.pth")}
    path = best_checkpoint(tmp_path, module, model_kwargs=kwargs)
    x = torch.randn(1, 3, 32, 32)
    torch.testing.assert_close(load_model("test_resnet", path).module(x), module(x))


def test_options_that_the_model_lacks_are_named(tmp_path):
    path = best_checkpoint(tmp_path, timm.create_model("test_resnet"), model_kwargs={"wings": 2})
    with pytest.raises(TipiError, match=r"cannot build test_resnet .*wings"):
        load_model("test_resnet", path)


def test_weights_replace_a_folders_and_keep_its_model_args(tmp_path):
    first, second = (timm.create_model("test_vit3", img_size=64, depth=1) for _ in range(2))
    save_for_hf(first, tmp_path / "folder", safe_serialization=True)
    model = as_weights(tmp_path / "folder", second, tmp_path / "w.pt", None)
    assert (fingerprint(model.module), model.preprocessing.size) == (fingerprint(second), (64, 64))


def test_one_output_gets_a_sigmoid(tmp_path):
    module = timm.create_model("test_resnet", num_classes=1)
    assert as_weights("test_resnet", module, tmp_path / "w.pt", None).task == "multilabel"
