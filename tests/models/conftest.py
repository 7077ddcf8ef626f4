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
def transformers_folder(tmp_path):
    import transformers

    torch.manual_seed(0)
    config = transformers.ViTConfig(
        image_size=16,
        patch_size=8,
        hidden_size=8,
        intermediate_size=8,
        num_hidden_layers=2,
        num_attention_heads=1,
        id2label={0: "red", 1: "green", 2: "blue"},
    )
    module = transformers.ViTForImageClassification(config)
    module.save_pretrained(tmp_path / "hf")
    processor = transformers.ViTImageProcessor(size={"height": 16, "width": 16})
    processor.save_pretrained(tmp_path / "hf")
    return tmp_path / "hf", module.eval()
