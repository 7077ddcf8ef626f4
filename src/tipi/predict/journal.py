"""A file of rows and a saved state, kept in step so that a run can stop anywhere and go on.

The ledger says which input each row answers. The state says how many rows it has learned from.
"""

import csv
import hashlib
import io
import os
import secrets
import time
from collections import deque
from collections.abc import Iterable, Iterator
from contextlib import ExitStack
from functools import lru_cache
from pathlib import Path
from typing import BinaryIO

from tipi import Adapter
from tipi.common.errors import TipiError
from tipi.common.files import check_vacant, replacing
from tipi.predict.inputs import InputImage
from tipi.predict.ledger import (
    ENTRY_SIZE,
    AnsweredInputs,
    FileVersion,
    LedgerEntry,
    ledger_path,
    read_entry,
    short_hash,
)
from tipi.predict.rows import FORMATS, Row, appending, unless_empty

SECONDS_BETWEEN_SAVES = 10.0


class Journal:
    def __init__(
        self, adapter: Adapter, state: Path, out: Path, *, overwrite: bool, exact: bool
    ) -> None:
        """Load `state` if it exists, and find how far `out` has got. Nothing is written yet."""
        self._adapter, self._state, self._exact = adapter, state, exact
        self._out, self._format = out.resolve(), FORMATS[out.suffix.lower()]
        self._ledger = ledger_path(self._out)
        self._folder = state.parent.resolve()
        self._key = os.path.relpath(self._out, self._folder)
        notes = {}
        if state.exists():
            adapter.load(state)
            notes = Adapter.header(state)["notes"]
        self._marks: dict[str, tuple[int, str]] = notes.get("rows", {})
        """For each file of rows, the length and the hash of the part that was learned from."""
        self._tokens: dict[str, str] = notes.get("ledgers", {})
        """For each, the random text that its ledger starts with, and no other state's does."""

        self._length, self._hash = 0, hashlib.sha256()
        self.rows_found = self._rows_learned = 0
        self._answered = AnsweredInputs(self._out)
        self._coming: deque[tuple[str, LedgerEntry | None]] = deque()
        """The images on their way through the model, in order. No entry if one has a row."""
        self._resuming = out.exists() and self._key in self._marks and not overwrite
        self._new_ledger = not (self._resuming and self._key in self._tokens)
        self._token = secrets.token_hex(16) if self._new_ledger else self._tokens[self._key]
        self._adopted = io.BytesIO()
        """Entries for rows that were written without a ledger."""
        if self._resuming:
            self._read_rows()
        else:
            check_vacant(out, overwrite=overwrite)

    def wanted(self, image: InputImage) -> bool:
        """Whether the adapter has yet to see this image. Ask once each time that it comes up."""
        file = image.version()
        row = self._answered.take(file, image.number)
        if row is not None and row < self._rows_learned:
            return False
        # An image whose row was written after the last save is learned from again.
        entry = self._answered.entry(file, image.number) if row is None else None
        self._coming.append((image.name, entry))
        return True

    def write(self, batches: Iterable[list[Row]]) -> None:
        """Add the rows that are missing. The adapter must rest while a batch is written."""
        start = self._adapter.fork()
        if self._resuming and self._new_ledger:
            self._start_ledger(start)
        if (rows := unless_empty(batches)) is None:
            return
        if self._resuming:
            self._append(rows, self._out, self._ledger)
        elif self._out.exists():
            # Until the last row, the old ones stay, and the state goes on describing them.
            with (
                replacing(self._out, durably=True) as out,
                replacing(self._ledger, durably=True) as ledger,
            ):
                ledger.write_text(self._token)
                self._append(rows, out, ledger)
        else:
            self._mark()  # The state claims the file before it exists.
            self._start_ledger(start)
            self._append(rows, self._out, self._ledger)

    def _start_ledger(self, adapter: Adapter) -> None:
        with replacing(self._ledger, durably=True) as draft:
            draft.write_bytes(self._token.encode() + self._adopted.getvalue())
        self._tokens[self._key] = self._token
        self._save(adapter)

    def _append(self, batches: Iterable[list[Row]], out_path: Path, entries: Path) -> None:
        with appending(entries) as ledger, appending(out_path) as out:
            # A run that was killed may have left half a row, or entries without their rows.
            out.truncate(self._length)
            ledger.truncate(len(self._token) + self.rows_found * ENTRY_SIZE)

            def append(data: bytes) -> None:
                ledger.flush()  # first, so that no row is without its entry
                out.write(data)
                out.flush()
                self._count(data)

            def save(*, mark: bool) -> float:
                os.fsync(ledger.fileno())
                os.fsync(out.fileno())
                if mark:
                    self._mark()
                self._save(self._adapter)
                return time.monotonic() + SECONDS_BETWEEN_SAVES

            append(b"" if self._length else self._format.header)
            due = time.monotonic() + SECONDS_BETWEEN_SAVES
            for rows in batches:
                new = list(self._new_rows(rows))
                ledger.writelines(b"".join(entry) for entry, _ in new)
                append(b"".join(data for _, data in new))
                # While it is only catching up, the adapter is behind the file.
                if new and time.monotonic() >= due:
                    due = save(mark=out_path == self._out)
            save(mark=True)

    def _new_rows(self, rows: list[Row]) -> Iterator[tuple[LedgerEntry, bytes]]:
        for row in rows:
            name, entry = self._coming.popleft()
            while name != row.input:  # That image failed.
                name, entry = self._coming.popleft()
            if entry:
                data = self._format.encode(row)
                yield entry._replace(row=short_hash(data)), data

    def _read_rows(self) -> None:
        length, digest = self._marks[self._key]
        intact = length == 0
        with ExitStack() as stack:
            file = stack.enter_context(self._out.open("rb"))
            ledger = None if self._new_ledger else stack.enter_context(self._open_ledger())
            if ledger and ledger.read(len(self._token)) != self._token.encode():
                raise self._changed()
            header = self._format.header
            if file.read(len(header)) == header:
                self._count(header)
                for entry, data in self._entries(file, ledger):
                    self._answered.add(self.rows_found, entry)
                    self._rows_learned += self._length < length
                    self.rows_found += 1
                    self._count(data)
                    intact |= self._length == length and self._hash.hexdigest() == digest
            else:
                intact &= self._out.stat().st_size < len(header)
        if not intact:
            raise self._changed()

    def _open_ledger(self) -> BinaryIO:
        if not self._ledger.is_file():
            raise TipiError(
                f"{self._ledger} is missing, and says which inputs the rows answer; put it back, "
                "choose another --out, or pass --overwrite"
            )
        return self._ledger.open("rb")

    def _entries(
        self, file: BinaryIO, ledger: BinaryIO | None
    ) -> Iterator[tuple[LedgerEntry, bytes]]:
        """Each whole row, which must be one that this state wrote, with its entry."""
        version = lru_cache(maxsize=4096)(FileVersion)
        try:
            for name, data in self._format.records(file):
                if ledger:
                    entry = read_entry(ledger)
                else:
                    # Release 0.1 kept no ledger. Its rows stand for the files that they name now.
                    path, number = _parse_name(name)
                    entry = self._answered.entry(version(path), number)
                    entry = entry._replace(row=short_hash(data))
                    self._adopted.write(b"".join(entry))
                if entry is None or entry.row != short_hash(data):
                    raise ValueError("another run's row")
                yield entry, data
        except (ValueError, TypeError, csv.Error) as error:
            raise self._changed(f" from row {self.rows_found + 1} on") from error

    def _changed(self, where: str = "") -> TipiError:
        return TipiError(
            f"{self._out} has changed{where} since {self._state} was saved, so it cannot be "
            "continued; choose another --out, or pass --overwrite"
        )

    def _count(self, data: bytes) -> None:
        self._length += len(data)
        self._hash.update(data)

    def _mark(self) -> None:
        """Have the next save say that all the rows so far are learned from."""
        self._marks[self._key] = self._length, self._hash.hexdigest()
        self._tokens[self._key] = self._token

    def _save(self, adapter: Adapter) -> None:
        kept = [key for key in self._marks if key == self._key or (self._folder / key).exists()]
        notes = {
            "rows": {key: self._marks[key] for key in kept},
            "ledgers": {key: self._tokens[key] for key in kept if key in self._tokens},
        }
        adapter.save(self._state, exact=self._exact, notes=notes)


def _parse_name(name: str) -> tuple[Path, int | None]:
    path, mark, number = name.rpartition("#")
    if mark and number.isdecimal() and not Path(name).exists():
        return Path(path), int(number)
    return Path(name), None
