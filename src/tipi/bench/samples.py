"""The images that a cell sees: a fixed part of a data set, fitted to the model, then shifted."""

import hashlib
import json
from collections.abc import Iterable
from dataclasses import asdict, dataclass, replace
from pathlib import Path

import numpy as np

from tipi.bench.code import code_fingerprint
from tipi.bench.syntax import Reference
from tipi.common.errors import TipiError
from tipi.common.files import cache_folder, replacing
from tipi.data import fingerprints
from tipi.data.arrays import write_npy
from tipi.data.corruptions.catalogue import corrupt_nth
from tipi.data.dataset import Dataset, Images, Indices, Pixels, read_all
from tipi.data.datasets import CORRUPTED, open_dataset
from tipi.data.labels import class_indices
from tipi.data.official import OFFICIAL
from tipi.data.streams import Shift
from tipi.models import Preprocessing, Pretrained

# Taken on import, so that they describe the code that this process runs, whatever is edited later.
_CORRUPTING = code_fingerprint([corrupt_nth], dependencies=True)
_PREPARING = code_fingerprint([Reference(__name__)], dependencies=True)


def digest(value: object) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:32]


def generated(fingerprint: str) -> str:
    """The fingerprint of a sample once it is corrupted here."""
    return digest([fingerprint, _CORRUPTING])


@dataclass(frozen=True)
class Fitted:
    images: Images
    rows: Indices
    preprocessing: Preprocessing
    crop: bool

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, index: int, /) -> Pixels:
        return self.preprocessing.fit(self.images[int(self.rows[index])], crop=self.crop)


@dataclass(frozen=True)
class Sample:
    """`limit` images of a data set: those after the first `skip` in one fixed random order."""

    source: str
    root: Path | None
    split: str | None
    limit: int | None
    crop: bool
    bit_depth: int | None = None
    skip: int = 0
    classes: tuple[int, ...] = ()
    """If any are given, only those of the `limit` images that have these labels."""

    def read(self, shift: Shift, *, download: bool = False) -> Dataset:
        """The whole data set. Only a published corruption benchmark holds its shifts ready made."""
        ready = shift._asdict() if self.source in CORRUPTED else {}
        return open_dataset(
            self.source,
            root=self.root,
            split=self.split,
            download=download,
            bit_depth=self.bit_depth,
            **ready,
        )

    def select(self, whole: Dataset, model: Pretrained) -> Dataset:
        """The sample, labelled with the model's classes. No image is read yet."""
        # NumPy promises never to change what RandomState draws.
        rows = np.sort(np.random.RandomState(0).permutation(len(whole))[self.skip :][: self.limit])
        labels = whole.labels[rows]
        if model.labels or self.source not in OFFICIAL:
            named = whole.named()
            order = class_indices(
                named.classes or (), model.labels, model.ids, folders=whole.by_folder
            )
            labels = order[named.labels[rows]]
        if self.classes:
            if missing := sorted(set(self.classes) - set(labels)):
                raise TipiError(f"no image has class {missing[0]}; name others, or raise the limit")
            kept = np.isin(labels, self.classes)
            rows, labels = rows[kept], labels[kept]
        contents = whole.fingerprint, fingerprints.of_arrays(rows, labels)
        fingerprint = digest([contents, asdict(model.preprocessing), self.crop])
        images = Fitted(whole.images, rows, model.preprocessing, self.crop)
        return Dataset(images, labels, fingerprint)

    def prepare(self, whole: Dataset, model: Pretrained) -> Dataset:
        """The sample with its images on disk. They are decoded the first time only."""
        dataset = self.select(whole, model)
        if self.source in CORRUPTED:
            return dataset  # already the right size, and far too large to keep twice
        return _cached(dataset, read_all(dataset.images), "fitted")

    def load(self, shift: Shift, model: Pretrained) -> Dataset:
        """The sample under a shift, ready to stream."""
        dataset = self.prepare(self.read(shift), model)
        if self.source in CORRUPTED or not shift.corruption:
            return dataset
        images = (
            corrupt_nth(dataset.images[index], index, shift.corruption, shift.severity, seed=0)
            for index in range(len(dataset))
        )
        shifted = replace(dataset, fingerprint=generated(dataset.fingerprint))
        return _cached(shifted, images, f"corruptions/{shift}")


def _cached(dataset: Dataset, images: Iterable[Pixels], folder: str) -> Dataset:
    """`dataset` with `images` for its own, mapped from a file that is written only once."""
    path = cache_folder() / folder / f"{digest([dataset.fingerprint, _PREPARING])}.npy"
    if not path.exists():
        # Processes that race here write the same bytes, and each rename is whole.
        with replacing(path) as draft, draft.open("wb") as file:
            write_npy(file, images, len(dataset))
    return replace(dataset, images=np.lib.format.open_memmap(path, mode="r"))
