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
FILE_HEADINGS = (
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
    frames: range | None = None
    """The frames of a video that it labels, unless it labels the whole file."""


class LabelTable(NamedTuple):
    path: Path
    headings: list[str]
    """In lower case, without spaces or punctuation. Blank if the table has none."""
    lines: list[int]
    columns: list[list[str]]

    def is_index(self, column: int) -> bool:
        """Whether it holds the row numbers that pandas and R write."""
        headed = any(self.headings) and _INDEX_HEADING.fullmatch(self.headings[column])
        return bool(headed) and all(map(str.isdecimal, filter(None, self.columns[column])))

    def others(self, taken: Sequence[int]) -> list[int]:
        """The remaining columns that hold more than blanks or row numbers."""
        used = (i for i, cells in enumerate(self.columns) if any(cells))
        return [i for i in used if i not in taken and not self.is_index(i)]

    def headed_labels(self) -> list[int]:
        return _headed(self.headings, _LABEL_HEADINGS)

    def label_column(self, taken: Sequence[int]) -> int:
        labels = self.headed_labels() or self.others(taken)
        if len(labels) != 1:
            raise TipiError(
                f"{self.path}: cannot tell which column holds the labels; head it `label`"
            )
        return labels[0]


def read_label_table(path: Path, is_known: Callable[[str], bool]) -> list[LabelRow]:
    """The rows that have a label. `is_known` says whether a cell names one of the images."""
    table = read_table(path, lambda cell: _has_suffix(cell) or is_known(cell))
    file = _file_column(table, is_known)
    files, labels = table.columns[file], table.columns[table.label_column([file])]
    return [row for row in map(LabelRow, table.lines, files, labels, strict=True) if row.label]


def read_table(
    path: Path, is_name: Callable[[str], bool], more_headings: Sequence[str] = ()
) -> LabelTable:
    """`is_name` says whether a cell names something to label, so that its row is no heading."""
    text = _read_text(path)
    splits = {delimiter: _split(text, delimiter, path) for delimiter in ",;\t"}
    delimiter = max(splits, key=lambda delimiter: _fit(splits[delimiter]))
    _check_quotes(splits[delimiter], delimiter, is_name, path)
    table = {line: cells for line, cells in splits[delimiter].items() if len(cells) > 1}
    if not table:
        raise TipiError(f"{path} has no row of two columns; give each a file or frame, and a label")
    headings, table = _take_headings(table, is_name, more_headings, path)
    columns = [
        [unescape_cell(cells[i]) if i < len(cells) else "" for cells in table.values()]
        for i in range(len(headings))
    ]
    return LabelTable(path, headings, list(table), columns)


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
    table: _Cells, is_name: Callable[[str], bool], more_headings: Sequence[str], path: Path
) -> tuple[list[str], _Cells]:
    """Each column's heading, blank if there are none, and the rows below the headings."""
    # An `id` may or may not be the name.
    known = {*_LABEL_HEADINGS, *FILE_HEADINGS, *more_headings, "id"}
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


def _file_column(table: LabelTable, is_known: Callable[[str], bool]) -> int:
    """Headings decide first."""
    path, headings, _, columns = table
    used = [i for i, cells in enumerate(columns) if any(cells)]
    files = _headed(headings, FILE_HEADINGS) or [i for i in used if i not in table.headed_labels()]
    clues: tuple[Callable[[int], bool], ...] = (
        lambda i: any(map(_has_suffix, columns[i])),
        lambda i: not table.is_index(i),
        lambda i: 2 * len(set(columns[i])) > len(columns[i]),  # Classes repeat, and names do not.
        lambda i: any(map(is_known, columns[i])),
    )
    for clue in clues:
        if len(files) > 1:
            files = list(filter(clue, files)) or files
    if len(files) != 1:
        which = f", of columns {' and '.join(str(i + 1) for i in files)}," if files else " column"
        raise TipiError(f"{path}: cannot tell which{which} holds the file names; head it `file`")
    return files[0]


def _headed(headings: list[str], preferred: Sequence[str]) -> list[int]:
    best = next((heading for heading in preferred if heading in headings), None)
    return [i for i, heading in enumerate(headings) if heading == best]
