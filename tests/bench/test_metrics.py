import mmap
import sys

import numpy as np
import pytest
import torch

from tipi.bench import metrics


def test_calibration_error_weighs_each_bins_gap_by_its_share():
    confidence = np.array([1.0, 1.0, 0.25, 0.25, 0.25])
    correct = np.array([True, False, True, True, False])
    expected = 2 / 5 * (1 - 1 / 2) + 3 / 5 * (2 / 3 - 0.25)
    assert metrics.calibration_error(confidence, correct) == pytest.approx(expected)


def test_a_model_that_finds_no_defect_has_a_balanced_accuracy_of_a_half():
    labels = np.repeat([0, 3], [95, 5])
    found = metrics.scores(labels, labels == 0, np.arange(100))
    assert (found["accuracy"], found["balanced_accuracy"]) == (0.95, 0.5)
    assert found["recall"] == {0: 1, 3: 0}


@pytest.mark.parametrize("frames", [1, 30])
def test_the_standard_error_is_that_of_the_images_however_often_each_is_shown(frames):
    rng, images = np.random.default_rng(0), np.arange(400).repeat(frames)
    draws = (metrics.scores(images % 2, (rng.random(400) < 0.5)[images], images) for _ in range(30))
    errors = [metrics.standard_error(np.array(each["jackknife"]["accuracy"])) for each in draws]
    assert np.mean(errors) == pytest.approx(0.5 / 400**0.5, rel=0.1)


def test_accuracy_over_time():
    assert metrics.over_time(np.arange(200) >= 102) == [0] * 25 + [0.5] + [1] * 24
    assert metrics.over_time(np.array([True, False])) == [1, 0]


@pytest.mark.skipif(sys.platform != "linux", reason="measured on Linux only")
def test_peak_memory_counts_neither_earlier_peaks_nor_mapped_images(tmp_path):
    np.save(tmp_path / "images.npy", np.ones(200_000_000, np.uint8))
    memory = metrics.PeakMemory(torch.device("cpu"))
    with mmap.mmap(-1, 60_000_000, mmap.MAP_PRIVATE) as pages:  # malloc may reuse resident ones
        pages[::1000] = bytes(60_000)
    memory.update()
    images = np.load(tmp_path / "images.npy", mmap_mode="r")
    assert images[::1000].all()
    memory.update()
    assert memory.bytes == pytest.approx(60e6, rel=0.15)
