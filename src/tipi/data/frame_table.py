"""A table of labels for videos: for single frames, or for ranges of them."""

import re
from collections.abc import Callable, Sequence
from pathlib import Path

from tipi.common.errors import TipiError
from tipi.data.label_table import FILE_HEADINGS, LabelRow, LabelTable, read_table
from tipi.data.video import SUFFIXES

_VIDEO = ("video", "videofile", "videopath", "videoname", "videoid", "clip", "input")
_FRAME = ("frame", "frameindex", "frameidx", "framenumber", "framenum", "frameno", "frameid")
_START = ("start", "startframe", "framestart", "first", "firstframe", "from", "begin")
_END = ("end", "endframe", "frameend", "last", "lastframe", "to")
_NUMERIC = re.compile(r"[0-9][0-9.,:-]*s?")
"""Frames, times, or a range of either."""
_LAYOUTS = "head the columns `frame,label` or `start,end,label`"


def read_frame_table(path: Path, is_known: Callable[[str], bool]) -> list[LabelRow]:
    """The rows that have a label. Their `file` is blank if the table has no such column.

    `is_known` says whether a cell names one of the videos.
    """

    def is_name(cell: str) -> bool:
        return _split_name(cell)[0].lower().endswith(SUFFIXES) or (
            is_known(cell) and not cell.isdecimal()
        )

    table = read_table(
        path, lambda cell: is_name(cell) or cell.isdecimal(), (*_VIDEO, *_FRAME, *_START, *_END)
    )
    bounds = _bound_columns(table)
    file = _file_column(table, bounds, is_name)
    if not file and not bounds:
        raise TipiError(f"{path}: cannot tell which column holds the frames; {_LAYOUTS}")
    label = table.label_column([*file, *bounds])
    numeric = [
        i
        for i in table.others([*file, *bounds, label])
        if any(map(_NUMERIC.fullmatch, table.columns[i]))
    ]

    rows = []
    for line, *cells in zip(table.lines, *table.columns, strict=True):
        if not cells[label]:
            continue
        place = f"{path}, line {line}"
        name, frames = _split_name(cells[file[0]] if file else "")
        if file and not name:
            raise TipiError(f"{place}: the video's name is blank; give it in every row")
        if frames and bounds:
            raise TipiError(f"{place}: both the name and a column give the frame; keep one")
        if bounds:
            frames = _frames([(table.headings[i], cells[i]) for i in bounds], place)
        elif numeric and not frames:  # The row would label the whole video.
            raise TipiError(
                f"{path}: cannot tell whether column {numeric[0] + 1} holds frames; "
                f"{_LAYOUTS}, or remove it"
            )
        rows.append(LabelRow(line, name, cells[label], frames))
    return rows


def _split_name(cell: str) -> tuple[str, range | None]:
    """A video and its frame, from a name like `a.mp4#0`."""
    name, _, number = cell.rpartition("#")
    if name.lower().endswith(SUFFIXES) and re.fullmatch(r"[0-9]{1,15}", number):
        return name, range(int(number), int(number) + 1)
    return cell, None


def _bound_columns(table: LabelTable) -> list[int]:
    """The column of the frame, or those of the start and the end, or none."""
    frame, start, end = (
        [i for i, heading in enumerate(table.headings) if heading in words]
        for words in (_FRAME, _START, _END)
    )
    if (len(frame), len(start), len(end)) not in ((0, 0, 0), (1, 0, 0), (0, 1, 1)):
        found = ", ".join(f"`{table.headings[i]}`" for i in sorted(frame + start + end))
        raise TipiError(
            f"{table.path}: cannot tell which frames are meant by {found}; "
            "give either one `frame` column, or one `start` and one `end`"
        )
    return frame + start + end


def _file_column(
    table: LabelTable, bounds: Sequence[int], is_name: Callable[[str], bool]
) -> list[int]:
    """The column of the videos' names, if there is one."""
    free = [i for i in table.others(bounds) if i not in table.headed_labels()]
    headed = [i for i in free if table.headings[i] in (*_VIDEO, *FILE_HEADINGS)]
    named = [i for i in free if any(map(is_name, set(table.columns[i])))]
    found = [i for i in headed if i in named] or named or headed
    if len(found) > 1:
        raise TipiError(
            f"{table.path}: cannot tell which of columns {found[0] + 1} and {found[1] + 1} "
            "names the videos; head only that one `file`"
        )
    return found


def _frames(bounds: Sequence[tuple[str, str]], place: str) -> range:
    """From the heading and the cell of one frame, or of the first and the last."""
    numbers = []
    for heading, cell in bounds:
        # pandas may write frame 3 as 3.0, but under `start` that is more likely seconds.
        digits = cell.removesuffix(".0") if "frame" in heading else cell
        if not re.fullmatch(r"[0-9]{1,15}", digits):
            raise TipiError(
                f"{place}: `{heading}` is {cell!r}; give a frame's number, from 0, not a time"
            )
        numbers.append(int(digits))
    start, end = numbers[0], numbers[-1]
    if start > end:
        raise TipiError(f"{place}: the range {start} to {end} is reversed; put its start first")
    return range(start, end + 1)
