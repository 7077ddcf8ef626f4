import numpy as np
import pytest
import torch

from tipi.bench.footage import ACCIDENT_FRAMES, Footage, StreamSettings
from tipi.common.errors import TipiError
from tipi.data.corruptions import corrupted
from tipi.data.dataset import Dataset
from tipi.data.streams import Shift
from tipi.models import Preprocessing

NOISE = Shift("gaussian_noise", 5)
PLAIN = Preprocessing((16, 16), (0.0,) * 3, (1 / 255,) * 3)
SPOTS = np.full((6, 16, 16, 3), 100, np.uint8)
SPOTS[np.arange(6), 8, 4 + np.arange(6)] = 255
CLEAN = Dataset(SPOTS, np.arange(6), "")


def watch(shift=None, *, batch_size=7, **settings):
    data = Dataset(corrupted(SPOTS, *shift), CLEAN.labels, "") if shift else CLEAN
    stream = StreamSettings(((shift or Shift(),),), **settings)
    footage = Footage(stream, {shift or Shift(): data}, PLAIN, 0, CLEAN)
    return footage, torch.cat([x for x, _ in footage.batches(batch_size)])


def test_a_scene_jitters_about_its_image():
    footage, x = watch(frames=40)
    rows, columns = np.divmod(x[:, 0].flatten(1).argmax(1).numpy(), 16)
    assert set(rows - 8) == set(columns - 4 - footage.labels) == {-1, 0, 1}
    assert x[:, :, :4].mean() == pytest.approx(100, abs=0.1)
    assert x[:, :, :4].std() == pytest.approx(2, abs=0.1)


def test_a_scenes_corruption_is_drawn_afresh_for_each_frame():
    _, x = watch(NOISE, frames=100, length=100)
    background = x[:, :, :4]
    assert background.std() > 20 > 4 > background.mean(0).std()
    assert torch.equal(x, watch(NOISE, frames=100, length=100, batch_size=1)[1])


def test_a_scene_keeps_its_cameras_colour_cast():
    _, x = watch(Shift("colour_cast", 5), frames=20)
    colours = x[:, :, :4].mean((2, 3))
    assert colours.std(0).max() < 1 < 10 < colours.mean(0).std()


@pytest.mark.parametrize(
    ("accident", "level", "change"),
    [("black", 0, 0), ("noisy black", 0.8, 1.2), ("frozen", 100.6, 0), ("noisy frozen", 100.6, 2)],
)
def test_an_accident_breaks_in_halfway_and_is_not_scored(accident, level, change):
    footage, x = watch(accident=accident)
    assert footage.scored.tolist() == [True] * 3 + [False] * ACCIDENT_FRAMES + [True] * 3
    assert torch.equal(x[footage.scored], watch()[1])
    assert x[3:-3].mean() == pytest.approx(level, abs=0.1)
    assert x[3:-3].std(0).mean() == pytest.approx(change, abs=0.1)


def test_unscaled_frames_are_255_times_too_large():
    footage, x = watch(accident="unscaled")
    assert x[~footage.scored].median() == pytest.approx(255 * x[footage.scored].median())


def test_the_classes_take_turns_as_cells(bench):
    bench.add("[[streams]]\nshares = [95, 5]\n[[streams]]\nclasses = 1\nturns = 2")
    turns = {(entry.stream, entry.cell.stream.mix.turn) for entry in bench.plan()}
    assert turns == {("reset, 95:5", turn) for turn in range(3)} | {
        ("reset, 1 class, 2 turns", turn) for turn in range(2)
    }


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ("classes = 4", "needs 4 classes, and the images have 3"),
        ("classes = 2\nshares = [1, 1]", "keep only them"),
        ("turns = 2", "turns need"),
        ('order = "burst"', "needs a rare class"),
        ("frames = 30\nlength = 100", "multiple of frames"),
        ("shares = [1, 0]", "greater than 0"),
    ],
)
def test_a_stream_that_cannot_be_made_is_refused(bench, keys, message):
    bench.add(f"[[streams]]\n{keys}")
    with pytest.raises(TipiError, match=message):
        bench.plan()
