"""A table of file names and labels, as a spreadsheet or a script saves it."""

import csv
import io
import math
import re
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple

import charset_normalizer

from tipi.common.errors import TipiError
from tipi.common.special_files import check_regular
from tipi.common.spreadsheets import unescape_cell
from tipi.data.images import SUFFIXES

# Each of these three is in order of preference. Among all encodings, a short table has too few
# accents to tell one from another: `café.png,1` would pass for Urdu.
_ENCODINGS = ["utf_8", "utf_16", "cp1252"]
_LABEL_HEADINGS = (
    *("label", "labels", "classindex", "classid", "labelid", "class", "classname", "labelname"),
    *("target", "category", "wnid"),
)
_FILE_HEADINGS = (
    *("file", "path", "filepath", "imagepath", "imgpath", "filename", "imagefile", "imagename"),
    *("image", "img", "imageid"),
)
_INDEX_HEADING = re.compile(r"|unnamed[0-9]+|index")
"""How pandas and R head their row numbers."""

type _Cells = dict[int, list[str]]
"""The cells of each row that is not blank, by the line that it starts on."""


class LabelRow(NamedTuple):
    line: int
    file: str
    label: str


def read_label_table(path: Path, is_known: Callable[[str], bool]) -> list[LabelRow]:
    """The rows that have a label. `is_known` says whether a cell names one of the images."""

    def is_name(cell: str) -> bool:
        return _has_suffix(cell) or is_known(cell)

    text = _read_text(path)
    splits = {delimiter: _split(text, delimiter, path) for delimiter in ",;\t"}
    delimiter = max(splits, key=lambda delimiter: _fit(splits[delimiter]))
    _check_quotes(splits[delimiter], delimiter, is_name, path)
    table = {line: cells for line, cells in splits[delimiter].items() if len(cells) > 1}
    if not table:
        raise TipiError(f"{path} has no row of two columns; give each a file name and a label")
    headings, table = _take_headings(table, is_name, path)
    columns = [
        [unescape_cell(cells[i]) if i < len(cells) else "" for cells in table.values()]
        for i in range(len(headings))
    ]
    file, label = _choose_columns(headings, columns, is_known, path)
    rows = map(LabelRow, table, columns[file], columns[label], strict=True)
    return [row for row in rows if row.label]


def _read_text(path: Path) -> str:
    check_regular(path)
    # File names are not prose, so no reading is ruled out or ranked by how much it looks like it.
    readings = charset_normalizer.from_path(
        path, cp_isolation=_ENCODINGS, threshold=math.inf, preemptive_behaviour=False
    )
    if not readings:
        raise TipiError(f"{path} is not UTF-8, UTF-16 or Windows-1252; save it as 'CSV UTF-8'")
    return str(min(readings, key=lambda reading: _ENCODINGS.index(reading.encoding)))


def _split(text: str, delimiter: str, path: Path) -> _Cells:
    reader = csv.reader(io.StringIO(text, newline=None), delimiter=delimiter, skipinitialspace=True)
    table, line = {}, 1
    try:
        for row in reader:
            if any(cells := [cell.strip() for cell in row]):
                table[line] = cells
            line = reader.line_num + 1
    except csv.Error as error:  # A cell of over 128 kB.
        raise _unclosed_quote(path, line) from error
    return table


def _has_suffix(cell: str) -> bool:
    return cell.lower().endswith(SUFFIXES)


def _fit(table: _Cells) -> tuple[int, int]:
    """The right delimiter leaves file names whole, in rows of several cells."""
    rows = [cells for cells in table.values() if len(cells) > 1]
    return sum(any(map(_has_suffix, cells)) for cells in rows), len(rows)


def _check_quotes(
    table: _Cells, delimiter: str, is_name: Callable[[str], bool], path: Path
) -> None:
    """A quoted cell may span lines. If those lines are rows, the quote was left open."""
    for line, cells in table.items():
        for inner in (inner for cell in cells for inner in cell.split("\n")[1:]):
            parts = [part.strip(' "') for part in inner.split(delimiter)]
            if len(parts) > 1 and any(map(is_name, parts)):
                raise _unclosed_quote(path, line)


def _unclosed_quote(path: Path, line: int) -> TipiError:
    return TipiError(f'{path}, line {line}: a quote (") is not closed; close it or remove it')


def _take_headings(
    table: _Cells, is_name: Callable[[str], bool], path: Path
) -> tuple[list[str], _Cells]:
    """Each column's heading, blank if there are none, and the rows below the headings."""
    known = {*_LABEL_HEADINGS, *_FILE_HEADINGS, "id"}  # An `id` may or may not be the name.
    candidates = {}
    for line, cells in table.items():
        if any(is_name(cell) and _plain(cell) not in known for cell in cells):
            break
        if known.intersection(headings := list(map(_plain, cells))):
            candidates[line] = headings
    if not candidates:
        return [""] * max(map(len, table.values())), table
    # A title may be a heading's word too, but it fills fewer cells.
    start = max(candidates, key=lambda line: sum(map(bool, candidates[line])))
    headings, rows = candidates[start], {n: cells for n, cells in table.items() if n > start}
    for line, cells in rows.items():
        if any(cells[len(headings) :]):
            raise TipiError(
                f"{path}, line {line}: more cells than the {len(headings)} headings; "
                "head every column, and quote any cell that holds the separator"
            )
    return headings, rows


def _plain(heading: str) -> str:
    return re.sub(r"[\W_]", "", heading.lower())


def _choose_columns(
    headings: list[str], columns: list[list[str]], is_known: Callable[[str], bool], path: Path
) -> tuple[int, int]:
    """The columns of the file names and of the labels. Headings decide first."""
    used = [i for i, cells in enumerate(columns) if any(cells)]
    labels = _headed(headings, _LABEL_HEADINGS)
    files = _headed(headings, _FILE_HEADINGS) or [i for i in used if i not in labels]

    def is_index(i: int) -> bool:
        numbers = all(map(str.isdecimal, filter(None, columns[i])))
        return numbers and any(headings) and bool(_INDEX_HEADING.fullmatch(headings[i]))

    clues: tuple[Callable[[int], bool], ...] = (
        lambda i: any(map(_has_suffix, columns[i])),
        lambda i: not is_index(i),
        lambda i: 2 * len(set(columns[i])) > len(columns[i]),  # Classes repeat, and names do not.
        lambda i: any(map(is_known, columns[i])),
    )
    for clue in clues:
        if len(files) > 1:
            files = list(filter(clue, files)) or files
    if len(files) != 1:
        which = f", of columns {' and '.join(str(i + 1) for i in files)}," if files else " column"
        raise TipiError(f"{path}: cannot tell which{which} holds the file names; head it `file`")
    labels = labels or [i for i in used if i not in files and not is_index(i)]
    if len(labels) != 1:
        raise TipiError(f"{path}: cannot tell which column holds the labels; head it `label`")
    return files[0], labels[0]


def _headed(headings: list[str], preferred: Sequence[str]) -> list[int]:
    best = next((heading for heading in preferred if heading in headings), None)
    return [i for i, heading in enumerate(headings) if heading == best]
