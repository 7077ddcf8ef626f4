"""Hashes of a data set's contents, which are the same on every machine that holds a copy."""

import hashlib
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tipi.common.files import cache_folder, replacing


def of_arrays(*arrays: NDArray[Any]) -> str:
    digest = hashlib.sha256()
    for array in arrays:
        digest.update(f"{array.dtype.str}{array.shape}".encode())
        digest.update(np.ascontiguousarray(array).data)
    return digest.hexdigest()


def of_files(files: Sequence[Path], labels: Sequence[str] = ()) -> str:
    """Hash the files' bytes and labels. They are read again only once one has been written to."""
    # Unlike the modification time, the change time survives no copy that alters a file.
    stamps = [(s.st_ino, s.st_size, s.st_mtime_ns, s.st_ctime_ns) for s in map(Path.stat, files)]
    key = hashlib.sha256(repr((files, stamps, labels)).encode()).hexdigest()
    remembered = cache_folder() / "fingerprints" / key
    if not remembered.exists():
        digest = hashlib.sha256(repr(list(labels)).encode())
        for path in files:
            with path.open("rb") as file:
                digest.update(hashlib.file_digest(file, "sha256").digest())
        with replacing(remembered) as draft:
            draft.write_text(digest.hexdigest())
    return remembered.read_text()
