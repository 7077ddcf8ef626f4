import json
import sys
from argparse import Namespace
from pathlib import Path

import numpy as np
import pytest
import safetensors.torch
import timm
import torch

from tipi.common.errors import TipiError
from tipi.models import builtin, fingerprint, load_model

RESNET20 = "cifar10-resnet20"

FACTORIES = """
import torch
from tipi.models import Preprocessing, Pretrained

class Net(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.model = torch.nn.Conv2d(3, 2, 1)

    def forward(self, x):
        return self.model(x).view(len(x), -1)[:, :2]

def described():
    return Pretrained(Net(), Preprocessing((4, 4), (0.5,) * 3, (0.5,) * 3), ("no", "yes"))

def seeded():
    torch.manual_seed(0)
    return described()

def from_timm():
    import timm
    torch.manual_seed(0)
    return timm.create_model("test_resnet", num_classes=2)

def grey():
    return Pretrained(seeded().module, Preprocessing((4, 4), (0.5,), (0.5,)))

def only_size():
    return Pretrained(Net(), (4, 4))

def numbers():
    return Pretrained(Net(), described().preprocessing, (0, 1))

def one_side():
    return Preprocessing((4, 4), (0.5,), (0.5,), resize=8)

def needs(argument): ...

def nothing(): ...
"""


@pytest.fixture(scope="module")
def resnet20():
    return builtin.untrained(RESNET20, 10).module


@pytest.fixture
def factories(tmp_path, monkeypatch):
    (tmp_path / "own_models.py").write_text(FACTORIES)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    yield
    sys.modules.pop("own_models", None)


def saved(state, folder):
    torch.save(state, folder / "weights.pt.tar")
    return folder / "weights.pt.tar"


@pytest.mark.parametrize(
    ("name", "data", "floor"),
    [
        ("cifar10-resnet20", "cifar10_test", 0.85),
        ("cifar10-resnet32", "cifar10_test", 0.85),
        ("cifar100-resnet56", "cifar100_test_5k", 0.65),
    ],
)
def test_published_weights_classify(shared, name, data, floor):
    model = load_model(name, shared / "data/weights" / f"{name.replace('-', '_')}.safetensors")
    arrays = np.load(shared / "data" / f"{data}.npz")
    with torch.no_grad():
        logits = model.module(model.preprocessing.tensor(arrays["images"][:100]))
    assert (logits.argmax(1).numpy() == arrays["labels"][:100]).mean() > floor
    assert len(model.labels) == logits.shape[1]
    assert list(model.labels) == sorted(model.labels)


def test_wide_resnet_has_robustbench_keys():
    with torch.device("meta"):
        module = builtin.untrained("wrn-28-10", 10).module
    layers = {"conv1", "bn1", "fc"}
    for group in (1, 2, 3):
        layers.add(f"block{group}.layer.0.convShortcut")
        for name in ("bn1", "conv1", "bn2", "conv2"):
            layers |= {f"block{group}.layer.{i}.{name}" for i in range(4)}
    assert {key.rpartition(".")[0] for key in module.state_dict()} == layers
    assert len(module.state_dict()) == 155
    assert sum(p.numel() for p in module.parameters()) == 36_479_194
    assert module[:4](torch.empty(2, 3, 32, 32, device="meta")).shape == (2, 640, 8, 8)


def test_resnet26_has_the_papers_shape():
    with torch.device("meta"):
        module = builtin.untrained("resnet26-cifar", 100).module
    assert [len(stage) for stage in module[3:7]] == [2, 3, 4, 2]
    assert module[:7](torch.empty(2, 3, 32, 32, device="meta")).shape == (2, 512, 4, 4)


@pytest.mark.parametrize(
    ("entry", "prefix"), [(None, ""), ("state_dict", "module."), ("model", "module.model.")]
)
def test_wrapped_checkpoints_load(resnet20, tmp_path, entry, prefix):
    state = {prefix + key: value for key, value in resnet20.state_dict().items()}
    model = load_model(RESNET20, saved({entry: state, "epoch": 3} if entry else state, tmp_path))
    assert fingerprint(model.module) == fingerprint(resnet20)
    assert not any(layer.training for layer in model.module.modules())


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda state: state.pop("bn1.bias"), "missing: bn1.bias"),
        (lambda state: state.update(extra=torch.ones(1)), "unexpected: extra"),
        (lambda state: state.update({"bn1.bias": torch.ones(1)}), "wrong shape: bn1.bias"),
    ],
)
def test_a_misfit_names_its_keys(resnet20, tmp_path, change, message):
    state = resnet20.state_dict()
    change(state)
    with pytest.raises(TipiError, match=message):
        load_model(RESNET20, saved(state, tmp_path))


def test_files_that_are_not_weights_are_refused(resnet20, tmp_path):
    path = tmp_path / "weights.pt.tar"
    contents = [
        b"",
        b"<!DOCTYPE html><title>Virus scan warning</title>",
        saved(resnet20.state_dict(), tmp_path).read_bytes()[:-500],
        safetensors.torch.save({"weight": torch.ones(100)})[:-50],
    ]
    for content in contents:
        path.write_bytes(content)
        with pytest.raises(TipiError, match="not a whole safetensors file"):
            load_model(RESNET20, path)


