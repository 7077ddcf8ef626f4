"""Image classifiers from Hugging Face transformers: from the hub, or from a folder."""

import copy
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image

from tipi.common.errors import TipiError
from tipi.data.dataset import Pixels
from tipi.models.from_timm import imagenet_classes
from tipi.models.preprocessing import Preprocessing
from tipi.models.pretrained import Pretrained
from tipi.models.weights import load_weights, misfit, read_weights


def load(name: str, weights: Path | None) -> Pretrained:
    module: Any = load_module(name)
    if weights is not None:
        load_weights(module, read_weights(weights), weights)
    preprocessing = _preprocessing(_open("AutoImageProcessor", name))
    labels = tuple(str(label) for _, label in sorted(module.config.id2label.items()))
    if labels[0] == "LABEL_0":  # what transformers calls classes that nobody named
        return Pretrained(module, preprocessing)
    names, ids = imagenet_classes(len(labels))
    # Model cards spell a few of ImageNet's names in their own way.
    is_imagenet = names and np.mean([a == b for a, b in zip(names, labels, strict=True)]) > 0.9
    return Pretrained(module, preprocessing, labels, ids if is_imagenet else None)


def load_module(name: str) -> torch.nn.Module:
    module, report = _open(
        "AutoModelForImageClassification",
        name,
        output_loading_info=True,
        ignore_mismatched_sizes=True,  # to be told their keys
    )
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
        raise misfit(name, problems)
    return module.float()  # type: ignore[no-any-return]


def with_new_head(module: Any, classes: int) -> torch.nn.Module:
    config = copy.deepcopy(module.config)
    config.id2label = {index: f"LABEL_{index}" for index in range(classes)}
    config.label2id = {label: index for index, label in config.id2label.items()}
    fresh = type(module)(config)
    fresh.base_model.load_state_dict(module.base_model.state_dict())
    return fresh  # type: ignore[no-any-return]


def _open(auto_class: str, name: str, **options: bool) -> Any:
    try:
        import transformers
    except ImportError as error:
        raise TipiError(f"{name} is a transformers model; pip install transformers") from error
    verbosity = transformers.logging.get_verbosity()
    transformers.logging.set_verbosity_error()  # its table of misfits would repeat our error
    try:
        return getattr(transformers, auto_class).from_pretrained(
            name, trust_remote_code=False, **options
        )
    except Exception as error:  # from the hub, safetensors, pickle or transformers itself
        cause = str(error).strip().partition("\n")[0][:300]
        raise TipiError(
            f"cannot load {name} ({cause}); give an image classifier, saved with its image "
            "processor, that needs no code of its own"
        ) from error
    finally:
        transformers.logging.set_verbosity(verbosity)


def _preprocessing(processor: Any) -> Preprocessing:
    """Restate an image processor, and check the restatement against it."""

    def process(pixels: Pixels) -> torch.Tensor:
        return torch.as_tensor(
            processor(Image.fromarray(pixels), return_tensors="pt")["pixel_values"][0]
        )

    # Processors rescale, offset and normalise in many ways, but each amounts to a mean and a
    # deviation, which flat colours reveal.
    black, white, red = (
        process(np.full((64, 64, 3), colour, np.uint8)) for colour in (0, 255, (255, 0, 0))
    )
    size = (black.shape[1], black.shape[2])
    zero, one, redness = (x[:, size[0] // 2, size[1] // 2].double() for x in (black, white, red))
    sizes = dict(processor.size)
    edge, fraction = sizes.get("shortest_edge"), getattr(processor, "crop_pct", None)
    squash = not edge or bool(fraction and edge >= 384)  # ConvNeXt's rule
    resize = (edge, edge) if edge else (sizes.get("height", size[0]), sizes.get("width", size[1]))
    if fraction and not squash:
        resize = (int(edge / fraction),) * 2
    preprocessing = Preprocessing(
        size,
        mean=tuple((zero / (zero - one)).round(decimals=6).add(0.0).tolist()),
        std=tuple((1 / (one - zero)).round(decimals=6).tolist()),
        resize=resize,
        crop_mode="squash" if squash else "center",
        interpolation=Image.Resampling(processor.resample).name.lower(),
        bgr=bool(redness[0] == zero[0]),
        round_down=True,
    )
    rows, columns = np.meshgrid(np.linspace(0, 255, 300), np.linspace(0, 255, 400), indexing="ij")
    ramps = np.stack([rows, columns, 255 - rows], axis=-1).astype(np.uint8)
    ours, theirs = preprocessing.tensor(preprocessing.fit(ramps)[None])[0], process(ramps)
    if ours.shape != theirs.shape or (ours - theirs).abs().mean() > (one - zero).mean() / 100:
        raise TipiError(
            f"tipi cannot reproduce what {type(processor).__name__} does to an image; "
            "write a factory that returns tipi.models.Pretrained(module, Preprocessing(...))"
        )
    return preprocessing
