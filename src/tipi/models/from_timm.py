"""Models from timm: by name, from the hub, or from a folder."""

import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import timm
import torch
from timm.data.imagenet_info import ImageNetInfo, infer_imagenet_subset
from timm.models._hub import save_for_hf
from torch import nn

from tipi.common.errors import TipiError
from tipi.models.preprocessing import Preprocessing
from tipi.models.pretrained import Pretrained
from tipi.models.weights import count_classes, load_weights, read_weights


def names() -> list[str]:
    return [*timm.list_models(), *timm.list_models(include_tags=True)]


def load(name: str, weights: Path | None) -> Pretrained:
    """`name` is anything that `timm.create_model` takes."""
    if weights is None:
        try:
            module = timm.create_model(name, pretrained=True)
        except Exception as error:  # from the hub, safetensors, pickle or timm itself
            cause = " ".join(str(error).split()).partition(". Use `pretrained")[0][:300]
            raise TipiError(
                f"cannot load pretrained weights for {name} ({cause}); give a weights file"
            ) from error
    else:
        state = read_weights(weights)
        module = timm.create_model(name)
        head = _config(module).get("classifier")
        classes = count_classes(state, head if isinstance(head, str) else head[0]) if head else None
        if classes not in (None, module.num_classes):
            module = timm.create_model(name, num_classes=classes)
        load_weights(module, state, weights)
    module.to(memory_format=torch.channels_last)
    return describe(module)


def save(model: Pretrained, folder: Path) -> None:
    module: Any = model.module
    preprocessing = model.preprocessing
    module.pretrained_cfg = _config(module) | {
        "input_size": (len(preprocessing.mean), *preprocessing.size),
        "crop_pct": preprocessing.size[0] / (preprocessing.resize or preprocessing.size)[0],
        "num_classes": module.num_classes,
        "label_names": model.labels,
        "label_descriptions": None,
    }
    save_for_hf(module, str(folder), safe_serialization=True)


def describe(module: nn.Module) -> Pretrained:
    """Read the preprocessing and labels in a module's `pretrained_cfg`, as timm lays it out."""
    config = _config(module)
    if missing := [key for key in ("input_size", "mean", "std") if key not in config]:
        raise TipiError(f"the model's pretrained_cfg lacks {', '.join(missing)}; add them")
    height, width = config["input_size"][-2:]
    fraction = config.get("crop_pct") or 1.0
    preprocessing = Preprocessing(
        (height, width),
        config["mean"],
        config["std"],
        resize=(math.floor(height / fraction), math.floor(width / fraction)),
        crop_mode=config.get("crop_mode") or "center",
        interpolation=config.get("interpolation") or "bilinear",
    )
    classes = getattr(module, "num_classes", None)
    # The configuration outlives a change of head, and then names classes that are gone.
    if config.get("num_classes", classes) != classes:
        return Pretrained(module, preprocessing)
    if labels := config.get("label_names"):
        if isinstance(labels, Mapping):
            by_index = {int(index): label for index, label in labels.items()}
            labels = [by_index.get(i, i) for i in range(classes or max(by_index) + 1)]
        return Pretrained(module, preprocessing, tuple(map(str, labels)))
    if "architecture" in config and classes:
        return Pretrained(module, preprocessing, *imagenet_classes(classes))
    return Pretrained(module, preprocessing)


def imagenet_classes(count: int) -> tuple[tuple[str, ...], tuple[str, ...]] | tuple[None, None]:
    """The names and WordNet ids of the edition of ImageNet with `count` classes, if one has."""
    subset = infer_imagenet_subset({"num_classes": count})
    if subset is None:
        return None, None
    info = ImageNetInfo(subset)
    return tuple(info.label_descriptions()), tuple(info.label_names())


def _config(module: nn.Module) -> dict[str, Any]:
    return dict(getattr(module, "pretrained_cfg", {}))
