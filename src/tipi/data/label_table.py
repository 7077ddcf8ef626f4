"""A table of file names and labels, as a spreadsheet or a script saves it."""

import csv
import io
import re
from pathlib import Path
from typing import NamedTuple

from tipi.common.errors import TipiError
from tipi.data.images import SUFFIXES

# In order of preference, where a table has several.
_LABEL_HEADINGS = (
    *("label", "labels", "classindex", "classid", "labelid", "class", "classname", "labelname"),
    *("target", "category", "wnid"),
)

_Table = dict[int, list[str]]
"""The cells of each row that is not blank, by line number."""


class Row(NamedTuple):
    line: int
    file: str
    label: str


def read_label_table(path: Path) -> list[Row]:
    """The rows that have a label. A title or a heading may be among them, naming no file."""
    try:
        text = path.read_text(encoding="utf-8-sig")
        table = max((_split(text, delimiter) for delimiter in ",;\t"), key=_fit)
    except (UnicodeDecodeError, csv.Error) as error:
        raise TipiError(f"{path} is not UTF-8 CSV ({error}); save it as 'CSV UTF-8'") from error
    if not table:
        raise TipiError(f"{path} has no row of two columns; give each a file name and a label")
    width = max(map(len, table.values()))
    table = {line: cells + [""] * (width - len(cells)) for line, cells in table.items()}
    file, label = _columns(table, width, path)
    return [Row(line, cells[file], cells[label]) for line, cells in table.items() if cells[label]]


def _split(text: str, delimiter: str) -> _Table:
    reader = csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True)
    rows = ((reader.line_num, [cell.strip() for cell in cells]) for cells in reader)
    return {line: cells for line, cells in rows if len(cells) > 1 and any(cells)}


def _is_image(cell: str) -> bool:
    return cell.lower().endswith(SUFFIXES)


def _fit(table: _Table) -> tuple[int, int]:
    """The right delimiter leaves file names whole, in rows of several cells."""
    return sum(any(map(_is_image, cells)) for cells in table.values()), len(table)


def _columns(table: _Table, width: int, path: Path) -> tuple[int, int]:
    """The columns of the file names and of the labels."""
    label = _label_column(table)
    used = [i for i in range(width) if i != label and any(cells[i] for cells in table.values())]
    file = max(used, key=lambda i: sum(_is_image(cells[i]) for cells in table.values()), default=0)
    if label is not None:
        return file, label
    if len(used) != 2:
        raise TipiError(f"{path}: cannot tell which column holds the labels; head it `label`")
    return file, sum(used) - file


def _label_column(table: _Table) -> int | None:
    for cells in table.values():
        if any(map(_is_image, cells)):
            break
        headings = [re.sub(r"[\W_]", "", cell.lower()) for cell in cells]
        for heading in _LABEL_HEADINGS:
            if heading in headings:
                return headings.index(heading)
    return None
