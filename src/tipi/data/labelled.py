"""Data sets made from labelled folders, array files and arrays in memory."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from numpy.typing import ArrayLike

from tipi.data import fingerprints
from tipi.data.arrays import read_arrays
from tipi.data.dataset import Dataset, Pixels
from tipi.data.images import list_images, read_image
from tipi.data.labels import labels_for
from tipi.errors import TipiError


@dataclass(frozen=True)
class ImageFiles:
    paths: Sequence[Path]

    def __len__(self) -> int:
        return len(self.paths)

    def __getitem__(self, index: int, /) -> Pixels:
        return read_image(self.paths[index])


def from_folder(folder: Path) -> Dataset:
    """Numeric labels are class indices. Text labels are numbered in sorted order."""
    files = list_images(folder)
    if not files:
        raise TipiError(f"{folder} holds no images; give the folder that does")
    remedy = "put each image in a folder named for its class, or list it in labels.csv"
    found = labels_for(files, folder)
    if found is None:
        raise TipiError(f"{folder} has no labels; {remedy}")
    if missing := [file for file, label in zip(files, found, strict=True) if label is None]:
        raise TipiError(f"{missing[0]} has no label ({len(missing)} in all have none); {remedy}")
    text = [label for label in found if label is not None]
    images, fingerprint = ImageFiles(files), fingerprints.of_files(files, text)
    if all(label.isdecimal() for label in text):
        return Dataset(images, np.array(text).astype(np.int64), fingerprint)
    classes, labels = np.unique(text, return_inverse=True)
    return Dataset(images, labels.astype(np.int64), fingerprint, tuple(classes.tolist()))


def from_array_file(path: Path) -> Dataset:
    images, labels = read_arrays(path)
    if labels is None:
        raise TipiError(f"{path} has no labels; save an .npz with `images` and `labels` arrays")
    return Dataset(images, labels, fingerprints.of_files([path]))


def from_arrays(images: ArrayLike, labels: ArrayLike) -> Dataset:
    """`images` are uint8, either RGB (N, H, W, 3) or grey (N, H, W)."""
    pixels, indices = np.asarray(images), np.asarray(labels, dtype=np.int64)
    if pixels.ndim == 3:
        pixels = np.repeat(pixels[..., None], 3, axis=-1)
    pixels = np.ascontiguousarray(pixels)
    return Dataset(pixels, indices, fingerprints.of_arrays(pixels, indices))
