import sys

import av
import numpy as np
import pytest

from tipi.common.errors import TipiError
from tipi.data.video import count_frames, read_frames
from tipi.predict.inputs import open_inputs

FRAMES = np.random.default_rng(0).integers(0, 256, (6, 16, 32, 3), dtype=np.uint8)


def record(path, rotation=0, mirrored=False):
    with av.open(str(path), "w", options={"movflags": "faststart"}) as container:
        container.metadata["title"] = "Cafe"
        stream = container.add_stream("png", rate=10, width=32, height=16, pix_fmt="rgb24")
        stream.set_display_rotation(rotation, hflip=mirrored)
        for pixels in FRAMES:
            container.mux(stream.encode(av.VideoFrame.from_ndarray(pixels)))
        container.mux(stream.encode())
    return path


@pytest.mark.parametrize("mirrored", [False, True])
@pytest.mark.parametrize("turns", [0, 1, -1, 2])
def test_frames_come_upright_and_in_order(tmp_path, turns, mirrored):
    path = record(tmp_path / "12:30 é.MOV", 90 * turns, mirrored)
    turned = np.rot90(FRAMES, turns, axes=(1, 2))
    assert count_frames(path) == 6
    assert np.array_equal(list(read_frames(path)), turned[:, :, ::-1] if mirrored else turned)


# The last two are the reference white of HDR video, which is 58% in PQ and 75% in HLG.
@pytest.mark.parametrize(("curve", "level", "shown"), [(1, 40, 40), (16, 148, 255), (18, 191, 255)])
@pytest.mark.parametrize("value_range", [1, 2])
def test_the_declared_range_and_hdr_curve_are_heeded(tmp_path, value_range, curve, level, shown):
    with av.open(str(path := tmp_path / "a.mkv"), "w") as container:
        stream = container.add_stream("ffv1", rate=5, width=32, height=16, pix_fmt="yuv420p10le")
        stream.codec_context.color_trc, stream.codec_context.color_range = curve, value_range
        frame = av.VideoFrame.from_ndarray(np.full((16, 32, 3), level, np.uint8))
        container.mux(
            stream.encode(frame.reformat(format="yuv420p10le", dst_color_range=value_range))
        )
        container.mux(stream.encode())
    [pixels] = read_frames(path)
    assert pixels.mean() == pytest.approx(shown, abs=4)


def test_a_title_that_is_not_utf8_is_no_obstacle(tmp_path):
    path = record(tmp_path / "a.mov")
    before, after = path.read_bytes().split(b"Cafe")
    path.write_bytes(before + "Café".encode("latin-1") + after)
    assert np.array_equal(list(read_frames(path)), FRAMES)


def test_a_cut_video_gives_its_frames_and_then_a_failure(tmp_path):
    path = record(tmp_path / "cut.mov")
    path.write_bytes(path.read_bytes()[:-4000])
    [source] = open_inputs([path])
    *frames, (_, failure) = source.read(None, lambda _: True, 64)
    assert np.array_equal([pixels() for _, pixels in frames], FRAMES[:3])
    with pytest.raises(TipiError, match=r"cut\.mov"):
        failure()


@pytest.mark.parametrize("name", ["a.mkv", "a.avi"])
def test_a_cut_that_the_decoder_misses_is_still_reported(tmp_path, name):
    path = tmp_path / name
    with av.open(str(path), "w") as container:
        stream = container.add_stream("ffv1", rate=5, width=32, height=16)
        for pixels in np.tile(FRAMES, (10, 1, 1, 1)):
            container.mux(stream.encode(av.VideoFrame.from_ndarray(pixels)))
        container.mux(stream.encode())
    assert len(list(read_frames(path))) == 60
    path.write_bytes(path.read_bytes()[: path.stat().st_size // 2])
    with pytest.raises(TipiError, match=name):
        list(read_frames(path))


@pytest.mark.parametrize("content", [b"", b"<html>Not found</html>"])
def test_what_is_not_video_is_named(tmp_path, content):
    (tmp_path / "a.mp4").write_bytes(content)
    with pytest.raises(TipiError, match=r"a\.mp4"):
        count_frames(tmp_path / "a.mp4")


def test_without_pyav(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "av", None)
    with pytest.raises(TipiError, match="pip install av"):
        count_frames(tmp_path / "a.mp4")
