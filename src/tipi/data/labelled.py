"""Data sets made from labelled folders, array files and arrays in memory."""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from numpy.typing import ArrayLike, NDArray

from tipi.common.errors import TipiError
from tipi.data import fingerprints
from tipi.data.arrays import read_arrays
from tipi.data.dataset import Dataset, Pixels
from tipi.data.images import list_images, quiet, read_image
from tipi.data.labels import SPLITS, class_indices, default_table, labels_for, plain_label
from tipi.data.pages import Page, list_pages


@dataclass(frozen=True)
class ImageFiles:
    pages: Sequence[Page]
    bit_depth: int | None = None

    def __len__(self) -> int:
        return len(self.pages)

    def __getitem__(self, index: int, /) -> Pixels:
        path, number = self.pages[index]
        return read_image(path, page=number, bit_depth=self.bit_depth)


def from_folder(
    folder: Path, *, bit_depth: int | None = None, note: Callable[[str], None] = quiet
) -> Dataset:
    """Numeric labels keep their values. Text labels are numbered in sorted order."""
    files = list_images(folder, note)
    remedy = "put each image in a folder named for its class, or list it in labels.csv"
    found = labels_for(files, folder, note=note)
    if found is None:
        raise TipiError(f"{folder} has no labels; {remedy}")
    if missing := [file for file, label in zip(files, found, strict=True) if label is None]:
        raise TipiError(f"{missing[0]} has no label ({len(missing)} in all have none); {remedy}")
    pages, by_file = list_pages(files), dict(zip(files, filter(None, found), strict=True))
    text = [by_file[page.path] for page in pages]
    if all(label.casefold() in SPLITS for label in set(text)):
        raise TipiError(f"{folder} holds splits, not classes; give one of them: {folder / text[0]}")
    labels, classes = _numbered(text)
    fingerprint, by_folder = (
        fingerprints.of_files(files, text, bit_depth),
        not default_table(folder),
    )
    return Dataset(ImageFiles(pages, bit_depth), labels, fingerprint, classes, by_folder)


def _numbered(text: Sequence[str]) -> tuple[NDArray[np.int64], tuple[str, ...] | None]:
    meanings = {label: plain_label(label) for label in sorted(set(text))}
    if all(re.fullmatch(r"[0-9]{1,9}", meaning) for meaning in meanings.values()):
        return class_indices(text, None), None
    # A class that is spelt two ways, as `Cat` and `cat`, goes by the first.
    names: dict[str, str] = {}
    for label, meaning in meanings.items():
        names.setdefault(meaning, label)
    classes = tuple(names.values())
    return class_indices(text, classes), classes


def from_array_file(path: Path, *, bit_depth: int | None = None) -> Dataset:
    images, labels = read_arrays(path, bit_depth=bit_depth)
    if labels is None:
        raise TipiError(f"{path} has no labels; save an .npz with `images` and `labels` arrays")
    return Dataset(images, labels, fingerprints.of_files([path], bit_depth=bit_depth))


def from_arrays(
    images: ArrayLike, labels: ArrayLike, classes: tuple[str, ...] | None = None
) -> Dataset:
    """`images` are uint8, either RGB (N, H, W, 3) or grey (N, H, W). They are copied."""
    pixels, indices = np.array(images, order="C"), np.array(labels, dtype=np.int64)
    if pixels.ndim == 3:
        pixels = np.repeat(pixels[..., None], 3, axis=-1)
    if pixels.dtype != np.uint8 or pixels.shape[3:] != (3,) or indices.shape != pixels.shape[:1]:
        raise ValueError(f"{pixels.dtype} images {pixels.shape} with labels {indices.shape}")
    return Dataset(pixels, indices, fingerprints.of_arrays(pixels, indices), classes)