@pytest.mark.parametrize(
    ("extra", "options", "found"),
    [
        (torch.nn.Linear(1, 1), {}, "torch.nn.modules.linear.Linear"),
        (Namespace(call=print), {}, "holds print"),
        (1, {"_use_new_zipfile_serialization": False}, "before 1.6"),
        (np.float64(0.9), {}, "numpy"),
        (1, {"pickle_protocol": 4}, "more than plain tensors"),
    ],
)
@pytest.mark.filterwarnings("ignore:Detected pickle protocol")
def test_other_objects_are_not_called_a_cut_off_download(tmp_path, extra, options, found):
    torch.save({"model": {"weight": torch.ones(1)}, "extra": extra}, tmp_path / "w.pt", **options)
    with pytest.raises(TipiError, match=f"{found}.*could run code") as error:
        load_model(RESNET20, tmp_path / "w.pt")
    assert "download" not in str(error.value)


def test_torchs_moving_average_wins_over_the_last_weights(resnet20, tmp_path):
    last = builtin.untrained(RESNET20, 10).module
    average = torch.optim.swa_utils.AveragedModel(resnet20).state_dict()
    for ema, expected in ((average, resnet20), (None, last)):
        path = saved({"model": last.state_dict(), "model_ema": ema}, tmp_path)
        assert fingerprint(load_model(RESNET20, path).module) == fingerprint(expected)


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("wrn-28-10", "without weights"),
        ("resnet200.untrained", "No pretrained weights"),
        ("wrn28-10", "did you mean wrn-28-10"),
        ("resnet50.tv_in1", "did you mean resnet50.tv_in1k"),
        (str(Path(__file__).parent), "holds no tipi.json"),
        (__file__, "is a file"),
    ],
)
def test_names_without_a_model_get_one_line(name, message):
    with pytest.raises(TipiError, match=message) as error:
        load_model(name)
    assert "\n" not in str(error.value)


@pytest.mark.parametrize(("classes", "first"), [(1000, ("n01440764",)), (7, None)])
def test_a_timm_name_takes_weights_and_their_classes(tmp_path, classes, first):
    module = timm.create_model("test_resnet", num_classes=classes)
    model = load_model("test_resnet", saved(module.state_dict(), tmp_path))
    assert fingerprint(model.module) == fingerprint(module)
    assert model.preprocessing.mean == (0.5, 0.5, 0.5)
    assert (model.ids and model.ids[:1]) == first


@pytest.mark.parametrize("fixture", ["timm_folder", "transformers_folder"])
@pytest.mark.parametrize("from_hub", [False, True])
def test_library_models_load(request, monkeypatch, tmp_path, fixture, from_hub):
    folder, module = request.getfixturevalue(fixture)
    if from_hub:  # the hub's own cache, as an earlier download leaves it
        repository, commit = tmp_path / "hub/models--someone--model", "0" * 40
        for part in ("snapshots", "refs"):
            (repository / part).mkdir(parents=True)
        (repository / "refs/main").write_text(commit)
        folder.rename(repository / "snapshots" / commit)
        monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path / "hub"))
        monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
        with pytest.raises(TipiError, match="hub did not supply it"):
            load_model("someone/else")
    model = load_model("someone/model" if from_hub else str(folder))
    assert fingerprint(model.module) == fingerprint(module)
    assert model.labels == ("red", "green", "blue")
    assert model.preprocessing.std == (0.5, 0.5, 0.5)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"num_hidden_layers": 3}, "missing: "),
        ({"num_hidden_layers": 1}, "unexpected: "),
        ({"intermediate_size": 4}, "wrong shape: "),
        ({"model_type": "own", "auto_map": {"AutoConfig": "own.Config"}}, "no code of its own"),
    ],
)
def test_transformers_neither_invents_weights_nor_runs_code(transformers_folder, change, message):
    folder, _ = transformers_folder
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | change))
    (folder / "own.py").write_text("raise SystemExit")
    with pytest.raises(TipiError, match=message):
        load_model(str(folder))


def test_a_factory_in_the_current_folder_takes_weights(factories, tmp_path):
    state = {"model.weight": torch.ones(2, 3, 1, 1), "model.bias": torch.zeros(2)}
    model = load_model("own_models:described", saved(state, tmp_path))
    white = model.preprocessing.tensor(np.full((2, 4, 4, 3), 255, np.uint8))
    assert model.module(white).tolist() == [[3, 3], [3, 3]]  # through the model's .view()
    assert model.labels == ("no", "yes")


def test_a_factory_may_bring_its_weights_and_a_timm_configuration(factories):
    assert not load_model("own_models:seeded").module.training
    model = load_model("own_models:from_timm")
    assert (model.preprocessing.mean, model.labels) == ((0.5, 0.5, 0.5), None)


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("own_models:described", "random weights"),
        ("own_models:Net", "does not say what input"),
        ("own_models:grey", r"cannot take images of shape \(1, 4, 4\)"),
        ("own_models:only_size", "preprocessing is a tuple"),
        ("own_models:numbers", "tuple of strings"),
        ("own_models:one_side", "resize is 8"),
        ("own_models.py:seeded", "write own_models:seeded"),
        ("own_models:needs", "takes no arguments"),
        ("own_models:nothing", "returned NoneType"),
        ("own_models:absent", "no function absent"),
        ("own_models:torch", "not a function"),
        ("absent_models:make", "cannot import absent_models"),
    ],
)
def test_factory_mistakes(factories, name, message):
    with pytest.raises(TipiError, match=message):
        load_model(name)


def test_fingerprint_follows_values_and_not_layout():
    module = torch.nn.Sequential(torch.nn.Conv2d(3, 4, 3), torch.nn.BatchNorm2d(4)).bfloat16()
    before = fingerprint(module)
    assert fingerprint(module.to(memory_format=torch.channels_last)) == before
    module[1].running_mean += 1
    assert fingerprint(module) != before
