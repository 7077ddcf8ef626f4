"""The architectures that tipi defines itself. Their weights come from a file, or from training."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import torch
from torch import nn

from tipi.common.errors import TipiError
from tipi.models.preprocessing import Preprocessing
from tipi.models.pretrained import Pretrained
from tipi.models.resnets import resnet, wide_resnet
from tipi.models.weights import load_weights, read_weights

CIFAR10 = "airplane automobile bird cat deer dog frog horse ship truck"
CIFAR100 = """
    apple aquarium_fish baby bear beaver bed bee beetle bicycle bottle bowl boy bridge bus
    butterfly camel can castle caterpillar cattle chair chimpanzee clock cloud cockroach couch crab
    crocodile cup dinosaur dolphin elephant flatfish forest fox girl hamster house kangaroo
    keyboard lamp lawn_mower leopard lion lizard lobster man maple_tree motorcycle mountain mouse
    mushroom oak_tree orange orchid otter palm_tree pear pickup_truck pine_tree plain plate poppy
    porcupine possum rabbit raccoon ray road rocket rose sea seal shark shrew skunk skyscraper
    snail snake spider squirrel streetcar sunflower sweet_pepper table tank telephone television
    tiger tractor train trout tulip turtle wardrobe whale willow_tree wolf woman worm
"""

UNNORMALISED = Preprocessing((32, 32), (0.0, 0.0, 0.0), (1.0, 1.0, 1.0))
# The published CIFAR-10 ResNets really were trained with ImageNet's statistics.
FOR_CIFAR10 = Preprocessing((32, 32), (0.485, 0.456, 0.406), (0.229, 0.224, 0.225))
FOR_CIFAR100 = Preprocessing((32, 32), (0.507, 0.4865, 0.4409), (0.2673, 0.2564, 0.2761))


@dataclass(frozen=True)
class Architecture:
    layers: Callable[[int, str], nn.Sequential]
    head: str
    preprocessing: Preprocessing
    labels: str = ""
    """The classes of the published weights, separated by spaces."""


ARCHITECTURES = {
    "wrn-28-10": Architecture(
        partial(wide_resnet, depth=28, widen=10), "fc", UNNORMALISED, CIFAR10
    ),
    "resnet26-cifar": Architecture(
        partial(resnet, blocks=(2, 3, 4, 2), width=64, projection=True), "fc", UNNORMALISED
    ),
    "cifar10-resnet20": Architecture(
        partial(resnet, blocks=(3,) * 3, width=16, projection=False), "linear", FOR_CIFAR10, CIFAR10
    ),
    "cifar10-resnet32": Architecture(
        partial(resnet, blocks=(5,) * 3, width=16, projection=False), "linear", FOR_CIFAR10, CIFAR10
    ),
    "cifar100-resnet56": Architecture(
        partial(resnet, blocks=(9,) * 3, width=16, projection=True), "fc", FOR_CIFAR100, CIFAR100
    ),
}


def untrained(name: str, classes: int) -> Pretrained:
    architecture = ARCHITECTURES[name]
    module = architecture.layers(classes, architecture.head)
    module.builtin_name = name  # type: ignore[assignment]
    # Convolutions take on their weights' layout, so callers may pass inputs in either.
    module.to(memory_format=torch.channels_last)
    return Pretrained(module, architecture.preprocessing)


def names() -> list[str]:
    return list(ARCHITECTURES)


def load(name: str, weights: Path | None) -> Pretrained:
    """The architecture with the file's weights, and as many classes as those have."""
    if weights is None:
        raise TipiError(
            f"{name} comes without weights; give a weights file, or train it with `tipi train`"
        )
    architecture = ARCHITECTURES[name]
    labels = tuple(architecture.labels.split())
    checkpoint = read_weights(weights)
    classes = checkpoint.count_classes(architecture.head) or len(labels) or 1
    module = untrained(name, classes).module
    load_weights(module, checkpoint)
    return Pretrained(
        module, architecture.preprocessing, labels if len(labels) == classes else None
    )
