"""Image classifiers from Hugging Face transformers: from the hub, or from a folder."""

import copy
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import torch

from tipi.common.errors import TipiError
from tipi.common.problem_types import infer_task
from tipi.models.from_timm import imagenet_classes
from tipi.models.image_processors import as_preprocessing
from tipi.models.pretrained import Names, Pretrained, check_input
from tipi.models.weights import misfit, read_weights

# What `save_pretrained` calls the weights that it writes beside their config.json.
WEIGHTS_NAMES = ("model.safetensors", "pytorch_model.bin")


def load(name: str, weights: Path | None) -> Pretrained:
    module: Any = load_module(name, weights)
    config = module.config
    with _loading(name) as transformers:
        processor = transformers.AutoImageProcessor.from_pretrained(name, trust_remote_code=False)
    preprocessing = as_preprocessing(processor, grey=getattr(config, "num_channels", 3) == 1)
    task = infer_task(config.num_labels, config.problem_type)
    model = Pretrained(module, preprocessing, *_classes(config), task)
    check_input(name, model, "save it with the image processor that it was trained with")
    return model


def load_module(name: str, weights: Path | None) -> torch.nn.Module:
    # Mismatched sizes are allowed so as to be told their keys.
    options = {"dtype": torch.float32, "output_loading_info": True, "ignore_mismatched_sizes": True}
    state = None if weights is None else read_weights(weights).unwrapped
    with _loading(name) as transformers:
        auto = transformers.AutoModelForImageClassification
        if weights is None:
            module, report = auto.from_pretrained(name, trust_remote_code=False, **options)
        else:
            config = _config(transformers, name, weights)
            with torch.device("meta"):
                kind = type(auto.from_config(config, trust_remote_code=False))
            # Keys on disk differ from the module's, and only `from_pretrained` renames them.
            module, report = kind.from_pretrained(None, config=config, state_dict=state, **options)
    # transformers fills in with random numbers whatever the checkpoint lacks.
    problems = {
        "missing": sorted(report["missing_keys"]),
        # Sound checkpoints carry leftovers too: old buffers, and a pooler from pre-training.
        "unexpected": sorted(
            key
            for key in report["unexpected_keys"]
            if key.endswith(".weight") and "pooler" not in key
        ),
        "wrong shape": sorted(key for key, *_ in report["mismatched_keys"]),
    }
    if any(problems.values()):
        raise misfit(weights or name, problems)
    return module  # type: ignore[no-any-return]


def with_new_head(module: Any, classes: int) -> torch.nn.Module:
    config = copy.deepcopy(module.config)
    config.id2label = {index: f"LABEL_{index}" for index in range(classes)}
    config.label2id = {label: index for index, label in config.id2label.items()}
    fresh = type(module)(config)
    fresh.base_model.load_state_dict(module.base_model.state_dict())
    return fresh  # type: ignore[no-any-return]


def _config(transformers: Any, name: str, weights: Path) -> Any:
    """The configuration saved with the weights, which knows their classes, or else the model's."""
    config = transformers.AutoConfig.from_pretrained(name, trust_remote_code=False)
    if weights.name in WEIGHTS_NAMES and weights.with_name("config.json").is_file():
        saved, _ = config.get_config_dict(weights.parent)
        if saved.get("model_type") == config.model_type:
            return config.from_dict(saved)
    return config


def _classes(config: Any) -> tuple[Names, Names]:
    """The names and WordNet ids of a model's classes, where they are known."""
    labels = tuple(str(label) for _, label in sorted(config.id2label.items()))
    if not labels or labels[0] == "LABEL_0":  # what transformers calls classes that nobody named
        return None, None
    names, ids = imagenet_classes(len(labels))
    # Model cards spell a few of ImageNet's names in their own way.
    is_imagenet = names and np.mean([a == b for a, b in zip(names, labels, strict=True)]) > 0.9
    return labels, ids if is_imagenet else None


@contextmanager
def _loading(name: str) -> Iterator[Any]:
    """Yield the transformers package, quietened, and put its failure to load `name` in a line."""
    try:
        import transformers
    except ImportError as error:
        raise TipiError(f"{name} is a transformers model; pip install transformers") from error
    verbosity = transformers.logging.get_verbosity()
    transformers.logging.set_verbosity_error()  # its table of misfits would repeat our error
    try:
        yield transformers
    except Exception as error:  # from the hub, safetensors, pickle or transformers itself
        cause = str(error).strip().partition("\n")[0][:300]
        raise TipiError(
            f"cannot load {name} ({cause}); give an image classifier, saved with its image "
            "processor, that needs no code of its own"
        ) from error
    finally:
        transformers.logging.set_verbosity(verbosity)
