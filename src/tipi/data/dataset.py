"""A labelled set of images, whatever it was read from."""

from dataclasses import dataclass
from typing import Protocol

import numpy as np
from numpy.typing import NDArray

Pixels = NDArray[np.uint8]


class Images(Protocol):
    """RGB images of shape (H, W, 3), read when indexed. An (N, H, W, 3) array is one."""

    def __len__(self) -> int: ...

    def __getitem__(self, index: int, /) -> Pixels: ...


@dataclass(frozen=True)
class Dataset:
    images: Images
    labels: NDArray[np.int64]
    fingerprint: str
    """Changes whenever an image or a label does."""
    classes: tuple[str, ...] | None = None
    """The name of each label, where the source names them."""

    def __len__(self) -> int:
        return len(self.labels)
