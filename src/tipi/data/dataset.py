"""A labelled set of images, whatever it was read from."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Protocol

import numpy as np
from numpy.typing import NDArray

from tipi.common.errors import TipiError, or_error
from tipi.data.threads import in_order

Pixels = NDArray[np.uint8]
Indices = NDArray[np.int64]


class Images(Protocol):
    """RGB images of shape (H, W, 3), read when indexed, by any thread. An array of them is one."""

    def __len__(self) -> int: ...

    def __getitem__(self, index: int, /) -> Pixels: ...


@dataclass(frozen=True)
class Dataset:
    images: Images
    labels: Indices
    fingerprint: str
    """Changes whenever an image or a label does."""
    classes: tuple[str, ...] | None = None
    """The name of each label, where the source names them."""
    by_folder: bool = False
    """The labels are the names of the images' folders."""

    def __len__(self) -> int:
        return len(self.labels)

    def named(self) -> Dataset:
        """The same data, where the numbers that occur serve as names if there are no others."""
        if self.classes:
            return self
        numbers, labels = np.unique(self.labels, return_inverse=True)
        return replace(self, labels=labels.astype(np.int64), classes=tuple(map(str, numbers)))


def read_all(images: Images) -> Iterator[Pixels]:
    """Each readable image, and then one error that names all the others."""
    reasons = []
    for result in in_order(or_error(images.__getitem__), range(len(images))):
        if isinstance(result, TipiError):
            reasons.append(str(result))
        else:
            yield result
    if reasons:
        heading = f"{len(reasons)} of {len(images)} images cannot be read:"
        raise TipiError("\n".join([heading, *reasons]))
