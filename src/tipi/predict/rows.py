"""Predictions written as they are made, as JSON Lines or CSV, and read back."""

import csv
import io
import json
from collections.abc import Iterable, Iterator
from contextlib import ExitStack
from pathlib import Path
from typing import BinaryIO, NamedTuple

from tipi.common.errors import TipiError
from tipi.common.files import check_apart


class Row(NamedTuple):
    input: str
    class_index: int
    label: str
    confidence: float


class JsonLines:
    header = b""

    def cell(self, name: str) -> str:
        """An input's name, as it is read back."""
        return name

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

    def cell(self, name: str) -> str:
        """A spreadsheet runs a cell that starts like a formula, unless an apostrophe leads."""
        name = name.encode(errors="backslashreplace").decode()  # it need not be valid UTF-8
        return f"'{name}" if name.lstrip().startswith(("=", "+", "-", "@")) else name

    def encode(self, row: Row) -> bytes:
        text = io.StringIO()
        cells = (self.cell(value) if isinstance(value, str) else value for value in row)
        csv.writer(text, quoting=csv.QUOTE_NONNUMERIC, lineterminator="\n").writerow(cells)
        return text.getvalue().encode()

    def records(self, file: BinaryIO) -> Iterator[tuple[str, bytes]]:
        record = b""
        for line in file:
            record += line
            if line.endswith(b"\n") and record.count(b'"') % 2 == 0:  # a name may hold a newline
                name, _, _, _ = next(csv.reader([record.decode()]))
                yield name, record
                record = b""


FORMATS: dict[str, JsonLines | Csv] = {".jsonl": JsonLines(), ".csv": Csv()}


def check_destination(out: Path, *, keep: Iterable[Path | None]) -> None:
    """Refuse a destination before any work is done. The files in `keep` are never replaced."""
    if out.suffix.lower() not in FORMATS or out.is_dir():
        raise TipiError(f"cannot tell the format for --out {out}; name a .jsonl or .csv file")
    if out.name.lower() == "labels.csv":
        raise TipiError(f"--out {out} would later be read as the true labels; choose another name")
    check_apart(out, keep)


def write_rows(batches: Iterable[list[Row]], out: Path | None, *, overwrite: bool) -> None:
    """Write to `out`, or JSON Lines to standard output. No file is touched before a row exists."""
    if out is None:
        for rows in batches:
            print(b"".join(map(JsonLines().encode, rows)).decode(), end="", flush=True)
        return
    form, file = FORMATS[out.suffix.lower()], None
    with ExitStack() as stack:
        for rows in filter(None, batches):
            if file is None:
                out.parent.mkdir(parents=True, exist_ok=True)
                file = stack.enter_context(out.open("wb" if overwrite else "xb"))
                file.write(form.header)
            file.writelines(map(form.encode, rows))
            file.flush()  # so that it can be followed as it grows
