"""Hashes of a data set's contents, which are the same on every machine that holds a copy."""

import hashlib
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tipi.common.files import cache_folder, replacing
from tipi.common.special_files import check_regular


def of_arrays(*arrays: NDArray[Any]) -> str:
    digest = hashlib.sha256()
    for array in arrays:
        digest.update(f"{array.dtype.str}{array.shape}".encode())
        digest.update(np.ascontiguousarray(array).data)
    return digest.hexdigest()


def stamp(path: Path) -> tuple[int, ...]:
    """Stays the same until the file is written to, replaced or copied."""
    status = path.stat()
    # Unlike the modification time, the change time survives no copy that alters a file.
    return status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns


def of_file(path: Path) -> bytes:
    check_regular(path)
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").digest()


def of_files(
    files: Sequence[Path], labels: Sequence[str] = (), bit_depth: int | None = None
) -> str:
    """Hash the files' bytes and labels. They are read again only once one has been written to."""
    stamps = list(map(stamp, files))
    key = hashlib.sha256(repr((files, stamps, labels)).encode()).hexdigest()
    remembered = cache_folder() / "fingerprints" / key
    if not remembered.exists():
        digest = hashlib.sha256(repr(list(labels)).encode())
        for path in files:
            digest.update(of_file(path))
        with replacing(remembered) as draft:
            draft.write_text(digest.hexdigest())
    if bit_depth is None:
        return remembered.read_text()
    return hashlib.sha256(f"{remembered.read_text()} at {bit_depth} bits".encode()).hexdigest()
