"""The frames of a video file, decoded one at a time."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any, cast

import numpy as np

from tipi.common.errors import TipiError
from tipi.data.dataset import Pixels
from tipi.data.images import check_size

if TYPE_CHECKING:
    from av import Packet
    from av.container import InputContainer
    from av.video.stream import VideoStream

SUFFIXES = (
    *(".mp4", ".m4v", ".mov", ".mkv", ".webm", ".avi", ".mpg", ".mpeg"),
    *(".ts", ".mts", ".m2ts", ".wmv", ".flv", ".3gp", ".ogv"),
)
_MICROSECONDS = 1e6


def count_frames(path: Path) -> int | None:
    """The number of frames that the file declares, if it does."""
    with _open(path) as stream:
        return stream.frames or None


def read_frames(path: Path) -> Iterator[Pixels]:
    """RGB frames as a player shows them: upright, with square pixels."""
    with _open(path) as stream:
        from av.video.reformatter import VideoReformatter

        # One for all frames: setting it up takes longer than converting a frame.
        converter, stretch = VideoReformatter(), stream.sample_aspect_ratio or 1
        for packet in _packets(stream):
            for frame in stream.decode(packet):
                width = round(frame.width * stretch)
                pixels = converter.reformat(frame, width, format="rgb24").to_ndarray()
                yield np.ascontiguousarray(np.rot90(pixels, round(frame.rotation / 90)), np.uint8)


def _packets(stream: VideoStream) -> Iterator[Packet[Any]]:
    """Most containers end without complaint where a copy was cut short, so time is checked."""
    container = cast("InputContainer", stream.container)
    declared = (container.duration or 0) / _MICROSECONDS
    if container.format.name == "avi" and stream.average_rate:  # Its duration shrinks with it.
        declared = float(stream.frames / stream.average_rate)
    reached = 0.0
    for packet in container.demux(stream, *container.streams.audio):  # Sound may run on longer.
        if packet.time_base:
            end = (packet.pts or packet.dts or 0) + (packet.duration or 0)
            reached = max(reached, float(end * packet.time_base))
        if packet.stream is stream:
            yield packet
    if reached < 0.9 * declared - 1:  # Some declared lengths are only estimates.
        raise TipiError(f"ends after {reached:.0f} of its {declared:.0f} seconds; copy it again")


@contextmanager
def _open(path: Path) -> Iterator[VideoStream]:
    try:
        import av
    except ImportError as error:
        raise TipiError(f"{path}: video needs PyAV; install it with `pip install av`") from error
    try:
        # Given a name rather than a file, FFmpeg would take the `12:` of 12:30.mp4 for a protocol.
        with path.open("rb") as file, av.open(file, "r") as container:
            if not container.streams.video:
                raise TipiError("has no video stream; give a file with pictures")
            stream = container.streams.video[0]
            if stream.codec_context is None:
                raise TipiError("has a codec that PyAV lacks; convert it to H.264")
            check_size(stream.codec_context.width, stream.codec_context.height)
            yield stream
    except TipiError as error:
        raise TipiError(f"{path}: {error}") from error
    except (av.FFmpegError, OSError) as error:
        raise TipiError(f"{path}: cannot be decoded ({error.strerror}); replace it") from error
