import subprocess
import sys
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from tipi.common.errors import TipiError
from tipi.common.imports import is_reference, resolve
from tipi.data.dataset import Dataset
from tipi.models import Pretrained, builtin, load, load_model
from tipi.models.starting_point import starting_point


def test_a_source_is_one_module_and_one_entry(monkeypatch):
    model = Pretrained(torch.nn.Linear(1, 1), builtin.UNNORMALISED)
    source = SimpleNamespace(names=lambda: ["own-net"], load=lambda name, weights: model)
    monkeypatch.setitem(sys.modules, "tipi.models.own", source)
    monkeypatch.setitem(load.SOURCES, "own", lambda name: name == "own-net")
    assert load_model("own-net") is model
    with pytest.raises(TipiError, match="did you mean own-net"):
        load_model("own_net")
    data = Dataset(np.zeros((2, 8, 8, 3), np.uint8), np.arange(2), "")
    with pytest.raises(TipiError, match="folder cannot hold a Linear"):
        starting_point("own-net", data, weights=None, size=None, seed=0)


def test_a_built_in_model_imports_no_other_library(tmp_path):
    torch.save(builtin.untrained("cifar10-resnet20", 2).module.state_dict(), tmp_path / "w.pt")
    code = (
        "import sys, tipi.models; tipi.models.load_model('cifar10-resnet20', sys.argv[1]);"
        "print(*{'timm', 'transformers', 'huggingface_hub'} & sys.modules.keys())"
    )
    assert not subprocess.check_output([sys.executable, "-c", code, tmp_path / "w.pt"]).strip()


def test_a_reference_names_a_class_as_well_as_a_function(monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    assert is_reference("torch.nn:Linear")
    assert resolve("torch.nn:Linear") is torch.nn.Linear
    assert not any(map(is_reference, ["tent", "hf-hub:timm/resnet18", r"C:\models", "a:"]))
