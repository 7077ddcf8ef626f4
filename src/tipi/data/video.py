"""The frames of a video file, decoded one at a time."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any, cast

import numpy as np
from numpy.typing import NDArray

from tipi.common.errors import TipiError
from tipi.common.special_files import open_regular
from tipi.data.dataset import Pixels
from tipi.data.images import check_size

if TYPE_CHECKING:
    from av import Packet, VideoFrame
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
    """RGB frames as a player shows them: turned and mirrored, with square pixels."""
    with _open(path) as stream:
        from av.video.reformatter import ColorPrimaries, ColorTrc, VideoReformatter

        # One for all frames: setting it up takes longer than converting a frame.
        converter, stretch = VideoReformatter(), stream.sample_aspect_ratio or 1
        for packet in _packets(stream):
            for frame in stream.decode(packet):
                width = round(frame.width * stretch)
                # Phones record HDR, whose values look washed out if they are taken for sRGB.
                hdr = frame.color_trc in (ColorTrc.SMPTE2084, ColorTrc.ARIB_STD_B67)
                pixels = converter.reformat(
                    frame,
                    width,
                    format="rgb24",
                    dst_color_trc=ColorTrc.IEC61966_2_1 if hdr else None,
                    dst_color_primaries=ColorPrimaries.BT709 if hdr else None,
                ).to_ndarray()
                yield np.ascontiguousarray(_as_displayed(pixels, frame), np.uint8)


def _as_displayed(pixels: NDArray[Any], frame: VideoFrame) -> NDArray[Any]:
    """The display matrix moves the pixel at (x, y) to (ax + cy, bx + dy)."""
    matrix = frame.side_data.get("DISPLAYMATRIX")
    if matrix is None:
        return pixels
    a, b, _, c, d, *_ = np.frombuffer(bytes(matrix), np.int32).tolist()
    across, down = a, d
    if abs(b) > abs(a):
        pixels, across, down = pixels.swapaxes(0, 1), c, b
    return pixels[:: -1 if down < 0 else 1, :: -1 if across < 0 else 1]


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
        with open_regular(path) as file, av.open(file, "r") as container:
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
