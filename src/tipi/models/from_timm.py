"""Models from timm: by name, from the hub, or from a folder."""

import math
from bisect import bisect_left
from collections.abc import Mapping
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import Any

import timm
import torch
from timm.data.imagenet_info import ImageNetInfo, infer_imagenet_subset
from timm.data.model_config import resolve_input_data_config
from timm.models import get_arch_pretrained_cfgs, get_model_input_config
from timm.models._hub import save_for_hf
from timm.models._input import _RESERVED_MODEL_ARG_KEYS
from torch import nn

from tipi.common.errors import TipiError
from tipi.common.problem_types import infer_task
from tipi.models.preprocessing import Preprocessing
from tipi.models.pretrained import Names, Pretrained
from tipi.models.weights import Checkpoint, load_weights, read_weights

# The options of timm's training script that say how an image reaches the model.
INPUT_ARGS = ("img_size", "input_size", "mean", "std", "crop_pct", "crop_mode", "interpolation")
LARGEST_SIZE = 2048


def names() -> list[str]:
    return [*timm.list_models(), *timm.list_models(include_tags=True)]


def load(name: str, weights: Path | None) -> Pretrained:
    """`name` is anything that `timm.create_model` takes."""
    if weights is not None:
        return _from_checkpoint(name, read_weights(weights))
    try:
        module = timm.create_model(name, pretrained=True)
    except Exception as error:  # from the hub, safetensors, pickle or timm itself
        cause = " ".join(str(error).split()).partition(". Use `pretrained")[0][:300]
        raise TipiError(
            f"cannot load pretrained weights for {name} ({cause}); give a weights file"
        ) from error
    return describe(module.to(memory_format=torch.channels_last))


def _from_checkpoint(name: str, checkpoint: Checkpoint) -> Pretrained:
    args = checkpoint.timm_args
    module = _create(name, _model_args(name, checkpoint))
    load_weights(module, checkpoint)
    module.to(memory_format=torch.channels_last)
    model = describe(module, {key: args[key] for key in INPUT_ARGS if args.get(key)})
    return replace(model, task="multilabel") if args.get("task") == "multilabel" else model


def _model_args(name: str, checkpoint: Checkpoint) -> dict[str, Any]:
    """How the checkpoint's model was built, as far as the file tells. None means the default."""
    args = checkpoint.timm_args
    given = {"global_pool": args.get("gp"), "bn_eps": args.get("bn_eps")}
    given |= args.get("model_kwargs") or {}
    # Like a hub configuration, a checkpoint may not name other files for timm to load.
    found = {key: given[key] for key in given.keys() - _RESERVED_MODEL_ARG_KEYS}
    default = _on_meta(name, found)
    built = get_model_input_config(default)
    head, stem = _first(_config(default).get("classifier")), _first(built["first_conv"])
    found["num_classes"] = checkpoint.count_classes(head)
    if (shape := checkpoint.shape(f"{stem}.weight")) and len(shape) > 1:
        # Some first layers take several pixels of each channel as their inputs.
        inputs = default.get_parameter(f"{stem}.weight").shape[1]
        found["in_chans"] = shape[1] * built["input_size"][0] // inputs or None
    if built["fixed_input_size"] or _config(default).get("fixed_input_size"):
        stated = args["input_size"][1:] if args.get("input_size") else args.get("img_size")
        if not found.get("img_size"):
            found["img_size"] = stated or _size_of_weights(name, default, found, checkpoint)
    return found


def _size_of_weights(
    name: str, default: Any, model_args: Mapping[str, Any], checkpoint: Checkpoint
) -> int | None:
    """The side of the square at which the model has the file's shapes, if not its default size.

    Each architecture keeps its size in other tensors, such as position embeddings, but all of
    them grow with it, so a binary search finds it.
    """

    @cache
    def surplus(size: int | None) -> float:
        try:
            tensors = _on_meta(name, {**model_args, "img_size": size}).state_dict()
        except TipiError, RuntimeError, ZeroDivisionError:  # too small a size
            return -math.inf
        pairs = ((tensor, checkpoint.shape(key)) for key, tensor in tensors.items())
        return sum(ours.numel() - theirs.numel() for ours, theirs in pairs if theirs is not None)

    if surplus(None) == 0:
        return None
    stages = getattr(default, "feature_info", None) or ()
    stride = max((stage["reduction"] for stage in stages), default=1)
    sizes = range(stride, LARGEST_SIZE + 1, stride)
    first = bisect_left(sizes, True, key=lambda size: surplus(size) >= 0)
    fitting = [size for size in sizes[first : first + 2] if surplus(size) == 0]
    if len(fitting) > 1:
        raise TipiError(
            f"the weights in {checkpoint.path} fit {name} at {fitting[0]} pixels and at "
            f"{fitting[1]}; write a factory that passes img_size to timm.create_model"
        )
    return fitting[0] if fitting else None


