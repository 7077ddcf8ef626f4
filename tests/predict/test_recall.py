import numpy as np
import pytest

from tipi.common.recall import balanced_accuracy, recall_by_class
from tipi.common.recall_table import recall_table


def test_each_class_that_occurs_counts_equally():
    labels, correct = np.array([7, 2, 7, 7, 7]), np.array([1, 0, 1, 1, 0], bool)
    assert list(recall_by_class(labels, correct).items()) == [(2, 0), (7, 0.75)]
    assert balanced_accuracy(labels, correct) == 0.375


def test_of_many_classes_the_worst_are_shown_and_the_others_counted():
    recalls = {label: 1 - label / 500 for label in range(501)} | {3: 0}
    images = dict.fromkeys(recalls, 1) | {500: 9}
    columns = {"adapted": recalls, "unadapted": recalls}
    _, _, *rows, last = recall_table(columns, images, ["long " * 99] * 501)
    assert [int(row.split()[3]) for row in rows] == [500, 3, *range(499, 491, -1)]
    assert max(map(len, rows)) <= 80
    assert last == "  and 491 other classes, from 1.8% to 100.0%"


@pytest.mark.parametrize("names", [None, ["0", "1"]])
def test_a_class_without_a_name_has_its_index_once(names):
    *_, row = recall_table({"held-out": {1: 0.5}}, {1: 8}, names)
    assert row.split() == ["50.0%", "8", "1"]
