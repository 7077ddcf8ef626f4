"""The frames of a video file, decoded one at a time."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from tipi.data.dataset import Pixels
from tipi.data.images import check_size
from tipi.errors import TipiError

if TYPE_CHECKING:
    from av.video.stream import VideoStream

SUFFIXES = (
    *(".mp4", ".m4v", ".mov", ".mkv", ".webm", ".avi", ".mpg", ".mpeg"),
    *(".ts", ".mts", ".m2ts", ".wmv", ".flv", ".3gp", ".ogv"),
)


def count_frames(path: Path) -> int | None:
    """The number of frames that the file declares, if it does."""
    with _open(path) as stream:
        return stream.frames or None


def read_frames(path: Path) -> Iterator[Pixels]:
    """RGB frames as a player shows them: upright, with square pixels."""
    with _open(path) as stream:
        stretch = stream.sample_aspect_ratio or 1
        for packet in stream.container.demux(stream):  # type: ignore[attr-defined]
            for frame in stream.decode(packet):
                pixels = frame.to_ndarray(format="rgb24", width=round(frame.width * stretch))
                yield np.ascontiguousarray(np.rot90(pixels, round(frame.rotation / 90)), np.uint8)


@contextmanager
def _open(path: Path) -> Iterator["VideoStream"]:
    try:
        import av
    except ImportError as error:
        raise TipiError(f"{path}: video needs PyAV; install it with `pip install av`") from error
    try:
        # Given a name rather than a file, FFmpeg would take the `12:` of 12:30.mp4 for a protocol.
        with path.open("rb") as file, av.open(file, "r", metadata_errors="replace") as container:
            if not container.streams.video:
                raise TipiError("has no video stream; give a file with pictures")
            stream = container.streams.video[0]
            if stream.codec_context is None:
                raise TipiError("has a codec that PyAV lacks; convert it to H.264")
            check_size(stream.width, stream.height)
            yield stream
    except TipiError as error:
        raise TipiError(f"{path}: {error}") from error
    except (av.FFmpegError, OSError) as error:
        raise TipiError(f"{path}: cannot be decoded ({error.strerror}); replace it") from error