def _create(name: str, model_args: Mapping[str, Any]) -> nn.Module:
    given = {key: value for key, value in model_args.items() if value is not None}
    try:
        return timm.create_model(name, **given)
    except (AssertionError, TypeError, ValueError) as error:
        raise TipiError(
            f"timm cannot build {name} with the checkpoint's {given} ({error}); "
            "name the model that it was trained as"
        ) from error


def _on_meta(name: str, model_args: Mapping[str, Any]) -> nn.Module:
    """The model's shapes, with no memory or time spent on its values."""
    with torch.device("meta"):
        return _create(name, model_args)


def _first(layers: Any) -> str:
    """timm names a layer by a string, or several by a tuple."""
    return layers if isinstance(layers, str) else next(iter(layers or ()), "")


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


def describe(module: nn.Module, args: dict[str, Any] | None = None) -> Pretrained:
    """A timm model's preprocessing and labels. `args` holds options of timm's scripts."""
    config = _config(module)
    if missing := [key for key in ("input_size", "mean", "std") if key not in config]:
        raise TipiError(f"the model's pretrained_cfg lacks {', '.join(missing)}; add them")
    # `pretrained_cfg` describes the published weights, and this model may be built for other input.
    options = _chosen_size(module) | (args or {})
    try:
        data = resolve_input_data_config(module, options)
    except ValueError as error:
        raise TipiError(
            f"the checkpoint's options do not suit the model ({error}); "
            "name the model that it was trained as"
        ) from error
    channels, height, width = data["input_size"]
    if channels not in (1, 3):
        raise TipiError(f"the model takes {channels} channels; give one of RGB or grey images")
    preprocessing = Preprocessing(
        (height, width),
        data["mean"],
        data["std"],
        resize=(math.floor(height / data["crop_pct"]), math.floor(width / data["crop_pct"])),
        crop_mode=data["crop_mode"],
        interpolation=data["interpolation"],
    )
    classes = getattr(module, "num_classes", None)
    return Pretrained(module, preprocessing, *_classes(config, classes), infer_task(classes))


def _classes(config: Mapping[str, Any], classes: int | None) -> tuple[Names, Names]:
    """The names and WordNet ids of a model's classes, where they are known."""
    # The configuration outlives a change of head, and then names classes that are gone.
    if config.get("num_classes", classes) != classes:
        return None, None
    if labels := config.get("label_names"):
        if isinstance(labels, Mapping):
            by_index = {int(index): label for index, label in labels.items()}
            labels = [by_index.get(i, i) for i in range(classes or max(by_index) + 1)]
        return tuple(map(str, labels)), None
    return imagenet_classes(classes) if "architecture" in config and classes else (None, None)


def _chosen_size(module: nn.Module) -> dict[str, Any]:
    """A size given to `create_model`, which timm overlooks if the model can take others too.

    It replaces only a size of the published weights. Any other was set on purpose, as in a folder.
    """
    config = _config(module)
    published = get_arch_pretrained_cfgs(config.get("architecture", "")).values()
    is_inherited = any(each.input_size[1:] == tuple(config["input_size"][1:]) for each in published)
    if is_inherited and getattr(module, "_model_args", {}).get("img_size"):
        return {"input_size": get_model_input_config(module)["input_size"]}
    return {}


def imagenet_classes(count: int) -> tuple[Names, Names]:
    """The names and WordNet ids of the edition of ImageNet with `count` classes, if one has."""
    subset = infer_imagenet_subset({"num_classes": count})
    if subset is None:
        return None, None
    info = ImageNetInfo(subset)
    return tuple(info.label_descriptions()), tuple(info.label_names())


def _config(module: nn.Module) -> dict[str, Any]:
    return dict(getattr(module, "pretrained_cfg", {}))
