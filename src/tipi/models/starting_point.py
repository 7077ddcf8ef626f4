"""The model that training starts from: a fresh one, or a pretrained one with the right head."""

from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch

from tipi.common.errors import TipiError
from tipi.common.imports import is_reference
from tipi.data.dataset import Dataset
from tipi.data.labels import class_indices
from tipi.models import builtin, folder
from tipi.models.load import find
from tipi.models.pretrained import Pretrained
from tipi.models.training import logits

MAX_CLASSES = 100_000
MAX_SIZE = 2048


def from_scratch(name: str, weights: Path | None) -> bool:
    return name in builtin.ARCHITECTURES and weights is None


def starting_point(
    name: str, dataset: Dataset, *, weights: Path | None, size: int | None, seed: int
) -> tuple[Pretrained, Dataset]:
    """A classifier of the data set's classes, and the data set labelled in that model's order."""
    if is_reference(name):
        # The folder could only name the factory, and opening a folder must never run code.
        raise TipiError(
            f"a model folder cannot hold the code of {name}; "
            "train it from Python with tipi.models.train"
        )
    if size is not None and not 1 <= size <= MAX_SIZE:
        raise TipiError(f"the image size is {size}; give 1 to {MAX_SIZE} pixels")
    classes = _count_classes(dataset)
    if dataset.labels.max() >= classes:  # numbers with gaps, such as 2019 and 2020, are names
        dataset = dataset.named()
    with torch.random.fork_rng([]):
        torch.manual_seed(seed)
        model = (
            builtin.untrained(name, classes) if from_scratch(name, weights) else find(name, weights)
        )
        folder.library_of(model.module)  # refuse now what could not be saved after training
        if size is not None and (size, size) != model.preprocessing.size:
            model = _resized(model, name, size)
        same_count = _count_outputs(model) == classes
        if same_count and (order := _same_classes(dataset, model)) is not None:
            dataset = replace(dataset, labels=order[dataset.labels], classes=model.labels)
            return replace(model, task="classification"), dataset
        # Numbered classes may or may not be the model's own: its head stays, but not its names.
        keeps_head = same_count and dataset.classes is None
        module = model.module if keeps_head else _with_new_head(model.module, classes)
    return Pretrained(module, model.preprocessing, dataset.classes), dataset


def _count_classes(dataset: Dataset) -> int:
    present = np.unique(dataset.labels)
    if len(present) < 2:
        raise TipiError("the data has fewer than two classes; give images of two or more")
    if present[0] < 0:
        raise TipiError(f"some images have the label {present[0]}; remove them, or number from 0")
    if len(present) > MAX_CLASSES:
        raise TipiError(f"the data has {len(present)} classes; give {MAX_CLASSES} at most")
    return len(dataset.classes or present)


def _same_classes(dataset: Dataset, model: Pretrained) -> Any:
    """The model's index for each of the data set's classes, if it knows them all."""
    if not dataset.classes or not model.labels:
        return None
    try:
        order = class_indices(dataset.classes, model.labels, model.ids)
    except TipiError:
        return None
    return order if len(set(order)) == len(order) else None


def _resized(model: Pretrained, name: str, size: int) -> Pretrained:
    preprocessing = replace(model.preprocessing, size=(size, size), resize=None)
    resized = replace(model, preprocessing=preprocessing)
    try:
        _count_outputs(resized)
    except (AssertionError, RuntimeError, ValueError) as error:
        raise TipiError(
            f"{name} cannot take images of {size} pixels; "
            f"leave the size at its own {model.preprocessing.size[0]}"
        ) from error
    return resized


@torch.no_grad()
def _count_outputs(model: Pretrained) -> int:
    x = torch.zeros(1, len(model.preprocessing.mean), *model.preprocessing.size)
    width = logits(model.module.eval(), x).shape[1]  # of the features, if there is no head
    return 0 if getattr(model.module, "num_classes", None) == 0 else width


def _with_new_head(module: Any, classes: int) -> Any:
    match folder.library_of(module):
        case "tipi":
            module[-1] = torch.nn.Linear(module[-1].in_features, classes)
        case "timm":
            module.reset_classifier(classes)
        case _:
            from tipi.models import from_transformers

            return from_transformers.with_new_head(module, classes)
    return module
