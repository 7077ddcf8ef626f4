"""A file of rows and a saved state, kept in step so that a run can stop anywhere and go on.

The rows say which inputs are answered. The state says how many of the rows it has learned from.
"""

import csv
import hashlib
import os
import time
from collections import Counter
from collections.abc import Iterable
from contextlib import AbstractContextManager
from dataclasses import replace
from itertools import chain
from pathlib import Path

from tipi.common.errors import TipiError
from tipi.common.files import check_vacant, sole_use
from tipi.core import storage
from tipi.core.adapter import Adapter
from tipi.predict.rows import FORMATS, Row

SECONDS_BETWEEN_SAVES = 10.0


def claimed(state: Path) -> AbstractContextManager[None]:
    """Two runs would each write the rows that are missing."""
    lock = state.with_name(f".{state.name}.lock")
    return sole_use(lock, f"another run is using {state}; wait for it to end")


class Journal:
    def __init__(
        self, adapter: Adapter, state: Path, out: Path, *, overwrite: bool, exact: bool
    ) -> None:
        """Load `state` if it exists, and find how far `out` has got. Nothing is written yet."""
        self._adapter, self._state, self._out, self._exact = adapter, state, out, exact
        self._format = FORMATS[out.suffix.lower()]
        self._folder = state.parent.resolve()
        self._key = os.path.relpath(out.resolve(), self._folder)
        self._marks: dict[str, tuple[int, str]] = {}
        """For each file of rows, the length and the hash of the part that was learned from."""
        if state.exists():
            adapter.load(state)
            self._marks = storage.read(state).notes.get("rows", {})

        self._length, self._hash = 0, hashlib.sha256()
        self._learned: Counter[str] = Counter()
        self._ahead: Counter[str] = Counter()
        """Inputs whose rows were written after the last save. They are learned from again."""
        self._resuming = out.exists() and self._key in self._marks and not overwrite
        if self._resuming:
            self._read_rows()
        else:
            check_vacant(out, overwrite=overwrite)
        self.rows_found = self._learned.total() + self._ahead.total()

    def wanted(self, name: str) -> bool:
        """Whether the adapter has yet to see this input. Ask once each time that it comes up."""
        return not _take(self._learned, self._place(name))

    def write(self, batches: Iterable[list[Row]]) -> None:
        """Add the rows that are missing. The adapter must rest while a batch is written."""
        start = self._adapter.record(exact=self._exact)
        batches = filter(None, batches)
        if (first := next(batches, None)) is None:
            return
        if not self._resuming:
            # The state claims the file before it exists, and never claims the one it replaces.
            self._out.unlink(missing_ok=True)
            self._out.parent.mkdir(parents=True, exist_ok=True)
            self._save(start)
        with self._out.open("ab") as file:
            file.truncate(self._length)  # half a row, from a run that was killed

            def append(data: bytes) -> None:
                file.write(data)
                file.flush()
                self._count(data)

            def save() -> float:
                os.fsync(file.fileno())
                self._save(self._adapter.record(exact=self._exact))
                return time.monotonic() + SECONDS_BETWEEN_SAVES

            append(b"" if self._length else self._format.header)
            due = time.monotonic() + SECONDS_BETWEEN_SAVES
            for rows in chain([first], batches):
                new = [row for row in rows if not _take(self._ahead, self._place(row.input))]
                append(b"".join(map(self._format.encode, new)))
                # While it is only catching up, the adapter is behind the file.
                if new and time.monotonic() >= due:
                    due = save()
            save()

    def _read_rows(self) -> None:
        length, digest = self._marks[self._key]
        intact = length == 0
        with self._out.open("rb") as file:
            header = self._format.header
            if file.read(len(header)) == header:
                self._count(header)
                try:
                    for name, data in self._format.records(file):
                        names = self._learned if self._length < length else self._ahead
                        names[os.path.abspath(name)] += 1  # noqa: PTH100
                        self._count(data)
                        intact |= self._length == length and self._hash.hexdigest() == digest
                except ValueError, TypeError, csv.Error:
                    intact = False
            else:
                intact &= self._out.stat().st_size < len(header)
        if not intact:
            raise TipiError(
                f"{self._out} has changed since {self._state} was saved, so it cannot be "
                "continued; choose another --out, or pass --overwrite"
            )

    def _place(self, name: str) -> str:
        """The same for a relative path and an absolute one. Links are not followed."""
        return os.path.abspath(self._format.cell(name))  # noqa: PTH100

    def _count(self, data: bytes) -> None:
        self._length += len(data)
        self._hash.update(data)

    def _save(self, record: storage.Record) -> None:
        marks = {key: mark for key, mark in self._marks.items() if (self._folder / key).exists()}
        marks[self._key] = self._length, self._hash.hexdigest()
        storage.write(self._state, replace(record, notes={"rows": marks}))


def _take(names: Counter[str], name: str) -> bool:
    found = names[name] > 0
    if found:
        names[name] -= 1
    return found
