"""Predictions written as they are made, as JSON Lines or CSV."""

import csv
import json
from collections.abc import Iterable
from itertools import chain
from pathlib import Path
from typing import NamedTuple

from tipi.errors import TipiError


class Row(NamedTuple):
    input: str
    class_index: int
    label: str
    confidence: float


def check_destination(out: Path, *, overwrite: bool, keep: Iterable[Path | None]) -> None:
    """Refuse a destination before any work is done. The files in `keep` are never replaced."""
    if out.suffix.lower() not in (".jsonl", ".csv") or out.is_dir():
        raise TipiError(f"cannot tell the format for --out {out}; name a .jsonl or .csv file")
    if out.name.lower() == "labels.csv":
        raise TipiError(f"--out {out} would later be read as the true labels; choose another name")
    if not out.exists():
        return
    if any(path and path.exists() and out.samefile(path) for path in keep):
        raise TipiError(f"--out {out} is one of the inputs; choose another name")
    if not overwrite:
        raise TipiError(f"{out} already exists; choose another name, or pass --overwrite")


def write_rows(rows: Iterable[Row], out: Path | None, *, overwrite: bool) -> None:
    """Write to `out`, or JSON Lines to standard output. No file is touched before a row exists."""
    rows = iter(rows)
    if (first := next(rows, None)) is None:
        return
    rows = chain([first], rows)
    if out is None:
        for row in rows:
            print(json.dumps(row._asdict()), flush=True)
        return
    out.parent.mkdir(parents=True, exist_ok=True)
    # A file name need not be valid UTF-8. Line buffering lets the file be followed as it grows.
    with out.open(
        "w" if overwrite else "x",
        buffering=1,
        encoding="utf-8",
        errors="backslashreplace",
        newline="",
    ) as file:
        if out.suffix.lower() == ".csv":
            print(*Row._fields, sep=",", file=file)
            writer = csv.writer(file, quoting=csv.QUOTE_NONNUMERIC, lineterminator="\n")
            writer.writerows(map(_inert, row) for row in rows)
        else:
            file.writelines(json.dumps(row._asdict()) + "\n" for row in rows)


def _inert(cell: object) -> object:
    """A spreadsheet runs a cell that starts like a formula, unless an apostrophe comes first."""
    if isinstance(cell, str) and cell.lstrip().startswith(("=", "+", "-", "@")):
        return f"'{cell}"
    return cell
