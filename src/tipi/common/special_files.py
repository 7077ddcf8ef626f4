"""Pipes and devices, which may bear any name, and which a reader could wait on for ever."""

from pathlib import Path
from typing import BinaryIO

from tipi.common.errors import TipiError

NOT_REGULAR = "not a regular file, but a pipe, a device or a folder; put a file in its place"


def is_special(path: Path) -> bool:
    return path.exists() and not path.is_file()


def check_regular(path: Path) -> None:
    if is_special(path):
        raise TipiError(f"{path}: {NOT_REGULAR}")


def open_regular(path: Path) -> BinaryIO:
    """Open a file to read, for a caller that puts the file's name on any error."""
    if is_special(path):
        raise TipiError(NOT_REGULAR)
    return path.open("rb")
