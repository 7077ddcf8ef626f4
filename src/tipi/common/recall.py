"""Scores that a common class cannot dominate."""

from statistics import fmean

import numpy as np
from numpy.typing import NDArray


def recall_by_class(labels: NDArray[np.integer], correct: NDArray[np.bool_]) -> dict[int, float]:
    """Return the share of each class that was answered correctly, from 0 to 1.

    Only the classes that occur in `labels` are given, in ascending order.
    """
    classes, members, counts = np.unique(labels, return_inverse=True, return_counts=True)
    recalls = np.bincount(members, weights=correct) / counts
    return dict(zip(classes.tolist(), recalls.tolist(), strict=True))


def balanced_accuracy(labels: NDArray[np.integer], correct: NDArray[np.bool_]) -> float:
    """Return the mean recall of the classes that occur, from 0 to 1. At least one must occur."""
    return fmean(recall_by_class(labels, correct).values())
