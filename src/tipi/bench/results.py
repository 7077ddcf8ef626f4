"""results.jsonl: one line for every cell that ever finished. Records are only ever added."""

import json
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from tipi.bench.cell import CellRecord
from tipi.common.errors import TipiError
from tipi.common.files import sole_use, writing

FORMAT = 1


class Results:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.records: dict[str, CellRecord] = {}
        """By cell id."""
        with path.open("a+b") as file:  # so that a file which takes no more is found out now
            file.seek(0)
            lines = file.readlines()
        for number, line in enumerate(lines, 1):
            if line.strip():
                self._read(line, number)

    def add(self, record: CellRecord) -> None:
        line = json.dumps({"format": FORMAT, **record})
        self._write(f"{line}\n".encode())
        self.records[record["id"]] = json.loads(line)

    def _read(self, line: bytes, number: int) -> None:
        where = f"{self.path}, line {number}"
        try:
            record = json.loads(line)
            if record["format"] > FORMAT:
                raise TipiError(f"{where} has results format {record['format']}; upgrade tipi")
            self.records[record["id"]] = record
        except json.JSONDecodeError, UnicodeDecodeError, KeyError, TypeError:
            if line.endswith(b"\n") or not b'{"format"'.startswith(line[:9].rstrip(b"\0")):
                raise TipiError(
                    f"{where} is not a benchmark record; remove it, or choose another --out"
                ) from None
            # A run was killed in the middle of this line, so its cell is still to do.
            os.truncate(self.path, self.path.stat().st_size - len(line))
        else:
            if not line.endswith(b"\n"):
                self._write(b"\n")

    def _write(self, text: bytes) -> None:
        with writing(self.path), self.path.open("ab") as file:
            file.write(text)
            file.flush()
            os.fsync(file.fileno())


@contextmanager
def open_results(folder: Path) -> Iterator[Results]:
    """Hold a folder's results for one run."""
    folder.mkdir(parents=True, exist_ok=True)
    refusal = f"another run is writing to {folder}; wait for it, or choose another --out"
    with sole_use(folder / ".lock", refusal):
        yield Results(folder / "results.jsonl")
