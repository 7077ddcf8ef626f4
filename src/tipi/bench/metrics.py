"""What is measured about a stream: its answers, and the memory that they took."""

import re
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from tipi.common.recall import balanced_accuracy, recall_by_class
from tipi.data.dataset import Indices

CALIBRATION_BINS = 15
TIME_SLICES = 50
FOLDS = 20


def scores(labels: Indices, correct: NDArray[np.bool_], images: Indices) -> dict[str, Any]:
    """Each class's recall, and both accuracies, whole and without each fold of the images.

    An image is in the same fold however often, and under whichever shift, it is shown.
    """

    def accuracies(kept: NDArray[np.bool_]) -> dict[str, float]:
        return {
            "accuracy": float(correct[kept].mean()),
            "balanced_accuracy": balanced_accuracy(labels[kept], correct[kept]),
        }

    whole, folds = accuracies(np.ones_like(correct)), images % FOLDS
    rest = [accuracies(kept) if (kept := folds != fold).any() else whole for fold in range(FOLDS)]
    return whole | {
        "recall": {label: round(r, 4) for label, r in recall_by_class(labels, correct).items()},
        "jackknife": {name: [round(each[name], 6) for each in rest] for name in whole},
    }


def standard_error(jackknife: NDArray[np.float64]) -> float:
    """From a figure's values without each fold in turn."""
    return float(np.sqrt((len(jackknife) - 1) * jackknife.var()))


def share_changed(probabilities: torch.Tensor, unadapted: torch.Tensor) -> float:
    """The share of answers in which some class's probability differs by more than rounding."""
    same = torch.isclose(probabilities, unadapted, rtol=1e-3, atol=1e-30, equal_nan=True)
    return float((~same.all(1)).double().mean())


def calibration_error(confidence: NDArray[np.float64], correct: NDArray[np.bool_]) -> float:
    """Expected calibration error (Guo et al. 2017), over bins of equal width."""
    gaps, _ = np.histogram(confidence, CALIBRATION_BINS, (0, 1), weights=confidence - correct)
    return float(np.abs(gaps).sum() / len(correct))


def over_time(correct: NDArray[np.bool_]) -> list[float]:
    """The accuracy in each of a number of equal, consecutive slices of the stream."""
    slices = np.array_split(correct, min(TIME_SLICES, len(correct)))
    return [round(float(part.mean()), 4) for part in slices]


class PeakMemory:
    """The most bytes in use beyond those in use at construction; None where that is not known."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.bytes: int | None = None
        if device.type == "cuda":
            torch.cuda.reset_peak_memory_stats(device)
            self.start, self.bytes = self._peak(), 0
        elif device.type == "cpu":
            with suppress(OSError):  # only Linux has this way to reset the high-water mark
                Path("/proc/self/clear_refs").write_text("5")
                self.start, self.bytes = self._peak(), 0

    def update(self) -> None:
        """Call after every batch, as mapped images must be discounted while they are paged in."""
        if self.bytes is not None:
            self.bytes = max(self.bytes, self._peak() - self.start)

    def _peak(self) -> int:
        if self.device.type == "cuda":
            return torch.cuda.max_memory_allocated(self.device)
        sizes = dict(re.findall(r"(\w+):\s+(\d+) kB", Path("/proc/self/status").read_text()))
        return 1024 * (int(sizes["VmHWM"]) - int(sizes["RssFile"]) - int(sizes["RssShmem"]))
