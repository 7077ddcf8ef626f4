"""Open a data set by its name or its path."""

from pathlib import Path

import numpy as np

from tipi.data import labelled
from tipi.data.dataset import Dataset
from tipi.errors import TipiError

CORRUPTED = ("cifar10-c", "cifar100-c", "imagenet-c")


def open_dataset(
    source: str,
    *,
    root: Path | None = None,
    split: str | None = None,
    corruption: str | None = None,
    severity: int = 5,
    download: bool = False,
) -> Dataset:
    if source == "digits":
        from sklearn.datasets import load_digits

        digits = load_digits()
        order = np.random.RandomState(0).permutation(len(digits.target))
        rows = order[:900] if split == "train" else order[900:]
        pixels = np.rint(digits.images[rows] * 255 / 16).astype(np.uint8)
        return labelled.from_arrays(pixels, digits.target[rows])
    path = Path(source).expanduser()
    if not path.exists():
        raise TipiError(f"{source} is neither a data set's name nor a path; check its spelling")
    return labelled.from_folder(path) if path.is_dir() else labelled.from_array_file(path)
