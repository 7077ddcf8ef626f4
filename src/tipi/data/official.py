"""Readers for the data sets that have a name, each in the layout it was published in."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np
import torch
from torchvision.datasets import CIFAR10, CIFAR100, MNIST, SVHN, USPS

from tipi.common.errors import TipiError
from tipi.data.corruptions import CORRUPTIONS, SEVERITIES
from tipi.data.dataset import Dataset
from tipi.data.download import provide
from tipi.data.labelled import from_arrays, from_folder
from tipi.data.published import FILES

# The last four are reserved for tuning. ImageNet-C has one archive for each family.
_FAMILIES = {
    "noise": CORRUPTIONS[:3],
    "blur": CORRUPTIONS[3:7],
    "weather": CORRUPTIONS[7:11],
    "digital": CORRUPTIONS[11:],
    "extra": ("speckle_noise", "gaussian_blur", "spatter", "saturate"),
}
_FAMILY_OF = {name: family for family, names in _FAMILIES.items() for name in names}
_DIGITS_TRAIN = 900


@dataclass(frozen=True)
class DatasetPart:
    """Which part of a data set to read, and from where."""

    root: Path
    split: str
    corruption: str | None
    severity: int
    download: bool

    def path(self, file: str, member: str | None = None, *, folder: str = "") -> Path:
        return provide(FILES[file], self.root / folder, member, download=self.download)

    def shift(self) -> tuple[str, int]:
        if self.corruption is None or self.corruption not in _FAMILY_OF:
            raise TipiError(
                f"the corruption is {self.corruption!r}; choose one of {', '.join(_FAMILY_OF)}"
            )
        if self.severity not in SEVERITIES:
            raise TipiError(f"the severity is {self.severity!r}; choose from 1 to 5")
        return self.corruption, self.severity


def _cifar(reader: type[CIFAR10], part: DatasetPart) -> Dataset:
    part.path(reader.filename, reader.base_folder)
    # torchvision unpickles these files only once their checksums have matched.
    data = reader(part.root, train=part.split == "train")
    return from_arrays(data.data, data.targets, tuple(data.classes))


def _cifar_c(name: str, part: DatasetPart) -> Dataset:
    corruption, severity = part.shift()
    images, labels = (
        np.lib.format.open_memmap(part.path(f"{name}.tar", f"{name}/{array}.npy"), mode="r")
        for array in (corruption, "labels")
    )
    if images.shape != (len(labels), 32, 32, 3) or len(labels) % len(SEVERITIES):
        raise ValueError(f"{images.shape} images and {len(labels)} labels are not five severities")
    count = len(labels) // len(SEVERITIES)
    rows = slice((severity - 1) * count, severity * count)
    return from_arrays(images[rows], labels[rows])


def _imagenet_c(part: DatasetPart) -> Dataset:
    corruption, severity = part.shift()
    return from_folder(part.path(f"{_FAMILY_OF[corruption]}.tar", f"{corruption}/{severity}"))


def _svhn(part: DatasetPart) -> Dataset:
    part.path(f"{part.split}_32x32.mat")
    data = SVHN(part.root, part.split)
    return from_arrays(data.data.transpose(0, 2, 3, 1), data.labels)


def _mnist(part: DatasetPart) -> Dataset:
    for file, _ in MNIST.resources:
        part.path(file, file.removesuffix(".gz"), folder="MNIST/raw")
    data = MNIST(part.root, train=part.split == "train")
    return from_arrays(data.data.numpy(), data.targets.numpy())


def _mnist_m(part: DatasetPart) -> Dataset:
    name = f"mnist_m_{part.split}.pt"
    path = part.path(f"{name}.tar.gz", name, folder="MNISTM/processed")
    images, labels = torch.load(path, weights_only=True)
    return from_arrays(images.numpy(), labels.numpy())


def _usps(part: DatasetPart) -> Dataset:
    parts = []
    for split in ("train", "test") if part.split == "all" else (part.split,):
        part.path(USPS.split_list[split][1])
        parts.append(USPS(part.root, train=split == "train"))
    return from_arrays(
        np.concatenate([each.data for each in parts]),
        np.concatenate([each.targets for each in parts]),
    )


def _visda(part: DatasetPart) -> Dataset:
    folder = part.path(f"{part.split}.tar", part.split)
    dataset = from_folder(folder)
    # No checksum was published, so the set's own list is the only sign of a missing part.
    listed = len((folder / "image_list.txt").read_bytes().strip().splitlines())
    if len(dataset) < listed:
        raise ValueError(f"{folder} holds {len(dataset)} of the {listed} images that it lists")
    return dataset


def _digits(part: DatasetPart) -> Dataset:
    from sklearn.datasets import load_digits  # slow to import, and no other set needs it

    digits = load_digits()
    # NumPy promises never to change what RandomState draws, so the splits are fixed.
    order = np.random.RandomState(0).permutation(len(digits.target))
    rows = order[:_DIGITS_TRAIN] if part.split == "train" else order[_DIGITS_TRAIN:]
    pixels = np.rint(digits.images[rows] * (255 / 16)).astype(np.uint8)
    return from_arrays(pixels, digits.target[rows])


@dataclass(frozen=True)
class Official:
    read: Callable[[DatasetPart], Dataset]
    splits: tuple[str, ...]
    """The first is the default: the one that the paper adapts on."""


OFFICIAL = {
    "cifar10": Official(partial(_cifar, CIFAR10), ("test", "train")),
    "cifar100": Official(partial(_cifar, CIFAR100), ("test", "train")),
    "cifar10-c": Official(partial(_cifar_c, "CIFAR-10-C"), ("test",)),
    "cifar100-c": Official(partial(_cifar_c, "CIFAR-100-C"), ("test",)),
    "imagenet-c": Official(_imagenet_c, ("validation",)),
    "svhn": Official(_svhn, ("test", "train", "extra")),
    "mnist": Official(_mnist, ("test", "train")),
    "mnist-m": Official(_mnist_m, ("test", "train")),
    "usps": Official(_usps, ("all", "train", "test")),
    "visda17": Official(_visda, ("validation", "train")),
    "digits": Official(_digits, ("test", "train")),
}
