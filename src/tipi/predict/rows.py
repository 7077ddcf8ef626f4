"""Predictions written as they are made, as JSON Lines or CSV, and read back."""

import csv
import io
import json
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from itertools import chain
from pathlib import Path
from typing import BinaryIO, NamedTuple

from tipi.common.errors import TipiError
from tipi.common.files import check_apart, check_vacant, replacing, sole_use
from tipi.common.special_files import check_regular
from tipi.common.spreadsheets import escape_cell, unescape_cell


class Row(NamedTuple):
    input: str
    class_index: int
    label: str
    confidence: float


class JsonLines:
    header = b""

    def encode(self, row: Row) -> bytes:
        return json.dumps(row._asdict()).encode() + b"\n"

    def records(self, file: BinaryIO) -> Iterator[tuple[str, bytes]]:
        """Each row's input and bytes, as far as the rows are whole."""
        for line in file:
            if not line.endswith(b"\n"):
                return
            yield Row(**json.loads(line)).input, line


class Csv:
    header = ",".join(Row._fields).encode() + b"\n"

    def encode(self, row: Row) -> bytes:
        text = io.StringIO()
        cells = (escape_cell(value) if isinstance(value, str) else value for value in row)
        csv.writer(text, quoting=csv.QUOTE_NONNUMERIC, lineterminator="\n").writerow(cells)
        return text.getvalue().encode()

    def records(self, file: BinaryIO) -> Iterator[tuple[str, bytes]]:
        record = b""
        for line in file:
            record += line
            if line.endswith(b"\n") and record.count(b'"') % 2 == 0:  # a name may hold a newline
                name, _, _, _ = next(csv.reader([record.decode()]))
                yield unescape_cell(name), record
                record = b""


FORMATS: dict[str, JsonLines | Csv] = {".jsonl": JsonLines(), ".csv": Csv()}


def check_destination(out: Path, *, keep: Iterable[Path | None]) -> None:
    """Refuse a destination before any work is done. The files in `keep` are never replaced."""
    if out.suffix.lower() not in FORMATS or out.is_dir():
        raise TipiError(f"cannot tell the format for --out {out}; name a .jsonl or .csv file")
    if out.name.lower() == "labels.csv":
        raise TipiError(f"--out {out} would later be read as the true labels; choose another name")
    check_regular(out)
    check_apart(out, keep)


def claimed(path: Path) -> AbstractContextManager[None]:
    """Keep other runs from writing a file, by whatever name they know it."""
    target = path.resolve()
    lock = target.with_name(f".{target.name}.lock")
    return sole_use(lock, f"another run is using {path}; wait for it to end")


def unless_empty(batches: Iterable[list[Row]]) -> Iterator[list[Row]] | None:
    """Wait for the first row, so that no file is touched by a run that has none."""
    batches = filter(None, batches)
    return chain([first], batches) if (first := next(batches, None)) else None


@contextmanager
def appending(path: Path) -> Iterator[BinaryIO]:
    try:
        with path.open("ab") as file:
            yield file
    except OSError as error:
        if error.errno and not error.filename:  # A write to a full disk names no file.
            error.filename = str(path)
        raise


def write_rows(batches: Iterable[list[Row]], out: Path | None, *, overwrite: bool) -> None:
    """Write to `out`, or JSON Lines to standard output."""
    if out is None:
        for rows in batches:
            print(b"".join(map(JsonLines().encode, rows)).decode(), end="", flush=True)
        return
    check_vacant(out, overwrite=overwrite)
    if (coming := unless_empty(batches)) is None:
        return
    form, out = FORMATS[out.suffix.lower()], out.resolve()
    # Old rows stay until all the new ones are on disk.
    destination = replacing(out, durably=True) if out.exists() else nullcontext(out)
    with destination as path, appending(path) as file:
        file.write(form.header)
        for rows in coming:
            file.writelines(map(form.encode, rows))
            file.flush()  # so that it can be followed as it grows
