import pytest
import timm
import torch
from timm.models._hub import save_for_hf


@pytest.fixture
def timm_folder(tmp_path):
    torch.manual_seed(0)
    module = timm.create_model("test_resnet", num_classes=3)
    config = {"label_names": ["red", "green", "blue"]}
    save_for_hf(module, tmp_path / "timm", config, safe_serialization=True)
    return tmp_path / "timm", module.eval()


@pytest.fixture
def save_transformers():
    """A function that saves a tiny random model and its processor, and returns the model."""
    import transformers

    sizes = {
        "vit": {
            "patch_size": 8,
            "hidden_size": 8,
            "intermediate_size": 8,
            "num_hidden_layers": 2,
            "num_attention_heads": 1,
        },
        "swin": {"embed_dim": 4, "depths": [1, 1], "num_heads": [1, 1], "window_size": 2},
    }

    def save(path, kind="vit", *, seed=0, processor=None, **options):
        torch.manual_seed(seed)
        settings = {"image_size": 16, "id2label": {0: "red", 1: "green", 2: "blue"}}
        config = transformers.AutoConfig.for_model(kind, **settings | sizes[kind] | options)
        module = transformers.AutoModelForImageClassification.from_config(config)
        module.save_pretrained(path)
        transformers.ViTImageProcessor(**{"size": 16} | (processor or {})).save_pretrained(path)
        return module.eval()

    return save


@pytest.fixture
def transformers_folder(tmp_path, save_transformers):
    return tmp_path / "hf", save_transformers(tmp_path / "hf")
