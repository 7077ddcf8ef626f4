"""The label of each frame of a video, kept as ranges: its length is known only once decoded."""

import sys
from bisect import bisect_right
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import NamedTuple

from tipi.common.errors import TipiError
from tipi.data.frame_table import read_frame_table
from tipi.data.label_matching import PathIndex, match_rows
from tipi.data.label_table import LabelRow
from tipi.data.labels import plain_label

_WHOLE_VIDEO = range(sys.maxsize)


class _Span(NamedTuple):
    start: int
    stop: int
    line: int
    label: str


class FrameLabels:
    def __init__(self, video: Path, table: Path, rows: Iterable[LabelRow]) -> None:
        self._video, self._table = video, table
        self._spans: list[_Span] = []
        """In order, and with no frame in two of them."""
        spans = (
            _Span(frames.start, frames.stop, row.line, row.label)
            for row in rows
            for frames in [row.frames or _WHOLE_VIDEO]
        )
        for span in sorted(spans):
            self._add(span)

    def label(self, frame: int) -> str | None:
        after = bisect_right(self._spans, frame, key=lambda span: span.start)
        if after and frame < self._spans[after - 1].stop:
            return self._spans[after - 1].label
        return None

    def texts(self) -> set[str]:
        return {span.label for span in self._spans}

    def coverage(self, count: int) -> str:
        """Say how the labels fit a video that gave `count` frames."""
        within = sum(len(range(span.start, min(span.stop, count))) for span in self._spans)
        beyond = sum(
            len(range(max(span.start, count), span.stop))
            for span in self._spans
            if span.stop != _WHOLE_VIDEO.stop
        )
        said = f"labels for {within} of {count} frames of {self._video} from {self._table}"
        if beyond:
            said += f", and for {beyond} past its end; frames count from 0, and `end` is included"
        return said

    def _add(self, span: _Span) -> None:
        last = self._spans[-1] if self._spans else None
        if last is None or last.stop <= span.start:
            self._spans.append(span)
        elif plain_label(last.label) != plain_label(span.label):
            touching = last.start < span.start == last.stop - 1
            raise TipiError(
                f"{self._table}, lines {last.line} and {span.line}: frame {span.start} of "
                f"{self._video} is labelled both {last.label!r} and {span.label!r}; "
                + ("`end` is included, so lower it by 1" if touching else "keep one label for it")
            )
        elif last.stop < span.stop:
            # Later spans start no earlier than this one, so its line covers any that clash.
            self._spans[-1] = span._replace(start=last.start)


def frame_labels_for(
    videos: Sequence[Path], table: Path, note: Callable[[str], None]
) -> list[FrameLabels]:
    """Each video's labels. `note` hears of rows that name none of the videos."""
    paths = PathIndex(videos, table.parent)
    rows = read_frame_table(table, paths.knows)
    if not rows:
        raise TipiError(f"{table} labels no frames; give each row a label")
    own: list[list[LabelRow]] = [[] for _ in videos]
    if rows[0].file:
        for row, found in match_rows(rows, paths, table.parent, table, note, kind="videos"):
            for index in found:
                own[index].append(row)
    elif len(videos) == 1:
        own = [rows]
    else:
        raise TipiError(
            f"{table} does not say which of the {len(videos)} videos each row is about; "
            "add a `file` column"
        )
    return [FrameLabels(video, table, each) for video, each in zip(videos, own, strict=True)]
