"""A cell's stream: its settings, and the input that a method is shown at each moment."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Literal

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from tipi.data.class_mix import ClassMix
from tipi.data.corruptions.catalogue import corrupt_nth
from tipi.data.corruptions.filters import truncate
from tipi.data.dataset import Dataset, Pixels
from tipi.data.streams import Order, Phases, Shift, play
from tipi.models import Preprocessing

Accident = Literal["black", "noisy black", "frozen", "noisy frozen", "unscaled"]
ACCIDENT_FRAMES = 200
_JITTER = 1 / 32  # of the shorter side, each way: a pixel on CIFAR
_SENSOR_NOISE = 2  # grey levels


@dataclass(frozen=True)
class StreamSettings:
    """docs/bench.md describes each of these."""

    phases: Phases = ((Shift(),),)
    order: Order = "shuffled"
    concentration: float | None = None
    passes: int = 1
    mix: ClassMix | None = None
    length: int | None = None
    frames: int = 1
    accident: Accident | None = None

    @property
    def shifts(self) -> list[Shift]:
        return list(dict.fromkeys(shift for phase in self.phases for shift in phase))


class Footage:
    """Any moment can be asked for, in any order, and is the same each time."""

    def __init__(
        self,
        settings: StreamSettings,
        data: Mapping[Shift, Dataset],
        preprocessing: Preprocessing,
        seed: int,
        clean: Dataset | None = None,
    ) -> None:
        """Given the `clean` images, each frame of a scene is corrupted afresh."""
        self._settings, self._data, self._clean = settings, list(data.items()), clean
        self._preprocessing, self._seed = preprocessing, seed
        labels = {shift: dataset.labels for shift, dataset in data.items()}
        order = {k: v for k, v in vars(settings).items() if k not in ("phases", "accident")}
        shifts, rows = play(settings.phases, labels, **order, seed=seed)

        moments, middle = np.arange(len(rows)), len(rows) // 2
        gap = np.arange(ACCIDENT_FRAMES if settings.accident else 0)
        replayed = np.full_like(gap, middle) if "frozen" in (settings.accident or "") else gap
        moments = np.insert(moments, middle, replayed % len(rows))
        self.shifts, self.rows = shifts[moments], rows[moments]
        self.scored: NDArray[np.bool_] = np.insert(
            np.ones(len(rows), bool), middle, np.zeros(len(gap), bool)
        )
        """An accident's frames have no label."""
        of_shift = list(labels.values())
        self.labels = np.array(
            [of_shift[s][r] for s, r in zip(self.shifts, self.rows, strict=True)]
        )

    def __len__(self) -> int:
        return len(self.rows)

    def batches(self, size: int) -> Iterator[tuple[Tensor, slice]]:
        for start in range(0, len(self), size):
            part = slice(start, start + size)
            yield self.inputs(list(range(len(self))[part])), part

    def inputs(self, moments: list[int]) -> Tensor:
        x = self._preprocessing.tensor(np.stack([self._pixels(moment) for moment in moments]))
        if self._settings.accident == "unscaled":  # as when pixels are left in 0..255
            x[(~self.scored[moments]).tolist()] *= 255
        return x

    def _pixels(self, moment: int) -> Pixels:
        (shift, dataset), row = self._data[int(self.shifts[moment])], int(self.rows[moment])
        accident = "" if self.scored[moment] else self._settings.accident or ""
        if self._settings.frames == 1 and not accident:
            return dataset.images[row]
        rng = np.random.default_rng([self._seed, moment])
        if accident:
            pixels = (
                np.zeros_like(dataset.images[row]) if "black" in accident else dataset.images[row]
            )
            return _noisy(pixels, rng) if "noisy" in accident else pixels
        pixels = _jittered((self._clean or dataset).images[row], rng)
        if self._clean and shift.corruption:
            pixels = corrupt_nth(pixels, moment, shift.corruption, shift.severity, seed=0)
        return _noisy(pixels, rng)


def _jittered(pixels: Pixels, rng: np.random.Generator) -> Pixels:
    height, width = pixels.shape[:2]
    reach = max(1, round(_JITTER * min(height, width)))
    top, left = rng.integers(0, 2 * reach + 1, 2)
    padded = np.pad(pixels, ((reach, reach), (reach, reach), (0, 0)), "reflect")
    return padded[top : top + height, left : left + width]


def _noisy(pixels: Pixels, rng: np.random.Generator) -> Pixels:
    return truncate(pixels + 0.5 + _SENSOR_NOISE * rng.standard_normal(pixels.shape, np.float32))
