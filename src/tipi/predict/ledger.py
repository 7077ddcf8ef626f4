"""Which input each row answers, kept in a file beside the rows.

A row's name cannot tell: it is relative to some working folder, and the file may since have been
replaced. The state cannot hold this either, as it is written whole at every save.
"""

import hashlib
import os
import secrets
from functools import cached_property, lru_cache
from pathlib import Path
from typing import BinaryIO, NamedTuple

from tipi.common.errors import TipiError
from tipi.data import fingerprints

_HASH = 8
"""Bytes in a hash. Two inputs are confused only if both their places and contents collide."""


def ledger_path(out: Path) -> Path:
    return out.with_name(f"{out.name}.tipi-inputs")


def short_hash(data: bytes) -> bytes:
    return hashlib.sha256(data).digest()[:_HASH]


class FileVersion:
    """A file as it is now. Where that cannot be told, it equals no other version."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.stamp = self._stamp()
        """Spares reading a file that has not been touched."""

    @cached_property
    def content(self) -> bytes:
        try:
            content = fingerprints.of_file(self.path)[:_HASH]
        except OSError, TipiError:  # Reading the image will report it.
            return secrets.token_bytes(_HASH)
        return content if self._stamp() == self.stamp else secrets.token_bytes(_HASH)

    def _stamp(self) -> bytes:
        try:
            return short_hash(repr(fingerprints.stamp(self.path)).encode())
        except OSError:
            return secrets.token_bytes(_HASH)


class LedgerEntry(NamedTuple):
    """Hashes, which hold nothing of the image."""

    place: bytes
    stamp: bytes
    content: bytes
    row: bytes = b""
    """Of the row as it was written, which tells it from any other run's."""


ENTRY_SIZE = _HASH * len(LedgerEntry._fields)


def read_entry(file: BinaryIO) -> LedgerEntry | None:
    """The next one, if it is whole."""
    entry = LedgerEntry(*(file.read(_HASH) for _ in LedgerEntry._fields))
    return entry if len(entry.row) == _HASH else None


class AnsweredInputs:
    """The inputs that have rows. Each is known by where it is and by what it holds."""

    def __init__(self, out: Path) -> None:
        self._home = out.parent
        self._rows: dict[bytes, list[tuple[int, bytes, bytes]]] = {}
        """At each place, the number of each row, with its file's stamp and content."""
        self._folders = lru_cache(maxsize=4096)(self._spellings)

    def entry(self, file: FileVersion, number: int | None) -> LedgerEntry:
        """For the image at `number` in a file of several, or for the only one."""
        return LedgerEntry(self._places(file.path, number)[0], file.stamp, file.content)

    def add(self, row: int, entry: LedgerEntry) -> None:
        # Rows for what was here before describe a file that is gone, even if it comes back.
        same = [known for known in self._rows.get(entry.place, ()) if known[2] == entry.content]
        self._rows[entry.place] = [*same, (row, entry.stamp, entry.content)]

    def take(self, file: FileVersion, number: int | None) -> int | None:
        """The number of a row that answers this image. Each row is given out once."""
        for place in self._places(file.path, number):
            if rows := self._rows.get(place):
                row, stamp, content = rows[0]
                if stamp == file.stamp or content == file.content:
                    del rows[0]
                    return row
        return None

    def _places(self, path: Path, number: int | None) -> list[bytes]:
        return [
            short_hash(os.fsencode(f"{folder}\0{path.name}\0{number}"))
            for folder in self._folders(path.parent)
        ]

    def _spellings(self, folder: Path) -> tuple[str, str]:
        """A folder's absolute path, and its path from the rows. The one to record comes first.

        If the rows are moved, an input that was given by a relative path has likely moved along.
        """
        absolute = folder.resolve()
        same_drive = absolute.anchor == self._home.anchor
        relative = absolute.relative_to(self._home, walk_up=True) if same_drive else absolute
        spellings = absolute.as_posix(), relative.as_posix()
        return spellings if folder.is_absolute() else spellings[::-1]
