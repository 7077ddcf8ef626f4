from collections import Counter

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tipi.data.class_mix import ClassMix, long_tail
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


def shown(mix, **options):
    return play(((FOG,),), {FOG: LABELS}, mix=mix, **options)[1]


def test_a_mix_has_its_shares_and_repeats_no_image_until_its_class_runs_out():
    mix = ClassMix((95, 5), turn=3)
    common, rare = mix.classes(LABELS)
    longest = shown(mix)
    assert len(set(longest)) == len(longest)
    assert Counter(LABELS[longest]) == {common: 100, rare: 5}
    longer = shown(mix, length=400)
    assert Counter(LABELS[longer]) == {common: 380, rare: 20}
    assert (len(set(longer)), max(Counter(longer).values())) == (120, 4)


def test_over_all_the_turns_each_class_takes_each_share_once():
    mixes = [ClassMix(long_tail(10, 100), turn) for turn in range(10)]
    counts = np.array([np.bincount(LABELS[shown(mix, length=2000)]) for mix in mixes])
    assert len(set(counts.sum(0))) == 1
    assert counts[0].max() / counts[0].min() == pytest.approx(100, rel=0.1)


def test_a_burst_is_the_rare_class_in_one_run():
    mix = ClassMix((45, 10, 45))
    labels = LABELS[shown(mix, order="burst", length=200)]
    assert np.flatnonzero(labels == mix.classes(LABELS)[1]).tolist() == list(range(120, 140))
    assert changes(labels) > 60


def test_a_scene_lasts_for_its_frames():
    scenes = shown(None, length=600, frames=30).reshape(20, 30)
    assert (scenes == scenes[:, :1]).all()
    assert len(set(scenes[:, 0])) == 20
