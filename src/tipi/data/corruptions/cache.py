"""Corrupted copies of whole sets of images, made once and kept on disk."""

import hashlib
from collections.abc import Iterable
from typing import IO

import numpy as np

from tipi.data.corruptions.catalogue import check, corrupt_nth
from tipi.data.dataset import Images, Pixels
from tipi.errors import TipiError
from tipi.files import cache_folder, replacing

REVISION = 1
"""Raise this whenever a corruption's pixels change, so that older copies are not served."""


def corrupted(images: Images, name: str, severity: int, *, seed: int = 0) -> Pixels:
    """Images of one size, corrupted, as a read-only memory map of shape (N, H, W, 3)."""
    check(name, severity, seed)
    file_name = f"{name}-{severity}-seed{seed}-r{REVISION}.npy"
    path = cache_folder() / "corruptions" / _digest(images) / file_name
    if not path.exists():
        copies = (corrupt_nth(images[i], i, name, severity, seed) for i in range(len(images)))
        # Processes that race here write the same bytes, and each rename is whole.
        with replacing(path) as draft, draft.open("wb") as file:
            write_npy(file, copies, len(images))
    result: Pixels = np.load(path, mmap_mode="r", allow_pickle=False)
    return result


def write_npy(file: IO[bytes], images: Iterable[Pixels], count: int) -> None:
    """Write `count` images of one size as a single array, holding one at a time."""
    for index, pixels in enumerate(images):
        if index == 0:
            header = {"descr": "|u1", "fortran_order": False, "shape": (count, *pixels.shape)}
            np.lib.format.write_array_header_1_0(file, header)
        file.write(pixels.tobytes())


def _digest(images: Images) -> str:
    if not len(images):
        raise TipiError("there are no images to corrupt; give at least one")
    shape = images[0].shape
    digest = hashlib.sha256(repr(shape).encode())
    for index in range(len(images)):
        pixels = images[index]
        if pixels.shape != shape:
            raise TipiError(
                f"image {index} has shape {pixels.shape} and image 0 has {shape}; "
                "resize them to one size first"
            )
        digest.update(pixels.tobytes())
    return digest.hexdigest()[:32]
