import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tipi.data.streams import Shift, arrange, play, streams

FOG, SNOW = Shift("fog", 3), Shift("snow", 3)
LABELS = np.arange(1000) % 10


def changes(labels):
    return np.count_nonzero(np.diff(labels))


def test_schedules():
    def made(schedule):
        return streams(schedule, ["fog", "snow"], [3])

    assert made("reset") == [((FOG,),), ((SNOW,),)]
    assert made("continual") == [((FOG,), (SNOW,))]
    assert made("mixed") == [((FOG, SNOW),)]
    assert made("clean") == [((Shift(),),)] == streams("continual", [], [5])
    [gradual] = made("gradual")
    assert gradual == tuple((Shift(c, s),) for c in ("fog", "snow") for s in (1, 2, 3, 2, 1))


def test_none_among_the_corruptions_is_the_clean_images_once():
    [phases] = streams("continual", ["fog", "none"], [2, 3])
    assert phases == ((Shift("fog", 2),), (FOG,), (Shift(),))


@given(
    labels=st.lists(st.integers(0, 300), min_size=1, max_size=200),
    order=st.sampled_from(["shuffled", "sorted", "dirichlet"]),
    concentration=st.floats(1e-4, 100),
    passes=st.integers(1, 3),
)
def test_every_pass_shows_each_image_once_under_each_shift(labels, order, concentration, passes):
    both = dict.fromkeys((FOG, SNOW), np.array(labels))
    shifts, rows = play(
        ((FOG, SNOW),), both, order=order, concentration=concentration, passes=passes
    )
    for one_pass in (shifts * len(labels) + rows).reshape(passes, -1):
        assert sorted(one_pass) == list(range(2 * len(labels)))


@pytest.mark.parametrize("order", ["shuffled", "sorted", "dirichlet"])
def test_the_seed_alone_sets_the_order(order):
    def rows(seed):
        settings = {"order": order, "concentration": 0.1, "passes": 2, "seed": seed}
        return play(((FOG,),), {FOG: LABELS}, **settings)[1].tolist()

    assert rows(0) == rows(0) != rows(1)
    assert rows(0)[:1000] != rows(0)[1000:]


def test_phases_follow_one_another_but_their_shifts_mix():
    both = {FOG: LABELS, SNOW: LABELS}
    assert play(((SNOW,), (FOG,)), both)[0].tolist() == [1] * 1000 + [0] * 1000
    assert changes(play(((FOG, SNOW),), both)[0]) > 900


def test_runs_of_one_class_lengthen_from_shuffled_to_sorted():
    def count(order, concentration=None):
        return changes(LABELS[arrange(LABELS, order, np.random.default_rng(0), concentration)])

    assert 9 == count("sorted") < count("dirichlet", 0.1) < count("dirichlet", 10) < 100
    assert count("shuffled") > 850
